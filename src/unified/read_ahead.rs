//! How much to bring to the host beyond what it asks for.

use super::Offsets;

/// After a launch, this many misses move just what they name: a result, or a few halos.
const EXACT_MISSES: u32 = 8;
const SMALLEST: u64 = 4 << 10;
/// About as much as the link moves in the time that one more miss would cost.
const LARGEST_AT_RANDOM: u64 = 256 << 10;
const LARGEST_IN_ORDER: u64 = 64 << 20;

/// The host's misses since the GPU last used a buffer.
#[derive(Default)]
pub(super) struct ReadAhead {
    misses: u32,
    /// The size of the aligned blocks that the latest miss was widened to, and what that gave.
    block: u64,
    latest: Offsets,
}

impl ReadAhead {
    /// Notes a miss of `wanted` in a buffer of `size` bytes, and gives the span to move for it. Aligned
    /// blocks serve a scan in either direction, and a stride.
    pub(super) fn widen(&mut self, wanted: &Offsets, size: u64) -> Offsets {
        self.misses = self.misses.saturating_add(1);
        if self.misses <= EXACT_MISSES {
            return wanted.clone();
        }
        let is_near = wanted.start <= self.latest.end + self.block
            && self.latest.start <= wanted.end + self.block;
        let largest = if is_near {
            LARGEST_IN_ORDER
        } else {
            LARGEST_AT_RANDOM
        };
        self.block = (2 * self.block).clamp(SMALLEST, largest);
        let start = wanted.start / self.block * self.block;
        self.latest = start..size.min(wanted.end.next_multiple_of(self.block));
        self.latest.clone()
    }
}
