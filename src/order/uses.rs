//! The queued work that uses one piece of memory.

use std::ops::Range;
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, Mutex};

use cudarc::driver::sys;
use once_cell::race::OnceBox;
use smallvec::SmallVec;

use super::{Fence, Gpu, Stream, lock};
use crate::Result;

/// What work does to memory. Two reads do not conflict; any other pair does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Access {
    Read = 1,
    Write = 2,
}

/// Some queued work, as closely as it is known.
#[derive(Clone)]
pub(crate) enum Work {
    Fenced(Fence),
    /// Other code queued it on this stream, after we last saw it.
    OnStream(Arc<Stream>),
    /// Other code queued it on a stream that we were not shown.
    Anywhere,
}

impl Work {
    /// Narrows `OnStream` to a fence.
    pub(crate) fn pin_down(&mut self) -> Result<()> {
        if let Self::OnStream(stream) = self {
            let _bound = stream.gpu().bind()?;
            stream.refuse_capture()?;
            *self = Self::Fenced(stream.fence()?);
        }
        Ok(())
    }

    pub(crate) fn is_on(&self, stream: &Stream) -> bool {
        match self {
            Self::Fenced(fence) => fence.is_on(stream),
            Self::OnStream(other) => other.id() == stream.id(),
            Self::Anywhere => false,
        }
    }

    /// Whether this work, being the newer, can stand for `older` too.
    fn follows(&self, older: &Self) -> bool {
        match (self, older) {
            // Threads that share a queue may add their reads in another order than they queued them.
            (Self::Fenced(new), Self::Fenced(old)) => new.follows(old),
            (Self::OnStream(stream), _) => older.is_on(stream),
            (Self::Anywhere, Self::Anywhere) => true,
            _ => false,
        }
    }

    fn has_passed(&self) -> bool {
        matches!(self, Self::Fenced(fence) if fence.has_passed())
    }
}

#[derive(Clone)]
struct Use {
    bytes: Range<u64>,
    access: Access,
    work: Work,
}

impl Use {
    fn conflicts(&self, bytes: &Range<u64>, access: Access) -> bool {
        self.access.max(access) == Access::Write
            && self.bytes.start.max(bytes.start) < self.bytes.end.min(bytes.end)
    }
}

/// Remembers queued work by address range, so that later work waits for just what conflicts.
///
/// The owner must keep a write exclusive, from the call that orders it to the one that adds it.
#[derive(Default)]
pub(crate) struct Uses(OnceBox<Record>);

/// Made at the first use, so that a box which no queue sees stays small and quick.
#[derive(Default)]
struct Record {
    /// The strongest `Access` in `list`, or 0, so that the host's check is one load.
    strongest: AtomicU8,
    list: Mutex<Vec<Use>>,
}

impl Uses {
    /// Whether nothing was ever recorded, so that it owns no memory.
    #[inline]
    pub(crate) fn is_blank(&self) -> bool {
        self.0.get().is_none()
    }

    /// Whether some remembered work may conflict with `access`.
    #[inline]
    pub(crate) fn may_conflict(&self, access: Access) -> bool {
        let strongest = |record: &Record| record.strongest.load(Ordering::Acquire);
        self.0.get().map_or(0, strongest) + access as u8 > Access::Write as u8
    }

    /// Remembers `work`, which must already be ordered after what it conflicts with.
    pub(crate) fn add(&self, bytes: Range<u64>, access: Access, work: Work) {
        self.edit(|list| {
            list.retain(|old| {
                let covered = bytes.start <= old.bytes.start && old.bytes.end <= bytes.end;
                // Unfenced work may never be queued, so it stands only for its like.
                let ordered = access == Access::Write && matches!(work, Work::Fenced(_));
                let replaced = ordered || (old.access <= access && work.follows(&old.work));
                !(old.work.has_passed() || covered && replaced)
            });
            // Asking the driver only when the list is about to grow keeps the cost constant.
            if list.len() >= 8 && list.len() == list.capacity() {
                list.retain(|old| !matches!(&old.work, Work::Fenced(f) if f.poll() == Ok(true)));
                list.reserve(list.len());
            }
            list.push(Use {
                bytes,
                access,
                work,
            });
        });
    }

