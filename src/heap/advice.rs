//! Advice on managed memory, and clearing it before a block is reused.

use std::cell::Cell;

use super::arena::Arena;
use super::marks;
use super::span::Span;
use crate::backing::{Source, kind_of};
use crate::counters::Kind;
use crate::driver::sync::Lock;
use crate::driver::{self, Advice, Refusal, Session};
use crate::registry::list::{Linked, Links, List};
use crate::registry::meta::Zeroed;

/// Tells the driver how a range of managed memory will be used, and says whether it is managed.
///
/// Other memory is left alone, so one program runs under every policy. Advice applies to whole
/// pages, changes no result, and is withdrawn before cuheap reuses the block.
///
/// ```
/// let table = vec![0u32; 1 << 20];
/// let managed = cuheap::advise(&table, cuheap::Advice::ReadMostly)?;
/// assert!(!managed);
/// # Ok::<(), cuheap::Error>(())
/// ```
pub fn advise<T>(data: &[T], advice: Advice) -> crate::Result<bool> {
    let (addr, len) = (data.as_ptr().addr(), size_of_val(data));
    if len == 0 || kind_of(data.as_ptr()) != Kind::Managed {
        return Ok(false);
    }
    let session = Session::open()?;
    marks::mark_advised(addr);
    session.advise(addr..addr + len, advice)?;
    Ok(true)
}

/// A freed block that still has advice.
struct Held {
    addr: Cell<usize>,
    links: Links<Self>,
}

// SAFETY: `FREED` guards the cells.
unsafe impl Sync for Held {}
// SAFETY: it holds only an integer and optional references.
unsafe impl Zeroed for Held {}

impl Linked for Held {
    fn links(&self) -> &Links<Self> {
        &self.links
    }
}

pub(super) struct Freed {
    waiting: List<Held>,
    spare: List<Held>,
}

pub(super) static FREED: Lock<Freed> = Lock::new(Freed {
    waiting: List::new(),
    spare: List::new(),
});

/// Keeps a freed block out of use until its advice is cleared, which `dealloc` may not do.
pub(super) fn hold(addr: usize) {
    let mut freed = FREED.lock();
    if let Some(held) = freed.spare.pop_front().or_else(Held::leak) {
        held.addr.set(addr);
        freed.waiting.push_back(held);
    }
}

/// Clears the advice of the blocks that are held and frees them. Says whether there were any.
pub(super) fn clear_freed() -> bool {
    let next = || {
        let mut freed = FREED.lock();
        let held = freed.waiting.pop_front()?;
        freed.spare.push_front(held);
        Some(held.addr.get())
    };
    let mut any = false;
    while driver::may_call() != Err(Refusal::Forbidden)
        && let Some(addr) = next()
    {
        if let Some(block) = Span::at(addr).and_then(|span| span.extent.block_at(addr)) {
            // Advice that cannot be withdrawn costs speed only, so the block is reused anyway.
            let _ = Session::open().and_then(|session| session.advise(block, Advice::Clear));
        }
        // SAFETY: its owner has freed the block, and its mark is gone.
        unsafe { Arena::free(addr, 0) };
        any = true;
    }
    if any {
        Arena(Source::Managed).drain_shards();
    }
    any
}
