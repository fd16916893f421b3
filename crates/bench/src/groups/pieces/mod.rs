//! Pieces that are scattered on the GPU, as a paged cache swaps them: beside matrix products, and by
//! length in each way that they can go.

mod ends;
mod products;

use std::time::{Duration, Instant};

use anyhow::Result;
use cuheap::Piece;
use serde::{Deserialize, Serialize};

use super::{Task, tables};
use crate::gpu::raw::Batch;
use crate::gpu::{Form, Gpu, Place, Rig, Trip};
use crate::harness::timing::{Effort, median, race, timed};
use crate::harness::{Allocator, Job, KIB, Report, Row, Runner, Target, Unit, Worker};
use ends::{Call, Ends, Layout, PIECES, Way};
use products::Products;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Part {
    BesideProducts,
    ByLength,
}

pub fn run(runner: &mut Runner) -> Report {
    let job = |part| Job::new(Allocator::Heap, Task::Pieces(part)).lasting(Duration::from_secs(60));
    let beside = "Pieces scattered on the GPU, beside bf16 products";
    let by_length = "Pieces scattered on both sides, by each way";
    tables(
        runner,
        [
            (beside, job(Part::BesideProducts)),
            (by_length, job(Part::ByLength)),
        ],
    )
}

pub fn measure(worker: &Worker, gpu: &Gpu, part: Part) -> Result<()> {
    match part {
        Part::BesideProducts => measure_beside_products(worker, gpu),
        Part::ByLength => measure_by_length(worker, gpu),
    }
}

fn measure_beside_products(worker: &Worker, gpu: &Gpu) -> Result<()> {
    let (mut ends, mut rig) = (
        Ends::new(gpu, Place::Pinned)?,
        Rig::new(gpu, worker.allocator),
    );
    let mut products = Products::new()?;
    if products.is_none() {
        eprintln!("skipped the rows beside products, as cuBLAS cannot be loaded");
    }
    for len in [4, 8, 16, 32].map(|kib| kib * KIB) {
        for (upward, on_host) in [true, false].into_iter().flat_map(|upward| {
            [Layout::Contiguous, Layout::Scattered].map(|layout| (upward, layout))
        }) {
            let way = Way {
                len,
                upward,
                on_host,
            };
            for call in [Call::Blocking, Call::Batch] {
                let name = format!("{PIECES} of {way}, host {on_host}, {call}");
                worker.case(&name, |name| {
                    let (from, to) = way.oriented(Place::Pinned, Place::Device);
                    let link = Trip::new(Form::Existing, from, to).raw();
                    let link = rig.race(Effort::NORMAL, ends.size(way), &[link])?[0].median;
                    beside_products(name, &mut ends, (way, call), link, products.as_mut())
                });
            }
        }
    }
    Ok(())
}

/// The rows of one case. The link takes `link` seconds for as many bytes in one piece.
fn beside_products(
    name: &str,
    ends: &mut Ends,
    (way, call): (Way, Call),
    link: f64,
    mut products: Option<&mut Products>,
) -> Result<Vec<Row>> {
    /// Enough that the copies go through more memory than the caches hold.
    const SETS: usize = 32;
    const IDLE_SPELL: Duration = Duration::from_millis(20);

    // They are drawn beforehand, since a pause between copies would spare the products.
    let sets: Vec<_> = (0..SETS).map(|_| ends.draw(way)).collect();
    let [mut idle, mut beside, mut undisturbed, mut disturbed] = [const { Vec::new() }; 4];
    ends.copy_new_pieces_and_check(way, call)?;
    for _ in 0..if cuheap_support::on_simulator() { 1 } else { 5 } {
        let start = Instant::now();
        let goes_on = || start.elapsed() < IDLE_SPELL;
        idle.push(copy_while(ends, (way, call), &sets, goes_on)?);
        if let Some(products) = &mut products {
            undisturbed.push(products.start()?.seconds_each()?);
            let running = products.start()?;
            let goes_on = || !running.have_ended();
            beside.push(copy_while(ends, (way, call), &sets, goes_on)?);
            disturbed.push(running.seconds_each()?);
        }
    }
    // This time it is beside products, and behind a copy that is still under way.
    let running = products.as_mut().map(|it| it.start()).transpose()?;
    ends.copy(way, call, &sets[0])?;
    ends.copy_new_pieces_and_check(way, call)?;
    running.map(|it| it.seconds_each()).transpose()?;

    let share = Target::Times(if way.len == 4 * KIB { 0.55 } else { 0.7 });
    let pieces = |when, times, target: Option<Target>| {
        let (name, unit) = (format!("{name}, {when}"), Unit::Moving(ends.size(way)));
        Row::new(name, unit, median(times), ("link", link), target)
    };
    let mut rows = vec![pieces("idle", idle, None)];
    if products.is_some() {
        let (name, alone) = (format!("{name}, a product"), ("alone", median(undisturbed)));
        let most = Target::Within(1.1);
        rows.push(pieces("beside", beside, Some(share)));
        rows.push(Row::new(
            name,
            Unit::Seconds,
            median(disturbed),
            alone,
            most,
        ));
    }
    Ok(rows)
}

