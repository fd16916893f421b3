//! Copies and memsets. An end's first byte decides what memory it is.

use std::sync::Arc;

use super::op::Op;
use super::stream::LEGACY;
use crate::device::MAX_PITCH;
use crate::error::{Error, Result, require};
use crate::memory::{Region, is_mapped};
use crate::state::{self, Driver, Handle};

/// The driver's own buffer for pageable uploads. The call returns once the last bytes are in it,
/// which is before they reach the GPU.
const STAGING_BYTES: usize = 2 << 20;

/// One end of a copy, as the caller gave it.
#[derive(Clone, Copy)]
struct End {
    address: usize,
    pitch: usize,
    may_be_pageable: bool,
}

impl End {
    fn any(address: usize) -> Self {
        Self {
            address,
            pitch: 0,
            may_be_pageable: true,
        }
    }

    fn device(address: usize) -> Self {
        Self {
            may_be_pageable: false,
            ..Self::any(address)
        }
    }

    fn locate(self, driver: &Driver, shape: Shape, write: bool) -> Result<Located> {
        let span = self
            .pitch
            .checked_mul(shape.rows - 1)
            .and_then(|it| it.checked_add(shape.width));
        let span = span.filter(|span| self.address.checked_add(*span).is_some());
        let span = span.ok_or(Error::INVALID_VALUE)?;
        let region = driver.memory.find(self.address).cloned();
        let bytes = match &region {
            Some(region) => region.resolve(self.address, span, write),
            None => (self.may_be_pageable && is_mapped(self.address, span)).then_some(self.address),
        };
        Ok(Located {
            bytes: bytes.ok_or(Error::INVALID_VALUE)?,
            pitch: self.pitch,
            region,
        })
    }
}

#[derive(Clone)]
struct Located {
    /// Where the simulator finds the first row.
    bytes: usize,
    pitch: usize,
    /// `None` for pageable memory.
    region: Option<Arc<Region>>,
}

impl Located {
    fn is_host(&self) -> bool {
        self.region.as_ref().is_none_or(|region| region.is_host())
    }

    fn skip(&self, bytes: usize) -> Self {
        Self {
            bytes: self.bytes + bytes,
            ..self.clone()
        }
    }
}

#[derive(Clone, Copy)]
struct Shape {
    width: usize,
    rows: usize,
}

impl Shape {
    fn row(width: usize) -> Self {
        Self { width, rows: 1 }
    }
}

fn move_rows(to: &Located, from: &Located, shape: Shape) {
    for row in 0..shape.rows {
        let (to, from) = (to.bytes + row * to.pitch, from.bytes + row * from.pitch);
        // SAFETY: both ends were checked for this shape. Regions are kept alive by `Located`, and
        // pageable memory by the caller.
        unsafe { std::ptr::copy(from as *const u8, to as *mut u8, shape.width) };
    }
}

fn direct(to: Located, from: Located, shape: Shape) -> Op {
    Op::new(
        [to.region.clone(), from.region.clone()]
            .into_iter()
            .flatten(),
        move || {
            move_rows(&to, &from, shape);
            Ok(())
        },
    )
}

/// Reads the source now, and delivers it in its turn.
fn staged(to: Located, from: &Located, shape: Shape) -> Op {
    let packed = move |bytes: *const u8| Located {
        bytes: bytes as usize,
        pitch: shape.width,
        region: None,
    };
    let mut staging = vec![0u8; shape.width * shape.rows];
    move_rows(&packed(staging.as_mut_ptr()), from, shape);
    Op::new(to.region.clone(), move || {
        move_rows(&to, &packed(staging.as_ptr()), shape);
        Ok(())
    })
}

/// Without a stream, this is the synchronous form.
fn copy(to: End, from: End, shape: Shape, stream: Option<Handle>) -> Result {
    let mut driver = state::lock();
    let key = driver.stream_for_work(stream.unwrap_or(LEGACY))?;
    if stream.is_none() {
        driver.check_safe_during_capture()?;
    }
    if shape.width == 0 || shape.rows == 0 {
        return Ok(());
    }
    let (to, from) = (
        to.locate(&driver, shape, true)?,
        from.locate(&driver, shape, false)?,
    );
    let context = driver.streams[&key].context.clone();
    let is_pageable_upload = from.region.is_none() && !to.is_host();

    let awaited = if !is_pageable_upload || driver.streams[&key].capture.is_some() {
        let blocks = match (to.is_host(), from.is_host()) {
            (true, true) => true,
            (false, false) => false,
            _ => to.region.is_none() || stream.is_none(),
        };
        driver
            .submit(key, direct(to, from, shape))?
            .filter(|_| blocks)
    } else if shape.width * shape.rows <= STAGING_BYTES {
        let earlier = driver.ordered(key)?.tail();
        driver.submit(key, staged(to, &from, shape))?;
        stream.is_none().then_some(earlier)
    } else if shape.rows == 1 {
        let head = shape.width - STAGING_BYTES;
        let tail = staged(to.skip(head), &from.skip(head), Shape::row(STAGING_BYTES));
        let head = driver.submit(key, direct(to, from, Shape::row(head)))?;
        driver.submit(key, tail)?;
        head
    } else {
        driver.submit(key, direct(to, from, shape))?
    };
    drop(driver);
    awaited.map_or(Ok(()), |mark| {
        mark.wait();
        context.health()
    })
}

