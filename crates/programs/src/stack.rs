//! The layers. One piece of code serves cudarc's slices, which must fit, and `Unified` buffers, which need not.

use anyhow::{Result, ensure};
use cudarc::cublas::sys::cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
use cudarc::cublas::{CudaBlas, Gemm, GemmConfig};
use cudarc::driver::{DevicePtr, DevicePtrMut};
use half::f16;
use rayon::prelude::*;

/// Square layers, and a batch of vectors that goes through them.
pub struct Stack<'a, B> {
    pub width: usize,
    pub weights: &'a [B],
    pub values: B,
    pub spare: B,
}

impl<B: DevicePtr<f16> + DevicePtrMut<f16>> Stack<'_, B> {
    /// Queues every layer. The next pass goes on from this one's output, so a wrong pass shows in the last.
    pub fn pass(&mut self, blas: &CudaBlas) -> Result<()> {
        let (width, len) = (i32::try_from(self.width)?, self.values.len());
        let config = GemmConfig {
            transa: CUBLAS_OP_T,
            transb: CUBLAS_OP_N,
            m: width,
            n: i32::try_from(len / self.width)?,
            k: width,
            // With weights of 1 and -1, this keeps the values' magnitude.
            alpha: f16::from_f32((width as f32).sqrt().recip()),
            lda: width,
            ldb: width,
            beta: f16::ZERO,
            ldc: width,
        };
        for weights in self.weights {
            let is_shaped = weights.len() == self.width * self.width && self.spare.len() == len;
            ensure!(is_shaped, "a buffer has the wrong length");
            // SAFETY: the weights are `width` square, and both other buffers hold `n` columns of `width`.
            unsafe { blas.gemm(config, weights, &self.values, &mut self.spare) }?;
            std::mem::swap(&mut self.values, &mut self.spare);
        }
        Ok(())
    }
}

/// Sets each element to 1 or -1 at random.
pub fn random_signs(elements: &mut [f16]) {
    elements.par_chunks_mut(1 << 16).for_each(|chunk| {
        fastrand::fill(bytemuck::cast_slice_mut(chunk));
        chunk.iter_mut().for_each(|it| *it = f16::ONE.copysign(*it));
    });
}
