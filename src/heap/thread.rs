//! Each thread's shard, and its cache of the global heap's small blocks.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr::{self, null_mut};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicUsize};

use super::arena::{Arena, SHARD_USERS, SHARDS, SHARDS_USED};
use super::class::{CLASSES, Class};
use crate::backing::{Backing, janitor};
use crate::base::Kind;
use crate::base::list::{Links, List, ListItem};
use crate::base::sync::Lock;
use crate::driver::{self, Refusal};
use crate::registry::meta::Zeroed;

/// The most blocks that one refill takes.
const BATCH_MAX: usize = 128;
/// The caches of this many shards are worth a thread to empty them.
const SHARDS_WORTH_A_JANITOR: usize = 6;

/// A stack of free blocks of one class, all from the thread's home arena.
pub(super) struct Bin {
    /// Room for `capacity` addresses.
    slots: Cell<*mut usize>,
    /// Atomic only so that `stats` can read it.
    len: AtomicU32,
    /// 0 while the thread has no cache, which sends both fast paths to the slow ones.
    capacity: Cell<u16>,
    /// What the last refill asked for. It starts small, so a thread that allocates little takes little.
    batch: Cell<u16>,
}

impl Bin {
    #[inline(always)]
    pub fn pop(&self) -> Option<usize> {
        let top = self.len.load(Relaxed).checked_sub(1)?;
        self.len.store(top, Relaxed);
        // SAFETY: the slots below the length are filled.
        Some(unsafe { self.slots.get().add(top as usize).read() })
    }

    #[inline(always)]
    pub fn push(&self, addr: usize) -> bool {
        let len = self.len.load(Relaxed);
        let has_room = len < u32::from(self.capacity.get());
        if has_room {
            // SAFETY: the slot is below the capacity.
            unsafe { self.slots.get().add(len as usize).write(addr) };
            self.len.store(len + 1, Relaxed);
        }
        has_room
    }

    /// The blocks in it, oldest first.
    ///
    /// # Safety
    /// The bin is not used while the slice is.
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn blocks(&self) -> &mut [usize] {
        match self.len.load(Relaxed) {
            0 => &mut [],
            // SAFETY: the slots below the length are filled; the caller keeps other uses away.
            len => unsafe { std::slice::from_raw_parts_mut(self.slots.get(), len as usize) },
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    New,
    /// It is on the list of threads.
    Attached,
    /// Its exit has been handled. What it still allocates goes past the cache.
    Ended,
}

/// Other threads touch only the atomics, and `links` under the list's lock.
#[repr(C)]
pub(super) struct Thread {
    /// The fast path makes one test: that a block's last offset is below this limit, of which
    /// `Heap::new()` has the first and `Heap::driver_visible()` the second. So setting them to 0 sends
    /// the next allocation down the slow path, where it sees a scope, new settings or a request to flush.
    fast_limits: [AtomicUsize; 2],
    bins: [Bin; CLASSES],
    home: AtomicU8,
    /// Whether `fast_limits` and `home` follow the settings. It is false in a scope.
    routed: AtomicBool,
    flush_wanted: AtomicBool,
    stage: Cell<Stage>,
    shard: Cell<u8>,
    pub scope: Cell<Option<Kind>>,
    /// By backing: after a refusal, how many more small blocks go plain before the thread asks again.
    pub backoff: [Cell<(u8, Refusal)>; Backing::ALL.len()],
    links: Links<Self>,
}

// SAFETY: only the thread itself touches the cells, but for `links`, which the list's lock guards.
unsafe impl Sync for Thread {}

impl ListItem for Thread {
    fn links(&self) -> &Links<Self> {
        &self.links
    }
}

thread_local! {
    static THREAD: Thread = const {
        Thread {
            fast_limits: [const { AtomicUsize::new(0) }; 2],
            bins: [const {
                Bin {
                    slots: Cell::new(null_mut()),
                    len: AtomicU32::new(0),
                    capacity: Cell::new(0),
                    batch: Cell::new(0),
                }
            }; CLASSES],
            home: AtomicU8::new(0),
            routed: AtomicBool::new(false),
            flush_wanted: AtomicBool::new(false),
            stage: Cell::new(Stage::New),
            shard: Cell::new(0),
            scope: Cell::new(None),
            backoff: [const { Cell::new((0, Refusal::NoLibrary)) }; Backing::ALL.len()],
            links: Links::new(),
        }
    };
}

/// The calling thread's state.
#[inline(always)]
pub(super) fn current() -> &'static Thread {
    // SAFETY: the value has no destructor, so it is there until the thread is gone. The reference is
    // kept nowhere but on the list, which the thread leaves first.
    unsafe { &*THREAD.with(ptr::from_ref) }
}

pub(super) struct Threads {
    attached: List<Thread>,
    /// The slots of an ended thread's bins, or 0. The first slot leads to the next such.
    spare_slots: usize,
}

pub(super) static THREADS: Lock<Threads> = Lock::new(Threads {
    attached: List::new(),
    spare_slots: 0,
});

/// A key's destructor runs after those of `thread_local!` values, which may still allocate.
fn exit_key() -> libc::pthread_key_t {
    static KEY: AtomicU32 = AtomicU32::new(u32::MAX);
    static mut ONCE: libc::pthread_once_t = libc::PTHREAD_ONCE_INIT;
    extern "C" fn on_exit(_: *mut c_void) {
        current().detach();
    }
    extern "C" fn start_up() {
        let mut key = u32::MAX;
        // SAFETY: `key` is valid for writing.
        unsafe { libc::pthread_key_create(&mut key, Some(on_exit)) };
        KEY.store(key, Relaxed);
        super::start_up();
    }
    // SAFETY: `ONCE` is used by this call alone.
    unsafe { libc::pthread_once(&raw mut ONCE, start_up) };
    KEY.load(Relaxed)
}

impl Thread {
    #[inline(always)]
    pub fn fast_limit(&self, driver_visible: bool) -> usize {
        self.fast_limits[usize::from(driver_visible)].load(Relaxed)
    }

