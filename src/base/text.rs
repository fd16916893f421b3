//! Text that is made without allocating.

use std::fmt;
use std::io::{Cursor, Write};

/// Writes one line to stderr, in one system call, with no lock and no allocation.
#[cold]
pub(crate) fn say(message: fmt::Arguments<'_>) {
    let mut line = [0; 768];
    let room = line.len() - 1;
    let mut cursor = Cursor::new(&mut line[..room]);
    // A line that is too long is cut.
    let _ = write!(cursor, "cuheap: {message}");
    let end = cursor.position() as usize;
    line[end] = b'\n';
    // SAFETY: the first `end + 1` bytes of `line` are readable.
    unsafe { libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), end + 1) };
}

/// Shows a size as people write it.
#[derive(Clone, Copy)]
pub(crate) struct Bytes(pub usize);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = self.0.max(1).ilog2() / 10;
        let name = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power as usize];
        let unit = 1 << (10 * power);
        if self.0.is_multiple_of(unit) {
            write!(f, "{} {name}", self.0 / unit)
        } else {
            write!(f, "{:.2} {name}", self.0 as f64 / unit as f64)
        }
    }
}
