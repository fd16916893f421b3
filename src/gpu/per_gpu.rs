//! State that each context has for itself.

use std::sync::{Mutex, OnceLock};
use std::{iter, ptr};

use super::context::Gpu;
use crate::Result;
use crate::base::lock;
use crate::heap::Scope;

/// A value for each context, made on first need and kept for ever. Finding one takes no lock.
pub(crate) struct PerGpu<T: 'static> {
    first: OnceLock<&'static Node<T>>,
    /// Held to add a node.
    growing: Mutex<()>,
}

struct Node<T: 'static> {
    gpu: &'static Gpu,
    value: T,
    next: OnceLock<&'static Node<T>>,
}

impl<T> PerGpu<T> {
    pub(crate) const fn new() -> Self {
        Self {
            first: OnceLock::new(),
            growing: Mutex::new(()),
        }
    }

    #[inline]
    pub(crate) fn get(&self, gpu: &Gpu) -> Option<&'static T> {
        let found = self.all().find(|(owner, _)| ptr::eq(*owner, gpu));
        found.map(|(_, value)| value)
    }

    #[inline]
    pub(crate) fn get_or_init(&self, gpu: &'static Gpu, init: impl FnOnce() -> T) -> &'static T {
        let value = self.get_or_try_init(gpu, || Ok(init()));
        value.expect("`init` cannot fail")
    }

    #[inline]
    pub(crate) fn get_or_try_init(
        &self,
        gpu: &'static Gpu,
        init: impl FnOnce() -> Result<T>,
    ) -> Result<&'static T> {
        if let Some(value) = self.get(gpu) {
            return Ok(value);
        }
        let _own = Scope::for_own_state();
        let _growing = lock(&self.growing);
        if let Some(value) = self.get(gpu) {
            return Ok(value);
        }
        let (value, next) = (init()?, OnceLock::new());
        let end = self.nodes().last().map_or(&self.first, |last| &last.next);
        Ok(&end
            .get_or_init(|| Box::leak(Box::new(Node { gpu, value, next })))
            .value)
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = (&'static Gpu, &'static T)> + use<T> {
        self.nodes().map(|node| (node.gpu, &node.value))
    }

    fn nodes(&self) -> impl Iterator<Item = &'static Node<T>> + use<T> {
        iter::successors(self.first.get().copied(), |node| node.next.get().copied())
    }
}
