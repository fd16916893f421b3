//! Buffers lent to cudarc, in the way that cuBLAS borrows them.

use std::panic::{AssertUnwindSafe, catch_unwind};

use cuheap::cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, PushKernelArg};
use cuheap::{ErrorKind, Unified};
use cuheap_support::{Gate, kernels};

use crate::common::*;

const N: usize = 64 * KIB;

/// `y[..len] += x[..len]`, through cudarc's traits alone.
pub fn accumulate_as_cublas(
    stream: &CudaStream,
    x: &impl DevicePtr<u32>,
    y: &mut impl DevicePtrMut<u32>,
    len: usize,
) {
    let kernel = kernels::load(stream.context(), "accumulate_u32");
    let (x, _x_guard) = x.device_ptr(stream);
    let (y, _y_guard) = y.device_ptr_mut(stream);
    // SAFETY: the tests pass at least `len` elements in each, and the guards outlive the launch.
    unsafe {
        stream
            .launch_builder(&kernel)
            .arg(&len)
            .arg(&x)
            .arg(&y)
            .launch(GRID)
    }
    .unwrap();
}

#[test]
fn layers_that_do_not_fit_pass_through_guards_with_no_wait() {
    limited("4M", |queue| {
        let weights: Vec<_> = (0..24)
            .map(|layer| Unified::from_fn(N, |_| layer))
            .collect();
        let mut sum = Unified::<[u32]>::zeroed(N);
        let mut pass = || {
            (weights.iter())
                .for_each(|layer| accumulate_as_cublas(queue.stream(), layer, &mut sum, N));
            Ok(())
        };
        moved(&mut pass);
        moved(&mut pass);
        let gate = Gate::on(queue.stream());
        let third = moved(&mut pass);
        assert!(gate.is_shut());
        drop(gate);
        // 25 blocks, room for 16, and two slots.
        assert!(third.uploaded.calls <= 12, "{third:?}");
        assert!(sum.iter().all(|&n| n == 3 * (0..24).sum::<u32>()));
        Ok(())
    });
}

#[test]
fn a_guard_keeps_its_range_until_it_is_dropped() {
    limited("384K", |queue| {
        let (x, mut y) = (Unified::from(counting(0..N)), Unified::<[u32]>::zeroed(N));
        let guard = x.device_ptr(queue.stream());
        assert_eq!(
            add(queue, &mut y, N, 1).unwrap_err().kind(),
            ErrorKind::OutOfMemory
        );
        let lend = AssertUnwindSafe(|| drop(y.device_ptr(queue.stream())));
        assert!(catch_unwind(lend).is_err());
        drop(guard);
        add(queue, &mut y, N, 1)?;
        assert_eq!((y[N - 1], x[N - 1]), (1, N as u32 - 1));
        Ok(())
    });
}

#[test]
fn cudarcs_builder_and_copies_take_it() {
    limited("640K", |queue| {
        let stream = queue.context().default_stream();
        let kernel = kernels::load(queue.context(), "accumulate_u32");
        let (mut x, mut y) = (Unified::from(counting(0..N)), Unified::<[u32]>::zeroed(N));
        let mut launch = stream.launch_builder(&kernel);
        launch.arg(&N).arg(&x).arg(&mut y);
        for _ in 0..2 {
            // SAFETY: both have `N` elements.
            unsafe { launch.launch(GRID) }?;
            assert_eq!(
                on_gpu(queue, N, 1).unwrap_err().kind(),
                ErrorKind::OutOfMemory
            );
        }
        drop(launch);
        assert_eq!(stream.clone_dtoh(&y.view(..3))?, [0, 2, 4]);
        x[0] = 5;
        let slice = stream.clone_htod(&y)?;
        stream.memcpy_dtoh(&slice, &mut x)?;
        assert_eq!(
            (on_gpu(queue, 2 * N, 1)?[0], x[N - 1]),
            (1, 2 * (N as u32 - 1))
        );
        Ok(())
    });
}
