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
use super::{cache, pool, room};
use crate::heap::Charge;
use crate::{Error, ErrorKind, Result, driver, registry};

/// What the driver's allocations are aligned to.
const ALIGNMENT: usize = 256;

/// The size of a block for `len` elements.
#[inline]
pub(crate) fn size_of_block<T>(len: usize) -> Result<usize> {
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
    Ok(size)
}

/// Allocates `size` bytes in the order of `stream`, whose context must be current. It never waits
/// for queued work.
fn allocate(stream: &Stream, size: usize) -> Result<u64> {
    if size == 0 {
        return Ok(0);
    }
    cache::make_way(stream, size)?;
    room::allocate(stream, size)
}

/// A cudarc slice of `len` elements, made for the queue of `home` by a `call` on any stream of its
/// GPU. `fill` must submit work on the range in that call, which also orders the allocation.
pub(crate) fn new_slice<T>(
    call: &Call,
    home: &Arc<Stream>,
    len: usize,
    fill: impl FnOnce(ByteRange) -> Result<()>,
) -> Result<CudaSlice<T>> {
    let size = size_of_block::<T>(len)?;
    let address = allocate(call.stream(), size)?;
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
    /// The size of the driver's block, which is greater if a larger box had it before.
    capacity: usize,
    may_be_cached: bool,
    home: Arc<Stream>,
    uses: Uses,
    charge: Option<Charge>,
}

impl DeviceMemory {
    /// Room for `len` elements that nothing has written. The context must be current.
    pub(crate) fn new<T>(home: &Arc<Stream>, len: usize) -> Result<Self> {
        let size = size_of_block::<T>(len)?;
        Self::recycled(home, size).map_or_else(|| Self::fresh(home, size), Ok)
    }

    /// `size` bytes of a dropped box's block, if one fits. No driver call.
    #[inline]
    pub(crate) fn recycled(home: &Arc<Stream>, size: usize) -> Option<Self> {
        let block = (size > 0 && driver::usable()).then(|| cache::take(home, size))??;
        registry::resize_device(block.address, 0, size);
        let mut memory = Self::of_block(home, block.address, size);
        memory.capacity = block.capacity;
        if let Some(last_use) = block.last_use.filter(|fence| !fence.has_passed()) {
            (memory.uses).add(memory.bytes(), Access::Write, &last_use);
        }
        Some(memory)
    }

    /// `size` bytes from the driver. The context must be current.
    pub(crate) fn fresh(home: &Arc<Stream>, size: usize) -> Result<Self> {
        Self::owning(home, allocate(home, size)?, size)
    }

    /// As [`fresh`](Self::fresh), where `size` is not 0. It displaces nothing that is alive, and a drop
    /// gives it straight back to the driver.
    pub(crate) fn without_evicting(home: &Arc<Stream>, size: usize) -> Result<Self> {
        cache::make_way(home, size)?;
        let mut memory = Self::owning(home, room::allocate_what_is_free(home, size)?, size)?;
        memory.may_be_cached = false;
        Ok(memory)
    }

    #[inline]
    fn of_block(home: &Arc<Stream>, address: u64, size: usize) -> Self {
        Self {
            address,
            size,
            capacity: size,
            may_be_cached: true,
            home: home.clone(),
            uses: Uses::default(),
            charge: None,
        }
    }

    fn owning(home: &Arc<Stream>, address: u64, size: usize) -> Result<Self> {
        let mut memory = Self::of_block(home, address, size);
        if size > 0 {
            registry::insert_device(address, size, home.gpu().ordinal());
            // The block exists only from this point of its stream on.
            let allocated = home.fence().inspect_err(|_| memory.may_be_cached = false)?;
            (memory.uses).add(memory.bytes(), Access::Write, &allocated);
        }
        Ok(memory)
    }

    /// Counts the block against a pool until it is freed.
    pub(crate) fn charged(mut self, charge: Charge) -> Self {
        self.charge = Some(charge);
        self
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
        let handed = range_of_new(&call, &slice, slice.num_bytes()).and_then(|new| {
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
            registry::remove_device(address, self.capacity, size);
            let mut block = CountedBlock::new(self.home.gpu(), address, self.capacity);
            block.charge = self.charge.take();
            block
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

    /// Whether the home stream's later work comes after all of `work`.
    fn is_behind(&self, work: &mut Outstanding) -> Result<bool> {
        work.fence_the_rest()?;
        let mut others = work
            .fences
            .iter()
            .filter(|fence| !self.home.is_behind(fence));
        others.try_fold(true, |ended, fence| Ok(ended && fence.poll()?))
    }

    /// Frees `block`, whose work is all earlier on the home stream, in the order of that stream.
    fn free_in_order(&self, block: &mut CountedBlock) -> Result<bool> {
        let (home, gpu) = (&self.home, self.home.gpu());
        let _bound = gpu.bind()?;
        let is_possible = pool::is_stream_ordered(gpu) && !stream::is_capturing(home.raw())?;
        if is_possible {
            // SAFETY: what still uses the block is earlier on this stream.
            unsafe { block.free_on(home) }?;
        }
        Ok(is_possible)
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        if self.size == 0 || !driver::usable() {
            return;
        }
        let mut work = self.uses.take();
        let is_behind = self.is_behind(&mut work) == Ok(true);
        let is_cached = is_behind
            && self.may_be_cached
            && cache::keep(
                &self.home,
                self.address,
                self.capacity,
                self.size,
                &work.fences,
            );
        if !is_cached
            && let Some(mut block) = self.unregister()
            && !(is_behind && self.free_in_order(&mut block) == Ok(true))
        {
            block.free_after(work);
        }
    }
}
