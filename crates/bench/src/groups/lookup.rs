//! `lookup` and `kind_of` of interior pointers, beside `cuPointerGetAttributes`.

use std::hint::black_box;

use anyhow::{Result, ensure};
use cuheap::{Kind, Pinned};

use super::allocator::workloads::spread;
use crate::gpu::{Gpu, raw};
use crate::harness::timing::per_call;
use crate::harness::{KIB, MIB, Row, Target, Unit, Worker, threads_name};

/// The pointers that a hot loop asks about.
const FEW: usize = 256;

/// An address, and the start of its block.
type Probe = (usize, usize);

fn probe(block: *const u8, size: usize) -> Probe {
    (block.addr() + fastrand::usize(..size), block.addr())
}

pub fn measure(worker: &Worker, gpu: &Gpu) -> Result<()> {
    let rng = &mut fastrand::Rng::with_seed(0);
    let boxes = (0..FEW).map(|_| Pinned::<[u8]>::try_zeroed(spread(rng, 64, 2 * MIB)));
    let boxes = boxes.collect::<Result<Vec<_>, _>>()?;
    let probes: Vec<_> = boxes
        .iter()
        .map(|it| probe(it.as_ptr(), it.len()))
        .collect();
    let context = gpu.stream.context();
    let driver = |threads| {
        let bind = || context.bind_to_thread().expect("the context is alive");
        let knows = |address, _| {
            raw::pointer_attributes(address)
                .is_ok_and(|(start, size)| (start..start + size).contains(&address))
        };
        Ok::<_, anyhow::Error>((
            "cuPointerGetAttributes",
            each(threads, &probes, bind, knows)?,
        ))
    };
    let row = |name: &str, ours, peer: (&str, f64), target| {
        Row::new(name, Unit::Seconds, ours, peer, target)
    };
    // The share by which two timings of the same work differ.
    let same = Some(Target::Within(1.05));

    for threads in [1, 16] {
        worker.case(&format!("lookup, {}", threads_name(threads)), |name| {
            let ours = lookup(threads, &probes)?;
            let mut rows = vec![row(name, ours, driver(threads)?, Some(Target::Times(30.0)))];
            if threads > 1 {
                rows.push(row(name, ours, ("on 1 thread", lookup(1, &probes)?), same));
            }
            Ok(rows)
        });
    }
    worker.case("lookup of a reference, 1 thread", |name| {
        let references = boxes.iter().map(|it| probe(it[..].as_ptr(), it.len()));
        let ours = lookup(1, &references.collect::<Vec<_>>())?;
        Ok([row(name, ours, driver(1)?, Some(Target::Times(30.0)))])
    });
    worker.case("kind_of, 1 thread", |name| {
        let is_pinned = |address, _| cuheap::kind_of(address as *const u8) == Kind::Pinned;
        Ok([row(
            name,
            each(1, &probes, || (), is_pinned)?,
            driver(1)?,
            None,
        )])
    });
    worker.case("lookup among a million live blocks", |name| {
        let before = ("among 256", lookup(1, &probes)?);
        let crowd = (0..1 << 20).map(|_| Pinned::<[u8]>::try_uninit(spread(rng, 16, KIB)));
        let crowd = crowd.collect::<Result<Vec<_>, _>>()?;
        let mut all: Vec<_> = crowd
            .iter()
            .map(|it| probe(it.as_ptr().cast(), it.len()))
            .collect();
        fastrand::shuffle(&mut all);
        Ok([
            row(name, lookup(1, &probes)?, before, same),
            row(
                &format!("{name}, each in turn"),
                lookup(1, &all)?,
                before,
                None,
            ),
        ])
    });
    Ok(())
}

fn lookup(threads: usize, probes: &[Probe]) -> Result<f64> {
    each(
        threads,
        probes,
        || (),
        |address, base| {
            let block = cuheap::lookup(address as *const u8);
            block.is_some_and(|it| {
                it.kind() == Kind::Pinned && it.base().addr() == base && address < base + it.size()
            })
        },
    )
}

/// The time of one call of `is_right`, which must hold for every probe.
fn each(
    threads: usize,
    probes: &[Probe],
    enter: impl Fn() + Sync,
    is_right: impl Fn(usize, usize) -> bool + Sync,
) -> Result<f64> {
    let is_right = &is_right;
    let all = per_call(threads, |_| {
        enter();
        move || {
            ensure!(
                black_box(probes)
                    .iter()
                    .all(|&(address, base)| is_right(address, base)),
                "WRONG RESULT"
            );
            Ok(())
        }
    })?;
    Ok(all / probes.len() as f64)
}
