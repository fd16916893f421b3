//! The errors of the data environment. Each names the range, the call site and the cure.

use std::ops::Range;

use cudarc::driver::LaunchConfig;

use super::Site;
use super::losses::Loss;
use super::mapping::Mapping;
use super::section::{is_managed, is_strict};
use crate::gpu::ByteRange;
use crate::{Error, ErrorKind, backing};

const WAYS_IN: &str = "`Queue::region` or `Queue::enter`";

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
    } else {
        format!("map it first with {WAYS_IN}")
    };
    let message = format_args!("{site}: {host} is not present on GPU {ordinal}; {cure}");
    Error::new(ErrorKind::NotPresent, message)
}

#[cold]
pub(super) fn not_managed(site: Site, host: &ByteRange) -> Error {
    let cure = match is_on_stack(host) {
        true => "it is on the stack: move it to a `Managed` box, or to a managed heap",
        false => "use a `Managed` box, or `Heap::driver_visible` with CUHEAP_POLICY=managed",
    };
    let message = format_args!(
        "{site}: a kernel is to follow the pointers in {host}, which is not managed memory; {cure}"
    );
    Error::new(ErrorKind::NotPresent, message)
}

#[cold]
pub(super) fn partly_present(site: Site, host: &ByteRange, mapping: &Mapping) -> Error {
    let message = format_args!(
        "{site}: {host} is only partly present: it overlaps {mapping}; a mapping never grows, so \
         map the whole range first, or name a part that lies inside it"
    );
    Error::new(ErrorKind::PartlyPresent, message)
}

#[cold]
pub(super) fn never_written(site: Site, gap: Range<u64>, mapping: &Mapping) -> Error {
    let gap = mapping.host.at(gap);
    let message = format_args!(
        "{site}: the mirror of {gap} is read, but nothing has written it since {mapping} was made \
         without an upload; map it with `copy` or `copy_in`, call `update_device`, or first fill \
         it through a kernel's `write` or `mirrors(create(&mut data), ..)`"
    );
    Error::new(ErrorKind::NeverWritten, message)
}

fn stale(site: Site, host: &ByteRange, mapping: &Mapping) -> Error {
    let message = format_args!(
        "{site}: {host} overlaps {mapping}, whose host block has since been freed or moved, so \
         its mirror is now discarded; call `exit` before the data is dropped or grown, or keep it \
         in a `Unified`"
    );
    Error::new(ErrorKind::StaleMapping, message)
}

#[cold]
pub(super) fn moved(site: Site, host: &ByteRange, loss: &Loss) -> Error {
    let message = format_args!(
        "{site}: {host} has moved or shrunk since it was entered, and the mapping of {} from {} \
         held results that never reached the host; call `exit` before the data is resized, or keep \
         it in a `Unified`",
        loss.host, loss.site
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
    let message = format_args!(
        "{site}: `enter` cannot map {host}: it is {place}, so cuheap would not see it being freed; \
         map it with `Queue::region`, or keep it in a `Unified`, or on the heap with `cuheap::Heap` \
         as the global allocator"
    );
    Error::new(ErrorKind::Untracked, message)
}

#[cold]
pub(super) fn misaligned(site: Site, host: &ByteRange, align: usize, mapping: &Mapping) -> Error {
    let message = format_args!(
        "{site}: {host} needs an alignment of {align}, which its place in the mirror of {mapping} \
         lacks; start the mapping at an address with that alignment"
    );
    Error::new(ErrorKind::InvalidArgument, message)
}

#[cold]
pub(super) fn misplaced_modifier(site: Site) -> Error {
    let message = format_args!(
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
