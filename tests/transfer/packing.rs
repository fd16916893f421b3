//! How scattered pieces cross the link: by DMA, and never by a kernel.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use cudarc::driver::{LaunchConfig, PushKernelArg};
use cuheap::{Device, Kind, Path, Piece, Pinned, Queue, Result};
use cuheap_support::sim::{self, Memory};
use cuheap_support::{Gate, kernels, random};
use cuheap_test::Ptr;

use crate::batches::{applied, with_gates};
use crate::common::*;

/// As [`alone`], on the simulator, where no kernel may be given a piece in host memory.
#[track_caller]
fn with_kernels_watched(variables: &[(&str, &str)], body: impl FnOnce(Queue)) {
    static PIECES_ON_HOST: AtomicUsize = AtomicUsize::new(0);
    // Pinned memory is all that a kernel can reach of the host's.
    let is_on_host = |address: u64| {
        cuheap::lookup(address as *const u8).is_some_and(|block| block.kind() == Kind::Pinned)
    };
    let copy_pieces = move |shape: LaunchConfig, table: Ptr<[u64; 3]>| {
        assert!(is_on_host(table.address()), "this tells the places apart");
        for entry in table.read(shape.grid_dim.0) {
            let [src, dst, len] = entry.get();
            PIECES_ON_HOST.fetch_add(usize::from(is_on_host(src) || is_on_host(dst)), Relaxed);
            let (from, to) = (table.at::<u8>(src).read(len), table.at(dst).write(len));
            (to.iter().zip(from)).for_each(|(to, from)| to.set(from.get()));
        }
    };
    alone_with(&[&[("CUHEAP_SIM", "1")], variables].concat(), || {
        // SAFETY: it touches the table and its pieces, as the real kernel does.
        unsafe { cuheap_test::host_memory_kernel("cuheap_copy_pieces", copy_pieces) };
        body(queue());
        assert_eq!(PIECES_ON_HOST.load(Relaxed), 0);
    });
}

/// Where the pieces lie on one side.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Layout {
    InOrder,
    /// Side by side, in another order.
    Shuffled,
    /// With gaps, in no order.
    Scattered,
}

use Layout::*;

#[derive(Clone, Copy, Debug)]
struct Case {
    count: usize,
    len: usize,
    on_host: Layout,
    on_gpu: Layout,
    is_pinned: bool,
    is_upload: bool,
    is_batch: bool,
}

impl Case {
    /// Every sort of host memory, direction and form, for `count` pieces of `len` bytes.
    fn all(
        count: usize,
        len: usize,
        on_host: Layout,
        on_gpu: Layout,
    ) -> impl Iterator<Item = Self> {
        (0..8).map(move |bits| Self {
            count,
            len,
            on_host,
            on_gpu,
            is_pinned: bits & 1 == 0,
            is_upload: bits & 2 == 0,
            is_batch: bits & 4 == 0,
        })
    }

    fn pieces(self) -> Vec<Piece> {
        let place = |layout, index: usize, step: usize| match layout {
            InOrder => index * self.len,
            Shuffled => index * step % self.count * self.len,
            Scattered => index * step % self.count * 3 * self.len,
        };
        let piece = |index| {
            let (host, gpu) = (
                place(self.on_host, index, 37),
                place(self.on_gpu, index, 59),
            );
            let (src, dst) = if self.is_upload {
                (host, gpu)
            } else {
                (gpu, host)
            };
            let len = self.len;
            Piece { src, dst, len }
        };
        (0..self.count).map(piece).collect()
    }
}

/// The two ends of a case. The source is random, and the destination is zeros.
struct Ends {
    case: Case,
    source: Vec<u8>,
    pinned: Pinned<[u8]>,
    pageable: Vec<u8>,
    on_gpu: Device<[u8]>,
}

impl Ends {
    fn new(queue: &Queue, case: Case) -> Self {
        println!("{case:?}");
        let source = random::bytes(1, 3 * case.count * case.len);
        let mut sides = [source.clone(), vec![0; source.len()]];
        sides.rotate_left(usize::from(!case.is_upload));
        let [pageable, on_gpu] = sides;
        let on_gpu = Device::from_slice(queue, &on_gpu).unwrap();
        queue.synchronize().unwrap();
        Self {
            case,
            source,
            pinned: pageable[..].into(),
            pageable,
            on_gpu,
        }
    }

    fn copy(&mut self, queue: &Queue) -> Result<()> {
        let (case, pieces, on_gpu) = (self.case, self.case.pieces(), &mut self.on_gpu);
        queue.scope(|scope| {
            let mut host = match case.is_pinned {
                true => self.pinned.view_mut(..),
                false => scope.lend_mut(&mut self.pageable),
            };
            let mut batch = queue.batch();
            match (case.is_batch, case.is_upload) {
                (false, true) => queue.copy_pieces(&host, on_gpu, &pieces)?,
                (false, false) => queue.copy_pieces(on_gpu, &mut host, &pieces)?,
                (true, true) => _ = batch.copy_pieces(host, on_gpu, &pieces),
                (true, false) => _ = batch.copy_pieces(on_gpu, host, &pieces),
            }
            Ok(batch.submit()?.wait()?)
        })?;
        queue.synchronize()
    }

