//! The copies between a host range and its mirror.

use std::ops::Range;

use super::fault;
use super::mapping::Mapping;
use super::section::Section;
use super::shadow::host_bytes;
use crate::base::lock;
use crate::copy::{Direction, Queue, Run, Shape, Timing};
use crate::gpu::{Access, ByteRange, Call, Fence};
use crate::{Result, plain_scope};

/// How much of a mirror is brought down at a time to be compared with the host.
const COMPARED_AT_ONCE: usize = 4 << 20;

/// Which bytes of a section a download brings.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Wanted {
    /// All that have values.
    Written,
    /// Those that the GPU has written since the last copy.
    Results,
}

impl Mapping {
    /// Keeps other threads off the mirror of `section`, which must lie within the mapping.
    pub(super) fn begin_filling(&self, section: Section) -> Filling<'_> {
        (self.lock(&section.span).being_filled).push(section.span.bytes());
        Filling {
            mapping: self,
            section,
        }
    }

    /// Copies the `wanted` bytes of the mirror of `section` to the host, which keeps its other values.
    /// It is an error if nothing has written any of that mirror.
    ///
    /// # Safety
    /// `section` is borrowed exclusively until the copy has ended.
    pub(super) unsafe fn download(
        &self,
        queue: &Queue,
        call: &Call,
        section: &Section,
        wanted: Wanted,
        timing: Timing,
    ) -> Result<Option<Fence>> {
        let (span, shadow) = (&section.span, self.shadow());
        let mut state = self.lock(span);
        let is_unwritten = |row| state.written().within(row).next().is_none();
        if state.first_gap(span).is_some() && section.rows().all(is_unwritten) {
            return Err(fault::never_written(call.site(), span.bytes(), self));
        }
        let set = match wanted == Wanted::Results && !self.is_exposed() {
            true => state.results(),
            false => state.written(),
        };
        let parts = || section.rows().flat_map(|row| set.within(row));
        let shape = match set.around(&span.bytes()) {
            Some(_) => section.shape(self.device_address(span.address), Direction::Down),
            None => Shape::of_runs(parts().map(|part| self.run_down(part)).collect()),
        };
        let compared = shadow.map(|shadow| (shadow.clone(), parts().collect::<Vec<_>>()));
        drop(state);
        if shape.size() == 0 {
            return Ok(None);
        }
        if let Some((shadow, parts)) = &compared {
            let mut shadow = lock(shadow);
            // SAFETY: the parts lie in the section, which the caller has to itself.
            let change = |part: &Range<u64>| unsafe { shadow.first_change(part.clone()) };
            if let Some(at) = parts.iter().find_map(change) {
                return Err(fault::overwritten_change(call.site(), span, at, self));
            }
            parts.iter().for_each(|part| shadow.forget(part.clone()));
        }
        let ends = [self.mirror_of(span), span.with(Access::Write)];
        // SAFETY: the shape lies within the section and its mirror, and the caller keeps the section.
        let fence = unsafe { queue.copy_shape(call, ends, shape, timing) }?;
        lock(&self.state).note_agreed(section);
        let Some((shadow, parts)) = compared else {
            return Ok(fence);
        };
        // SAFETY: it runs once the copy has ended, and before the fence that ends the borrow does.
        let record = move || (parts.into_iter()).for_each(|it| unsafe { lock(&shadow).record(it) });
        Ok(match fence {
            Some(fence) if timing == Timing::Queued => Some(fence.then(Box::new(record))),
            _ => {
                record();
                None
            }
        })
    }

    fn run_down(&self, part: Range<u64>) -> Run {
        Run {
            src: self.device_address(part.start),
            dst: part.start,
            len: (part.end - part.start) as usize,
        }
    }

    /// Whether the mirror of `part` has the host's values. It waits for the work that writes there.
    ///
    /// # Safety
    /// `part` is borrowed, and nothing writes it meanwhile.
    #[cold]
    pub(super) unsafe fn agrees_with_host(
        &self,
        queue: &Queue,
        call: &Call,
        part: Range<u64>,
    ) -> Result<bool> {
        // SAFETY: the caller has borrowed the part, and nothing writes it.
        let host = unsafe { host_bytes(&part) };
        let mut buffer = plain_scope(|| vec![0u8; host.len().min(COMPARED_AT_ONCE)]);
        for expected in host.chunks(COMPARED_AT_ONCE) {
            let found = &mut buffer[..expected.len()];
            let dst = ByteRange::borrowed(&raw mut *found).with(Access::Write);
            queue.copy_whole(call, self.mirror_of(&ByteRange::borrowed(expected)), dst)?;
            if found != expected {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// The sole right to fill a section of a mirror.
pub(super) struct Filling<'a> {
    mapping: &'a Mapping,
    section: Section,
}

impl Filling<'_> {
    /// # Safety
    /// The section is borrowed until the copy has ended.
    pub(super) unsafe fn upload(
        self,
        queue: &Queue,
        call: &Call,
        timing: Timing,
    ) -> Result<Option<Fence>> {
        let (mapping, section) = (self.mapping, &self.section);
        let mirror = mapping.mirror_of(&section.span).with(Access::Write);
        let shape = section.shape(mirror.address, Direction::Up);
        // SAFETY: the shape joins the section to its mirror, and the caller keeps the section.
        let fence = unsafe { queue.copy_shape(call, [section.span, mirror], shape, timing) }?;
        if let Some(shadow) = mapping.shadow() {
            // SAFETY: the section is borrowed, and the copy only reads it.
            (section.rows()).for_each(|row| unsafe { lock(shadow).record(row) });
        }
        let mut state = lock(&mapping.state);
        state.note_written(&mapping.host, section);
        state.note_agreed(section);
        Ok(fence)
    }

    /// Writes zeros wherever nothing else has written. They are results, as a kernel's would be.
    ///
    /// # Safety
    /// The section is borrowed, and nothing writes it meanwhile.
    pub(super) unsafe fn zero(self, call: &Call) -> Result<()> {
        let mapping = self.mapping;
        for gap in self.clear_unwritten(call)? {
            // SAFETY: the gap lies in the section, which is borrowed and which nothing writes.
            unsafe { mapping.note_overwritten(&mapping.host.at(gap.clone())) };
            lock(&mapping.state).note_result(&mapping.host, gap);
        }
        Ok(())
    }

    /// Writes zeros wherever nothing else has written, and tells where. They do not count as written.
    pub(super) fn clear_unwritten(&self, call: &Call) -> Result<Vec<Range<u64>>> {
        let span = self.section.span;
        let gaps = lock(&self.mapping.state).written().lacking(&[span.bytes()]);
        for gap in gaps.iter() {
            let mirror = self.mapping.mirror_of(&span.at(gap));
            call.fill_with_zeros(mirror.with(Access::Write))?;
        }
        Ok(gaps.iter().collect())
    }
}

impl Drop for Filling<'_> {
    fn drop(&mut self) {
        let span = self.section.span.bytes();
        (lock(&self.mapping.state).being_filled).retain(|filled| *filled != span);
        self.mapping.filling_ended.notify_all();
    }
}
