//! A queue's work that its stream does not stand for: file copies, and downloads that end on the host.

use std::collections::HashSet;
use std::sync::Mutex;

use crate::Result;
use crate::base::lock;
use crate::gpu::{Fence, Fences};

/// A program that drops its handles and never synchronizes would otherwise pile failures up.
const MOST_FAILURES: usize = 8;

#[derive(Default)]
pub(crate) struct OffStream {
    jobs: Mutex<Jobs>,
    /// What the next file copy must come after, since it may use the same file. It is locked first.
    before_files: Mutex<Fences>,
}

/// Work that may be running, and failures that the program has not been given.
#[derive(Default)]
struct Jobs {
    fences: Fences,
    /// Pruning waits for as many additions as it last kept fences, which keeps its cost constant.
    until_pruning: usize,
}

impl Jobs {
    fn prune(&mut self) -> &Fences {
        let mut failures = 0;
        self.fences.retain(|fence| match fence.poll() {
            Ok(has_ended) => !has_ended,
            Err(_) if fence.is_reported() => false,
            Err(_) => {
                failures += 1;
                failures <= MOST_FAILURES
            }
        });
        self.until_pruning = self.fences.iter().count();
        &self.fences
    }
}

impl OffStream {
    pub(crate) fn add(&self, fence: &Fence) {
        let mut jobs = lock(&self.jobs);
        match jobs.until_pruning.checked_sub(1) {
            Some(left) => jobs.until_pruning = left,
            None => _ = jobs.prune(),
        }
        jobs.fences.insert(fence);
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
        let known = lock(&self.jobs).fences.clone();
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
        let mut running = lock(&self.jobs).prune().clone();
        running.retain(|job| job.poll() == Ok(false));
        running
    }

    pub(crate) fn is_idle(&self) -> Result<bool> {
        lock(&self.jobs).prune().poll()
    }

    /// Waits for all the work, and gives each failure once.
    pub(crate) fn wait(&self) -> Result<()> {
        let all = lock(&self.jobs).prune().clone();
        let outcome = all.wait();
        if outcome.is_err() {
            let told = ids(&all);
            (lock(&self.jobs).fences).retain(|job| !told.contains(&job.id()));
        }
        outcome
    }
}

fn ids(fences: &Fences) -> HashSet<usize> {
    fences.iter().map(Fence::id).collect()
}
