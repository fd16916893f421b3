//! How an arena gets segments and gives memory back. All of it runs with no lock held, so a slow
//! pin stalls only the thread that needs it.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use super::allocation::{Reclaim, reclaim};
use super::arena::{Arena, Intent};
use super::pages::{Fit, Pages, SHARED_SEGMENT_MAX};
use super::shard::CACHED_SPAN_MAX;
use super::span::Span;
use super::{advice, janitor, thread};
use crate::backing::{MAKE_ROOM, Segment, Source, os};
use crate::config::{Key, settings};
use crate::counters::Kind;
use crate::driver::Refusal;
use crate::registry::{self, CHUNK};

/// A multiple of every page size that Linux uses.
const SEGMENT_UNIT: usize = 64 << 10;
/// Plain segments cost only address space, and blocks merge and grow only within one.
const PLAIN_SEGMENT: usize = 1 << 30;
/// How long an allocation waits for another thread's release that is getting nowhere. It may be
/// stuck behind a kernel, or behind the stream callback that is allocating.
const RELEASE_PATIENCE: Duration = Duration::from_secs(3);

/// The threads that have taken empty segments out of an arena, and not yet released them.
pub(super) static RELEASING: AtomicUsize = AtomicUsize::new(0);
/// The latest release has been waited out already, so it holds up no further allocation.
static GAVE_UP: AtomicBool = AtomicBool::new(false);

impl Arena {
    /// Takes a span that the free pages do not have, and enters it in the page map.
    #[cold]
    pub(super) fn grow(
        self,
        len: usize,
        align: usize,
        intent: Intent,
    ) -> Result<&'static Span, Refusal> {
        let span = self.find_room(len, align, intent)?;
        registry::enter_extent(span.range(), &span.extent);
        Ok(span)
    }

    fn find_room(self, len: usize, align: usize, intent: Intent) -> Result<&'static Span, Refusal> {
        let search = |fit| self.pages().lock().take(len, align, fit);
        let found_more = match self.0 {
            Source::Plain => false,
            Source::Managed => advice::clear_freed(),
            _ => self.pin_reserve(),
        };
        if let Some(span) = found_more.then(|| search(Fit::Good)).flatten() {
            return Ok(span);
        }
        let least = (len.checked_add(align.saturating_sub(CHUNK)))
            .filter(|&least| least <= isize::MAX as usize)
            .ok_or(Refusal::NO_RECORDS)?
            .next_multiple_of(SEGMENT_UNIT);
        if self == Self::PLAIN && len > SHARED_SEGMENT_MAX {
            // They are too small for what the program does now, and may be resident.
            self.release_vacant(|_, _| true);
        }
        let from_new = |size| {
            self.add_segment(size, len > CACHED_SPAN_MAX, |pages, span| {
                pages.carve(span, len, align)
            })
        };
        let mut size = self.segment_size(least, intent);
        let refusal = loop {
            match from_new(size) {
                Err(refusal) if refusal.is_shortage() && size > least => {
                    size = (size / 4 / CHUNK * CHUNK).max(least);
                }
                Err(refusal) if refusal.is_final() => return Err(refusal),
                Err(refusal) => break refusal,
                span => return span,
            }
        };
        self.drain_shards();
        if let Some(span) = search(Fit::Any) {
            return Ok(span);
        }
        let hopeless = matches!(refusal, Refusal::Limit { limit, .. } if least > limit);
        if hopeless || !refusal.is_shortage() {
            return Err(refusal);
        }
        self.make_room();
        from_new(least)
    }

    fn segment_size(self, least: usize, intent: Intent) -> usize {
        let held = self.pages().lock().size;
        let (usual, room_to_grow) = match self.0 {
            Source::Plain => (PLAIN_SEGMENT.min(os::address_space() / 32), least),
            // So that about 3% at most is held ahead of need.
            _ => ((held / 32).clamp(CHUNK, SHARED_SEGMENT_MAX), least / 4),
        };
        let wanted = match intent {
            Intent::Growing => least.saturating_add(room_to_grow).min(isize::MAX as usize),
            _ => least,
        };
        let usual = usual / CHUNK * CHUNK;
        if self == Self::PLAIN {
            wanted.max(usual).next_multiple_of(CHUNK)
        } else if usual % least <= usual / 16 && wanted <= usual {
            usual
        } else {
            // Whole blocks of this size, so that a run of them leaves nothing over.
            wanted
                .max(usual / least * least)
                .next_multiple_of(SEGMENT_UNIT)
        }
    }

    /// Adds a segment, and runs `first` on its span before any other thread can take it.
    fn add_segment<T>(
        self,
        size: usize,
        for_large: bool,
        first: impl FnOnce(&mut Pages, &'static Span) -> Option<T>,
    ) -> Result<T, Refusal> {
        let segment = Segment::obtain(self.0, size)?;
        segment.for_large.store(for_large, Relaxed);
        if self != Self::PLAIN {
            janitor::start();
            MAKE_ROOM.get_or_init(|| make_room_for_pinning);
        }
        let mut pages = self.pages().lock();
        let Some(span) = pages.adopt(segment) else {
            drop(pages);
            // SAFETY: nothing has seen the segment.
            let _ = unsafe { segment.release() };
            return Err(Refusal::NO_RECORDS);
        };
        first(&mut pages, span).ok_or(Refusal::NO_RECORDS)
    }

    /// Pins `CUHEAP_RESERVE` in this arena, once in the process, and says whether it did.
    pub(super) fn pin_reserve(self) -> bool {
        static DONE: AtomicBool = AtomicBool::new(false);
        let size = settings().reserve().next_multiple_of(SEGMENT_UNIT);
        if size == 0 || DONE.swap(true, Relaxed) {
            return false;
        }
        settings().fix(Key::Reserve);
        let added = self.add_segment(size, false, |pages, span| {
            pages.reserve = span.segment.get();
            Some(())
        });
        match added {
            Err(Refusal::Forbidden) => DONE.store(false, Relaxed),
            Err(refusal) => {
                crate::config::say(format_args!("CUHEAP_RESERVE is not pinned: {refusal}"))
            }
            Ok(()) => {}
        }
        added.is_ok()
    }

    /// Releases all that is idle and counts against this arena's limit.
    fn make_room(self) {
        const SHARERS: [Arena; 2] = [Arena(Source::Pinned), Arena(Source::Twin)];
        extern "C" fn release_pinned(_: *mut c_void) -> *mut c_void {
            crate::backing::unregister_forked();
            SHARERS
                .into_iter()
                .for_each(|arena| arena.release_vacant(|_, _| true));
            RELEASING.fetch_sub(1, Release);
            null_mut()
        }
        if self.0.kind() == Kind::Pinned {
            SHARERS.into_iter().for_each(Self::drain_shards);
        }
        match self.0 {
            Source::Plain | Source::Managed => self.release_vacant(|_, _| true),
            Source::Pinned => {
                RELEASING.fetch_add(1, Relaxed);
                release_pinned(null_mut());
            }
            // `Heap::new()` never calls the driver, since its caller may be a stream callback.
            Source::Twin if SHARERS.into_iter().any(Self::has_vacant) => {
                RELEASING.fetch_add(1, Relaxed);
                // SAFETY: the function takes no argument, and the library stays loaded.
                if !unsafe { os::spawn_detached(release_pinned) } {
                    RELEASING.fetch_sub(1, Relaxed);
                }
            }
            Source::Twin => {}
        }
        wait_for_releases(self.0.kind());
    }

    fn has_vacant(self) -> bool {
        let pages = self.pages().lock();
        pages.filed().any(|(span, _)| span.is_whole_segment())
    }

    /// Releases the wholly free segments that `chosen` picks. It may wait for running kernels.
    pub(super) fn release_vacant(self, chosen: impl Fn(&Pages, &Span) -> bool) {
        RELEASING.fetch_add(1, Relaxed);
        let mut vacant = self.pages().lock().take_vacant(chosen);
        while let Some(span) = vacant.pop_front() {
            GAVE_UP.store(false, Relaxed);
            let Some(segment) = span.segment.get() else {
                continue;
            };
            let first_span = segment.first_span.swap(0, Relaxed);
            // SAFETY: the segment holds no block, and is in no list.
            if unsafe { segment.release() }.is_ok() {
                self.pages().lock().forget(span);
            } else {
                segment.first_span.store(first_span, Relaxed);
                self.pages().lock().restore(span);
            }
        }
        RELEASING.fetch_sub(1, Release);
    }
}

