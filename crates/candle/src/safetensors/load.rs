//! Loading a model.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use bytemuck::Pod;
use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, Device, Error, Result, Storage, Tensor, bail};
use rayon::prelude::*;

use super::{Entry, INDEX, MODEL, about, folder_of, header, index, open};
use crate::{TransferTo, gpu};

/// Threads share the reading of a tensor into host memory in pieces of this size.
const PIECE: usize = 4 << 20;

/// Loads every tensor of a model to `device`, and waits. The result is what
/// [`candle_core::safetensors::load`] gives, and what `VarBuilder::from_tensors` takes.
///
/// | `path` | Loads |
/// |---|---|
/// | a file whose name ends in `.json` | the whole of each shard that this index names |
/// | any other file | that file |
/// | a folder | its `model.safetensors`, or else the shards of its `model.safetensors.index.json` |
///
/// # Errors
/// Each error names its file. These are found before any tensor is loaded: a file that is missing,
/// truncated or malformed; an element type that candle lacks; two tensors of one name; a tensor that
/// is not in the shard that the index gives for it; and a shard outside the index's folder.
pub fn load(path: impl AsRef<Path>, device: &Device) -> Result<HashMap<String, Tensor>> {
    let mut tensors = HashMap::new();
    for shard in open_model(path.as_ref())? {
        let path = shard.path.clone();
        about(&path, || shard.load(device, &mut tensors))?;
    }
    Ok(tensors)
}

fn open_model(path: &Path) -> Result<Vec<Shard>> {
    if path.is_dir() {
        // A link whose target is missing counts, so that the error names it.
        let mut candidates = [MODEL, INDEX].into_iter().map(|name| path.join(name));
        return match candidates.find(|file| file.is_file() || file.is_symlink()) {
            Some(file) => open_model(&file),
            None => about(path, || bail!("the folder has neither {MODEL} nor {INDEX}")),
        };
    }
    match path.extension() {
        Some(extension) if extension.eq_ignore_ascii_case("json") => open_shards(path),
        _ => Ok(vec![Shard::open(path.into())?]),
    }
}

fn open_shards(index: &Path) -> Result<Vec<Shard>> {
    let (mut shards, mut homes) = (Vec::<Shard>::new(), HashMap::new());
    for (name, expected) in about(index, || index::read(index))? {
        let shard = Shard::open(folder_of(index).join(name))?;
        about(&shard.path, || {
            for Entry { name, .. } in &shard.entries {
                if let Some(other) = homes.insert(name.clone(), shards.len()) {
                    bail!("tensor {name:?} is also in {:?}", shards[other].path);
                }
            }
            let is_missing = |name: &&String| homes.get(*name) != Some(&shards.len());
            match expected.iter().find(is_missing) {
                Some(name) => bail!("the shard lacks tensor {name:?}, which {index:?} puts in it"),
                None => Ok(()),
            }
        })?;
        shards.push(shard);
    }
    Ok(shards)
}

/// A file whose header has been checked. It is not kept open, since a model may have thousands.
struct Shard {
    path: PathBuf,
    version: Version,
    entries: Vec<Entry>,
}

/// A file's inode, length and time of writing.
type Version = (u64, u64, SystemTime);

fn version_of(file: &File) -> Result<Version> {
    let metadata = file.metadata()?;
    Ok((metadata.ino(), metadata.len(), metadata.modified()?))
}

impl Shard {
    fn open(path: PathBuf) -> Result<Self> {
        let file = about(&path, || open(&path))?;
        let entries = about(&path, || header::read(&file))?;
        let version = about(&path, || version_of(&file))?;
        Ok(Self {
            path,
            version,
            entries,
        })
    }

    fn load(self, device: &Device, tensors: &mut HashMap<String, Tensor>) -> Result<()> {
        let file = open(&self.path)?;
        if version_of(&file)? != self.version {
            bail!("the file has changed since the load began");
        }
        let mut by_host = self.entries;
        if let Device::Cuda(gpu) = device {
            let direct: Vec<_> = by_host.extract_if(.., |entry| !entry.is_widened).collect();
            let loaded = gpu::load(&file, &direct, gpu)?;
            tensors.extend(direct.into_iter().map(|entry| entry.name).zip(loaded));
        }
        let read = by_host.par_iter().map(|entry| read_tensor(&file, entry));
        let on_host = read.collect::<Result<Vec<_>>>()?;
        for (entry, tensor) in by_host.into_iter().zip(on_host) {
            tensors.insert(entry.name, tensor.transfer_to(device)?);
        }
        Ok(())
    }
}

fn read_tensor(file: &File, entry: &Entry) -> Result<Tensor> {
    let storage = match entry.is_widened {
        true => CpuStorage::U32(
            read::<u16>(file, entry)?
                .into_iter()
                .map(u32::from)
                .collect(),
        ),
        false => match_dtype!(entry.dtype, DType => in CpuStorage: read(file, entry)?),
    };
    let (storage, shape) = (Storage::Cpu(storage), &entry.shape[..]);
    Ok(Tensor::from_storage(
        storage,
        shape,
        BackpropOp::none(),
        false,
    ))
}

fn read<T: Pod>(file: &File, entry: &Entry) -> Result<Vec<T>> {
    let Entry {
        name, offset, size, ..
    } = entry;
    let mut elements = bytemuck::allocation::try_zeroed_vec(size / size_of::<T>())
        .map_err(|()| Error::msg(format_args!("no room for the {size} bytes of {name:?}")))?;
    let pieces = bytemuck::cast_slice_mut::<T, u8>(&mut elements).par_chunks_mut(PIECE);
    (pieces.enumerate())
        .try_for_each(|(nth, piece)| file.read_exact_at(piece, offset + (nth * PIECE) as u64))?;
    Ok(elements)
}
