//! The pinned memory that pageable copies pass through: a few lanes, pinned on first need.
//!
//! A blocking copy takes a lane only once its stream is idle, and callers are served in turn. An
//! asynchronous copy needs its addresses when it is queued, so its stream keeps a lane until the
//! copy has ended; its later copies share that lane. Slow streams cannot take every lane.
//!
//! Pinning a byte takes longer than copying it. So lanes are small until the process has copied as much
//! as a full one holds.

use std::cell::Cell;
use std::sync::{Arc, Condvar, Mutex, Once, PoisonError};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use async_lock::{Semaphore, SemaphoreGuard};

use crate::Kind;
use crate::base::lock;
use crate::base::reclaim::Request;
use crate::config::{Key, settings};
use crate::copy::dma;
use crate::gpu::{Backlog, Stream, watcher};
use crate::heap::Allocation;

/// The chunks in a lane: one being filled, one in flight, and one to cover the change-over.
pub(in crate::copy) const SLOTS: usize = 3;
const DEFAULT_CHUNK: usize = 16 << 20;
/// Every chunk is a multiple of this, and so of every piece size.
pub(super) const CHUNK_UNIT: usize = 256 << 10;
/// The size of a small lane: the least that the heap pins.
const SMALL_LANE: usize = 2 << 20;
const MOST_LANES: usize = 6;
const MOST_STREAMED_LANES: usize = 4;
/// After a refusal, no more pinning is tried for this long.
const RETRY_AFTER: Duration = Duration::from_secs(1);

pub(super) struct Lane {
    memory: Allocation,
    dma: u64,
    pub(super) size: usize,
    /// For a small lane, the time from which a full one may be asked for.
    may_grow_from: Option<Instant>,
    /// The small lane that it was, which copies in the backlog may still use.
    _outgrown: Option<Allocation>,
    /// Where the next copy starts. The GPU is slow to write lines that a core still has
    /// in its cache, so copies go round the lane.
    pub(super) cursor: usize,
    /// The asynchronous copies that use the lane, oldest first. Each comes after the one before.
    pub(super) backlog: Backlog,
    /// The stream and thread that queued the last of them.
    user: Option<(usize, ThreadId)>,
}

/// The size that the settings ask of a lane.
fn full_size() -> usize {
    let chunk = settings().fix(Key::BufferSize).buffer_size();
    let units = chunk.unwrap_or(DEFAULT_CHUNK).div_ceil(CHUNK_UNIT);
    SLOTS * units.clamp(1, 4096) * CHUNK_UNIT
}

/// The sizes to try for a full lane, since the pinned limit may not allow the first.
fn full_sizes() -> impl Iterator<Item = usize> {
    const UNIT: usize = SLOTS * CHUNK_UNIT;
    let smaller = |&size: &usize| (size > UNIT).then(|| (size / 4).next_multiple_of(UNIT));
    std::iter::successors(Some(full_size()), smaller)
}

impl Lane {
    /// For a process that has copied `traffic` bytes.
    fn pin(traffic: usize) -> Option<Self> {
        let small = (traffic.max(2 * SMALL_LANE) < full_size()).then(|| Self::of_size(SMALL_LANE));
        match small.flatten() {
            Some(small) => Some(Self {
                may_grow_from: Some(Instant::now()),
                ..small
            }),
            None => full_sizes().find_map(Self::of_size),
        }
    }

    fn of_size(size: usize) -> Option<Self> {
        let (memory, dma) = dma::pin(size)?;
        Some(Self {
            memory,
            dma,
            size,
            may_grow_from: None,
            _outgrown: None,
            cursor: 0,
            backlog: Backlog::default(),
            user: None,
        })
    }