/// One end of a `CUDA_MEMCPY2D`.
#[repr(C)]
struct PitchedEnd {
    x: usize,
    y: usize,
    memory_type: u32,
    host: usize,
    device: usize,
    array: usize,
    pitch: usize,
}

impl PitchedEnd {
    fn end(&self, shape: Shape) -> Result<End> {
        let fits = shape.rows <= 1 || self.pitch >= self.x.saturating_add(shape.width);
        require(fits && self.pitch <= MAX_PITCH, Error::INVALID_VALUE)?;
        let base = match self.memory_type {
            1 => End::any(self.host),
            2 => End::device(self.device),
            4 => End::any(self.device),
            _ => return Err(Error::INVALID_VALUE),
        };
        Ok(End {
            address: base.address + self.y * self.pitch + self.x,
            pitch: self.pitch,
            ..base
        })
    }
}

/// A `CUDA_MEMCPY2D`.
#[repr(C)]
struct PitchedCopy {
    from: PitchedEnd,
    to: PitchedEnd,
    width: usize,
    rows: usize,
}

fn copy_pitched(request: Option<&PitchedCopy>, stream: Option<Handle>) -> Result {
    let request = request.ok_or(Error::INVALID_VALUE)?;
    let shape = Shape {
        width: request.width,
        rows: request.rows,
    };
    copy(
        request.to.end(shape)?,
        request.from.end(shape)?,
        shape,
        stream,
    )
}

fn fill<T: Copy + Send + Sync + 'static>(
    address: usize,
    value: T,
    count: usize,
    stream: Handle,
) -> Result {
    let mut driver = state::lock();
    let key = driver.stream_for_work(stream)?;
    if count == 0 {
        return Ok(());
    }
    require(address.is_multiple_of(size_of::<T>()), Error::INVALID_VALUE)?;
    let shape = Shape::row(count.saturating_mul(size_of::<T>()));
    let to = End::device(address).locate(&driver, shape, true)?;
    let op = Op::new(to.region.clone(), move || {
        let (first, mut filled) = (to.bytes as *mut T, 1);
        // SAFETY: the range was checked, is aligned and is kept alive by the operation.
        unsafe { first.write(value) };
        // Doubling is as fast as `memcpy` at any optimisation level.
        while filled < count {
            let more = filled.min(count - filled).min(1 << 16);
            // SAFETY: as above, and `more` elements are filled already.
            unsafe { first.add(filled).copy_from_nonoverlapping(first, more) };
            filled += more;
        }
        Ok(())
    });
    driver.submit(key, op).map(drop)
}

driver_calls! {
    fn cuMemcpy(to: usize, from: usize, len: usize) {
        copy(End::any(to), End::any(from), Shape::row(len), None)
    }

    fn cuMemcpyAsync(to: usize, from: usize, len: usize, stream: Handle) {
        copy(End::any(to), End::any(from), Shape::row(len), Some(stream))
    }

    fn cuMemcpyHtoD_v2(to: usize, from: usize, len: usize) {
        copy(End::device(to), End::any(from), Shape::row(len), None)
    }

    fn cuMemcpyHtoDAsync_v2(to: usize, from: usize, len: usize, stream: Handle) {
        copy(
            End::device(to),
            End::any(from),
            Shape::row(len),
            Some(stream),
        )
    }

    fn cuMemcpyDtoH_v2(to: usize, from: usize, len: usize) {
        copy(End::any(to), End::device(from), Shape::row(len), None)
    }

    fn cuMemcpyDtoHAsync_v2(to: usize, from: usize, len: usize, stream: Handle) {
        copy(
            End::any(to),
            End::device(from),
            Shape::row(len),
            Some(stream),
        )
    }

    fn cuMemcpyDtoD_v2(to: usize, from: usize, len: usize) {
        copy(End::device(to), End::device(from), Shape::row(len), None)
    }

    fn cuMemcpyDtoDAsync_v2(to: usize, from: usize, len: usize, stream: Handle) {
        copy(
            End::device(to),
            End::device(from),
            Shape::row(len),
            Some(stream),
        )
    }

    fn cuMemcpyPeerAsync(
        to: usize,
        _to_context: Handle,
        from: usize,
        _from_context: Handle,
        len: usize,
        stream: Handle,
    ) {
        copy(
            End::device(to),
            End::device(from),
            Shape::row(len),
            Some(stream),
        )
    }

    fn cuMemcpy2D_v2(request: Option<&PitchedCopy>) {
        copy_pitched(request, None)
    }

    fn cuMemcpy2DAsync_v2(request: Option<&PitchedCopy>, stream: Handle) {
        copy_pitched(request, Some(stream))
    }

    fn cuMemsetD8_v2(address: usize, value: u8, count: usize) {
        fill(address, value, count, LEGACY)
    }

    fn cuMemsetD16_v2(address: usize, value: u16, count: usize) {
        fill(address, value, count, LEGACY)
    }

    fn cuMemsetD32_v2(address: usize, value: u32, count: usize) {
        fill(address, value, count, LEGACY)
    }

    fn cuMemsetD8Async(address: usize, value: u8, count: usize, stream: Handle) {
        fill(address, value, count, stream)
    }

    fn cuMemsetD16Async(address: usize, value: u16, count: usize, stream: Handle) {
        fill(address, value, count, stream)
    }

    fn cuMemsetD32Async(address: usize, value: u32, count: usize, stream: Handle) {
        fill(address, value, count, stream)
    }
}
