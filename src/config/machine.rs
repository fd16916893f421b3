//! The memory and CPUs that this process may use. `std`'s ways of asking allocate.

use std::ffi::CStr;
use std::fs::File;
use std::io::{Cursor, Read, Write};
use std::os::fd::FromRawFd;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// RAM, or the cgroup's limit where that is less.
pub(crate) fn memory() -> usize {
    static KNOWN: AtomicUsize = AtomicUsize::new(0);
    remembered(&KNOWN, || {
        // SAFETY: `sysconf` has no preconditions.
        let ram = unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) } as usize * page_size();
        let number = |text: &str| text.parse().ok();
        let unified = tightest("", "memory.max", number);
        let legacy = tightest("memory", "memory.limit_in_bytes", number);
        ram.min(unified).min(legacy)
    })
}

/// The CPUs that this process may run on, within the cgroup's quota.
pub(crate) fn cpus() -> usize {
    static KNOWN: AtomicUsize = AtomicUsize::new(0);
    remembered(&KNOWN, || {
        // SAFETY: an all-zero set is valid, and the call is given its size.
        let allowed = unsafe {
            let mut set = std::mem::zeroed();
            libc::sched_getaffinity(libc::getpid(), size_of::<libc::cpu_set_t>(), &mut set);
            libc::CPU_COUNT(&set) as usize
        };
        let unified = tightest("", "cpu.max", |text| {
            let (quota, period) = text.split_once(' ')?;
            (quota.parse::<usize>().ok()?).checked_div(period.parse().ok()?)
        });
        let number = |text: &str| text.parse().ok();
        let legacy = match tightest("cpu", "cpu.cfs_quota_us", number) {
            usize::MAX => usize::MAX,
            quota => quota / tightest("cpu", "cpu.cfs_period_us", number).max(1),
        };
        allowed.min(unified).min(legacy).max(1)
    })
}

/// The size of the kernel's pages.
pub(crate) fn page_size() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Racing callers each work the value out, so that none waits inside the allocator.
fn remembered(known: &AtomicUsize, find: impl FnOnce() -> usize) -> usize {
    if known.load(Relaxed) == 0 {
        known.store(find(), Relaxed);
    }
    known.load(Relaxed)
}

/// The least value of `file` in this process's cgroup and its ancestors. The unified hierarchy's
/// `controller` is the empty string.
fn tightest(controller: &str, file: &str, parse: impl Fn(&str) -> Option<usize>) -> usize {
    let mut groups = [0; 2048];
    let mut group = read(c"/proc/self/cgroup", &mut groups).and_then(|text| {
        text.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            (controllers.split(',').any(|name| name == controller)).then_some(path)
        })
    });
    let mut least = usize::MAX;
    while let Some(folder) = group {
        let (mut path, mut text) = ([0; 512], [0; 64]);
        let mut cursor = Cursor::new(&mut path[..]);
        let value = write!(cursor, "/sys/fs/cgroup/{controller}{folder}/{file}")
            .ok()
            .and_then(|()| read(CStr::from_bytes_until_nul(&path).ok()?, &mut text))
            .and_then(&parse);
        least = least.min(value.unwrap_or(usize::MAX));
        group = folder.rsplit_once('/').map(|(parent, _)| parent);
    }
    least
}

fn read<'a>(path: &CStr, buffer: &'a mut [u8]) -> Option<&'a str> {
    // SAFETY: `path` is a C string, and a descriptor that was just opened has no other owner.
    let mut file = unsafe {
        let descriptor = libc::open(path.as_ptr(), libc::O_RDONLY | libc::O_CLOEXEC);
        (descriptor >= 0).then(|| File::from_raw_fd(descriptor))?
    };
    let len = file.read(buffer).ok()?;
    Some(str::from_utf8(&buffer[..len]).ok()?.trim())
}
