//! Plain segments, which grow and shrink at their upper end.
//!
//! Address space that is only reserved still counts against `ulimit -v` and the limit of `mlockall`.
//! So none is: a segment is placed far from other mappings, and takes the room above it if that is
//! still free when it is needed.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::os::OsMapping;
use crate::driver::Refusal;
use crate::registry::{self, CHUNK};

const PLACES: usize = 256;
/// How many places are tried before the system is left to choose.
const TRIES: usize = 4;

/// Addresses that each have a two-thousandth of the address space above them. Linux maps downwards
/// from a random address near the top, and these lie from six to seven eighths of the way up to it.
fn places() -> impl Iterator<Item = usize> {
    static TOP: AtomicUsize = AtomicUsize::new(0);
    if TOP.load(Relaxed) == 0 {
        let probe = OsMapping::reserve(CHUNK);
        TOP.store(probe.map_or(0, |probe| probe.range().start), Relaxed);
    }
    let top = TOP.load(Relaxed);
    (1..=PLACES).map(move |index| (top / 4 * 3 + top / 8 / PLACES * index) / CHUNK * CHUNK)
}

pub(super) fn obtain(len: usize) -> Result<OsMapping, Refusal> {
    let free = places().filter(|&base| registry::segment_at(base).is_none());
    let placed = free
        .take(TRIES)
        .find_map(|base| OsMapping::sparse_at(base, len));
    placed.map_or_else(|| OsMapping::sparse(len), Ok)
}
