//! How small blocks pass between a thread's cache and the slabs.

use super::Thread;
use crate::backing::janitor;
use crate::driver::Refusal;
use crate::heap::class::Class;
use crate::heap::density;
use crate::heap::span::Span;

/// The most blocks that one refill takes.
const BATCH_MAX: usize = 128;
/// One refill in this many stands for the rest in the work that is done now and then.
const SAMPLE: u8 = 64;

/// Which way blocks are going: out of a bin, which stops when it is empty, or into it.
#[derive(Clone, Copy)]
enum Flow {
    Out,
    In,
}

impl Thread {
    /// Notes that a bin has stopped `flow`, and says whether it last stopped the other.
    #[inline]
    fn note_stop(&self, class: Class, flow: Flow) -> bool {
        let (this, other) = (
            &self.stopped[flow as usize],
            &self.stopped[1 - flow as usize],
        );
        let bit = 1 << class.index();
        this.set(this.get() | bit);
        other.replace(other.get() & !bit) & bit != 0
    }

    /// Widens a full bin, or else returns a batch of its blocks to their slabs.
    pub fn make_room(&self, class: Class) {
        let has_turned = self.note_stop(class, Flow::In);
        if !self.cache.widen(class, has_turned) {
            let capacity = self.bin(class).capacity();
            self.shed(class, capacity - self.cache.batch(class, !has_turned));
        }
    }

    /// Takes a batch from the home arena: one block for the caller, and the rest for the bin.
    #[inline]
    pub fn refill(&self, class: Class) -> Result<usize, Refusal> {
        let bin = self.bin(class);
        if !bin.is_empty() {
            // It has holes, and perhaps blocks below them.
            self.shed(class, usize::MAX);
            if let Some(addr) = bin.pop() {
                return Ok(addr);
            }
        }
        let has_turned = self.note_stop(class, Flow::Out);
        // A bin that is still growing may be a short-lived need, and gets only half its room filled.
        let is_steady = !self.cache.widen(class, has_turned) && !has_turned;
        // Not straight into the bin, because getting a segment may run code that allocates.
        let mut batch = [0; BATCH_MAX];
        let batch = &mut batch[..self.cache.batch(class, is_steady).clamp(1, BATCH_MAX)];
        let home = self.home();
        let taken = home.take_blocks(class, self.shard.get(), batch)?;
        batch[..taken]
            .iter()
            .for_each(|&addr| prefetch_for_writing(addr));
        let (first, rest) = (batch[0], &mut batch[1..taken]);
        if home != self.home() || !bin.fill(rest) {
            // SAFETY: the blocks were just taken.
            unsafe { home.put_blocks(class, rest, self.shard()) };
        }
        self.refills.update(|count| (count + 1) % SAMPLE);
        if self.refills.get() == 0 {
            // SAFETY: the block is small, and was just taken.
            density::on_busy_slab(unsafe { Span::slab_at(first) });
            janitor::stand_in();
        }
        Ok(first)
    }

    /// Returns all but the newest `keep` blocks of a bin to their slabs.
    fn shed(&self, class: Class, keep: usize) {
        let shed = |blocks: &mut [usize]| {
            let count = blocks.len().saturating_sub(keep);
            // SAFETY: cached blocks are allocated, unmarked and from the home arena.
            unsafe {
                self.home()
                    .put_blocks(class, &mut blocks[..count], self.shard())
            };
            count
        };
        if !self.bin(class).is_empty() {
            // SAFETY: only its own thread calls this, and freeing blocks runs nothing that uses a cache.
            unsafe { self.cache.with_blocks(class, shed) };
        }
    }

    pub fn flush(&self) {
        Class::all().for_each(|class| self.shed(class, 0));
    }
}

/// Another core may hold a block's first line, and fetching a batch of them at once hides the wait.
/// A prefetch never faults, so it migrates no managed page.
#[inline(always)]
fn prefetch_for_writing(_addr: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: it is only a hint. The intrinsic would need a target feature to ask for writing.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) _addr, options(nostack, readonly, preserves_flags));
    }
}

#[cfg(test)]
mod tests {
    use std::alloc::{GlobalAlloc, Layout};

    use crate::Heap;
    use crate::heap::thread;

    const BLOCK: Layout = Layout::new::<[u8; 1024]>();

    fn allocate() -> Vec<usize> {
        // SAFETY: the layout's size is not 0.
        Vec::from_iter((0..1000).map(|_| unsafe { Heap::new().alloc(BLOCK) }.addr()))
    }

    /// Gives the most bytes that the thread's cache held meanwhile.
    fn free(blocks: Vec<usize>) -> usize {
        let cached = blocks.into_iter().map(|addr| {
            // SAFETY: each block came from `allocate`, and is freed once.
            unsafe { Heap::new().dealloc(addr as *mut u8, BLOCK) };
            thread::current().cache.bytes()
        });
        cached.max().unwrap()
    }

    #[test]
    fn a_bin_holds_one_batch_until_its_flow_turns() {
        let blocks = allocate();
        let only_freeing = std::thread::spawn(|| free(blocks));
        assert!((1..=64 << 10).contains(&only_freeing.join().unwrap()));
        assert!(free(allocate()) > 64 << 10);
    }
}
