//! Boxes and mirrors that are lent to cudarc.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use cudarc::driver::sys::CUresult;
use cudarc::driver::{
    CudaContext, CudaSlice, CudaStream, DevicePtrMut, DeviceSlice, DriverError, PushKernelArg,
    SyncOnDrop,
};
use cuheap::clause::copy_in;
use cuheap::{Device, Pinned, Queue};
use cuheap_support::{Gate, kernels};

use crate::common::*;
use crate::setup::*;

const LEN: usize = 1024;

#[test]
fn dropping_boxes_under_a_launch_spares_another_streams_capture_and_the_next_boxes() {
    opened_beside_default(|queue, default| {
        let created = crate::common::queue();
        let capturing = created.context().new_stream().unwrap();
        for stream in [&default, created.stream()] {
            let mut pinned = Pinned::<[u32]>::zeroed(LEN);
            let mut on_gpu = Device::<[u32]>::zeroed(&queue, LEN).unwrap();
            let gate = Gate::on(stream);
            add_by_builder!(stream, LEN, 1, &mut pinned);
            add_by_builder!(stream, LEN, 1, &mut on_gpu);
            let graph = capture(&capturing, || {
                drop((pinned, on_gpu));
                // Time for a background thread to do harm.
                std::thread::sleep(10 * BRIEF);
            });
            graph.expect("the capture is unharmed");

            let next_pinned = Pinned::<[u32]>::zeroed(LEN);
            let next_on_gpu = Device::<[u32]>::zeroed(&queue, LEN).unwrap();
            drop(gate);
            stream.synchronize().unwrap();
            assert_all(&next_pinned, 0);
            assert_all(&queue.download(&next_on_gpu).unwrap(), 0);
        }
    });
}

#[test]
fn capturing_cudarcs_copy_of_a_box_fails_and_leaves_the_box_usable() {
    alone(|queue| {
        let stream = queue.stream();
        let mut boxes = [1u32, 2].map(|it| Device::from_slice(&queue, &[it; LEN]).unwrap());
        let mut pinned = Pinned::<[u32]>::zeroed(LEN);
        // A slice with events would ruin the capture by itself.
        let mut slice = default_stream().alloc_zeros::<u32>(LEN).unwrap();
        stream.context().synchronize().unwrap();

        let [from, to] = &mut boxes;
        let refused = |copy: &mut dyn FnMut() -> Result<(), DriverError>| {
            capture(stream, || _ = copy()).is_err()
        };
        assert!(refused(&mut || stream.memcpy_dtod(from, to)));
        assert!(refused(&mut || stream.memcpy_dtod(&slice, to)));
        assert!(refused(&mut || stream.memcpy_dtod(from, &mut slice)));
        assert!(refused(&mut || stream.memcpy_dtoh(&slice, &mut pinned)));

        assert_all(&queue.download(to).unwrap(), 2);
        queue.copy(from, &mut pinned).unwrap();
        assert_all(&pinned, 1);
    });
}

#[test]
fn capturing_a_launch_fails_though_the_box_became_its_argument_before_the_capture() {
    alone(|queue| {
        let (stream, len) = (queue.stream(), LEN as u64);
        let kernel = kernels::load(stream.context(), "add_u32");
        let mut words = Device::from_slice(&queue, &[1u32; LEN]).unwrap();
        let mut launch = stream.launch_builder(&kernel);
        launch.arg(&len).arg(&10u32).arg(&mut words);
        // SAFETY: the kernel takes a length, a word and a pointer, and the box has `LEN` words.
        let graph = capture(stream, || _ = unsafe { launch.launch(ONE_BLOCK) });
        assert!(graph.is_err(), "a graph could use the box after its drop");
        assert_all(&queue.download(&words).unwrap(), 1);
    });
}

#[test]
fn a_write_to_a_box_follows_cudarcs_copy_of_it_to_a_second_gpu() {
    alone_with(&[("CUHEAP_SIM_GPUS", "2")], || {
        let second = CudaContext::new(1).unwrap();
        kernels::load(&second, "spin");
        for stream in [second.default_stream(), second.new_stream().unwrap()] {
            on_every_stream(|queue| {
                let mut boxed = Device::from_slice(&queue, &[1u32; LEN]).unwrap();
                let mut copy = stream.alloc_zeros::<u32>(LEN).unwrap();
                kernels::stall(&stream, 2 * BRIEF);
                stream.memcpy_dtod(&boxed, &mut copy).unwrap();
                queue.copy(&[2; LEN], &mut boxed).unwrap();
                assert_all(&stream.clone_dtoh(&copy).unwrap(), 1);
            });
        }
    });
}

/// A destination that parks an error in cudarc in the middle of a copy, as a drop on another thread
/// may. cudarc's next call returns that error and does nothing.
struct ParksAnError(CudaSlice<u32>);

impl DeviceSlice<u32> for ParksAnError {
    fn len(&self) -> usize {
        self.0.len()
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.0.stream()
    }
}

