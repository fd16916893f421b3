//! [candle](candle_core) tensors and safetensors files, to and from the GPU through cuheap.
//!
//! ```
//! use candle_core::{Device, Tensor};
//! use cuheap_candle::{TransferTo, safetensors};
//!
//! # #[cfg(feature = "cuda")]
//! # cuheap_support::init!();
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("model.safetensors");
//! let device = Device::cuda_if_available(0)?;
//! let weight = Tensor::arange(0f32, 1e6, &Device::Cpu)?.transfer_to(&device)?;
//! safetensors::save([("weight", weight)], &path)?;
//!
//! let model = safetensors::load(&path, &device)?;
//! let weight = model["weight"].transfer_to(&Device::Cpu)?;
//! assert_eq!(weight.to_vec1::<f32>()?[7], 7.0);
//! # Ok::<(), candle_core::Error>(())
//! ```
//!
//! | In place of candle's | Use |
//! |---|---|
//! | `tensor.to_device(&device)` | [`tensor.transfer_to(&device)`](TransferTo::transfer_to) |
//! | `safetensors::load` | [`safetensors::load`], which also takes an index of shards, or a folder |
//! | `safetensors::save` | [`safetensors::save`], or [`safetensors::save_sharded`] |
//!
//! CUDA devices need this crate's `cuda` feature, which turns on candle's. Without it, the crate builds
//! with no CUDA toolkit and serves candle's other devices.

#[macro_use]
mod storage;

#[cfg_attr(not(feature = "cuda"), path = "no_gpu.rs")]
mod gpu;
pub mod safetensors;
mod transfer;

#[cfg(feature = "cuda")]
pub use gpu::queue;
pub use transfer::TransferTo;
