//! The shared memory that this process keeps alive. A file in memory keeps its pages for as long
//! as any mapping or descriptor refers to it, even those that no page table shows.

use std::collections::BTreeMap;
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;

use anyhow::Result;

use super::mappings::{self, Mapping};
use super::page_size;

/// How `/proc` names memfds, shared anonymous memory and System V segments. They all lie in one
/// file system, so an inode's number tells them apart.
fn is_shared_memory(name: &str) -> bool {
    let prefixes = ["/memfd:", "/dev/zero (deleted)", "[anon_shmem:", "/SYSV"];
    prefixes.iter().any(|prefix| name.starts_with(prefix))
}

pub fn bytes() -> Result<usize> {
    let mut files = BTreeMap::new();
    for (inode, views) in views_by_file()? {
        let same_file = |view| file_behind(view).ok().filter(|file| file.ino() == inode);
        let bytes = match views.iter().find_map(same_file) {
            Some(file) => stored(&file),
            None => seen_through(&views),
        };
        files.insert(inode, bytes);
    }
    for entry in fs::read_dir("/proc/self/fd")? {
        // Another thread may close the descriptor meanwhile.
        let path = entry?.path();
        if fs::read_link(&path).is_ok_and(|name| is_shared_memory(&name.to_string_lossy()))
            && let Ok(file) = fs::metadata(&path)
        {
            files.insert(file.ino(), stored(&file));
        }
    }
    Ok(files.values().sum())
}

/// Whether this process may ask a mapping's file for its size, which takes
/// `CAP_CHECKPOINT_RESTORE` or `CAP_SYS_ADMIN`.
pub fn is_exact() -> bool {
    let mappings = mappings::read("/proc/self/maps").unwrap_or_default();
    mappings.iter().any(|view| file_behind(view).is_ok())
}

fn views_by_file() -> Result<BTreeMap<u64, Vec<Mapping>>> {
    let mut files: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for view in mappings::read("/proc/self/maps")? {
        if is_shared_memory(&view.name) {
            files.entry(view.inode).or_default().push(view);
        }
    }
    Ok(files)
}

fn file_behind(view: &Mapping) -> io::Result<Metadata> {
    let (start, end) = (view.range.start, view.range.end);
    fs::metadata(format!("/proc/self/map_files/{start:x}-{end:x}"))
}

fn stored(file: &Metadata) -> usize {
    file.blocks() as usize * 512
}

/// The pages of one file that `mincore` finds under its views, mapped or not. Under a private view
/// it takes a copied page for the file's, so the shared views have the last word.
fn seen_through(views: &[Mapping]) -> usize {
    let page = page_size();
    let pages_of = |view: &Mapping| view.offset / page..(view.offset + view.range.len()) / page;
    let mut present = vec![
        0u8;
        views
            .iter()
            .map(|view| pages_of(view).end)
            .max()
            .unwrap_or(0)
    ];
    for shared in [false, true] {
        for view in views.iter().filter(|view| view.is_shared == shared) {
            let (start, answers) = (view.range.start as *mut _, &mut present[pages_of(view)]);
            // SAFETY: the call writes one byte for each page of the range, which `answers` has, and
            // touches none of those pages. If the range has been unmapped meanwhile, it only fails.
            unsafe { libc::mincore(start, view.range.len(), answers.as_mut_ptr()) };
        }
    }
    present.iter().filter(|&answer| answer & 1 == 1).count() * page
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::io::Write;
    use std::os::fd::FromRawFd;

    use memmap2::MmapOptions;

    use super::*;
    use crate::harness::MIB;

    #[test]
    fn pages_count_once_while_anything_keeps_them() -> Result<()> {
        let before = bytes()?;
        // SAFETY: the name is a C string.
        let descriptor = unsafe { libc::memfd_create(c"test".as_ptr(), libc::MFD_CLOEXEC) };
        assert!(descriptor >= 0);
        // SAFETY: the descriptor is open, and being new it has no other owner.
        let mut file = unsafe { File::from_raw_fd(descriptor) };
        file.write_all(&vec![1; 4 * MIB])?;
        file.set_len(16 * MIB as u64)?;
        assert_eq!(bytes()? - before, 4 * MIB, "by its descriptor");

        let inode = file.metadata()?.ino();
        let views = [
            MmapOptions::new().map_raw(&file)?,
            MmapOptions::new().map_raw(&file)?,
        ];
        drop(file);
        assert_eq!(bytes()? - before, 4 * MIB, "by two untouched views");
        assert_eq!(seen_through(&views_by_file()?[&inode]), 4 * MIB);

        drop(views);
        assert_eq!(bytes()?, before);
        Ok(())
    }
}
