//! Matrix products that keep every multiprocessor busy, on a stream of their own.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use cudarc::cublas::sys::cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
use cudarc::cublas::{self, CudaBlas, Gemm, GemmConfig};
use cudarc::driver::sys::CUevent_flags::CU_EVENT_DEFAULT;
use cudarc::driver::{CudaContext, CudaEvent, CudaSlice, CudaStream};
use cuheap_support::{kernels, on_simulator};
use half::bf16;

const SIDE: usize = 4096;
/// So many are queued at once, which the driver's queue holds. An H100 takes 50 ms for them.
const COUNT: u32 = 300;

pub struct Products {
    stream: Arc<CudaStream>,
    /// The two factors and the product. The simulator has no cuBLAS, and a kernel that waits stands in.
    blas: Option<(CudaBlas, [CudaSlice<bf16>; 3])>,
}

/// The events before and after some products.
pub struct Running([CudaEvent; 2]);

impl Products {
    /// None on a GPU where cuBLAS cannot be loaded.
    pub fn new() -> Result<Option<Self>> {
        // SAFETY: loading cuBLAS runs only its own initialisers.
        if !on_simulator() && !unsafe { cublas::sys::is_culib_present() } {
            return Ok(None);
        }
        // Its own context, so that the peer's default stream still records no events.
        let context = CudaContext::new(0)?;
        // SAFETY: the matrices are used on one stream only.
        unsafe { context.disable_event_tracking() };
        let (stream, mut blas) = (context.new_stream()?, None);
        if !on_simulator() {
            let matrix = || stream.clone_htod(&vec![bf16::ONE; SIDE * SIDE]);
            let matrices = [matrix()?, matrix()?, matrix()?];
            blas = Some((CudaBlas::new(stream.clone())?, matrices));
        }
        let mut products = Self { stream, blas };
        products.start()?.seconds_each()?;
        Ok(Some(products))
    }

    pub fn start(&mut self) -> Result<Running> {
        let side = SIDE as i32;
        let config = GemmConfig {
            transa: CUBLAS_OP_T,
            transb: CUBLAS_OP_N,
            m: side,
            n: side,
            k: side,
            alpha: bf16::ONE,
            lda: side,
            ldb: side,
            beta: bf16::ZERO,
            ldc: side,
        };
        let start = self.stream.record_event(Some(CU_EVENT_DEFAULT))?;
        match &mut self.blas {
            Some((blas, [left, right, product])) => {
                // SAFETY: all three matrices are `SIDE` square.
                (0..COUNT).try_for_each(|_| unsafe { blas.gemm(config, left, right, product) })?;
            }
            None => kernels::stall(&self.stream, Duration::from_millis(20)),
        }
        let end = self.stream.record_event(Some(CU_EVENT_DEFAULT))?;
        Ok(Running([start, end]))
    }
}

impl Running {
    pub fn have_ended(&self) -> bool {
        // After an error they have too, and `seconds_each` reports it.
        self.0[1].try_is_complete().unwrap_or(true)
    }

    /// Waits for them, and gives the mean time of one by the GPU's clock.
    pub fn seconds_each(self) -> Result<f64> {
        let [start, end] = self.0;
        Ok(f64::from(start.elapsed_ms(&end)?) / 1e3 / f64::from(COUNT))
    }
}
