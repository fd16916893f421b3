//! The offload layer.
