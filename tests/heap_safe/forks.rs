//! A fork strands no memory of the pinned heap.

use std::cell::RefCell;
use std::hint::black_box;
use std::io::{Read, Write};

use cuheap::{Kind, Path, Queue, kind_of, trim, validate_heap};
use cuheap_support::isolated;

use crate::common::forking::forked;
use crate::common::{MIB, PINNED, counters, filled, holds_only, with};
use crate::memory::Growth;

const KEPT: usize = 100_000;

#[test]
fn many_forks_leave_only_what_is_kept() {
    isolated(PINNED, || {
        let (_queue, growth) = (Queue::open(0).unwrap(), Growth::from_now());
        let keep = |byte| (filled(KEPT, byte), forked(|| true, || ())).0;
        let kept = Vec::from_iter((1..=185).map(keep));
        growth.assert_near(185 * KEPT);
        assert!(counters(Kind::Pinned).reserved <= 4 * MIB);
        assert!((1..).zip(&kept).all(|(byte, it)| holds_only(it, byte)));
    });
}

#[test]
fn what_the_driver_still_holds_after_a_fork_is_counted() {
    isolated(PINNED, || {
        let (_queue, growth) = (Queue::open(0).unwrap(), Growth::from_now());
        let keep = |byte| {
            let block = filled(KEPT, byte);
            assert_eq!(kind_of(block.as_ptr()), Kind::Pinned);
            forked(|| true, || ());
            block
        };
        let kept = Vec::from_iter((1..=40).map(keep));
        let counted = counters(Kind::Pinned).reserved;
        assert!(growth.bytes() <= counted + 16 * MIB);
        trim();
        growth.assert_near(40 * KEPT);
        assert!(counters(Kind::Pinned).reserved <= 4 * MIB);
        assert!((1..).zip(&kept).all(|(byte, it)| holds_only(it, byte)));
    });
}

#[test]
fn registered_segments_are_used_again_once_a_forks_blocks_have_gone() {
    isolated(PINNED, || {
        let (queue, (mut reader, mut writer)) = (Queue::open(0).unwrap(), std::io::pipe().unwrap());
        let round = |byte| {
            let mut block = filled(20 * MIB, 0);
            assert!(holds_only(&block, 0) && kind_of(block.as_ptr()) == Kind::Pinned);
            black_box(&mut block).fill(byte);
            let on_gpu = queue.upload(&block).unwrap();
            assert_eq!(queue.last_path(), Some(Path::TwinMapped));
            assert!(holds_only(
                &queue.stream().clone_dtoh(&on_gpu).unwrap(),
                byte
            ));
            let overwrites = || holds_only(&block, byte) && (block.fill(0), true).1;
            forked(overwrites, || ());
            assert!(holds_only(black_box(&block), byte));
            black_box(&mut block).fill(!byte);
        };
        // A child that stays keeps its bytes, and holds up no later fork's segments.
        let first = RefCell::new(filled(20 * MIB, 100));
        assert_eq!(kind_of(first.borrow().as_ptr()), Kind::Pinned);
        let child = || reader.read_exact(&mut [0]).is_ok() && holds_only(&first.borrow(), 100);
        let mut peak = 0;
        forked(child, || {
            first.take();
            (1..=30).for_each(round);
            peak = counters(Kind::Pinned).peak_reserved;
            writer.write_all(&[0]).unwrap();
        });
        assert!(peak <= 160 * MIB, "{}", cuheap::stats());
        validate_heap().unwrap();
    });
}

#[test]
fn a_parent_that_writes_after_a_fork_keeps_its_size() {
    isolated(PINNED, || {
        let growth = Growth::from_now();
        let mut data = filled(128 * MIB, 1);
        forked(|| true, || ());
        assert!(holds_only(black_box(&data), 1));
        black_box(&mut data).fill(2);
        growth.assert_near(128 * MIB);
    });
}

#[test]
fn pages_that_a_child_shows_are_kept_and_counted_until_it_ends() {
    isolated(PINNED, || {
        let data = filled(64 * MIB, 1);
        assert_eq!(kind_of(data.as_ptr()), Kind::Pinned);
        let (mut reader, mut writer) = std::io::pipe().unwrap();
        let child = || reader.read_exact(&mut [0]).is_ok() && holds_only(&data, 1);
        let mut counted = 0;
        forked(child, || {
            trim();
            counted = counters(Kind::Pinned).reserved;
            writer.write_all(&[0]).unwrap();
        });
        trim();
        assert!(counted >= 64 * MIB && counters(Kind::Pinned).reserved <= 4 * MIB);
        assert!(holds_only(black_box(&data), 1));
    });
}

#[test]
fn the_reserve_is_pinned_again_after_a_fork() {
    isolated(&with(PINNED, &[("CUHEAP_RESERVE", "64M")]), || {
        let _kept = filled(MIB, 1);
        forked(|| true, || ());
        drop(filled(MIB, 1));
        trim();
        assert_eq!(counters(Kind::Pinned).reserved, 64 * MIB);
    });
}

#[test]
fn a_child_that_locks_its_memory_can_give_back_what_it_inherited() {
    isolated(PINNED, || {
        let kept = filled(20 * MIB, 1);
        let freed = filled(20 * MIB, 2);
        // The child has only the addresses of an empty segment.
        let empty = freed[10 * MIB..].as_ptr();
        drop(freed);
        let child = || {
            // SAFETY: locking changes no byte. `mlockall` would pass the usual limit.
            let is_locked = unsafe { libc::mlock2(empty.cast(), 1, libc::MLOCK_ONFAULT) } == 0;
            drop(kept);
            is_locked
        };
        forked(child, || ());
    });
}
