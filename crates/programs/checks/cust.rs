//! Pages of cust's memory swapped on cust's stream, for `scripts/check-ecosystem`. cust has its own
//! bindings to the driver, and shares no type with cuheap or cudarc.

use cuheap::{DeviceViewMut, Piece, Pinned, Queue};
use cust::context::{Context, CurrentContext};
use cust::device::Device;
use cust::memory::{CopyDestination, DeviceBuffer};
use cust::stream::{Stream, StreamFlags};

const PAGE: usize = 1024;
const PAGES: usize = 300;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    cust::init(cust::CudaFlags::empty())?;
    let _context = Context::new(Device::get_device(0)?)?;
    let stream = Stream::new(StreamFlags::NON_BLOCKING, None)?;
    let values: Vec<u32> = (0..(3 * PAGES * PAGE) as u32).collect();
    let mut cache = DeviceBuffer::from_slice(&values)?;
    // That upload went on the default stream, with which cust's new stream is not ordered.
    CurrentContext::synchronize()?;

    // SAFETY: cust's context is the primary one, and the stream is dropped after the queue.
    let queue = unsafe { Queue::from_raw(stream.as_inner().cast()) }?;
    let (address, len) = (cache.as_device_ptr().as_mut_ptr(), cache.len());
    // SAFETY: the buffer outlives the copies, and until they have ended only this stream uses it.
    let mut view = unsafe { DeviceViewMut::from_raw_parts(&queue, address, len) };

    // Every third page goes out, cust clears the cache, and the pages come back one further on.
    let piece = |src: usize, dst: usize| Piece {
        src: src * PAGE,
        dst: dst * PAGE,
        len: PAGE,
    };
    let out: Vec<_> = (0..PAGES).map(|page| piece(3 * page, page)).collect();
    let back: Vec<_> = (0..PAGES).map(|page| piece(page, 3 * page + 1)).collect();
    let mut saved = Pinned::<[u32]>::try_zeroed(PAGES * PAGE)?;
    let mut batch = queue.batch();
    batch.copy_pieces(&view, &mut saved, out);
    batch.submit()?;
    // SAFETY: the buffer outlives the wait below.
    unsafe { cache.set_32_async(0, &stream) }?;
    let mut batch = queue.batch();
    batch.copy_pieces(&saved, &mut view, back);
    batch.submit()?;
    stream.synchronize()?;

    let mut found = vec![1; len];
    cache.copy_to(&mut found)?;
    for (found, before) in found.chunks(3 * PAGE).zip(values.chunks(3 * PAGE)) {
        assert!(*found == [&[0; PAGE], &before[..PAGE], &[0; PAGE]].concat());
    }
    // The stream is still cust's.
    drop(queue);
    Stream::drop(stream).map_err(|(error, _)| error)?;
    println!("swapped {PAGES} pages of cust's");
    Ok(())
}
