//! Tests that run under both constructors. The binary gives `HEAP` and `DRIVER_VISIBLE`.

mod copies;
mod engine;
mod fallbacks;
mod fork;
pub mod forking;
mod gpu;
mod model;
mod scopes;
mod settings;

use std::hint::black_box;
use std::time::{Duration, Instant};

use cuheap::{Kind, KindStats};
use cuheap_support::{Outcome, isolated_outcome};

pub use model::holds_only;

pub const MIB: usize = 1 << 20;

pub type Variables = &'static [(&'static str, &'static str)];

pub const PLAIN: Variables = &[("CUHEAP_POLICY", "nomanaged")];
pub const PINNED: Variables = &[("CUHEAP_POLICY", "pinned")];
pub const ALL_PINNED: Variables = &[("CUHEAP_POLICY", "pinned"), ("CUHEAP_MIN_SIZE", "0")];
/// Naming a limit makes `isolated` skip this where managed memory is not allowed.
pub const MANAGED: Variables = &[("CUHEAP_POLICY", "managed"), ("CUHEAP_MANAGED_LIMIT", "4G")];
/// Makes `isolated` skip on a GPU.
pub const SIMULATOR: (&str, &str) = ("CUHEAP_SIM", "1");

/// Each policy, and the kind that it gives a large block under this binary's constructor.
pub fn policies() -> [(Variables, Kind); 4] {
    let managed = if crate::DRIVER_VISIBLE {
        Kind::Managed
    } else {
        Kind::Plain
    };
    [
        (PLAIN, Kind::Plain),
        (PINNED, Kind::Pinned),
        (ALL_PINNED, Kind::Pinned),
        (MANAGED, managed),
    ]
}

pub fn with<'a>(variables: Variables, more: &[(&'a str, &'a str)]) -> Vec<(&'a str, &'a str)> {
    [variables, more].concat()
}

pub fn counters(kind: Kind) -> KindStats {
    cuheap::stats().kind(kind)
}

/// A vector that is really allocated and written.
pub fn filled(len: usize, byte: u8) -> Vec<u8> {
    black_box(vec![byte; len])
}

/// Resident bytes, counting a page that is mapped twice once.
pub fn resident() -> usize {
    let text = std::fs::read_to_string("/proc/self/smaps_rollup").unwrap();
    let line = text
        .lines()
        .find_map(|line| line.strip_prefix("Pss:"))
        .unwrap();
    line.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
}

#[track_caller]
pub fn eventually(holds: impl Fn() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(
            began.elapsed() < Duration::from_secs(60),
            "{}",
            cuheap::stats()
        );
        std::thread::sleep(Duration::from_millis(50));
    }
}

/// Runs `body` in a child, which must succeed and print one line of cuheap's for each of `lines`.
#[track_caller]
pub fn says(variables: &[(&str, &str)], lines: &[&str], body: impl FnOnce()) {
    if let Some(Outcome { status, stderr, .. }) = isolated_outcome(variables, body) {
        assert!(status.success(), "{variables:?}: {status}\n{stderr}");
        let said: Vec<_> = stderr
            .lines()
            .filter(|line| line.starts_with("cuheap: "))
            .collect();
        let each = |expected: &&str| said.iter().any(|line| line.contains(expected));
        assert!(
            said.len() == lines.len() && lines.iter().all(each),
            "{variables:?}\n{stderr}"
        );
    }
}
