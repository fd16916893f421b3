//! Advice on managed memory.

use super::marks;
use crate::backing::{kind_of, os};
use crate::base::Kind;
use crate::driver::{Advice, Session};

/// Tells the driver how a range of managed memory will be used, and says whether it is managed.
///
/// Other memory is left alone, so one program runs under every policy. Advice changes no result,
/// and is withdrawn before cuheap reuses the block. It applies to whole pages, so it leaves out any
/// that the block shares with another. A block that is smaller than a page gets none.
///
/// ```
/// let table = vec![0u32; 1 << 20];
/// let managed = cuheap::advise(&table, cuheap::Advice::ReadMostly)?;
/// assert!(!managed);
/// # Ok::<(), cuheap::Error>(())
/// ```
///
/// # Errors
/// If the memory is managed and the driver refuses, or the advice names a GPU that is not there.
pub fn advise<T>(data: &[T], advice: Advice) -> crate::Result<bool> {
    let (addr, len) = (data.as_ptr().addr(), size_of_val(data));
    if len == 0 || kind_of(data.as_ptr()) != Kind::Managed {
        return Ok(false);
    }
    let session = Session::open()?;
    // The driver rounds a range outwards, to the system's pages.
    let own = marks::live_block(addr).map_or(0..usize::MAX, os::pages_within);
    let range = own.start.max(addr)..own.end.min(addr + len);
    if !range.is_empty() {
        marks::mark_advised(addr);
    }
    session.advise(range, advice)?;
    Ok(true)
}
