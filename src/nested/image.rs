//! Nested values in their C layout, before anything has an address on the GPU.

use std::alloc::Layout;
use std::fmt;

use bytemuck::Pod;

use super::Deep;
use crate::gpu::{Access, ByteRange, Inspector, Tracker};
use crate::{Destination, Source};

/// A `T*`.
pub(super) const POINTER: Layout = Layout::new::<u64>();
/// A `struct { T* data; size_t len; }`.
pub(super) const SLICE: Layout = Layout::new::<[u64; 2]>();

/// The nested arguments of one launch, which it borrows. Each `at` is an offset in `table`, and a
/// pointer that is in none of the lists stays null.
pub struct Image<'a> {
    inspector: &'static Inspector,
    /// All but the arrays of `Pod` elements: the structs, the pointers and the lengths.
    pub(crate) table: Vec<u8>,
    pub(crate) links: Vec<Link>,
    pub(crate) plain: Vec<PlainArray>,
    pub(crate) resident: Vec<ResidentArray<'a>>,
    /// The values in the table that a kernel may write. Each run copies them in and out.
    pub(crate) writable: Vec<Value>,
    pub(crate) has_empty_array: bool,
}

/// A pointer to another part of the table.
pub(crate) struct Link {
    pub(crate) at: usize,
    pub(crate) target: usize,
}

/// A pointer to borrowed host elements, of a size other than 0. There may be millions, so it is much
/// smaller than a `ByteRange`.
pub(crate) struct PlainArray {
    pub(crate) at: usize,
    pub(crate) address: u64,
    pub(crate) size: usize,
    len: usize,
    pub(crate) align: u16,
    pub(crate) access: Access,
}

impl PlainArray {
    #[inline]
    pub(crate) fn range(&self) -> ByteRange<'static> {
        ByteRange {
            len: self.len,
            ..ByteRange::new::<u8>(self.address, self.size, Tracker::Borrowed).with(self.access)
        }
    }
}

/// A pointer to memory that a kernel can reach where it is.
pub(crate) struct ResidentArray<'a> {
    pub(crate) at: usize,
    pub(crate) data: ByteRange<'a>,
    pub(crate) align: usize,
}

/// A `Pod` value that is borrowed exclusively.
pub(crate) struct Value {
    pub(crate) at: usize,
    pub(crate) address: u64,
    pub(crate) size: usize,
}

impl<'a> Image<'a> {
    /// What a block of device memory is aligned to, and so the most that a type may ask for.
    pub(crate) const MOST_ALIGNMENT: usize = 256;

    pub(crate) fn new(inspector: &'static Inspector) -> Self {
        Self {
            inspector,
            table: Vec::new(),
            links: Vec::new(),
            plain: Vec::new(),
            resident: Vec::new(),
            writable: Vec::new(),
            has_empty_array: false,
        }
    }

    /// Lays out `value` as the member of a struct or array that follows offset `next`, and moves that on.
    #[inline]
    pub(super) fn field<M, T: ?Sized + Deep<M>>(&mut self, next: &mut usize, value: &'a T) {
        value.lay_out(self, advance(next, T::LAYOUT));
    }

    /// As [`field`](Self::field), for a kernel that may write.
    #[inline]
    pub(super) fn field_mut<M, T: ?Sized + Deep<M>>(&mut self, next: &mut usize, value: &'a mut T) {
        value.lay_out_mut(self, advance(next, T::LAYOUT));
    }

    /// Adds room for `len` values to the table, and gives its offset unless it has no size.
    pub(crate) fn reserve(&mut self, layout: Layout, len: usize) -> Option<usize> {
        let size = layout.size().checked_mul(len).expect("capacity overflow");
        (size > 0).then(|| {
            let at = self.table.len().next_multiple_of(layout.align());
            self.table.resize(at.saturating_add(size), 0);
            at
        })
    }

    /// As [`reserve`](Self::reserve), and points to the room from `at`.
    pub(super) fn link(&mut self, at: usize, layout: Layout, len: usize) -> Option<usize> {
        let target = self.reserve(layout, len)?;
        self.links.push(Link { at, target });
        Some(target)
    }

    /// Sets the length of the slice at `at`.
    #[inline]
    pub(super) fn set_len(&mut self, at: usize, len: usize) {
        self.has_empty_array |= len == 0;
        self.value(at + POINTER.size(), &(len as u64));
    }

    #[inline]
    pub(super) fn value<T: Pod>(&mut self, at: usize, value: &T) {
        self.table[at..][..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(value));
    }

    #[inline]
    pub(super) fn value_mut<T: Pod>(&mut self, at: usize, value: &'a mut T) {
        let (address, size) = (&raw mut *value as u64, size_of::<T>());
        if size > 0 {
            self.writable.push(Value { at, address, size });
        }
    }

    #[inline]
    pub(super) fn elements<T: Pod>(&mut self, at: usize, elements: &'a [T]) {
        self.add_plain::<T>(at, ByteRange::borrowed(elements));
    }

    #[inline]
    pub(super) fn elements_mut<T: Pod>(&mut self, at: usize, elements: &'a mut [T]) {
        let data = ByteRange::borrowed(&raw mut *elements);
        self.add_plain::<T>(at, data.with(Access::Write));
    }

    #[inline]
    fn add_plain<T>(&mut self, at: usize, data: ByteRange) {
        if data.size > 0 {
            self.plain.push(PlainArray {
                at,
                address: data.address,
                size: data.size,
                len: data.len,
                align: const { layout_of::<T>().align() as u16 },
                access: data.access,
            });
        }
    }

    /// Points to `buffer` from `at`, and gives its length.
    pub(super) fn buffer<S: Source>(&mut self, at: usize, buffer: &'a S) -> usize {
        self.add_resident::<S::Elem>(at, buffer.byte_range(self.inspector))
    }

    /// As [`buffer`](Self::buffer), for a kernel that may write.
    pub(super) fn buffer_mut<D: Destination>(&mut self, at: usize, buffer: &'a mut D) -> usize {
        self.add_resident::<D::Elem>(at, buffer.byte_range_mut(self.inspector))
    }

    fn add_resident<T>(&mut self, at: usize, data: ByteRange<'a>) -> usize {
        let align = const { layout_of::<T>().align() };
        self.resident.push(ResidentArray { at, data, align });
        data.len
    }
}

/// The layout of a `Pod` type. In a constant, it refuses one that device memory could not align.
pub(super) const fn layout_of<T>() -> Layout {
    assert!(
        align_of::<T>() <= Image::MOST_ALIGNMENT,
        "device memory is aligned to 256 bytes, and this type needs more"
    );
    Layout::new::<T>()
}

/// The offset of a member of `layout` that follows offset `next`, which moves to its end.
#[inline]
pub const fn advance(next: &mut usize, layout: Layout) -> usize {
    let at = next.next_multiple_of(layout.align());
    *next = at + layout.size();
    at
}

impl fmt::Debug for Image<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (size, arrays) = (self.table.len(), self.plain.len() + self.resident.len());
        write!(f, "Image({size} bytes that point to {arrays} arrays)")
    }
}
