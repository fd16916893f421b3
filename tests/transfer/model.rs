//! Random copies on several queues, held against plain vectors that take each copy at once.

use std::ops::Range;
use std::time::Duration;

use cuheap::{Piece, Queue, Rect, Transfer};
use cuheap_support::{on_simulator, random, sim};
use fastrand::Rng;

use crate::buffer::{Buffer, Sort};
use crate::common::*;

/// The sizes at which a copy changes its method.
const THRESHOLDS: [usize; 15] = [
    1,
    64,
    KIB,
    4 * KIB,
    16 * KIB,
    32 * KIB,
    64 * KIB,
    256 * KIB,
    512 * KIB,
    768 * KIB,
    MIB,
    2 * MIB,
    4 * MIB,
    8 * MIB,
    12 * MIB,
];

struct Modelled {
    sort: Sort,
    real: Buffer,
    model: Vec<u8>,
}

struct World {
    rng: Rng,
    size: usize,
    queues: Vec<Queue>,
    buffers: Vec<Modelled>,
    /// Downloads under way, and what each must bring.
    downloads: Vec<(Transfer<Vec<u8>>, Vec<u8>)>,
}

/// Plays `steps` random steps on buffers of `size` bytes. The seed also chooses the sorts of stream.
pub fn play(seed: u64, size: usize, steps: usize) {
    if on_simulator() {
        sim::set_jitter(seed, Duration::from_micros(200));
    }
    let mut rng = Rng::with_seed(seed);
    let origins = [
        seed as usize % Origin::ALL.len(),
        rng.usize(..Origin::ALL.len()),
    ];
    let origins = origins.map(|index| Origin::ALL[index]);
    println!("seed {seed}, on {origins:?}");
    let mut queues = origins.map(Origin::queue).to_vec();
    queues.push(queues[0].sibling().unwrap());

    let mut world = World {
        rng,
        size,
        queues,
        buffers: Vec::new(),
        downloads: Vec::new(),
    };
    for sort in Sort::all()
        .into_iter()
        .chain([Sort::Vec, Sort::Device, Sort::Slice])
    {
        let buffer = world.new_buffer(sort);
        world.buffers.push(buffer);
    }
    (0..steps).for_each(|_| world.step());
    world.finish_downloads();
    for Modelled { sort, real, model } in &world.buffers {
        println!("checking {sort:?}");
        assert_same(&real.read(&world.queues[0], 0..size), model);
    }
}

impl World {
    fn queue(&mut self) -> Queue {
        self.rng.choice(&self.queues).unwrap().clone()
    }

    fn new_buffer(&mut self, sort: Sort) -> Modelled {
        let model = random::bytes(self.rng.u64(..), self.size);
        let real = sort.holding(&self.queue(), &model);
        Modelled { sort, real, model }
    }

    fn length(&mut self) -> usize {
        let reachable = THRESHOLDS.partition_point(|&threshold| threshold < self.size);
        match self.rng.u8(..4) {
            0 => self.rng.usize(..=self.size),
            _ => THRESHOLDS[self.rng.usize(..reachable)] + self.rng.usize(..3) - 1,
        }
    }

    fn place(&mut self, len: usize) -> Range<usize> {
        let room = self.size - len;
        let start = match self.rng.u8(..4) {
            0 => room,
            1 => self.rng.usize(..=room.min(17)),
            _ => self.rng.usize(..=room),
        };
        start..start + len
    }

    /// Two different buffers.
    fn pair(&mut self) -> [&mut Modelled; 2] {
        self.rng.shuffle(&mut self.buffers);
        let [src, dst] = self.buffers.first_chunk_mut().unwrap();
        println!("  {:?} and {:?}", src.sort, dst.sort);
        [src, dst]
    }

    fn step(&mut self) {
        let (queue, len, action) = (self.queue(), self.length(), self.rng.u8(..20));
        let (from, to) = (self.place(len), self.place(len));
        println!("action {action} on {queue:?}, from {from:?} to {to:?}");
        match action {
            0..=8 => self.copy(&queue, from, to, action > 1),
            9 | 10 => self.upload(&queue, to),
            11 | 12 => self.download(&queue, from),
            13 => self.copy_pieces(&queue),
            14 => self.copy_2d(&queue),
            15 => {
                let bytes = random::bytes(self.rng.u64(..), len);
                let [src, dst] = self.pair();
                assert_same(&src.real.read(&queue, from.clone()), &src.model[from]);
                dst.real.write(&queue, to.start, &bytes);
                dst.model[to].copy_from_slice(&bytes);
            }
            16 => {
                let index = self.rng.usize(..self.buffers.len());
                let sort = self.buffers.swap_remove(index).sort;
                let buffer = self.new_buffer(sort);
                self.buffers.push(buffer);
            }
            17 | 18 => stall(&queue, Duration::from_micros(self.rng.u64(..5000))),
            _ => match self.rng.u8(..4) {
                0 => cuheap::trim(),
                1 => self.finish_downloads(),
                _ => queue.wait_for(&self.queue()).unwrap(),
            },
        }
    }

