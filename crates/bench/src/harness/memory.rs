//! This process's memory use, in bytes.

use anyhow::{Context, Result};

/// The most that has been resident.
pub fn peak_resident() -> Result<usize> {
    field("/proc/self/status", "VmHWM:")
}

/// What is resident now, counting a page once however many mappings show it.
pub fn proportional() -> Result<usize> {
    field("/proc/self/smaps_rollup", "Pss:")
}

/// What cuheap has pinned now.
pub fn pinned() -> usize {
    cuheap::stats().kind(cuheap::Kind::Pinned).reserved
}

fn field(path: &str, name: &str) -> Result<usize> {
    let text = std::fs::read_to_string(path)?;
    let value = text.lines().find_map(|line| line.strip_prefix(name));
    let value = value.with_context(|| format!("{path} has no {name}"))?;
    Ok(value.trim_end_matches("kB").trim().parse::<usize>()? * super::KIB)
}
