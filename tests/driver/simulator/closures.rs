//! Closures in place of kernels: their arguments, and what each mistake is met with.

use std::sync::{Arc, Barrier};

use cudarc::driver::{CudaStream, DriverError, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;
use cuheap_support::isolated_outcome;
use cuheap_test::{Ptr, kernel, sim};

use super::simulated;
use crate::common::*;

const SHAPE: LaunchConfig = LaunchConfig {
    grid_dim: (2, 3, 4),
    block_dim: (5, 6, 7),
    shared_mem_bytes: 8,
};

/// Runs the kernel `k`, whose PTX has parameters of these types, and waits for it.
fn run(stream: &Arc<CudaStream>, types: &[&str], words: &[u64]) -> Result<(), DriverError> {
    let parameters = Vec::from_iter(types.iter().map(|it| format!(".param {it} p")));
    let ptx = format!(
        ".version 7.0\n.entry k({}) {{ ret; }}",
        parameters.join(",")
    );
    let module = stream.context().load_module(Ptx::from_src(ptx))?;
    let function = module.load_function("k")?;
    let mut launch = stream.launch_builder(&function);
    for word in words {
        launch.arg(word);
    }
    // SAFETY: no parameter is larger than a word, and the simulator checks every access.
    unsafe { launch.launch(SHAPE) }?;
    stream.synchronize()
}

fn run_on(stream: &Arc<CudaStream>, pointers: &[u64]) -> Result<(), DriverError> {
    run(stream, &vec![".u64"; pointers.len()], pointers)
}

/// `body` gets the address of four `u32`s, and must fail with this code and these words on stderr.
#[track_caller]
fn fails(
    code: u32,
    words: &str,
    body: impl FnOnce(&Arc<CudaStream>, u64) -> Result<(), DriverError>,
) {
    let variables = [("CUHEAP_SIM", "1")];
    let outcome = isolated_outcome(&variables, || {
        let stream = new_stream();
        let data = stream.alloc_zeros::<u32>(4).unwrap();
        assert_eq!(error_code(body(&stream, address(&data))), code);
    });
    if let Some(outcome) = outcome {
        outcome.assert_success(&variables);
        let said = &outcome.stderr;
        assert!(said.contains(words) && said.contains("`k`"), "{said}");
    }
}

#[test]
fn a_closure_gets_values_structs_and_the_shape() {
    #[derive(Clone, Copy, bytemuck::AnyBitPattern)]
    #[repr(C)]
    struct Padded(u8, u32);

    simulated(&[], || {
        let (stream, (sender, seen)) = (new_stream(), std::sync::mpsc::channel());
        kernel("k", move |a: i8, it: LaunchConfig, b: f64, c: Padded| {
            let shape = (it.grid_dim, it.block_dim, it.shared_mem_bytes);
            sender.send((a, b, c.0, c.1, shape)).unwrap();
        });
        let words = [0xFF, 2.5f64.to_bits(), 7 << 32 | 3];
        run(&stream, &[".u8", ".f64", ".b64"], &words).unwrap();
        assert_eq!(
            seen.try_recv(),
            Ok((-1, 2.5, 3, 7, ((2, 3, 4), (5, 6, 7), 8)))
        );
    });
}

#[test]
fn a_slice_ends_with_its_allocation_or_where_another_argument_begins() {
    simulated(&[], || {
        let (stream, (sender, lens)) = (new_stream(), std::sync::mpsc::channel());
        let data = stream.clone_htod(&[1u32, 2, 3, 4, 5]).unwrap();
        let at = |index: u64| address(&data) + 4 * index;
        kernel(
            "k",
            move |a: &[u32], b: &[u32], c: &mut [u32], d: &mut [u32]| {
                sender.send([a.len(), b.len(), c.len(), d.len()]).unwrap();
                c.fill(a[0] + 10);
                d.fill(0);
            },
        );
        for (pointers, expected) in [
            ([at(0), at(0), at(4), at(2)], [2, 2, 1, 2]),
            ([at(1), at(2), at(0), 0], [4, 3, 1, 0]),
            ([at(1), at(5), at(5), at(5)], [4, 0, 0, 0]),
        ] {
            run_on(&stream, &pointers).unwrap();
            assert_eq!(lens.try_recv(), Ok(expected));
        }
        assert_eq!(stream.clone_dtoh(&data).unwrap(), [12, 2, 0, 0, 11]);
    });
}

#[test]
fn pointers_may_overlap_and_lead_to_pinned_memory() {
    simulated(&[], || {
        let (stream, mut memory) = (new_stream(), pages(PAGE));
        memory[0] = 1;
        let _pinned = register(&memory);
        let double = |x: Ptr<u8>, y: Ptr<u8>| {
            (x.read(3).iter().zip(y.write(3))).for_each(|(x, y)| y.set(2 * x.get()));
        };
        // SAFETY: it stays within `memory`, which nothing borrows while it runs.
        unsafe { cuheap_test::host_memory_kernel("k", double) };
        let start = memory.as_ptr() as u64;
        run_on(&stream, &[start, start + 1]).unwrap();
        assert_eq!(memory[..5], [1, 2, 4, 8, 0]);
    });
}

#[test]
fn a_safe_closure_cannot_reach_host_memory_by_any_address() {
    fails(719, "`host_memory_kernel`", |stream, data| {
        let pinned = host_alloc(4) as u64;
        kernel("k", move |x: Ptr<u8>| _ = x.at::<u8>(pinned).write(1));
        run_on(stream, &[data])
    });
}

#[test]
fn a_launch_is_refused_without_a_closure_that_suits_the_ptx() {
    fails(500, "has no closure", |stream, _| run(stream, &[], &[]));
    for (types, words) in [
        (
            &[".u32"][..],
            "it takes 2, not 1. The closure has (u32, &[f32])",
        ),
        (&[".u64", ".u64"], "parameter 1 differs"),
        (&[".f32", ".u64"], "the PTX has (.f32, .u64)"),
        (&[".u32", ".f64"], "parameter 2 differs"),
    ] {
        fails(1, words, |stream, data| {
            kernel("k", |_: u32, _: &[f32]| {});
            let refused = run(stream, types, &[0, data]);
            run(stream, &[".b32", ".b64"], &[0, data]).expect("the context is still good");
            refused
        });
    }
}

#[test]
fn a_panic_fails_the_kernel_and_not_the_process() {
    fails(719, "the len is 4 but the index is 4", |stream, data| {
        kernel("k", |x: &mut [u32]| x[4] = 1);
        run_on(stream, &[data])
    });
}

#[test]
fn a_slice_must_be_aligned_device_memory() {
    let run = |stream: &Arc<CudaStream>, pointer| {
        kernel("k", |_: LaunchConfig, _: &[u32]| {});
        run_on(stream, &[pointer])
    };
    fails(716, "not a multiple of 4", |stream, data| {
        run(stream, data + 2)
    });
    fails(700, "parameter 1 is 0x", |stream, _| {
        run(stream, pages(PAGE).as_ptr() as u64)
    });
    fails(719, "take it as a `Ptr`", |stream, _| {
        run(stream, host_alloc(4) as u64)
    });
}

#[test]
fn nothing_aliases_a_mutable_slice_or_writes_a_shared_one() {
    fails(719, "parameters 1 and 2 are the same", |stream, data| {
        kernel("k", |_: &mut [u32], _: &mut [u32]| {});
        run_on(stream, &[data, data])
    });
    fails(719, "parameters 1 and 2 are the same", |stream, data| {
        kernel("k", |_: &[u32], _: &mut [u32]| {});
        run_on(stream, &[data, data])
    });
    fails(719, "overlaps the slice of parameter 2", |stream, data| {
        kernel("k", |x: Ptr<u32>, _: &mut [u32]| _ = x.read(2));
        run_on(stream, &[data, data + 4])
    });
    fails(719, "overlaps the slice of parameter 1", |stream, data| {
        kernel("k", |_: &[u32], x: Ptr<u32>| _ = x.read(4));
        run_on(stream, &[data, data]).unwrap();
        kernel("k", |_: &[u32], x: Ptr<u32>| _ = x.write(1));
        run_on(stream, &[data, data])
    });
}

#[test]
fn a_pointer_stays_within_its_allocation_and_a_failure_names_the_line() {
    for len in [5, -1, i64::MAX] {
        fails(700, file!(), |stream, data| {
            kernel("k", move |x: Ptr<u32>| _ = x.write(len));
            run_on(stream, &[data])
        });
    }
}

#[test]
fn a_driver_call_from_a_closure_fails_and_does_not_hang() {
    simulated(&[], || {
        kernel("k", || assert_eq!(code!(cuCtxSynchronize()), 800));
        run(&new_stream(), &[], &[]).unwrap();
        assert_eq!(sim::calls_in_callbacks(), 1);
    });
}

#[test]
fn threads_launch_their_own_closures_or_else_the_latest() {
    simulated(&[], || {
        let give = |value: u32| kernel("k", move |x: &mut [u32]| x[0] = value);
        let result = || {
            let stream = new_stream();
            let data = stream.alloc_zeros::<u32>(1).unwrap();
            run_on(&stream, &[address(&data)]).unwrap();
            stream.clone_dtoh(&data).unwrap()[0]
        };
        let both_given = &Barrier::new(2);
        std::thread::scope(|scope| {
            for value in [1, 2] {
                scope.spawn(move || {
                    give(value);
                    both_given.wait();
                    assert_eq!(result(), value);
                });
            }
        });
        give(3);
        assert_eq!(std::thread::spawn(result).join().unwrap(), 3);
    });
}
