//! Ordinary programs hold about what they would on glibc.

use std::collections::VecDeque;
use std::hint::black_box;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Barrier, mpsc};
use std::{iter, thread};

use cuheap::{Device, Kind, PinnedAlloc, Queue, kind_of, trim, validate_heap};
use cuheap_support::{isolated, skip};
use fastrand::Rng;

use crate::common::{MIB, PINNED, PLAIN, counters, eventually, filled, holds_only};
use crate::memory::{Growth, allowed, has_usual_huge_pages, is_marked_huge, status};

const THREADS: usize = 200;

/// Written blocks from 16 bytes up to `most`, which come to `total` bytes.
fn blocks(seed: usize, most: usize, mut total: usize) -> impl Iterator<Item = Vec<u8>> {
    let mut random = Rng::with_seed(seed as u64);
    iter::from_fn(move || {
        let floor = 1 << random.u32(4..most.ilog2());
        let size = random.usize(floor..2 * floor).min(total);
        total -= size;
        (size > 0).then(|| filled(size, seed as u8 | 1))
    })
}

/// Runs `look` while many threads sleep, each holding what `work` gave it.
fn beside_sleepers<T: 'static>(work: fn(usize) -> T, look: impl FnOnce()) {
    static READY: Barrier = Barrier::new(THREADS + 1);
    for seed in 0..THREADS {
        thread::spawn(move || {
            let _held = black_box(work(seed));
            READY.wait();
            loop {
                thread::park();
            }
        });
    }
    READY.wait();
    look();
}

/// Binds this thread, and the main one that stands for the process.
fn keep_to_two_cpus() {
    // SAFETY: an all-zero set is valid, and the calls are given its size.
    unsafe {
        let [mut all, mut two] = [std::mem::zeroed(); 2];
        libc::sched_getaffinity(0, size_of_val(&all), &mut all);
        let cpus = (0..libc::CPU_SETSIZE as usize).filter(|&cpu| libc::CPU_ISSET(cpu, &all));
        cpus.take(2).for_each(|cpu| libc::CPU_SET(cpu, &mut two));
        for thread in [0, libc::getpid()] {
            assert_eq!(libc::sched_setaffinity(thread, size_of_val(&two), &two), 0);
        }
    }
}

fn roomy(capacity: usize) -> Vec<u8> {
    let mut buffer = Vec::with_capacity(capacity);
    buffer.resize(200, 1);
    black_box(buffer)
}

fn sparse_zeros() -> Vec<u8> {
    let (mut zeros, mut random) = (filled(1024 * MIB, 0), Rng::with_seed(0));
    (0..1000).for_each(|_| zeros[random.usize(..1024 * MIB)] = 1);
    black_box(zeros)
}

#[test]
fn pages_that_are_not_touched_cost_nothing() {
    // With no GPU in use, the pinned policy costs no more.
    for variables in [PLAIN, PINNED] {
        isolated(variables, || {
            let growth = Growth::from_now();
            let _zeros = sparse_zeros();
            let _buffers = Vec::from_iter(iter::repeat_n(MIB, 1000).map(roomy));
            let _larger = Vec::from_iter(iter::repeat_n(5 * MIB, 100).map(roomy));
            growth.assert_near(9 * MIB);
        });
    }
}

#[test]
fn twins_of_short_blocks_cost_only_what_is_touched_beside_a_gpu_too() {
    isolated(PINNED, || {
        let (_queue, growth) = (Queue::open(0).unwrap(), Growth::from_now());
        let buffers = Vec::from_iter(iter::repeat_n(MIB, 500).map(roomy));
        growth.assert_near(2 * MIB);
        assert_eq!(kind_of(buffers[0].as_ptr()), Kind::Pinned);
        assert!(holds_only(&buffers[0], 1));
    });
}

#[test]
fn roomy_buffers_get_few_huge_pages_for_following_full_ones() {
    isolated(PLAIN, || {
        let growth = Growth::from_now();
        (0..4).for_each(|_| drop(filled(16 * MIB, 1)));
        let _full = [(); 4].map(|()| filled(16 * MIB, 1));
        let _buffers = Vec::from_iter(iter::repeat_n(4 * MIB, 500).map(roomy));
        growth.assert_near(66 * MIB);
    });
}