    fn destination(&self, queue: &Queue) -> Vec<u8> {
        match (self.case.is_upload, self.case.is_pinned) {
            (true, _) => queue.download(&self.on_gpu).unwrap(),
            (false, true) => self.pinned.to_vec(),
            (false, false) => self.pageable.clone(),
        }
    }

    #[track_caller]
    fn assert_copied(&self, queue: &Queue) {
        let zeros = vec![0; self.source.len()];
        let expected = applied(&self.case.pieces(), &self.source, zeros);
        assert_same(&self.destination(queue), &expected);
    }

    /// Copies and checks. It gives the kernels, the blocks on the GPU and the DMAs that were used, and
    /// the path.
    fn count(&mut self, queue: &Queue) -> ([usize; 3], Option<Path>) {
        let counts = || {
            let calls = |name| sim::calls(name) as usize;
            let blocks = sim::usage(Memory::Device).total;
            [calls("cuLaunchKernel"), blocks, calls("cuMemcpyAsync")]
        };
        let before = counts();
        self.copy(queue).unwrap();
        let (after, path) = (counts(), queue.last_path());
        self.assert_copied(queue);
        ([0, 1, 2].map(|at| after[at] - before[at]), path)
    }
}

/// Each layout of the host and of the GPU, with the kernels that it takes and whether the CPU packs.
const WAYS: [(Layout, Layout, usize, bool); 6] = [
    (InOrder, Scattered, 1, false),
    (Shuffled, Scattered, 1, false),
    (Shuffled, InOrder, 1, false),
    (Scattered, InOrder, 0, true),
    (Scattered, Shuffled, 0, true),
    (Scattered, Scattered, 1, true),
];

/// Sets that fit in a slot, and that take a lane.
const SIZES: [(usize, usize); 2] = [(64, 1000), (640, 4 * KIB)];

#[test]
fn each_side_is_packed_where_it_lies_and_only_if_it_is_scattered() {
    with_kernels_watched(&[], |queue| {
        for (on_host, on_gpu, due, is_for_cpu) in WAYS {
            let cases = SIZES.map(|(count, len)| Case::all(count, len, on_host, on_gpu));
            for case in cases.into_iter().flatten() {
                let ([kernels, blocks, dmas], path) = Ends::new(&queue, case).count(&queue);
                assert_eq!((kernels, blocks), (due, due));
                match (case.is_pinned, is_for_cpu) {
                    (true, false) => assert_eq!((dmas, path), (1, Some(Path::Pinned))),
                    (true, true) => assert_eq!(path, Some(Path::Packed)),
                    (false, _) => assert_eq!(path, Some(Path::Pageable)),
                }
                // A staging thread takes 32 KiB at a time, at least.
                assert!(dmas <= (case.count * case.len).div_ceil(32 * KIB));
            }
        }
    });
}

#[test]
fn long_pieces_and_few_pieces_each_get_a_dma() {
    with_kernels_watched(&[], |queue| {
        for (count, len) in [(8, 100), (12, 512 * KIB)] {
            for case in Case::all(count, len, Scattered, Scattered).filter(|case| case.is_pinned) {
                let found = Ends::new(&queue, case).count(&queue);
                assert_eq!(found, ([0, 0, count], Some(Path::Pinned)));
            }
        }
    });
}

#[test]
fn a_gpu_that_is_short_of_room_packs_in_turns_and_a_full_one_copies_each_piece() {
    with_kernels_watched(&[("CUHEAP_DEVICE_LIMIT", "18M")], |queue| {
        // The ends take 15 MB of the limit. The turns end within pieces.
        for case in Case::all(1000, 5000, Scattered, Scattered) {
            let mut ends = Ends::new(&queue, case);
            assert_eq!(ends.count(&queue).0[..2], [3, 1]);

            drop(ends);
            let mut ends = Ends::new(&queue, case);
            let _filler = Device::<[u8]>::unwritten(&queue, 3 * MIB).unwrap();
            let ([kernels, blocks, dmas], path) = ends.count(&queue);
            assert!((kernels, blocks) == (0, 0) && dmas >= case.count);
            assert_eq!(path == Some(Path::Pinned), case.is_pinned);
        }
    });
}

