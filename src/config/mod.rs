//! Settings, read without allocating.

mod code;
mod environment;
pub(crate) mod machine;
mod parse;
mod text;

use std::ffi::{CStr, OsStr};
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

pub use code::Config;
pub(crate) use text::{Bytes, say};

/// Where the global heap puts its blocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Policy {
    /// Ordinary pageable memory. Spelt `nomanaged` or `plain`.
    #[default]
    NoManaged,
    /// Page-locked memory, which the GPU copies at link speed.
    Pinned,
    /// CUDA managed memory, whose pointers kernels can follow.
    Managed,
}

impl Policy {
    /// Every policy.
    pub const ALL: [Self; 3] = [Self::NoManaged, Self::Pinned, Self::Managed];
}

impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["nomanaged", "pinned", "managed"][*self as usize])
    }
}

/// Where a setting's value came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Key {
    Policy,
    MinSize,
    PinnedLimit,
    ManagedLimit,
    Reserve,
    Device,
    BufferSize,
    CopyThreads,
    Profile,
    Trace,
    Strict,
}

const KEYS: [(Key, &str); 11] = [
    (Key::Policy, "CUHEAP_POLICY"),
    (Key::MinSize, "CUHEAP_MIN_SIZE"),
    (Key::PinnedLimit, "CUHEAP_PINNED_LIMIT"),
    (Key::ManagedLimit, "CUHEAP_MANAGED_LIMIT"),
    (Key::Reserve, "CUHEAP_RESERVE"),
    (Key::Device, "CUHEAP_DEVICE"),
    (Key::BufferSize, "CUHEAP_BUFFER_SIZE"),
    (Key::CopyThreads, "CUHEAP_COPY_THREADS"),
    (Key::Profile, "CUHEAP_PROFILE"),
    (Key::Trace, "CUHEAP_TRACE"),
    (Key::Strict, "CUHEAP_STRICT"),
];

/// A value, its origin and whether it has been used, in one word, so that a change and a first
/// use cannot cross.
struct Slot(AtomicU64);

impl Slot {
    const FIXED: u64 = 1;
    const MAX: u64 = u64::MAX >> 3;