#[test]
fn a_block_that_follows_a_full_one_starts_on_huge_pages() {
    for is_full in [true, false] {
        isolated(PLAIN, || {
            if !has_usual_huge_pages() {
                return skip("needs huge pages of 2 MiB");
            }
            let mut first = roomy(20 * MIB);
            black_box(&mut first).resize(if is_full { 20 * MIB } else { MIB }, 1);
            let second = roomy(20 * MIB);
            assert_eq!(
                is_marked_huge(second.as_ptr().wrapping_add(10 * MIB)),
                is_full
            );
        });
    }
}

#[test]
fn a_sparse_vector_gets_none_of_the_pages_of_a_dense_one() {
    isolated(PLAIN, || {
        let growth = Growth::from_now();
        drop(filled(1024 * MIB, 1));
        let _zeros = sparse_zeros();
        growth.assert_near(4 * MIB);
    });
}

#[test]
fn dense_memory_is_on_huge_pages_until_it_is_given_back() {
    isolated(PLAIN, || {
        if !has_usual_huge_pages() {
            return skip("needs huge pages of 2 MiB");
        }
        let middle = |block: &[u8]| &raw const block[block.len() / 2];
        let first = filled(20 * MIB, 1);
        assert!(!is_marked_huge(middle(&first)));
        drop(first);
        let recycled = filled(20 * MIB, 1);
        let (address, _above) = (middle(&recycled), filled(MIB, 1));
        assert!(is_marked_huge(address));
        drop(recycled);
        trim();
        // Or the kernel would fill it in again.
        assert!(!is_marked_huge(address));

        let small = Vec::from_iter((0..200_000).map(|_| filled(200, 1)));
        assert!(is_marked_huge(small[190_000].as_ptr()));
    });
}

#[test]
fn a_download_goes_to_huge_pages() {
    isolated(PLAIN, || {
        if !has_usual_huge_pages() {
            return skip("needs huge pages of 2 MiB");
        }
        let queue = Queue::open(0).unwrap();
        let on_gpu = Device::<[u8]>::zeroed(&queue, 32 * MIB).unwrap();
        let mut existing = filled(32 * MIB, 0);
        queue.copy(&on_gpu, &mut existing[..]).unwrap();
        for block in [existing, queue.download(&on_gpu).unwrap()] {
            assert!(is_marked_huge(&block[16 * MIB]));
        }
    });
}

#[test]
fn many_threads_that_hold_little_cost_little() {
    isolated(PLAIN, || {
        let growth = Growth::from_now();
        let hold = |seed| Vec::from_iter(blocks(seed, 4096, 8 * MIB / THREADS));
        beside_sleepers(hold, || growth.assert_near(11 * MIB));
    });
}

#[test]
fn what_sleeping_threads_have_freed_comes_back() {
    for trims in [true, false] {
        isolated(PLAIN, || {
            let growth = Growth::from_now();
            let burst = |seed| drop(Vec::from_iter(blocks(seed, 64 << 10, 2 * MIB)));
            beside_sleepers(burst, || {
                match trims {
                    true => trim(),
                    false => eventually(|| growth.is_near(8 * MIB)),
                }
                growth.assert_near(8 * MIB);
            });
        });
    }
}

#[test]
fn no_block_is_handed_out_twice_while_caches_are_collected() {
    isolated(PLAIN, || {
        static DONE: AtomicBool = AtomicBool::new(false);
        let churn = |tag: u8| {
            let (mut random, mut live) = (Rng::with_seed(tag.into()), Vec::new());
            while !DONE.load(Relaxed) {
                live.extend((0..random.usize(..40)).map(|_| filled(random.usize(1..64), tag)));
                assert!(live.iter().all(|block| holds_only(block, tag)));
                live.truncate(random.usize(..20));
            }
        };
        let threads = [1, 2, 3].map(|tag| thread::spawn(move || churn(tag)));
        for _ in 0..3000 {
            trim();
            thread::sleep(std::time::Duration::from_micros(50));
        }
        DONE.store(true, Relaxed);
        (threads.into_iter()).for_each(|thread| thread.join().unwrap());
        trim();
        validate_heap().unwrap();
    });
}

