//! The counters by which threads share out numbered pieces of work, with no lock.
//!
//! The numbers only grow, from job to job, so a stale view of them can never win a piece.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use crossbeam::utils::CachePadded;

use crate::base::sync::Word;

/// Between jobs, `finished == next == open`. Only a job's owner calls `open_up_to` and `close`.
pub(super) struct Tally<W = AtomicUsize> {
    next: CachePadded<W>,
    open: CachePadded<W>,
    finished: CachePadded<W>,
}

/// A piece that has been taken. The job cannot end until this is dropped.
pub(super) struct Claim<'a, W: Word> {
    pub(super) piece: usize,
    finished: &'a W,
}

impl<W: Word> Drop for Claim<'_, W> {
    fn drop(&mut self) {
        self.finished.change(Release, |count| Some(count + 1));
    }
}

impl<W: Word> Tally<W> {
    /// The three words must be 0.
    pub(super) const fn new(next: W, open: W, finished: W) -> Self {
        Self {
            next: CachePadded::new(next),
            open: CachePadded::new(open),
            finished: CachePadded::new(finished),
        }
    }

    /// The number of the first piece that is not open yet.
    pub(super) fn end(&self) -> usize {
        self.open.get(Relaxed)
    }

    /// About how many pieces are open and not taken.
    pub(super) fn backlog(&self) -> usize {
        self.end().saturating_sub(self.next.get(Relaxed))
    }

    /// Opens the pieces below `end`. Whoever takes one sees all that the owner has written.
    pub(super) fn open_up_to(&self, end: usize) {
        if end > self.end() {
            self.open.set(end, Release);
        }
    }

    pub(super) fn take(&self) -> Option<Claim<'_, W>> {
        let open = self.open.get(Acquire);
        let piece = (self.next).change(AcqRel, |next| (next < open).then_some(next + 1))?;
        let finished = &*self.finished;
        Some(Claim { piece, finished })
    }

    /// Withdraws the pieces that nobody has taken, and waits for the rest.
    pub(super) fn close(&self, mut pause: impl FnMut()) {
        let end = self.end();
        let taken = self.next.change(AcqRel, |_| Some(end));
        while Some(self.finished.get(Acquire)) != taken {
            pause();
        }
        self.finished.set(end, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use loom::cell::Cell;
    use loom::sync::Arc;
    use loom::sync::atomic::AtomicUsize;

    use super::Tally;

    #[test]
    fn loom_a_piece_is_done_once_and_only_within_its_job() {
        loom::model(|| {
            let zero = || AtomicUsize::new(0);
            // For each piece, what its job has set, and then what was made of that. loom fails the
            // test if two accesses overlap.
            let pieces = [(); 4].map(|()| Cell::new(0));
            let shared = Arc::new((Tally::new(zero(), zero(), zero()), pieces));
            let work = |(tally, pieces): &(Tally<AtomicUsize>, [Cell<u32>; 4])| {
                if let Some(claim) = tally.take() {
                    assert_eq!(pieces[claim.piece].replace(2), 1);
                }
            };
            let theirs = shared.clone();
            let worker = loom::thread::spawn(move || work(&theirs));
            for job in [0..2, 2..4] {
                let (tally, pieces) = &*shared;
                pieces[job.clone()].iter().for_each(|piece| piece.set(1));
                tally.open_up_to(job.end);
                work(&shared);
                tally.close(loom::thread::yield_now);
                assert_eq!(pieces[job.start].get(), 2);
                pieces[job].iter().for_each(|piece| piece.set(0));
            }
            worker.join().unwrap();
        });
    }
}
