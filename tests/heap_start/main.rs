//! The heap leaves the driver alone until `main`. The usual harness would allocate before any test.

use std::hint::black_box;
use std::process::Command;

use cuheap::{Config, Heap, Kind, configure, kind_of};
use cuheap_support::{on_simulator, sim, skip};

cuheap_support::init!();

#[global_allocator]
// SAFETY: nothing here is copied to a GPU.
static HEAP: Heap = unsafe { Heap::driver_visible() };

const CHILD: &str = "CUHEAP_TEST_START";

fn main() {
    if !on_simulator() {
        return skip("needs the simulator");
    }
    // Nothing allocates up to the first block.
    let calls = sim::total_calls();
    let configured = configure(Config::new().device(1));
    let first = black_box(Box::new(1u8));
    let Ok(kind) = std::env::var(CHILD) else {
        return run_children();
    };
    assert_eq!((calls, configured), (0, Ok(())));
    assert_eq!(kind_of(&raw const *first).to_string(), kind);
    assert!(sim::has_context(1) && !sim::has_context(0));
    cuheap::validate_heap().unwrap();
}

fn run_children() {
    for (policy, kind, setting) in [
        ("managed", Kind::Managed, ("CUHEAP_MANAGED_LIMIT", "1G")),
        ("pinned", Kind::Pinned, ("CUHEAP_MIN_SIZE", "0")),
        ("pinned", Kind::Plain, ("CUHEAP_RESERVE", "8M")),
    ] {
        let status = Command::new(std::env::current_exe().unwrap())
            .envs([("CUHEAP_POLICY", policy), ("CUHEAP_SIM_GPUS", "2"), setting])
            .env(CHILD, kind.to_string())
            .status();
        assert!(status.unwrap().success(), "{policy} with {setting:?}");
    }
}