/// Copies `sets` in turn without a pause, and gives the mean seconds of the copies that ended while
/// `goes_on` held. The first is not counted.
fn copy_while(
    ends: &mut Ends,
    (way, call): (Way, Call),
    sets: &[Vec<Piece>],
    goes_on: impl Fn() -> bool,
) -> Result<f64> {
    let mut finished = Vec::new();
    for pieces in sets.iter().cycle().skip(fastrand::usize(..sets.len())) {
        ends.copy(way, call, pieces)?;
        if finished.len() > 2 && !goes_on() {
            break;
        }
        finished.push(Instant::now());
    }
    ends.finish()?;
    // The first batch only starts, so it is the second call that sees the first copy end.
    let counted = &finished[1..];
    Ok((counted[counted.len() - 1] - counted[0]).as_secs_f64() / (counted.len() - 1) as f64)
}

/// cuheap packs short pinned pieces, and gives long ones a DMA each. It packs pageable ones at any
/// length, so these rows show where the two ways cross.
fn measure_by_length(worker: &Worker, gpu: &Gpu) -> Result<()> {
    const PEERS: [&str; 3] = ["packed, pageable", "a DMA each", "cuMemcpyBatchAsync"];
    let mut pinned = Ends::new(gpu, Place::Pinned)?;
    let mut pageable = Ends::new(gpu, Place::Heap)?;
    for (upward, len) in [true, false]
        .into_iter()
        .flat_map(|upward| (0..=10).map(move |power| (upward, KIB << power)))
    {
        let way = Way {
            len,
            upward,
            on_host: Layout::Scattered,
        };
        let count = pinned.size(way) / len;
        worker.case(&format!("by length, {count} of {way}"), |name| {
            let entrants = PEERS.len() + usize::from(Batch::has_batch_call());
            let times = race(Effort::NORMAL, entrants, |run| {
                let ends = match run.entrant {
                    1 => &mut pageable,
                    _ => &mut pinned,
                };
                let (pieces, stream) = (ends.draw(way), gpu.queue.stream());
                let mut raw = ends.addresses(way, &pieces);
                let ((), time) = timed(|| match run.entrant {
                    0 | 1 => ends.copy(way, Call::Blocking, &pieces),
                    // SAFETY: the pieces lie within the ends, which nothing else uses, and the call waits.
                    2 => unsafe { raw.copy_in_loop(upward, stream) },
                    // SAFETY: the ends outlast this call too, and the queue's stream is a created one.
                    _ => unsafe { raw.copy_at_once(stream) },
                })?;
                if run.checked {
                    ends.check(way, &pieces)?;
                }
                Ok(time)
            })?;
            let row = |(index, peer): (usize, &str)| {
                let peer = (peer, times.get(1 + index).map(|time| time.median));
                Row::new(name, Unit::Moving(count * len), times[0].median, peer, None)
            };
            Ok(Vec::from_iter(PEERS.into_iter().enumerate().map(row)))
        });
    }
    Ok(())
}
