//! Takes a launch's nested arguments to the GPU and back.
//!
//! One block of device memory holds the table and then every plain array. It has no gaps, so the
//! arrays are staged straight from where they are, and each chunk crosses the link as one DMA.

use std::{ptr, slice};

use crate::Result;
use crate::copy::{Queue, Run, Shape, Timing};
use crate::gpu::{Access, ByteRange, Call, DeviceMemory, Inspector};
use crate::nested::{Image, PlainArray};
use crate::offload::argument::{Argument, Mode};
use crate::offload::losses;
use crate::offload::resolve::Resolved;

/// The powers of two up to the block's alignment.
const ALIGNMENTS: usize = Image::MOST_ALIGNMENT.ilog2() as usize + 1;

/// The nested arguments of a launch.
pub(super) struct DeepArguments<'a> {
    pub(super) image: Image<'a>,
    /// For each that has a size, its index in the launch's values and its offset in the table.
    pub(super) roots: Vec<(usize, usize)>,
}

impl DeepArguments<'_> {
    pub(super) fn new(inspector: &'static Inspector) -> Self {
        let (image, roots) = (Image::new(inspector), Vec::new());
        Self { image, roots }
    }
}

/// Where the arrays of an image go in one run.
pub(super) struct Packing<'i> {
    image: &'i Image<'i>,
    /// The arrays that are found as other arguments are, each with the offset of its pointer.
    pub(super) apart: Vec<(usize, Argument<'i>)>,
    /// The others, by the greatest power of two that divides their size. Laid end to end from the
    /// greatest down, each is aligned to that with no padding.
    packed: [Vec<&'i PlainArray>; ALIGNMENTS],
    /// That of the table, padded for the first array.
    table_size: usize,
    size: usize,
}

impl<'i> Packing<'i> {
    pub(super) fn new(queue: &Queue, call: &Call, image: &'i Image<'i>) -> Result<Self> {
        let argument = |data, align, mode| Argument {
            align,
            ..Argument::new::<u8>(data, mode)
        };
        let mut apart: Vec<_> = (image.resident.iter())
            .map(|array| (array.at, argument(array.data, array.align, Mode::InPlace)))
            .collect();
        let mut packed = <[Vec<_>; ALIGNMENTS]>::default();
        let (mut present, mut size) = (None, 0usize);
        for array in &image.plain {
            // A mirror may have newer values than the host, as a managed array would have had.
            let argument = argument(array.range(), array.align.into(), Mode::Copy);
            if Resolved::new(queue, call, &argument, &mut present)?.is_unmapped() {
                packed[(array.size.trailing_zeros() as usize).min(ALIGNMENTS - 1)].push(array);
                size = size.saturating_add(array.size);
            } else {
                apart.push((array.at, argument));
            }
        }
        drop(present);
        (packed.iter().flatten())
            .try_for_each(|array| losses::check(call.site(), &array.range()))?;
        let greatest = packed.iter().rposition(|arrays| !arrays.is_empty());
        let table_size = (image.table.len()).next_multiple_of(1 << greatest.unwrap_or(0));
        Ok(Self {
            image,
            apart,
            packed,
            table_size,
            size: size.saturating_add(table_size),
        })
    }

    pub(super) fn has_empty_array(&self) -> bool {
        self.image.has_empty_array
    }

    /// Whether the kernel may write anything in the block that is to come back.
    pub(super) fn is_written(&self) -> bool {
        let is_written = |array: &&PlainArray| array.access == Access::Write;
        !self.image.writable.is_empty() || self.packed.iter().flatten().any(is_written)
    }

    /// The packed arrays, each with its address in the block at `base`.
    fn placed(&self, base: u64) -> impl Iterator<Item = (&'i PlainArray, u64)> {
        let arrays = self.packed.iter().rev().flatten();
        arrays.scan(base + self.table_size as u64, |next, &array| {
            let address = *next;
            *next += array.size as u64;
            Some((array, address))
        })
    }

    pub(super) fn allocate(&self, queue: &Queue, call: &Call) -> Result<Placed<'_>> {
        let memory = DeviceMemory::new::<u8>(queue.home(), self.size).map_err(|error| {
            error.context(format_args!(
                "{}: the plain parts of the nested arguments must fit on the GPU together",
                call.site()
            ))
        })?;
        let mut table = Vec::with_capacity(self.table_size);
        table.extend_from_slice(&self.image.table);
        table.resize(self.table_size, 0);
        Ok(Placed {
            packing: self,
            memory,
            table,
        })
    }
}

