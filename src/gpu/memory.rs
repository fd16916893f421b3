//! Untyped device memory.

use std::mem;
use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::CudaSlice;

use super::budget::{self, CountedBlock};
use super::call::{Call, Ending};
use super::range::{Access, ByteRange, Tracker};
use super::slice::{self, Inspector};
use super::stream::{self, Stream};
use super::uses::{Outstanding, Uses};
use super::{pool, room};
use crate::{Error, ErrorKind, Result, driver, registry};

/// What the driver's allocations are aligned to.
const ALIGNMENT: usize = 256;

/// Allocates `len` elements in the order of `stream`, whose context must be current. It never waits
/// for queued work.
fn allocate<T>(stream: &Stream, len: usize) -> Result<(u64, usize)> {
    let element_size = size_of::<T>();
    let size = len.checked_mul(element_size);
    let Some(size) = size.filter(|&size| size <= isize::MAX as usize) else {
        return Err(Error::new(
            ErrorKind::InvalidArgument,
            format_args!("{len} elements of {element_size} bytes overflow the address space"),
        ));
    };
    if align_of::<T>() > ALIGNMENT {
        return Err(Error::new(
            ErrorKind::Unsupported,
            format_args!("device memory is aligned to {ALIGNMENT} bytes, and the type needs more"),
        ));
    }
    if size == 0 {
        return Ok((0, 0));
    }
    room::allocate(stream, size).map(|address| (address, size))
}

/// A cudarc slice of `len` elements, made for the queue of `home` by a `call` on any stream of its
/// GPU. `fill` must submit work on the range in that call, which also orders the allocation.
pub(crate) fn new_slice<T>(
    call: &Call,
    home: &Arc<Stream>,
    len: usize,
    fill: impl FnOnce(ByteRange) -> Result<()>,
) -> Result<CudaSlice<T>> {
    let (address, size) = allocate::<T>(call.stream(), len)?;
    // SAFETY: `allocate` makes blocks as cudarc does.
    let slice = unsafe { slice::adopt(home.slice_owner().cudarc(), address, len) };
    // Until work on it is submitted, the owner is not ordered after the allocation.
    let outlast = |_: &Error| drop(call.stream().synchronize());
    let slice = (slice.inspect_err(outlast))
        .inspect_err(|_| drop(CountedBlock::new(home.gpu(), address, size)))?;
    budget::hand_over(home.gpu(), size);
    let filled = range_of_new(call, &slice, size).and_then(fill);
    filled.inspect_err(outlast).map(|()| slice)
}

fn range_of_new<'a, T>(call: &Call, slice: &'a CudaSlice<T>, size: usize) -> Result<ByteRange<'a>> {
    // SAFETY: any memory can be viewed as bytes.
    let view = unsafe { slice.transmute(size) }.expect("that is the slice's size");
    let (address, mut uses) = Inspector::get(call.stream().gpu())?.inspect(view, slice.stream());
    uses.is_new = true;
    Ok(ByteRange::new::<T>(address, slice.len(), Tracker::Cudarc(uses)).with(Access::Write))
}

/// An owned block of device memory that `lookup` knows. Dropping it never blocks.
pub(crate) struct DeviceMemory {
    /// 0 exactly when `size` is.
    address: u64,
    size: usize,
    home: Arc<Stream>,
    uses: Uses,
}

impl DeviceMemory {
    /// Room for `len` elements that nothing has written. The context must be current.
    pub(crate) fn new<T>(home: &Arc<Stream>, len: usize) -> Result<Self> {
        let (address, size) = allocate::<T>(home, len)?;
        Self::owning(home, address, size)
    }

    /// As [`new`](Self::new), for `size` bytes, which is not 0. It displaces nothing that is alive.
    pub(crate) fn without_evicting(home: &Arc<Stream>, size: usize) -> Result<Self> {
        Self::owning(home, room::allocate_what_is_free(home, size)?, size)
    }