impl DevicePtrMut<u32> for ParksAnError {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        let (address, _) = self.0.device_ptr_mut(stream);
        let error = DriverError(CUresult::CUDA_ERROR_INVALID_VALUE);
        stream.context().record_err::<()>(Err(error));
        (address, SyncOnDrop::Sync(None))
    }
}

#[test]
fn a_write_to_a_box_follows_cudarcs_upload_of_it_though_an_error_is_parked() {
    alone_with(&[], || {
        on_every_stream(|queue| {
            let (stream, mut pinned) = (queue.stream(), Pinned::from(vec![1u32; LEN]));
            let mut on_gpu = ParksAnError(stream.alloc_zeros(LEN).unwrap());
            stall(&queue, 5 * BRIEF);
            stream.memcpy_htod(&pinned, &mut on_gpu).unwrap();
            pinned.fill(2);
            _ = stream.context().check_err();
            assert_all(&stream.clone_dtoh(&on_gpu.0).unwrap(), 1);
        });
    });
}

/// Queues `sum += $words` on `$stream` behind a stall, and runs `$between` just before the launch.
macro_rules! accumulate_late {
    ($stream:expr, $words:expr, $sum:expr $(, $between:expr)?) => {{
        let (kernel, len) = (
            kernels::load($stream.context(), "accumulate_u32"),
            LEN as u64,
        );
        let mut launch = $stream.launch_builder(&kernel);
        launch.arg(&len).arg($words).arg($sum);
        $($between;)?
        kernels::stall($stream, 5 * BRIEF);
        // SAFETY: the kernel takes a length and two pointers, and both buffers have `LEN` words.
        unsafe { launch.launch(ONE_BLOCK) }.unwrap();
    }};
}

#[test]
fn the_host_cannot_write_a_box_of_atomics_while_a_kernel_reads_it() {
    alone(|queue| {
        let stream = queue.stream();
        let mut atomics = Pinned::<[AtomicU32]>::from_fn(LEN, |_| AtomicU32::new(1));
        let mut sum = stream.alloc_zeros::<u32>(LEN).unwrap();
        accumulate_late!(stream, &mut atomics, &mut sum);
        atomics.iter().for_each(|word| word.store(2, SeqCst));
        assert_all(&stream.clone_dtoh(&sum).unwrap(), 1);
    });
}

#[test]
fn a_mirror_outlasts_a_launch_though_it_was_updated_after_it_became_an_argument() {
    let check = |queue: &Queue, stream: &Arc<CudaStream>| {
        let words = vec![1u32; LEN];
        let mut sum = stream.alloc_zeros::<u32>(LEN).unwrap();
        let region: cuheap::Result<()> = queue.mirrors(copy_in(&words), |mirror| {
            accumulate_late!(stream, &mirror, &mut sum, queue.update_device(&words)?);
            Ok(())
        });
        region.unwrap();
        // A GPU leaves freed memory as it is, so something must reuse it.
        let _next = Device::from_slice(queue, &[2u32; LEN]).unwrap();
        assert_all(&stream.clone_dtoh(&sum).unwrap(), 1);
    };
    opened_beside_default(|opened, default| {
        check(&opened, &default);
        check(&opened, queue().stream());
    });
}

#[test]
fn a_launch_on_a_new_threads_stream_follows_that_of_a_thread_which_has_ended() {
    opened_beside_default(|queue, default| {
        let stream = &default.context().per_thread_stream();
        let [ones, mut words, mut sum] =
            [1u32, 10, 0].map(|it| Device::from_slice(&queue, &[it; LEN]).unwrap());
        let stall_long = || kernels::stall(stream, 10 * BRIEF);
        // The C library gives the second thread the stack, and so the `pthread_t`, of the first.
        elsewhere(|| accumulate_late!(stream, &ones, &mut words, stall_long()));
        elsewhere(|| accumulate_late!(stream, &mut words, &mut sum));
        assert_all(&queue.download(&sum).unwrap(), 11);
    });
}

#[test]
fn a_write_to_a_box_never_overtakes_cudarcs_copy_of_it_in_a_context_that_has_no_queue() {
    opened_beside_default(|queue, _| {
        let mut boxed = Device::from_slice(&queue, &[1u32; LEN]).unwrap();
        let stream = non_primary_context().new_stream().unwrap();
        let mut copy = stream.alloc_zeros::<u32>(LEN).unwrap();
        let gate = Gate::on(&stream);
        // Only a queue can keep such a context alive, so the box may refuse the copy.
        let copying = AssertUnwindSafe(|| stream.memcpy_dtod(&boxed, &mut copy).unwrap());
        if let Err(refusal) = catch_unwind(copying) {
            let message = refusal.downcast::<String>().unwrap();
            return assert!(message.contains("make a `Queue` on it"), "{message}");
        }
        queue.copy(&[2; LEN], &mut boxed).unwrap();
        std::thread::sleep(5 * BRIEF);
        drop(gate);
        assert_all(&stream.clone_dtoh(&copy).unwrap(), 1);
    });
}
