//! Each thread's shard and route, and the list of threads, through which their caches are emptied.

mod batches;

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicUsize};

use super::arena::{Arena, SHARD_USERS, SHARDS, SHARDS_USED};
use super::cache::{self, Bin, Cache, SLOTS};
use super::class::Class;
use crate::backing::{Backing, janitor};
use crate::base::Kind;
use crate::base::list::{Links, List, ListItem};
use crate::base::process::Affinity;
use crate::base::sync::Lock;
use crate::driver::Refusal;
use crate::registry::meta::Zeroed;

/// The caches of this many shards are worth a thread to empty them.
const SHARDS_WORTH_A_JANITOR: usize = 6;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    New,
    /// It is on the list of threads.
    Attached,
    /// Its exit has been handled. What it still allocates goes past the cache.
    Ended,
}

/// Other threads touch only the atomics, and `links` and `shard` under the list's lock.
#[repr(C)]
pub(super) struct Thread {
    /// The fast path makes one test: that a block's last offset is below this limit, of which
    /// `Heap::new()` has the first and `Heap::driver_visible()` the second. So setting them to 0 sends
    /// the next allocation down the slow path, where it sees a scope or new settings.
    fast_limits: [AtomicUsize; 2],
    pub cache: Cache,
    /// The bytes in the cache at the last round.
    last_seen: AtomicUsize,
    refills: Cell<u8>,
    /// A bit for each class whose bin was last found empty, and one for each that was last found full.
    stopped: [Cell<u64>; 2],
    home: AtomicU8,
    /// Whether `fast_limits` and `home` follow the settings. It is false in a scope.
    routed: AtomicBool,
    stage: Cell<Stage>,
    shard: Cell<u8>,
    pub scope: Cell<Option<Kind>>,
    /// By backing: after a refusal, how many more small blocks go plain before the thread asks again.
    pub backoff: [Cell<(u8, Refusal)>; Backing::ALL.len()],
    links: Links<Self>,
}

// SAFETY: only the thread itself touches the cells, but for `links` and `shard`, which change only under
// the list's lock.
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
            cache: Cache::new(),
            last_seen: AtomicUsize::new(0),
            refills: Cell::new(0),
            stopped: [const { Cell::new(0) }; 2],
            home: AtomicU8::new(0),
            routed: AtomicBool::new(false),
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
    /// The slots of an ended thread's cache, or 0. The second slot leads to the next such.
    spare_slots: usize,
    /// Where a cache's blocks lie while it is being collected.
    scratch: [usize; SLOTS],
}

pub(super) static THREADS: Lock<Threads> = Lock::new(Threads {
    attached: List::new(),
    spare_slots: 0,
    scratch: [0; SLOTS],
});

/// A key's destructor runs after those of `thread_local!` values, which may still allocate.
static EXIT_KEY: AtomicU32 = AtomicU32::new(u32::MAX);

pub(super) fn create_exit_key() {
    extern "C" fn on_exit(_: *mut c_void) {
        current().detach();
    }
    let mut key = u32::MAX;
    // SAFETY: `key` is valid for writing.
    unsafe { libc::pthread_key_create(&mut key, Some(on_exit)) };
    EXIT_KEY.store(key, Relaxed);
}

/// The first of the least used shards, so that ended threads' slabs find a new owner. Each shard has
/// slabs that are part full, so there are only enough for the threads that can run at once.
fn choose_shard() -> usize {
    let (count, users) = (SHARDS_USED.load(Relaxed), |shard: usize| {
        SHARD_USERS[shard].load(Relaxed)
    });
    let most = || Affinity::of_process().map_or(SHARDS, |cpus| (4 * cpus.count()).clamp(8, SHARDS));
    let least_used = (0..count).min_by_key(|&shard| users(shard)).unwrap_or(0);
    match users(least_used) > 0 && count < most() {
        true => count,
        false => least_used,
    }
}

impl Thread {
    #[inline(always)]
    pub fn fast_limit(&self, driver_visible: bool) -> usize {
        self.fast_limits[usize::from(driver_visible)].load(Relaxed)
    }

    #[inline(always)]
    pub fn bin(&self, class: Class) -> &Bin {
        self.cache.bin(class)
    }

    #[inline]
    pub fn home(&self) -> Arena {
        Arena(Backing::from_index(self.home.load(Relaxed)))
    }

    #[inline]
    pub fn has_cache(&self) -> bool {
        self.cache.has_slots()
    }

    #[inline]
    pub fn is_routed(&self) -> bool {
        self.routed.load(Relaxed)
    }

    #[inline]
    pub fn is_new(&self) -> bool {
        self.stage.get() == Stage::New
    }

    /// It is 0 until the thread is attached.
    #[inline]
    pub fn shard(&self) -> u8 {
        self.shard.get()
    }

