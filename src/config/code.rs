//! Settings given from code.

use std::sync::atomic::Ordering;

use super::{Key, Origin, Stored, settings};
use crate::{Error, ErrorKind, Result};

/// Settings for [`configure`](crate::configure). Each method stands for the variable that it names,
/// and the variable wins where both are given.
#[derive(Clone, Debug, Default)]
#[must_use = "pass it to `cuheap::configure`"]
pub struct Config {
    values: [Option<usize>; Key::ALL.len()],
}

impl Config {
    /// Changes nothing.
    pub fn new() -> Self {
        Self::default()
    }

    pub(super) fn with(mut self, key: Key, value: usize) -> Self {
        self.values[key as usize] = Some(value);
        self
    }

    /// Checks every value, and only then stores them.
    pub(crate) fn apply(self) -> Result<()> {
        let given = || {
            let pairs = Key::ALL.iter().zip(self.values);
            pairs.filter_map(|(&key, value)| Some((key, value?)))
        };
        for (key, value) in given() {
            if !key.format().allows(value) {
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

/// What a setting's `word` becomes when code asks for `value`; `None` if it is too late.
fn changed(key: Key, word: u64, value: usize) -> Option<u64> {
    if Stored::origin_of(word) == Origin::Environment {
        return Some(word);
    }
    if word & Stored::FIXED == 0 {
        return Some(Stored::pack(value, Origin::Code));
    }
    (settings().get(key) == Some(value.min(Stored::MAX as usize))).then_some(word)
}

fn invalid(key: Key) -> Error {
    let (name, takes) = (key.name(), key.format());
    Error::new(
        ErrorKind::Setting,
        format_args!("the value given for {name} is not valid: it takes {takes}"),
    )
}

fn too_late(key: Key) -> Error {
    let (name, value) = (key.name(), settings().in_words(key));
    Error::new(
        ErrorKind::Setting,
        format_args!(
            "it is too late to change {name}: its value ({value}) is already in use; \
             call `configure` at the top of `main`, or set the variable"
        ),
    )
}
