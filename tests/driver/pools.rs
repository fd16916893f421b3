//! Stream-ordered allocation.

use cudarc::driver::sys::CUmemPool_attribute::*;
use cuheap_support::kernels::stall;

use crate::common::*;

#[test]
fn a_stream_gets_its_freed_block_back_at_once() {
    alone(|stream| {
        let block = stream.alloc_zeros::<u8>(MIB).unwrap();
        let first = address(&block);
        stall(&stream, STALL);
        drop(block);
        assert_eq!(address(&stream.alloc_zeros::<u8>(MIB).unwrap()), first);
        assert!(is_busy(&stream));
    });
}

#[test]
fn a_pool_keeps_memory_up_to_its_threshold_until_trimmed() {
    let stream = new_stream();
    // Pinned pages, no export, on GPU 0. cudarc's type for this varies with the CUDA version.
    let properties: [u64; 11] = [1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0];
    let mut pool = std::ptr::null_mut();
    call!(cuMemPoolCreate(&mut pool, properties.as_ptr().cast()));
    let read = |attribute| {
        let mut value = 0usize;
        call!(cuMemPoolGetAttribute(
            pool,
            attribute,
            (&raw mut value).cast()
        ));
        value
    };
    let reserved_after_use = || {
        let mut block = 0;
        call!(cuMemAllocFromPoolAsync(
            &mut block,
            2 * MIB,
            pool,
            stream.cu_stream()
        ));
        assert_eq!(read(CU_MEMPOOL_ATTR_USED_MEM_CURRENT), 2 * MIB);
        call!(cuMemFreeAsync(block, stream.cu_stream()));
        stream.synchronize().unwrap();
        read(CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)
    };

    assert_eq!(reserved_after_use(), 0);
    let mut all = u64::MAX;
    call!(cuMemPoolSetAttribute(
        pool,
        CU_MEMPOOL_ATTR_RELEASE_THRESHOLD,
        (&raw mut all).cast()
    ));
    assert!(reserved_after_use() >= 2 * MIB);
    call!(cuMemPoolTrimTo(pool, 0));
    assert_eq!(read(CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT), 0);
    call!(cuMemPoolDestroy(pool));
}

#[test]
fn empty_blocks_succeed_and_impossible_ones_fail_without_harm() {
    alone(|stream| {
        assert!(stream.alloc_zeros::<u8>(0).unwrap().is_empty());
        assert_eq!(error_code(stream.alloc_zeros::<u8>(1 << 42)), 2);
        let mut block = 0;
        call!(cuMemAlloc_v2(&mut block, 100));
        call!(cuMemFreeAsync(block, stream.cu_stream()));
        stream.synchronize().unwrap();
    });
}

#[test]
fn a_pool_has_high_marks_and_may_have_a_maximum_size() {
    alone(|stream| {
        let mut version = 0;
        call!(cuDriverGetVersion(&mut version));
        if version < 12020 {
            return cuheap_support::skip("pools have a maximum size from CUDA 12.2");
        }
        // A driver may round sizes up to its own unit, which these are multiples of.
        let properties: [usize; 11] = [1, 1, 0, 256 * MIB, 0, 0, 0, 0, 0, 0, 0];
        let (mut pool, mut block, raw) = (std::ptr::null_mut(), 0, stream.cu_stream());
        call!(cuMemPoolCreate(&mut pool, properties.as_ptr().cast()));
        call!(cuMemAllocFromPoolAsync(&mut block, 192 * MIB, pool, raw));
        assert_eq!(
            code!(cuMemAllocFromPoolAsync(&mut 0, 128 * MIB, pool, raw)),
            2
        );
        call!(cuMemFreeAsync(block, raw));
        stream.synchronize().unwrap();
        call!(cuMemAllocFromPoolAsync(&mut block, 128 * MIB, pool, raw));
        let read = |attribute| {
            let mut value = 0usize;
            call!(cuMemPoolGetAttribute(
                pool,
                attribute,
                (&raw mut value).cast()
            ));
            value
        };
        assert_eq!(read(CU_MEMPOOL_ATTR_USED_MEM_CURRENT), 128 * MIB);
        assert_eq!(read(CU_MEMPOOL_ATTR_USED_MEM_HIGH), 192 * MIB);
        assert!((192 * MIB..=256 * MIB).contains(&read(CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH)));
    });
}
