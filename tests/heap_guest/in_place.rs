//! Pinning a buffer that the program already has.

use std::io::Write;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::Duration;

use cuheap::{ErrorKind, Kind, Pinned, PinnedInPlace, Queue, Route, kind_of};
use cuheap_support::{isolated, kernels, on_simulator, random, sim};

use crate::forking::forked;
use crate::{MIB, counters};

#[test]
fn a_vector_is_pinned_copied_by_dma_and_given_back() {
    isolated(&[], || {
        let data = random::floats(1, 3 * MIB);
        let start = data.as_ptr();
        let mut pinned = PinnedInPlace::new(data).unwrap();
        assert_eq!((pinned.as_ptr(), kind_of(start)), (start, Kind::Pinned));
        assert_eq!(counters(Kind::Pinned).reserved, 12 * MIB);
        let queue = Queue::open(0).unwrap();
        let on_gpu = queue.upload(&pinned).unwrap();
        // SAFETY: no work uses the buffer, which has this length.
        unsafe { pinned.as_mut_ptr().write_bytes(0, pinned.len()) };
        queue.copy(&on_gpu, &mut pinned).unwrap();
        assert_eq!(cuheap::stats().transfers(Route::Direct).bytes, 24 << 20);
        let data = pinned.into_inner();
        assert_eq!((data.as_ptr(), kind_of(start)), (start, Kind::Plain));
        assert!(data == random::floats(1, 3 * MIB));
        assert_eq!(counters(Kind::Pinned).reserved, 0);
    });
}

#[test]
fn a_read_only_mapping_is_pinned() {
    let (bytes, mut file) = (
        random::bytes(2, MIB),
        tempfile::tempfile_in("/dev/shm").unwrap(),
    );
    file.write_all(&bytes).unwrap();
    // SAFETY: nothing else has the file.
    let pinned = PinnedInPlace::read_only(unsafe { memmap2::Mmap::map(&file) }.unwrap()).unwrap();
    assert_eq!(kind_of(pinned.as_ptr()), Kind::Pinned);
    let queue = Queue::open(0).unwrap();
    let back: Vec<u8> = queue.download(&queue.upload(&*pinned).unwrap()).unwrap();
    assert!(back == bytes);
}

#[test]
fn a_refusal_gives_the_buffer_back() {
    isolated(&[("CUHEAP_PINNED_LIMIT", "3M")], || {
        let refused = PinnedInPlace::new(vec![7u8; 4 * MIB]).unwrap_err();
        assert_eq!(refused.error.kind(), ErrorKind::LimitReached);
        assert!(refused.buffer == vec![7u8; 4 * MIB]);

        let shared: Arc<[u8]> = vec![1; MIB].into();
        let first = PinnedInPlace::read_only(shared.clone()).unwrap();
        let second = PinnedInPlace::read_only(shared.clone()).unwrap_err();
        assert!(second.to_string().contains("pinned already"), "{second}");
        assert_eq!(kind_of(shared.as_ptr()), Kind::Pinned);
        drop(first.into_inner());
        assert_eq!(
            (kind_of(shared.as_ptr()), counters(Kind::Pinned).reserved),
            (Kind::Plain, 0)
        );
    });
}

#[test]
fn a_buffer_that_needs_no_pinning_is_accepted() {
    assert!(PinnedInPlace::new(Vec::<u32>::new()).unwrap().is_empty());
    let already = PinnedInPlace::new(Pinned::<[u32]>::zeroed(1000)).unwrap();
    assert_eq!(kind_of(already.into_inner().as_ptr()), Kind::Pinned);
}

#[test]
fn a_buffer_that_is_inline_and_changes_its_answer_stays_pinned() {
    struct Shifty([u8; 4096], usize);
    impl Deref for Shifty {
        type Target = [u8];
        fn deref(&self) -> &[u8] {
            &self.0[..self.1]
        }
    }
    impl DerefMut for Shifty {
        fn deref_mut(&mut self) -> &mut [u8] {
            self.1 += 100;
            &mut self.0[..self.1]
        }
    }
    let mut moved = Box::new(PinnedInPlace::new(Shifty([0; 4096], 0)).unwrap());
    // SAFETY: the buffer has 100 bytes, which no work uses.
    unsafe { moved.as_mut_ptr().write_bytes(1, 100) };
    let last = moved.as_ptr().wrapping_add(99);
    assert_eq!((moved.len(), kind_of(last)), (100, Kind::Pinned));
    assert_eq!(*moved.into_inner(), [1; 100]);
}

