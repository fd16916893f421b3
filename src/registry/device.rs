//! Device blocks, which are packed too finely for the page map.
//!
//! They lie in a tree shaped like a page table: a slot that one block covers points to that block's
//! record, and one that is partly covered points to a finer node. Writers take a lock; readers
//! never wait. Nodes and records are recycled at once, so a reader of an address that is not live
//! may stray, and what it finds is checked against the address. The path to a live one is stable.

use std::ops::Range;
use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::meta::Zeroed;
use super::{Addressing, Block};
use crate::base::Kind;
use crate::base::sync::{Lock, Word};

const FAN_BITS: u32 = 6;
const FAN: usize = 1 << FAN_BITS;
/// Device blocks are aligned to 256 bytes.
const FINEST_SHIFT: u32 = 8;
const ROOT_SHIFT: u32 = FINEST_SHIFT + 6 * FAN_BITS;
/// Marks a slot that points to a record, not a node.
const RECORD: usize = 1;

struct TreeNode {
    slots: [AtomicUsize; FAN],
    /// How many slots are filled; for a spare node, the next spare one.
    filled: AtomicUsize,
}

#[derive(Default)]
struct DeviceRecord<W = AtomicUsize> {
    /// Odd while the record is being written.
    version: W,
    /// Base, size and ordinal. A spare record has size 0, and the next spare one as its base.
    fields: [W; 3],
}

// SAFETY: it holds only integers.
unsafe impl Zeroed for TreeNode {}
// SAFETY: it holds only integers.
unsafe impl Zeroed for DeviceRecord {}

impl<W: Word> DeviceRecord<W> {
    fn write(&self, values: [usize; 3]) {
        let version = self.version.get(Relaxed);
        self.version.set(version + 1, Relaxed);
        for (field, value) in self.fields.iter().zip(values) {
            // A reader that sees this value then sees that the version has moved.
            field.set(value, Release);
        }
        self.version.set(version + 2, Release);
    }

    /// `None` if a write got in the way, which never happens to a live block's record.
    fn read(&self) -> Option<[usize; 3]> {
        let version = self.version.get(Acquire);
        let values = self.fields.each_ref().map(|field| field.get(Acquire));
        (version & 1 == 0 && self.version.get(Relaxed) == version).then_some(values)
    }
}

static ROOT: TreeNode = TreeNode {
    slots: [const { AtomicUsize::new(0) }; FAN],
    filled: AtomicUsize::new(0),
};

/// The heads of the spare lists.
pub(super) struct Writer {
    nodes: usize,
    records: usize,
}

pub(super) static WRITER: Lock<Writer> = Lock::new(Writer {
    nodes: 0,
    records: 0,
});

