//! The boxes: typed owners of pinned, managed and device memory that remember their queued work.

mod device;
mod device_memory;
mod host;
mod host_construct;
mod in_place;
mod interop;
mod region;
mod view;

pub use device::Device;
pub use host::{HostBox, HostMemory, Managed, ManagedMemory, Pinned, PinnedMemory};
pub use host_construct::Placement;
pub use in_place::PinnedInPlace;
pub use region::Contents;
pub use view::{DeviceView, DeviceViewMut, View, ViewMut};

pub(crate) use device_memory::{DeviceMemory, allocate_slice};
pub(crate) use region::{HasRegion, Region};