#[test]
fn idle_pinned_memory_makes_room_for_a_buffer() {
    isolated(&[("CUHEAP_PINNED_LIMIT", "64M")], || {
        assert_eq!(Pinned::<[u8]>::uninit(60 * MIB).kind(), Kind::Pinned);
        let pinned = PinnedInPlace::new(vec![1u8; 32 * MIB]).unwrap();
        assert_eq!(kind_of(pinned.as_ptr()), Kind::Pinned);
    });
}

#[test]
fn a_buffer_is_not_freed_while_the_driver_has_it_pinned() {
    isolated(&[("CUHEAP_SIM", "1")], || {
        let shared: Arc<[u8]> = vec![1; MIB].into();
        let state = || {
            (
                Arc::strong_count(&shared),
                sim::pinned_bytes(),
                counters(Kind::Pinned).reserved,
            )
        };
        let pinned = PinnedInPlace::read_only(shared.clone()).unwrap();
        // What the driver answers in a stream callback.
        let refuse = || sim::fail_nth_call_to("cuMemHostUnregister", 1, 800);
        let fault = refuse();
        let failed = pinned.unpin().unwrap_err();
        drop(fault);
        assert_eq!(failed.error.kind(), ErrorKind::Driver(800));
        assert_eq!(kind_of(shared.as_ptr()), Kind::Pinned);

        let _fault = refuse();
        let into_inner = std::panic::AssertUnwindSafe(|| failed.buffer.into_inner());
        assert!(std::panic::catch_unwind(into_inner).is_err());
        assert_eq!(state(), (2, MIB, MIB));
        cuheap::trim();
        assert_eq!(state(), (1, 0, 0));
    });
}

#[test]
fn the_same_bytes_can_be_pinned_again_after_a_drop() {
    static BYTES: [u8; MIB] = [3; MIB];
    isolated(&[], || {
        for part in [&BYTES[..], &BYTES[..], &BYTES[100..5000], &BYTES[..]] {
            let pinned = PinnedInPlace::read_only(part).unwrap();
            assert_eq!((kind_of(pinned.as_ptr()), pinned[9]), (Kind::Pinned, 3));
            assert_eq!(counters(Kind::Pinned).reserved, part.len());
        }
        // The second took over the first's registration.
        assert_eq!(counters(Kind::Pinned).driver_calls, 5);
    });
}

#[test]
fn dropped_buffers_go_at_the_limit() {
    isolated(&[("CUHEAP_PINNED_LIMIT", "16M")], || {
        for _ in 0..10 {
            drop(PinnedInPlace::new(vec![1u8; 6 * MIB]).unwrap());
        }
        assert_eq!(Pinned::<[u8]>::uninit(15 * MIB).kind(), Kind::Pinned);
    });
}

#[test]
fn unpinning_waits_for_copies_through_other_clones() {
    isolated(&[], || {
        let shared: Arc<[u8]> = random::bytes(3, 4 * MIB).into();
        let queue = Queue::open(0).unwrap();
        let pieces = (0..64).map(|index| cuheap::Piece {
            src: index << 16,
            dst: index << 16,
            len: 1 << 16,
        });
        let pieces: Vec<_> = pieces.collect();
        let mut on_gpu = cuheap::Device::<[u8]>::zeroed(&queue, shared.len()).unwrap();
        std::thread::scope(|threads| {
            let copier = threads.spawn(|| {
                for _ in 0..50 {
                    kernels::stall(queue.stream(), Duration::from_millis(1));
                    queue.copy_pieces(&shared, &mut on_gpu, &pieces).unwrap();
                }
            });
            while !copier.is_finished() {
                let pinned = PinnedInPlace::read_only(shared.clone()).unwrap();
                std::thread::sleep(Duration::from_millis(1));
                drop(pinned.into_inner());
            }
        });
        let back: Vec<u8> = queue.download(&on_gpu).unwrap();
        assert!(back == *shared && (!on_simulator() || sim::violations() == 0));
    });
}

#[test]
fn a_buffer_is_pinned_anew_where_a_fork_could_take_its_pages() {
    // A driver that does not give its version counts as an old one.
    isolated(&[("CUHEAP_SIM_HIDE", "cuDriverGetVersion")], || {
        let pinned = PinnedInPlace::new(vec![5u8; MIB]).unwrap();
        let _left_alone = PinnedInPlace::read_only(vec![6u8; MIB]).unwrap();
        let start = pinned.as_ptr();
        // SAFETY: the child has its own copy of the buffer.
        forked(|| unsafe { *start } == 5, || ());
        let calls = ["cuMemHostUnregister", "cuMemHostRegister"].map(sim::calls);
        assert_eq!((calls, kind_of(start)), ([1, 3], Kind::Pinned));
        assert!(pinned.into_inner() == vec![5u8; MIB]);
        assert_eq!(sim::pinned_bytes(), MIB);
    });
}
