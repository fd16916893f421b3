//! What to do with host data as it enters and leaves a GPU's present table.
//!
//! [`Queue::region`](crate::Queue::region) and [`Queue::mirrors`](crate::Queue::mirrors) carry out
//! both halves of a clause, [`Queue::enter`](crate::Queue::enter) the first, and
//! [`Queue::exit`](crate::Queue::exit) the second. Each takes one clause, or a tuple of them.
//!
//! | Clause | Entering absent data | Leaving as the last holder |
//! |---|---|---|
//! | [`copy`] | map and upload | download and unmap |
//! | [`copy_in`] | map and upload | unmap |
//! | [`copy_out`] | map | download and unmap |
//! | [`create`], [`delete`] | map | unmap |
//! | [`present`] | an error | unmap |
//! | [`no_create`] | nothing | unmap |
//!
//! Data that is already present is counted and not moved. Managed memory counts as present, and
//! clauses do nothing to it.

use std::fmt;
use std::marker::PhantomData;

use super::construct::{IfAbsent, Request};
pub use super::lend::{Clauses, HostData, Slice};
use crate::Source;

/// A borrowed slice `S`, and what to do with it.
#[must_use = "a clause does nothing until it is passed to a queue"]
pub struct Clause<S> {
    pub(super) request: Request,
    _borrow: PhantomData<S>,
}

impl<S: Slice> Clause<S> {
    fn new(slice: S, if_absent: IfAbsent, uploads: bool, downloads: bool) -> Self {
        let request = Request {
            uploads,
            downloads,
            is_writable: S::IS_WRITABLE,
            align: align_of::<S::Elem>(),
            ..Request::new(slice.into_range(), if_absent)
        };
        Self {
            request,
            _borrow: PhantomData,
        }
    }

    /// Fills a new mirror with zeros, wherever no clause uploads to it.
    pub fn zeroed(mut self) -> Self {
        self.request.zeroes = true;
        self
    }

    /// Makes the clause's upload and download happen even if others hold the mapping.
    pub fn always(mut self) -> Self {
        self.request.always = true;
        self
    }

    /// Makes [`Queue::exit`](crate::Queue::exit) undo every `enter` of the data, not just one.
    pub fn finalize(mut self) -> Self {
        self.request.finalizes = true;
        self
    }
}

impl<S> fmt::Debug for Clause<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Clause").field(&self.request).finish()
    }
}

/// Uploads on the way in, and downloads on the way out.
pub fn copy<D>(data: &mut D) -> Clause<&mut [D::Elem]>
where
    D: ?Sized + Source + AsMut<[D::Elem]>,
{
    Clause::new(data.as_mut(), IfAbsent::Map, true, true)
}

/// Uploads on the way in.
pub fn copy_in<B: HostData>(data: B) -> Clause<B::Slice> {
    Clause::new(data.into_slice(), IfAbsent::Map, true, false)
}

/// Downloads on the way out. Reading the mirror before something has written it is an error.
pub fn copy_out<D>(data: &mut D) -> Clause<&mut [D::Elem]>
where
    D: ?Sized + Source + AsMut<[D::Elem]>,
{
    Clause::new(data.as_mut(), IfAbsent::Map, false, true)
}

/// Moves nothing. Reading the mirror before something has written it is an error.
pub fn create<B: HostData>(data: B) -> Clause<B::Slice> {
    Clause::new(data.into_slice(), IfAbsent::Map, false, false)
}

/// Leaves without a download: [`create`], under the name that suits an `exit`.
pub fn delete<B: HostData>(data: B) -> Clause<B::Slice> {
    create(data)
}

/// Requires the data to be present already.
pub fn present<B: HostData>(data: B) -> Clause<B::Slice> {
    Clause::new(data.into_slice(), IfAbsent::Refuse, false, false)
}

/// Holds the data's mapping if it has one.
pub fn no_create<B: HostData>(data: B) -> Clause<B::Slice> {
    Clause::new(data.into_slice(), IfAbsent::Skip, false, false)
}