    pub fn attach(&'static self) {
        let key = EXIT_KEY.load(Relaxed);
        // SAFETY: the value is only a sign that the destructor is to run.
        if unsafe { libc::pthread_setspecific(key, ptr::from_ref(self).cast()) } != 0 {
            return self.stage.set(Stage::Ended);
        }
        let mut threads = THREADS.lock();
        let shard = choose_shard();
        SHARD_USERS[shard].fetch_add(1, Relaxed);
        threads.attached.push_back(self);
        SHARDS_USED.fetch_max(shard + 1, Relaxed);
        self.shard.set(shard as u8);
        self.stage.set(Stage::Attached);
        drop(threads);
        if shard >= SHARDS_WORTH_A_JANITOR {
            janitor::summon();
        }
    }

    fn detach(&self) {
        self.flush();
        self.stage.set(Stage::Ended);
        self.leave_fast_path();
        let mut threads = THREADS.lock();
        threads.attached.remove(self);
        SHARD_USERS[usize::from(self.shard.get())].fetch_sub(1, Relaxed);
        if let Some(slots) = self.cache.close() {
            slots[1].store(threads.spare_slots, Relaxed);
            threads.spare_slots = slots.as_ptr() as usize;
        }
    }

    /// Gives the thread a cache of blocks from `home`, if it is attached.
    pub fn cache_from(&'static self, home: Arena) {
        if home != self.home() {
            self.flush();
            self.home.store(home.0 as u8, Relaxed);
        }
        if self.has_cache() || self.stage.get() != Stage::Attached {
            return;
        }
        let mut threads = THREADS.lock();
        // SAFETY: it is 0 or the address of a cache's slots, which are never unmapped.
        let spare = unsafe { (threads.spare_slots as *const [AtomicUsize; SLOTS]).as_ref() };
        if let Some(slots) = spare.or_else(|| AtomicUsize::leak_many(SLOTS)?.first_chunk()) {
            threads.spare_slots = slots[1].load(Relaxed);
            self.cache.open(slots);
        }
    }

    /// Opens the fast path to the limits that `route` finds.
    pub fn reroute(&self, route: impl FnOnce() -> [usize; 2]) {
        self.routed.store(true, SeqCst);
        for (limit, value) in self.fast_limits.iter().zip(route()) {
            limit.store(value, SeqCst);
        }
        // A request that came meanwhile may have had its zeros overwritten.
        if !self.routed.load(SeqCst) {
            self.leave_fast_path();
        }
    }

    /// Makes the thread's next allocation look at its scope and the settings.
    pub fn leave_fast_path(&self) {
        self.routed.store(false, SeqCst);
        self.fast_limits
            .iter()
            .for_each(|limit| limit.store(0, SeqCst));
    }
}

/// Has every thread read the settings again, at its next allocation.
pub(super) fn ask_all_to_reroute() {
    THREADS
        .lock()
        .attached
        .iter()
        .for_each(Thread::leave_fast_path);
}

fn collect_from(chosen: impl Fn(&Thread) -> bool) {
    let mut threads = THREADS.lock();
    for thread in threads.attached.iter() {
        if !ptr::eq(thread, current()) && thread.cache.bytes() > 0 && chosen(thread) {
            // SAFETY: a thread closes its cache only with the list locked.
            unsafe { thread.cache.collect(&mut threads.scratch, thread.shard()) };
        }
    }
}

/// Empties every thread's cache.
pub(super) fn collect_all() {
    current().flush();
    collect_from(|_| true);
}

/// Empties the caches that have not changed since the last call. If the budget is spent it empties
/// all, so that it is shared out anew.
pub(super) fn collect_idle() {
    let is_spent = cache::is_budget_spent();
    collect_from(|thread| {
        let bytes = thread.cache.bytes();
        thread.last_seen.swap(bytes, Relaxed) == bytes || is_spent
    });
}

/// The bytes in threads' caches, by the kind of their home arenas.
pub(super) fn cached_bytes() -> [usize; Kind::ALL.len()] {
    let (threads, mut bytes) = (THREADS.lock(), [0; Kind::ALL.len()]);
    for thread in threads.attached.iter() {
        bytes[thread.home().0.kind() as usize] += thread.cache.bytes();
    }
    bytes
}

/// In a forked child, only the calling thread exists. The others' cached blocks stay allocated,
/// since a cache may have been half changed.
pub(super) fn forget_others() {
    let (mut threads, thread) = (THREADS.lock(), current());
    threads.attached = List::new();
    thread.cache.forget_others();
    SHARD_USERS.iter().for_each(|users| users.store(0, Relaxed));
    if thread.stage.get() == Stage::Attached {
        threads.attached.push_back(thread);
        SHARD_USERS[usize::from(thread.shard.get())].store(1, Relaxed);
    }
}
