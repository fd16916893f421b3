//! Batches of scattered pieces and 2-D blocks, beside the driver's calls for them.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::time::Duration;

use anyhow::{Result, ensure};
use cuheap::{Piece, Queue, Rect};

use crate::gpu::raw::{self, Batch};
use crate::gpu::{Bytes, Gpu, Place, Store, arrived};
use crate::harness::timing::{Effort, medians, race, timed};
use crate::harness::{GIB, KIB, Row, Target, Unit, Worker, scaled, size_name};

const PIECES: usize = 4096;

/// The two ends of a copy.
struct Ends<'a> {
    gpu: &'a Gpu,
    host: &'a mut Store,
    device: &'a mut Store,
    place: Place,
    upward: bool,
}

pub fn measure(worker: &Worker, gpu: &Gpu) {
    let mut stores = HashMap::new();
    for (place, upward) in [Place::Pinned, Place::Heap]
        .into_iter()
        .flat_map(|place| [(place, true), (place, false)])
    {
        let mut case = |what: String, measure: &dyn Fn(Ends, &str) -> Result<Vec<Row>>| {
            let direction = if upward { "up" } else { "down" };
            worker.case(&format!("{what}, {place} {direction}"), |name| {
                for place in [place, Place::Device] {
                    if let Entry::Vacant(entry) = stores.entry(place) {
                        entry.insert(Store::new(gpu, &gpu.queue, place, scaled(GIB))?);
                    }
                }
                let [host, device] = stores
                    .get_disjoint_mut([&place, &Place::Device])
                    .map(Option::unwrap);
                measure(
                    Ends {
                        gpu,
                        host,
                        device,
                        place,
                        upward,
                    },
                    name,
                )
            });
        };
        for size in [256, 4 * KIB, 64 * KIB] {
            let what = format!("{PIECES} pieces of {}", size_name(size));
            case(what, &|ends, name| {
                batch(ends, name, Some(size), Interface::Pieces)
            });
        }
        case(format!("{PIECES} slices of 4 KiB"), &|ends, name| {
            batch(ends, name, Some(4 * KIB), Interface::Slices)
        });
        case(format!("{PIECES} unaligned pieces"), &|ends, name| {
            batch(ends, name, None, Interface::Pieces)
        });
        for (rows, width, pitch) in [
            (4096, 4096, 16 * KIB),
            (65536, 64, 4 * KIB),
            (224, 672, 5760),
        ] {
            case(format!("2-D, {rows} rows of {width} B"), &|ends, name| {
                block(ends, name, rows, width, pitch)
            });
        }
    }
}

impl Ends<'_> {
    /// Orders what belongs to the host and to the device as source and destination.
    fn oriented<T>(&self, host: T, device: T) -> (T, T) {
        if self.upward {
            (host, device)
        } else {
            (device, host)
        }
    }

    fn stores(&mut self) -> (&mut Store, &mut Store) {
        if self.upward {
            (self.host, self.device)
        } else {
            (self.device, self.host)
        }
    }

    fn addresses(&mut self) -> (u64, u64) {
        let stream = self.gpu.queue.stream();
        let (src, dst) = self.stores();
        (src.address(stream), dst.address(stream))
    }

    /// Fails unless each of `pieces` has arrived.
    fn check(&self, pieces: &[Piece]) -> Result<()> {
        let offsets = |piece: &Piece| self.oriented(piece.src, piece.dst);
        let end = pieces
            .iter()
            .map(|piece| offsets(piece).1 + piece.len)
            .max();
        let Bytes::Device(used) = self.device.bytes(0..end.unwrap_or(0)) else {
            unreachable!("it is a device store");
        };
        let (stream, host) = (self.gpu.queue.stream(), self.host.host());
        let device = stream.clone_dtoh(&used)?;
        stream.synchronize()?;
        for piece in pieces {
            let (on_host, on_device) = offsets(piece);
            ensure!(
                host[on_host..][..piece.len] == device[on_device..][..piece.len],
                "WRONG RESULT in {piece:?}"
            );
        }
        Ok(())
    }
}

/// Times `copy` until its bytes have arrived. A download has waited for that by itself.
fn timed_copy(
    queue: &Queue,
    upward: bool,
    copy: impl FnOnce() -> cuheap::Result<()>,
) -> Result<((), Duration)> {
    timed(|| {
        if upward {
            arrived(queue, copy())
        } else {
            copy()
        }
    })
}

#[derive(Clone, Copy)]
enum Interface {
    /// `copy_pieces`.
    Pieces,
    /// `gather` and `scatter`.
    Slices,
}

/// Pieces at random places all over the host store, in random order. With a `size` they are packed
/// on the device. Without, they have any length up to 8 KiB, any alignment, and gaps.
fn draw_pieces(ends: &Ends, size: Option<usize>) -> Vec<Piece> {
    let most = size.unwrap_or(8 * KIB);
    let count = PIECES.min(ends.host.len() / (4 * most));
    let stripe = ends.host.len() / count;
    let mut stripes: Vec<_> = (0..count).collect();
    fastrand::shuffle(&mut stripes);
    let mut next = 0;
    let piece = |index: usize| {
        let within = fastrand::usize(..stripe - most);
        let (within, len, gap) = match size {
            Some(size) => (within / size * size, size, 0),
            None => (within, fastrand::usize(1..most), fastrand::usize(..64)),
        };
        let (src, dst) = ends.oriented(index * stripe + within, next);
        next += len + gap;
        Piece { src, dst, len }
    };
    stripes.into_iter().map(piece).collect()
}

