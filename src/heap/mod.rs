//! The heap layer.
