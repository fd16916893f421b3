//! candle's storage, whatever its element type.

use std::ops::Range;

use candle_core::{CpuStorage, DType, Error, Layout, Result, bail};

/// A `match` whose one arm is repeated for each element type, in any of candle's enums that have a
/// variant for each. With `in Enum:`, the result is wrapped in that enum's variant of the same name.
macro_rules! match_dtype {
    // Only this enum can grow without a new major version of candle.
    (@[$($dtype:ident)*] $value:expr, DType => in $to:ident: $body:expr) => {
        match $value {
            $(candle_core::DType::$dtype => $to::$dtype($body),)*
            other => candle_core::bail!("cuheap-candle does not know the element type {other:?}"),
        }
    };
    (@[$($dtype:ident)*] $value:expr, $from:ident $fields:tt => in $to:ident: $body:expr) => {
        match $value { $($from::$dtype $fields => $to::$dtype($body),)* }
    };
    (@[$($dtype:ident)*] $value:expr, $from:ident $fields:tt => $body:expr) => {
        match $value { $($from::$dtype $fields => $body,)* }
    };
    ($($arguments:tt)*) => {
        match_dtype!(@[U8 U32 I16 I32 I64 BF16 F16 F32 F64 F8E4M3 F6E2M3 F6E3M2 F4 F8E8M0] $($arguments)*)
    };
}

/// The size of an element. Those of less than a byte are packed.
pub(crate) fn bits(dtype: DType) -> usize {
    safetensors::Dtype::from(dtype).bitsize()
}

pub(crate) fn host_bytes(storage: &CpuStorage) -> &[u8] {
    match_dtype!(storage, CpuStorage(elements) => bytemuck::cast_slice(elements))
}

/// The bytes from a tensor's first element to its last, in a storage of `available` bytes.
pub(crate) fn span(layout: &Layout, dtype: DType, available: usize) -> Result<Range<usize>> {
    if layout.dims().contains(&0) {
        return Ok(0..0);
    }
    let axes = layout.dims().iter().zip(layout.stride());
    let last: usize = axes.map(|(len, stride)| (len - 1) * stride).sum();
    let (first, bits) = (layout.start_offset(), bits(dtype));
    if !(first * bits).is_multiple_of(8) {
        bail!("this view of {dtype:?} elements starts in the middle of a byte");
    }
    let end = ((first + last + 1) * bits).div_ceil(8);
    // candle does not check a shape against the data that it is given.
    (end <= available).then_some(first * bits / 8..end).ok_or_else(|| {
        let shape = layout.shape();
        Error::msg(format_args!(
            "a tensor of shape {shape:?} needs {end} bytes, but its storage has only {available}"
        ))
    })
}
