//! A crate that knows nothing of cuheap, tested through cuheap-test.
//!
//! ```
//! cuheap_test::init!();
//! cuheap_test::kernel("twice", |x: &mut [i32]| x[0] *= 2);
//! assert_eq!(only_cudarc::twice(4).unwrap(), 8);
//! ```

use cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};

pub fn twice(value: i32) -> Result<i32, Box<dyn std::error::Error>> {
    let source = r#"extern "C" __global__ void twice(int* x) { if (threadIdx.x == 0) *x *= 2; }"#;
    let context = CudaContext::new(0)?;
    let module = context.load_module(cudarc::nvrtc::compile_ptx(source)?)?;
    let (kernel, stream) = (module.load_function("twice")?, context.default_stream());
    let mut x = stream.clone_htod(&[value])?;
    let mut launch = stream.launch_builder(&kernel);
    // SAFETY: the kernel takes a pointer to one number.
    unsafe { launch.arg(&mut x).launch(LaunchConfig::for_num_elems(1)) }?;
    Ok(stream.clone_dtoh(&x)?[0])
}

#[cfg(test)]
mod tests {
    cuheap_test::init!();

    #[test]
    fn the_closure_runs() {
        cuheap_test::kernel("twice", |x: &mut [i32]| x[0] *= 2);
        assert_eq!(super::twice(21).unwrap(), 42);
    }

    #[test]
    fn a_full_gpu_is_an_error() {
        cuheap_test::isolated(&[("CUHEAP_SIM_DEVICE_BYTES", "0M")], || {
            let error = super::twice(21).unwrap_err().to_string();
            assert!(error.contains("OUT_OF_MEMORY"), "{error}");
        });
    }
}
