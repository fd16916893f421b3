//! Lists of pending fences.

use std::collections::VecDeque;

use smallvec::SmallVec;

use super::fence::Fence;
use crate::Result;

/// A new fence is compared with this many before it, which keeps an insertion's cost constant.
const RECENT: usize = 8;

/// Work that may still be running, in no order. It keeps a failed fence, for its error.
#[derive(Clone, Default)]
pub(crate) struct Fences(SmallVec<[Fence; 2]>);

impl Fences {
    /// Adds `fence`. It makes no driver call.
    #[inline]
    pub(crate) fn insert(&mut self, fence: &Fence) {
        if fence.has_passed() {
            return;
        }
        for other in self.0.iter_mut().rev().take(RECENT) {
            if fence.follows(other) {
                return *other = fence.clone();
            } else if other.follows(fence) {
                return;
            }
        }
        self.0.push(fence.clone());
    }

    /// As [`insert`](Self::insert), for a list that lives long. It polls only when the list is about
    /// to grow, which keeps the cost constant.
    #[inline]
    pub(crate) fn insert_and_prune(&mut self, fence: &Fence) {
        self.insert_and_retain(fence, |fence| fence.poll() != Ok(true));
    }

    /// As [`insert_and_prune`](Self::insert_and_prune), where `keep` chooses what pruning leaves.
    #[inline]
    pub(crate) fn insert_and_retain(&mut self, fence: &Fence, keep: impl FnMut(&Fence) -> bool) {
        if self.0.len() >= RECENT && self.0.len() == self.0.capacity() {
            self.retain(keep);
            self.0.reserve(self.0.len());
        }
        self.insert(fence);
    }

    pub(crate) fn retain(&mut self, mut keep: impl FnMut(&Fence) -> bool) {
        self.0.retain(|fence| keep(fence));
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Fence> {
        self.0.iter()
    }

    /// Whether all the work has ended.
    pub(crate) fn poll(&self) -> Result<bool> {
        (self.iter()).try_fold(true, |ended, fence| Ok(ended && fence.poll()?))
    }

    /// Waits for every fence, so that an error leaves no work running either, and returns the first
    /// error.
    pub(crate) fn wait(&self) -> Result<()> {
        self.iter().map(Fence::wait).fold(Ok(()), Result::and)
    }
}

/// Work that holds a share of something scarce until it ends, oldest first.
#[derive(Default)]
pub(crate) struct Backlog {
    /// Each with its part of `total`.
    fences: VecDeque<(Fence, usize)>,
    total: usize,
}

impl Backlog {
    pub(crate) fn push(&mut self, fence: Fence, share: usize) {
        self.fences.push_back((fence, share));
        self.total += share;
    }

    pub(crate) fn newest(&self) -> Option<&Fence> {
        self.fences.back().map(|(fence, _)| fence)
    }

    /// Forgets the work that is known to have ended, and old work whose end would leave `most` or more.
    pub(crate) fn keep_latest(&mut self, most: usize) {
        while let Some((oldest, share)) = self.fences.front()
            && (oldest.has_passed() || self.total - share >= most)
        {
            self.pop();
        }
    }

    /// The oldest work that has not ended, unless all the work holds less than `most`.
    pub(crate) fn oldest_if_at_least(&mut self, most: usize) -> Option<Fence> {
        while self.total >= most {
            match &self.fences.front()?.0 {
                oldest if oldest.poll() == Ok(false) => return Some(oldest.clone()),
                _ => self.pop(),
            }
        }
        None
    }

    fn pop(&mut self) {
        self.total -= self.fences.pop_front().map_or(0, |(_, share)| share);
    }

    /// Waits for the oldest work until the rest holds no more than `most`. A failure is for that
    /// work's own handle to report.
    pub(crate) fn shrink_to(&mut self, most: usize) {
        while let Some((oldest, _)) = self.fences.front()
            && (oldest.has_passed() || self.total > most)
        {
            let _ = oldest.wait();
            self.pop();
        }
    }
}
