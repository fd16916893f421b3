//! Blocks of a chosen kind, under any global allocator.

use std::alloc::Layout;
use std::num::NonZeroUsize;
use std::ptr::NonNull;
use std::time::Duration;

use super::arena::{Arena, Intent};
use super::idle::{self, BRIEFLY, PATIENTLY};
use super::pool::{Charge, Pool};
use super::scope::Scope;
use super::start;
use crate::backing::{Backing, release};
use crate::base::Kind;
use crate::driver::{self, Refusal};
use crate::{Error, ErrorKind, Result};

/// A block that really has this `backing`. One of size 0 is a block too, so that it has a kind. At
/// a limit it waits for memory to be released, within `patience`.
#[inline]
pub(super) fn allocate(
    backing: Backing,
    layout: Layout,
    intent: Intent,
    patience: Duration,
) -> Result<usize, Refusal> {
    // What a forked child inherits is plain, however warm.
    if backing != Backing::Plain && !driver::usable() {
        return Err(Refusal::Closed);
    }
    let layout = match layout.size() {
        0 => Layout::from_size_align(1, layout.align()).map_err(|_| Refusal::NO_RECORDS)?,
        _ => layout,
    };
    let shard = start::shard();
    let first = (!release::is_blocked()).then(|| Arena(backing).allocate(layout, intent, shard));
    match first {
        Some(Ok(addr)) => Ok(addr),
        Some(Err(refusal)) => allocate_slowly(backing, layout, intent, patience, Some(refusal)),
        None => allocate_slowly(backing, layout, intent, patience, None),
    }
}

/// After a `refusal`, or while another thread is unpinning.
#[cold]
fn allocate_slowly(
    backing: Backing,
    layout: Layout,
    intent: Intent,
    patience: Duration,
    refusal: Option<Refusal>,
) -> Result<usize, Refusal> {
    let take = || Arena(backing).allocate(layout, intent, start::shard());
    let attempt = || match release::is_blocked() && patience == BRIEFLY {
        true => idle::beside_unpinning(patience, take),
        false => take(),
    };
    let first = refusal.map_or_else(attempt, Err);
    first.or_else(|refusal| idle::retry(backing.kind(), patience, refusal, attempt))
}

/// As [`allocate`], but gives plain memory where the other kind cannot be had. Managed memory gives
/// way only on a machine with no GPU, since a kernel would fault on its stand-in.
#[inline]
pub(super) fn allocate_or_plain(
    backing: Backing,
    layout: Layout,
    intent: Intent,
    patience: Duration,
) -> Result<(usize, Kind), Refusal> {
    let kind = backing.kind();
    let refusal = match allocate(backing, layout, intent, patience) {
        Ok(addr) => return Ok((addr, kind)),
        Err(refusal) => refusal,
    };
    let no_gpu = refusal == Refusal::NoGpu || refusal.error_kind() == ErrorKind::NoDriver;
    if kind == Kind::Pinned || (kind == Kind::Managed && no_gpu) {
        let addr = allocate(Backing::Plain, layout, intent, patience)?;
        refusal.fall_back(kind);
        return Ok((addr, Kind::Plain));
    }
    Err(refusal)
}

/// # Safety
/// `addr` came from [`allocate`], and is not used again.
#[inline]
pub(super) unsafe fn free(addr: usize) {
    // SAFETY: the caller gives up a block that `allocate` took from an arena.
    unsafe { Arena::free(addr, start::shard()) };
}

/// Runs `pin`, which pins memory that is not the heap's, and makes room for it under the limit.
pub(crate) fn with_room_to_pin<T>(pin: impl Fn() -> Result<T, Refusal>) -> Result<T, Refusal> {
    // The thread's first use of the heap sets the fork handlers.
    start::shard();
    pin().or_else(|refusal| idle::retry(Kind::Pinned, PATIENTLY, refusal, pin))
}

/// An owned, untyped block. Dropping it never calls the driver.
///
/// It is two words, so that it travels in registers.
#[derive(Debug)]
pub(crate) struct Allocation {
    /// The address, with the kind in its two low bits.
    tagged: NonZeroUsize,
    /// It is dropped once the block is free.
    charge: Option<Box<Charge>>,
}

impl Allocation {
    /// A block that is really of `kind`, and is twin-mapped if it is pinned. This never waits for the GPU.
    #[inline]
    pub fn new(kind: Kind, layout: Layout, zeroed: bool) -> Result<Self> {
        let addr = allocate(
            backing_of(kind)?,
            layout,
            Intent::zeroed_if(zeroed),
            BRIEFLY,
        );
        Self::owning(addr.map(|addr| (addr, kind)), kind, layout)
    }

    /// As [`new`](Self::new), with the fallback of the boxes' infallible constructors. At a limit
    /// it may wait for running kernels.
    #[inline]
    pub fn or_plain(kind: Kind, layout: Layout, zeroed: bool) -> Result<Self> {
        let block = allocate_or_plain(
            backing_of(kind)?,
            layout,
            Intent::zeroed_if(zeroed),
            PATIENTLY,
        );
        Self::owning(block, kind, layout)
    }

    #[inline]
    fn owning(block: Result<(usize, Kind), Refusal>, wanted: Kind, layout: Layout) -> Result<Self> {
        let (addr, kind) = block.map_err(|refusal| refusal.of_request(wanted, layout.size()))?;
        Ok(Self {
            // SAFETY: no block is at address 0.
            tagged: unsafe { NonZeroUsize::new_unchecked(addr | kind as usize) },
            charge: None,
        })
    }

    /// Counts the block against a pool until it is freed.
    pub fn charged(mut self, charge: Charge) -> Self {
        let _own = Scope::for_own_state();
        self.charge = Some(Box::new(charge));
        self
    }

    /// The pool that it counts against.
    pub fn pool(&self) -> Option<&Pool> {
        self.charge.as_deref().map(Charge::pool)
    }

    /// The block in the program's view, where references to it lie.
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

/// Where boxes of `kind` lie.
#[inline]
pub(super) fn backing_of(kind: Kind) -> Result<Backing> {
    match kind {
        Kind::Plain => Ok(Backing::Plain),
        Kind::Pinned => Ok(Backing::Pinned),
        Kind::Managed => Ok(Backing::Managed),
        Kind::Device => Err(Error::new(
            ErrorKind::InvalidArgument,
            "only plain, pinned and managed memory come from the heap; use a `Device` box",
        )),
    }
}
