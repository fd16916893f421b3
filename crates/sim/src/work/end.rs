//! The ends of a copy. An end's first byte decides what memory it is.

use std::sync::Arc;

use crate::abi::Place;
use crate::error::{Error, Result};
use crate::memory::{Region, is_mapped};
use crate::state::Driver;

#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub width: usize,
    pub rows: usize,
}

impl Shape {
    pub fn row(width: usize) -> Self {
        Self { width, rows: 1 }
    }
}

/// What the call says that an end is.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Side {
    Host,
    Device,
    Unified,
}

impl Side {
    pub fn at(self, address: usize) -> End {
        End {
            address,
            pitch: 0,
            side: self,
        }
    }
}

/// One end of a copy, as the caller gave it.
#[derive(Clone, Copy)]
pub(super) struct End {
    pub address: usize,
    pub pitch: usize,
    pub side: Side,
}

impl End {
    /// For work on a stream of `gpu`.
    pub fn locate(
        self,
        driver: &mut Driver,
        gpu: usize,
        shape: Shape,
        write: bool,
    ) -> Result<Located> {
        let Self {
            address,
            pitch,
            side,
        } = self;
        let span = (pitch.checked_mul(shape.rows - 1)).and_then(|it| it.checked_add(shape.width));
        let span = span.filter(|span| address.checked_add(*span).is_some());
        let span = span.ok_or(Error::INVALID_VALUE)?;
        let region = driver.memory.find(address).cloned();
        let bytes = match &region {
            Some(region) => region.resolve(address, span, write),
            None => (side != Side::Device && is_mapped(address, span)).then_some(address),
        };
        // CUDA documents this choice only for GPUs with no concurrent access to managed memory.
        let first_page = driver.memory.placement.pages(address, 1).first();
        let prefers_host = first_page.is_some_and(|page| page.advice.preferred == Place::Host);
        let user = match side {
            Side::Host => Place::Host,
            Side::Unified if prefers_host => Place::Host,
            Side::Unified | Side::Device => Place::Gpu(gpu),
        };
        Ok(Located {
            address,
            bytes: bytes.ok_or(Error::INVALID_VALUE)?,
            pitch,
            region,
            user,
        })
    }
}

#[derive(Clone)]
pub(super) struct Located {
    address: usize,
    /// Where the simulator finds the first row.
    pub bytes: usize,
    pub pitch: usize,
    /// `None` for pageable memory.
    pub region: Option<Arc<Region>>,
    /// The processor whose access this is, if the memory is managed.
    user: Place,
}

impl Located {
    /// Rows that lie end to end in the simulator's own memory.
    pub fn packed(bytes: *const u8, shape: Shape) -> Self {
        Self {
            address: bytes as usize,
            bytes: bytes as usize,
            pitch: shape.width,
            region: None,
            user: Place::Host,
        }
    }

    pub fn is_host(&self) -> bool {
        self.region.as_ref().is_none_or(|region| region.is_host())
    }

    pub fn skip(&self, bytes: usize) -> Self {
        Self {
            address: self.address + bytes,
            bytes: self.bytes + bytes,
            ..self.clone()
        }
    }

    /// Migrates managed pages as using this end does. It takes the driver's lock.
    pub fn note_access(&self, shape: Shape, write: bool) {
        let Some(region) = &self.region else { return };
        for row in 0..shape.rows {
            region.note_access(
                self.address + row * self.pitch,
                shape.width,
                self.user,
                write,
            );
        }
    }
}
