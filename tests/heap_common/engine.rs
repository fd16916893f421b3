//! The engine, through `GlobalAlloc`, under every policy.

use std::alloc::{GlobalAlloc, Layout};
use std::cell::RefCell;
use std::hint::black_box;
use std::sync::mpsc;
use std::thread;

use cuheap::{Kind, kind_of, lookup, trim, validate_heap};
use cuheap_support::isolated;

use super::model::{Global, play_on_threads};
use super::{
    MIB, PINNED, PLAIN, counters, eventually, filled, holds_only, policies, resident, with,
};
use crate::HEAP;

fn live() -> usize {
    Kind::ALL.map(|kind| counters(kind).live).iter().sum()
}

#[test]
fn random_sequences_match_a_model() {
    for (variables, kind) in policies() {
        let every_block = (variables != PINNED).then_some(kind);
        isolated(variables, || play_on_threads(&Global(&HEAP), every_block));
    }
}

#[test]
fn the_validator_sees_a_double_free() {
    isolated(PLAIN, || {
        let layout = Layout::new::<[u8; 20_000]>();
        // SAFETY: this is wrong on purpose; nothing of this size is allocated afterwards.
        unsafe {
            let block = HEAP.alloc(layout);
            HEAP.dealloc(block, layout);
            HEAP.dealloc(block, layout);
        }
        assert!(validate_heap().unwrap_err().contains("freed twice"));
    });
}

#[test]
fn blocks_below_the_minimum_size_stay_plain() {
    for (text, least) in [("", 64 << 10), ("1000", 1000), ("3M", 3 * MIB)] {
        isolated(&with(PINNED, &[("CUHEAP_MIN_SIZE", text)]), || {
            for _ in 0..100 {
                let (mut below, at) = (filled(least - 1, 1), filled(least, 2));
                assert_eq!(kind_of(below.as_ptr()), Kind::Plain);
                assert_eq!(kind_of(at.as_ptr()), Kind::Pinned);
                below.reserve_exact(1);
                assert_eq!(kind_of(below.as_ptr()), Kind::Pinned);
            }
        });
    }
}

#[test]
fn lookup_knows_only_our_live_memory() {
    isolated(PLAIN, || {
        assert_eq!(lookup(&0), None);
        assert_eq!(lookup(std::ptr::null::<u8>()), None);
        assert_eq!(lookup(usize::MAX as *const u8), None);
        for size in [MIB, 300 * MIB] {
            let block = black_box(Vec::<u8>::with_capacity(size));
            let last = block.as_ptr().wrapping_add(size - 1);
            assert_eq!(lookup(last).unwrap().device_address(), None);
            drop(block);
            assert_eq!(lookup(last), None);
        }
    });
}

#[test]
fn a_large_block_grows_and_shrinks_where_it_lies() {
    isolated(PLAIN, || {
        let mut block = filled(20 * MIB, 7);
        let start = block.as_ptr();
        block.reserve_exact(60 * MIB);
        assert_eq!(block.as_ptr(), start);
        block.truncate(MIB);
        block.shrink_to_fit();
        assert_eq!(
            (block.as_ptr(), lookup(start).unwrap().size()),
            (start, MIB)
        );
        assert!(holds_only(&block, 7));
    });
}

#[test]
fn a_doubling_pinned_block_is_copied_only_while_it_is_short() {
    isolated(PINNED, || {
        let bytes_copied = || {
            let (mut block, mut copied) = (black_box(Vec::<u8>::with_capacity(MIB / 8)), 0);
            while block.capacity() < 32 * MIB {
                let (start, len) = (block.as_ptr(), block.capacity());
                black_box(&mut block).reserve_exact(2 * len);
                copied += if block.as_ptr() == start { 0 } else { len };
            }
            copied
        };
        // The first round pins the segments.
        bytes_copied();
        assert!(bytes_copied() <= 4 * MIB);
    });
}

