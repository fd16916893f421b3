//! Several GPUs, and the caller's current context.

use cudarc::driver::{CudaContext, result, sys};
use cuheap::{Device, ErrorKind, Managed, Path, Piece, Pinned, Queue, Rect};
use cuheap_support::{managed_allowed, on_simulator, random, sim};

use crate::buffer::Sort;
use crate::common::*;
use crate::files::file_of;

const TWO_GPUS: &[(&str, &str)] = &[("CUHEAP_SIM_GPUS", "2")];

fn current() -> Option<sys::CUcontext> {
    result::ctx::get_current().unwrap()
}

/// Makes every sort of call and drop on GPU 0, and checks the current context after each.
fn no_call_changes_the_context() {
    let before = current();
    macro_rules! steps {
        ($($step:stmt;)*) => {$(
            $step
            assert_eq!(current(), before, "{}", stringify!($step));
        )*};
    }
    let (mut host, file) = (vec![1u8; 5 * MIB], file_of(&[1; 100]));
    let pieces: Vec<_> = (0..9)
        .map(|index| Piece {
            src: index * 3,
            dst: index * 2,
            len: 1,
        })
        .collect();
    steps! {
        let queue = Queue::open(0).unwrap();
        let other = queue.sibling().unwrap();
        let mut pinned = Pinned::<[u8]>::zeroed(5 * MIB);
        let mut boxed = Device::from_slice(&queue, &host).unwrap();
        let mut slice = queue.upload(&pinned).unwrap();
        // SAFETY: cudarc's copies are given no bare slice of it.
        let _ = managed_allowed().then(|| queue.prefetch(&unsafe { Managed::new(1) }).unwrap());
        let _ = queue.path(&host, &slice).unwrap();
        let _ = queue.download(&slice).unwrap();
        let () = other.copy_pieces(&pinned, &mut slice, &pieces).unwrap();
        let () = other.copy_2d(&boxed, Rect::new(0..3, 0..2, 5), &mut host, Rect::dense(3, 2)).unwrap();
        let () = drop(other.copy_async(&slice, &mut pinned).unwrap());
        let _ = pinned.try_read().is_ok() | (pinned[0] == 0);
        let transfer = other.upload_async(host, &mut boxed).unwrap();
        let _ = transfer.is_done();
        let _ = pollster::block_on(transfer).unwrap();
        let () = queue.wait_for(&other).unwrap();
        let _ = queue.is_idle().unwrap();
        let () = queue.load_file(&file).run().unwrap();
        let _ = queue.copy(&[0; 3], &mut slice).unwrap_err();
        let _ = Queue::open(99).unwrap_err();
        let _ = cuheap::kind_of(&file);
        let () = queue.synchronize().unwrap();
        let () = drop(other.copy_async(&pinned, &mut boxed).unwrap());
        let () = drop((boxed, pinned));
        let () = drop((queue, other));
        let () = cuheap::trim();
    }

    // The slice's drop is cudarc's, which may make its own context current. It must free the memory
    // on the right GPU, whichever context was current and though every queue has gone.
    let context = slice.context().clone();
    drop(slice);
    assert!([before, Some(context.cu_ctx())].contains(&current()));
    context.check_err().unwrap();
    if on_simulator() {
        eventually("the GPU's memory is free", || {
            cuheap::trim();
            let (free, total) = context.mem_get_info().unwrap();
            free == total
        });
    }
}

#[test]
fn a_thread_with_no_context_is_left_with_none() {
    alone_with(&[], || {
        result::init().unwrap();
        assert_eq!(current(), None);
        no_call_changes_the_context();
    });
}

#[test]
fn a_thread_on_another_gpu_stays_there() {
    alone_with(TWO_GPUS, || {
        let _second = CudaContext::new(1).unwrap();
        no_call_changes_the_context();
    });
}

