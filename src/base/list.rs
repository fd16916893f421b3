//! A doubly linked list whose links lie in its items, so that it never allocates.

use std::cell::Cell;

/// An item's place in the one list that it is on. The lock around that list guards it.
pub(crate) struct Links<T: 'static> {
    previous: Cell<Option<&'static T>>,
    next: Cell<Option<&'static T>>,
}

impl<T> Links<T> {
    pub const fn new() -> Self {
        Self {
            previous: Cell::new(None),
            next: Cell::new(None),
        }
    }
}

pub(crate) trait ListItem: Sized + 'static {
    fn links(&self) -> &Links<Self>;
}

pub(crate) struct List<T: 'static> {
    first: Option<&'static T>,
    last: Option<&'static T>,
}

impl<T: ListItem> List<T> {
    pub const fn new() -> Self {
        Self {
            first: None,
            last: None,
        }
    }

    #[inline]
    pub fn first(&self) -> Option<&'static T> {
        self.first
    }

    #[inline]
    pub fn last(&self) -> Option<&'static T> {
        self.last
    }

    #[inline]
    pub fn push_front(&mut self, item: &'static T) {
        self.link(None, item, self.first);
    }

    #[inline]
    pub fn push_back(&mut self, item: &'static T) {
        self.link(self.last, item, None);
    }

    #[inline]
    pub fn pop_front(&mut self) -> Option<&'static T> {
        self.first.inspect(|item| self.remove(item))
    }

    #[inline]
    pub fn remove(&mut self, item: &T) {
        self.join(item.links().previous.get(), item.links().next.get());
    }

    /// The item just yielded may be removed before the next is asked for.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = &'static T> + use<T> {
        std::iter::successors(self.first, |item| item.links().next.get())
    }

    pub fn iter_from_back(&self) -> impl Iterator<Item = &'static T> + use<T> {
        std::iter::successors(self.last, |item| item.links().previous.get())
    }

    #[inline]
    fn link(&mut self, previous: Option<&'static T>, item: &'static T, next: Option<&'static T>) {
        self.join(previous, Some(item));
        self.join(Some(item), next);
    }

    #[inline]
    fn join(&mut self, left: Option<&'static T>, right: Option<&'static T>) {
        match left {
            Some(left) => left.links().next.set(right),
            None => self.first = right,
        }
        match right {
            Some(right) => right.links().previous.set(left),
            None => self.last = left,
        }
    }
}
