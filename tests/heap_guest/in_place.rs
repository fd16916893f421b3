//! Pinning a buffer that the program already has.

use std::io::Write;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use cuheap::{ErrorKind, Kind, Pinned, PinnedInPlace, Queue, Route, kind_of};
use cuheap_support::{isolated, random, sim};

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
        pinned.fill(0.0);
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
        drop(first);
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
    moved.fill(1);
    assert_eq!((moved.len(), kind_of(&moved[99])), (100, Kind::Pinned));
    assert_eq!(*moved.into_inner(), [1; 100]);
}

#[test]
fn idle_pinned_memory_makes_room_for_a_buffer() {
    isolated(&[("CUHEAP_PINNED_LIMIT", "64M")], || {
        drop(Pinned::<[u8]>::try_uninit(60 * MIB).unwrap());
        let pinned = PinnedInPlace::new(vec![1u8; 32 * MIB]).unwrap();
        assert_eq!(kind_of(pinned.as_ptr()), Kind::Pinned);
    });
}

#[test]
fn a_buffer_is_not_freed_while_the_driver_has_it_pinned() {
    isolated(&[("CUHEAP_SIM", "1")], || {
        let shared: Arc<[u8]> = vec![1; MIB].into();
        let pinned = PinnedInPlace::read_only(shared.clone()).unwrap();
        // What the driver answers in a stream callback.
        let _fault = sim::fail_nth_call_to("cuMemHostUnregister", 1, 800);
        drop(pinned);
        while Arc::strong_count(&shared) > 1 {
            std::thread::yield_now();
        }
        assert_eq!(
            (sim::pinned_bytes(), counters(Kind::Pinned).reserved),
            (0, 0)
        );
    });
}
