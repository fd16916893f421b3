//! Ordinary work for a global allocator. Each thread does the same amount, whatever the allocator,
//! and returns a checksum of what it read back from its blocks.

use std::collections::{BTreeMap, VecDeque};
use std::hint::black_box;
use std::sync::Mutex;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread;

use fastrand::Rng;
use serde_json::{Value, json};

use crate::harness::{KIB, MIB};

/// One round of one thread, given the thread's number.
pub type Work = Box<dyn Fn(usize, &mut Rng) -> u64 + Sync>;

pub struct Workload {
    pub name: &'static str,
    /// Makes the work for this many threads.
    pub prepare: fn(usize) -> Work,
}

pub const WORKLOADS: [Workload; 8] = [
    Workload {
        name: "small pairs",
        prepare: |_| Box::new(|_, rng| small_pairs(rng)),
    },
    Workload {
        name: "mixed churn",
        prepare: |_| Box::new(|_, rng| mixed_churn(rng)),
    },
    Workload {
        name: "cross-thread frees",
        prepare: cross_thread_frees,
    },
    Workload {
        name: "short-lived threads",
        prepare: |_| Box::new(|_, rng| short_lived_threads(rng)),
    },
    Workload {
        name: "Vec growth",
        prepare: |_| Box::new(|_, rng| vec_growth(rng)),
    },
    Workload {
        name: "1 to 64 MiB buffers",
        prepare: |_| Box::new(|_, rng| large_buffers(rng)),
    },
    Workload {
        name: "BTreeMap",
        prepare: |_| Box::new(|_, rng| btree_map(rng)),
    },
    Workload {
        name: "JSON parsing",
        prepare: |_| json_parsing(),
    },
];

/// A block of `size` bytes whose first holds `tag`.
fn block(size: usize, tag: u8) -> Vec<u8> {
    let mut block = Vec::with_capacity(size);
    block.push(tag);
    black_box(block.as_mut_ptr());
    block
}

fn tags(blocks: impl IntoIterator<Item = Vec<u8>>) -> u64 {
    blocks.into_iter().map(|block| u64::from(block[0])).sum()
}

/// A size from `least` up to `most`, both powers of two. Each doubling is as likely as the next.
pub fn spread(rng: &mut Rng, least: usize, most: usize) -> usize {
    let floor = 1 << rng.u32(least.ilog2()..most.ilog2());
    rng.usize(floor..2 * floor)
}

/// Allocates 8 to 256 bytes, and frees them at once.
fn small_pairs(rng: &mut Rng) -> u64 {
    tags((0..1_500_000).map(|index| block(rng.usize(8..=256), index as u8)))
}

/// Replaces random members of a live set. Most are small, some take pages, and a few are large.
fn mixed_churn(rng: &mut Rng) -> u64 {
    let new = |rng: &mut Rng| {
        let size = match rng.u32(0..1000) {
            0..900 => spread(rng, 8, 512),
            900..995 => spread(rng, 512, 16 * KIB),
            _ => spread(rng, 16 * KIB, 512 * KIB),
        };
        block(size, rng.u8(..))
    };
    let mut live: Vec<_> = (0..10_000).map(|_| new(rng)).collect();
    tags((0..300_000).map(|_| {
        let index = rng.usize(..live.len());
        std::mem::replace(&mut live[index], new(rng))
    }))
}

/// Each thread sends batches of messages to the next in a ring, which frees them. A lone thread gets
/// a partner that only frees.
fn cross_thread_frees(threads: usize) -> Work {
    const BATCHES: usize = 600;
    const IN_FLIGHT: usize = 16;
    type Batch = Vec<Vec<u8>>;
    let channel = |_| {
        let (sender, receiver) = sync_channel(IN_FLIGHT + 1);
        (sender, Mutex::new(receiver))
    };
    let ring: Vec<(SyncSender<Batch>, Mutex<Receiver<Batch>>)> =
        (0..threads).map(channel).collect();
    Box::new(move |thread, rng| {
        let mut send = || {
            let batch = (0..500)
                .map(|_| block(spread(rng, 16, KIB), rng.u8(..)))
                .collect();
            ring[(thread + 1) % threads]
                .0
                .send(batch)
                .expect("the ring is whole");
        };
        let receive = || {
            tags(
                ring[thread]
                    .1
                    .lock()
                    .unwrap()
                    .recv()
                    .expect("the ring is whole"),
            )
        };
        if threads == 1 {
            return thread::scope(|scope| {
                let partner = scope.spawn(|| (0..BATCHES).map(|_| receive()).sum());
                (0..BATCHES).for_each(|_| send());
                partner.join().unwrap()
            });
        }
        let step = |step| {
            if step < BATCHES {
                send();
            }
            if step >= IN_FLIGHT { receive() } else { 0 }
        };
        (0..BATCHES + IN_FLIGHT).map(step).sum()
    })
}

