//! Settings given from code.

use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::atomic::Ordering;

use super::{KEYS, Key, Origin, Policy, Slot, keep_path, settings};
use crate::{Error, ErrorKind, Result};

/// Settings for [`configure`](crate::configure). Each method stands for the variable that it names,
/// and the variable wins where both are given.
#[derive(Clone, Debug, Default)]
#[must_use = "pass it to `cuheap::configure`"]
pub struct Config {
    values: [Option<u64>; KEYS.len()],
    trace: Option<PathBuf>,
}

impl Config {
    /// Changes nothing.
    pub fn new() -> Self {
        Self::default()
    }

    fn with(mut self, key: Key, value: usize) -> Self {
        self.values[key as usize] = Some(value as u64);
        self
    }

    /// `CUHEAP_POLICY`: where the global heap puts its blocks from now on.
    pub fn policy(self, policy: Policy) -> Self {
        self.with(Key::Policy, policy as usize)
    }

    /// `CUHEAP_MIN_SIZE`: smaller heap blocks stay plain.
    pub fn min_size(self, bytes: usize) -> Self {
        self.with(Key::MinSize, bytes)
    }

    /// `CUHEAP_PINNED_LIMIT`: the cap on pinned bytes, staging included.
    pub fn pinned_limit(self, bytes: usize) -> Self {
        self.with(Key::PinnedLimit, bytes)
    }

    /// `CUHEAP_MANAGED_LIMIT`: the cap on managed bytes.
    pub fn managed_limit(self, bytes: usize) -> Self {
        self.with(Key::ManagedLimit, bytes)
    }

    /// `CUHEAP_RESERVE`: pin this much ahead of need.
    pub fn reserve(self, bytes: usize) -> Self {
        self.with(Key::Reserve, bytes)
    }

    /// `CUHEAP_DEVICE`: the GPU whose primary context backs host memory.
    pub fn device(self, ordinal: usize) -> Self {
        self.with(Key::Device, ordinal)
    }

    /// `CUHEAP_BUFFER_SIZE`: the staging chunk.
    pub fn buffer_size(self, bytes: usize) -> Self {
        self.with(Key::BufferSize, bytes)
    }

    /// `CUHEAP_COPY_THREADS`: the number of staging helpers.
    pub fn copy_threads(self, count: usize) -> Self {
        self.with(Key::CopyThreads, count)
    }

    /// `CUHEAP_PROFILE`: print a table of call sites at exit.
    pub fn profile(self, on: bool) -> Self {
        self.with(Key::Profile, on.into())
    }

    /// `CUHEAP_TRACE`: write a timeline to this file; `%p` is the process id.
    pub fn trace(mut self, path: impl Into<PathBuf>) -> Self {
        self.trace = Some(path.into());
        self
    }

    /// `CUHEAP_STRICT`: hold managed memory to the rules of separate memory.
    pub fn strict(self, on: bool) -> Self {
        self.with(Key::Strict, on.into())
    }

    /// Checks every value, and only then stores them.
    pub(crate) fn apply(mut self) -> Result<()> {
        if let Some(path) = &self.trace {
            let path = path.as_os_str().as_bytes();
            let usable = !path.is_empty() && !path.contains(&0);
            let kept = usable.then(|| keep_path(path)).flatten();
            self.values[Key::Trace as usize] = Some(kept.ok_or_else(|| invalid(Key::Trace))?);
        }
        let given = || {
            let pairs = KEYS.iter().zip(self.values);
            pairs.filter_map(|(&(key, _), value)| Some((key, value?)))
        };
        for (key, value) in given() {
            if !key.allows(value) {
                return Err(invalid(key));
            }
            let word = settings().0[key as usize].word();
            changed(key, word, value).ok_or_else(|| too_late(key))?;
        }
        for (key, value) in given() {
            let change = |word| changed(key, word, value);
            (settings().0[key as usize].0)
                .fetch_update(Ordering::AcqRel, Ordering::Acquire, change)
                .map_err(|_| too_late(key))?;
        }
        Ok(())
    }
}

/// What a slot's `word` becomes when code asks for `value`; `None` if it is too late.
fn changed(key: Key, word: u64, value: u64) -> Option<u64> {
    if Slot::origin_of(word) == Origin::Environment {
        return Some(word);
    }
    if word & Slot::FIXED == 0 {
        return Some(Slot::pack(value, Origin::Code));
    }
    let in_force = Slot::value_of(word).or(match key {
        Key::Policy | Key::Reserve | Key::Profile | Key::Strict => Some(0),
        Key::MinSize => Some(settings().min_size()),
        _ => None,
    });
    (in_force == Some(value.min(Slot::MAX) as usize)).then_some(word)
}

fn invalid(key: Key) -> Error {
    let (name, takes) = (KEYS[key as usize].1, key.takes());
    Error::new(
        ErrorKind::Setting,
        format_args!("the value given for {name} is not valid: it takes {takes}"),
    )
}

fn too_late(key: Key) -> Error {
    let (name, value) = (KEYS[key as usize].1, settings().in_words(key));
    Error::new(
        ErrorKind::Setting,
        format_args!(
            "it is too late to change {name}: its value ({value}) is already in use; \
             call `configure` at the top of `main`, or set the variable"
        ),
    )
}