enum Child {
    Empty,
    Node(&'static TreeNode),
    Record(&'static DeviceRecord),
}

impl Child {
    #[inline]
    fn of(word: usize) -> Self {
        // SAFETY: words come from `word_of`, and nodes and records are never unmapped.
        unsafe {
            match word {
                0 => Self::Empty,
                _ if word & RECORD == 0 => Self::Node(&*(word as *const TreeNode)),
                _ => Self::Record(&*((word - RECORD) as *const DeviceRecord)),
            }
        }
    }
}

fn word_of<T>(item: &'static T) -> usize {
    ptr::from_ref(item) as usize
}

fn record_at(addr: usize) -> Option<&'static DeviceRecord> {
    let (mut node, mut shift) = (&ROOT, ROOT_SHIFT);
    loop {
        match Child::of(node.slots[(addr >> shift) % FAN].load(Acquire)) {
            Child::Record(record) => return Some(record),
            Child::Node(child) if shift > FINEST_SHIFT => (node, shift) = (child, shift - FAN_BITS),
            _ => return None,
        }
    }
}

pub(crate) fn device_at(addr: usize) -> Option<Block> {
    let [base, size, ordinal] = record_at(addr)?.read()?;
    (addr.wrapping_sub(base) < size).then_some(Block {
        base,
        size,
        addressing: Addressing::on_gpu(Kind::Device, ordinal, 0),
    })
}

/// Makes a device block known to lookups.
pub(crate) fn insert_device(base: u64, size: usize, ordinal: usize) {
    if size == 0 {
        return;
    }
    let counters = Kind::Device.counters();
    counters.count_driver_call();
    counters.in_use.add(size);
    counters.reserved.add(size);
    let mut writer = WRITER.lock();
    let record = match Child::of(writer.records) {
        Child::Record(spare) => {
            writer.records = spare.fields[0].load(Relaxed);
            Some(spare)
        }
        _ => DeviceRecord::leak(),
    };
    if let Some(record) = record {
        record.write([base as usize, size, ordinal]);
        let word = word_of(record) | RECORD;
        writer.paint(&ROOT, ROOT_SHIFT, granules(base, size), word);
    }
}

/// Changes how many of a block's bytes are in use, and found by lookups, within the size that it was
/// inserted with. Only the block's owner may call it.
#[inline]
pub(crate) fn resize_device(base: u64, old: usize, new: usize) {
    let in_use = &Kind::Device.counters().in_use;
    match new.checked_sub(old) {
        Some(more) => in_use.add(more),
        None => in_use.sub(old - new),
    }
    if let Some(record) = record_at(base as usize) {
        record.write([base as usize, new, record.fields[2].load(Relaxed)]);
    }
}

/// Undoes [`insert_device`] of `size` bytes, of which `in_use` are in use now. Call it before the block
/// is freed, when its address may be reused.
pub(crate) fn remove_device(base: u64, size: usize, in_use: usize) {
    if size == 0 {
        return;
    }
    let counters = Kind::Device.counters();
    counters.count_driver_call();
    counters.in_use.sub(in_use);
    counters.reserved.sub(size);
    let mut writer = WRITER.lock();
    if let Some(record) = record_at(base as usize) {
        writer.paint(&ROOT, ROOT_SHIFT, granules(base, size), 0);
        record.write([writer.records, 0, 0]);
        writer.records = word_of(record) | RECORD;
    }
}

fn granules(base: u64, size: usize) -> Range<usize> {
    let base = base as usize;
    base..(base + size).next_multiple_of(1 << FINEST_SHIFT)
}

impl Writer {
    /// Sets every slot under `node` that `range` covers to `word`.
    fn paint(&mut self, node: &TreeNode, shift: u32, range: Range<usize>, word: usize) {
        let mut filled = node.filled.load(Relaxed);
        for index in range.start >> shift..=(range.end - 1) >> shift {
            let slot = &node.slots[index % FAN];
            let old = slot.load(Relaxed);
            let part = range.start.max(index << shift)..range.end.min((index + 1) << shift);
            let new = if part.len() == 1 << shift || shift == FINEST_SHIFT {
                word
            } else {
                self.paint_below(old, shift - FAN_BITS, part, word)
            };
            if new != old {
                slot.store(new, Release);
                filled = filled + usize::from(old == 0) - usize::from(new == 0);
            }
        }
        node.filled.store(filled, Relaxed);
    }

    /// Paints under a slot that holds `old`, and gives what the slot should hold then.
    fn paint_below(&mut self, old: usize, shift: u32, range: Range<usize>, word: usize) -> usize {
        let child = match (Child::of(old), Child::of(self.nodes)) {
            (Child::Node(child), _) => Some(child),
            (_, Child::Node(spare)) => {
                self.nodes = spare.filled.load(Relaxed);
                spare.filled.store(0, Relaxed);
                Some(spare)
            }
            _ => TreeNode::leak(),
        };
        let Some(child) = child else { return old };
        self.paint(child, shift, range, word);
        if child.filled.load(Relaxed) > 0 {
            return word_of(child);
        }
        child.filled.store(self.nodes, Relaxed);
        self.nodes = word_of(child);
        0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_of_every_size_are_found_until_they_are_removed() {
        let mut random = fastrand::Rng::with_seed(7);
        // Above anything that a process maps.
        let mut next = 1 << 49;
        let mut blocks = Vec::new();
        for ordinal in 0..1000 {
            let most = 1 << random.u32(0..36);
            let size = random.usize(1..=most);
            insert_device(next as u64, size, ordinal);
            blocks.push((next, size, ordinal));
            next = (next + size).next_multiple_of(256);
        }
        random.shuffle(&mut blocks);
        for (base, size, ordinal) in blocks {
            let inside = [base, base + random.usize(..size), base + size - 1];
            for addr in inside {
                let block = device_at(addr).unwrap();
                assert_eq!((block.base, block.size), (base, size));
                assert_eq!(block.ordinal(), Some(ordinal));
            }
            resize_device(base as u64, size, size - 1);
            assert_eq!(device_at(base + size - 1), None);
            remove_device(base as u64, size, size - 1);
            assert_eq!(inside.map(device_at), [None; 3]);
        }
        assert_eq!(ROOT.slots[(next >> ROOT_SHIFT) % FAN].load(Relaxed), 0);
    }

    #[cfg(loom)]
    #[test]
    fn loom_a_recycled_record_is_never_read_torn() {
        loom::model(|| {
            let record =
                std::sync::Arc::new(DeviceRecord::<loom::sync::atomic::AtomicUsize>::default());
            record.write([1; 3]);
            let theirs = record.clone();
            let writer = loom::thread::spawn(move || theirs.write([2; 3]));
            assert!(matches!(record.read(), None | Some([1, 1, 1] | [2, 2, 2])));
            writer.join().unwrap();
            assert_eq!(record.read(), Some([2; 3]));
        });
    }
}
