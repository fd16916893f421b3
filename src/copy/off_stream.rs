//! A queue's work that its stream does not stand for: file copies, and downloads that end on the host.

use std::collections::HashSet;
use std::sync::{Mutex, MutexGuard};

use crate::Result;
use crate::base::lock;
use crate::gpu::{Fence, Fences};

/// A program that drops its handles and never synchronizes would otherwise pile failures up.
const MOST_FAILURES: usize = 8;

#[derive(Default)]
pub(crate) struct OffStream {
    /// Work that may be running, and failures that the program has not been given.
    jobs: Mutex<Fences>,
    /// What the next file copy must come after, since it may use the same file. It is locked first.
    before_files: Mutex<Fences>,
}

/// Chooses the jobs that one pruning leaves.
fn worth_keeping() -> impl FnMut(&Fence) -> bool {
    let mut failures = 0;
    move |job| match job.poll() {
        Ok(has_ended) => !has_ended,
        Err(_) if job.is_reported() => false,
        Err(_) => {
            failures += 1;
            failures <= MOST_FAILURES
        }
    }
}

impl OffStream {
    pub(crate) fn add(&self, fence: &Fence) {
        lock(&self.jobs).insert_and_retain(fence, worth_keeping());
    }

    fn pruned(&self) -> MutexGuard<'_, Fences> {
        let mut jobs = lock(&self.jobs);
        jobs.retain(worth_keeping());
        jobs
    }

    /// Counts the part of `earlier` that no stream can wait for as this queue's own work.
    pub(crate) fn follow(&self, earlier: &Fence) {
        let mut running = earlier
            .joined()
            .filter(|job| job.poll() == Ok(false))
            .peekable();
        if running.peek().is_none() {
            return;
        }
        let mut before_files = lock(&self.before_files);
        // Two queues that follow each other would otherwise double their lists each time.
        let known = lock(&self.jobs).clone();
        let known_ids = ids(&known);
        for job in running.filter(|job| !known_ids.contains(&job.id())) {
            self.add(job);
            before_files.insert_and_prune(job);
        }
    }

    /// Gives `start` what a file copy must come after. It starts the copy that `ended` stands for.
    pub(super) fn start_file_copy(&self, ended: &Fence, start: impl FnOnce(Fences)) {
        // A copy is shown and started under the lock, so that it never waits for a later one.
        let mut latest = lock(&self.before_files);
        self.add(ended);
        start(std::mem::take(&mut latest));
        latest.insert(ended);
    }

    /// Waits for what a file copy must come after. A failure is for that work's own handle to report.
    pub(super) fn wait_before_file_copy(&self) {
        let earlier = lock(&self.before_files).clone();
        let _ = earlier.wait();
    }

    pub(crate) fn running(&self) -> Fences {
        let mut running = self.pruned().clone();
        running.retain(|job| job.poll() == Ok(false));
        running
    }

    pub(crate) fn is_idle(&self) -> Result<bool> {
        self.pruned().poll()
    }

    /// Waits for all the work, and gives each failure once.
    pub(crate) fn wait(&self) -> Result<()> {
        let all = self.pruned().clone();
        let outcome = all.wait();
        if outcome.is_err() {
            let told = ids(&all);
            lock(&self.jobs).retain(|job| !told.contains(&job.id()));
        }
        outcome
    }
}

fn ids(fences: &Fences) -> HashSet<usize> {
    fences.iter().map(Fence::id).collect()
}
