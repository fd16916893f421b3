//! A kernel with 64 KiB pages.

mod kernel;

use std::sync::atomic::Ordering::Relaxed;

use cuheap::{Managed, Pinned};
use cuheap_support::sim;

use crate::common::*;
use crate::tour;
use kernel::{MISALIGNED, PAGE, VARIABLE};

#[track_caller]
fn on_large_pages(setting: (&str, &str), body: impl FnOnce()) {
    on(&[(VARIABLE.to_str().unwrap(), "1"), setting], || {
        // SAFETY: it takes no pointer.
        assert_eq!(unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize, PAGE);
        body();
        assert_eq!(MISALIGNED.load(Relaxed), 0);
    });
}

/// Blocks that begin and end inside pages, each filled with its own number.
fn neighbours() -> Vec<(u8, Vec<u8>)> {
    let block = |index: usize| {
        (
            index as u8 | 1,
            vec![index as u8 | 1; (7 + index * 5) * KIB],
        )
    };
    (0..120).map(block).collect()
}

fn are_intact(blocks: &[(u8, Vec<u8>)]) -> bool {
    (blocks.iter()).all(|(value, block)| block.iter().all(|byte| byte == value))
}

#[test]
fn every_call_works() {
    for policy in ["nomanaged", "pinned"] {
        on_large_pages(("CUHEAP_POLICY", policy), || tour::everything(&open(0)));
    }
}

#[test]
fn giving_memory_back_spares_its_neighbours_and_leaves_zeros() {
    for policy in ["nomanaged", "pinned"] {
        on_large_pages(("CUHEAP_POLICY", policy), || {
            let (_queue, mut blocks) = (open(0), neighbours());
            blocks.retain(|(_, block)| (block.len() / KIB).is_multiple_of(2));
            cuheap::trim();
            let zeroed: Vec<_> = (0..120)
                .map(|index| (0, vec![0; (7 + index * 5) * KIB]))
                .collect();
            assert!(are_intact(&blocks) && are_intact(&zeroed));
            cuheap::validate_heap().unwrap();
        });
    }
}

#[test]
fn a_large_block_grows_and_shrinks_to_any_size() {
    for policy in ["nomanaged", "pinned"] {
        on_large_pages(("CUHEAP_POLICY", policy), || {
            let (_queue, mut block) = (open(0), Vec::new());
            for len in [
                40 * MIB + 16 * KIB,
                70 * MIB + 48 * KIB,
                33 * MIB + 16 * KIB,
                80 * KIB,
            ] {
                block.reserve_exact(len.saturating_sub(block.len()));
                block.resize(len, 7u8);
                block.shrink_to_fit();
                cuheap::trim();
                assert!(block.iter().all(|&byte| byte == 7));
            }
        });
    }
}

#[test]
fn a_forked_child_has_its_own_copy_of_a_pinned_heap() {
    on_large_pages(("CUHEAP_POLICY", "pinned"), || {
        let (queue, mut blocks) = (open(0), neighbours());
        queue.upload(&blocks[100].1).unwrap();
        let boxed = Pinned::<[u8]>::zeroed(80 * KIB);
        let mut status = -1;
        // SAFETY: the child takes no lock, and leaves without clean-up.
        unsafe {
            match libc::fork() {
                0 => {
                    let is_right = are_intact(&blocks) && MISALIGNED.load(Relaxed) == 0;
                    blocks.iter_mut().for_each(|(_, block)| block.fill(0));
                    libc::_exit((!is_right).into())
                }
                child => assert_eq!(libc::waitpid(child, &mut status, 0), child),
            }
        }
        assert!(status == 0 && are_intact(&blocks) && boxed.iter().all(|&byte| byte == 0));
    });
}

#[test]
fn the_driver_moves_managed_memory_by_whole_pages() {
    on_large_pages(("CUHEAP_MANAGED_LIMIT", "1G"), || {
        let queue = open(0);
        // SAFETY: cudarc's copies are given no bare slice of it.
        let managed = unsafe { Managed::<[u8]>::zeroed(MIB) };
        let moved = sim::migrations_during(|| {
            queue.prefetch(&managed.view(..1)).unwrap();
            queue.synchronize().unwrap();
        });
        assert_eq!(moved.bytes_to_gpus, PAGE);
    });
}
