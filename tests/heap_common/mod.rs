//! Tests that run under both constructors. The binary gives `HEAP` and `DRIVER_VISIBLE`.

mod engine;
mod model;

use cuheap::{Kind, KindStats};

pub const MIB: usize = 1 << 20;

pub type Variables = &'static [(&'static str, &'static str)];

pub const PLAIN: Variables = &[("CUHEAP_POLICY", "nomanaged")];
pub const PINNED: Variables = &[("CUHEAP_POLICY", "pinned")];
pub const ALL_PINNED: Variables = &[("CUHEAP_POLICY", "pinned"), ("CUHEAP_MIN_SIZE", "0")];
/// Naming a limit makes `isolated` skip this where managed memory is not allowed.
pub const MANAGED: Variables = &[("CUHEAP_POLICY", "managed"), ("CUHEAP_MANAGED_LIMIT", "4G")];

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

pub fn counters(kind: Kind) -> KindStats {
    cuheap::stats().kind(kind)
}
