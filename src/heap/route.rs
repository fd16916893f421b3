//! Which arena the global heap takes a block from, and what it does when that arena refuses.

use std::alloc::Layout;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};

use super::arena::{Arena, Intent};
use super::class::{Class, SMALL_MAX};
use super::thread::{self, Thread};
use super::{caution, idle, start};
use crate::backing::{self, Backing};
use crate::base::Kind;
use crate::base::process::is_before_main;
use crate::config::{Key, Policy, settings};
use crate::driver::{self, Refusal};

const UNSET: u8 = u8::MAX;
/// After a refusal, this many of a thread's small blocks go plain before it asks again.
const BACKOFF: u8 = u8::MAX;

/// `dealloc` puts a small block in the thread's cache without asking which arena it is from. That is
/// right while all caches and all blocks of its class are of one arena: this one, which the first
/// cache chose. Once another arena serves a class, the frees near its blocks ask.
static FIRST_HOME: AtomicU8 = AtomicU8::new(UNSET);
/// The backing of the global heap's pinned memory; that of boxes until there is such a heap.
static PINNED_BACKING: AtomicU8 = AtomicU8::new(Backing::Pinned as u8);
/// By constructor, once the settings are fixed: the policy's arena, and the least size that it takes.
static SETTLED: [OnceLock<(Arena, usize)>; 2] = [const { OnceLock::new() }; 2];
static REFUSING: [AtomicBool; Backing::ALL.len()] =
    [const { AtomicBool::new(false) }; Backing::ALL.len()];
/// By backing, why it will never serve the global heap.
static GIVEN_UP: [OnceLock<Refusal>; Backing::ALL.len()] =
    [const { OnceLock::new() }; Backing::ALL.len()];

/// The arena that every cache may take unmixed blocks for. `proposal` becomes it if none has.
pub(super) fn first_home(proposal: Arena) -> Arena {
    if FIRST_HOME.load(Relaxed) == UNSET {
        let _ = FIRST_HOME.compare_exchange(UNSET, proposal.0 as u8, Relaxed, Relaxed);
    }
    Arena(Backing::from_index(FIRST_HOME.load(Relaxed)))
}

/// The arena that `CUHEAP_RESERVE` is for.
pub(super) fn reserve_arena() -> Arena {
    match settings().policy() {
        Policy::Pinned => Arena(Backing::from_index(PINNED_BACKING.load(Relaxed))),
        _ => Arena(Backing::Pinned),
    }
}

/// Whether `arena` refused the last block that the global heap asked of it.
pub(super) fn is_refusing(arena: Arena) -> bool {
    REFUSING[arena.0 as usize].load(Relaxed)
}

impl Policy {
    pub(super) fn kind(self) -> Kind {
        match self {
            Self::NoManaged => Kind::Plain,
            Self::Pinned => Kind::Pinned,
            Self::Managed => Kind::Managed,
        }
    }
}

/// The kind that the settings give a block of `size` bytes.
#[inline]
fn kind_by_policy(size: usize) -> Kind {
    let settings = settings();
    match settings.policy() {
        policy if size >= settings.min_size_under(policy) => policy.kind(),
        _ => Kind::Plain,
    }
}

/// Routes the blocks of one of `Heap`'s constructors.
#[derive(Debug, Default)]
pub(super) struct Router {
    pub driver_visible: bool,
}

impl Router {
    #[inline]
    pub(super) fn backing_of(&self, kind: Kind, scoped: bool) -> Result<Backing, Refusal> {
        match kind {
            Kind::Pinned if self.driver_visible => Ok(Backing::Visible),
            Kind::Pinned => Ok(Backing::TwinHeap),
            Kind::Managed if self.driver_visible || scoped => Ok(Backing::Managed),
            Kind::Managed => Err(Refusal::SafeConstructor),
            _ => Ok(Backing::Plain),
        }
    }

    #[inline]
    fn arena_of(&self, kind: Kind, scoped: bool) -> Result<Arena, Refusal> {
        let backing = self.backing_of(kind, scoped)?;
        GIVEN_UP[backing as usize]
            .get()
            .map_or(Ok(Arena(backing)), |&refusal| Err(refusal))
    }

