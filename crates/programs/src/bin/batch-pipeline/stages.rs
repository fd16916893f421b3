//! The work that both versions do. Every value is a whole number below 2^24, so sums are exact in
//! any order and results can be compared exactly.

use std::sync::Arc;

use anyhow::{Result, ensure};
use cudarc::cublas::sys::cublasOperation_t::CUBLAS_OP_N;
use cudarc::cublas::{CudaBlas, Gemm, GemmConfig};
use cudarc::driver::{CudaSlice, CudaStream, DevicePtr, DevicePtrMut};
use rayon::prelude::*;

/// The pixels of a tile of 16 by 16.
pub const TILE: usize = 256;
/// The tiles that a thread takes at a time.
const SHARE: usize = 128;

pub fn decode(pixels: &[u8], samples: &mut [f32]) {
    let shares = samples.par_chunks_mut(SHARE * TILE);
    (shares.zip(pixels.par_chunks(SHARE * TILE))).for_each(|(samples, pixels)| {
        for (sample, &pixel) in samples.iter_mut().zip(pixels) {
            *sample = centred(pixel);
        }
    });
}

/// The Hadamard transform of every tile, on one stream.
pub struct Transform {
    blas: CudaBlas,
    matrix: CudaSlice<f32>,
}

impl Transform {
    pub fn new(stream: &Arc<CudaStream>) -> Result<Self> {
        let entries = (0..TILE * TILE).map(|at| hadamard(at % TILE, at / TILE));
        Ok(Self {
            blas: CudaBlas::new(stream.clone())?,
            matrix: stream.clone_htod(&entries.collect::<Vec<_>>())?,
        })
    }

    /// Takes cudarc's slices and cuheap's boxes alike.
    pub fn queue(&self, src: &impl DevicePtr<f32>, dst: &mut impl DevicePtrMut<f32>) -> Result<()> {
        ensure!(src.len() == dst.len(), "the buffers differ in length");
        let side = TILE as i32;
        let config = GemmConfig {
            transa: CUBLAS_OP_N,
            transb: CUBLAS_OP_N,
            m: side,
            n: i32::try_from(src.len() / TILE)?,
            k: side,
            alpha: 1.0,
            lda: side,
            ldb: side,
            beta: 0.0,
            ldc: side,
        };
        // SAFETY: the matrix is `TILE` square, and both buffers hold `n` columns of `TILE`.
        Ok(unsafe { self.blas.gemm(config, &self.matrix, src, dst) }?)
    }
}

/// Appends the sum of each tile's magnitudes.
pub fn score(coefficients: &[f32], scores: &mut Vec<f32>) {
    let tiles = coefficients.par_chunks_exact(TILE).with_min_len(SHARE);
    scores.par_extend(tiles.map(|tile| {
        // A sum for each column, which the compiler can vectorise.
        let mut sums = [0.0; 16];
        for row in tile.as_chunks::<16>().0 {
            for (sum, coefficient) in sums.iter_mut().zip(row) {
                *sum += coefficient.abs();
            }
        }
        sums.iter().sum::<f32>()
    }));
}

/// What the whole pipeline should give for one tile.
pub fn score_on_cpu(pixels: &[u8]) -> f32 {
    let coefficient = |row| -> f32 {
        let terms = (0..TILE).map(|column| hadamard(row, column) * centred(pixels[column]));
        terms.sum()
    };
    (0..TILE).map(|row| coefficient(row).abs()).sum()
}

fn centred(pixel: u8) -> f32 {
    f32::from(pixel) - 128.0
}

fn hadamard(row: usize, column: usize) -> f32 {
    match (row & column).count_ones() % 2 {
        0 => 1.0,
        _ => -1.0,
    }
}
