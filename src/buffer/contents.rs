//! What a box may hold to take part in copies.

use crate::copy::Element;

/// What a box may hold to take part in copies: an [`Element`], or a slice of them.
#[diagnostic::on_unimplemented(
    message = "a box of `{Self}` cannot be copied to or from a GPU",
    note = "it must hold a `bytemuck::Pod` value or a `bool`, or a slice of them"
)]
pub trait Contents: sealed::Sealed {
    /// The type of one element.
    type Elem: Element;

    #[doc(hidden)]
    fn count(this: *const Self) -> usize;
}

impl<T: Element> Contents for T {
    type Elem = T;

    fn count(_: *const T) -> usize {
        1
    }
}

impl<T: Element> Contents for [T] {
    type Elem = T;

    fn count(this: *const [T]) -> usize {
        this.len()
    }
}

mod sealed {
    pub trait Sealed {}
    impl<T: super::Element> Sealed for T {}
    impl<T: super::Element> Sealed for [T] {}
}
