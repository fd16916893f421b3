//! Copies and memsets.

use super::end::Side::{Device, Host, Unified};
use super::end::{End, Located, Shape};
use super::op::Op;
use super::stream::LEGACY;
use crate::device::MAX_PITCH;
use crate::error::{Error, Result, require};
use crate::settings::PLATFORM;
use crate::state::{self, Handle};

/// The driver's own buffer for pageable uploads. The call returns once the last bytes are in it,
/// which is before they reach the GPU.
const STAGING_BYTES: usize = 2 << 20;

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
            from.note_access(shape, false);
            to.note_access(shape, true);
            move_rows(&to, &from, shape);
            Ok(())
        },
    )
}

/// Reads the source now, and delivers it in its turn.
fn staged(to: Located, from: &Located, shape: Shape) -> Op {
    let mut staging = vec![0u8; shape.width * shape.rows];
    move_rows(&Located::packed(staging.as_mut_ptr(), shape), from, shape);
    Op::new(to.region.clone(), move || {
        to.note_access(shape, true);
        move_rows(&to, &Located::packed(staging.as_ptr(), shape), shape);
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
    let context = driver.streams[&key].context.clone();
    let (to, from) = (
        to.locate(&mut driver, context.gpu, shape, true)?,
        from.locate(&mut driver, context.gpu, shape, false)?,
    );
    // A GPU that shares the host's page tables needs no staging, so nothing makes the call wait.
    let needs_staging = |end: &Located| end.region.is_none() && !PLATFORM.shares_page_tables;
    let is_pageable_upload = needs_staging(&from) && !to.is_host();

    let awaited = if !is_pageable_upload || driver.streams[&key].capture.is_some() {
        let blocks = match (to.is_host(), from.is_host()) {
            (true, true) => true,
            (false, false) => false,
            _ => needs_staging(&to) || stream.is_none(),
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
            1 => Host.at(self.host),
            2 => Device.at(self.device),
            4 => Unified.at(self.device),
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
    let gpu = driver.streams[&key].context.gpu;
    let to = Device.at(address).locate(&mut driver, gpu, shape, true)?;
    let op = Op::new(to.region.clone(), move || {
        to.note_access(shape, true);
        let (first, mut filled) = (to.bytes as *mut T, 1);
        // SAFETY: the range was checked, is aligned and is kept alive by the operation.
        unsafe { first.write(value) };
        // Doubling is as fast as `memcpy` at any optimisation level.
        while filled < count {
            let more = filled.min(count - filled).min(1 << 16);
            // SAFETY: both parts lie in the checked range, and the first is filled already.
            unsafe { first.add(filled).copy_from_nonoverlapping(first, more) };
            filled += more;
        }
        Ok(())
    });
    driver.submit(key, op).map(drop)
}

driver_calls! {
    fn cuMemcpy(to: usize, from: usize, len: usize) {
        copy(Unified.at(to), Unified.at(from), Shape::row(len), None)
    }

    fn cuMemcpyAsync(to: usize, from: usize, len: usize, stream: Handle) {
        copy(Unified.at(to), Unified.at(from), Shape::row(len), Some(stream))
    }

    fn cuMemcpyHtoD_v2(to: usize, from: usize, len: usize) {
        copy(Device.at(to), Host.at(from), Shape::row(len), None)
    }

    fn cuMemcpyHtoDAsync_v2(to: usize, from: usize, len: usize, stream: Handle) {
        copy(
            Device.at(to),
            Host.at(from),
            Shape::row(len),
            Some(stream),
        )
    }

    fn cuMemcpyDtoH_v2(to: usize, from: usize, len: usize) {
        copy(Host.at(to), Device.at(from), Shape::row(len), None)
    }

    fn cuMemcpyDtoHAsync_v2(to: usize, from: usize, len: usize, stream: Handle) {
        copy(
            Host.at(to),
            Device.at(from),
            Shape::row(len),
            Some(stream),
        )
    }

    fn cuMemcpyDtoD_v2(to: usize, from: usize, len: usize) {
        copy(Device.at(to), Device.at(from), Shape::row(len), None)
    }

    fn cuMemcpyDtoDAsync_v2(to: usize, from: usize, len: usize, stream: Handle) {
        copy(
            Device.at(to),
            Device.at(from),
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
            Device.at(to),
            Device.at(from),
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
