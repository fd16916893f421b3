//! The check of a launch's arguments against its kernel's parameters.

use std::sync::Arc;

use bytemuck::Pod;
use cuheap::cudarc::driver::{CudaFunction, sys};
use cuheap::cudarc::nvrtc::Ptx;
use cuheap::{ErrorKind, Queue, Result};
use cuheap_support::{kernels, skip};

use crate::common::*;

/// Launches `kernel`, which takes `n: u64`, a value of four bytes and `data`, with `value`.
fn launch_with(queue: &Queue, kernel: &CudaFunction, value: impl Pod) -> Result<[f32; 2]> {
    let mut data = [1.0f32; 2];
    let mut launch = queue.launch(kernel);
    launch.arg(2u64).arg(value).read_write(&mut data);
    // SAFETY: the kernel stays within `data`, and arguments of other sizes are refused.
    unsafe { launch.run(GRID) }.map(|()| data)
}

fn driver_tells_parameters() -> bool {
    let mut version = 0;
    // SAFETY: the call only writes `version`.
    let outcome = unsafe { sys::cuDriverGetVersion(&mut version) };
    outcome.result().unwrap();
    version >= 12040
}

#[test]
fn arguments_of_the_wrong_size_or_number_are_refused() {
    if !driver_tells_parameters() {
        return skip("needs CUDA 12.4");
    }
    let queue = queue();
    let kernel = kernels::load(queue.context(), "add_f32");
    // The second time, the kernel is a known one.
    for _ in 0..2 {
        assert_fails(
            launch_with(&queue, &kernel, 2.0),
            ErrorKind::InvalidArgument,
            &["signature.rs:", "argument 2 has 8 bytes", "has 4", "2.0f32"],
        );
        for count in [0, 2, 4] {
            let mut launch = queue.launch(&kernel);
            (0..count).for_each(|_| _ = launch.arg(0u64));
            // SAFETY: the launch is refused.
            let outcome = unsafe { launch.run(GRID) };
            let words = format!("arguments is {count}, and the kernel takes 3");
            assert_fails(outcome, ErrorKind::InvalidArgument, &[&words]);
        }
        assert_eq!(launch_with(&queue, &kernel, 2.0f32), Ok([3.0; 2]));
    }
}

#[test]
fn a_kernel_is_checked_anew_after_its_module_was_unloaded() {
    if !driver_tells_parameters() {
        return skip("needs CUDA 12.4");
    }
    under(&[PLAIN], |queue| {
        // The driver may give each kernel the handle of the one before.
        let ptx = include_str!("../../../crates/support/kernels/offload.ptx");
        for _ in 0..4 {
            for (name, suits) in [("add_f32", true), ("multiply_add_f32", false)] {
                let module = queue.context().load_module(Ptx::from_src(ptx))?;
                let outcome = launch_with(queue, &module.load_function(name)?, 2.0f32);
                assert_eq!(outcome.is_ok(), suits, "{name}: {outcome:?}");
                assert_eq!(Arc::strong_count(&module), 1, "it would stay loaded");
                // This is how the check learns of the unloading.
                assert_eq!(Arc::weak_count(&module), usize::from(suits));
            }
        }
        Ok(())
    });
}

#[test]
fn a_driver_that_cannot_tell_parameters_still_launches() {
    const OLD: Variables = &[SIMULATED[0], ("CUHEAP_SIM_DRIVER", "535")];
    const REFUSING: Variables = &[
        SIMULATED[0],
        ("CUHEAP_SIM_REFUSE", "cuFuncGetParamInfo=801"),
    ];
    under(&[OLD, REFUSING], |queue| {
        let kernel = kernels::load(queue.context(), "add_f32");
        assert_eq!(launch_with(queue, &kernel, 2.0f32)?, [3.0; 2]);
        Ok(())
    });
}
