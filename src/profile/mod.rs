//! The profile layer.
