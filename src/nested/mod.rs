//! Nested data: the types that a kernel can get in a C layout.
//!
//! A value lays itself out in an `image`, which a launch then takes to the GPU. `impls` has the types
//! of the standard library, cuheap and cudarc, and `derive` has what the derived code calls.

pub mod derive;
mod image;
mod impls;

use std::alloc::Layout;
use std::marker::PhantomData;

pub use image::Image;
pub(crate) use image::PlainArray;

/// Nested data that a kernel can get from [`read_deep`](crate::Launch::read_deep) or
/// [`read_write_deep`](crate::Launch::read_write_deep). Derive it for a struct.
///
/// ```
/// use cuheap::{Offload, Unified};
///
/// #[derive(Offload)]
/// struct Patch {              // struct Patch {
///     level: u32,             //     unsigned level;
///     cells: Vec<f32>,        //     struct { float* data; size_t len; } cells;
///     flux: Unified<[f64]>,   //     struct { double* data; size_t len; } flux;
///     #[offload(skip)]
///     name: String,
/// }                           // };
/// ```
///
/// | Rust | C |
/// |---|---|
/// | a `Pod` value | itself |
/// | `Vec<T>`, `[T]` | `struct { T* data; size_t len; }`, where `T` may be nested too |
/// | `Unified<[T]>`, `Pinned<[T]>`, `Managed<[T]>`, `Device<[T]>`, their views, cudarc's slices | the same |
/// | `Unified<T>`, `Pinned<T>`, `Managed<T>`, `Device<T>` | `T*` |
/// | `[T; N]` | `T[N]` |
/// | `&T`, `&mut T`, `Box<T>`, `Arc<T>` | as `T` |
/// | a derived struct | its fields in order, but for those marked `#[offload(skip)]` |
///
/// Any `Pod` type works as a field or an element, with no derive. Only the bound `T: Offload` in
/// generic code does not cover another crate's `Pod` types: see [`Deep`].
///
/// A kernel could write a value that a `bool` or an enum cannot have, so they are refused:
///
/// ```compile_fail,E0277
/// #[derive(cuheap::Offload)]
/// struct Cell(f32, bool);
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not implement `Offload`",
    note = "add `#[derive(Offload)]` to a struct of your own",
    note = "generic code that is to take any `Pod` type needs `T: cuheap::traits::Deep<M>`, with \
            one more type parameter `M`"
)]
pub trait Offload: Deep<<Self as Offload>::Marker> {
    #[doc(hidden)]
    type Marker;
}

/// Every [`Offload`] type, every `Pod` type, and whatever is nested from those.
///
/// Rust does not let one trait cover both all `Pod` types and `Vec`, since it must allow for `Vec`
/// becoming `Pod`. The marker `M` keeps the two apart, and the compiler infers it.
///
/// ```
/// use cuheap::{Launch, traits::Deep};
///
/// fn add<'a, T: Deep<M>, M>(launch: &mut Launch<'a>, value: &'a T) {
///     launch.read_deep(value);
/// }
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` has no C layout that a kernel could be given",
    note = "nested data is made of `bytemuck::Pod` values, vectors, slices, cuheap's buffers and \
            structs with `#[derive(Offload)]`",
    note = "mark a field `#[offload(skip)]` to leave it out; `f16` and `bf16` need half's \
            `bytemuck` feature"
)]
pub trait Deep<M> {
    /// That of the C type.
    #[doc(hidden)]
    const LAYOUT: Layout;

    /// Fills in the room for the C type at offset `at` of the image's table.
    #[doc(hidden)]
    fn lay_out<'a>(&'a self, image: &mut Image<'a>, at: usize);

    /// As `lay_out`, for a kernel that may write.
    #[doc(hidden)]
    fn lay_out_mut<'a>(&'a mut self, image: &mut Image<'a>, at: usize);

    /// Lays out `elements` elsewhere, and points to them from `at`.
    #[doc(hidden)]
    fn lay_out_elements<'a>(elements: &'a [Self], image: &mut Image<'a>, at: usize)
    where
        Self: Sized,
    {
        if let Some(mut next) = image.link(at, Self::LAYOUT, elements.len()) {
            (elements.iter()).for_each(|element| image.field::<M, _>(&mut next, element));
        }
    }

    /// As `lay_out_elements`, for a kernel that may write.
    #[doc(hidden)]
    fn lay_out_elements_mut<'a>(elements: &'a mut [Self], image: &mut Image<'a>, at: usize)
    where
        Self: Sized,
    {
        if let Some(mut next) = image.link(at, Self::LAYOUT, elements.len()) {
            (elements.iter_mut()).for_each(|element| image.field_mut::<M, _>(&mut next, element));
        }
    }
}

/// The marker of the `Pod` types.
#[derive(Debug)]
pub struct Plain;

/// The marker of all other types. `M` holds the markers of their generic parts.
#[derive(Debug)]
pub struct Nested<M>(PhantomData<M>);