    #[inline(always)]
    pub fn bin(&self, class: Class) -> &Bin {
        &self.bins[class.index()]
    }

    #[inline]
    pub fn home(&self) -> Arena {
        Arena(Backing::from_index(self.home.load(Relaxed)))
    }

    #[inline]
    pub fn has_cache(&self) -> bool {
        self.bins[0].capacity.get() > 0
    }

    #[inline]
    pub fn is_routed(&self) -> bool {
        self.routed.load(Relaxed)
    }

    #[inline]
    pub fn shard(&'static self) -> u8 {
        if self.stage.get() == Stage::New {
            self.attach();
        }
        self.shard.get()
    }

    /// Takes the first of the least used shards, so that ended threads' slabs find a new owner.
    #[cold]
    fn attach(&'static self) {
        static FIRST: AtomicBool = AtomicBool::new(true);
        // SAFETY: the value is only a sign that the destructor is to run.
        if unsafe { libc::pthread_setspecific(exit_key(), ptr::from_ref(self).cast()) } != 0 {
            return self.stage.set(Stage::Ended);
        }
        let mut threads = THREADS.lock();
        let shard = (0..SHARDS)
            .min_by_key(|&shard| SHARD_USERS[shard].load(Relaxed))
            .unwrap_or(0);
        SHARD_USERS[shard].fetch_add(1, Relaxed);
        threads.attached.push_back(self);
        SHARDS_USED.fetch_max(shard + 1, Relaxed);
        self.shard.set(shard as u8);
        self.stage.set(Stage::Attached);
        drop(threads);
        if FIRST.swap(false, Relaxed) {
            driver::stay_loaded();
        }
        if shard >= SHARDS_WORTH_A_JANITOR {
            janitor::start();
        }
    }

    fn detach(&self) {
        self.flush();
        self.stage.set(Stage::Ended);
        self.leave_fast_path();
        let mut threads = THREADS.lock();
        threads.attached.remove(self);
        SHARD_USERS[usize::from(self.shard.get())].fetch_sub(1, Relaxed);
        if self.has_cache() {
            let slots = self.bins[0].slots.get();
            // SAFETY: the slots are this thread's, and are not used again.
            unsafe { slots.write(threads.spare_slots) };
            threads.spare_slots = slots as usize;
            self.bins.iter().for_each(|bin| bin.capacity.set(0));
        }
    }

    /// Gives the thread a cache of blocks from `home`, unless it has ended.
    pub fn cache_from(&'static self, home: Arena) {
        if home != self.home() {
            self.flush();
            self.home.store(home.0 as u8, Relaxed);
        }
        self.shard();
        if self.has_cache() || self.stage.get() == Stage::Ended {
            return;
        }
        let mut threads = THREADS.lock();
        let mut slots = threads.spare_slots as *mut usize;
        if slots.is_null() {
            let count = Class::all().map(|class| usize::from(class.layout().cached));
            let Some(fresh) = AtomicUsize::leak_many(count.sum()) else {
                return;
            };
            slots = fresh.as_ptr().cast::<usize>().cast_mut();
        }
        // SAFETY: the first slot of spare slots is a link, and that of fresh ones is 0.
        threads.spare_slots = unsafe { slots.read() };
        for class in Class::all() {
            self.bin(class).slots.set(slots);
            self.bin(class).capacity.set(class.layout().cached);
            slots = slots.wrapping_add(class.layout().cached.into());
        }
    }

