//! How much idle pageable memory an arena keeps while there is no janitor.
//!
//! A program with one thread may go to sleep after any free, so memory has to go back in that call.
//! A loop would then fault its buffers in again each time. So what is purged and soon needed again
//! is kept from then on.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use crate::base::coarse_time;

/// What is always allowed.
const FLOOR: usize = 4 << 20;
const EARNED_MAX: usize = 192 << 20;
/// A longer block always goes back.
const RECYCLED_MAX: usize = 64 << 20;
const SOON: Duration = Duration::from_secs(1);

/// A number of bytes, which lapses when it has not grown for a while. Racing changes may be lost.
pub(super) struct Recent {
    bytes: AtomicUsize,
    /// In milliseconds of [`coarse_time`].
    until: AtomicU64,
}

impl Recent {
    pub const fn new() -> Self {
        Self {
            bytes: AtomicUsize::new(0),
            until: AtomicU64::new(0),
        }
    }

    pub fn add(&self, bytes: usize) {
        if bytes > 0 {
            self.bytes.store(self.take(usize::MAX) + bytes, Relaxed);
            (self.until).store((coarse_time() + SOON).as_millis() as u64, Relaxed);
        }
    }

    /// Takes up to `most` of the bytes, and gives their number.
    pub fn take(&self, most: usize) -> usize {
        let bytes = self.bytes.load(Relaxed);
        if bytes == 0 {
            return 0;
        }
        let has_lapsed = coarse_time().as_millis() as u64 >= self.until.load(Relaxed);
        let bytes = if has_lapsed { 0 } else { bytes };
        self.bytes.store(bytes.saturating_sub(most), Relaxed);
        bytes.min(most)
    }
}

pub(super) struct Allowance {
    earned: usize,
    /// The bytes that were purged for being over it and have not been needed since.
    pub purged: Recent,
    /// The bytes that are out of the page heap, and the most that have been.
    pub used: usize,
    most_used: usize,
}

impl Allowance {
    pub const fn new() -> Self {
        Self {
            earned: 0,
            purged: Recent::new(),
            used: 0,
            most_used: 0,
        }
    }

    /// How many of `idle` bytes should go back. It is enough to make the next few frees need none.
    #[inline]
    pub fn excess(&self, idle: usize) -> usize {
        match idle > FLOOR + self.earned {
            true => idle - self.earned - FLOOR / 2,
            false => 0,
        }
    }

    /// Notes that `len` bytes are taken, of which `fresh` are not resident.
    #[inline]
    pub fn on_take(&mut self, len: usize, fresh: usize) {
        // What passes the most that was ever used would have been fresh anyway.
        let again = fresh.min(self.most_used - self.used);
        if again > 0 && len <= RECYCLED_MAX {
            let missed = self.purged.take(again);
            // Twice over, since free memory does not come in the sizes that are wanted.
            self.earned = (self.earned + 2 * missed).min(EARNED_MAX);
        }
        self.used += len;
        self.most_used = self.most_used.max(self.used);
    }

    #[inline]
    pub fn on_give(&mut self, len: usize) {
        self.used -= len;
    }

    /// Notes that `bytes` have lain idle for a whole round.
    pub fn on_unneeded(&mut self, bytes: usize) {
        self.earned = self.earned.saturating_sub(2 * bytes);
    }
}
