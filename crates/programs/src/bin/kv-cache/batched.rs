//! With cuheap. A swap is one batch, and the host's budget is a pool whose boxes can be awaited.

use std::sync::Arc;

use anyhow::Result;
use cuheap::{DeviceView, DeviceViewMut, Kind, Piece, Pinned, Pool, Queue};

use crate::Swapper;
use crate::cache::Cache;

pub struct Batched {
    cache: Arc<Cache>,
    budget: Pool,
    down: Queue,
    up: Queue,
}

impl Batched {
    pub fn new(cache: Arc<Cache>, gpu: usize, budget: usize) -> Result<Self> {
        Ok(Self {
            cache,
            budget: Pool::new(Kind::Pinned, budget)?,
            down: Queue::open(gpu)?,
            up: Queue::open(gpu)?,
        })
    }

    /// The piece that `between` makes of each page's offsets in a tensor and on the host.
    fn pieces(&self, pages: &[usize], between: fn(usize, usize) -> [usize; 2]) -> Vec<Piece> {
        let len = self.cache.page_size;
        let piece = |(index, page): (usize, &usize)| {
            let [src, dst] = between(page * len, index * len);
            Piece { src, dst, len }
        };
        pages.iter().enumerate().map(piece).collect()
    }
}

impl Swapper for Batched {
    type Saved = Pinned<[u8]>;

    async fn swap_out(&self, pages: &[usize]) -> Result<Self::Saved> {
        let (cache, queue) = (&self.cache, &self.down);
        let pieces = self.pieces(pages, |on_gpu, on_host| [on_gpu, on_host]);
        // Zeroing the box would take longer than the download does.
        let saved = Pinned::<[u8]>::uninit_in(cache.size_of(pages.len()), &self.budget).await?;
        // SAFETY: the batch writes every byte before anything reads one.
        let mut saved = unsafe { saved.assume_init() };
        queue.room().await;
        let mut batch = queue.batch();
        let parts = (saved.view_mut(..)).into_chunks(pages.len() * cache.page_size);
        for (&address, part) in cache.addresses.iter().zip(parts) {
            // SAFETY: the cache outlives the copy, and the caller owns the pages until it has ended.
            let tensor =
                unsafe { DeviceView::from_raw_parts(queue, address as _, cache.tensor_size()) };
            batch.copy_pieces(tensor, part, &pieces);
        }
        batch.submit()?.await?;
        Ok(saved)
    }

    async fn swap_in(&self, saved: Self::Saved, pages: &[usize]) -> Result<()> {
        let (cache, queue) = (&self.cache, &self.up);
        let pieces = self.pieces(pages, |on_gpu, on_host| [on_host, on_gpu]);
        queue.room().await;
        let mut batch = queue.batch();
        let parts = saved.view(..).into_chunks(pages.len() * cache.page_size);
        for (&address, part) in cache.addresses.iter().zip(parts) {
            // SAFETY: the cache outlives the copy, and nothing else uses the pages that it writes.
            let tensor =
                unsafe { DeviceViewMut::from_raw_parts(queue, address as _, cache.tensor_size()) };
            batch.copy_pieces(part, tensor, &pieces);
        }
        Ok(batch.submit()?.await?)
    }
}
