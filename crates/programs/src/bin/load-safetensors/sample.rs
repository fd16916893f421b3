//! A made-up model, with the mix of sizes and types that real ones have.

use std::borrow::Cow;
use std::fs::File;

use anyhow::Result;
use rayon::prelude::*;
use safetensors::{Dtype, View};

const LAYERS: usize = 32;

/// Random bytes that are made only when they are written.
struct Noise {
    dtype: Dtype,
    shape: Vec<usize>,
}

impl View for Noise {
    fn dtype(&self) -> Dtype {
        self.dtype
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        let mut bytes = vec![0; self.data_len()];
        bytes.par_chunks_mut(1 << 20).for_each(fastrand::fill);
        bytes.into()
    }

    fn data_len(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.bitsize() / 8
    }
}

/// Writes a model of about `bytes`. The file has no name left, so it goes when it is closed.
pub fn write(bytes: usize) -> Result<File> {
    let size = |width| tensors(width).map(|(_, t)| t.data_len()).sum::<usize>();
    let width = (bytes as f64 / size(1024) as f64).sqrt() * 1024.0;
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model.safetensors");
    safetensors::serialize_to_file(tensors(width as usize), None, &path)?;
    Ok(File::open(path)?)
}

fn tensors(width: usize) -> impl Iterator<Item = (String, Noise)> {
    let embedding = ("embedding".into(), Dtype::F16, vec![24 * width, width]);
    let layers = (0..LAYERS).flat_map(move |layer| {
        [
            ("attention.norm", Dtype::F32, vec![width]),
            ("attention.query", Dtype::BF16, vec![width, width]),
            ("attention.query_bias", Dtype::BF16, vec![width]),
            ("attention.key", Dtype::BF16, vec![width / 4, width]),
            ("attention.value", Dtype::BF16, vec![width / 4, width]),
            ("attention.output", Dtype::F16, vec![width, width]),
            ("attention.mask", Dtype::U8, vec![width + 1]),
            ("mlp.norm", Dtype::F32, vec![width]),
            ("mlp.gate", Dtype::BF16, vec![3 * width, width]),
            ("mlp.up", Dtype::BF16, vec![3 * width, width]),
            ("mlp.down", Dtype::I8, vec![width, 3 * width]),
            ("mlp.down_scales", Dtype::F32, vec![width, width / 32]),
            ("steps", Dtype::I64, vec![]),
        ]
        .map(|(name, dtype, shape)| (format!("layers.{layer}.{name}"), dtype, shape))
    });
    (layers.chain([embedding])).map(|(name, dtype, shape)| (name, Noise { dtype, shape }))
}