    fn pack(value: u64, origin: Origin) -> u64 {
        value.min(Self::MAX) << 3 | (origin as u64) << 1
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

/// The settings in force. See [`settings`].
pub struct Settings([Slot; KEYS.len()]);

static SETTINGS: Settings = Settings([const { Slot(AtomicU64::new(0)) }; KEYS.len()]);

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
    fn get(&self, key: Key) -> Option<usize> {
        Slot::value_of(self.0[key as usize].word())
    }

    /// Notes that the value is being acted on, so that `configure` is too late for it.
    #[inline]
    pub(crate) fn fix(&self, key: Key) -> &Self {
        let slot = &self.0[key as usize];
        if slot.word() & Slot::FIXED == 0 {
            slot.0.fetch_or(Slot::FIXED, Ordering::AcqRel);
        }
        self
    }

    /// `CUHEAP_POLICY`: where the global heap puts its blocks.
    #[inline]
    pub fn policy(&self) -> Policy {
        match self.get(Key::Policy) {
            Some(1) => Policy::Pinned,
            Some(2) => Policy::Managed,
            _ => Policy::NoManaged,
        }
    }

    /// `CUHEAP_MIN_SIZE`: smaller heap blocks stay plain.
    #[inline]
    pub fn min_size(&self) -> usize {
        self.min_size_under(self.policy())
    }

    #[inline]
    pub(crate) fn min_size_under(&self, policy: Policy) -> usize {
        self.get(Key::MinSize).unwrap_or(match policy {
            Policy::Managed => 0,
            _ => 64 << 10,
        })
    }

    /// `CUHEAP_PINNED_LIMIT`: the cap on pinned bytes.
    pub fn pinned_limit(&self) -> usize {
        self.get(Key::PinnedLimit)
            .unwrap_or_else(|| machine::memory() / 2)
    }

    /// `CUHEAP_MANAGED_LIMIT`: the cap on managed bytes. `None` is what the card has free.
    pub fn managed_limit(&self) -> Option<usize> {
        self.get(Key::ManagedLimit)
    }

    /// `CUHEAP_RESERVE`: bytes pinned ahead of need.
    pub fn reserve(&self) -> usize {
        self.get(Key::Reserve).unwrap_or(0)
    }

    /// `CUHEAP_DEVICE`: the GPU whose primary context backs host memory, if one was named.
    pub fn device(&self) -> Option<usize> {
        self.get(Key::Device)
    }

    /// `CUHEAP_BUFFER_SIZE`: the staging chunk, if set. Reading it fixes it.
    #[inline]
    pub fn buffer_size(&self) -> Option<usize> {
        self.fix(Key::BufferSize).get(Key::BufferSize)
    }

    /// `CUHEAP_COPY_THREADS`: the number of staging helpers, if set. Reading it fixes it.
    #[inline]
    pub fn copy_threads(&self) -> Option<usize> {
        self.fix(Key::CopyThreads).get(Key::CopyThreads)
    }

    /// `CUHEAP_PROFILE`: whether a table of call sites is printed at exit. Reading it fixes it.
    #[inline]
    pub fn profile(&self) -> bool {
        self.fix(Key::Profile).get(Key::Profile) == Some(1)
    }

    /// `CUHEAP_TRACE`: the timeline's file, with `%p` unexpanded. Reading it fixes it.
    #[inline]
    pub fn trace(&self) -> Option<&Path> {
        self.fix(Key::Trace).get(Key::Trace).map(path_at)
    }

    /// `CUHEAP_STRICT`: whether managed memory is held to the rules of separate memory. Reading it
    /// fixes it.
    #[inline]
    pub fn strict(&self) -> bool {
        self.fix(Key::Strict).get(Key::Strict) == Some(1)
    }

    /// Every setting, with its value and origin. This fixes none of them.
    pub fn list(&self) -> Vec<Setting> {
        let describe = |(key, name): (Key, &'static str)| Setting {
            name,
            value: self.in_words(key),
            origin: Slot::origin_of(self.0[key as usize].word()),
        };
        KEYS.map(describe).into()
    }

    fn in_words(&self, key: Key) -> String {
        match (key, self.get(key)) {
            (Key::Policy, _) => self.policy().to_string(),
            (Key::MinSize, _) => Bytes(self.min_size()).to_string(),
            (Key::PinnedLimit, _) => Bytes(self.pinned_limit()).to_string(),
            (Key::Reserve, _) => Bytes(self.reserve()).to_string(),
            (Key::ManagedLimit | Key::BufferSize, Some(size)) => Bytes(size).to_string(),
            (Key::Device | Key::CopyThreads, Some(number)) => number.to_string(),
            (Key::Trace, Some(address)) => path_at(address).display().to_string(),
            (Key::Profile | Key::Strict, Some(1)) => "on".into(),
            (Key::Profile | Key::Strict | Key::Trace, _) => "off".into(),
            (Key::ManagedLimit, None) => "what the card has free".into(),
            (Key::Device, None) => "the GPU in use, else 0".into(),
            (Key::BufferSize | Key::CopyThreads, None) => "tuned".into(),
        }
    }
}

impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.list()).finish()
    }
}

/// Copies a path to a C string that lives for good, and gives the value of its slot.
fn keep_path(path: &[u8]) -> Option<u64> {
    // SAFETY: `strndup` reads at most `path.len()` bytes.
    let copy = unsafe { libc::strndup(path.as_ptr().cast(), path.len()) };
    (!copy.is_null()).then_some(copy as u64)
}

fn path_at(address: usize) -> &'static Path {
    // SAFETY: the trace slot only ever holds a result of `keep_path`.
    let text = unsafe { CStr::from_ptr(address as *const _) };
    Path::new(OsStr::from_bytes(text.to_bytes()))
}
