//! The index of a model's shards.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Component, Path, PathBuf};

use candle_core::{Result, bail};
use serde::Deserialize;
use serde_json::json;

use super::json::{self, ByName};
use super::open;

#[derive(Deserialize)]
struct Index {
    /// The shard of each tensor.
    weight_map: ByName<PathBuf>,
}

/// Each shard's path within the index's folder, with the tensors that it must have.
pub(super) fn read(path: &Path) -> Result<BTreeMap<PathBuf, Vec<String>>> {
    let mut text = Vec::new();
    open(path)?.read_to_end(&mut text)?;
    // An index is text, which an editor on Windows may have saved with a byte order mark.
    let text = text.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(&text);
    let index: Index = json::parse(text, "index")?;
    let mut shards = BTreeMap::<_, Vec<_>>::new();
    for (name, shard) in index.weight_map.0 {
        // Only the name is judged. The files of a Hugging Face cache are links that leave their folder.
        let parts = (shard.components()).filter(|part| *part != Component::CurDir);
        if !parts
            .clone()
            .all(|part| matches!(part, Component::Normal(_)))
        {
            bail!("the shard {shard:?} of tensor {name:?} is outside the index's folder");
        }
        shards.entry(parts.collect()).or_default().push(name);
    }
    Ok(shards)
}

/// The text of an index, in the form that transformers writes.
pub(super) fn text(shard_of: &BTreeMap<&str, String>, total_size: usize) -> String {
    let index = json!({ "metadata": { "total_size": total_size }, "weight_map": shard_of });
    format!("{index:#}\n")
}