/// For a buffer that is being pinned in place, which counts against the same limit.
fn make_room_for_pinning() {
    reclaim(Reclaim::Pressure);
    thread::current().flush();
    Arena(Source::Pinned).make_room();
}

/// Gives at least `bytes` of free plain memory back to the system, if there is so much.
pub(super) fn purge(mut bytes: usize) {
    let pages = Arena::PLAIN.pages();
    while bytes > 0 {
        let Some(span) = pages.lock().take_dirty(bytes) else {
            return;
        };
        bytes = bytes.saturating_sub(span.dirty().len());
        // To the end of the huge page, which is resident though it was never handed out.
        let (dirty, range) = (span.dirty(), span.range());
        let start = (dirty.start / CHUNK * CHUNK).max(range.start);
        // SAFETY: the span is free, and is in no list.
        unsafe { os::purge(start..dirty.end.next_multiple_of(CHUNK).min(range.end)) };
        let mut pages = pages.lock();
        span.set_dirty(0..0);
        pages.restore(span);
    }
}

/// Segments that are on their way back still count against the limit.
fn wait_for_releases(kind: Kind) {
    let held = || kind.counters().reserved.now();
    let (mut least, mut since) = (held(), Instant::now());
    while RELEASING.load(Acquire) > 0 {
        if held() < least {
            (least, since) = (held(), Instant::now());
        } else if GAVE_UP.load(Relaxed) || since.elapsed() > RELEASE_PATIENCE {
            return GAVE_UP.store(true, Relaxed);
        }
        std::thread::sleep(Duration::from_micros(100));
    }
}