/// The device memory of one run.
pub(super) struct Placed<'p> {
    packing: &'p Packing<'p>,
    memory: DeviceMemory,
    /// The host's copy of the table. The image's own stays as it is, whatever the kernel does.
    table: Vec<u8>,
}

impl Placed<'_> {
    /// The address on the GPU of offset `at` of the table.
    pub(super) fn address(&self, at: usize) -> u64 {
        self.memory.bytes().start + at as u64
    }

    pub(super) fn range(&self, access: Access) -> ByteRange<'_> {
        self.memory.range::<u8>(0, self.packing.size).with(access)
    }

    /// Fills the block. `apart` has the addresses of the arrays in [`Packing::apart`].
    pub(super) fn upload(
        &mut self,
        queue: &Queue,
        call: &Call,
        apart: impl Iterator<Item = u64>,
    ) -> Result<()> {
        let (packing, image, base) = (self.packing, self.packing.image, self.address(0));
        let table = &mut self.table[..];
        for value in &image.writable {
            // SAFETY: the launch still borrows the value, and all the bytes of a `Pod` are initialised.
            let bytes = unsafe { slice::from_raw_parts(value.address as *const u8, value.size) };
            table[value.at..][..value.size].copy_from_slice(bytes);
        }
        let mut point = |at: usize, address: u64| {
            table[at..][..size_of::<u64>()].copy_from_slice(&address.to_ne_bytes());
        };
        for link in &image.links {
            point(link.at, base + link.target as u64);
        }
        for ((at, _), address) in packing.apart.iter().zip(apart) {
            point(*at, address);
        }
        let mut runs = Vec::with_capacity(1 + image.plain.len());
        // The table comes first, and its address is taken once it is complete.
        let (src, dst, len) = (0, base, packing.table_size);
        runs.push(Run { src, dst, len });
        for (array, dst) in packing.placed(base) {
            point(array.at, dst);
            let (src, len) = (array.address, array.size);
            runs.push(Run { src, dst, len });
        }
        runs[0].src = table.as_ptr() as u64;
        let ends = [host_slices(Access::Read), self.range(Access::Write)];
        // SAFETY: the runs tile the block, and come from the table and from arrays that the launch
        // borrows. A blocking copy has finished with those when it returns.
        unsafe { queue.copy_shape(call, ends, Shape::of_runs(runs), Timing::Blocking) }.map(drop)
    }

    /// Brings back the plain values that the kernel may have written. It goes by the host's own
    /// records, so the pointers and lengths on the GPU no longer matter.
    pub(super) fn download(&mut self, queue: &Queue, call: &Call) -> Result<()> {
        let (packing, image, base) = (self.packing, self.packing.image, self.address(0));
        if !packing.is_written() {
            return Ok(());
        }
        let mut runs = Vec::with_capacity(1 + image.plain.len());
        if !image.writable.is_empty() {
            let (src, dst, len) = (base, self.table.as_mut_ptr() as u64, self.table.len());
            runs.push(Run { src, dst, len });
        }
        for (array, src) in packing.placed(base) {
            if array.access == Access::Write {
                let (dst, len) = (array.address, array.size);
                runs.push(Run { src, dst, len });
            }
        }
        let ends = [self.range(Access::Read), host_slices(Access::Write)];
        // SAFETY: the runs lie in the block, and go to the table and to `Pod` arrays that the launch
        // borrows exclusively. A blocking copy has finished with those when it returns.
        unsafe { queue.copy_shape(call, ends, Shape::of_runs(runs), Timing::Blocking) }?;
        for value in &image.writable {
            let bytes = &self.table[value.at..][..value.size];
            // SAFETY: the launch borrows the value exclusively, and any bytes of its size are a `Pod`.
            unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), value.address as _, value.size) };
        }
        Ok(())
    }
}

/// The end of a copy that stands for many borrowed slices.
fn host_slices(access: Access) -> ByteRange<'static> {
    ByteRange::borrowed::<u8>(&[]).with(access)
}
