//! With cudarc alone. Every buffer is reused, and while this thread drives one batch through the
//! GPU, other threads decode the next and score the one before.

use std::sync::Arc;

use anyhow::Result;
use cudarc::driver::{CudaSlice, CudaStream};

use crate::stages::{TILE, Transform, decode, score};

pub struct Pipeline {
    stream: Arc<CudaStream>,
    transform: Transform,
    samples: [Vec<f32>; 2],
    samples_on_gpu: CudaSlice<f32>,
    coefficients_on_gpu: CudaSlice<f32>,
    coefficients: [Vec<f32>; 2],
}

impl Pipeline {
    pub fn new(stream: Arc<CudaStream>, batch_len: usize) -> Result<Self> {
        let pair = || [vec![0.0; batch_len], vec![0.0; batch_len]];
        Ok(Self {
            transform: Transform::new(&stream)?,
            samples: pair(),
            samples_on_gpu: stream.alloc_zeros(batch_len)?,
            coefficients_on_gpu: stream.alloc_zeros(batch_len)?,
            coefficients: pair(),
            stream,
        })
    }

    pub fn run(&mut self, batches: &[&[u8]]) -> Result<Vec<f32>> {
        let mut scores = Vec::with_capacity(batches.len() * batches[0].len() / TILE);
        let [mut samples, mut next_samples] = self.samples.each_mut();
        let [mut coefficients, mut last_coefficients] = self.coefficients.each_mut();
        decode(batches[0], samples);
        for index in 0..batches.len() {
            rayon::in_place_scope(|scope| -> Result<()> {
                if let Some(next) = batches.get(index + 1) {
                    scope.spawn(|_| decode(next, next_samples));
                }
                if index > 0 {
                    scope.spawn(|_| score(last_coefficients, &mut scores));
                }
                let (src, dst) = (&mut self.samples_on_gpu, &mut self.coefficients_on_gpu);
                self.stream.memcpy_htod(samples, src)?;
                self.transform.queue(src, dst)?;
                self.stream.memcpy_dtoh(dst, coefficients)?;
                Ok(self.stream.synchronize()?)
            })?;
            (samples, next_samples) = (next_samples, samples);
            (coefficients, last_coefficients) = (last_coefficients, coefficients);
        }
        score(last_coefficients, &mut scores);
        Ok(scores)
    }
}
