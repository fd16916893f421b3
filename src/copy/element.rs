//! The types of the elements that can be copied.

use bytemuck::{CheckedBitPattern, NoUninit, Pod, Zeroable};

/// What the ends of a copy are made of: any [`Pod`] type, or `bool`.
///
/// Only 0 and 1 are a `bool`, so calls that could give it other bytes take `Pod` alone. Those are file
/// loads, `upload_bytes`, `unwritten`, `cast`, and those of `Unified` buffers and the data environment.
///
/// ```compile_fail,E0277
/// # fn load(queue: &cuheap::Queue, file: &std::fs::File, mask: &mut cuheap::Device<[bool]>) {
/// queue.load_file(file).range(0, mask).run();
/// # }
/// ```
///
/// ```compile_fail,E0277
/// # fn cast(mask: &mut cuheap::Pinned<[bool]>) {
/// mask.view_mut(..).cast::<u8>();
/// # }
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be copied to or from a GPU",
    note = "it must be `bytemuck::Pod` or `bool`; `f16` and `bf16` need half's `bytemuck` feature"
)]
pub trait Element: NoUninit + Zeroable + sealed::Sealed {}

#[diagnostic::do_not_recommend]
impl<T: NoUninit + Zeroable + sealed::Sealed> Element for T {}

mod sealed {
    use super::{CheckedBitPattern, Pod};

    pub trait Sealed {}

    // One impl for `Pod` types and one for `bool` would overlap, since bytemuck could make `bool` a
    // `Pod` one day. Keyed by the type of their raw bits, they do not.
    impl<T: CheckedBitPattern + MadeOf<T::Bits>> Sealed for T {}

    pub trait MadeOf<Bits> {}
    impl<T: Pod> MadeOf<T> for T {}
    impl MadeOf<u8> for bool {}
}
