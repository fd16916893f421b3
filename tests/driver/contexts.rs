use std::ptr::null_mut;

use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::{CudaContext, result, sys};
use cuheap_support::isolated;

use crate::common::*;

#[test]
fn init_comes_first() {
    isolated(&[], || {
        assert_eq!(code!(cuDeviceGetCount(&mut 0)), 3);
        call!(cuInit(0));
        call!(cuInit(0));
        call!(cuDeviceGetCount(&mut 0));
    });
}

#[test]
fn the_device_has_what_cuheap_counts_on() {
    let context = CudaContext::new(0).unwrap();
    for (attribute, value) in [
        (CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING, 1),
        (CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS, 1),
        (CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED, 1),
        (
            CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM,
            1,
        ),
        (CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, 1),
    ] {
        assert_eq!(
            context.attribute(attribute).unwrap(),
            value,
            "{attribute:?}"
        );
    }
    let (free, total) = context.mem_get_info().unwrap();
    assert!(0 < free && free <= total);
    assert!(!context.name().unwrap().is_empty());
    assert_eq!(error_code(CudaContext::new(1000)), 101);
}

#[test]
fn a_context_is_current_only_where_it_was_pushed() {
    let context = CudaContext::new(0).unwrap();
    let fresh_thread = || {
        assert_eq!(code!(cuMemAlloc_v2(&mut 0, 1)), 201);
        call!(cuCtxPushCurrent_v2(context.cu_ctx()));
        assert_eq!(result::ctx::get_current().unwrap(), Some(context.cu_ctx()));
        let mut device = -1;
        call!(cuCtxGetDevice(&mut device));
        assert_eq!(device, context.cu_device());
        let mut popped = null_mut();
        call!(cuCtxPopCurrent_v2(&mut popped));
        assert_eq!(popped, context.cu_ctx());
        assert_eq!(result::ctx::get_current().unwrap(), None);
        assert_eq!(code!(cuCtxPopCurrent_v2(&mut popped)), 201);
    };
    std::thread::scope(|scope| scope.spawn(fresh_thread).join().unwrap());
}

#[test]
fn destroying_a_context_spares_registered_memory_but_not_the_drivers_own() {
    isolated(&[], || {
        let context = CudaContext::new(0).unwrap();
        let registered = pages(MIB);
        assert_eq!(try_register(&registered), 0);
        let allocated = host_alloc(MIB) as u64;
        assert!(is_readable(allocated));
        drop(context);

        let mut active = 1;
        call!(cuDevicePrimaryCtxGetState(0, &mut 0, &mut active));
        assert_eq!(active, 0);
        assert!(is_readable(registered.as_ptr() as u64));
        assert!(!is_readable(allocated));
    });
}

#[test]
fn a_kernel_that_gets_a_plain_pointer_poisons_the_context() {
    alone(|stream| {
        let pageable_access = stream
            .context()
            .attribute(CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS);
        if pageable_access.unwrap() != 0 {
            return cuheap_support::skip("this GPU can reach pageable memory");
        }
        let plain = pages(PAGE);
        cuheap_support::kernels::stall(&stream, STALL);
        add(&stream, 1, 1, plain.as_ptr() as u64);
        callback(&stream, || std::process::abort());
        let error = stream.synchronize().unwrap_err();
        assert!(
            format!("{error:?}").contains("CUDA_ERROR_ILLEGAL_ADDRESS"),
            "{error:?}"
        );
        assert_eq!(code!(cuMemAlloc_v2(&mut 0, 1)), 700);
        assert_eq!(code!(cuCtxSynchronize()), 700);
    });
}

#[test]
fn an_event_records_only_in_its_own_context_but_is_awaited_from_any() {
    alone(|stream| {
        let event = stream.record_event(None).unwrap();
        let create: extern "C" fn(&mut sys::CUcontext, u32, i32) -> u32 =
            symbol("cuCtxCreate_v2").unwrap();
        let (mut context, mut other) = (null_mut(), null_mut());
        assert_eq!(create(&mut context, 0, 0), 0);
        call!(cuStreamCreate(&mut other, 0));
        assert_eq!(code!(cuEventRecord(event.cu_event(), other)), 400);
        call!(cuStreamWaitEvent(other, event.cu_event(), 0));
        call!(cuStreamSynchronize(other));
        call!(cuCtxDestroy_v2(context));
    });
}
