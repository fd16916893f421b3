//! Stands in for the `gpu` module without the `cuda` feature.
//!
//! A program can have CUDA devices even so, through candle's own feature. Taking candle's slow paths
//! in silence would hide that mistake.

use std::fs::File;

use candle_core::{CudaDevice, Device, Error, Result, Tensor};

use crate::safetensors::Entry;

fn feature_is_off() -> Error {
    Error::msg("a CUDA device needs the `cuda` feature of cuheap-candle; turn it on in Cargo.toml")
}

pub(crate) fn transfer(_: &Tensor, _: &Device) -> Result<Tensor> {
    Err(feature_is_off())
}

pub(crate) fn load(_: &File, _: &[Entry], _: &CudaDevice) -> Result<Vec<Tensor>> {
    Err(feature_is_off())
}

pub(crate) fn save(_: &File, _: &[(u64, &Tensor)], _: &CudaDevice) -> Result<()> {
    Err(feature_is_off())
}
