//! The errors of the data environment. Each names the range, the call site and the cure.

use std::ops::Range;

use cudarc::driver::LaunchConfig;

use super::Site;
use super::losses::Loss;
use super::mapping::Mapping;
use super::section::{fallbacks, has_fallen_back, is_managed, is_strict};
use crate::gpu::ByteRange;
use crate::{Error, ErrorKind, Kind, Policy, backing, lookup, settings};

const WAYS_IN: &str = "`Queue::region` or `Queue::enter`";
const RAN_OUT: &str = "it is plain because managed memory ran out: raise CUHEAP_MANAGED_LIMIT";
const OR_SEPARATE: &str = "or map it with `.separate()` if the two are meant to differ";

fn is_on_stack(host: &ByteRange) -> bool {
    backing::is_stack(host.address as usize)
}

#[cold]
pub(super) fn absent(site: Site, host: &ByteRange, ordinal: usize, old: Option<&Mapping>) -> Error {
    if let Some(old) = old {
        return stale(site, host, old);
    }
    let cure = if is_on_stack(host) {
        "it is on the stack, which is never managed memory: map it with `Queue::region`, or move \
         it to a `Vec`"
            .to_owned()
    } else if is_strict() && is_managed(host) {
        format!("it is managed memory, but CUHEAP_STRICT is set: map it with {WAYS_IN}")
    } else if has_fallen_back(host) {
        format!("{RAN_OUT}, or map it with `Queue::region`")
    } else {
        format!("map it first with {WAYS_IN}")
    };
    let message = format!("{site}: {host} is not present on GPU {ordinal}; {cure}");
    Error::new(ErrorKind::NotPresent, message)
}

#[cold]
pub(super) fn fallen_back(site: Site, host: &ByteRange) -> Error {
    let message = format!(
        "{site}: `enter` would give {host} a mirror, which the host sees only through updates; \
         {RAN_OUT}, or, if the program makes those updates, add `.separate()` to the clause or set \
         CUHEAP_STRICT=1"
    );
    Error::new(ErrorKind::LimitReached, message)
}

/// Why kernels cannot reach the block at `address`, where `kind` is wanted, and the cure.
fn why_unreachable(address: usize, kind: Kind) -> &'static str {
    let (block, settings) = (lookup(address as *const u8), settings());
    let has_policy = settings.policy() != Policy::NoManaged;
    match block {
        _ if backing::is_stack(address) => "it is on the stack: move it to the heap",
        Some(block) if block.kind() == Kind::Pinned => {
            "it is twin-mapped, so kernels know it by another address: use `Heap::driver_visible`"
        }
        Some(block) if has_policy && block.size() < settings.min_size() => {
            "it is plain because it is small: set CUHEAP_MIN_SIZE=0"
        }
        Some(_) if fallbacks(kind) > 0 => match kind {
            Kind::Managed => RAN_OUT,
            _ => "it is plain because pinned memory ran out: raise CUHEAP_PINNED_LIMIT",
        },
        _ => {
            "it is plain memory: build all of the value inside `managed_scope`, or use \
             `Heap::driver_visible` with CUHEAP_POLICY=managed, or with CUHEAP_POLICY=pinned and \
             CUHEAP_MIN_SIZE=0"
        }
    }
}

#[cold]
pub(super) fn not_linkable(site: Site, host: &ByteRange) -> Error {
    let kind = match settings().policy() {
        Policy::Pinned => Kind::Pinned,
        _ => Kind::Managed,
    };
    let message = format!(
        "{site}: a kernel is to follow the pointers in {host}, which it cannot reach; {}",
        why_unreachable(host.address as usize, kind)
    );
    Error::new(ErrorKind::NotPresent, message)
}

#[cold]
pub(super) fn linked_to_plain(site: Site, host: &ByteRange, at: usize, kind: Kind) -> Error {
    let message = format!(
        "{site}: a kernel is to follow the pointers in {host}, which lead to {at:#x}, where it \
         cannot reach; {}",
        why_unreachable(at, kind)
    );
    Error::new(ErrorKind::NotPresent, message)
}

