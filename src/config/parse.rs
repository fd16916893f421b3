//! What each setting accepts.

use super::{Key, Policy};

impl Key {
    /// What the setting takes, for messages.
    pub(super) fn takes(self) -> &'static str {
        match self {
            Self::Policy => "nomanaged (or plain), pinned or managed",
            Self::MinSize | Self::PinnedLimit | Self::ManagedLimit | Self::Reserve => {
                "a size such as 0, 64K or 1.5GiB"
            }
            Self::BufferSize => "a size from 4K to 1G",
            Self::Device => "a GPU's ordinal, such as 0",
            Self::CopyThreads => "a number from 0 to 1024",
            Self::Profile | Self::Strict => "1, true, on or yes, or 0, false, off or no",
            Self::Trace => "a file's path",
        }
    }

    pub(super) fn allows(self, value: u64) -> bool {
        match self {
            Self::BufferSize => (4 << 10..=1 << 30).contains(&value),
            Self::Device => value <= i32::MAX as u64,
            Self::CopyThreads => value <= 1024,
            _ => true,
        }
    }

    /// The value of `text`, which has no white space around it.
    pub(super) fn parse(self, text: &[u8]) -> Option<u64> {
        let words = || str::from_utf8(text).ok();
        let value = match self {
            Self::Trace => super::keep_path(text)?,
            Self::Policy => policy(words()?)? as u64,
            Self::Device | Self::CopyThreads => words()?.parse().ok()?,
            Self::Profile | Self::Strict => switch(words()?)?.into(),
            _ => size(words()?)?,
        };
        self.allows(value).then_some(value)
    }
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