#[test]
fn pieces_of_a_box_go_up_without_waiting_and_as_its_earlier_work_leaves_them() {
    with_gates(|queue| {
        for (count, len) in SIZES {
            let mut cases = Case::all(count, len, Scattered, Scattered);
            let mut ends = Ends::new(&queue, cases.next().unwrap());
            let earlier = Device::from_slice(&queue, &ends.source).unwrap();
            ends.pinned.fill(0);
            let gate = Gate::on(queue.stream());
            queue.copy_async(&earlier, &mut ends.pinned).unwrap();
            let pieces = ends.case.pieces();
            (queue.copy_pieces(&ends.pinned, &mut ends.on_gpu, &pieces)).unwrap();
            assert!(gate.is_shut());
            drop(gate);
            ends.pinned.fill(0);
            ends.assert_copied(&queue);
        }
    });
}

/// The manual's way to swap pages of a cudarc slice.
#[test]
fn a_slices_stream_runs_on_while_its_pages_cross_the_link_either_way() {
    with_gates(|queue| {
        let other = queue.sibling().unwrap();
        for origin in Origin::ALL {
            for (count, len) in SIZES {
                println!("on {origin:?}");
                let mut cases = Case::all(count, len, InOrder, Scattered);
                let (back, out) = (
                    cases.next().unwrap().pieces(),
                    cases.nth(1).unwrap().pieces(),
                );
                let (program, bytes) = (origin.queue(), random::bytes(2, 3 * count * len));
                let mut cache = program.upload(&bytes).unwrap();
                let mut saved = Pinned::<[u8]>::zeroed(count * len);
                let [mut arrived, mut unused] =
                    [saved.len(), 1].map(|len| Device::<[u8]>::zeroed(&queue, len).unwrap());

                // No byte can cross the link while this upload holds the host's end.
                let gate = Gate::on(other.stream());
                other.copy_async(&saved.view(..1), &mut unused).unwrap();
                let mut batch = queue.batch();
                batch.copy_pieces(&cache, &mut saved, out);
                batch.submit().unwrap();
                let upload = queue.copy_async(&saved, &mut arrived).unwrap();
                program.stream().memset_zeros(&mut cache).unwrap();
                program.synchronize().unwrap();
                assert!(gate.is_shut());
                drop(gate);

                pollster::block_on(upload).unwrap();
                queue.copy_pieces(&arrived, &mut cache, &back).unwrap();
                let expected = applied(&back, &saved, vec![0; bytes.len()]);
                assert_same(&program.download(&cache).unwrap(), &expected);
                assert!(
                    back.iter()
                        .all(|piece| saved[piece.src..][..len] == bytes[piece.dst..][..len])
                );
            }
        }
    });
}

/// Sixteen pieces of 100 bytes, with a gap after each on both sides.
fn few_scattered() -> Vec<Piece> {
    let piece = |at| Piece {
        src: at,
        dst: at,
        len: 100,
    };
    (0..3200).step_by(200).map(piece).collect()
}

#[test]
fn a_tracked_stream_s_kernel_comes_after_pieces_for_a_slice_of_an_untracked_context() {
    alone_with(&[], || {
        let own = cudarc::driver::CudaContext::new(0)
            .unwrap()
            .default_stream();
        let mut slice = own.alloc_zeros::<u32>(3200).unwrap();
        // The packing kernel is loaded only while the default stream is idle.
        own.synchronize().unwrap();
        let [copier, launcher] = [(); 2].map(|()| Queue::open(0).unwrap());
        let source = Pinned::from_slice(&[5u32; 3200]);
        let add = kernels::load(launcher.context(), "add_u32");
        cuheap_test::stall(copier.stream(), std::time::Duration::from_millis(300));
        (copier.copy_pieces(&source, &mut slice, &few_scattered())).unwrap();
        // Only the launch builder waits for the events of such a slice.
        let mut launch = launcher.stream().launch_builder(&add);
        launch.arg(&3200u64).arg(&1u32).arg(&mut slice);
        // SAFETY: the arguments are the kernel's.
        unsafe { launch.launch(LaunchConfig::for_num_elems(3200)) }.unwrap();
        launcher.synchronize().unwrap();
        assert_all(&copier.download(&slice).unwrap()[..100], 6);
    });
}

#[test]
fn the_cpu_packs_no_upload_from_write_combined_memory() {
    let queue = queue();
    // SAFETY: it is filled before it is read.
    let mut source = unsafe { queue.context().alloc_pinned::<u8>(3200) }.unwrap();
    source.as_mut_slice().unwrap().fill(5);
    let mut on_gpu = Device::<[u8]>::zeroed(&queue, 1600).unwrap();
    let mut pieces = few_scattered();
    pieces.iter_mut().for_each(|piece| piece.dst /= 2);
    queue.copy_pieces(&source, &mut on_gpu, &pieces).unwrap();
    assert_eq!(queue.last_path(), Some(Path::PinnedElsewhere));
    assert_all(&queue.download(&on_gpu).unwrap(), 5);
}