    fn grow_if_due(&mut self, traffic: usize) {
        if (self.may_grow_from).is_none_or(|from| traffic < full_size() || Instant::now() < from) {
            return;
        }
        let mut larger = full_sizes().take_while(|&size| size > SMALL_LANE);
        match larger.find_map(Self::of_size) {
            Some(full) => {
                let small = std::mem::replace(self, full);
                (self.backlog, self.user) = (small.backlog, small.user);
                self._outgrown = Some(small.memory);
            }
            None => self.may_grow_from = Some(Instant::now() + RETRY_AFTER),
        }
    }

    /// The size of each of its [`SLOTS`] chunks.
    pub(super) fn chunk_size(&self) -> usize {
        self.size / SLOTS / CHUNK_UNIT * CHUNK_UNIT
    }

    /// The host and GPU addresses of the byte at `offset`.
    pub(super) fn addresses(&self, offset: usize) -> (u64, u64) {
        let host = self.memory.ptr().as_ptr() as u64;
        (host + offset as u64, self.dma + offset as u64)
    }

    /// Forgets the copies that have ended, and tells whether all have.
    pub(super) fn is_free(&mut self) -> bool {
        let is_free = (self.backlog.newest()).is_none_or(|last| last.poll() != Ok(false));
        if is_free {
            self.backlog = Backlog::default();
        }
        is_free
    }
}

struct Ring {
    /// The lanes that no call is using now.
    resting: Vec<Lane>,
    /// How many lanes calls are using or pinning, and how many of those calls are asynchronous.
    taken: usize,
    taken_to_stream: usize,
    /// How many lanes there may be.
    room: usize,
    refused_at: Option<Instant>,
    /// The bytes of all the copies that have been given a lane.
    traffic: usize,
    /// Blocking callers draw `next_turn`, and go when it is `serving`.
    next_turn: u64,
    serving: u64,
}

static RING: Mutex<Ring> = Mutex::new(Ring {
    resting: Vec::new(),
    taken: 0,
    taken_to_stream: 0,
    room: MOST_LANES,
    refused_at: None,
    traffic: 0,
    next_turn: 0,
    serving: 0,
});
static CHANGED: Condvar = Condvar::new();

thread_local! {
    /// How many lanes this thread holds. It can hold two if a progress callback copies.
    static HELD_HERE: Cell<usize> = const { Cell::new(0) };
}

impl Ring {
    /// The free lane that was used last, or else room for a new one.
    fn find(&mut self) -> Option<Option<Lane>> {
        match self.resting.iter_mut().rposition(Lane::is_free) {
            Some(index) => Some(Some(self.resting.remove(index))),
            None => (self.resting.len() + self.taken < self.room).then_some(None),
        }
    }
}

/// A lane in use. It goes back to the ring on drop, when only its backlog may still be using it.
pub(super) struct Taken {
    lane: Option<Lane>,
    to_stream: bool,
}

impl Taken {
    pub(super) fn lane(&mut self) -> &mut Lane {
        self.lane
            .as_mut()
            .expect("an empty one is never handed out")
    }

    /// Counts `found` as taken for a copy of `size` bytes, and pins it if it is only room for a lane.
    fn new(
        mut ring: std::sync::MutexGuard<Ring>,
        found: Option<Lane>,
        size: usize,
        to_stream: bool,
    ) -> Option<Self> {
        static CACHE: Once = Once::new();

        ring.taken += 1;
        ring.taken_to_stream += usize::from(to_stream);
        let may_pin = ring.refused_at.is_none_or(|at| at.elapsed() > RETRY_AFTER);
        ring.traffic = ring.traffic.saturating_add(size);
        let traffic = ring.traffic;
        drop(ring);
        HELD_HERE.set(HELD_HERE.get() + 1);
        let mut taken = Self {
            lane: found,
            to_stream,
        };
        if let Some(lane) = &mut taken.lane {
            lane.grow_if_due(traffic);
        } else if may_pin {
            CACHE.call_once(|| watcher::add_cache(release_free_lanes));
            taken.lane = Lane::pin(traffic);
            lock(&RING).refused_at = taken.lane.is_none().then(Instant::now);
        }
        watcher::note_cache_use();
        taken.lane.is_some().then_some(taken)
    }
}

