//! What the kernel says of this process's memory.

use std::collections::HashMap;
use std::ops::Range;

use cuheap::plain_scope;

use crate::common::MIB;

/// A field of `/proc/self/status`, in bytes if it is a size.
pub fn status(name: &str) -> usize {
    let text = std::fs::read_to_string("/proc/self/status").unwrap();
    let value = text.lines().find_map(|line| line.strip_prefix(name));
    match value
        .unwrap()
        .trim_start_matches(':')
        .trim()
        .split_once(' ')
    {
        Some((kibibytes, _)) => kibibytes.parse::<usize>().unwrap() << 10,
        None => value.unwrap()[1..].trim().parse().unwrap(),
    }
}

/// The addresses on a mapping's first line.
fn addresses(line: &str) -> Option<Range<usize>> {
    let (start, end) = line.split(' ').next()?.split_once('-')?;
    let number = |text| usize::from_str_radix(text, 16).ok();
    Some(number(start)?..number(end)?)
}

/// Private memory, and each page of the twins' files once, whether any view shows it or not.
pub fn held() -> usize {
    let maps = plain_scope(|| std::fs::read_to_string("/proc/self/maps").unwrap());
    // By file, and by whether the view is shared: whether each page is resident.
    let mut files = HashMap::<&str, [Vec<u8>; 2]>::new();
    // SAFETY: `sysconf` has no preconditions.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    for line in maps.lines().filter(|line| line.contains("memfd:cuheap")) {
        let (view, fields) = (addresses(line).unwrap(), Vec::from_iter(line.split(' ')));
        let first = usize::from_str_radix(fields[2], 16).unwrap() / page;
        let states =
            &mut files.entry(fields[4]).or_default()[usize::from(fields[1].ends_with('s'))];
        plain_scope(|| states.resize(states.len().max(first + view.len() / page), 0));
        // SAFETY: there is a byte for each page, and the kernel checks the range.
        unsafe { libc::mincore(view.start as _, view.len(), states[first..].as_mut_ptr()) };
    }
    // A private view counts its own copies too, so it is the second choice.
    let states = (files.values()).flat_map(|views| &views[usize::from(!views[1].is_empty())]);
    status("RssAnon") + page * states.filter(|&state| state & 1 != 0).count()
}

/// Whether huge pages have been asked for where `byte` lies.
pub fn is_marked_huge(byte: *const u8) -> bool {
    let text = std::fs::read_to_string("/proc/self/smaps").unwrap();
    let is_start = |line: &str| addresses(line).is_some_and(|it| it.contains(&byte.addr()));
    let mut lines = text.lines().skip_while(|line| !is_start(line));
    let flags = lines.find(|line| line.starts_with("VmFlags:")).unwrap();
    flags.contains(" hg")
}

/// Whether the kernel has huge pages of 2 MiB.
pub fn has_usual_huge_pages() -> bool {
    std::fs::read_to_string("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size")
        .is_ok_and(|size| size.trim().parse() == Ok(2 * MIB))
}

/// Tells how [`held`] has grown since it was made.
pub struct Growth(usize);

impl Growth {
    pub fn from_now() -> Self {
        Self(held())
    }

    pub fn bytes(&self) -> usize {
        held().saturating_sub(self.0)
    }

    /// Whether it suits a program that takes `glibc` bytes on that allocator.
    pub fn is_near(&self, glibc: usize) -> bool {
        self.bytes() <= allowed(glibc)
    }

    #[track_caller]
    pub fn assert_near(&self, glibc: usize) {
        assert!(self.is_near(glibc), "{} MiB are held", self.bytes() / MIB);
    }
}

/// The most for a program that takes `glibc` bytes on that allocator.
pub fn allowed(glibc: usize) -> usize {
    glibc + glibc / 4 + 16 * MIB
}