#[cold]
pub(super) fn linked_to_mirror(site: Site, host: &ByteRange, at: usize) -> Error {
    let message = format!(
        "{site}: a kernel is to follow the pointers in {host}, and would use the host's data at \
         {at:#x} while other kernels use its mirror; call `exit` first, or do not map that data"
    );
    Error::new(ErrorKind::InvalidArgument, message)
}

#[cold]
pub(super) fn lost_results(site: Site, part: Range<u64>, mapping: &Mapping) -> Error {
    let part = mapping.host.at(part);
    let message = format!(
        "{site}: {mapping} would end with results in {part} that never reached the host; name all \
         of them in this call's `copy` or `copy_out`, or call `update_host` first; to give them up, \
         use `create` or `delete`, or add `.discard()` to the clause"
    );
    Error::new(ErrorKind::LostResults, message)
}

fn element_at(part: &ByteRange, address: u64) -> usize {
    (address - part.address) as usize / part.element_size().max(1)
}

#[cold]
pub(super) fn old_mirror(site: Site, part: &ByteRange, at: u64, mapping: &Mapping) -> Error {
    let message = format!(
        "{site}: the host has changed element {} of {part}, and the GPU would read the old value \
         in {mapping}; call `update_device` first, {OR_SEPARATE}",
        element_at(part, at)
    );
    Error::new(ErrorKind::HostChanged, message)
}

#[cold]
pub(super) fn overwritten_change(site: Site, part: &ByteRange, at: u64, old: &Mapping) -> Error {
    let message = format!(
        "{site}: the host has changed element {} of {part}, and a download from {old} would undo \
         that; call `update_device` after the change, {OR_SEPARATE}",
        element_at(part, at)
    );
    Error::new(ErrorKind::HostChanged, message)
}

#[cold]
pub(super) fn replaced(site: Site, host: &ByteRange, loss: Option<&Loss>) -> Error {
    let mapping = match loss {
        Some(loss) => format!("the mapping ({} elements) from {}", loss.len, loss.site),
        None => "an earlier mapping".to_owned(),
    };
    let message = format!(
        "{site}: {host} has no mapping to download from, and {mapping} lost its results when its \
         data was dropped, moved or replaced; call `exit` before that happens, or keep the data in \
         a `Unified`"
    );
    Error::new(ErrorKind::StaleMapping, message)
}

#[cold]
pub(super) fn unified_mirror(site: Site) -> Error {
    let message = format!(
        "{site}: a `Unified` buffer has one set of values, so it cannot keep a mirror with others; \
         write those values to the buffer, or use a second buffer"
    );
    Error::new(ErrorKind::InvalidArgument, message)
}

#[cold]
pub(super) fn unified_in_scope(site: Site) -> Error {
    let message = format!(
        "{site}: a `Unified` buffer has no mirror for a scope to enter or update; give the buffer \
         itself to launches, and start a move early with `Queue::update_device` or \
         `Queue::update_host`, which do not wait for it"
    );
    Error::new(ErrorKind::InvalidArgument, message)
}

#[cold]
pub(super) fn misfit(site: Site, host: &ByteRange, mirror: &ByteRange) -> Error {
    let (kind, cure) = match host.len == mirror.len {
        true => (ErrorKind::InvalidArgument, "empty data needs no mirror"),
        false => (ErrorKind::LengthMismatch, "give it a box of its own length"),
    };
    let message = format!("{site}: {mirror} cannot be the mirror of {host}; {cure}");
    Error::new(kind, message)
}

#[cold]
pub(super) fn mapped_already(site: Site, host: &ByteRange) -> Error {
    let message = format!(
        "{site}: {host} is mapped already, and cannot have a second mirror; call `map_data` before \
         any `enter` or region"
    );
    Error::new(ErrorKind::InvalidArgument, message)
}

