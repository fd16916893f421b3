//! Plays random allocations, resizes and frees against a model of what each block holds.

use std::alloc::{GlobalAlloc, Layout};
use std::collections::BTreeMap;
use std::ptr::NonNull;

use cuheap::allocator_api2::alloc::{AllocError, Allocator};
use cuheap::{Kind, lookup, validate_heap};
use fastrand::Rng;

/// A global allocator, through the interface of the others.
pub struct Global<'a, A>(pub &'a A);

fn block(start: *mut u8, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
    let start = NonNull::new(start).ok_or(AllocError)?;
    Ok(NonNull::slice_from_raw_parts(start, layout.size()))
}

// SAFETY: it forwards, and the model asks for no empty block and changes no alignment.
#[allow(clippy::undocumented_unsafe_blocks)]
unsafe impl<A: GlobalAlloc> Allocator for Global<'_, A> {
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        block(unsafe { self.0.alloc(layout) }, layout)
    }

    fn allocate_zeroed(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        block(unsafe { self.0.alloc_zeroed(layout) }, layout)
    }

    unsafe fn deallocate(&self, start: NonNull<u8>, layout: Layout) {
        unsafe { self.0.dealloc(start.as_ptr(), layout) }
    }

    unsafe fn grow(
        &self,
        start: NonNull<u8>,
        old: Layout,
        new: Layout,
    ) -> Result<NonNull<[u8]>, AllocError> {
        block(
            unsafe { self.0.realloc(start.as_ptr(), old, new.size()) },
            new,
        )
    }

    unsafe fn shrink(
        &self,
        start: NonNull<u8>,
        old: Layout,
        new: Layout,
    ) -> Result<NonNull<[u8]>, AllocError> {
        unsafe { self.grow(start, old, new) }
    }
}

/// A live block, every byte of which is `fill`.
#[derive(Clone, Copy)]
struct Live {
    layout: Layout,
    fill: u8,
}

/// The blocks that one player holds, by address.
#[derive(Default)]
pub struct Model(BTreeMap<usize, Live>);

pub fn holds_only(bytes: &[u8], byte: u8) -> bool {
    bytes[0] == byte && bytes[1..] == bytes[..bytes.len() - 1]
}

fn block_holds(addr: usize, len: usize, fill: u8) -> bool {
    // SAFETY: the callers pass live, initialised blocks.
    holds_only(
        unsafe { std::slice::from_raw_parts(addr as *const u8, len) },
        fill,
    )
}

fn random_size(random: &mut Rng) -> usize {
    let bits = match random.u8(..100) {
        0..65 => random.u32(0..=10),
        65..97 => random.u32(10..=18),
        _ => random.u32(18..=23),
    };
    match random.u8(..4) {
        0 => ((1 << bits) + random.usize(..3)).max(2) - 1,
        _ => random.usize(1..=1 << bits),
    }
}

impl Model {
    fn enter(&mut self, addr: usize, layout: Layout, fill: u8, kind: Option<Kind>) {
        let end = addr + layout.size();
        assert!(
            addr.is_multiple_of(layout.align()),
            "{layout:?} at {addr:#x}"
        );
        let below = self.0.range(..end).next_back();
        assert!(below.is_none_or(|(start, live)| start + live.layout.size() <= addr));
        for inside in [addr, addr.midpoint(end), end - 1] {
            let found = lookup(inside as *const u8).expect("a live block is found");
            assert_eq!(found.base().addr(), addr);
            assert!(found.size() >= layout.size());
            assert!(kind.is_none_or(|kind| kind == found.kind()), "{found:?}");
        }
        // SAFETY: the block was just allocated.
        unsafe { (addr as *mut u8).write_bytes(fill, layout.size()) };
        self.0.insert(addr, Live { layout, fill });
    }

    fn leave(&mut self, addr: usize) -> (NonNull<u8>, Live) {
        let live = self.0.remove(&addr).unwrap();
        assert!(block_holds(addr, live.layout.size(), live.fill));
        (NonNull::new(addr as *mut u8).unwrap(), live)
    }

    /// Takes `steps` random steps. New blocks must be of `kind`, where one is given.
    pub fn play(&mut self, heap: &impl Allocator, kind: Option<Kind>, seed: u64, steps: usize) {
        println!("seed {seed}");
        let mut random = Rng::with_seed(seed);
        for step in 0..steps {
            let (size, fill) = (random_size(&mut random), random.u8(1..));
            // The heap fills and empties in waves.
            let allocates = random.u8(..100) < if step / 700 % 2 == 0 { 65 } else { 25 };
            let victim = (!allocates && !self.0.is_empty())
                .then(|| *self.0.keys().nth(random.usize(..self.0.len())).unwrap());
            match victim.map(|addr| self.leave(addr)) {
                None => {
                    let most = if random.u8(..20) == 0 { 23 } else { 4 };
                    let layout = Layout::from_size_align(size, 1 << random.u32(0..=most)).unwrap();
                    let addr = if random.bool() {
                        let addr = heap.allocate_zeroed(layout).unwrap().addr().get();
                        assert!(block_holds(addr, size, 0), "{layout:?} is not zeroed");
                        addr
                    } else {
                        heap.allocate(layout).unwrap().addr().get()
                    };
                    self.enter(addr, layout, fill, kind);
                }
                Some((
                    start,
                    Live {
                        layout: old,
                        fill: old_fill,
                    },
                )) if random.u8(..3) == 0 => {
                    let near = random.usize(old.size().div_ceil(2)..=2 * old.size().min(8 << 20));
                    let size = if random.bool() { size } else { near };
                    let new = Layout::from_size_align(size, old.align()).unwrap();
                    // SAFETY: the block is live, and has the layout `old`.
                    let moved = unsafe {
                        match size < old.size() {
                            true => heap.shrink(start, old, new),
                            false => heap.grow(start, old, new),
                        }
                    };
                    let addr = moved.unwrap().addr().get();
                    assert!(block_holds(addr, size.min(old.size()), old_fill));
                    self.enter(addr, new, fill, kind);
                }
                // SAFETY: the block is live, and has this layout.
                Some((start, live)) => unsafe { heap.deallocate(start, live.layout) },
            }
            if step % 250 == 0 {
                validate_heap().unwrap();
            }
            if random.u16(..1500) == 0 {
                cuheap::trim();
            }
        }
    }

    pub fn free_all(mut self, heap: &impl Allocator) {
        while let Some((&addr, _)) = self.0.first_key_value() {
            let (start, live) = self.leave(addr);
            // SAFETY: the block is live, and has this layout.
            unsafe { heap.deallocate(start, live.layout) };
        }
        validate_heap().unwrap();
    }
}

/// Three threads play at once. Each round has new threads, which inherit others' blocks.
pub fn play_on_threads(heap: &(impl Allocator + Sync), kind: Option<Kind>) {
    let first_seed = std::env::var("SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut models: [Model; 3] = Default::default();
    for round in 0..3 {
        std::thread::scope(|threads| {
            for (player, model) in (0..).zip(&mut models) {
                threads.spawn(move || {
                    model.play(heap, kind, first_seed * 100 + round * 10 + player, 2000)
                });
            }
        });
        models.rotate_left(1);
    }
    models.into_iter().for_each(|model| model.free_all(heap));
}
