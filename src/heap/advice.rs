//! Advice on managed memory.

use super::marks;
use crate::backing::kind_of;
use crate::base::Kind;
use crate::driver::{Advice, Session};

/// Tells the driver how a range of managed memory will be used, and says whether it is managed.
///
/// Other memory is left alone, so one program runs under every policy. Advice applies to whole
/// pages, changes no result, and is withdrawn before cuheap reuses the block.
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
    marks::mark_advised(addr);
    session.advise(addr..addr + len, advice)?;
    Ok(true)
}
