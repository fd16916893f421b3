//! The decode loop: one token for a batch of other sequences at each step, through layers of cuBLAS.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use cudarc::cublas::CudaBlas;
use cudarc::driver::{CudaSlice, CudaStream};
use cuheap_programs::stack::{Stack, random_signs};
use half::f16;

const LAYERS: usize = 32;
const WIDTH: usize = 8192;
const BATCH: usize = 128;

pub struct Decoder {
    stream: Arc<CudaStream>,
    blas: CudaBlas,
    weights: Vec<CudaSlice<f16>>,
    input: CudaSlice<f16>,
    /// The output of a step that nothing disturbed.
    expected: Vec<f16>,
}

impl Decoder {
    pub fn new(stream: Arc<CudaStream>) -> Result<Self> {
        let mut signs = vec![f16::ZERO; WIDTH * WIDTH];
        let mut random = |len| {
            random_signs(&mut signs[..len]);
            stream.clone_htod(&signs[..len])
        };
        let weights = (0..LAYERS).map(|_| random(WIDTH * WIDTH));
        let mut decoder = Self {
            weights: weights.collect::<Result<_, _>>()?,
            input: random(BATCH * WIDTH)?,
            blas: CudaBlas::new(stream.clone())?,
            expected: Vec::new(),
            stream,
        };
        decoder.expected = decoder.steps(|| false)?.1;
        // Zeros or infinities would be equal whatever had happened.
        let is_telling = decoder.expected.iter().all(|value| value.is_finite())
            && decoder.expected.iter().any(|value| value.is_normal());
        ensure!(is_telling, "the values have vanished or overflowed");
        Ok(decoder)
    }

    /// Runs steps while `goes_on` holds, and gives their mean time.
    pub fn run_while(&self, goes_on: impl Fn() -> bool) -> Result<Duration> {
        let (time, output) = self.steps(goes_on)?;
        ensure!(output == self.expected, "a step gave another output");
        Ok(time)
    }

    /// The mean time of a step, and the last one's output. The host waits for each, as it would to sample.
    fn steps(&self, goes_on: impl Fn() -> bool) -> Result<(Duration, Vec<f16>)> {
        let stream = &self.stream;
        let mut stack = Stack {
            width: WIDTH,
            weights: &self.weights,
            values: stream.alloc_zeros(self.input.len())?,
            spare: stream.alloc_zeros(self.input.len())?,
        };
        stream.synchronize()?;
        let (start, mut steps) = (Instant::now(), 0);
        while steps == 0 || goes_on() {
            stream.memcpy_dtod(&self.input, &mut stack.values)?;
            stack.pass(&self.blas)?;
            stream.synchronize()?;
            steps += 1;
        }
        let time = start.elapsed() / steps;
        let output = stream.clone_dtoh(&stack.values)?;
        stream.synchronize()?;
        Ok((time, output))
    }
}
