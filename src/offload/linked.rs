//! Whether a kernel can follow the pointers in a linked argument.
//!
//! The argument's type is unknown, so its words are searched as a conservative garbage collector
//! would: one that points into a block is taken for a pointer.

use std::collections::{BTreeMap, HashSet};
use std::hint::black_box;
use std::ops::Range;
use std::sync::Mutex;

use super::mapping::{may_be_written, overlap};
use super::section::{fallbacks, is_checked, is_strict};
use super::table::Table;
use super::{Site, fault};
use crate::base::lock;
use crate::gpu::{Access, ByteRange};
use crate::heap::{self, Watch};
use crate::registry::Block;
use crate::{Kind, Queue, Result, kind_of, lookup};

const WORD: usize = size_of::<usize>();
/// Linux maps nothing outside this unless a program asks it to.
const ADDRESSES: Range<usize> = 1 << 16..1 << 48;

/// Managed arguments that have passed, by their start: their end, their block, and how many
/// fallbacks there had been. A search brings pages to the host, so it is not repeated at each launch.
static PASSED: Mutex<BTreeMap<u64, (u64, Watch, u64)>> = Mutex::new(BTreeMap::new());

/// Whether kernels know the block by the address that the program has.
fn is_reachable(block: &Block) -> bool {
    block.kind() == Kind::Device || block.is_at_own_address()
}

/// Fails if `root`, which is `kind` and which kernels reach, points to memory that they do not.
///
/// # Safety
/// `root` is borrowed.
pub(super) unsafe fn require_reachable_contents(
    queue: &Queue,
    site: Site,
    root: &ByteRange,
    kind: Kind,
) -> Result<()> {
    // The smallest block shows what the allocator, its policy and its minimum size serve.
    let probe = lookup(&raw const **black_box(&Box::new(0u8)));
    let fallbacks = fallbacks(kind);
    let is_heap_reachable = fallbacks == 0 && probe.as_ref().is_some_and(is_reachable);
    let mirrored = match is_strict() {
        true => Vec::new(),
        false => conflicting_mirrors(queue, root, kind)?,
    };
    if mirrored.iter().any(|bytes| overlap(bytes, &root.bytes())) {
        return Err(fault::linked_to_mirror(site, root, root.address as usize));
    }
    let has_passed = || {
        (lock(&PASSED).get(&root.address)).is_some_and(|(end, watch, then)| {
            (*end, *then) == (root.bytes().end, fallbacks) && watch.is_live()
        })
    };
    // The host cannot have changed a box since a kernel that is still writing it was launched.
    if may_be_written(root)
        || kind == Kind::Managed
            && !is_checked()
            && mirrored.is_empty()
            && (is_heap_reachable || has_passed())
    {
        return Ok(());
    }
    let foreign = probe.map_or_else(foreign_heaps, |_| Vec::new());
    // Old pointers lie in the unused ends of blocks. Where every block is reachable, following them
    // could find nothing but false alarms.
    let mut search = PointerSearch {
        mirrored,
        foreign,
        descends: !is_heap_reachable,
        seen: HashSet::new(),
        pending: Vec::new(),
    };
    // SAFETY: the caller has borrowed the root.
    match unsafe { search.run(root.address as usize..root.bytes().end as usize) } {
        Some(BadPointer::Unreachable(at)) => {
            return Err(fault::linked_to_plain(site, root, at, kind));
        }
        Some(BadPointer::Mirrored(at)) => return Err(fault::linked_to_mirror(site, root, at)),
        None => {}
    }
    if kind == Kind::Managed
        && let Some(watch) = heap::watch(root.address as usize)
    {
        let mut passed = lock(&PASSED);
        if passed.len() == passed.len().next_power_of_two() {
            passed.retain(|_, (_, watch, _)| watch.is_live());
        }
        passed.insert(root.address, (root.bytes().end, watch, fallbacks));
    }
    Ok(())
}

/// The ranges of `kind` whose mirrors have results that a kernel on `root` would miss, or would
/// miss the results of that kernel. They are in order.
fn conflicting_mirrors(queue: &Queue, root: &ByteRange, kind: Kind) -> Result<Vec<Range<u64>>> {
    let entries = Table::of(queue).lock()?;
    let conflicting = entries.live().filter(|mapping| {
        lookup(mapping.host.address as *const u8).is_some_and(|block| block.kind() == kind)
            && (root.access == Access::Write || mapping.has_results())
    });
    Ok(conflicting.map(|mapping| mapping.host.bytes()).collect())
}

/// The private writable memory with no file, in which another allocator keeps its blocks, in order.
fn foreign_heaps() -> Vec<Range<u64>> {
    let heap = |line: &str| {
        let mut fields = line.split_whitespace();
        let ((start, end), access) = (fields.next()?.split_once('-')?, fields.next()?);
        let is_heap = access == "rw-p" && matches!(fields.nth(3), None | Some("[heap]"));
        let address = |hex| u64::from_str_radix(hex, 16).ok();
        is_heap.then_some(address(start)?..address(end)?)
    };
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    maps.lines().filter_map(heap).collect()
}

fn is_among(ordered: &[Range<u64>], address: usize) -> bool {
    let index = ordered.partition_point(|range| range.end <= address as u64);
    (ordered.get(index)).is_some_and(|range| range.contains(&(address as u64)))
}

enum BadPointer {
    Unreachable(usize),
    Mirrored(usize),
}

struct PointerSearch {
    mirrored: Vec<Range<u64>>,
    foreign: Vec<Range<u64>>,
    /// Whether it goes on into the blocks that the root points to.
    descends: bool,
    seen: HashSet<usize>,
    pending: Vec<Range<usize>>,
}

impl PointerSearch {
    /// # Safety
    /// `root` is readable.
    unsafe fn run(&mut self, root: Range<usize>) -> Option<BadPointer> {
        let (mut bytes, mut is_root) = (root, true);
        loop {
            let words = bytes.start.next_multiple_of(WORD)..bytes.end / WORD * WORD;
            for at in words.step_by(WORD) {
                // SAFETY: the word lies in the root or in a block of the heap's, so it is mapped.
                // It may be padding, about which a volatile read lets the compiler assume nothing.
                let word = unsafe { (at as *const usize).read_volatile() };
                if ADDRESSES.contains(&word)
                    && let Some(bad) = self.visit(word, is_root)
                {
                    return Some(bad);
                }
            }
            (bytes, is_root) = (self.pending.pop()?, false);
        }
    }

    fn visit(&mut self, address: usize, is_in_root: bool) -> Option<BadPointer> {
        let Some(block) = lookup(address as *const u8) else {
            // Other allocators align their blocks to a word at least.
            let is_plain = address.is_multiple_of(WORD)
                && is_among(&self.foreign, address)
                && kind_of(address as *const u8) == Kind::Plain;
            return is_plain.then_some(BadPointer::Unreachable(address));
        };
        let base = block.base().addr();
        // Below the root lie mostly numbers, which hardly ever equal the very start of a block.
        if !is_in_root && address != base {
            return None;
        }
        if !is_reachable(&block) {
            return Some(BadPointer::Unreachable(address));
        }
        if is_among(&self.mirrored, address) {
            return Some(BadPointer::Mirrored(address));
        }
        if self.descends && block.kind() != Kind::Device && self.seen.insert(base) {
            self.pending.push(base..base + block.size());
        }
        None
    }
}