#[test]
fn zeroed_memory_is_not_touched() {
    isolated(PLAIN, || {
        let before = resident();
        for _ in 0..3 {
            let mut sparse = black_box(vec![0u8; 2048 * MIB]);
            assert_eq!(
                std::mem::replace(&mut black_box(&mut sparse)[1000 * MIB], 1),
                0
            );
            assert!(resident() < before + 16 * MIB);
        }
    });
}

#[test]
fn a_size_that_cannot_be_had_is_refused() {
    for (variables, _) in policies() {
        isolated(variables, || {
            let mut kept = filled(MIB, 3);
            for size in [1 << 47, isize::MAX as usize - MIB] {
                assert!(Vec::<u8>::new().try_reserve_exact(size).is_err());
                assert!(kept.try_reserve_exact(size).is_err());
            }
            let misaligned = Layout::from_size_align(1, 1 << 62).unwrap();
            // SAFETY: the size is not 0.
            assert!(unsafe { HEAP.alloc(misaligned) }.is_null());
            assert!(holds_only(&kept, 3));
            validate_heap().unwrap();
        });
    }
}

#[test]
fn it_works_in_a_tight_address_space() {
    isolated(PLAIN, || {
        let statm = std::fs::read_to_string("/proc/self/statm").unwrap();
        let mapped: usize = statm.split(' ').next().unwrap().parse().unwrap();
        let most = (mapped * 4096 + 304 * MIB) as u64;
        let limit = libc::rlimit {
            rlim_cur: most,
            rlim_max: most,
        };
        // SAFETY: `limit` is valid for reading.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_AS, &limit) }, 0);
        let block = |size| black_box(Vec::<u8>::with_capacity(size));
        drop((0..30).map(|_| block(10 * MIB)).collect::<Vec<_>>());
        drop(block(200 * MIB));
    });
}

#[test]
fn blocks_freed_by_another_thread_are_used_again() {
    for (variables, _) in policies() {
        isolated(variables, || {
            let (sender, receiver) = mpsc::sync_channel::<Vec<Vec<u8>>>(4);
            let consumer = thread::spawn(move || {
                receiver
                    .iter()
                    .flatten()
                    .filter(|block| holds_only(block, 5))
                    .count()
            });
            for _ in 0..400 {
                sender
                    .send((1..=500).map(|index| filled(index * 3, 5)).collect())
                    .unwrap();
            }
            drop(sender);
            assert_eq!(consumer.join().unwrap(), 200_000);
            let peak: usize = Kind::ALL.map(|kind| counters(kind).peak).iter().sum();
            assert!(peak < 24 * MIB, "{}", cuheap::stats());
        });
    }
}

#[test]
fn threads_that_end_leave_nothing_behind() {
    struct Busy(Vec<Vec<u8>>);
    impl Drop for Busy {
        fn drop(&mut self) {
            self.0
                .extend([100, 5000, 200_000].map(|len| filled(len, 1)));
        }
    }
    thread_local!(static KEPT: RefCell<Busy> = const { RefCell::new(Busy(Vec::new())) });
    // It sets itself again, so that it runs after the heap has seen the thread end.
    unsafe extern "C" fn late(key: *mut libc::c_void) {
        drop(Busy(Vec::new()));
        // SAFETY: the value is the key, plus one.
        unsafe { libc::pthread_setspecific(key as u32 - 1, key) };
    }
    for (variables, _) in policies() {
        isolated(variables, || {
            let mut key = 0;
            // SAFETY: `key` is valid for writing.
            unsafe { libc::pthread_key_create(&mut key, Some(late)) };
            let run = |count| {
                for _ in 0..count {
                    let body = move || {
                        KEPT.with_borrow_mut(|kept| {
                            kept.0.extend((1..200).map(|len| filled(len * 50, 2)))
                        });
                        // SAFETY: the key is valid.
                        unsafe { libc::pthread_setspecific(key, (key as usize + 1) as *const _) };
                    };
                    for thread in [(); 4].map(|()| thread::spawn(body)) {
                        thread.join().unwrap();
                    }
                }
                trim();
                (live(), resident())
            };
            let (before, after) = (run(5), run(200));
            // Less than a byte for each of the 800 threads; the harness's own may allocate a little.
            assert!(after.0 < before.0 + 800, "{before:?} {after:?}");
            assert!(after.1 < before.1 + 12 * MIB, "{before:?} {after:?}");
            validate_heap().unwrap();
        });
    }
}