#[test]
fn the_second_gpu_is_used_without_touching_the_first() {
    alone_with(TWO_GPUS, || {
        let queue = Queue::open(1).unwrap();
        let on_gpu = Device::from_slice(&queue, &vec![1u8; MIB]).unwrap();
        assert_all(&queue.download_pinned(&on_gpu).unwrap(), 1);
        assert_eq!((queue.ordinal(), on_gpu.ordinal()), (1, 1));
        assert!(!sim::has_context(0));
    });
}

#[test]
fn pinned_memory_and_the_ring_serve_both_gpus() {
    alone_with(TWO_GPUS, || {
        let [first, second] = [0, 1].map(|ordinal| Queue::open(ordinal).unwrap());
        let bytes = random::bytes(1, 5 * MIB);
        let (mut here, mut there) = (
            first.zeros(5 * MIB).unwrap(),
            second.zeros(5 * MIB).unwrap(),
        );
        let mut pinned = Pinned::zeroed(5 * MIB);
        stall(&first, BRIEF);
        first.upload_async(bytes.clone(), &mut here).unwrap();
        first.copy_async(&here, &mut pinned).unwrap();
        second.copy_async(&pinned, &mut there).unwrap();
        assert_eq!(second.last_path(), Some(Path::Pinned));
        assert_same(&second.download(&there).unwrap(), &bytes);
    });
}

#[test]
fn copies_between_gpus_are_ordered_on_either_queue() {
    alone_with(TWO_GPUS, || {
        let defaults =
            [0, 1].map(|ordinal| Queue::from(CudaContext::new(ordinal).unwrap().default_stream()));
        for [first, second] in [
            [0, 1].map(|ordinal| Queue::open(ordinal).unwrap()),
            defaults,
        ] {
            for (sort, carrier) in [Sort::Device, Sort::Slice]
                .into_iter()
                .flat_map(|it| [(it, &first), (it, &second)])
            {
                println!("{sort:?} by {carrier:?}");
                let [mut src, mut dst] =
                    [&first, &second].map(|queue| sort.holding(queue, &[0; 99]));
                stall(&first, BRIEF);
                first
                    .upload_async(vec![1; 99], &mut *src.tracked_mut(0..99).unwrap())
                    .unwrap();
                stall(carrier, BRIEF);
                carrier
                    .copy_async(
                        &*src.tracked(0..99).unwrap(),
                        &mut *dst.tracked_mut(0..99).unwrap(),
                    )
                    .unwrap();
                assert_eq!(carrier.last_path(), Some(Path::BetweenGpus));
                src.write(&first, 0, &[2; 99]);
                assert_all(&dst.read(&second, 0..99), 1);

                let pieces: Vec<_> = (0..9)
                    .map(|index| Piece {
                        src: index * 7,
                        dst: index,
                        len: 1,
                    })
                    .collect();
                carrier
                    .copy_pieces(&*src.part(0..99), &mut *dst.part_mut(0..99), &pieces)
                    .unwrap();
                assert_all(&dst.read(&second, 0..9), 2);
            }
        }
    });
}

#[test]
fn a_queue_refuses_to_upload_to_another_gpu() {
    alone_with(TWO_GPUS, || {
        let [first, second] = [0, 1].map(|ordinal| Queue::open(ordinal).unwrap());
        let refused = first.copy(&[1u8; 4], &mut second.zeros(4).unwrap());
        assert_error(
            refused,
            ErrorKind::InvalidArgument,
            &["use a queue on GPU 1"],
        );
    });
}

#[test]
fn a_progress_callback_may_use_another_gpu() {
    alone_with(&[TWO_GPUS[0], ("CUHEAP_BUFFER_SIZE", "256K")], || {
        let (queue, second) = (
            Origin::Default { tracking: true }.queue(),
            CudaContext::new(1).unwrap(),
        );
        let bytes = random::bytes(1, 3 * MIB);
        let (file, mut on_gpu) = (file_of(&bytes), queue.zeros::<u8>(3 * MIB).unwrap());
        let mut load = queue.load_file(&file);
        load.range(0, &mut on_gpu);
        load.run_with_progress(|_, _| second.synchronize().unwrap())
            .unwrap();
        assert_same(&queue.download(&on_gpu).unwrap(), &bytes);
    });
}
