//! Small blocks, which leave slabs and return to them in batches.

use super::{Arena, Intent};
use crate::backing::janitor;
use crate::driver::Refusal;
use crate::heap::class::Class;
use crate::heap::density;
use crate::heap::pages::Fit;
use crate::heap::span::Span;

impl Arena {
    /// Puts at least one block in `out`, in rising order, and gives their number.
    #[inline]
    pub fn take_blocks(self, class: Class, shard: u8, out: &mut [usize]) -> Result<usize, Refusal> {
        match self.shard(shard).lock().take_blocks(class, out) {
            0 => {}
            taken => return Ok(taken),
        }
        self.take_from_new_slab(class, shard, out)
    }

    #[inline(never)]
    fn take_from_new_slab(
        self,
        class: Class,
        owner: u8,
        out: &mut [usize],
    ) -> Result<usize, Refusal> {
        let (len, align) = (class.layout().slab_len, class.layout().slab_align());
        let mut shard = self.shard(owner).lock();
        let slab = match shard.reuse(len, 0, align) {
            Some(span) => span,
            None => {
                let count = shard.plan_fetch(len);
                let (hoards, fills) = (shard.has_extra(), shard.has_filled(class));
                let trades = shard.has_traded(class);
                drop(shard);
                if hoards {
                    janitor::summon();
                }
                let mut spans = self.take_spans(len, align, Fit::Resident, count);
                if spans.first().is_none() {
                    if let Some(taken) = self.take_from_others(class, trades, out) {
                        return Ok(taken);
                    }
                    self.gather_idle(owner, count * len);
                    spans = self.take_spans(len, align, Fit::Good, count);
                }
                let first = spans.pop_front();
                let first =
                    first.map_or_else(|| self.grow(len, align, Intent::Uninitialised), Ok)?;
                (spans.iter().chain([first]))
                    .for_each(|span| density::on_new_slab(span, class, fills));
                shard = self.shard(owner).lock();
                while let Some(span) = spans.last() {
                    spans.remove(span);
                    shard.keep(span);
                }
                first
            }
        };
        slab.open_slab(class, owner);
        shard.slabs[class.index()].push_front(slab);
        Ok(shard.take_blocks(class, out))
    }

    /// Before the heap grows, takes the free blocks of ended threads. Blocks that pass between threads pile
    /// up in some shards while others run short, so a shard that `trades` them takes such a surplus too.
    fn take_from_others(self, class: Class, trades: bool, out: &mut [usize]) -> Option<usize> {
        let mut left = self
            .orphans()
            .map(|shard| shard.lock().take_blocks(class, out));
        left.find(|&taken| taken > 0).or_else(|| {
            let mut surplus = trades
                .then(|| self.shards())?
                .map(|shard| shard.lock().take_surplus(class, out));
            surplus.find(|&taken| taken > 0)
        })
    }

    /// Frees small blocks of this arena and one class, with one lock for each shard that owns any.
    /// `freer` is the shard of the thread that freed them.
    ///
    /// # Safety
    /// The blocks are allocated and unmarked, and are not used again.
    pub unsafe fn put_blocks(self, class: Class, mut blocks: &mut [usize], freer: u8) {
        while let Some(&first) = blocks.first() {
            // SAFETY: the block is small, and is still allocated.
            let owner = unsafe { Span::slab_at(first) }.owner.get();
            let (mut shard, mut next, mut others) = (self.shard(owner).lock(), 0, 0);
            while let Some(&addr) = blocks.get(next) {
                // SAFETY: the blocks from `next` on are small, and are still allocated.
                let slab = unsafe { Span::slab_at(addr) };
                if slab.owner.get() == owner {
                    next += shard.put_blocks(class, slab, &blocks[next..]);
                } else {
                    blocks[others] = addr;
                    (next, others) = (next + 1, others + 1);
                }
            }
            if owner != freer {
                shard.note_traded(class);
            }
            let overflow = shard.overflow();
            drop(shard);
            overflow.into_iter().for_each(|spans| self.give(spans));
            blocks = &mut blocks[..others];
        }
    }
}
