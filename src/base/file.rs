//! Reads the kernel's text files without allocating.

use std::ffi::CStr;
use std::fmt;
use std::fs::File;
use std::io::{Cursor, Read, Write};
use std::os::fd::FromRawFd;

/// Room for the longest path, and what precedes it on a line.
const LINE_MAX: usize = libc::PATH_MAX as usize + 256;

/// What `parse` first finds in a line of the file. Lines that are too long are passed over, and one
/// that is not UTF-8, as where the kernel has cut a name short, has `?` for all but ASCII.
pub(crate) fn find_line<T>(path: &CStr, parse: impl FnMut(&str) -> Option<T>) -> Option<T> {
    // SAFETY: `path` is a C string, and a descriptor that was just opened has no other owner.
    let file = unsafe {
        let descriptor = libc::open(path.as_ptr(), libc::O_RDONLY | libc::O_CLOEXEC);
        (descriptor >= 0).then(|| File::from_raw_fd(descriptor))?
    };
    find_in(file, parse)
}

/// As [`find_line`], for a path that has to be put together.
pub(crate) fn find_line_at<T>(
    path: fmt::Arguments<'_>,
    parse: impl FnMut(&str) -> Option<T>,
) -> Option<T> {
    let mut bytes = [0; libc::PATH_MAX as usize];
    Cursor::new(&mut bytes[..]).write_fmt(path).ok()?;
    find_line(CStr::from_bytes_until_nul(&bytes).ok()?, parse)
}

fn find_in<T>(mut text: impl Read, mut parse: impl FnMut(&str) -> Option<T>) -> Option<T> {
    let (mut buffer, mut held, mut is_cut) = ([0; LINE_MAX], 0, false);
    loop {
        let more = text.read(&mut buffer[held..]).ok()?;
        let filled = std::mem::take(&mut held) + more;
        for line in buffer[..filled].split_inclusive_mut(|&byte| byte == b'\n') {
            if more > 0 && !line.ends_with(b"\n") {
                held = line.len();
            } else if !std::mem::take(&mut is_cut)
                && let Some(found) = as_text(line).and_then(|it| parse(it.trim()))
            {
                return Some(found);
            }
        }
        match (more, held) {
            (0, _) => return None,
            (_, LINE_MAX) => (held, is_cut) = (0, true),
            _ => buffer.copy_within(filled - held..filled, 0),
        }
    }
}

fn as_text(line: &mut [u8]) -> Option<&str> {
    if str::from_utf8(line).is_err() {
        let others = line.iter_mut().filter(|byte| !byte.is_ascii());
        others.for_each(|byte| *byte = b'?');
    }
    str::from_utf8(line).ok()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_line_is_found_however_much_comes_before_it() {
        let text = "1:cpu:/a/long/path\n".repeat(1000) + &"0::".repeat(5000) + "\n0::/ours";
        let found = super::find_in(text.as_bytes(), |line| {
            line.strip_prefix("0::").map(String::from)
        });
        assert_eq!(found.as_deref(), Some("/ours"));
    }
}
