//! The buffer layer.