#[cold]
pub(super) fn not_given(site: Site, host: &ByteRange) -> Error {
    let message = format!(
        "{site}: {host} is not what a call of `map_data` was given; name the same elements, or end \
         any other mapping with `exit`"
    );
    Error::new(ErrorKind::InvalidArgument, message)
}

#[cold]
pub(super) fn still_held(site: Site, mapping: &Mapping) -> Error {
    let message = format!(
        "{site}: a region or an `enter` still holds {mapping}; leave that before `unmap_data`"
    );
    Error::new(ErrorKind::Busy, message)
}

#[cold]
pub(super) fn partly_present(site: Site, host: &ByteRange, mapping: &Mapping) -> Error {
    let message = format!(
        "{site}: {host} is only partly present: it overlaps {mapping}; a mapping never grows, so \
         map the whole range first, or name a part that lies inside it"
    );
    Error::new(ErrorKind::PartlyPresent, message)
}

#[cold]
pub(super) fn never_written(site: Site, gap: Range<u64>, mapping: &Mapping) -> Error {
    let gap = mapping.host.at(gap);
    let message = format!(
        "{site}: the mirror of {gap} is read, but nothing has written it since {mapping} was made \
         without an upload; map it with `copy` or `copy_in`, call `update_device`, or first fill \
         it through a kernel's `write` or `mirrors(create(&mut data), ..)`"
    );
    Error::new(ErrorKind::NeverWritten, message)
}

fn stale(site: Site, host: &ByteRange, mapping: &Mapping) -> Error {
    let message = format!(
        "{site}: {host} overlaps {mapping}, whose host block has since been freed or moved, so \
         its mirror is now discarded; call `exit` before the data is dropped or grown, or keep it \
         in a `Unified`"
    );
    Error::new(ErrorKind::StaleMapping, message)
}

#[cold]
pub(super) fn moved(site: Site, host: &ByteRange, loss: &Loss) -> Error {
    let message = format!(
        "{site}: {host} has moved or shrunk since it was entered, and the mapping ({} elements) from {} \
         held results that never reached the host; call `exit` before the data is resized, or keep \
         it in a `Unified`",
        loss.len, loss.site
    );
    Error::new(ErrorKind::StaleMapping, message)
}

#[cold]
pub(super) fn untracked(site: Site, host: &ByteRange) -> Error {
    let place = if is_on_stack(host) {
        "on the stack"
    } else {
        "not in a block of cuheap's"
    };
    let message = format!(
        "{site}: `enter` cannot map {host}: it is {place}, so cuheap would not see it being freed; \
         map it with `Queue::region`, or keep it in a `Unified`, or on the heap with `cuheap::Heap` \
         as the global allocator"
    );
    Error::new(ErrorKind::Untracked, message)
}

#[cold]
pub(super) fn misaligned(site: Site, host: &ByteRange, align: usize, mapping: &Mapping) -> Error {
    let message = format!(
        "{site}: {host} needs an alignment of {align}, which its place in the mirror of {mapping} \
         lacks; start the mapping at an address with that alignment"
    );
    Error::new(ErrorKind::InvalidArgument, message)
}

#[cold]
pub(super) fn misplaced_modifier(site: Site) -> Error {
    let message = format!(
        "{site}: `present` and `in_place` apply to the one pointer argument before them; put each \
         right after a `read`, `write` or `read_write`"
    );
    Error::new(ErrorKind::InvalidArgument, message)
}

#[cold]
pub(super) fn refused_launch(site: Site, config: LaunchConfig, error: Error) -> Error {
    let (grid, block) = (config.grid_dim, config.block_dim);
    error.context(format_args!(
        "{site}: cannot launch {grid:?} blocks of {block:?} threads with {} bytes of shared \
         memory",
        config.shared_mem_bytes
    ))
}
