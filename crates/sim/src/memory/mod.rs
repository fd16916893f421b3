//! Every sort of memory that the driver hands out or pins.

mod attributes;
mod device;
mod host;
mod managed;
mod mapping;
mod peer;
mod placement;
mod pool;
mod space;

pub use mapping::{Mapping, is_mapped, page_size, populate};
pub use pool::Pool;
pub use space::{AddressSpace, Region, wait_for_releases};
