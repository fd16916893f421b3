//! With cuheap. Uploads, cuBLAS and downloads each have a queue, and the boxes keep them in order:
//! there is no event and no explicit wait.

use anyhow::Result;
use cuheap::{Device, Pinned, Queue};

use crate::stages::{TILE, Transform, decode, score};

/// Batches under way: one in each direction, one with the CPU, and one to take up slack.
const SLOTS: usize = 4;

struct Slot {
    samples: Pinned<[f32]>,
    samples_on_gpu: Device<[f32]>,
    coefficients_on_gpu: Device<[f32]>,
    coefficients: Pinned<[f32]>,
}

pub struct Pipeline {
    up: Queue,
    down: Queue,
    transform: Transform,
    slots: Vec<Slot>,
    /// cuBLAS would wait after each call on a stream that had no queue.
    _compute: Queue,
}

impl Pipeline {
    pub fn new(compute: Queue, batch_len: usize) -> Result<Self> {
        let slot = |_| {
            Ok(Slot {
                samples: Pinned::try_zeroed(batch_len)?,
                samples_on_gpu: Device::unwritten(&compute, batch_len)?,
                coefficients_on_gpu: Device::unwritten(&compute, batch_len)?,
                coefficients: Pinned::try_zeroed(batch_len)?,
            })
        };
        Ok(Self {
            up: compute.sibling()?,
            down: compute.sibling()?,
            transform: Transform::new(compute.stream())?,
            slots: (0..SLOTS).map(slot).collect::<Result<_>>()?,
            _compute: compute,
        })
    }

    pub fn run(&mut self, batches: &[&[u8]]) -> Result<Vec<f32>> {
        let mut scores = Vec::with_capacity(batches.len() * batches[0].len() / TILE);
        for index in 0..batches.len() + SLOTS {
            let slot = &mut self.slots[index % SLOTS];
            if index >= SLOTS {
                // Reading the box waits for its download.
                score(&slot.coefficients, &mut scores);
            }
            if let Some(batch) = batches.get(index) {
                decode(batch, &mut slot.samples);
                let (src, dst) = (&mut slot.samples_on_gpu, &mut slot.coefficients_on_gpu);
                self.up.copy_async(&slot.samples, src)?;
                self.transform.queue(src, dst)?;
                self.down.copy_async(dst, &mut slot.coefficients)?;
            }
        }
        Ok(scores)
    }
}
