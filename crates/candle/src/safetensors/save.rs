//! Saving one file.

use std::borrow::Borrow;
use std::fs::{self, File, Metadata, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;

use candle_core::{Device, Result, Storage, Tensor, bail};
use tempfile::TempPath;

use super::{about, folder_of, header, require_file};
use crate::storage::{bits, host_bytes, span};
use crate::{TransferTo, gpu};

/// Saves named tensors, from any devices and of any layouts, as one file. It takes a `&HashMap`, as
/// [`candle_core::safetensors::save`] does, and writes the same bytes.
///
/// The file appears at `path` only once it is whole. One that is there already is replaced only once
/// the new one has reached the disk, and hands on its permissions. A symbolic link is itself replaced.
///
/// # Errors
/// If two tensors have the same name, or the file cannot be written. `path` is then as it was.
pub fn save<N, T>(tensors: impl IntoIterator<Item = (N, T)>, path: impl AsRef<Path>) -> Result<()>
where
    N: AsRef<str>,
    T: Borrow<Tensor>,
{
    let path = path.as_ref();
    about(path, || {
        let tensors = checked(tensors)?;
        replace(path, |file| write(file, &tensors))
    })
}

/// The tensors in the order of their names, if a file can hold them.
pub(super) fn checked<N: AsRef<str>, T: Borrow<Tensor>>(
    tensors: impl IntoIterator<Item = (N, T)>,
) -> Result<Vec<(String, Tensor)>> {
    let own = |(name, tensor): (N, T)| (name.as_ref().to_owned(), tensor.borrow().detach());
    let mut tensors: Vec<_> = tensors.into_iter().map(own).collect();
    tensors.sort_by(|(one, _), (other, _)| one.cmp(other));
    if let Some(pair) = tensors.windows(2).find(|pair| pair[0].0 == pair[1].0) {
        bail!("two tensors are named {:?}", pair[0].0);
    }
    for (name, tensor) in &tensors {
        if name == "__metadata__" {
            bail!("no tensor can be named {name:?}, which the format keeps for itself");
        }
        let (dtype, bits) = (tensor.dtype(), bits(tensor.dtype()));
        let fills_bytes = tensor.is_contiguous() && (tensor.elem_count() * bits).is_multiple_of(8);
        if bits < 8 && !fills_bytes {
            bail!(
                "tensor {name:?} has {dtype:?} elements, so it must be contiguous and fill whole bytes"
            );
        }
    }
    Ok(tensors)
}

/// Puts a file that `fill` has written at `path`, in one step.
pub(super) fn replace(path: &Path, fill: impl FnOnce(&File) -> Result<()>) -> Result<()> {
    let old = match fs::metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        metadata => Some(metadata?),
    };
    old.as_ref().map(require_file).transpose()?;
    let new = stage(folder_of(path), old.as_ref(), fill)?;
    Ok(new.persist(path).map_err(|failure| failure.error)?)
}

/// A hidden file that `fill` has written, to take the place of `old`. It is removed unless it is kept.
pub(super) fn stage(
    folder: &Path,
    old: Option<&Metadata>,
    fill: impl FnOnce(&File) -> Result<()>,
) -> Result<TempPath> {
    let mut builder = tempfile::Builder::new();
    builder
        .prefix(".saving-")
        .permissions(Permissions::from_mode(0o666));
    let new = builder.tempfile_in(folder)?;
    if let Some(old) = old {
        // Some file systems have no permissions to set.
        let _ = new.as_file().set_permissions(old.permissions());
    }
    fill(new.as_file())?;
    // A crash could otherwise keep the renaming and lose the data. With no old file, nothing is at stake.
    if old.is_some() {
        new.as_file().sync_data()?;
    }
    Ok(new.into_temp_path())
}

/// Fills `file`, which is empty.
pub(super) fn write(file: &File, tensors: &[(String, Tensor)]) -> Result<()> {
    // A queue is quickest where it makes the file longer, so all that it can take at once goes first.
    let mut rest = header::write(file, tensors)?;
    let is_direct = |tensor: &Tensor| tensor.device().is_cuda() && tensor.is_contiguous();
    while let Some(&(_, first)) = rest.iter().find(|(_, tensor)| is_direct(tensor)) {
        let device = first.device();
        let goes_along = |tensor: &Tensor| is_direct(tensor) && tensor.device().same_device(device);
        let together: Vec<_> = rest.extract_if(.., |(_, it)| goes_along(it)).collect();
        gpu::save(file, &together, device.as_cuda_device()?)?;
    }
    (rest.into_iter()).try_for_each(|(offset, tensor)| write_one(file, offset, tensor))
}

fn write_one(file: &File, offset: u64, tensor: &Tensor) -> Result<()> {
    // A GPU may have no room to pack a view, and candle cannot pack every element type.
    let tensor = tensor.contiguous().unwrap_or_else(|_| tensor.clone());
    if let Device::Cuda(gpu) = tensor.device()
        && tensor.is_contiguous()
    {
        return gpu::save(file, &[(offset, &tensor)], gpu);
    }
    let on_host = tensor.transfer_to(&Device::Cpu)?;
    let (storage, layout) = on_host.storage_and_layout();
    let Storage::Cpu(storage) = &*storage else {
        unreachable!("the tensor is on the CPU");
    };
    let all = host_bytes(storage);
    let span = span(layout, tensor.dtype(), all.len())?;
    if layout.is_contiguous() {
        return Ok(file.write_all_at(&all[span], offset)?);
    }
    let (size, mut packed) = (tensor.dtype().size_in_bytes(), Vec::new());
    for index in on_host.strided_index() {
        packed.extend_from_slice(&all[index * size..][..size]);
    }
    Ok(file.write_all_at(&packed, offset)?)
}
