//! How much moves when a program's data is larger than the limit.

use cuheap::profile::{self, Cause};
use cuheap::{Kind, Path, Queue, Result, Unified};
use cuheap_support::{Gate, on_simulator};

use crate::common::*;

/// The elements of a block, and how many blocks fit.
const N: usize = 64 * KIB;
const ROOM: usize = 32;
const LIMIT: &str = "8M";
const BLOCK: u64 = 4 * N as u64;

/// Blocks that each hold ones: buffers of their own, or views of one.
struct Blocks {
    buffers: Vec<Unified<[u32]>>,
    count: usize,
    /// Gets a share of each block that is read.
    sum: Unified<[u32]>,
}

impl Blocks {
    fn new(count: usize, are_views: bool) -> Self {
        let (buffers, len) = if are_views {
            (1, count * N)
        } else {
            (count, N)
        };
        let buffers = (0..buffers).map(|_| vec![1; len].into()).collect();
        Self {
            buffers,
            count,
            sum: Unified::zeroed(1),
        }
    }

    fn visit(&mut self, queue: &Queue, index: usize, writes: bool) -> Result<()> {
        let (buffer, start) = match self.buffers.len() {
            1 => (&mut self.buffers[0], index * N),
            _ => (&mut self.buffers[index], 0),
        };
        match writes {
            true => add(queue, &mut buffer.view_mut(start..start + N), N, 1),
            false => accumulate(queue, &buffer.view(start..start + N), &mut self.sum, 1),
        }
    }

    fn sweep(&mut self, queue: &Queue, writes: bool) -> Result<()> {
        (0..self.count).try_for_each(|index| self.visit(queue, index, writes))
    }
}

#[test]
fn a_cycle_moves_what_does_not_fit_from_its_third_pass() {
    limited(LIMIT, |queue| {
        for count in [48, 35] {
            for (are_views, writes) in [(false, false), (false, true), (true, false), (true, true)]
            {
                let mut blocks = Blocks::new(count, are_views);
                for pass in 1..=5 {
                    let moved = moved(|| blocks.sweep(queue, writes));
                    let case =
                        format!("{count} blocks, {are_views}, {writes}, pass {pass}: {moved:?}");
                    // Three blocks' room goes to those that pass through, or to the sum. One more block
                    // may be fetched for the next pass.
                    let most = (count - ROOM + 3 + usize::from(pass == 3)) as u64 * BLOCK;
                    assert!(moved.resident <= ROOM * BLOCK as usize, "{case}");
                    if pass >= 3 {
                        assert!(moved.uploaded.bytes <= most, "{case}");
                        assert!(
                            moved.downloaded.bytes <= if writes { most } else { 0 },
                            "{case}"
                        );
                    }
                    // The pool can let a freed block go only once the work on it has run.
                    if pass == 4 {
                        queue.synchronize()?;
                    } else if pass == 5 && on_simulator() {
                        let reserved = cuheap::stats().kind(Kind::Device).reserved;
                        assert!(reserved <= ROOM * BLOCK as usize, "{reserved}, {case}");
                    }
                    if pass >= 4 {
                        assert_eq!(moved.fetched_ahead, moved.uploaded, "{case}");
                    }
                }
                let (value, sum) = if writes {
                    (6, 0)
                } else {
                    (1, 5 * count as u32)
                };
                assert!(blocks.buffers.iter().flatten().all(|&n| n == value));
                assert_eq!(blocks.sum[0], sum);
                queue.synchronize()?;
            }
        }
        Ok(())
    });
}

#[test]
fn the_moves_are_spread_pinned_and_wait_for_nothing() {
    limited(LIMIT, |queue| {
        let mut blocks = Blocks::new(48, true);
        (0..3).try_for_each(|_| blocks.sweep(queue, true))?;
        queue.synchronize()?;
        profile::start();
        let gate = Gate::on(queue.stream());
        let fetches: Vec<_> = (0..48)
            .map(|index| moved(|| blocks.visit(queue, index, true)).uploaded.calls)
            .collect();
        assert!(gate.is_shut());
        drop(gate);
        let is_even = |six: &[u64]| (1..=3).contains(&six.iter().sum::<u64>());
        assert!(fetches.windows(6).all(is_even), "{fetches:?}");
        let report = profile::take();
        let copies = report.entries.iter().filter(|entry| entry.route.is_some());
        let copies: Vec<_> = copies
            .map(|entry| (entry.cause, entry.path.clone()))
            .collect();
        let expected =
            [Cause::FetchAhead, Cause::Eviction].map(|cause| (cause, Path::Pinned.to_string()));
        assert_eq!(copies, expected, "{report}");
        Ok(())
    });
}

#[test]
fn a_new_working_set_wins_its_place() {
    limited(LIMIT, |queue| {
        for (old, new, most) in [(30, 30, 0), (48, 20, 0), (48, 4, 0), (20, 48, 20)] {
            let (mut old, mut new) = (Blocks::new(old, false), Blocks::new(new, false));
            (0..5).try_for_each(|_| old.sweep(queue, true))?;
            (0..3).try_for_each(|_| new.sweep(queue, true))?;
            let fourth = moved(|| new.sweep(queue, true));
            assert!(
                fourth.uploaded.calls <= most,
                "{} to {}: {fourth:?}",
                old.count,
                new.count
            );
        }
        Ok(())
    });
}

#[test]
fn what_is_used_often_stays_beside_a_cycle() {
    limited(LIMIT, |queue| {
        let (mut cycle, mut hot) = (Blocks::new(64, false), Blocks::new(8, false));
        let mut pass = || {
            (0..64).try_for_each(|index| {
                cycle
                    .visit(queue, index, false)
                    .and(hot.visit(queue, index % 8, true))
            })
        };
        (0..4).try_for_each(|_| pass())?;
        let fifth = moved(pass);
        assert_eq!(fifth.written_back.bytes, 0, "{fifth:?}");
        assert!(fifth.uploaded.calls <= 64 + 8 - 32 + 4, "{fifth:?}");
        Ok(())
    });
}

#[test]
fn nothing_is_fetched_or_moved_under_an_exclusive_reference() {
    limited(LIMIT, |queue| {
        let mut blocks = Blocks::new(48, false);
        (0..4).try_for_each(|_| blocks.sweep(queue, true))?;
        for index in 0..48 {
            let mut next = blocks.buffers.remove(index);
            let head = &mut next[..2];
            head[0] = 100;
            let mut before = blocks.buffers[..index].iter_mut().rev().take(4).rev();
            before.try_for_each(|block| add(queue, block, N, 0))?;
            head[1] = 200;
            add(queue, &mut next, N, 1)?;
            assert_eq!(next[..3], [101, 201, 6]);
            blocks.buffers.insert(index, next);
        }
        Ok(())
    });
}

#[test]
fn hints_for_several_blocks_do_not_evict_each_other() {
    limited(LIMIT, |queue| {
        let mut blocks = Blocks::new(48, false);
        (0..3).try_for_each(|_| blocks.sweep(queue, false))?;
        let wanted = &mut blocks.buffers[..8];
        wanted.iter().try_for_each(Unified::evict)?;
        let _fills_the_room = cuheap::Device::<[u32]>::zeroed(queue, 8 * N)?;
        wanted.iter().try_for_each(|block| queue.prefetch(block))?;
        let uses = moved(|| {
            wanted
                .iter_mut()
                .try_for_each(|block| add(queue, block, N, 1))
        });
        assert_eq!(uses.uploaded, uses.fetched_ahead);
        Ok(())
    });
}
