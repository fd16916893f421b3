//! Streams, and all that runs on them.

mod callback;
mod capture;
mod closure;
mod copy;
mod end;
mod event;
mod kernel;
mod line;
mod module;
mod op;
mod stream;

pub use capture::Capture;
pub use closure::register_kernel;
pub use event::Event;
pub use line::Mark;
pub use module::{Function, Module};
pub use op::Op;
pub use stream::{GREATEST_PRIORITY, Stream};
