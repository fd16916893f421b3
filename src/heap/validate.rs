//! Checks the heap's records against each other.

use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use super::arena::Arena;
use super::class::Class;
use super::pages::Pages;
use super::shard::Shard;
use super::span::Span;
use super::{fork, thread};
use crate::backing::{self, Segment};
use crate::base::sync::Lock;
use crate::registry::PAGE;

/// What is wrong, and near which address. Nothing may be allocated while the heap is still.
type Verdict = Result<(), (&'static str, usize)>;

fn require(holds: bool, otherwise: &'static str, addr: usize) -> Verdict {
    if holds {
        Ok(())
    } else {
        Err((otherwise, addr))
    }
}

/// Checks the heap's records against each other, and says what is wrong with them. It is for tests,
/// and for hunting a double free in `unsafe` code. Other threads' allocations wait meanwhile.
///
/// ```
/// assert_eq!(cuheap::validate_heap(), Ok(()));
/// ```
///
/// # Errors
/// The first fault found, and its address.
pub fn validate_heap() -> Result<(), String> {
    let checked = fork::with_heap_still(|| {
        for arena in Arena::all() {
            // SAFETY: the heap is still, so this thread holds each of these locks.
            unsafe {
                while_held(arena.pages(), |pages| check_pages(arena, pages))?;
                arena
                    .shards()
                    .try_for_each(|shard| while_held(shard, check_shard))?;
            }
        }
        let mut checked = check_own_cache();
        backing::for_each_segment(|segment| {
            checked = checked.and_then(|()| check_segment(segment))
        });
        checked
    });
    checked.map_err(|(fault, addr)| format!("{fault}, at {addr:#x}"))
}

/// # Safety
/// This thread holds the lock without a guard.
unsafe fn while_held<T>(lock: &Lock<T>, check: impl FnOnce(&T) -> Verdict) -> Verdict {
    // SAFETY: this thread holds the lock, and the guard is never dropped.
    check(&std::mem::ManuallyDrop::new(unsafe { lock.resume() }))
}

fn check_pages(arena: Arena, pages: &Pages) -> Verdict {
    let mut dirty = 0;
    for (span, in_place) in pages.filed() {
        let at = span.base();
        require(
            in_place && Arena::of(span) == arena,
            "a free span is in the wrong list",
            at,
        )?;
        require(
            span.entry.block_at(at).is_none(),
            "a free span holds a block",
            at,
        )?;
        let unmerged = span.after.get().is_some_and(Span::is_free);
        require(!unmerged, "two free spans are not merged", at)?;
        dirty += span.dirty().len();
    }
    require(dirty == pages.dirty, "the count of dirty bytes is wrong", 0)
}

fn check_shard(shard: &Shard) -> Verdict {
    for class in Class::all() {
        for slab in shard.slabs[class.index()].iter() {
            let (at, blocks) = (slab.base(), class.layout().blocks);
            require(
                slab.class.get() == Some(class),
                "a slab is in the wrong list",
                at,
            )?;
            let words = &slab.bitmap[..usize::from(blocks).div_ceil(64)];
            let free: u32 = words.iter().map(|word| word.get().count_ones()).sum();
            let counted = free == u32::from(slab.free.get()) && (1..=blocks.into()).contains(&free);
            require(
                counted,
                "a slab's count is wrong; was a block freed twice?",
                at,
            )?;
            let summary =
                (words.iter().rev()).fold(0, |bits, word| bits << 1 | u32::from(word.get() != 0));
            require(
                summary == slab.words_with_free.get(),
                "a slab's summary is wrong",
                at,
            )?;
        }
    }
    let mut cached = 0;
    for (index, spans) in shard.spans.iter().enumerate() {
        for span in spans.iter() {
            cached += span.len.get();
            let right =
                span.len.get() == (index + 1) * PAGE && !span.is_free() && cached <= shard.cached;
            require(
                right,
                "a cached span is misplaced; was a block freed twice?",
                span.base(),
            )?;
        }
    }
    require(
        cached == shard.cached,
        "the count of cached bytes is wrong",
        0,
    )
}

fn check_segment(segment: &Segment) -> Verdict {
    // SAFETY: it is 0 or the address of a span, and spans are never unmapped.
    let Some(first) = (unsafe { (segment.first_span.load(Relaxed) as *const Span).as_ref() })
    else {
        return Ok(());
    };
    let mut next = segment.entry.range().start;
    for span in std::iter::successors(Some(first), |span| span.after.get()) {
        let range = span.range();
        require(
            range.start == next && !range.is_empty(),
            "spans do not tile their segment",
            next,
        )?;
        let linked = (span.after.get())
            .is_none_or(|after| after.before.get().is_some_and(|back| ptr::eq(back, span)));
        require(linked, "a span's neighbour does not point back", next)?;
        if span.entry.block_at(range.start).is_some() {
            let found = |addr| Span::at(addr).is_some_and(|found| ptr::eq(found, span));
            require(
                range.clone().step_by(PAGE).all(found),
                "the page map misses a block",
                next,
            )?;
        }
        next = range.end;
    }
    require(
        next == segment.entry.range().end,
        "spans do not fill their segment",
        next,
    )
}

fn check_own_cache() -> Verdict {
    let mut checked = Ok(());
    for class in Class::all() {
        let check = |blocks: &mut [usize]| {
            checked = checked.and_then(|()| check_cached(class, blocks));
            0
        };
        // SAFETY: it is this thread's cache, and nothing here allocates or frees.
        unsafe { thread::current().cache.with_blocks(class, check) };
    }
    checked
}

fn check_cached(class: Class, blocks: &[usize]) -> Verdict {
    let thread = thread::current();
    for (index, &addr) in blocks.iter().enumerate() {
        let slab = Span::at(addr)
            .filter(|slab| slab.class.get() == Some(class) && Arena::of(slab) == thread.home());
        let slab = slab.ok_or(("a cached block is of the wrong size or kind", addr))?;
        let block = slab.entry.index_of(addr);
        let free = slab.bitmap[block / 64].get() >> (block % 64) & 1 != 0;
        require(
            !free && !blocks[..index].contains(&addr),
            "a block was freed twice",
            addr,
        )?;
    }
    Ok(())
}
