//! Settings, read without allocating.

mod code;
mod environment;
mod format;
pub(crate) mod machine;
mod table;

use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

pub use code::Config;
pub use format::Policy;
pub(crate) use table::Key;
use table::Unset;

/// Where a setting's value came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Origin {
    /// Nothing set it.
    Default,
    /// A call of [`configure`](crate::configure).
    Code,
    /// Its environment variable.
    Environment,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["default", "code", "environment"][*self as usize])
    }
}

/// One setting in force, for display.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Setting {
    /// The name of its environment variable.
    pub name: &'static str,
    /// Its value, in words.
    pub value: String,
    /// Where the value came from.
    pub origin: Origin,
}

/// A value, its origin and whether it has been used, in one word, so that a change and a first
/// use cannot cross.
struct Stored(AtomicU64);

impl Stored {
    const FIXED: u64 = 1;
    const MAX: u64 = u64::MAX >> 3;

    fn pack(value: usize, origin: Origin) -> u64 {
        (value as u64).min(Self::MAX) << 3 | (origin as u64) << 1
    }

    #[inline]
    fn origin_of(word: u64) -> Origin {
        match word >> 1 & 3 {
            0 => Origin::Default,
            1 => Origin::Code,
            _ => Origin::Environment,
        }
    }

    #[inline]
    fn value_of(word: u64) -> Option<usize> {
        (Self::origin_of(word) != Origin::Default).then_some((word >> 3) as usize)
    }

    #[inline]
    fn word(&self) -> u64 {
        self.0.load(Ordering::Acquire)
    }
}

/// The settings in force. See [`settings`]. Reading one changes nothing.
pub struct Settings([Stored; Key::ALL.len()]);

static SETTINGS: Settings = Settings([const { Stored(AtomicU64::new(0)) }; Key::ALL.len()]);

/// The settings in force. The environment is read once, when cuheap is first used.
///
/// ```
/// for setting in cuheap::settings().list() {
///     println!("{} = {} ({})", setting.name, setting.value, setting.origin);
/// }
/// ```
#[inline]
pub fn settings() -> &'static Settings {
    static LOADED: AtomicBool = AtomicBool::new(false);
    static mut ONCE: libc::pthread_once_t = libc::PTHREAD_ONCE_INIT;
    extern "C" fn load() {
        environment::read_into(&SETTINGS);
        LOADED.store(true, Ordering::Release);
    }
    if !LOADED.load(Ordering::Acquire) {
        // SAFETY: `ONCE` is used by this call alone. Unlike `std`'s, it survives a fork.
        unsafe { libc::pthread_once(&raw mut ONCE, load) };
    }
    &SETTINGS
}

impl Settings {
    #[inline]
    fn given(&self, key: Key) -> Option<usize> {
        Stored::value_of(self.0[key as usize].word())
    }

    /// The value that was given, or else the default if there is one.
    #[inline(always)]
    fn get(&self, key: Key) -> Option<usize> {
        self.given(key).or_else(|| match key.unset() {
            Unset::Value(default) => Some(default(self)),
            Unset::Means(_) => None,
        })
    }

    /// Notes that the value is being acted on, so that `configure` is too late for it.
    #[inline]
    pub(crate) fn fix(&self, key: Key) -> &Self {
        let slot = &self.0[key as usize];
        if slot.word() & Stored::FIXED == 0 {
            slot.0.fetch_or(Stored::FIXED, Ordering::AcqRel);
        }
        self
    }

    /// The minimum size that would be in force under `policy`.
    #[inline]
    pub(crate) fn min_size_under(&self, policy: Policy) -> usize {
        self.given(Key::MinSize)
            .unwrap_or(table::usual_min_size(policy))
    }

    /// Every setting, with its value and origin.
    pub fn list(&self) -> Vec<Setting> {
        let describe = |&key: &Key| Setting {
            name: key.name(),
            value: self.in_words(key),
            origin: Stored::origin_of(self.0[key as usize].word()),
        };
        Key::ALL.iter().map(describe).collect()
    }

    fn in_words(&self, key: Key) -> String {
        match (self.given(key), key.unset()) {
            (Some(value), _) => key.format().show(value),
            (None, Unset::Value(default)) => key.format().show(default(self)),
            (None, Unset::Means(words)) => words.into(),
        }
    }
}

impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.list()).finish()
    }
}
