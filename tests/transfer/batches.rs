//! Batches over many buffers, fences, and a queue's room.

use cuheap::cudarc::driver::{CudaEvent, CudaSlice};
use cuheap::{Cuboid, Device, ErrorKind, Fence, Path, Piece, Pinned, Queue, Rect, Unified};
use cuheap_support::{Gate, kernels, random};

use crate::common::*;

const PAGE: usize = 4096;
const PAGES: usize = 512;

/// By default a GPU has eight hardware queues, and streams that share one wait for each other.
#[track_caller]
pub fn with_gates(body: impl FnOnce(Queue)) {
    alone_with(&[("CUDA_DEVICE_MAX_CONNECTIONS", "32")], || body(queue()));
}

/// Pieces that lay `count` pages of a tensor, in no order, side by side.
fn packing(count: usize) -> Vec<Piece> {
    let piece = |index: usize| Piece {
        src: index * 37 % PAGES * PAGE,
        dst: index * PAGE,
        len: PAGE,
    };
    (0..count).map(piece).collect()
}

fn reversed(pieces: &[Piece]) -> Vec<Piece> {
    (pieces.iter().map(|&Piece { src, dst, len }| Piece {
        src: dst,
        dst: src,
        len,
    }))
    .collect()
}

pub fn applied(pieces: &[Piece], from: &[u8], mut to: Vec<u8>) -> Vec<u8> {
    for &Piece { src, dst, len } in pieces {
        to[dst..][..len].copy_from_slice(&from[src..][..len]);
    }
    to
}

#[test]
fn pages_of_many_tensors_are_swapped_out_and_in() {
    on_every_stream(|queue| {
        // The first count goes by the copy engine, and the others through a block on the GPU.
        for count in [1, 3, 150] {
            let contents: Vec<_> = (0..5)
                .map(|seed| random::bytes(seed, PAGES * PAGE))
                .collect();
            let mut tensors: Vec<CudaSlice<u8>> =
                (contents.iter().map(|bytes| queue.upload(bytes).unwrap())).collect();
            let (out, size) = (packing(count), count * PAGE);
            let mut host = Pinned::<[u8]>::zeroed(5 * size);
            stall(&queue, BRIEF);
            let mut batch = queue.batch();
            for (tensor, part) in tensors.iter().zip(host.view_mut(..).into_chunks(size)) {
                batch.copy_pieces(tensor, part, &out);
            }
            batch.submit().unwrap();
            for tensor in &mut tensors {
                queue.stream().memset_zeros(tensor).unwrap();
            }
            let mut batch = queue.batch();
            for (tensor, part) in tensors.iter_mut().zip(host.view(..).into_chunks(size)) {
                batch.copy_pieces(part, tensor, reversed(&out));
            }
            pollster::block_on(batch.submit().unwrap()).unwrap();
            for ((tensor, bytes), saved) in tensors.iter().zip(&contents).zip(host.chunks(size)) {
                assert_same(saved, &applied(&out, bytes, vec![0; size]));
                let expected = applied(&reversed(&out), saved, vec![0; PAGES * PAGE]);
                assert_same(&queue.stream().clone_dtoh(tensor).unwrap(), &expected);
            }
        }
    });
}

#[test]
fn one_batch_goes_every_way_between_every_kind() {
    let (queue, bytes) = (queue(), random::bytes(2, 3 * PAGES * PAGE));
    let gaps: Vec<_> = (0..PAGES)
        .map(|page| Piece {
            src: 3 * page * PAGE,
            dst: 2 * page * PAGE + 1,
            len: PAGE + 1,
        })
        .collect();
    let expected = applied(&gaps, &bytes, vec![0; bytes.len()]);
    let (on_gpu, unified) = (
        Device::from_slice(&queue, &bytes).unwrap(),
        Unified::from(bytes.clone()),
    );
    let [mut up, mut within, mut placed] = [(); 3].map(|()| queue.zeros(bytes.len()).unwrap());
    let [mut down, mut beside, mut small] = [bytes.len(), bytes.len(), 10].map(|len| vec![0; len]);
    let scoped = queue.scope(|scope| {
        stall(&queue, BRIEF);
        let (mut batch, mut small) = (queue.batch(), scope.lend_mut(&mut small));
        batch
            .copy_pieces(scope.lend(&bytes), &mut up, &gaps)
            .copy_pieces(&on_gpu, scope.lend_mut(&mut down), &gaps)
            .copy_pieces(&on_gpu, &mut within, &gaps)
            .copy_pieces(scope.lend(&bytes), scope.lend_mut(&mut beside), &gaps)
            .copy_pieces(&unified, &mut placed, &gaps)
            .copy_2d(
                &on_gpu,
                Rect::new(1..6, 3..5, 7),
                &mut small,
                Rect::dense(5, 2),
            );
        batch.submit()?;
        assert_eq!(small[8..], bytes[38..40]);
        Ok(())
    });
    scoped.unwrap();
    let on_gpu = [up, within, placed].map(|slice| queue.download(&slice).unwrap());
    (on_gpu.iter().chain([&down, &beside])).for_each(|found| assert_same(found, &expected));
}

