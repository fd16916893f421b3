//! The backing layer.
