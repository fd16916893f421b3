//! Copies between many buffers, joined into one for each way that they go.

use super::ends::unified_among;
use super::plan::Sides;
use super::queue::Queue;
use super::ranges::Ranges;
use super::shape::{Run, Shape};
use super::strategy::Timing;
use crate::Result;
use crate::gpu::{ByteRange, Call, Fence, Fences};

/// The copies that go one way.
struct JoinedCopy<'a> {
    sides: Sides,
    sources: Vec<ByteRange<'a>>,
    destinations: Vec<ByteRange<'a>>,
    runs: Vec<Run>,
}

impl Queue {
    /// As [`copy_shape`](Self::copy_shape), from the first half of `ends` to the second. All the ranges of
    /// a half are parts of one block that has a tracker.
    ///
    /// # Safety
    /// As for `copy_shape`.
    pub(crate) unsafe fn copy_between_halves(
        &self,
        call: &Call,
        ends: &[ByteRange],
        shape: Shape,
        timing: Timing,
    ) -> Result<Option<Fence>> {
        // SAFETY: the caller vouches for the shape.
        unsafe { self.copy_between(call, Ranges::new(ends, ends.len() / 2), shape, timing) }
    }

    /// Queues `copies`, and gives their fence unless they have ended. After an error, none is running.
    ///
    /// # Safety
    /// Each meets the terms of [`copy_shape`](Self::copy_shape), and no two conflict.
    pub(crate) unsafe fn copy_many(
        &self,
        call: &Call,
        copies: Vec<([ByteRange; 2], Shape)>,
    ) -> Result<Option<Fence>> {
        let (mut groups, mut apart) = (Vec::<JoinedCopy>::new(), Vec::new());
        for (index, (ends @ [src, dst], shape)) in copies.into_iter().enumerate() {
            // A `Unified` end has no address yet.
            if unified_among(&ends).is_some() {
                apart.push((ends, shape));
                continue;
            }
            let sides = Sides::of(call.stream().gpu(), &src, &dst)
                .map_err(|error| error.context(format_args!("copy {index}")))?;
            // The copy engine moves a block's rows in one go.
            let Shape::Runs(runs) = shape else {
                apart.push((ends, shape));
                continue;
            };
            let known = groups.iter().position(|group| group.sides == sides);
            let index = known.unwrap_or_else(|| {
                let (sources, destinations, runs) = Default::default();
                groups.push(JoinedCopy {
                    sides,
                    sources,
                    destinations,
                    runs,
                });
                groups.len() - 1
            });
            groups[index].sources.push(src);
            groups[index].destinations.push(dst);
            groups[index].runs.extend(runs);
        }
        let mut started = Fences::default();
        let mut keep = |fence: Option<Fence>| fence.iter().for_each(|fence| started.insert(fence));
        let start_all = || {
            for JoinedCopy {
                sources,
                destinations,
                runs,
                ..
            } in groups
            {
                let ranges = [&sources[..], &destinations].concat();
                let ranges = Ranges::new(&ranges, sources.len());
                let shape = ranges.seams(call.stream().gpu()).join(runs);
                // SAFETY: each run lies within a source and a destination, which the caller vouches for.
                keep(unsafe { self.copy_between(call, ranges, shape, Timing::Queued) }?);
            }
            for (ends, shape) in apart {
                // SAFETY: the caller vouches for each copy.
                keep(unsafe { self.copy_shape(call, ends, shape, Timing::Queued) }?);
            }
            call.stream().fence()
        };
        match start_all() {
            Ok(_) if started.is_empty() => Ok(None),
            Ok(last) => Ok(Some(last.and(started))),
            Err(error) => Err(error).inspect_err(|_| drop(started.wait())),
        }
    }
}