    /// The kind that this thread wants a block of `size` bytes to be, and the arena for it.
    #[inline]
    pub(super) fn route(&self, thread: &Thread, size: usize) -> (Kind, Result<Arena, Refusal>) {
        let scope = thread.scope.get();
        let kind = scope.unwrap_or_else(|| kind_by_policy(size));
        // What the runtime allocates before `main` is small and plain, and fixes nothing.
        if scope.is_none() && (size > SMALL_MAX || kind != Kind::Plain) {
            self.settle();
        }
        (kind, self.arena_of(kind, scope.is_some()))
    }

    #[inline]
    fn settled(&self) -> &'static OnceLock<(Arena, usize)> {
        &SETTLED[usize::from(self.driver_visible)]
    }

    /// Fixes the settings that choose a block's arena.
    #[inline]
    fn settle(&self) {
        if self.settled().get().is_none() {
            let settings = settings().fix(Key::Policy).fix(Key::MinSize);
            if let Ok(backing) = self.backing_of(settings.policy().kind(), false) {
                let _ = self.settled().set((Arena(backing), settings.min_size()));
            }
        }
    }

    /// Chooses the thread's home arena, and finds how far each constructor may use its cache.
    #[cold]
    fn open_cache(&self, thread: &'static Thread) -> [usize; 2] {
        start::shard();
        if let Ok(backing) = self.backing_of(Kind::Pinned, false) {
            PINNED_BACKING.store(backing as u8, Relaxed);
        }
        if settings().policy() == Policy::Pinned {
            reserve_arena().pin_reserve();
        }
        if let (_, Ok(arena)) = self.route(thread, 1)
            && FIRST_HOME.load(Relaxed) == UNSET
        {
            probe(arena);
        }
        if let (kind, Err(refusal)) = self.route(thread, 1)
            && !thread.has_cache()
        {
            // Once for the thread's small blocks, which its cache will serve uncounted.
            refusal.fall_back(kind);
        }
        let serving = |router: &Self, size| {
            router
                .arena_of(kind_by_policy(size), false)
                .unwrap_or(Arena::PLAIN)
        };
        let home = serving(self, 1);
        if first_home(home) != home {
            caution::note_mixed_caches();
        }
        thread.cache_from(home);
        [false, true].map(|driver_visible| {
            let router = Self { driver_visible };
            match (
                serving(&router, 1) == home,
                serving(&router, SMALL_MAX) == home,
            ) {
                (true, true) => SMALL_MAX,
                (true, false) => settings().min_size().saturating_sub(1).min(SMALL_MAX),
                (false, _) => 0,
            }
        })
    }

    /// Everything but a hit in the thread's cache. Gives null if there is no memory.
    #[inline(never)]
    pub(super) fn allocate_slowly(&self, layout: Layout, intent: Intent) -> *mut u8 {
        let thread = thread::current();
        if let (None, true, Some(&(wanted, least))) =
            (Class::of(layout), thread.is_routed(), self.settled().get())
        {
            let arena = if layout.size() < least {
                Arena::PLAIN
            } else {
                wanted
            };
            if !is_refusing(arena)
                && let Ok(addr) = arena.allocate_large(layout, intent, start::shard())
            {
                return addr as *mut u8;
            }
        }
        self.allocate_by_route(thread, layout, intent)
    }

    #[inline(never)]
    fn allocate_by_route(
        &self,
        thread: &'static Thread,
        layout: Layout,
        intent: Intent,
    ) -> *mut u8 {
        if !thread.is_routed() && thread.scope.get().is_none() {
            if self.driver_visible && settings().policy() != Policy::NoManaged && is_before_main() {
                return allocate_before_main(thread, layout, intent).unwrap_or(0) as *mut u8;
            }
            thread.reroute(|| self.open_cache(thread));
        }
        let (kind, arena) = self.route(thread, layout.size());
        let addr = match arena.and_then(|arena| allocate_or_back_off(thread, arena, layout, intent))
        {
            Ok(addr) => addr,
            Err(_) if kind == Kind::Plain => 0,
            Err(refusal) => {
                refusal.fall_back(kind);
                allocate_in(thread, Arena::PLAIN, layout, intent).unwrap_or(0)
            }
        };
        addr as *mut u8
    }
}

