//! Models in the safetensors format: one file, or shards with an index.

mod header;
mod index;
mod json;
mod load;
mod save;
mod shards;

use std::fs::{self, File};
use std::path::Path;

use candle_core::{Result, bail};

pub(crate) use header::Entry;
pub use load::load;
pub use save::save;
pub use shards::save_sharded;

/// What a folder calls a model of one file.
const MODEL: &str = "model.safetensors";
/// What a folder calls the index of a model's shards.
const INDEX: &str = "model.safetensors.index.json";

/// Runs `work`, and names `path` in its error.
fn about<T>(path: &Path, work: impl FnOnce() -> Result<T>) -> Result<T> {
    work().map_err(|error| error.with_path(path))
}

fn open(path: &Path) -> Result<File> {
    // Opening a pipe would wait for its writer.
    require_file(&fs::metadata(path)?)?;
    Ok(File::open(path)?)
}

fn require_file(metadata: &fs::Metadata) -> Result<()> {
    match metadata.file_type() {
        kind if kind.is_file() => Ok(()),
        kind if kind.is_dir() => bail!("this is a folder, and a file is needed"),
        _ => bail!("this is not a regular file"),
    }
}

/// The folder that holds `path`.
fn folder_of(path: &Path) -> &Path {
    let parent = path.parent().filter(|parent| *parent != Path::new(""));
    parent.unwrap_or(Path::new("."))
}
