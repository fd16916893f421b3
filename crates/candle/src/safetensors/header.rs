//! The header of a file: its length in eight bytes, and then JSON that places each tensor in the rest.

use std::fs::File;
use std::os::unix::fs::FileExt;

use candle_core::{DType, Error, Result, Tensor, bail};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde::de::IgnoredAny;

use super::json::{self, ByName};
use crate::storage::bits;

const LENGTH_FIELD: usize = size_of::<u64>();
/// The safetensors crate refuses a longer header.
const LONGEST: usize = 100_000_000;

/// One tensor of a file.
pub(crate) struct Entry {
    pub(crate) name: String,
    /// The element type that it has once loaded.
    pub(crate) dtype: DType,
    /// Whether the file has `U16`. candle has no such type, and loads it as `U32`.
    pub(crate) is_widened: bool,
    pub(crate) shape: Vec<usize>,
    /// Where its bytes start in the file.
    pub(crate) offset: u64,
    pub(crate) size: usize,
}

/// The tensors of `file`. They fill it exactly, and candle can hold them all.
///
/// The file is read, not mapped, since a mapping answers a truncation with a signal.
pub(super) fn read(file: &File) -> Result<Vec<Entry>> {
    let file_size = file.metadata()?.len();
    let require = |size: u64, what: &str| match size <= file_size {
        true => Ok(()),
        false => {
            bail!("the file is truncated: it has {file_size} bytes, and needs {size} for {what}")
        }
    };

    require(LENGTH_FIELD as u64, "the length of its header")?;
    let mut field = [0; LENGTH_FIELD];
    file.read_exact_at(&mut field, 0)?;
    let length = u64::from_le_bytes(field);
    if length > LONGEST as u64 {
        json::refuse_known_mistakes(&field)?;
        let start = field.escape_ascii();
        bail!("this is not a safetensors file: it starts with \"{start}\"");
    }
    let data_start = LENGTH_FIELD as u64 + length;
    require(data_start, "its header")?;
    let mut text = vec![0; length as usize];
    file.read_exact_at(&mut text, LENGTH_FIELD as u64)?;
    json::parse::<ByName<IgnoredAny>>(&text, "header")?;
    let metadata: Metadata = json::parse(&text, "header")?;

    let end = data_start.saturating_add(metadata.data_len() as u64);
    require(end, "its tensors")?;
    if end < file_size {
        bail!("the file has {file_size} bytes, but its header accounts for only {end}");
    }
    let infos = metadata.tensors();
    let entry = |name: String| entry(infos[&name], name, data_start);
    metadata.offset_keys().into_iter().map(entry).collect()
}

fn entry(info: &TensorInfo, name: String, data_start: u64) -> Result<Entry> {
    let (stored, is_widened) = (info.dtype, info.dtype == Dtype::U16);
    let Ok(dtype) = DType::try_from(if is_widened { Dtype::U32 } else { stored }) else {
        bail!("tensor {name:?} has the element type {stored}, which candle does not support");
    };
    // An empty tensor passes the safetensors crate's checks with any other lengths.
    if (info.shape.iter())
        .try_fold(1usize, |all, &len| all.checked_mul(len.max(1)))
        .is_none()
    {
        bail!("tensor {name:?} has a shape that is too large");
    }
    let (start, end) = info.data_offsets;
    Ok(Entry {
        name,
        dtype,
        is_widened,
        shape: info.shape.clone(),
        offset: data_start + start as u64,
        size: end - start,
    })
}

/// The bytes that `tensor` takes in a file.
pub(super) fn size_in_file(tensor: &Tensor) -> usize {
    (tensor.elem_count() * bits(tensor.dtype())).div_ceil(8)
}

/// Writes the header for `tensors`, and gives each with its offset. The file is laid out as the
/// safetensors crate would: the widest elements come first, so that every tensor is aligned.
pub(super) fn write<'a>(
    file: &File,
    tensors: &'a [(String, Tensor)],
) -> Result<Vec<(u64, &'a Tensor)>> {
    let mut tensors: Vec<_> = tensors.iter().collect();
    tensors.sort_by_key(|(name, tensor)| (std::cmp::Reverse(Dtype::from(tensor.dtype())), name));
    let (mut infos, mut placed, mut end) = (Vec::new(), Vec::new(), 0);
    for (name, tensor) in tensors {
        let start = end;
        end += size_in_file(tensor);
        let info = TensorInfo {
            dtype: tensor.dtype().into(),
            shape: tensor.dims().to_vec(),
            data_offsets: (start, end),
        };
        infos.push((name.clone(), info));
        placed.push((start, tensor));
    }

    let mut text = serde_json::to_vec(&Metadata::new(None, infos)?).map_err(Error::wrap)?;
    text.resize(text.len().next_multiple_of(LENGTH_FIELD), b' ');
    if text.len() > LONGEST {
        bail!("the header would be longer than the format allows; save the tensors in shards");
    }
    let header = [&(text.len() as u64).to_le_bytes()[..], &text].concat();
    file.write_all_at(&header, 0)?;
    let in_file = |(start, tensor)| ((header.len() + start) as u64, tensor);
    Ok(placed.into_iter().map(in_file).collect())
}
