//! The formats of settings: how a value is read from text, kept as a number, and shown.

use std::ffi::{CStr, OsStr};
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::base::Bytes;

/// Where the global heap puts its blocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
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

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Format {
    Policy,
    Size,
    /// A size between these two.
    SizeWithin(usize, usize),
    /// A number up to this one.
    Number(usize),
    Switch,
    /// Kept as a result of [`keep_path`].
    File,
}

impl Format {
    pub fn allows(self, value: usize) -> bool {
        match self {
            Self::SizeWithin(least, most) => (least..=most).contains(&value),
            Self::Number(most) => value <= most,
            Self::File => value != 0,
            Self::Policy | Self::Size | Self::Switch => true,
        }
    }

    /// The value of `text`, which has no white space around it.
    pub fn parse(self, text: &[u8]) -> Option<usize> {
        let words = || str::from_utf8(text).ok();
        let value = match self {
            Self::Policy => policy(words()?)? as usize,
            Self::Size | Self::SizeWithin(..) => size(words()?)? as usize,
            Self::Number(_) => words()?.parse().ok()?,
            Self::Switch => switch(words()?)?.into(),
            Self::File => keep_path(OsStr::from_bytes(text)),
        };
        self.allows(value).then_some(value)
    }

    pub fn show(self, value: usize) -> String {
        match self {
            Self::Policy => Policy::ALL[value].to_string(),
            Self::Size | Self::SizeWithin(..) => Bytes(value).to_string(),
            Self::Number(_) => value.to_string(),
            Self::Switch => ["off", "on"][value].into(),
            Self::File => path_at(value).display().to_string(),
        }
    }
}

/// What a setting of this format takes, for messages.
impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Policy => f.write_str("nomanaged (or plain), pinned or managed"),
            Self::Size => f.write_str("a size such as 0, 64K or 1.5GiB"),
            Self::SizeWithin(least, most) => {
                write!(f, "a size from {} to {}", Bytes(least), Bytes(most))
            }
            Self::Number(most) => write!(f, "a number from 0 to {most}"),
            Self::Switch => f.write_str("1, true, on or yes, or 0, false, off or no"),
            Self::File => f.write_str("a file's path"),
        }
    }
}

/// Copies a path to a C string that lives for good, and gives its address; 0 if it is no path.
pub(super) fn keep_path(path: &OsStr) -> usize {
    match path.as_bytes() {
        path if path.is_empty() || path.contains(&0) => 0,
        // SAFETY: `strndup` reads at most `path.len()` bytes.
        path => unsafe { libc::strndup(path.as_ptr().cast(), path.len()) as usize },
    }
}

pub(super) fn path_at(address: usize) -> &'static Path {
    // SAFETY: a setting of this format only ever holds the address of a C string that lives for good.
    let text = unsafe { CStr::from_ptr(address as *const _) };
    Path::new(OsStr::from_bytes(text.to_bytes()))
}

fn is_one_of(text: &str, words: &[&str]) -> bool {
    words.iter().any(|word| text.eq_ignore_ascii_case(word))
}

fn policy(text: &str) -> Option<Policy> {
    if is_one_of(text, &["nomanaged", "no-managed", "no_managed", "plain"]) {
        Some(Policy::NoManaged)
    } else if is_one_of(text, &["pinned"]) {
        Some(Policy::Pinned)
    } else {
        is_one_of(text, &["managed"]).then_some(Policy::Managed)
    }
}

pub(super) fn switch(text: &str) -> Option<bool> {
    if is_one_of(text, &["1", "true", "on", "yes", "y"]) {
        Some(true)
    } else {
        is_one_of(text, &["0", "false", "off", "no", "n"]).then_some(false)
    }
}

/// Every unit is a power of 1024, as memory is counted: `2GB` is `2GiB`.
fn size(text: &str) -> Option<u64> {
    let unit_at = text.trim_end_matches(char::is_alphabetic).len();
    let (number, unit) = (text[..unit_at].trim_end(), &text[unit_at..]);
    let power = if is_one_of(unit, &["", "b", "byte", "bytes"]) {
        0
    } else {
        let (prefix, rest) = unit.split_at_checked(1)?;
        let place = ["k", "m", "g", "t"]
            .iter()
            .position(|known| prefix.eq_ignore_ascii_case(known))?;
        is_one_of(rest, &["", "b", "i", "ib"]).then_some(place + 1)?
    };
    let number: f64 = number.parse().ok()?;
    let bytes = number * (1u64 << (10 * power)) as f64;
    let whole = power > 0 || number.fract() == 0.0;
    (whole && number.is_sign_positive() && bytes < u64::MAX as f64).then_some(bytes as u64)
}

#[cfg(test)]
mod tests {
    use super::size;

    #[test]
    fn sizes_are_read_as_people_write_them() {
        for (text, bytes) in [
            ("0", 0),
            ("4096", 4096),
            ("512 bytes", 512),
            ("64k", 64 << 10),
            ("64 KB", 64 << 10),
            ("256Mi", 256 << 20),
            ("1.5 GiB", 3 << 29),
            (".5g", 1 << 29),
            ("2GB", 2 << 30),
            ("1e6", 1_000_000),
            ("1T", 1 << 40),
        ] {
            assert_eq!(size(text), Some(bytes), "{text}");
        }
    }

    #[test]
    fn other_text_is_no_size() {
        for text in [
            "G", "-1", "-0", "1.5", "1,5G", "12 cows", "inf", "nan", "1GG", "1é", "1e30", "50%",
        ] {
            assert_eq!(size(text), None, "{text}");
        }
    }
}