/// A plain block. Any other would start the driver, and `main` could no longer choose the GPU.
#[cold]
fn allocate_before_main(
    thread: &'static Thread,
    layout: Layout,
    intent: Intent,
) -> Result<usize, Refusal> {
    if kind_by_policy(1) == Kind::Plain {
        return allocate_in(thread, Arena::PLAIN, layout, intent);
    }
    // Were the plain arena to become the first home, every class would end up mixed.
    allocate_stranger(Arena::PLAIN, layout, intent)
}

/// A block from an arena that is not the first home.
fn allocate_stranger(arena: Arena, layout: Layout, intent: Intent) -> Result<usize, Refusal> {
    let addr = arena.allocate(layout, intent, start::shard())?;
    Class::of(layout).inspect(|&class| caution::note_stranger(class, addr));
    Ok(addr)
}

/// Finds out before the first cache is made whether `arena` can ever serve, so that a heap that
/// has to stay plain is as fast as a plain one.
fn probe(arena: Arena) {
    let outcome = match arena.0 {
        Backing::Visible => driver::ready(),
        Backing::Managed => {
            settings().fix(Key::ManagedLimit);
            backing::managed_limit()
        }
        _ => return,
    };
    if let Some(refusal) = outcome.err().filter(|refusal| refusal.is_final()) {
        give_up(arena, refusal);
    }
}

fn give_up(arena: Arena, refusal: Refusal) {
    let _ = GIVEN_UP[arena.0 as usize].set(refusal);
    REFUSING[arena.0 as usize].store(true, Relaxed);
}

#[inline]
fn allocate_or_back_off(
    thread: &'static Thread,
    arena: Arena,
    layout: Layout,
    intent: Intent,
) -> Result<usize, Refusal> {
    if arena == Arena::PLAIN {
        return allocate_in(thread, arena, layout, intent);
    }
    let small = Class::of(layout).is_some();
    let backoff = &thread.backoff[arena.0 as usize];
    if let (left @ 1.., refusal) = backoff.get()
        && small
    {
        backoff.set((left - 1, refusal));
        return Err(refusal);
    }
    let mut outcome = allocate_in(thread, arena, layout, intent);
    if let Err(refusal) = outcome
        && refusal.is_shortage()
        && !refusal.is_hopeless()
    {
        if thread.home().0.kind() == arena.0.kind() {
            thread.flush();
        }
        idle::make_room(arena.0.kind(), refusal, idle::PATIENTLY);
        outcome = allocate_in(thread, arena, layout, intent);
    }
    if outcome.is_err() != is_refusing(arena) {
        REFUSING[arena.0 as usize].store(outcome.is_err(), Relaxed);
    }
    let Err(refusal) = outcome else {
        return outcome;
    };
    if refusal.is_final() {
        give_up(arena, refusal);
        thread::ask_all_to_reroute();
    } else if small && refusal != Refusal::Forbidden {
        backoff.set((BACKOFF, refusal));
    }
    Err(refusal)
}

#[inline]
fn allocate_in(
    thread: &'static Thread,
    arena: Arena,
    layout: Layout,
    intent: Intent,
) -> Result<usize, Refusal> {
    let shard = start::shard();
    match Class::of(layout) {
        Some(class) if arena == thread.home() && thread.has_cache() => {
            let addr = thread
                .bin(class)
                .pop()
                .map_or_else(|| thread.refill(class), Ok)?;
            if intent == Intent::Zeroed {
                // SAFETY: the block is new, and at least this long.
                unsafe { (addr as *mut u8).write_bytes(0, layout.size()) };
            }
            Ok(addr)
        }
        Some(_) if arena != first_home(Arena::PLAIN) => allocate_stranger(arena, layout, intent),
        _ => arena.allocate(layout, intent, shard),
    }
}
