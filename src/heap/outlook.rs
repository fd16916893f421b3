//! What a policy would do on this machine.

use super::arena::Intent;
use super::{Heap, allocation, idle};
use crate::backing::{self, Backing};
use crate::base::Bytes;
use crate::base::Kind;
use crate::config::{Policy, settings};
use crate::driver::{Refusal, Session};
use crate::registry::CHUNK;

/// What a [`Heap`] would serve under one policy, from [`Heap::outlook`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Outlook {
    /// The kind of its blocks, from `CUHEAP_MIN_SIZE` up.
    pub kind: Kind,
    /// Whether that is the kind that the policy asks for.
    pub as_asked: bool,
    /// Why, in a sentence.
    pub reason: String,
}

impl Heap {
    /// What this heap would serve under `policy` on this machine, and why. It need not be the global
    /// allocator. This may start the driver and pin a little memory, but allocates no managed memory.
    ///
    /// ```
    /// use cuheap::{Heap, Kind, Policy};
    ///
    /// let outlook = Heap::new().outlook(Policy::Managed);
    /// assert_eq!(outlook.kind, Kind::Plain);
    /// assert!(outlook.reason.contains("driver_visible"));
    /// ```
    pub fn outlook(&self, policy: Policy) -> Outlook {
        let described = (self.0.backing_of(policy.kind(), false))
            .and_then(|backing| describe(backing, Bytes(settings().min_size_under(policy))));
        Outlook {
            kind: described.as_ref().map_or(Kind::Plain, |_| policy.kind()),
            as_asked: described.is_ok(),
            reason: described.unwrap_or_else(|refusal| refusal.to_string()),
        }
    }
}

fn describe(backing: Backing, min_size: Bytes) -> Result<String, Refusal> {
    let (limit, how) = match backing {
        Backing::Plain => {
            return Ok("the heap is ordinary memory, and large copies are staged".into());
        }
        Backing::Managed => (
            backing::managed_limit()?,
            "managed, so kernels can follow their pointers",
        ),
        Backing::Visible => (
            try_pinning()?,
            "pinned, and every CUDA library copies them by DMA",
        ),
        Backing::TwinHeap | Backing::Pinned | Backing::TwinOnUse => {
            backing::check_twins(CHUNK)?;
            let how =
                "twin-mapped: cuheap copies them by DMA, and other libraries see pageable memory";
            (try_pinning()?, how)
        }
    };
    Ok(format!(
        "blocks of {min_size} or more, up to {} in all, are {how}",
        Bytes(limit)
    ))
}

/// Gives the pinned limit, if the driver pins at all.
fn try_pinning() -> Result<usize, Refusal> {
    drop(Session::open()?);
    let layout = std::alloc::Layout::new::<u8>();
    let addr = allocation::allocate(
        Backing::Pinned,
        layout,
        Intent::Uninitialised,
        idle::PATIENTLY,
    )?;
    // SAFETY: the block was just allocated.
    unsafe { allocation::free(addr) };
    Ok(settings().pinned_limit())
}