#[test]
fn a_thread_that_only_frees_keeps_up_with_many_producers() {
    isolated(PLAIN, || {
        keep_to_two_cpus();
        let (before, (sender, receiver)) = (status("VmRSS"), mpsc::sync_channel(64));
        for (seed, sender) in iter::repeat_n(sender, 16).enumerate() {
            let send = move |block| sender.send(block).unwrap();
            thread::spawn(move || blocks(seed, 64 << 10, 64 * MIB).for_each(send));
        }
        let (mut window, mut live) = (VecDeque::with_capacity(20_000), 0);
        for block in receiver {
            live += block.len();
            window.push_back(block);
            while live > 57 * MIB {
                live -= window.pop_front().unwrap().len();
            }
        }
        let peak = status("VmHWM") - before;
        assert!(peak <= allowed(124 * MIB), "{} MiB", peak / MIB);
    });
}

#[test]
fn growing_vectors_are_not_held_twice() {
    // A second vector is in the first one's way.
    for (variables, count) in [(PLAIN, 1), (PLAIN, 2), (PINNED, 1)] {
        isolated(variables, || {
            let (before, mut vectors) = (status("VmRSS"), vec![Vec::new(); count]);
            for step in 0..270 * 256 {
                for vector in black_box(&mut vectors) {
                    vector.extend_from_slice(&[(step % 3) as u8; 4096]);
                }
            }
            let peak = status("VmHWM") - before;
            assert!(peak <= allowed(count * 270 * MIB), "{} MiB", peak / MIB);
            for (step, piece) in vectors.iter().flat_map(|it| it.chunks(4096).enumerate()) {
                assert!(holds_only(piece, (step % 3) as u8));
            }
        });
    }
}

#[test]
fn shrunk_vectors_strand_no_segment() {
    use cuheap::allocator_api2::alloc::{Allocator, Global};
    use cuheap::allocator_api2::vec::Vec as VecIn;
    fn shrunk<A: Allocator + Copy>(allocator: A) -> [VecIn<u8, A>; 30] {
        [(); 30].map(|()| {
            let mut vector = VecIn::with_capacity_in(64 * MIB, allocator);
            vector.resize(100_000, 7);
            black_box(&mut vector).shrink_to_fit();
            assert!(holds_only(&vector, 7));
            vector
        })
    }
    for variables in [PLAIN, PINNED] {
        isolated(variables, || {
            let (_queue, growth) = (Queue::open(0).unwrap(), Growth::from_now());
            let _vectors = shrunk(Global);
            growth.assert_near(3 * MIB);
        });
    }
    isolated(PLAIN, || {
        let (_queue, growth) = (Queue::open(0).unwrap(), Growth::from_now());
        let _vectors = shrunk(PinnedAlloc);
        growth.assert_near(3 * MIB);
        // The empty segment goes back with no call of `trim`.
        eventually(|| counters(Kind::Pinned).reserved <= 8 * MIB);
    });
}

#[test]
fn a_copy_pins_no_segment_that_was_made_for_a_much_longer_block() {
    // The first block that is ever copied may share a segment of up to 64 MiB.
    for (is_first, temporary, copied) in [(true, 256, 40), (false, 60, 9), (false, 30, 2)] {
        isolated(PINNED, || {
            let _queue = Queue::open(0).unwrap();
            let pinned =
                |len| Some(filled(len, 1)).filter(|it| kind_of(it.as_ptr()) == Kind::Pinned);
            let _earlier = (!is_first).then(|| pinned(2 * MIB).unwrap());
            drop(black_box(Vec::<u8>::with_capacity(temporary * MIB)));
            let _block = pinned(copied * MIB).unwrap();
            eventually(|| counters(Kind::Pinned).reserved <= (copied + 8) * MIB);
        });
    }
}

/// This is what a data limit counts, and the most that a core dump holds or `mlockall` faults in.
#[test]
fn little_more_is_mapped_than_is_used() {
    isolated(PLAIN, || {
        assert!(counters(Kind::Plain).reserved <= 4 * MIB);
        let before = status("VmData");
        let live = Vec::from_iter(blocks(0, MIB, 64 * MIB));
        assert!(status("VmData") - before <= allowed(64 * MIB));
        drop(live);
        trim();
        assert!(counters(Kind::Plain).reserved <= 32 * MIB);
    });
}