fn batch(
    mut ends: Ends,
    name: &str,
    size: Option<usize>,
    interface: Interface,
) -> Result<Vec<Row>> {
    let (queue, upward, is_pinned) = (&ends.gpu.queue, ends.upward, ends.place == Place::Pinned);
    // Driver 580's batch call brings the context down on unaligned pieces.
    let at_once = is_pinned && size.is_some() && Batch::has_batch_call();
    let times = race(Effort::NORMAL, 2 + usize::from(at_once), |run| {
        let pieces = draw_pieces(&ends, size);
        let (from, to) = ends.addresses();
        let mut batch = Batch::of_pieces(from, to, &pieces);
        let ((), time) = match (run.entrant, interface) {
            (0, Interface::Pieces) => {
                let (src, dst) = ends.stores();
                let (src, mut dst) = (src.source(0..src.len()), dst.destination(0..dst.len()));
                timed_copy(queue, upward, || {
                    queue.copy_pieces(&*src, &mut *dst, &pieces)
                })
            }
            (0, Interface::Slices) => copy_slices(&mut ends, &pieces),
            // SAFETY: the pieces lie within the stores, which are borrowed exclusively.
            (1, _) => timed(|| unsafe { batch.copy_in_loop(upward, queue.stream()) }),
            // SAFETY: the batch's pieces lie within the borrowed stores, and the call waits for them.
            _ => timed(|| unsafe { batch.copy_at_once(queue.stream()) }),
        }?;
        if run.checked {
            ends.check(&pieces)?;
        }
        Ok(time)
    })?;

    let row = |peer, index: usize, factor: Option<f64>| {
        let target = factor.filter(|_| size == Some(4 * KIB)).map(Target::Times);
        let peer_time = times.get(index).map(|time| time.median);
        Row::new(
            name,
            Unit::Seconds,
            times[0].median,
            (peer, peer_time),
            target,
        )
    };
    Ok(match is_pinned {
        true => vec![
            row("cuMemcpyBatchAsync", 2, Some(10.0)),
            row("loop of copies", 1, None),
        ],
        false => vec![row("loop of copies", 1, Some(8.0))],
    })
}

fn copy_slices(ends: &mut Ends, pieces: &[Piece]) -> Result<((), Duration)> {
    let (queue, all) = (&ends.gpu.queue, 0..ends.device.len());
    let host = ends.host.host_mut();
    if ends.upward {
        let slices = pieces
            .iter()
            .map(|piece| (&host[piece.src..][..piece.len], piece.dst));
        let mut device = ends.device.destination(all);
        return timed_copy(queue, true, || queue.gather(slices, &mut *device));
    }
    let stripe = host.len() / pieces.len();
    let mut stripes: Vec<_> = host.chunks_mut(stripe).map(Some).collect();
    let slice = |piece: &Piece| {
        let own = stripes[piece.dst / stripe]
            .take()
            .expect("a stripe has one piece");
        (piece.src, &mut own[piece.dst % stripe..][..piece.len])
    };
    let (slices, device) = (
        pieces.iter().map(slice).collect::<Vec<_>>(),
        ends.device.source(all),
    );
    timed(|| queue.scatter(&*device, slices))
}

/// A block at a random place in a host matrix, which is dense on the device.
fn block(mut ends: Ends, name: &str, rows: usize, width: usize, pitch: usize) -> Result<Vec<Row>> {
    let (queue, upward) = (&ends.gpu.queue, ends.upward);
    let height = ends.host.len() / pitch;
    let rows = rows.min(height / 2);
    let [ours, driver] = medians(Effort::NORMAL, |run| {
        let (top, left) = (
            fastrand::usize(..height - rows),
            fastrand::usize(..(pitch - width) / 4) * 4,
        );
        let (from, to) = ends.oriented(
            Rect::new(top..top + rows, left..left + width, pitch),
            Rect::dense(rows, width),
        );
        let offset = |rect: &Rect, row| (rect.rows.start + row) * rect.pitch + rect.columns.start;
        let piece = |row| Piece {
            src: offset(&from, row),
            dst: offset(&to, row),
            len: width,
        };
        let ((), time) = if run.entrant == 0 {
            let (src, dst) = ends.stores();
            let (src, mut dst) = (src.source(0..src.len()), dst.destination(0..dst.len()));
            timed_copy(queue, upward, || {
                queue.copy_2d(&*src, from.clone(), &mut *dst, to.clone())
            })
        } else {
            let ((src, dst), first) = (ends.addresses(), piece(0));
            let (src, dst) = (
                (src + first.src as u64, from.pitch),
                (dst + first.dst as u64, to.pitch),
            );
            // SAFETY: both blocks lie within the stores, which are borrowed exclusively.
            timed(|| unsafe { raw::copy_2d(src, dst, (rows, width), upward, queue.stream()) })
        }?;
        if run.checked {
            ends.check(&(0..rows).map(piece).collect::<Vec<_>>())?;
        }
        Ok(time)
    })?;
    Ok(vec![Row::new(
        name,
        Unit::Moving(rows * width),
        ours,
        ("cuMemcpy2DAsync", driver),
        Target::Level,
    )])
}
