//! Blocks of a chosen kind, under any global allocator.

use std::alloc::Layout;
use std::num::NonZeroUsize;
use std::ptr::NonNull;
use std::sync::OnceLock;

use super::arena::{Arena, Intent};
use super::pool::Charge;
use super::thread;
use crate::backing::Source;
use crate::counters::Kind;
use crate::driver::{self, Refusal};
use crate::{Error, ErrorKind, Result};

/// Why the upper layers are asked for the memory that they hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reclaim {
    /// An allocation is about to fail.
    Pressure,
    /// The user called `trim`.
    Trim,
}

static RECLAIMER: OnceLock<fn(Reclaim)> = OnceLock::new();

/// Names the function that frees what upper layers hold. The first call wins. It is never called
/// from inside `GlobalAlloc`, with a lock of the heap's held, or where the driver is off limits.
pub(crate) fn set_reclaimer(reclaimer: fn(Reclaim)) {
    let _ = RECLAIMER.set(reclaimer);
}

pub(super) fn reclaim(why: Reclaim) {
    if let (Some(reclaimer), Ok(())) = (RECLAIMER.get(), driver::may_call()) {
        reclaimer(why);
    }
}

/// A block that is really of `kind`. One of size 0 is a block too, so that it has a kind.
#[inline]
pub(super) fn allocate(kind: Kind, layout: Layout, intent: Intent) -> Result<usize, Refusal> {
    let arena = Arena(match kind {
        Kind::Pinned => Source::Pinned,
        Kind::Managed => Source::Managed,
        _ => Source::Plain,
    });
    // What a forked child inherits is plain, however warm.
    if arena != Arena::PLAIN && !driver::usable() {
        return Err(Refusal::Closed);
    }
    let layout = match layout.size() {
        0 => Layout::from_size_align(1, layout.align()).map_err(|_| Refusal::NO_RECORDS)?,
        _ => layout,
    };
    let shard = thread::current().shard();
    match arena.allocate(layout, intent, shard) {
        Err(refusal) if refusal.is_shortage() => {
            reclaim(Reclaim::Pressure);
            thread::current().flush();
            arena.allocate(layout, intent, shard)
        }
        outcome => outcome,
    }
}

/// As [`allocate`], but gives plain memory where the other kind cannot be had. Managed memory gives
/// way only on a machine with no GPU, since a kernel would fault on its stand-in.
#[inline]
pub(super) fn allocate_or_plain(
    kind: Kind,
    layout: Layout,
    intent: Intent,
) -> Result<(usize, Kind), Refusal> {
    let refusal = match allocate(kind, layout, intent) {
        Ok(addr) => return Ok((addr, kind)),
        Err(refusal) => refusal,
    };
    let no_gpu = refusal == Refusal::NoGpu || refusal.error_kind() == ErrorKind::NoDriver;
    if kind == Kind::Pinned || (kind == Kind::Managed && no_gpu) {
        let addr = allocate(Kind::Plain, layout, intent)?;
        refusal.fall_back(kind);
        return Ok((addr, Kind::Plain));
    }
    Err(refusal)
}

/// # Safety
/// `addr` came from [`allocate`], and is not used again.
#[inline]
pub(super) unsafe fn free(addr: usize) {
    // SAFETY: as the caller promises.
    unsafe { Arena::free(addr, thread::current().shard()) };
}

/// An owned, untyped block. Dropping it never calls the driver.
///
/// It is two words, so that it travels in registers.
#[derive(Debug)]
pub(crate) struct Allocation {
    /// The address, with the kind in its two low bits.
    tagged: NonZeroUsize,
    /// Held for its destructor, which runs once the block is free.
    pub(super) _charge: Option<Box<Charge>>,
}

impl Allocation {
    /// A block that is really of `kind`, and is registered at its own address if it is pinned.
    #[inline]
    pub fn new(kind: Kind, layout: Layout, zeroed: bool) -> Result<Self> {
        check_host(kind)?;
        let addr = allocate(kind, layout, Intent::zeroed_if(zeroed));
        Self::owning(addr.map(|addr| (addr, kind)), kind, layout)
    }

    /// As [`new`](Self::new), with the fallback of the boxes' infallible constructors.
    #[inline]
    pub fn or_plain(kind: Kind, layout: Layout, zeroed: bool) -> Result<Self> {
        check_host(kind)?;
        let block = allocate_or_plain(kind, layout, Intent::zeroed_if(zeroed));
        Self::owning(block, kind, layout)
    }

    #[inline]
    fn owning(block: Result<(usize, Kind), Refusal>, wanted: Kind, layout: Layout) -> Result<Self> {
        let (addr, kind) = block.map_err(|refusal| refusal.of_request(wanted, layout.size()))?;
        Ok(Self {
            // SAFETY: no block is at address 0.
            tagged: unsafe { NonZeroUsize::new_unchecked(addr | kind as usize) },
            _charge: None,
        })
    }

    #[inline]
    pub fn ptr(&self) -> NonNull<u8> {
        // SAFETY: no block is at address 0.
        unsafe { NonNull::new_unchecked((self.tagged.get() & !3) as *mut u8) }
    }

    #[inline]
    pub fn kind(&self) -> Kind {
        let kind = Kind::ALL[self.tagged.get() & 3];
        if driver::usable() {
            return kind;
        }
        crate::lookup(self.ptr().as_ptr()).map_or(kind, |block| block.kind())
    }
}

impl Drop for Allocation {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the block is owned, and this is its end.
        unsafe { free(self.ptr().as_ptr() as usize) };
    }
}

#[inline]
pub(super) fn check_host(kind: Kind) -> Result<()> {
    match kind {
        Kind::Device => Err(Error::new(
            ErrorKind::InvalidArgument,
            "only plain, pinned and managed memory come from the heap; use a `Device` box",
        )),
        _ => Ok(()),
    }
}
