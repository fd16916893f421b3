use std::time::{Duration, Instant};

use cudarc::driver::CudaContext;
use cuheap_support::sim::{self, Memory, Usage};
use cuheap_support::{isolated, on_simulator};

use super::simulated;
use crate::common::*;

#[test]
fn the_device_may_be_missing() {
    simulated(&[("CUHEAP_SIM_GPUS", "0")], || {
        assert_eq!(error_code(CudaContext::new(0)), 100)
    });
}

#[test]
fn the_simulator_may_be_left_out() {
    isolated(&[("CUHEAP_SIM", "none")], || assert!(!on_simulator()));
}

#[test]
fn symbols_may_be_missing() {
    let has = |name| symbol::<usize>(name).is_some();
    let names = ["cuInit", "cuMemAdvise", "cuMemAdvise_v2", "cuStreamQuery"];
    for (hidden, found) in [
        ("cuMemAdvise_v2,cuStream*", [true, true, false, false]),
        ("*", [false; 4]),
    ] {
        simulated(&[("CUHEAP_SIM_HIDE", hidden)], || {
            assert_eq!(names.map(has), found)
        });
    }
}

#[test]
fn pins_may_be_refused_or_slow_and_are_counted() {
    simulated(&[("CUHEAP_SIM_MAX_PIN_BYTES", "4096")], || {
        let (_stream, memory) = (new_stream(), pages(2 * PAGE));
        assert_eq!(try_register(&memory), 2);
        sim::refuse_pins_above(2 * PAGE);
        sim::set_pin_delay(STALL / 10);
        let start = Instant::now();
        let pinned = register(&memory);
        assert!(start.elapsed() >= STALL / 10);
        assert_eq!(sim::pinned_bytes(), 2 * PAGE);
        drop(pinned);
        assert_eq!(
            sim::usage(Memory::Registered),
            Usage {
                bytes: 0,
                peak_bytes: 2 * PAGE,
                live: 0,
                total: 1
            }
        );
        assert_eq!(sim::calls("cuMemHostRegister"), 2);
    });
}

#[test]
fn a_full_device_refuses_until_a_block_is_freed() {
    simulated(&[], || {
        let stream = new_stream();
        sim::set_device_bytes(3 * MIB);
        let block = stream.alloc_zeros::<u8>(2 * MIB).unwrap();
        assert_eq!(stream.context().mem_get_info().unwrap(), (MIB, 3 * MIB));
        assert_eq!(error_code(stream.alloc_zeros::<u8>(3 * MIB)), 2);
        drop(block);
        let _whole = stream.alloc_zeros::<u8>(3 * MIB).unwrap();
        assert_eq!(sim::usage(Memory::Device).bytes, 3 * MIB);
    });
}

#[test]
fn a_fault_fires_once_on_the_chosen_call() {
    simulated(&[], || {
        let _stream = new_stream();
        let three_calls = || {
            [
                code!(cuInit(0)),
                code!(cuCtxSynchronize()),
                code!(cuCtxSynchronize()),
            ]
        };
        let (fault, before) = (sim::fail_nth_call(2, 999), sim::total_calls());
        assert_eq!(three_calls(), [0, 999, 0]);
        assert_eq!(
            (fault.fired(), sim::total_calls() - before),
            (Some("cuCtxSynchronize"), 3)
        );

        let fault = sim::fail_nth_call(4, 2);
        assert_eq!(
            (three_calls(), fault.fired(), three_calls()),
            ([0; 3], None, [0; 3])
        );

        let _sticky = sim::fail_nth_call_to("cuCtxSynchronize", 2, 719);
        assert_eq!([three_calls(), three_calls()], [[0, 0, 719], [0, 719, 719]]);
    });
}

#[test]
fn refusals_last_until_they_are_dropped() {
    simulated(
        &[("CUHEAP_SIM_REFUSE", "cuMemHostRegister=801, cuMemAlloc=2")],
        || {
            let (_stream, memory) = (new_stream(), pages(PAGE));
            let refusal = sim::refuse("cuCtxSynchronize", 999);
            for _ in 0..3 {
                let codes = [
                    try_register(&memory),
                    code!(cuMemAlloc_v2(&mut 0, 1)),
                    code!(cuCtxSynchronize()),
                ];
                assert_eq!(codes, [801, 2, 999]);
            }
            drop(refusal);
            assert_eq!((code!(cuCtxSynchronize()), try_register(&memory)), (0, 801));
        },
    );
}

#[test]
fn sizes_are_written_as_cuheaps_are() {
    for size in ["256M", " 0.25 GiB ", "268435456"] {
        simulated(&[("CUHEAP_SIM_DEVICE_BYTES", size)], || {
            assert_eq!(new_stream().context().mem_get_info().unwrap().1, 256 * MIB);
        });
    }
}

#[test]
fn a_bad_value_stops_the_program_and_says_what_would_do() {
    if !on_simulator() {
        return cuheap_support::skip("needs the simulator");
    }
    for (name, value, takes) in [
        ("CUHEAP_SIM_DEVICE_BYTES", "12 cows", "a size such as"),
        ("CUHEAP_SIM_GPUS", "64", "a number from 0 to 63"),
        ("CUHEAP_SIM_POOLS", "maybe", "1, true"),
        ("CUHEAP_SIM_DRIVER", "390", "a driver branch"),
        (
            "CUHEAP_SIM_REFUSE",
            "cuInit",
            "calls with their error codes",
        ),
    ] {
        let mut program = std::process::Command::new(std::env::current_exe().unwrap());
        let output = program.arg("--list").env(name, value).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(2), "{message}");
        assert!(
            message.contains(&format!("{name} takes {takes}")),
            "{message}"
        );
    }
}

#[test]
fn jitter_delays_work_and_keeps_its_order() {
    simulated(&[], || {
        let (streams, start) = ([new_stream(), new_stream()], Instant::now());
        let data = streams[0].alloc_zeros::<u32>(1).unwrap();
        sim::set_jitter(1, STALL / 100);
        for turn in 1..=100 {
            streams[turn % 2].join(&streams[1 - turn % 2]).unwrap();
            add(&streams[turn % 2], 1, 1, address(&data));
        }
        assert_eq!(streams[0].clone_dtoh(&data).unwrap(), [100]);
        assert!(start.elapsed() > STALL / 4);
    });
}

#[test]
fn a_call_delay_slows_each_driver_call() {
    simulated(&[], || {
        let _stream = new_stream();
        sim::set_call_delay(Duration::from_millis(4));
        let began = Instant::now();
        (0..50).for_each(|_| call!(cuCtxGetDevice(&mut 0)));
        assert!(began.elapsed() > Duration::from_millis(50));
    });
}
