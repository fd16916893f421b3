//! A lock with no poison to handle. A panic under a driver call aborts the process anyway.

pub use std::sync::MutexGuard;
use std::sync::{LockResult, PoisonError};

#[derive(Default)]
pub struct Mutex<T>(std::sync::Mutex<T>);

impl<T> Mutex<T> {
    pub const fn new(value: T) -> Self {
        Self(std::sync::Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        locked(self.0.lock())
    }
}

pub fn locked<T>(result: LockResult<T>) -> T {
    result.unwrap_or_else(PoisonError::into_inner)
}
