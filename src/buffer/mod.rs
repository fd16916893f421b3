//! The boxes: typed owners of pinned, managed and device memory that remember their queued work.

mod contents;
mod device;
mod device_construct;
mod ends;
mod host;
mod host_construct;
mod in_place;
mod interop;
mod shared;
mod view;

pub use contents::Contents;
pub use device::Device;
pub use host::{HostBox, HostMemory, Managed, ManagedMemory, Pinned, PinnedMemory};
pub use host_construct::Placement;
pub use in_place::PinnedInPlace;
pub(crate) use interop::nominal_stream;
pub use shared::Shared;
pub use view::{DeviceView, DeviceViewMut, View, ViewMut};
