//! The CUDA and host forms of each test kernel agree.

use cudarc::driver::{LaunchConfig, PushKernelArg};
use cuheap_support::{kernels, random};

use crate::common::*;

const LEN: usize = 10_007;
const SHAPES: [LaunchConfig; 3] = [
    LaunchConfig {
        grid_dim: (1, 1, 1),
        block_dim: (1, 1, 1),
        shared_mem_bytes: 0,
    },
    LaunchConfig {
        grid_dim: (3, 2, 2),
        block_dim: (8, 3, 2),
        shared_mem_bytes: 0,
    },
    LaunchConfig {
        grid_dim: (64, 1, 1),
        block_dim: (1024, 1, 1),
        shared_mem_bytes: 0,
    },
];

macro_rules! launch {
    ($stream:ident, $shape:ident, $name:ident($($argument:expr),*)) => {{
        let kernel = kernels::load($stream.context(), stringify!($name));
        // SAFETY: the arguments are those that the kernel documents.
        unsafe { $stream.launch_builder(&kernel)$(.arg($argument))*.launch($shape) }.unwrap();
    }};
}

#[test]
fn saxpy_is_exact_under_any_shape() {
    let stream = new_stream();
    let (x, y) = (random::floats(1, LEN), random::floats(2, LEN));
    let expected: Vec<_> = x
        .iter()
        .zip(&y)
        .map(|(x, y)| 0.3f32.mul_add(*x, *y))
        .collect();
    for shape in SHAPES {
        let (x, mut y) = (
            stream.clone_htod(&x).unwrap(),
            stream.clone_htod(&y).unwrap(),
        );
        launch!(stream, shape, saxpy(&(LEN as u64), &0.3f32, &x, &mut y));
        assert_eq!(stream.clone_dtoh(&y).unwrap(), expected);
    }
}

#[test]
fn fills_and_adds_touch_each_element_once() {
    let stream = new_stream();
    for shape in SHAPES {
        let mut data = stream.alloc_zeros::<u32>(LEN + 1).unwrap();
        launch!(stream, shape, fill_u32(&(LEN as u64), &u32::MAX, &mut data));
        launch!(stream, shape, add_u32(&(LEN as u64), &11u32, &mut data));
        launch!(
            stream,
            shape,
            slow_add_u32(&1000u64, &(LEN as u64), &100u32, &mut data)
        );
        assert_eq!(
            stream.clone_dtoh(&data).unwrap(),
            [&[110; LEN][..], &[0]].concat()
        );
    }
}

#[test]
fn accumulating_adds_each_element_once() {
    let stream = new_stream();
    let counts: Vec<u32> = (0..LEN as u32).collect();
    let x = stream.clone_htod(&counts).unwrap();
    for shape in SHAPES {
        let mut y = stream.clone_htod(&vec![u32::MAX; LEN]).unwrap();
        launch!(stream, shape, accumulate_u32(&(LEN as u64), &x, &mut y));
        let expected: Vec<_> = counts.iter().map(|x| x.wrapping_sub(1)).collect();
        assert_eq!(stream.clone_dtoh(&y).unwrap(), expected);
    }
}

#[test]
fn the_checksum_matches_the_hosts_and_sees_order() {
    let stream = new_stream();
    let bytes = random::bytes(3, LEN);
    let data = stream.clone_htod(&bytes).unwrap();
    for shape in SHAPES {
        let mut sum = stream.clone_htod(&[77u64]).unwrap();
        launch!(stream, shape, checksum_u8(&(LEN as u64), &data, &mut sum));
        assert_eq!(
            stream.clone_dtoh(&sum).unwrap(),
            [kernels::checksum(&bytes)]
        );
    }
    assert_ne!(kernels::checksum(&[1, 2]), kernels::checksum(&[2, 1]));
}

#[test]
fn the_driver_tells_the_layout_of_a_kernels_parameters() {
    use cudarc::driver::{result, sys};

    // The name is that of a test kernel, since the simulator needs one. It is never launched.
    const PTX: &std::ffi::CStr = c".version 6.0
        .target sm_50
        .address_size 64
        .visible .entry saxpy(.param .u8 a, .param .f32 b, .param .align 16 .b8 c[48],
            .param .u16 d, .param .u64 e) { ret; }";
    type Describe = extern "C" fn(sys::CUfunction, usize, &mut usize, &mut usize) -> u32;

    alone(|_stream| {
        let Some(describe) = symbol::<Describe>("cuFuncGetParamInfo") else {
            return cuheap_support::skip("the driver is older than CUDA 12.4");
        };
        // SAFETY: the text is a C string, and the module is never unloaded.
        let function = unsafe {
            let module = result::module::load_data(PTX.as_ptr().cast()).unwrap();
            result::module::get_function(module, c"saxpy".into()).unwrap()
        };
        let layout = [0, 1, 2, 3, 4].map(|index| {
            let (mut offset, mut size) = (0, 0);
            assert_eq!(describe(function, index, &mut offset, &mut size), 0);
            (offset, size)
        });
        assert_eq!(layout, [(0, 1), (4, 4), (16, 48), (64, 2), (72, 8)]);
        assert_eq!(describe(function, 5, &mut 0, &mut 0), 1);
    });
}