#[test]
fn the_counters_follow_blocks() {
    for (variables, kind) in policies() {
        isolated(variables, || {
            let before = counters(kind).live;
            let block = filled(40 * MIB, 1);
            let during = counters(kind);
            drop(block);
            let after = counters(kind);
            // The harness's own thread may allocate a little meanwhile.
            assert!(
                during.live.abs_diff(before + 40 * MIB) < 4096
                    && after.live.abs_diff(before) < 4096
            );
            assert!(during.reserved >= during.live && after.peak >= during.live);
            assert_eq!(
                during.driver_calls > 0,
                crate::DRIVER_VISIBLE && kind != Kind::Plain
            );
        });
    }
}

#[test]
fn idle_plain_memory_goes_back_by_itself() {
    isolated(PLAIN, || {
        let before = resident();
        let small: Vec<_> = (0..200_000).map(|_| filled(500, 1)).collect();
        let large = filled(100 * MIB, 1);
        assert!(resident() > before + 190 * MIB);
        drop((small, large));
        eventually(|| resident() < before + 16 * MIB);
    });
}

#[test]
fn idle_registered_memory_waits_for_trim() {
    isolated(PINNED, || {
        let (registered, unused) = (filled(100 * MIB, 1), filled(200 * MIB, 1));
        assert_eq!(kind_of(registered.as_ptr()), Kind::Pinned);
        let calls = counters(Kind::Pinned).driver_calls;
        drop((registered, unused));
        // A twin that the driver never saw goes back by itself.
        match crate::DRIVER_VISIBLE {
            true => thread::sleep(std::time::Duration::from_secs(8)),
            false => eventually(|| counters(Kind::Pinned).reserved < 200 * MIB),
        }
        assert!(counters(Kind::Pinned).reserved >= 100 * MIB);
        assert_eq!(counters(Kind::Pinned).driver_calls, calls);
        trim();
        assert!(counters(Kind::Pinned).reserved < 10 * MIB);
    });
}

#[test]
fn trim_returns_a_pinned_gibibyte() {
    isolated(PINNED, || {
        assert_eq!(kind_of(filled(MIB, 1).as_ptr()), Kind::Pinned);
        trim();
        let (pinned, memory) = (counters(Kind::Pinned).reserved, resident());
        let block = filled(1024 * MIB, 1);
        assert_eq!(kind_of(block.as_ptr()), Kind::Pinned);
        drop(block);
        // A small block that comes next must not keep the large one's segment.
        let _tenant = filled(MIB, 1);
        trim();
        assert!(counters(Kind::Pinned).reserved <= pinned + 32 * MIB);
        assert!(resident() < memory + 64 * MIB);
    });
}

#[test]
fn large_pinned_blocks_are_not_rounded_up() {
    for (count, size) in [(4, 130 * MIB + 1), (40, 9 * MIB), (100, 3 * MIB)] {
        isolated(PINNED, || {
            let before = counters(Kind::Pinned).reserved;
            let _blocks: Vec<_> = (0..count)
                .map(|_| black_box(Vec::<u8>::with_capacity(size)))
                .collect();
            let held = counters(Kind::Pinned).reserved - before;
            assert!(
                held.abs_diff(count * size) <= count * size * 3 / 100,
                "{held}"
            );
        });
    }
}
