//! GPU 1 uses memory of GPU 0.

use cudarc::driver::{CudaContext, DevicePtr, DriverError, PushKernelArg, sys};
use cuheap::{Device, Queue};
use cuheap_support::{kernels, sim};

use crate::common::*;
use crate::tour;

pub const PEERS: &[(&str, &str)] = &[("CUHEAP_SIM_GPUS", "2"), ("CUHEAP_SIM_PEERS", "1")];
const LEN: usize = 1000;

/// What a program does so that kernels of `user` can use cudarc's slices of `owner`.
fn grant(owner: &CudaContext, user: &CudaContext) {
    user.bind_to_thread().unwrap();
    // A GPU, its ordinal, and reading and writing. cudarc's type varies with the CUDA version.
    let access = [1, user.ordinal() as u32, 3];
    // SAFETY: the handles are alive, and `access` is laid out as a `CUmemAccessDesc`.
    let outcome = unsafe {
        match owner.has_async_alloc() {
            true => sys::cuMemPoolSetAccess(default_pool(owner), access.as_ptr().cast(), 1),
            false => sys::cuCtxEnablePeerAccess(owner.cu_ctx(), 0),
        }
    };
    outcome.result().unwrap();
}

/// Reads `source`, which is on the GPU of `owner`, in a kernel on the GPU of `user`.
fn read(
    owner: &Queue,
    source: &impl DevicePtr<u32>,
    user: &Queue,
) -> Result<Vec<u32>, DriverError> {
    let address = source.device_ptr(owner.stream()).0;
    owner.synchronize().unwrap();
    let (stream, kernel) = (
        user.stream(),
        kernels::load(user.context(), "accumulate_u32"),
    );
    let mut sums = stream.alloc_zeros::<u32>(LEN)?;
    let mut launch = stream.launch_builder(&kernel);
    launch.arg(&(LEN as u64)).arg(&address).arg(&mut sums);
    // SAFETY: the arguments are the kernel's, and the download below outlasts it.
    unsafe { launch.launch(ONE_BLOCK) }?;
    stream.clone_dtoh(&sums)
}

#[test]
fn access_to_cudarcs_memory_is_access_to_cuheaps_whenever_it_is_granted() {
    for (pools, is_granted_first) in [("1", true), ("1", false), ("0", true), ("0", false)] {
        on(&[PEERS, &[("CUHEAP_SIM_POOLS", pools)]].concat(), || {
            let [owner, user] = [0, 1].map(open);
            if is_granted_first {
                grant(owner.context(), user.context());
            }
            let theirs = owner.stream().clone_htod(&[1u32; LEN]).unwrap();
            let slice = owner.upload(&[2u32; LEN]).unwrap();
            let boxed = Device::from_slice(&owner, &[3u32; LEN]).unwrap();
            if !is_granted_first {
                grant(owner.context(), user.context());
            }
            assert_eq!(read(&owner, &theirs, &user).unwrap(), [1; LEN]);
            assert_eq!(read(&owner, &slice, &user).unwrap(), [2; LEN]);
            assert_eq!(read(&owner, &boxed, &user).unwrap(), [3; LEN]);
        });
    }
}

#[test]
fn cudarc_copies_a_slice_or_a_box_to_the_other_gpu() {
    on(PEERS, || {
        let [owner, user] = [0, 1].map(open);
        grant(owner.context(), user.context());
        let slice = owner.upload(&[2u32; LEN]).unwrap();
        let boxed = Device::from_slice(&owner, &[3u32; LEN]).unwrap();
        let copies = [
            user.stream().clone_dtod(&slice),
            user.stream().clone_dtod(&boxed),
        ];
        let copies = copies.map(|copy| user.download(&copy.unwrap()).unwrap());
        assert_eq!(copies, [[2; LEN], [3; LEN]]);
    });
}

#[test]
fn no_access_is_granted_unasked() {
    on(PEERS, || {
        let owner = open(0);
        tour::everything(&owner);
        assert!(!sim::has_context(1));
        let slice = owner.upload(&[2u32; LEN]).unwrap();
        let error = read(&owner, &slice, &open(1)).unwrap_err();
        assert_eq!(error.0, sys::CUresult::CUDA_ERROR_ILLEGAL_ADDRESS);
    });
}

#[test]
fn a_queue_launches_on_a_peers_box_once_access_is_granted() {
    on(PEERS, || {
        let [owner, user] = [0, 1].map(open);
        let mut boxed = Device::<[u32]>::zeroed(&owner, LEN).unwrap();
        let kernel = kernels::load(user.context(), "add_u32");
        let mut add = || {
            let mut launch = user.launch(&kernel);
            launch.arg(LEN as u64).arg(5u32).read_write(&mut boxed);
            // SAFETY: the arguments are the kernel's.
            unsafe { launch.run(ONE_BLOCK) }
        };
        assert_eq!(
            add().unwrap_err().kind(),
            cuheap::ErrorKind::InvalidArgument
        );
        grant(owner.context(), user.context());
        add().unwrap();
        assert_eq!(owner.download(&boxed).unwrap(), [5; LEN]);
    });
}
