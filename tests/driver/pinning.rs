//! Registration, pinned allocation, and what a fork does to each.

use cudarc::driver::sys::CUpointer_attribute::*;
use cuheap_support::kernels::stall;

use crate::common::*;

/// The memory type, range start and range size.
fn describe(address: u64) -> (u32, u64, usize) {
    let mut found = (0, 0, 0);
    let mut ids = [
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        CU_POINTER_ATTRIBUTE_RANGE_SIZE,
    ];
    let mut outputs = [
        (&raw mut found.0).cast(),
        (&raw mut found.1).cast(),
        (&raw mut found.2).cast(),
    ];
    call!(cuPointerGetAttributes(
        3,
        ids.as_mut_ptr(),
        outputs.as_mut_ptr(),
        address
    ));
    found
}

#[test]
fn the_driver_knows_registered_and_device_ranges_and_no_others() {
    let stream = new_stream();
    let memory = pages(3 * PAGE);
    let start = memory.as_ptr() as u64;
    let _pinned = register(&memory[..2 * PAGE]);
    assert_eq!(describe(start + 5000), (1, start, 2 * PAGE));

    let plain = start + 2 * PAGE as u64;
    assert_eq!(describe(plain), (0, 0, 0));
    let mut kind = 0u32;
    assert_eq!(
        code!(cuPointerGetAttribute(
            (&raw mut kind).cast(),
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            plain
        )),
        1
    );

    let on_gpu = stream.alloc_zeros::<u8>(PAGE).unwrap();
    assert_eq!(describe(address(&on_gpu) + 1).0, 2);
    assert!(!is_readable(address(&on_gpu)));
}

#[test]
fn a_kernel_reaches_registered_memory_at_its_host_address() {
    let stream = new_stream();
    let memory = pages(PAGE);
    let _pinned = register(&memory);
    let mut on_gpu = 0;
    call!(cuMemHostGetDevicePointer_v2(&mut on_gpu, host(&memory), 0));
    assert_eq!(on_gpu, memory.as_ptr() as u64);
    add(&stream, 1024, 0x0505_0505, on_gpu);
    stream.synchronize().unwrap();
    assert!(memory.iter().all(|byte| peek(byte) == 5));
}

#[test]
fn registrations_may_share_a_page_but_not_a_byte() {
    let _stream = new_stream();
    let memory = pages(2 * PAGE);
    let _pinned = [register(&memory[..100]), register(&memory[200..300])];
    assert_eq!(try_register(&memory[250..PAGE]), 712);
    assert_eq!(code!(cuMemHostUnregister(host(&memory[PAGE..]))), 713);
}

#[test]
fn releasing_memory_waits_for_a_running_kernel_and_getting_it_does_not() {
    alone(|stream| {
        let (memory, mut on_gpu) = (pages(MIB), 0);
        stall(&stream, 2 * STALL);
        let pinned = register(&memory);
        let allocated = host_alloc(4 * MIB);
        call!(cuMemAlloc_v2(&mut on_gpu, 4 * MIB));
        assert!(is_busy(&stream));

        drop(pinned);
        assert!(!is_busy(&stream), "unregister");
        stall(&stream, STALL);
        call!(cuMemFreeHost(allocated));
        assert!(!is_busy(&stream), "cuMemFreeHost");
        stall(&stream, STALL);
        call!(cuMemFree_v2(on_gpu));
        assert!(!is_busy(&stream), "cuMemFree");
    });
}

#[test]
fn a_forked_child_copies_registered_memory_and_shares_the_drivers_own() {
    alone(|stream| {
        let (mut registered, allocated) = (pages(MIB), host_alloc(MIB).cast::<u8>());
        registered.fill(1);
        let _pinned = register(&registered);
        let status = in_forked_child(|| {
            // SAFETY: the allocation is live.
            unsafe { allocated.write_volatile(9) };
            std::mem::replace(&mut registered[0], 9) == 1
        });
        assert_eq!(status, 0);
        // SAFETY: the allocation is live.
        assert_eq!(unsafe { allocated.read_volatile() }, 9);

        registered[1] = 2;
        let on_gpu = stream.clone_htod(&registered[..3]).unwrap();
        assert_eq!(stream.clone_dtoh(&on_gpu).unwrap(), [1, 2, 1]);
    });
}

#[test]
fn cudarcs_pinned_slice_round_trips() {
    let stream = cudarc::driver::CudaContext::new(0)
        .unwrap()
        .new_stream()
        .unwrap();
    // SAFETY: it is filled before it is read.
    let mut pinned = unsafe { stream.context().alloc_pinned::<u32>(100) }.unwrap();
    pinned.as_mut_slice().unwrap().fill(4);
    let on_gpu = stream.clone_htod(&pinned).unwrap();
    add(&stream, 100, 1, address(&on_gpu));
    stream.memcpy_dtoh(&on_gpu, &mut pinned).unwrap();
    assert_eq!(pinned.as_slice().unwrap(), [5; 100]);
}