#[test]
fn a_batch_with_a_fault_names_the_copy_and_copies_nothing() {
    let (queue, host) = (queue(), Pinned::from(vec![1u8; 8]));
    let [mut first, mut second] = [8, 9].map(|len| queue.zeros::<u8>(len).unwrap());
    let mut batch = queue.batch();
    batch.copy(&host, &mut first).copy(&host, &mut second);
    assert_error(
        batch.submit(),
        ErrorKind::LengthMismatch,
        &["copy 1", "8", "9"],
    );
    assert_all(&queue.download(&first).unwrap(), 0);
    assert!(queue.batch().submit().unwrap().is_done());
}

#[test]
fn a_3d_block_is_copied_and_one_outside_its_array_is_refused() {
    let (queue, volume) = (queue(), Pinned::from_fn(6 * 5 * 7, |index| index as u16));
    let from = Cuboid::new(2..5, Rect::new(1..3, 3..7, 7), 35);
    let indices =
        (2..5).flat_map(|z| (1..3).flat_map(move |y| (3..7).map(move |x| z * 35 + y * 7 + x)));
    let (mut on_gpu, expected): (_, Vec<u16>) = (queue.zeros(24).unwrap(), indices.collect());
    let mut batch = queue.batch();
    batch.copy_3d(&volume, from.clone(), &mut on_gpu, Cuboid::dense(3, 2, 4));
    batch.submit().unwrap();
    assert_eq!(queue.download(&on_gpu).unwrap(), expected);

    let mut back = vec![0; 210];
    let mut copy_to = |to| queue.copy_3d(&on_gpu, Cuboid::dense(3, 2, 4), &mut back, to);
    assert_error(
        copy_to(Cuboid {
            planes: 4..7,
            ..from.clone()
        }),
        ErrorKind::InvalidArgument,
        &["plane 6"],
    );
    assert_error(
        copy_to(Cuboid {
            pitch: 10,
            ..from.clone()
        }),
        ErrorKind::InvalidArgument,
        &["destination"],
    );
    assert_error(
        copy_to(Cuboid::dense(2, 2, 4)),
        ErrorKind::LengthMismatch,
        &["3 planes"],
    );
    copy_to(from).unwrap();
    assert!(back.into_iter().filter(|&value| value > 0).eq(expected));
}

#[test]
fn a_fence_holds_back_the_host_a_task_a_queue_and_an_event() {
    with_gates(|queue| {
        let other = queue.sibling().unwrap();
        let gate = Gate::on(queue.stream());
        let fence = queue.fence().unwrap();
        let event = CudaEvent::try_from(&fence).unwrap();
        other.wait_for(&fence).unwrap();
        let adopted = Fence::from(other.stream().record_event(None).unwrap());
        assert!(!(fence.is_done() || event.is_complete() || adopted.is_done()) && gate.is_shut());
        drop(gate);
        pollster::block_on(adopted.into_future()).unwrap();
        assert!(fence.is_done());
        fence.wait().unwrap();
        event.synchronize().unwrap();

        // It stands for the earlier work alone.
        let (fence, gate) = (queue.fence().unwrap(), Gate::on(queue.stream()));
        fence.wait().unwrap();
        assert!(gate.is_shut());
    });
}

#[test]
fn a_launch_gives_a_fence() {
    let queue = queue();
    let (kernel, mut data) = (
        kernels::load(queue.context(), "slow_add_u32"),
        Pinned::new(0u32),
    );
    let mut launch = queue.launch(&kernel);
    launch
        .arg(BRIEF.as_nanos() as u64)
        .arg(1u64)
        .arg(5u32)
        .read_write(&mut data)
        .in_place();
    // SAFETY: the arguments are the kernel's.
    unsafe { launch.run_fenced(ONE_BLOCK) }
        .unwrap()
        .wait()
        .unwrap();
    assert_eq!(data.try_read().copied(), Ok(5));
}

#[test]
fn a_fence_covers_a_download_that_ends_in_the_background() {
    let queue = queue();
    let on_gpu = Device::<[u8]>::zeroed(&queue, 128 * MIB).unwrap();
    let download = queue.download_async(&on_gpu, vec![1; 128 * MIB]).unwrap();
    queue.fence().unwrap().wait().unwrap();
    assert!(download.is_done());
}

