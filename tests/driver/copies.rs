//! When a copy reads and writes host memory, and which ranges it accepts.

use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUmemorytype::*};
use cuheap_support::kernels::stall;
use cuheap_support::random;
use memmap2::MmapMut;

use crate::common::*;

#[test]
fn pageable_round_trips_are_right_at_any_size() {
    let stream = new_stream();
    for len in [1, 4095, 2 * MIB, 2 * MIB + 1, 5 * MIB + 3] {
        let bytes = random::bytes(len as u64, len);
        let on_gpu = stream
            .clone_dtod(&stream.clone_htod(&bytes).unwrap())
            .unwrap();
        assert!(stream.clone_dtoh(&on_gpu).unwrap() == bytes, "{len} bytes");
    }
}

#[test]
fn cudarcs_download_into_registered_memory_returns_stale_data() {
    alone(|stream| {
        let (on_gpu, mut target) = (stream.clone_htod(&vec![7u8; MIB]).unwrap(), pages(MIB));
        let _pinned = register(&target);
        stall(&stream, STALL);
        stream.memcpy_dtoh(&on_gpu, &mut target[..]).unwrap();
        assert_eq!(peek(&target[MIB - 1]), 0);
        stream.synchronize().unwrap();
        assert_eq!(peek(&target[MIB - 1]), 7);
    });
}

#[test]
fn an_upload_reads_pageable_memory_at_the_call_and_pinned_memory_later() {
    alone(|stream| {
        for (len, pinned, delivered) in [(PAGE, false, 1), (16 * MIB, false, 1), (MIB, true, 2)] {
            let (mut on_gpu, mut source) = (stream.alloc_zeros::<u8>(len).unwrap(), pages(len));
            source.fill(1);
            let _pinned = pinned.then(|| register(&source));
            stall(&stream, STALL);
            stream.memcpy_htod(&source[..], &mut on_gpu).unwrap();
            source.fill(2);
            assert!(
                stream.clone_dtoh(&on_gpu).unwrap() == vec![delivered; len],
                "{len} bytes"
            );
        }
    });
}

#[test]
fn large_pageable_uploads_and_all_pageable_downloads_wait_for_the_stream() {
    alone(|stream| {
        let mut on_gpu = stream.alloc_zeros::<u8>(16 * MIB).unwrap();
        stall(&stream, STALL);
        let stalled = stream.record_event(None).unwrap();
        stream.memcpy_htod(&vec![1; 16 * MIB], &mut on_gpu).unwrap();
        assert!(stalled.is_complete());

        stall(&stream, STALL);
        stalled.record(&stream).unwrap();
        assert_eq!(stream.clone_dtoh(&on_gpu.slice(..1)).unwrap(), [1]);
        assert!(stalled.is_complete());
    });
}

#[test]
fn registering_a_second_view_leaves_the_first_pageable() {
    alone(|stream| {
        // SAFETY: the name is a C string, the descriptor is new, and only this test has the file.
        let (mut program, twin) = unsafe {
            let descriptor = libc::memfd_create(c"twin".as_ptr(), 0);
            let file = <std::fs::File as std::os::fd::FromRawFd>::from_raw_fd(descriptor);
            file.set_len(4 * MIB as u64).unwrap();
            (
                MmapMut::map_mut(&file).unwrap(),
                MmapMut::map_mut(&file).unwrap(),
            )
        };
        let _pinned = register(&twin);
        let bytes = random::bytes(1, 4 * MIB);
        let mut on_gpu = stream.clone_htod(&bytes).unwrap();

        stall(&stream, STALL);
        stream.memcpy_dtoh(&on_gpu, &mut program[..]).unwrap();
        assert!(program[..] == bytes);

        stall(&stream, STALL);
        stream.memcpy_htod(&twin[..], &mut on_gpu).unwrap();
        program.fill(9);
        assert!(stream.clone_dtoh(&on_gpu).unwrap() == vec![9; 4 * MIB]);
    });
}

#[test]
fn a_copy_must_not_leave_the_registration_that_it_starts_in() {
    let stream = new_stream();
    let mut memory = pages(4 * PAGE);
    random::fill(2, &mut memory[..]);
    let _pinned = [
        register(&memory[PAGE..2 * PAGE]),
        register(&memory[2 * PAGE..3 * PAGE]),
    ];
    let mut on_gpu = stream.alloc_zeros::<u8>(2 * PAGE).unwrap();
    let mut upload_from =
        |page| error_code(stream.memcpy_htod(&memory[page * PAGE..][..2 * PAGE], &mut on_gpu));
    assert_eq!(upload_from(1), 1, "across two registrations");
    assert_eq!(upload_from(2), 1, "pinned head, plain tail");
    assert_eq!(upload_from(0), 0, "plain head, pinned tail");
    assert!(stream.clone_dtoh(&on_gpu).unwrap() == memory[..2 * PAGE]);
}

#[test]
fn the_unified_copy_finds_each_ends_kind() {
    let stream = new_stream();
    let (bytes, pinned, mut back) = (random::bytes(3, PAGE), pages(PAGE), vec![0u8; PAGE]);
    let _pinned = register(&pinned);
    let on_gpu = stream.alloc_zeros::<u8>(PAGE).unwrap();
    let hops = [
        bytes.as_ptr() as u64,
        address(&on_gpu),
        pinned.as_ptr() as u64,
        back.as_mut_ptr() as u64,
    ];
    for hop in hops.windows(2) {
        call!(cuMemcpyAsync(hop[1], hop[0], PAGE, stream.cu_stream()));
    }
    stream.synchronize().unwrap();
    assert_eq!(back, bytes);
}

#[test]
fn a_pitched_copy_moves_only_its_rectangle() {
    let stream = new_stream();
    let source: Vec<u8> = (0..20).collect();
    let on_gpu = stream.alloc_zeros::<u8>(8).unwrap();
    let mut request = sys::CUDA_MEMCPY2D {
        srcXInBytes: 1,
        srcY: 2,
        srcMemoryType: CU_MEMORYTYPE_HOST,
        srcHost: source.as_ptr().cast(),
        srcDevice: 0,
        srcArray: null_mut(),
        srcPitch: 5,
        dstXInBytes: 0,
        dstY: 0,
        dstMemoryType: CU_MEMORYTYPE_DEVICE,
        dstHost: null_mut(),
        dstDevice: address(&on_gpu),
        dstArray: null_mut(),
        dstPitch: 4,
        WidthInBytes: 3,
        Height: 2,
    };
    call!(cuMemcpy2DAsync_v2(&request, stream.cu_stream()));
    assert_eq!(
        stream.clone_dtoh(&on_gpu).unwrap(),
        [11, 12, 13, 0, 16, 17, 18, 0]
    );
    request.dstPitch = 2;
    assert_eq!(code!(cuMemcpy2DAsync_v2(&request, stream.cu_stream())), 1);
}

#[test]
fn a_memset_fills_exactly_its_range() {
    let stream = new_stream();
    let words = stream.alloc_zeros::<u32>(200_001).unwrap();
    call!(cuMemsetD32Async(
        address(&words),
        0x0102_0304,
        200_000,
        stream.cu_stream()
    ));
    assert!(stream.clone_dtoh(&words).unwrap() == [vec![0x0102_0304; 200_000], vec![0]].concat());
}
