//! How the simulator and a program's modules get into a process.

use std::panic::catch_unwind;

use cudarc::driver::{LaunchConfig, PushKernelArg};
use cudarc::nvrtc::{Ptx, compile_ptx};
use cuheap_support::{isolated_outcome, on_simulator, sim};

use super::simulated;
use crate::common::*;

#[test]
fn a_kernel_comes_from_source_a_file_or_a_binary_with_no_toolkit() {
    simulated(&[], || {
        let (stream, file) = (new_stream(), tempfile::NamedTempFile::new().unwrap());
        std::fs::write(&file, ".version 7.0 .entry k(.param .u32 a, .param .u64 b)").unwrap();
        let source = r#"extern "C" __global__ void k(int value, int* x) { *x += value; }"#;
        let mut sum = stream.alloc_zeros::<i32>(1).unwrap();
        cuheap_test::kernel("k", |value: i32, x: &mut [i32]| x[0] += value);
        for (value, module) in [
            (1, compile_ptx(source).unwrap()),
            (20, Ptx::from_file(file.path())),
            (300, Ptx::from_binary(b"\x7fELF\0".into())),
        ] {
            let module = stream.context().load_module(module).unwrap();
            let function = module.load_function("k").unwrap();
            let mut launch = stream.launch_builder(&function);
            launch.arg(&value).arg(&mut sum);
            // SAFETY: the kernel takes a number and a pointer to one.
            unsafe { launch.launch(LaunchConfig::for_num_elems(1)) }.unwrap();
        }
        assert_eq!(stream.clone_dtoh(&sum).unwrap(), [321]);
        let load = |module| error_code(stream.context().load_module(module));
        assert_eq!(load(Ptx::from_src(source)), 218);
        assert_eq!(
            load(Ptx::from_file(file.path().with_extension("absent"))),
            301
        );
    });
}

#[test]
fn with_no_ptx_a_kernels_parameters_are_those_of_its_closure() {
    simulated(&[], || {
        let queue = cuheap::Queue::open(0).unwrap();
        let module = queue
            .context()
            .load_module(Ptx::from_binary(b"\x7fELF\0".into()));
        let function = module.unwrap().load_function("k").unwrap();
        cuheap_test::kernel("k", |_: f32| {});
        let shape = LaunchConfig::for_num_elems(1);
        // SAFETY: the kernel touches no memory, and cuheap checks the sizes of its arguments.
        unsafe {
            assert!(queue.launch(&function).arg(1.0f64).run(shape).is_err());
            queue.launch(&function).arg(1.0f32).run(shape).unwrap();
        }
    });
}

#[test]
fn another_program_gets_the_same_simulator_from_a_file_or_from_memory() {
    for (variable, name) in [
        ("CUHEAP_SIM_GPUS", "cuheap_sim"),
        ("CUHEAP_SIM_HIDE", "memfd:libcuda"),
    ] {
        simulated(&[(variable, "1")], || {
            let maps = cuheap_test::command("cat").arg("/proc/self/maps").output();
            let maps = String::from_utf8(maps.unwrap().stdout).unwrap();
            // A program that has left its target folder always loads from memory.
            assert!(
                maps.contains(name) || maps.contains("memfd:libcuda"),
                "{maps}"
            );
        });
    }
}

#[test]
fn the_choice_of_driver_is_a_switch() {
    simulated(&[("CUHEAP_SIM", " Yes ")], || assert!(on_simulator()));
    simulated(&[("CUHEAP_SIM", "NONE")], || assert!(!on_simulator()));
    let mut harness = std::process::Command::new(std::env::current_exe().unwrap());
    let output = harness
        .arg("--list")
        .env("CUHEAP_SIM", "gpu")
        .output()
        .unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert!(said.contains("CUHEAP_SIM takes 1, 0 or none"), "{said}");
    if let Some(outcome) = isolated_outcome(&[("CUHEAP_SIM_QUIET", "0")], || {}) {
        assert!(outcome.stderr.contains("not on a GPU"));
    }
}

#[test]
fn the_controls_refuse_a_misspelt_call_and_a_code_that_cudarc_lacks() {
    simulated(&[("CUHEAP_SIM_HIDE", "cuMemAlloc*")], || {
        assert_eq!(sim::calls("cuMemAlloc") + sim::calls("cuMemAlloc_v2"), 0);
        assert!(catch_unwind(|| sim::calls("cuMemAloc")).is_err());
        assert!(catch_unwind(|| sim::refuse("cuMem", 2)).is_err());
        assert!(catch_unwind(|| sim::fail_nth_call(1, 12345)).is_err());
        assert!(catch_unwind(|| sim::refuse("cuInit", 0)).is_err());
    });
}