impl Drop for Taken {
    fn drop(&mut self) {
        HELD_HERE.set(HELD_HERE.get() - 1);
        let mut ring = lock(&RING);
        ring.resting.extend(self.lane.take());
        ring.taken -= 1;
        ring.taken_to_stream -= usize::from(self.to_stream);
        if ring.serving != ring.next_turn {
            CHANGED.notify_all();
        }
    }
}

/// A free lane for a blocking copy of `size` bytes, in turn. None if no memory can be pinned.
pub(super) fn take(size: usize) -> Option<Taken> {
    let mut ring = lock(&RING);
    if HELD_HERE.get() > 0 {
        // Waiting here could be waiting for this thread's own lane.
        let found = ring.find()?;
        return Taken::new(ring, found, size, false);
    }
    let turn = ring.next_turn;
    ring.next_turn += 1;
    loop {
        if ring.serving == turn
            && let Some(found) = ring.find()
        {
            ring.serving += 1;
            if ring.serving != ring.next_turn {
                CHANGED.notify_all();
            }
            return Taken::new(ring, found, size, false);
        }
        ring = CHANGED.wait(ring).unwrap_or_else(PoisonError::into_inner);
    }
}

/// Allows one more lane until the guard drops. It is for a job that may keep a lane while a disk stalls,
/// which the program's own copies must not wait for. Such jobs wait only for each other.
pub(in crate::copy) fn wait_for_extra_lane() -> impl Drop {
    static EXTRA_LANES: Semaphore = Semaphore::new(MOST_LANES);
    struct Extra {
        _permit: SemaphoreGuard<'static>,
    }
    impl Drop for Extra {
        fn drop(&mut self) {
            lock(&RING).room -= 1;
        }
    }
    let _permit = EXTRA_LANES.acquire_blocking();
    lock(&RING).room += 1;
    CHANGED.notify_all();
    Extra { _permit }
}

/// Whether a blocking copy is waiting for a lane.
pub(super) fn is_contended() -> bool {
    let ring = lock(&RING);
    ring.serving != ring.next_turn
}

/// A lane for an asynchronous copy of `size` bytes on `stream`, which must be put behind the lane's
/// backlog. None if there is none to be had at once.
pub(super) fn take_to_stream(stream: &Arc<Stream>, size: usize) -> Option<Taken> {
    let is_per_thread = stream.raw() == Stream::PER_THREAD;
    let user = (Arc::as_ptr(stream) as usize, thread::current().id());
    let is_own = |lane: &Lane| {
        let same =
            |last: (usize, ThreadId)| last.0 == user.0 && (!is_per_thread || last.1 == user.1);
        lane.backlog.newest().is_some() && lane.user.is_some_and(same)
    };
    let mut ring = lock(&RING);
    let found = match ring.resting.iter().position(is_own) {
        Some(index) => Some(ring.resting.remove(index)),
        None => {
            let busy = (ring.resting.iter_mut().map(Lane::is_free))
                .filter(|free| !free)
                .count();
            if busy + ring.taken_to_stream >= MOST_STREAMED_LANES || ring.serving != ring.next_turn
            {
                return None;
            }
            ring.find()?
        }
    };
    let mut taken = Taken::new(ring, found, size, true)?;
    taken.lane().user = Some(user);
    Some(taken)
}

/// Frees idle lanes, the least recently used first, until `request` is met.
fn release_free_lanes(request: &Request) -> usize {
    let mut freed = 0;
    if request.wants(Kind::Pinned, None) {
        let is_wanted = |lane: &mut Lane| {
            let is_wanted = freed < request.bytes && lane.is_free();
            freed += if is_wanted { lane.size } else { 0 };
            is_wanted
        };
        // Collected first, so that they are dropped with the ring unlocked.
        let free: Vec<_> = lock(&RING).resting.extract_if(.., is_wanted).collect();
        drop(free);
    }
    freed
}
