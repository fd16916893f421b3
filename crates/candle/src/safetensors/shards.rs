//! Saving shards and their index.
//!
//! Several files cannot be replaced in one step. So new shards take names that are free, and the one step
//! is the replacing of the index.

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use candle_core::{Result, Tensor, bail};
use tempfile::TempPath;

use super::header::size_in_file;
use super::save::{checked, replace, stage, write};
use super::{INDEX, MODEL, about, index};

/// Saves named tensors in `folder`, which it makes if need be, as shards with a
/// `model.safetensors.index.json`. A shard holds at most `shard_bytes` of tensors, or one larger tensor.
///
/// Shards have names such as `model-00001-of-00003.safetensors`. If one of those is taken, they all get
/// a further number, as in `model-00001-of-00003-2.safetensors`. A model that was in the folder stays
/// whole until the new one has reached the disk, and then its shards are removed. The new files get the
/// permissions of its index.
///
/// # Errors
/// Those of [`save`](super::save), and if the folder has an index that cannot be read, or a
/// `model.safetensors`, which loaders would take in place of the shards. The folder's files are then as
/// they were.
pub fn save_sharded<N, T>(
    tensors: impl IntoIterator<Item = (N, T)>,
    folder: impl AsRef<Path>,
    shard_bytes: usize,
) -> Result<()>
where
    N: AsRef<str>,
    T: Borrow<Tensor>,
{
    let folder = folder.as_ref();
    let tensors = about(folder, || {
        if is_taken(&folder.join(MODEL)) {
            bail!("the folder has a {MODEL}, which would hide the shards; remove it first");
        }
        let tensors = checked(tensors)?;
        fs::create_dir_all(folder)?;
        Ok(tensors)
    })?;
    let index = folder.join(INDEX);
    let old_index = fs::metadata(&index).ok();
    let replaces = old_index.is_some();
    let old_shards = about(&index, || replaces.then(|| index::read(&index)).transpose())?;

    let shards = divide(&tensors, shard_bytes);
    let names = free_names(folder, shards.len());
    let (mut written, mut shard_of) = (Vec::new(), BTreeMap::new());
    for (shard, name) in shards.into_iter().zip(&names) {
        written.push(about(&folder.join(name), || {
            stage(folder, old_index.as_ref(), |file| write(file, shard))
        })?);
        shard_of.extend(shard.iter().map(|(tensor, _)| (&tensor[..], name.clone())));
    }
    // They get their names last, so that a save which is killed leaves nothing that looks like a shard.
    let name_shard = |(staged, name): (TempPath, &String)| {
        let path = folder.join(name);
        about(&path, || {
            (staged.persist_noclobber(&path)).map_err(|failure| failure.error)?;
            Ok(TempPath::try_from_path(&path)?)
        })
    };
    let mut written: Vec<_> = written
        .into_iter()
        .zip(&names)
        .map(name_shard)
        .collect::<Result<_>>()?;
    let total_size = tensors.iter().map(|(_, tensor)| size_in_file(tensor)).sum();
    let text = index::text(&shard_of, total_size);
    about(&index, || {
        replace(&index, |mut file| Ok(file.write_all(text.as_bytes())?))
    })?;
    written
        .iter_mut()
        .for_each(|shard| shard.disable_cleanup(true));

    // The save has succeeded, whether or not the old shards can go. An old index may name one that was
    // missing, whose name is now a new shard's.
    if replaces && File::open(folder).and_then(|it| it.sync_all()).is_ok() {
        let old_names =
            (old_shards.iter().flat_map(BTreeMap::keys)).filter_map(|path| path.to_str());
        for old in old_names.filter(|old| is_shard_name(old) && !names.iter().any(|new| new == old))
        {
            let _ = fs::remove_file(folder.join(old));
        }
    }
    Ok(())
}

fn divide(mut tensors: &[(String, Tensor)], shard_bytes: usize) -> Vec<&[(String, Tensor)]> {
    let mut shards = Vec::new();
    while !tensors.is_empty() {
        let mut size = 0;
        let fitting = tensors.iter().take_while(|(_, tensor)| {
            size += size_in_file(tensor);
            size <= shard_bytes
        });
        let shard;
        (shard, tensors) = tensors.split_at(fitting.count().max(1));
        shards.push(shard);
    }
    shards
}

fn is_taken(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

fn free_names(folder: &Path, count: usize) -> Vec<String> {
    let names = |suffix: String| -> Vec<_> {
        let name = |nth| format!("model-{nth:05}-of-{count:05}{suffix}.safetensors");
        (1..=count).map(name).collect()
    };
    let further = (2u64..).map(|number| format!("-{number}"));
    let mut candidates = [String::new()].into_iter().chain(further).map(names);
    let free = candidates.find(|names| !names.iter().any(|name| is_taken(&folder.join(name))));
    free.expect("a folder has fewer files than there are numbers")
}

/// Whether [`free_names`] could have given `name`. An index may also name files that are not its own.
fn is_shard_name(name: &str) -> bool {
    let numbers = (name.strip_prefix("model-")).and_then(|rest| rest.strip_suffix(".safetensors"));
    let are_numbers = |text: &str| text.split('-').all(|part| part.parse::<u64>().is_ok());
    (numbers.and_then(|numbers| numbers.split_once("-of-")))
        .is_some_and(|(nth, count)| are_numbers(nth) && are_numbers(count))
}
