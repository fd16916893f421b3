//! Which small blocks the global heap must look up before a thread's cache may have them.
//!
//! Those are marked blocks, and blocks from another arena than the caches hold. Plain segments lie far
//! from all others, so the address alone clears most blocks of being from another arena.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crossbeam::utils::CachePadded;

use super::class::{CLASSES, Class};

/// By class. The low half counts marked blocks. The high half has a bit for each zone in which another
/// arena has served the global heap. Relaxed is enough: whatever hands a block to its freer comes after
/// the change.
static WORDS: CachePadded<[AtomicU64; CLASSES]> =
    CachePadded::new([const { AtomicU64::new(0) }; CLASSES]);
const MARKED: u64 = u32::MAX as u64;
/// A zone is a thirty-second of the address space of x86-64.
const ZONE_SHIFT: u32 = 42;

#[inline(always)]
fn zone_of(addr: usize) -> u64 {
    1 << ((addr as u64 >> ZONE_SHIFT) % 32 + 32)
}

#[inline(always)]
pub(super) fn needs_lookup(class: Class, addr: usize) -> bool {
    let word = WORDS[class.index()].load(Relaxed);
    word != 0 && word & (MARKED | zone_of(addr)) != 0
}

fn add_zones(class: Class, zones: u64) {
    if WORDS[class.index()].load(Relaxed) & zones != zones {
        WORDS[class.index()].fetch_or(zones, Relaxed);
    }
}

/// Notes that the global heap is handing out a block that is not from the first cache's arena.
pub(super) fn note_stranger(class: Class, addr: usize) {
    add_zones(class, zone_of(addr));
}

/// Notes that threads' caches hold blocks of different arenas.
pub(super) fn note_mixed_caches() {
    Class::all().for_each(|class| add_zones(class, !MARKED));
}

pub(super) fn note_marked(class: Class) {
    WORDS[class.index()].fetch_add(1, Relaxed);
}

pub(super) fn note_unmarked(class: Class) {
    WORDS[class.index()].fetch_sub(1, Relaxed);
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use std::alloc::Layout;

    use super::*;
    use crate::Kind;
    use crate::heap::Allocation;

    #[test]
    fn a_block_in_another_mapping_costs_plain_blocks_no_lookup() {
        // No other test marks blocks of this size.
        let layout = Layout::new::<[u8; 40_000]>();
        let class = Class::of(layout).unwrap();
        let plain = Allocation::new(Kind::Plain, layout, false).unwrap();
        let other = memmap2::MmapMut::map_anon(layout.size()).unwrap();
        let addresses = [plain.ptr().addr().get(), other.as_ptr().addr()];
        note_stranger(class, addresses[1]);
        assert_eq!(
            addresses.map(|addr| needs_lookup(class, addr)),
            [false, true]
        );
        note_marked(class);
        assert!(needs_lookup(class, addresses[0]));
        note_unmarked(class);
    }
}
