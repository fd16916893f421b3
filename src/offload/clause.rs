//! What to do with host data as it enters and leaves a GPU's present table.
//!
//! [`Queue::region`](crate::Queue::region) and [`Queue::mirrors`](crate::Queue::mirrors) carry out
//! both halves of a clause, [`Queue::enter`](crate::Queue::enter) the first, and
//! [`Queue::exit`](crate::Queue::exit) the second. Each takes one clause, or a tuple, array or `Vec`
//! of them.
//!
//! | Clause | Entering absent data | Results that the host lacks, as the last holder leaves |
//! |---|---|---|
//! | [`copy`] | map and upload | downloaded |
//! | [`copy_in`] | map and upload | an error |
//! | [`copy_out`] | map | downloaded |
//! | [`create`], [`delete`] | map | discarded |
//! | [`present`] | an error | an error |
//! | [`no_create`] | nothing | an error |
//!
//! Data that is already present is counted and not moved. Managed memory and
//! [`Unified`](crate::Unified) buffers count as present.

use std::fmt;
use std::marker::PhantomData;

use bytemuck::Pod;

use super::erased::{ErasedClause, IfAbsent};
pub use super::info::MirrorAddress;
pub use super::lend::{Clauses, HostData, Slice};
use super::section::HostRange;
use crate::Source;
use crate::gpu::Fence;

/// A borrowed slice `S`, and what to do with it.
#[must_use = "a clause does nothing until it is passed to a queue"]
pub struct Clause<S> {
    pub(super) erased: ErasedClause,
    /// For data in flight, the copy that may still be using it.
    pub(super) copy: Option<Fence>,
    _borrow: PhantomData<S>,
}

impl<S> Clause<S> {
    /// A clause that maps `host` and moves nothing. `T` is the slice type that lent the range.
    #[inline]
    pub(super) fn on<T: Slice>(host: HostRange) -> Self {
        let erased = ErasedClause {
            host,
            align: align_of::<T::Elem>(),
            is_writable: T::IS_WRITABLE,
            is_unified: false,
            if_absent: IfAbsent::Map,
            uploads: false,
            downloads: false,
            discards: false,
            zeroes: false,
            separates: false,
            always: false,
            finalizes: false,
        };
        Self {
            erased,
            copy: None,
            _borrow: PhantomData,
        }
    }

    /// Fills a new mirror with zeros, wherever no clause uploads to it. Managed memory gets a mirror
    /// for that, like any other memory.
    pub fn zeroed(mut self) -> Self {
        self.erased.zeroes = true;
        self
    }

    /// Says that the host may change the data while a new mirror keeps other values, so the two are
    /// never compared. Managed memory gets a mirror for that, like any other memory.
    pub fn separate(mut self) -> Self {
        self.erased.separates = true;
        self
    }

    /// Lets the mapping end with results that no clause downloads, as [`delete`] does.
    pub fn discard(mut self) -> Self {
        self.erased.discards = true;
        self
    }

    /// Makes the clause's upload and download happen even if others hold the mapping.
    pub fn always(mut self) -> Self {
        self.erased.always = true;
        self
    }

    /// Makes [`Queue::exit`](crate::Queue::exit) undo every `enter` of the data, not just one.
    pub fn finalize(mut self) -> Self {
        self.erased.finalizes = true;
        self
    }
}

impl<S> fmt::Debug for Clause<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Clause").field(&self.erased).finish()
    }
}

#[inline]
fn new<B: HostData>(
    data: B,
    if_absent: IfAbsent,
    uploads: bool,
    downloads: bool,
) -> Clause<B::Slice> {
    let is_unified = data.is_unified();
    let mut clause = Clause::on::<B::Slice>(data.into_slice().into_range());
    let erased = &mut clause.erased;
    (erased.if_absent, erased.uploads, erased.downloads) = (if_absent, uploads, downloads);
    // A `Unified` buffer is always present, and keeps what kernels write. A region lends it as a
    // bare slice, whose mirror must therefore start with its values and give its results back.
    if is_unified {
        (erased.is_unified, erased.downloads) = (true, erased.is_writable);
        if if_absent == IfAbsent::Refuse {
            (erased.if_absent, erased.uploads) = (IfAbsent::Map, true);
        }
    }
    clause
}

/// Uploads on the way in, and downloads the results on the way out.
pub fn copy<D>(data: &mut D) -> Clause<&mut [D::Elem]>
where
    D: ?Sized + Source<Elem: Pod> + AsMut<[D::Elem]>,
{
    new(data, IfAbsent::Map, true, true)
}

/// Uploads on the way in.
pub fn copy_in<B: HostData>(data: B) -> Clause<B::Slice> {
    new(data, IfAbsent::Map, true, false)
}

/// Downloads the results on the way out. Reading the mirror before something has written it is an
/// error.
pub fn copy_out<D>(data: &mut D) -> Clause<&mut [D::Elem]>
where
    D: ?Sized + Source<Elem: Pod> + AsMut<[D::Elem]>,
{
    new(data, IfAbsent::Map, false, true)
}

/// Moves nothing. Reading the mirror before something has written it is an error.
pub fn create<B: HostData>(data: B) -> Clause<B::Slice> {
    new(data, IfAbsent::Map, false, false).discard()
}

/// Leaves without a download, and gives up any results: [`create`], under the name that suits an
/// `exit`.
pub fn delete<B: HostData>(data: B) -> Clause<B::Slice> {
    create(data)
}

/// Requires the data to be present already.
pub fn present<B: HostData>(data: B) -> Clause<B::Slice> {
    new(data, IfAbsent::Refuse, false, false)
}

/// Holds the data's mapping if it has one.
pub fn no_create<B: HostData>(data: B) -> Clause<B::Slice> {
    new(data, IfAbsent::Skip, false, false)
}
