//! The counters layer.
