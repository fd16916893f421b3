//! The memory and CPUs that this process may use. `std`'s ways of asking allocate.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::base::file::{find_line, find_line_at};
use crate::base::process::Affinity;

/// Where one version of cgroups keeps its figures on memory.
struct MemoryFiles {
    controller: &'static str,
    limit: &'static str,
    usage: &'static str,
    /// The lines of `memory.stat` that count the page cache, which the kernel can drop.
    cache: [&'static str; 2],
}

const MEMORY_FILES: [MemoryFiles; 2] = [
    MemoryFiles {
        controller: "",
        limit: "memory.max",
        usage: "memory.current",
        cache: ["active_file", "inactive_file"],
    },
    MemoryFiles {
        controller: "memory",
        limit: "memory.limit_in_bytes",
        usage: "memory.usage_in_bytes",
        cache: ["total_active_file", "total_inactive_file"],
    },
];

/// RAM, or the cgroup's limit where that is less.
pub(crate) fn memory() -> usize {
    static KNOWN: AtomicUsize = AtomicUsize::new(0);
    remembered(&KNOWN, || {
        // SAFETY: `sysconf` has no preconditions.
        let ram = unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) } as usize * page_size();
        let limit = |files: &MemoryFiles| tightest(files.controller, |it| it.number(files.limit));
        MEMORY_FILES.iter().map(limit).fold(ram, usize::min)
    })
}

/// Whether less than a sixteenth of [`memory`] is left, in the machine or in the cgroup.
pub(crate) fn is_short_of_memory() -> bool {
    let available = find_line(c"/proc/meminfo", |text| {
        field(text, "MemAvailable:")?.checked_mul(1024)
    });
    let left = |files: &MemoryFiles| {
        tightest(files.controller, |group| {
            let cached = |name: &&str| group.read("memory.stat", |line| field(line, name));
            let (limit, usage) = (group.number(files.limit)?, group.number(files.usage)?);
            let cache = files.cache.iter().map(cached).sum::<Option<usize>>()?;
            Some(limit.saturating_sub(usage.saturating_sub(cache)))
        })
    };
    (MEMORY_FILES.iter().map(left).chain(available)).any(|left| left < memory() / 16)
}

/// The major and minor version of Linux, or zeros.
pub(crate) fn kernel() -> (usize, usize) {
    let version = find_line(c"/proc/sys/kernel/osrelease", |text| {
        let mut numbers = text.split(|letter: char| !letter.is_ascii_digit());
        Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
    });
    version.unwrap_or_default()
}

/// The CPUs that this process may run on, within the cgroup's quota.
pub(crate) fn cpus() -> usize {
    static KNOWN: AtomicUsize = AtomicUsize::new(0);
    remembered(&KNOWN, || {
        let allowed = Affinity::of_process().map_or(1, |set| set.count());
        let unified = tightest("", |group| {
            group.read("cpu.max", |text| {
                let (quota, period) = text.split_once(' ')?;
                (quota.parse::<usize>().ok()?).checked_div(period.parse().ok()?)
            })
        });
        let legacy = tightest("cpu", |group| {
            (group.number("cpu.cfs_quota_us")?).checked_div(group.number("cpu.cfs_period_us")?)
        });
        allowed.min(unified).min(legacy).max(1)
    })
}

/// The size of the kernel's pages.
pub(crate) fn page_size() -> usize {
    static KNOWN: AtomicUsize = AtomicUsize::new(0);
    // SAFETY: `sysconf` has no preconditions.
    remembered(&KNOWN, || unsafe {
        libc::sysconf(libc::_SC_PAGESIZE) as usize
    })
}

/// The size of a transparent huge page: 2 MiB with pages of 4 KiB, and 512 MiB with those of 64 KiB.
pub(crate) fn huge_page_size() -> usize {
    static KNOWN: AtomicUsize = AtomicUsize::new(0);
    remembered(&KNOWN, || {
        let path = c"/sys/kernel/mm/transparent_hugepage/hpage_pmd_size";
        let told = find_line(path, |line| line.parse::<usize>().ok());
        // It is what one page of 8-byte entries maps.
        (told.filter(|size| size.is_power_of_two())).unwrap_or(page_size() / 8 * page_size())
    })
}

/// Racing callers each work the value out, so that none waits inside the allocator.
fn remembered(known: &AtomicUsize, find: impl FnOnce() -> usize) -> usize {
    if known.load(Relaxed) == 0 {
        known.store(find(), Relaxed);
    }
    known.load(Relaxed)
}

/// A cgroup. The unified hierarchy's `controller` is the empty string.
struct Group<'a> {
    controller: &'a str,
    folder: &'a str,
}

impl Group<'_> {
    fn read(&self, file: &str, parse: impl Fn(&str) -> Option<usize>) -> Option<usize> {
        let Self { controller, folder } = self;
        find_line_at(
            format_args!("/sys/fs/cgroup/{controller}{folder}/{file}"),
            parse,
        )
    }

    fn number(&self, file: &str) -> Option<usize> {
        self.read(file, |text| text.parse().ok())
    }
}

/// The least that `measure` finds in this process's cgroup and its ancestors.
fn tightest(controller: &str, measure: impl Fn(Group) -> Option<usize>) -> usize {
    let least = find_line(c"/proc/self/cgroup", |line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let own = (controllers.split(',').any(|name| name == controller)).then_some(path);
        let folders = std::iter::successors(own, |folder| Some(folder.rsplit_once('/')?.0));
        folders
            .filter_map(|folder| measure(Group { controller, folder }))
            .min()
    });
    least.unwrap_or(usize::MAX)
}

/// The number that follows, if `line` starts with the word `name`.
fn field(line: &str, name: &str) -> Option<usize> {
    let mut words = line.split_ascii_whitespace();
    (words.next()? == name).then(|| words.next()?.parse().ok())?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_is_found_by_its_whole_name() {
        let text = "inactive_file 7\nactive_file 9\nMemAvailable:   12 kB";
        let found = ["active_file", "MemAvailable:", "file"]
            .map(|name| text.lines().find_map(|line| field(line, name)));
        assert_eq!(found, [Some(9), Some(12), None]);
    }
}
