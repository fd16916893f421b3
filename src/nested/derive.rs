//! What the code from `#[derive(Offload)]` calls. It is not for other use.

#![allow(missing_docs)]

use std::alloc::Layout;
use std::marker::PhantomData;

use bytemuck::Pod;

pub use super::image::advance;
pub use super::{Deep, Image, Nested, Plain};

/// The layout that C gives a struct of `fields`.
pub const fn struct_layout(mut fields: &[Layout]) -> Layout {
    let (mut size, mut align) = (0, 1);
    while let [field, rest @ ..] = fields {
        advance(&mut size, *field);
        if field.align() > align {
            align = field.align();
        }
        fields = rest;
    }
    layout(size.next_multiple_of(align), align)
}

pub(super) const fn layout(size: usize, align: usize) -> Layout {
    match Layout::from_size_align(size, align) {
        Ok(layout) => layout,
        Err(_) => panic!("the C type is too large"),
    }
}

/// Tells whether a type is `Pod`, which a derive cannot see. The inherent constant hides the trait's
/// where its bound holds.
#[derive(Debug)]
pub struct Probe<T: ?Sized>(PhantomData<T>);

impl<T: Pod> Probe<T> {
    pub const IS_POD: bool = true;
}

pub trait NotPod {
    const IS_POD: bool = false;
}

impl<T: ?Sized> NotPod for Probe<T> {}

/// What the probe has said of `T`. A `Pod` struct is `Deep` already, and with a second impl its marker
/// could not be inferred. So the derived impl applies only to [`HasFields`].
#[derive(Debug)]
pub struct Probed<T: ?Sized, const IS_POD: bool>(PhantomData<T>);

/// It has a parameter because Rust rejects a false bound that depends on none.
pub trait HasFields<M> {}

impl<T: ?Sized> HasFields<()> for Probed<T, false> {}

pub trait HasMarker {
    type Marker;
}

impl<T: ?Sized> HasMarker for Probed<T, true> {
    type Marker = Plain;
}

impl<T: ?Sized> HasMarker for Probed<T, false> {
    type Marker = Nested<()>;
}
