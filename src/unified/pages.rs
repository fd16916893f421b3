//! A buffer's host memory.

use std::alloc::{self, Layout};
use std::mem::ManuallyDrop;
use std::ptr::NonNull;

use bytemuck::Pod;

use crate::backing::{self, Ask, Memory};
use crate::gpu::watcher::{self, Retired};
use crate::gpu::{ByteRange, Tracker, Uses};
use crate::heap::Allocation;
use crate::{Kind, Result};

/// Host memory, and the queued copies that use it. Dropping it never blocks.
pub(super) struct HostPages {
    /// None only once it has been given away.
    owner: Option<PagesOwner>,
    base: NonNull<u8>,
    size: usize,
    uses: Uses,
    /// Whether copies must stage it.
    pub(super) is_pageable: bool,
}

// SAFETY: it owns plain bytes, and its buffer orders every access to them.
unsafe impl Send for HostPages {}
// SAFETY: a shared reference gives out only addresses.
unsafe impl Sync for HostPages {}

enum PagesOwner {
    Heap(Allocation),
    Vec(#[expect(dead_code, reason = "it is only dropped")] VecBlock),
}

/// What a `Vec` had from the global allocator.
struct VecBlock(NonNull<u8>, Layout);

// SAFETY: the global allocator frees on any thread.
unsafe impl Send for VecBlock {}

impl Drop for VecBlock {
    fn drop(&mut self) {
        // SAFETY: a `Vec` allocated the block with this layout, and gave it up.
        unsafe { alloc::dealloc(self.0.as_ptr(), self.1) };
    }
}

impl HostPages {
    /// Memory that nothing has written, which is pinned as a twin, or else plain.
    pub(super) fn new(kind: Kind, layout: Layout) -> Result<Self> {
        let allocation = Allocation::new(kind, layout, false)?;
        Ok(Self {
            base: allocation.ptr(),
            owner: Some(PagesOwner::Heap(allocation)),
            size: layout.size(),
            uses: Uses::default(),
            is_pageable: kind == Kind::Plain,
        })
    }

    /// The memory of `elements`, unless it has none.
    pub(super) fn of_vec<T: Pod>(elements: Vec<T>) -> Option<Self> {
        let layout = Layout::array::<T>(elements.capacity()).ok();
        let layout = layout.filter(|layout| layout.size() > 0)?;
        let base = NonNull::new(ManuallyDrop::new(elements).as_mut_ptr().cast::<u8>())?;
        let memory = backing::classify(base.as_ptr() as u64, 1, Ask::Registry).memory;
        Some(Self {
            owner: Some(PagesOwner::Vec(VecBlock(base, layout))),
            base,
            size: layout.size(),
            uses: Uses::default(),
            is_pageable: memory == Memory::Pageable,
        })
    }

    pub(super) fn is_of_vec(&self) -> bool {
        matches!(self.owner, Some(PagesOwner::Vec(_)))
    }

    /// # Safety
    /// The pages are those of a `Vec<T>`, no queued work uses them, and `len` elements are written.
    pub(super) unsafe fn into_vec<T: Pod>(mut self, len: usize) -> Vec<T> {
        std::mem::forget(self.owner.take());
        // SAFETY: these are the parts of that `Vec`, whose block nothing else will free.
        unsafe { Vec::from_raw_parts(self.base().cast(), len, self.size / size_of::<T>()) }
    }

    pub(super) fn base(&self) -> *mut u8 {
        self.base.as_ptr()
    }

    pub(super) fn size(&self) -> usize {
        self.size
    }

    /// All of it, for reading.
    pub(super) fn range(&self) -> ByteRange<'_> {
        ByteRange::new::<u8>(self.base() as u64, self.size, Tracker::HostBox(&self.uses))
    }
}

impl Drop for HostPages {
    fn drop(&mut self) {
        let work = self.uses.take();
        if let Some(owner) = self.owner.take().filter(|_| !work.is_empty()) {
            let kind = match &owner {
                PagesOwner::Heap(allocation) => allocation.kind(),
                PagesOwner::Vec(_) => Kind::Plain,
            };
            watcher::release_after(work, Retired::host(owner, kind, self.size));
        }
    }
}
