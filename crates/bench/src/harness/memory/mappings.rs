//! This process's mappings, and what the kernel would do with each.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;

use anyhow::{Context, Result};

use super::{page_size, parse_size};

#[derive(Default)]
pub struct Mapping {
    pub range: Range<usize>,
    pub is_shared: bool,
    is_accessible: bool,
    pub offset: usize,
    pub inode: u64,
    pub name: String,
    // Only `smaps` gives the rest.
    resident: usize,
    has_private_pages: bool,
    is_device: bool,
    is_kept_from_dumps: bool,
}

/// Reads `/proc/self/maps`, or the slower and fuller `/proc/self/smaps`.
pub fn read(path: &str) -> Result<Vec<Mapping>> {
    parse(BufReader::new(File::open(path)?))
}

fn parse(text: impl BufRead) -> Result<Vec<Mapping>> {
    let mut mappings: Vec<Mapping> = Vec::new();
    for line in text.lines() {
        let line = line?;
        match (line.split_once(' '), mappings.last_mut()) {
            (Some((key, value)), Some(last)) if key.ends_with(':') => last.note(key, value)?,
            _ => {
                mappings.push(Mapping::new(&line).with_context(|| format!("cannot read {line:?}"))?)
            }
        }
    }
    Ok(mappings)
}

impl Mapping {
    fn new(line: &str) -> Option<Self> {
        let hex = |text| usize::from_str_radix(text, 16).ok();
        let mut words = line.splitn(6, ' ');
        let (start, end) = words.next()?.split_once('-')?;
        let access = words.next()?;
        Some(Self {
            range: hex(start)?..hex(end)?,
            is_shared: access.ends_with('s'),
            is_accessible: !access.starts_with("---"),
            offset: hex(words.next()?)?,
            inode: words.nth(1)?.parse().ok()?,
            name: words.next().unwrap_or_default().trim().into(),
            ..Self::default()
        })
    }

    fn note(&mut self, key: &str, value: &str) -> Result<()> {
        let has = |flag| value.split(' ').any(|word| word == flag);
        match key {
            "Rss:" => self.resident = parse_size(value)?,
            "Anonymous:" | "Swap:" => self.has_private_pages |= parse_size(value)? > 0,
            "VmFlags:" => {
                self.is_device = has("io") || has("pf");
                self.is_kept_from_dumps = has("dd");
            }
            _ => {}
        }
        Ok(())
    }

    /// Its share of a core dump under the default `coredump_filter`. One written page brings in the
    /// whole mapping.
    pub fn dumped(&self) -> usize {
        let is_whole = match self.is_shared {
            true => self.name.ends_with("(deleted)") || self.name.starts_with("[anon_shmem:"),
            false => self.has_private_pages,
        };
        let has_header = !self.is_shared && self.inode != 0 && self.offset == 0;
        if self.is_kept_from_dumps || self.is_device {
            0
        } else if is_whole {
            self.range.len()
        } else if has_header && self.is_accessible {
            page_size()
        } else {
            0
        }
    }

    /// How much of it would be resident after `mlockall`, which faults in all that it can.
    pub fn locked(&self) -> usize {
        match self.is_accessible && !self.is_device {
            true => self.range.len(),
            false => self.resident,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::harness::{KIB, MIB};

    #[test]
    fn dumps_and_locks_follow_the_kernels_rules() -> Result<()> {
        let (twin, library) = ("00:01 7   /memfd:a b (deleted)", "08:01 9   /lib/a.so");
        for (access, file, written, flags, dumped, locked) in [
            ("rw-p", "00:00 0 ", 4, "rd wr", MIB, MIB),
            ("rw-p", "00:00 0 ", 0, "rd wr", 0, MIB),
            ("rw-p", "00:00 0 ", 4, "rd wr dd", 0, MIB),
            ("---p", "00:00 0 ", 4, "mr", MIB, 4 * KIB),
            ("rw-s", twin, 0, "rd wr sh", MIB, MIB),
            ("rw-s", twin, 0, "rd wr sh io", 0, 0),
            ("r--s", library, 0, "rd", 0, MIB),
            ("r--p", library, 0, "rd", page_size(), MIB),
        ] {
            let text = format!(
                "100000-200000 {access} 00000000 {file}\nRss: {written} kB\n\
                 Anonymous: {written} kB\nSwap: 0 kB\nVmFlags: {flags} \n"
            );
            let mapping = &parse(text.as_bytes())?[0];
            assert_eq!(
                (mapping.dumped(), mapping.locked()),
                (dumped, locked),
                "{text}"
            );
        }
        Ok(())
    }
}
