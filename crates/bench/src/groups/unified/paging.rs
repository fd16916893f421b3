//! Sweeps over more data than the device limit, with no hints.

use std::ops::Range;

use anyhow::{Result, ensure};
use cuheap::{Unified, UnifiedViewMut};
use rayon::prelude::*;

use super::GRID;
use super::streamed::{Peers, Sweep, count_from};
use crate::gpu::{Gpu, chunks};
use crate::harness::{GIB, MIB, Row, Target, Unit, Worker, scaled};

const UNTIMED_PASSES: u32 = 2;
const TIMED_PASSES: u32 = 4;

pub fn limit() -> usize {
    scaled(8 * GIB)
}

pub fn measure(worker: &Worker, gpu: &Gpu) -> Result<()> {
    let len_of = |size: usize| size.next_multiple_of(256) / size_of::<u32>();
    let (block, largest) = (len_of(scaled(256 * MIB)), len_of(limit() * 3 / 2));
    let mut peers = None;
    for (size, len, times) in [
        ("12 GiB", largest, 2.2),
        ("8.8 GiB", len_of(limit() * 11 / 10), 5.0),
    ] {
        let sweeps = [false, true].map(|writes| Sweep { len, block, writes });
        let mut peers_times = None;
        for by_views in [false, true] {
            let by = if by_views { "views" } else { "buffers" };
            worker.case(&format!("{size} by {by}"), |name| {
                let peers = match &mut peers {
                    Some(peers) => peers,
                    none => none.insert(Peers::new(largest, block)?),
                };
                let peers_times = match peers_times {
                    Some(times) => times,
                    None => *peers_times.insert([peers.time(sweeps[0])?, peers.time(sweeps[1])?]),
                };
                let (mut data, mut rows) = (Data::new(len, block, by_views), Vec::new());
                for (sweep, peers_times) in sweeps.into_iter().zip(peers_times) {
                    let pass = data.time(gpu, peers, sweep)?;
                    rows.extend(pass.rows(name, sweep, peers_times, Target::Times(times)));
                }
                Ok(rows)
            });
        }
    }
    Ok(())
}

/// Elements that count up from `added`, in buffers of `buffer_len`.
struct Data {
    buffers: Vec<Unified<[u32]>>,
    buffer_len: usize,
    added: u32,
}

/// The mean of the timed passes.
struct Pass {
    seconds: f64,
    uploaded: f64,
    downloaded: f64,
}

impl Data {
    /// The host fills it, so the first sweep is the first that the GPU sees of it.
    fn new(len: usize, block: usize, by_views: bool) -> Self {
        let buffer_len = if by_views { len } else { block };
        let filled = |part: Range<usize>| {
            let mut buffer = Unified::zeroed(part.len());
            count_from(part.start, &mut buffer);
            buffer
        };
        let parts = Vec::from_iter(chunks(len, buffer_len));
        Self {
            buffers: parts.into_par_iter().map(filled).collect(),
            buffer_len,
            added: 0,
        }
    }

    fn view(&mut self, part: &Range<usize>) -> UnifiedViewMut<'_, u32> {
        let (buffer, start) = (part.start / self.buffer_len, part.start % self.buffer_len);
        self.buffers[buffer].view_mut(start..start + part.len())
    }

    fn time(&mut self, gpu: &Gpu, peers: &Peers, sweep: Sweep) -> Result<Pass> {
        let checker = &peers.checker;
        let mut pass = || {
            checker.time_pass(sweep, || {
                for part in sweep.blocks() {
                    let first = self.added.wrapping_add(part.start as u32);
                    let mut view = self.view(&part);
                    let mut launch = gpu.queue.launch(&checker.kernel);
                    launch.arg(part.len()).arg(first).arg(sweep.step());
                    match sweep.writes {
                        true => launch.read_write(&mut view),
                        false => launch.read(&view),
                    };
                    // SAFETY: the kernel takes these, stays within the view, and with a step of 0 only
                    // reads it. The checker keeps its counter until the pass has ended.
                    unsafe { launch.arg(checker.counter_address).run(GRID) }?;
                }
                self.added += sweep.step();
                Ok(())
            })
        };
        (0..UNTIMED_PASSES).try_for_each(|_| pass().map(drop))?;
        let before = cuheap::stats().unified();
        let seconds = (0..TIMED_PASSES).map(|_| pass()).sum::<Result<f64>>()?;
        let after = cuheap::stats().unified();
        ensure!(after.resident <= limit(), "the limit was not kept");

        // A sample of each block, now that no more is to be timed on this data.
        for part in sweep.blocks().filter(|_| sweep.writes) {
            let index = fastrand::usize(part);
            let due = self.added.wrapping_add(index as u32);
            ensure!(self.view(&(index..index + 1))[0] == due, "WRONG RESULT");
        }
        let mean = |total: f64| total / f64::from(TIMED_PASSES);
        Ok(Pass {
            seconds: mean(seconds),
            uploaded: mean((after.uploaded.bytes - before.uploaded.bytes) as f64),
            downloaded: mean((after.downloaded.bytes - before.downloaded.bytes) as f64),
        })
    }
}

impl Pass {
    fn rows(&self, name: &str, sweep: Sweep, peers: [f64; 2], target: Target) -> Vec<Row> {
        let name = format!("{name}, {}", if sweep.writes { "written" } else { "read" });
        let time = |peer| Row::new(&name, Unit::Seconds, self.seconds, peer, target);
        let excess = (
            "what does not fit",
            (sweep.len * size_of::<u32>() - limit()) as f64,
        );
        let moved =
            |way, bytes| Row::new(format!("{name}: {way}"), Unit::Bytes, bytes, excess, None);
        let mut rows = vec![
            time(("every block streamed", peers[0])),
            time(("pinned memory in place", peers[1])),
            moved("uploaded", self.uploaded),
        ];
        if self.downloaded > 0.0 {
            rows.push(moved("downloaded", self.downloaded));
        }
        rows
    }
}