#[test]
fn a_caller_that_asks_for_room_is_never_blocked() {
    fn fill(queue: &Queue, mut start: impl FnMut()) {
        let (gate, mut started) = (Gate::on(queue.stream()), 0);
        while queue.has_room() {
            start();
            started += 1;
        }
        assert!(gate.is_shut() && started >= 16, "after {started} copies");
        drop(gate);
        pollster::block_on(queue.room());
        assert!(queue.has_room());
        queue.synchronize().unwrap();
    }
    with_gates(|queue| {
        let mut on_gpu = Device::<[u8]>::zeroed(&queue, 3 * MIB).unwrap();
        for size in [100, MIB, 3 * MIB] {
            let source = std::sync::Arc::<[u8]>::from(vec![1; size]);
            fill(&queue, || {
                drop(
                    queue
                        .upload_async(source.clone(), &mut on_gpu.view_mut(..size))
                        .unwrap(),
                )
            });
        }
    });
}

#[test]
fn the_default_stream_does_not_wait_for_a_slices_bytes_to_cross_the_link() {
    with_gates(|queue| {
        let (program, other) = (
            Origin::Default { tracking: true }.queue(),
            queue.sibling().unwrap(),
        );
        let bytes = random::bytes(3, 4 * MIB);
        let mut slice = program.upload(&bytes).unwrap();
        // The download's second half cannot begin while this upload holds its destination.
        let (mut host, mut unused) = (
            Pinned::<[u8]>::zeroed(4 * MIB),
            Device::<[u8]>::zeroed(&other, 1).unwrap(),
        );
        let gate = Gate::on(other.stream());
        other.copy_async(&host.view(..1), &mut unused).unwrap();
        queue.copy_async(&slice, &mut host).unwrap();
        program.stream().memset_zeros(&mut slice).unwrap();
        program.synchronize().unwrap();
        assert!(gate.is_shut());
        drop(gate);
        assert_same(&host, &bytes);
    });
}

#[test]
fn planes_that_end_before_they_start_are_refused() {
    let (queue, from, mut to) = (queue(), [1u8; 8], [0u8; 8]);
    let (start, end) = (2, 1);
    let block = Cuboid::new(start..end, Rect::dense(2, 2), 4);
    assert_error(
        queue.copy_3d(&from, block.clone(), &mut to, block),
        ErrorKind::InvalidArgument,
        &["planes 2..1"],
    );
}

#[test]
fn a_unified_source_reaches_another_gpu_from_either_side() {
    alone_with(&[("CUHEAP_SIM", "1"), ("CUHEAP_SIM_GPUS", "2")], || {
        let (queue, other) = (queue(), Queue::open(1).unwrap());
        let unified = Unified::from(vec![2u8; 8]);
        for _ in 0..2 {
            let mut far = Device::<[u8]>::zeroed(&other, 8).unwrap();
            assert_eq!(queue.path(&unified, &far), Ok(Path::BetweenGpus));
            let mut batch = queue.batch();
            batch.copy(&unified, &mut far);
            batch.submit().unwrap();
            assert_all(&other.download(&far).unwrap(), 2);
            queue.prefetch(&unified).unwrap();
        }
    });
}

/// The driver refuses a copy that runs from one allocation into the next.
#[test]
fn buffers_that_lie_side_by_side_are_not_copied_as_one() {
    alone(|queue| {
        for (count, size) in [(3, PAGE), (600, PAGE), (3, 2 * MIB)] {
            let (bytes, mut parts) = (
                random::bytes(4, count * size),
                side_by_side(&queue, count, size),
            );
            let (host, mut back) = (Pinned::from(&bytes[..]), Pinned::zeroed(bytes.len()));
            let mut batch = queue.batch();
            for (from, to) in host.view(..).into_chunks(size).zip(&mut parts) {
                batch.copy(from, to);
            }
            batch.submit().unwrap();
            let mut batch = queue.batch();
            for (from, to) in parts.iter().zip(back.view_mut(..).into_chunks(size)) {
                batch.copy(from, to);
            }
            batch.submit().unwrap();
            assert_same(&back, &bytes);

            // Pageable memory is staged, which lays the runs side by side once more.
            let mut staged = vec![0; bytes.len()];
            let scoped = queue.scope(|scope| {
                let mut batch = queue.batch();
                for (from, to) in parts.iter().zip(staged.chunks_mut(size).rev()) {
                    batch.copy(from, scope.lend_mut(to));
                }
                batch.submit().map(drop)
            });
            scoped.unwrap();
            assert!(staged.chunks(size).rev().eq(bytes.chunks(size)));
        }
    });
}

/// Boxes in the order of their addresses, which a pool hands out with no gaps.
pub fn side_by_side(queue: &Queue, count: usize, size: usize) -> Vec<Device<[u8]>> {
    let mut parts: Vec<_> = (0..count)
        .map(|_| Device::<[u8]>::zeroed(queue, size).unwrap())
        .collect();
    parts.sort_by_cached_key(|part| part.view(..).fenced_ptr().unwrap());
    parts
}