    fn copy(&mut self, queue: &Queue, from: Range<usize>, to: Range<usize>, queued: bool) {
        let [src, dst] = self.pair();
        dst.model[to.clone()].copy_from_slice(&src.model[from.clone()]);
        if queued
            && let Some(src) = src.real.tracked(from.clone())
            && let Some(mut dst) = dst.real.tracked_mut(to.clone())
        {
            return drop(queue.copy_async(&*src, &mut *dst).unwrap());
        }
        let (src, mut dst) = (src.real.part(from), dst.real.part_mut(to));
        match queued {
            true => queue
                .scope(|scope| scope.copy(&*src, &mut *dst).map(drop))
                .unwrap(),
            false => queue.copy(&*src, &mut *dst).unwrap(),
        }
    }

    fn upload(&mut self, queue: &Queue, to: Range<usize>) {
        let bytes = random::bytes(self.rng.u64(..), to.len());
        let [dst, _] = self.pair();
        if let Some(mut real) = dst.real.tracked_mut(to.clone()) {
            dst.model[to].copy_from_slice(&bytes);
            drop(queue.upload_async(bytes, &mut *real).unwrap());
        }
    }

    fn download(&mut self, queue: &Queue, from: Range<usize>) {
        let [src, _] = self.pair();
        let started = src.real.tracked(from.clone()).map(|real| {
            let transfer = queue.download_async(&*real, vec![0; from.len()]).unwrap();
            (transfer, src.model[from].to_vec())
        });
        self.downloads.extend(started);
    }

    fn finish_downloads(&mut self) {
        for (transfer, expected) in self.downloads.drain(..) {
            assert_same(&transfer.wait().unwrap(), &expected);
        }
    }

    fn copy_pieces(&mut self, queue: &Queue) {
        let count = self.rng.choice([1, 4, 5, 40, 300]).unwrap();
        let (size, share) = (self.size, self.size / count);
        let piece = |index| {
            let len = self.length().min(share);
            let dst = index * share + self.rng.usize(..=share - len);
            Piece {
                src: self.place(len).start,
                dst,
                len,
            }
        };
        let mut pieces: Vec<_> = (0..count).map(piece).collect();
        self.rng.shuffle(&mut pieces);
        let [src, dst] = self.pair();
        for piece in &pieces {
            dst.model[piece.dst..][..piece.len]
                .copy_from_slice(&src.model[piece.src..][..piece.len]);
        }
        let (src, mut dst) = (src.real.part(0..size), dst.real.part_mut(0..size));
        queue.copy_pieces(&*src, &mut *dst, &pieces).unwrap();
    }

    fn copy_2d(&mut self, queue: &Queue) {
        let (size, width) = (self.size, self.length().clamp(1, self.size / 3));
        let pitches = [(); 2].map(|()| width + self.rng.choice([0, 1, 17, 256]).unwrap());
        let rows = self
            .rng
            .usize(..=(size / pitches[0].max(pitches[1])).min(3000));
        let [from, to] = pitches.map(|pitch| {
            let (row, column) = (
                self.rng.usize(..=size / pitch - rows),
                self.rng.usize(..=pitch - width),
            );
            Rect::new(row..row + rows, column..column + width, pitch)
        });
        println!("  {from:?} to {to:?}");
        let [src, dst] = self.pair();
        let start = |rect: &Rect, row| (rect.rows.start + row) * rect.pitch + rect.columns.start;
        for row in 0..rows {
            dst.model[start(&to, row)..][..width]
                .copy_from_slice(&src.model[start(&from, row)..][..width]);
        }
        let (src, mut dst) = (src.real.part(0..size), dst.real.part_mut(0..size));
        queue.copy_2d(&*src, from, &mut *dst, to).unwrap();
    }
}