/// Starts one thread after another. Each builds some blocks, and a tenth of them outlive it.
fn short_lived_threads(rng: &mut Rng) -> u64 {
    let mut results = VecDeque::new();
    let mut sum = 0;
    for _ in 0..60 {
        let mut rng = rng.fork();
        let task = thread::spawn(move || {
            let new = |_| block(spread(&mut rng, 16, 2 * KIB), rng.u8(..));
            let blocks: Vec<_> = (0..2000).map(new).collect();
            blocks.into_iter().step_by(10).collect::<Vec<_>>()
        });
        results.push_back(task.join().unwrap());
        if results.len() > 8 {
            sum += tags(results.pop_front().unwrap());
        }
    }
    sum
}

/// Grows four vectors side by side from nothing, to as little as 64 bytes or as much as 8 MiB.
fn vec_growth(rng: &mut Rng) -> u64 {
    let grow = |index| {
        let most = if index % 100 == 0 { 8 * MIB } else { 16 * KIB };
        let mut vectors: [Vec<u64>; 4] = Default::default();
        let record: [u64; 4] = std::array::from_fn(|_| rng.u64(..256));
        for _ in 0..spread(rng, 64, most) / size_of_val(&record) {
            vectors
                .iter_mut()
                .for_each(|vector| vector.extend_from_slice(&record));
        }
        black_box(&vectors)
            .iter()
            .map(|vector| vector[0] + vector[vector.len() - 1])
            .sum::<u64>()
    };
    (0..2000).map(grow).sum()
}

/// Allocates buffers and writes to each of their pages. The last two stay alive.
fn large_buffers(rng: &mut Rng) -> u64 {
    let mut live = [block(MIB, 0), block(MIB, 0)];
    tags((0..16).map(|index| {
        let mut buffer = block(spread(rng, MIB, 64 * MIB), rng.u8(..));
        for page in buffer.spare_capacity_mut().chunks_mut(4 * KIB) {
            page[0].write(1);
        }
        std::mem::replace(&mut live[index % 2], black_box(buffer))
    }))
}

/// Inserts and removes entries whose keys and values are on the heap.
fn btree_map(rng: &mut Rng) -> u64 {
    let mut map = BTreeMap::new();
    tags((0..50_000).filter_map(|_| {
        let key = format!("user/{}", rng.u32(..30_000));
        match rng.u32(..4) {
            0 => map.remove(&key),
            _ => map.insert(key, block(spread(rng, 16, 256), rng.u8(..))),
        }
    }))
}

/// Parses a document of about 1 MB into a tree, and drops the tree.
fn json_parsing() -> Work {
    let rng = &mut Rng::with_seed(0);
    let text = |rng: &mut Rng, most| -> String {
        (0..rng.usize(3..most)).map(|_| rng.alphabetic()).collect()
    };
    let record = |id| {
        json!({
            "id": id,
            "name": text(rng, 24),
            "body": text(rng, 300),
            "tags": (0..rng.u32(..8)).map(|_| text(rng, 12)).collect::<Value>(),
            "place": { "city": text(rng, 16), "position": [rng.f64(), rng.f64()] },
        })
    };
    let document = (0..3000).map(record).collect::<Value>().to_string();
    Box::new(move |_, _| {
        let parse = |_| {
            let records: Vec<Value> = serde_json::from_str(&document).expect("it is JSON");
            records
                .iter()
                .filter_map(|record| record["id"].as_u64())
                .sum::<u64>()
        };
        (0..3).map(parse).sum()
    })
}