    fn owning(home: &Arc<Stream>, address: u64, size: usize) -> Result<Self> {
        let memory = Self {
            address,
            size,
            home: home.clone(),
            uses: Uses::default(),
        };
        if size > 0 {
            registry::insert_device(address, size, home.gpu().ordinal());
            // The block exists only from this point of its stream on.
            (memory.uses).add(memory.bytes(), Access::Write, &home.fence()?);
        }
        Ok(memory)
    }

    pub(crate) fn bytes(&self) -> Range<u64> {
        self.address..self.address + self.size as u64
    }

    pub(crate) fn home(&self) -> &Arc<Stream> {
        &self.home
    }

    pub(crate) fn uses(&self) -> &Uses {
        &self.uses
    }

    /// `len` elements from `offset` bytes in, which must lie within the block, for reading.
    #[inline]
    pub(crate) fn range<T>(&self, offset: usize, len: usize) -> ByteRange<'_> {
        debug_assert!(offset + len * size_of::<T>() <= self.size);
        let tracker = Tracker::DeviceBox(&self.uses, &self.home);
        ByteRange::new::<T>(self.address + offset as u64, len, tracker)
    }

    /// Hands the block to cudarc, whose uses of it come after the work that is queued on it.
    pub(crate) fn into_slice<T>(mut self, len: usize) -> Result<CudaSlice<T>> {
        let owner = self.home.slice_owner().clone();
        let call = Call::begin(&owner)?;
        // SAFETY: `allocate` makes blocks as cudarc does, and only one of the two frees this one.
        let slice = unsafe { slice::adopt(owner.cudarc(), self.address, len) }?;
        let handed = range_of_new(&call, &slice, self.size).and_then(|new| {
            let old = self.range::<u8>(0, self.size).with(Access::Write);
            call.submit(&[old, new], |_| Ok(Ending::Tracked.into()))
        });
        match handed {
            Ok(_) => budget::hand_over(
                owner.gpu(),
                self.unregister().map_or(0, CountedBlock::disown),
            ),
            Err(error) => return Err(error).inspect_err(|_| _ = slice.leak()),
        }
        Ok(slice)
    }

    /// Frees a block whose work has all ended. Unlike a drop, it leaves the home stream alone, on
    /// which a background thread could harm a capture.
    pub(crate) fn free_unused(mut self) {
        if driver::usable() {
            drop(self.unregister());
        }
    }

    /// Gives up the block, if there is one.
    fn unregister(&mut self) -> Option<CountedBlock> {
        let (address, size) = (mem::take(&mut self.address), mem::take(&mut self.size));
        (size > 0).then(|| {
            registry::remove_device(address, size);
            CountedBlock::new(self.home.gpu(), address, size)
        })
    }

    /// Frees the block so that the next allocation on `stream` can have its memory, though queued work
    /// may still use it. The stream's context must be current.
    pub(crate) fn give_way(mut self, stream: &Stream) -> Result<()> {
        match self.unregister() {
            Some(block) => room::free_behind(stream, self.uses.take(), block),
            None => Ok(()),
        }
    }

    /// Frees `block` behind `work` by the order of the home stream, if that adds no wait to it.
    fn free_in_order(&self, block: &mut CountedBlock, work: &mut Outstanding) -> Result<bool> {
        let (home, gpu) = (&self.home, self.home.gpu());
        let _bound = gpu.bind()?;
        work.fence_the_rest()?;
        let mut in_order = pool::is_stream_ordered(gpu) && !stream::is_capturing(home.raw())?;
        for fence in work.fences.iter().filter(|fence| !home.is_behind(fence)) {
            in_order = in_order && fence.poll()?;
        }
        if in_order {
            // SAFETY: what still uses the block is earlier on this stream.
            unsafe { block.free_on(home) }?;
        }
        Ok(in_order)
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        if driver::usable()
            && let Some(mut block) = self.unregister()
        {
            let mut work = self.uses.take();
            if self.free_in_order(&mut block, &mut work) != Ok(true) {
                block.free_after(work);
            }
        }
    }
}
