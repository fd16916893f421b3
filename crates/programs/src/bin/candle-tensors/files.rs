//! Saving a model from the GPU, and loading it there from the page cache.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use candle_core::safetensors::{Load, MmapedSafetensors};
use candle_core::{Device, Tensor};
use cuheap_programs::Race;
use tempfile::{TempDir, tempdir};

use crate::{random, require_equal, size_of_tensor};

/// Real models have more small tensors than large ones.
const BIASES_FOR_EACH_WEIGHT: usize = 8;

type Model = HashMap<String, Tensor>;
type Loader = fn(&Path, &Device) -> candle_core::Result<Model>;
type Saver = fn(&Model, &Path) -> candle_core::Result<()>;

pub fn run(race: &Race, weights: &[Tensor]) -> Result<()> {
    let gpu = weights[0].device();
    let mut model = Model::new();
    for (layer, weight) in weights.iter().enumerate() {
        model.insert(format!("{layer}.weight"), weight.clone());
        for nth in 0..BIASES_FOR_EACH_WEIGHT {
            model.insert(
                format!("{layer}.bias.{nth}"),
                random(&[4096])?.to_device(gpu)?,
            );
        }
    }
    let (count, bytes) = (model.len(), model.values().map(size_of_tensor).sum());

    let plain: Saver = |model, path| candle_core::safetensors::save(model, path);
    let with_cuheap: Saver = |model, path| cuheap_candle::safetensors::save(model, path);
    let path_in = |folder: &TempDir| folder.path().join("model.safetensors");
    let save_in = |folder: &TempDir, save: Saver| -> Result<PathBuf> {
        save(&model, &path_in(folder))?;
        Ok(path_in(folder))
    };
    let save_anew = |save| {
        let folder = tempdir()?;
        save_in(&folder, save).map(|_| folder)
    };
    race.run(
        &format!("Saving {count} tensors to a new file"),
        bytes,
        || save_anew(plain),
        || save_anew(with_cuheap),
        |plain, with_cuheap| require_same_file(&path_in(plain), &path_in(with_cuheap)),
    )?;
    let folders = [save_anew(plain)?, save_anew(with_cuheap)?];
    race.run(
        "The same over an old file, where only cuheap waits for the disk",
        bytes,
        || save_in(&folders[0], plain),
        || save_in(&folders[1], with_cuheap),
        |plain, with_cuheap| require_same_file(plain, with_cuheap),
    )?;

    let path = path_in(&folders[0]);
    let peers: [(_, Loader); 2] = [
        ("safetensors::load", |path, gpu| {
            candle_core::safetensors::load(path, gpu)
        }),
        ("MmapedSafetensors", load_mapped),
    ];
    for (peer, load) in peers {
        let finished = |model: Model| Ok(gpu.synchronize().map(|()| model)?);
        race.run(
            &format!("Loading {count} tensors, beside {peer}"),
            bytes,
            || finished(load(&path, gpu)?),
            || finished(cuheap_candle::safetensors::load(&path, gpu)?),
            |plain, with_cuheap| {
                require_same_model(&model, plain).and(require_same_model(&model, with_cuheap))
            },
        )?;
    }
    Ok(())
}

/// What `VarBuilder::from_mmaped_safetensors` does.
fn load_mapped(path: &Path, gpu: &Device) -> candle_core::Result<Model> {
    // SAFETY: the file is in this program's own folder, and nothing changes it meanwhile.
    let file = unsafe { MmapedSafetensors::new(path) }?;
    let views = file.tensors().into_iter();
    views
        .map(|(name, view)| Ok((name, view.load(gpu)?)))
        .collect()
}

fn require_same_file(one: &Path, other: &Path) -> Result<()> {
    ensure!(fs::read(one)? == fs::read(other)?, "the files differ");
    Ok(())
}

fn require_same_model(expected: &Model, found: &Model) -> Result<()> {
    let has_all = expected.keys().all(|name| found.contains_key(name));
    ensure!(has_all && found.len() == expected.len(), "the names differ");
    (expected.iter()).try_for_each(|(name, expected)| require_equal(expected, &found[name]))
}
