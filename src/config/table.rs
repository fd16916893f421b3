//! Every setting, each described once.

use std::path::{Path, PathBuf};

use super::format::{Format, Policy, keep_path, path_at};
use super::{Config, Settings, machine};

/// What holds where nobody has given a value.
#[derive(Clone, Copy)]
pub(super) enum Unset {
    Value(fn(&Settings) -> usize),
    /// Whoever uses the setting decides, as these words say.
    Means(&'static str),
}

const ZERO: Unset = Unset::Value(|_| 0);

/// Makes each row a [`Key`], a method of [`Config`] and a getter of [`Settings`].
macro_rules! settings {
    ($(
        $(#[$doc:meta])*
        $key:ident: $name:literal, $format:expr, $unset:expr;
        $method:ident($argument:ident: $given:ty) = $store:expr, |$value:ident| -> $read:ty $load:block
    )*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Key {
            $($key,)*
        }

        impl Key {
            pub(super) const ALL: &[Self] = &[$(Self::$key,)*];

            pub(super) fn name(self) -> &'static str {
                match self { $(Self::$key => $name,)* }
            }

            pub(super) fn format(self) -> Format {
                match self { $(Self::$key => $format,)* }
            }

            #[inline(always)]
            pub(super) fn unset(self) -> Unset {
                match self { $(Self::$key => $unset,)* }
            }
        }

        impl Config {$(
            #[doc = concat!("Sets `", $name, "`:")]
            $(#[$doc])*
            pub fn $method(self, $argument: $given) -> Self {
                self.with(Key::$key, $store)
            }
        )*}

        impl Settings {$(
            #[doc = concat!("`", $name, "`:")]
            $(#[$doc])*
            #[inline]
            pub fn $method(&self) -> $read {
                let $value = self.get(Key::$key);
                $load
            }
        )*}
    };
}

// A row gives the key, the variable, its format and its default; then the method, the number that
// its argument is kept as, and what the getter makes of that number.
settings! {
    /// where the global heap puts its blocks.
    Policy: "CUHEAP_POLICY", Format::Policy, ZERO;
    policy(policy: Policy) = policy as usize, |n| -> Policy { Policy::ALL[n.unwrap_or(0).min(2)] }

    /// smaller heap blocks stay plain.
    MinSize: "CUHEAP_MIN_SIZE", Format::Size, Unset::Value(|all| usual_min_size(all.policy()));
    min_size(bytes: usize) = bytes, |n| -> usize { n.unwrap_or(0) }

    /// the cap on pinned bytes, staging included.
    PinnedLimit: "CUHEAP_PINNED_LIMIT", Format::Size, Unset::Value(|_| machine::memory() / 2);
    pinned_limit(bytes: usize) = bytes, |n| -> usize { n.unwrap_or(0) }

    /// the cap on managed bytes. Unless it is set, that is what the card has free.
    ManagedLimit: "CUHEAP_MANAGED_LIMIT", Format::Size, Unset::Means("what the card has free");
    managed_limit(bytes: usize) = bytes, |n| -> Option<usize> { n }

    /// the cap on cuheap's memory on each GPU. Unless it is set, that is what the card can give.
    DeviceLimit: "CUHEAP_DEVICE_LIMIT", Format::Size, Unset::Means("what the card can give");
    device_limit(bytes: usize) = bytes, |n| -> Option<usize> { n }

    /// the bytes that are pinned ahead of need.
    Reserve: "CUHEAP_RESERVE", Format::Size, ZERO;
    reserve(bytes: usize) = bytes, |n| -> usize { n.unwrap_or(0) }

    /// the GPU whose primary context backs host memory. Unless it is set, that is the one in use.
    Device: "CUHEAP_DEVICE", Format::Number(i32::MAX as usize), Unset::Means("the GPU in use, else 0");
    device(ordinal: usize) = ordinal, |n| -> Option<usize> { n }

    /// the staging chunk. Unless it is set, cuheap chooses.
    BufferSize: "CUHEAP_BUFFER_SIZE", Format::SizeWithin(4 << 10, 1 << 30), Unset::Means("tuned");
    buffer_size(bytes: usize) = bytes, |n| -> Option<usize> { n }

    /// the number of staging helpers. Unless it is set, cuheap chooses.
    CopyThreads: "CUHEAP_COPY_THREADS", Format::Number(1024), Unset::Means("tuned");
    copy_threads(count: usize) = count, |n| -> Option<usize> { n }

    /// whether a table of call sites is printed at exit.
    Profile: "CUHEAP_PROFILE", Format::Switch, ZERO;
    profile(on: bool) = on.into(), |n| -> bool { n == Some(1) }

    /// the file that a timeline is written to, in which `%p` stands for the process id.
    Trace: "CUHEAP_TRACE", Format::File, Unset::Means("off");
    trace(path: impl Into<PathBuf>) = keep_path(path.into().as_os_str()),
        |n| -> Option<&'static Path> { n.map(path_at) }

    /// whether managed memory is held to the rules of separate memory.
    Strict: "CUHEAP_STRICT", Format::Switch, ZERO;
    strict(on: bool) = on.into(), |n| -> bool { n == Some(1) }
}

#[inline]
pub(super) fn usual_min_size(policy: Policy) -> usize {
    match policy {
        Policy::Managed => 0,
        _ => 64 << 10,
    }
}
