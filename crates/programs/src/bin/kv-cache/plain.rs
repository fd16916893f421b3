//! With cudarc alone. The budget is pinned once and handed out in blocks, each direction has a stream
//! of its own, and each page is one asynchronous copy. Driver calls stay off the executor's threads.

use std::slice;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use cudarc::driver::sys::CUevent_flags::CU_EVENT_BLOCKING_SYNC;
use cudarc::driver::{CudaContext, CudaStream, DriverError, PinnedHostSlice, result};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::Swapper;
use crate::cache::Cache;

pub struct Plain {
    cache: Arc<Cache>,
    _budget: PinnedHostSlice<u8>,
    /// The addresses of the free blocks. A block holds one page of every tensor.
    free: Mutex<Vec<usize>>,
    /// A permit for each free block.
    permits: Arc<Semaphore>,
    /// One swap at a time is queued on each stream, so that its event does not wait for a later one.
    down: Arc<Mutex<Arc<CudaStream>>>,
    up: Arc<Mutex<Arc<CudaStream>>>,
}

pub struct Blocks {
    addresses: Vec<usize>,
    _permit: OwnedSemaphorePermit,
}

/// Queues the copy of one page between an address on the GPU and the host.
type CopyPage = unsafe fn(u64, &mut [u8], &CudaStream) -> Result<(), DriverError>;

impl Plain {
    pub fn new(cache: Arc<Cache>, context: &Arc<CudaContext>, budget: usize) -> Result<Self> {
        // SAFETY: a block is written before it is read. With no flags, it is not write-combined.
        let mut pinned = unsafe { context.alloc_pinned_with_flags::<u8>(budget, 0) }?;
        let blocks = pinned.as_mut_slice()?.chunks_exact_mut(cache.size_of(1));
        let free: Vec<_> = blocks.map(|block| block.as_mut_ptr() as usize).collect();
        Ok(Self {
            cache,
            _budget: pinned,
            permits: Arc::new(Semaphore::new(free.len())),
            free: Mutex::new(free),
            down: Arc::new(Mutex::new(context.new_stream()?)),
            up: Arc::new(Mutex::new(context.new_stream()?)),
        })
    }

    async fn copy(
        &self,
        stream: &Arc<Mutex<Arc<CudaStream>>>,
        pages: &[usize],
        blocks: &Blocks,
        copy_page: CopyPage,
    ) -> Result<()> {
        let pairs: Vec<_> = (pages.iter().copied().zip(blocks.addresses.clone())).collect();
        let (stream, cache) = (stream.clone(), self.cache.clone());
        let copy_all = move || {
            let (stream, size) = (stream.lock().unwrap(), cache.page_size);
            stream.context().bind_to_thread()?;
            for (page, block) in pairs {
                for (tensor, address) in cache.addresses.iter().enumerate() {
                    // SAFETY: the caller owns the page and the block, and waits for this task.
                    unsafe {
                        let on_host = slice::from_raw_parts_mut((block + tensor * size) as _, size);
                        copy_page(address + (page * size) as u64, on_host, &stream)
                    }?;
                }
            }
            let event = stream.record_event(Some(CU_EVENT_BLOCKING_SYNC))?;
            drop(stream);
            event.synchronize()
        };
        Ok(tokio::task::spawn_blocking(copy_all).await??)
    }
}

impl Swapper for Plain {
    type Saved = Blocks;

    async fn swap_out(&self, pages: &[usize]) -> Result<Blocks> {
        let count = pages.len();
        let permit = self.permits.clone().acquire_many_owned(count.try_into()?);
        let blocks = Blocks {
            _permit: permit.await?,
            addresses: self.free.lock().unwrap().drain(..count).collect(),
        };
        // SAFETY: `copy` keeps both ends until the stream has passed.
        let download: CopyPage = |on_gpu, on_host, stream| unsafe {
            result::memcpy_dtoh_async(on_host, on_gpu, stream.cu_stream())
        };
        self.copy(&self.down, pages, &blocks, download).await?;
        Ok(blocks)
    }

    async fn swap_in(&self, blocks: Blocks, pages: &[usize]) -> Result<()> {
        // SAFETY: `copy` keeps both ends until the stream has passed.
        let upload: CopyPage = |on_gpu, on_host, stream| unsafe {
            result::memcpy_htod_async(on_gpu, on_host, stream.cu_stream())
        };
        self.copy(&self.up, pages, &blocks, upload).await?;
        self.free.lock().unwrap().extend(&blocks.addresses);
        Ok(())
    }
}
