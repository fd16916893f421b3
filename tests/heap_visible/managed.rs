//! Managed blocks keep their advice and their pages to themselves.

use std::os::unix::process::CommandExt;
use std::process::Command;

use cuheap::{Advice, Managed, advise, trim};
use cuheap_support::{isolated, sim};

use crate::common::forking::forked;
use crate::common::{MANAGED, MIB, PLAIN, SIMULATOR, filled, holds_only, resident, with};

/// Blocks that share pages, that begin and end inside pages, and that are whole pages.
const LENS: [usize; 6] = [100, 3000, 9000, 14_000, 20_000, 300_000];

fn advice_on(block: &[u8]) -> Vec<bool> {
    let runs = sim::advice_over(block.as_ptr(), block.len());
    runs.iter().map(|advice| advice.read_mostly).collect()
}

#[test]
fn advice_reaches_no_neighbour() {
    isolated(&with(MANAGED, &[SIMULATOR]), || {
        for len in LENS {
            let blocks = [(); 20].map(|()| filled(len, 1));
            for block in blocks.iter().step_by(2) {
                assert_eq!(advise(block, Advice::ReadMostly), Ok(true));
                assert!(advise(block, Advice::PreferDevice(9)).is_err());
                // SAFETY: it takes no pointer.
                let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
                assert!(len < 2 * page || advice_on(block).contains(&true));
            }
            for block in blocks.iter().skip(1).step_by(2) {
                assert_eq!(advice_on(block), [false], "{len} bytes");
            }
        }
    });
}

#[test]
fn freeing_a_block_leaves_its_neighbours_their_advice() {
    isolated(&with(MANAGED, &[SIMULATOR]), || {
        for len in LENS {
            let pairs = [(); 10].map(|()| (filled(len, 1), filled(len, 2)));
            for block in pairs.iter().flat_map(|(one, other)| [one, other]) {
                advise(block, Advice::ReadMostly).unwrap();
            }
            let before = pairs.each_ref().map(|(kept, _)| advice_on(kept));
            let kept = pairs.map(|(kept, _)| kept);
            trim();
            assert_eq!(
                kept.each_ref().map(|it| advice_on(it)),
                before,
                "{len} bytes"
            );
        }
    });
}

#[test]
fn a_command_beside_a_large_box_leaves_no_copy_of_it() {
    isolated(&with(PLAIN, &[SIMULATOR, MANAGED[1]]), || {
        // SAFETY: nothing here is copied to a GPU.
        let mut data = unsafe { Managed::<[u8]>::try_zeroed(512 * MIB) }.unwrap();
        data.fill(1);
        let before = resident();
        assert!(Command::new("true").status().unwrap().success());
        // SAFETY: the closure does nothing. It only makes `Command` fork.
        let status = unsafe { Command::new("true").pre_exec(|| Ok(())).status() };
        assert!(status.unwrap().success() && holds_only(&data, 1));
        data.fill(2);
        assert!(resident() < before + 16 * MIB);
    });
}

#[test]
fn a_fork_copies_only_live_blocks() {
    isolated(&with(PLAIN, &[SIMULATOR, MANAGED[1]]), || {
        // SAFETY: nothing here is copied to a GPU.
        let new = |len| unsafe { Managed::<[u8]>::try_from_slice(&filled(len, 1)) }.unwrap();
        drop(new(64 * MIB));
        // Both lie in the segment of the first.
        let (kept, freed) = (new(10 * MIB), new(40 * MIB));
        let (start, len) = (freed.as_ptr(), freed.len());
        assert!(start.addr().abs_diff(kept.as_ptr().addr()) < 64 * MIB);
        drop(freed);
        let is_untouched = || {
            let mut states = vec![0u8; len / 4096];
            // SAFETY: there is a byte for each page, and the kernel checks the range.
            let code = unsafe { libc::mincore(start as _, len, states.as_mut_ptr()) };
            code == 0 && states.iter().all(|state| state & 1 == 0)
        };
        forked(|| is_untouched() && holds_only(&kept, 1), || ());
    });
}