    /// Puts later work on `stream`, whose context must be current, behind the conflicting work.
    #[inline]
    pub(crate) fn order(&self, stream: &Stream, bytes: Range<u64>, access: Access) -> Result<()> {
        if !self.may_conflict(access) {
            return Ok(());
        }
        self.order_raw(stream.raw(), Some(stream), bytes, access)
    }

    /// As [`order`](Self::order), for a live stream that may have no wrapper.
    pub(crate) fn order_raw(
        &self,
        handle: sys::CUstream,
        stream: Option<&Stream>,
        bytes: Range<u64>,
        access: Access,
    ) -> Result<()> {
        self.wait_for_unseen(&bytes, access)?;
        let fences = self.fences(&bytes, access, stream)?;
        fences.iter().try_for_each(|fence| fence.hold_back(handle))
    }

    /// Waits until the host may touch `bytes`.
    #[inline]
    pub(crate) fn wait(&self, bytes: Range<u64>, access: Access) -> Result<()> {
        if !self.may_conflict(access) {
            return Ok(());
        }
        self.wait_slow(bytes, access)
    }

    #[cold]
    fn wait_slow(&self, bytes: Range<u64>, access: Access) -> Result<()> {
        self.wait_for_unseen(&bytes, access)?;
        let fences = self.fences(&bytes, access, None)?;
        let outcome = Fence::wait_all(&fences);
        self.edit(|list| list.retain(|old| !old.work.has_passed()));
        outcome
    }

    /// Whether the host is known to be free to touch `bytes` now.
    pub(crate) fn is_free(&self, bytes: Range<u64>, access: Access) -> Result<bool> {
        if self.has_unseen(&bytes, access) {
            return Ok(false);
        }
        for fence in self.fences(&bytes, access, None)? {
            if !fence.poll()? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The uses of a part of the memory that gets an owner of its own.
    pub(crate) fn of_part(&self, bytes: Range<u64>) -> Self {
        let all = lock(&self.record().list);
        let overlapping = all
            .iter()
            .filter(|old| old.conflicts(&bytes, Access::Write));
        let part = Self::default();
        part.edit(|list| list.extend(overlapping.cloned()));
        part
    }

    /// Takes the work that may still be running. No driver call.
    pub(crate) fn take(&mut self) -> Vec<Work> {
        let mut list = Vec::new();
        if !self.is_blank() {
            self.edit(|all| list = std::mem::take(all));
        }
        let work = list.into_iter().map(|old| old.work);
        work.filter(|work| !work.has_passed()).collect()
    }

    /// The fences of the conflicting work, but for that on `except`.
    fn fences(
        &self,
        bytes: &Range<u64>,
        access: Access,
        except: Option<&Stream>,
    ) -> Result<SmallVec<[Fence; 4]>> {
        let mut fences = SmallVec::new();
        for old in lock(&self.record().list).iter_mut() {
            if old.conflicts(bytes, access) && !except.is_some_and(|own| old.work.is_on(own)) {
                old.work.pin_down()?;
                if let Work::Fenced(fence) = &old.work {
                    fences.push(fence.clone());
                }
            }
        }
        Ok(fences)
    }

    fn has_unseen(&self, bytes: &Range<u64>, access: Access) -> bool {
        let is_unseen = |old: &Use| matches!(old.work, Work::Anywhere);
        (lock(&self.record().list).iter()).any(|old| is_unseen(old) && old.conflicts(bytes, access))
    }

    fn wait_for_unseen(&self, bytes: &Range<u64>, access: Access) -> Result<()> {
        if self.has_unseen(bytes, access) {
            Gpu::synchronize_all()?;
            self.edit(|list| {
                list.retain(|old| {
                    !(matches!(old.work, Work::Anywhere) && old.conflicts(bytes, access))
                });
            });
        }
        Ok(())
    }

    fn record(&self) -> &Record {
        self.0.get_or_init(Box::default)
    }

    fn edit(&self, change: impl FnOnce(&mut Vec<Use>)) {
        let mut list = lock(&self.record().list);
        change(&mut list);
        let strongest = list.iter().map(|old| old.access as u8).max();
        (self.record().strongest).store(strongest.unwrap_or(0), Ordering::Release);
    }
}