    /// Opens the fast path to the limits that `route` finds, and answers any request.
    pub fn reroute(&self, route: impl FnOnce() -> [usize; 2]) {
        self.routed.store(true, SeqCst);
        if self.flush_wanted.swap(false, SeqCst) {
            self.flush();
        }
        for (limit, value) in self.fast_limits.iter().zip(route()) {
            limit.store(value, SeqCst);
        }
        // A request that came meanwhile may have had its zeros overwritten.
        if !self.routed.load(SeqCst) {
            self.leave_fast_path();
        }
    }

    /// Makes the thread's next allocation look at its scope, the settings and its requests.
    pub fn leave_fast_path(&self) {
        self.routed.store(false, SeqCst);
        self.fast_limits
            .iter()
            .for_each(|limit| limit.store(0, SeqCst));
    }

    /// Takes a batch from the home arena: one block for the caller, and the rest for the bin.
    #[inline]
    pub fn refill(&self, class: Class) -> Result<usize, Refusal> {
        let bin = self.bin(class);
        let most = (bin.capacity.get() / 2).clamp(1, BATCH_MAX as u16);
        bin.batch.update(|batch| (4 * batch).max(4).min(most));
        // Not straight into the bin, because getting a segment may run code that allocates.
        let mut batch = [0; BATCH_MAX];
        let batch = &mut batch[..bin.batch.get().into()];
        let home = self.home();
        let taken = home.take_blocks(class, self.shard.get(), batch)?;
        batch[..taken]
            .iter()
            .for_each(|&addr| prefetch_for_writing(addr));
        let (first, rest) = (batch[0], &mut batch[1..taken]);
        if bin.len.load(Relaxed) == 0 && home == self.home() {
            bin.len.store(rest.len() as u32, Relaxed);
            // SAFETY: nothing else runs on this thread, and `rest` is shorter than the capacity.
            let slots = unsafe { bin.blocks() };
            // The lowest address goes on top.
            for (slot, &addr) in slots.iter_mut().zip(rest.iter().rev()) {
                *slot = addr;
            }
        } else {
            // SAFETY: the blocks were just taken.
            unsafe { home.put_blocks(class, rest) };
        }
        Ok(first)
    }

    /// Returns all but the newest `keep` blocks of a bin to their slabs.
    pub fn shed(&self, class: Class, keep: usize) {
        let bin = self.bin(class);
        // SAFETY: freeing blocks runs nothing that uses a bin.
        let blocks = unsafe { bin.blocks() };
        let shed = blocks.len().saturating_sub(keep);
        // SAFETY: cached blocks are allocated, unmarked and from the home arena.
        unsafe { self.home().put_blocks(class, &mut blocks[..shed]) };
        blocks.copy_within(shed.., 0);
        bin.len.store((blocks.len() - shed) as u32, Relaxed);
    }

    pub fn flush(&self) {
        Class::all().for_each(|class| self.shed(class, 0));
    }
}

/// Another core may hold a block's first line, and fetching a batch of them at once hides the wait.
/// A prefetch never faults, so it migrates no managed page.
#[inline(always)]
fn prefetch_for_writing(_addr: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: it is only a hint. The intrinsic would need a target feature to ask for writing.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) _addr, options(nostack, readonly, preserves_flags));
    }
}

/// Has every thread empty its cache and read the settings again, at its next allocation.
pub(super) fn ask_all_to_flush() {
    let threads = THREADS.lock();
    for thread in threads.attached.iter() {
        thread.flush_wanted.store(true, SeqCst);
        thread.leave_fast_path();
    }
}

/// The bytes in threads' caches, by the kind of their home arenas.
pub(super) fn cached_bytes() -> [usize; Kind::ALL.len()] {
    let (threads, mut bytes) = (THREADS.lock(), [0; Kind::ALL.len()]);
    for thread in threads.attached.iter() {
        let in_bin =
            |class: Class| thread.bin(class).len.load(Relaxed) as usize * class.layout().size;
        bytes[thread.home().0.kind() as usize] += Class::all().map(in_bin).sum::<usize>();
    }
    bytes
}

/// In a forked child, only the calling thread exists. The others' cached blocks stay allocated,
/// since a cache may have been half changed.
pub(super) fn forget_others() {
    let (mut threads, thread) = (THREADS.lock(), current());
    threads.attached = List::new();
    SHARD_USERS.iter().for_each(|users| users.store(0, Relaxed));
    if thread.stage.get() == Stage::Attached {
        threads.attached.push_back(thread);
        SHARD_USERS[usize::from(thread.shard.get())].store(1, Relaxed);
    }
}
