//! This process's memory use, in bytes. No figure depends on what other processes do.

mod mappings;
mod shared;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};

use mappings::Mapping;
pub use shared::is_exact as counts_shared_exactly;

/// The most that has been resident. It counts a shared page once for each view that maps it.
pub fn peak_resident() -> Result<usize> {
    status(&["VmHWM:"])
}

/// What is held now. Each page of shared memory counts once, whether two views map it or none.
pub fn held() -> Result<usize> {
    Ok(status(&["RssAnon:", "RssFile:"])? + cuheap::plain_scope(shared::bytes)?)
}

/// The most that is seen [`held`] while `work` runs. The kernel keeps no such peak.
pub fn sampled_peak(work: impl FnOnce() -> Result<()>) -> Result<usize> {
    let ended = AtomicBool::new(false);
    thread::scope(|scope| {
        let sampler = scope.spawn(|| {
            let mut peak = held()?;
            while !ended.load(Relaxed) {
                thread::sleep(Duration::from_millis(1));
                peak = peak.max(held()?);
            }
            Ok(peak)
        });
        let worked = work();
        ended.store(true, Relaxed);
        worked.and(sampler.join().expect("a panic aborts"))
    })
}

/// The size that a core dump would have.
pub fn dumped() -> Result<usize> {
    total(Mapping::dumped)
}

/// What would be resident after `mlockall`.
pub fn locked() -> Result<usize> {
    total(Mapping::locked)
}

/// What cuheap has pinned now.
pub fn pinned() -> usize {
    cuheap::stats().kind(cuheap::Kind::Pinned).reserved
}

fn total(figure: fn(&Mapping) -> usize) -> Result<usize> {
    let mappings = cuheap::plain_scope(|| mappings::read("/proc/self/smaps"))?;
    Ok(mappings.iter().map(figure).sum())
}

/// The sum of these fields, read at one moment.
fn status(names: &[&str]) -> Result<usize> {
    let text = std::fs::read_to_string("/proc/self/status")?;
    let field = |name: &&str| {
        let value = text.lines().find_map(|line| line.strip_prefix(name));
        parse_size(value.with_context(|| format!("/proc/self/status has no {name}"))?)
    };
    names.iter().map(field).sum()
}

fn parse_size(value: &str) -> Result<usize> {
    Ok(value.trim_end_matches("kB").trim().parse::<usize>()? * super::KIB)
}

fn page_size() -> usize {
    // SAFETY: `sysconf` takes no pointer, and Linux always knows this name.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}
