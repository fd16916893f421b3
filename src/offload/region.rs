//! Regions, and unscoped `enter` and `exit`.

use super::construct::Construct;
use super::erased::{ErasedClause, ErasedClauses, IfAbsent};
use super::fault;
use super::lend::Clauses;
use super::section::{Section, is_shared};
use super::table::Counter;
use crate::copy::Timing;
use crate::gpu::{Access, ByteRange, Tracker, Uses};
use crate::{Error, Queue, Result};

impl Queue {
    /// Keeps data on the GPU while `body` runs, and lends it the clauses' slices.
    ///
    /// ```
    /// # cuheap_test::init!();
    /// use cuheap::clause::{copy, copy_in};
    ///
    /// # fn step(_: &cuheap::Queue, _: &[f32], _: &mut [f32]) -> cuheap::Result<()> { Ok(()) }
    /// # let queue = cuheap::Queue::open(0)?;
    /// let (x, mut y) = (vec![1.0f32; 512], vec![0.0f32; 512]);
    /// queue.region((copy_in(&x), copy(&mut y)), |(x, y)| {
    ///     (0..100).try_for_each(|_| step(&queue, x, y))
    /// })?;
    /// # Ok::<(), cuheap::Error>(())
    /// ```
    ///
    /// If `body` fails or panics, the clauses are released and nothing is downloaded. The slices
    /// cannot leave `body`:
    ///
    /// ```compile_fail
    /// # let queue = cuheap::Queue::open(0)?;
    /// let mut y = vec![0.0f32; 512];
    /// let escaped = queue.region(cuheap::clause::copy(&mut y), |y| Ok(y))?;
    /// # Ok::<(), cuheap::Error>(())
    /// ```
    ///
    /// # Errors
    /// That of `body`; `NotPresent`, `PartlyPresent`, `NeverWritten` or `StaleMapping` for a clause
    /// that cannot be met; `LostResults` or `HostChanged` if the end would lose what a kernel or the
    /// host wrote; or `OutOfMemory` if the GPU has no room for a mirror.
    #[track_caller]
    pub fn region<C: Clauses, R>(
        &self,
        clauses: C,
        body: impl for<'l> FnOnce(C::Host<'l>) -> Result<R>,
    ) -> Result<R> {
        self.region_with(clauses, body)
    }

    /// As [`region`](Self::region), for a `body` with an error type of its own.
    ///
    /// # Errors
    /// Those of `region`.
    #[track_caller]
    pub fn region_with<C: Clauses, R, E: From<Error>>(
        &self,
        clauses: C,
        body: impl for<'l> FnOnce(C::Host<'l>) -> Result<R, E>,
    ) -> Result<R, E> {
        let mut erased = ErasedClauses::new();
        let lengths = clauses.list(&mut erased);
        let mut construct = Construct::new(self, Timing::Blocking);
        // SAFETY: the clauses' borrows last for this call. `body` has them between the two halves,
        // whose blocking copies outlast no borrow.
        unsafe {
            let holds = construct.enter(&erased, Counter::Structured)?;
            let value = body(C::lend(lengths, &mut erased.iter()))?;
            construct.leave(&erased, holds)?;
            Ok(value)
        }
    }

    /// As [`region`](Self::region), but lends views of the mirrors, for cuBLAS, cudarc or MPI. Work
    /// that `body` queues on them is ordered by its data, as launches are.
    ///
    /// A writable view of [`copy_out`](super::clause::copy_out) or
    /// [`create`](super::clause::create) data holds zeros where nothing has written it, and counts
    /// as wholly written once `body` succeeds. Any other mirror must have been written already.
    /// Managed memory is its own mirror, and the call waits for the work on it.
    ///
    /// ```
    /// # cuheap_test::init!();
    /// use cuheap::clause::{copy_in, copy_out};
    ///
    /// # let queue = cuheap::Queue::open(0)?;
    /// let (x, mut y) = (vec![1.0f32; 512], vec![0.0f32; 512]);
    /// queue.mirrors((copy_in(&x), copy_out(&mut y)), |(x, mut y)| {
    ///     queue.stream().memcpy_dtod(&x, &mut y).map_err(cuheap::Error::from)
    /// })?;
    /// # Ok::<(), cuheap::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of [`region`](Self::region).
    #[track_caller]
    pub fn mirrors<C: Clauses, R, E: From<Error>>(
        &self,
        clauses: C,
        body: impl for<'l> FnOnce(C::Mirrors<'l>) -> Result<R, E>,
    ) -> Result<R, E> {
        let mut erased = ErasedClauses::new();
        let lengths = clauses.list(&mut erased);
        let mut construct = Construct::new(self, Timing::Blocking);
        // SAFETY: the clauses' borrows last for this call, and blocking copies outlast no borrow.
        let holds = unsafe { construct.enter(&erased, Counter::Structured) }?;
        let (site, shared) = (construct.site, SharedUses::default());
        let held = || erased.iter().zip(&holds.mappings);

        let mirrors = held().map(|(clause, mapping)| {
            let host = &clause.host;
            let Some(mapping) = mapping else {
                if host.size > 0 && !is_shared(host) {
                    return Err(fault::absent(site, host, self.ordinal(), None));
                }
                let tracker = match host.size {
                    0 => Tracker::DeviceBox(&shared.0, self.home()),
                    _ => Tracker::HostBox(&shared.0),
                };
                return Ok(ByteRange { tracker, ..*host });
            };
            mapping.require_aligned(site, host, clause.align)?;
            if clause.is_writable && !clause.uploads && clause.if_absent == IfAbsent::Map {
                // Nothing shows how much of a view its user writes, and the rest must not be garbage.
                if mapping.lock(host).first_gap(host).is_some() {
                    let (call, section) = (construct.call()?, Section::whole(*host));
                    mapping.begin_filling(section).clear_unwritten(&call)?;
                }
            } else {
                // SAFETY: the clause's borrow lasts for this call.
                unsafe { mapping.require_readable(&mapping.lock(host), site, host) }?;
            }
            Ok(mapping.mirror_of(host))
        });
        let mirrors = mirrors.collect::<Result<Vec<_>>>()?;
        let mappings = holds.mappings.iter().flatten();
        let all_uses = mappings.map(|mapping| mapping.uses()).chain([&shared.0]);
        let loans_open: Vec<_> = all_uses.map(Uses::keep_loans_open).collect();
        // SAFETY: each is the mirror of its clause's slice, whose borrow lasts for this call.
        let value = body(unsafe { C::views(lengths, &mut mirrors.into_iter()) })?;
        drop(loans_open);

        shared.wait()?;
        for (ErasedClause { host, .. }, mapping) in held().filter(|(clause, _)| clause.is_writable)
        {
            if let Some(mapping) = mapping {
                mapping.lock(host).note_result(&mapping.host, host.bytes());
                // SAFETY: the clause's borrow lasts for this call, and `body` had only the mirror.
                unsafe { mapping.note_overwritten(host) };
            }
        }
        // SAFETY: `body` has given the views back, and blocking copies outlast no borrow.
        unsafe { construct.leave(&erased, holds) }?;
        Ok(value)
    }

    /// Keeps data on the GPU until a matching [`exit`](Self::exit), without keeping it borrowed.
    ///
    /// ```
    /// # cuheap_test::init!();
    /// use cuheap::clause::{copy_in, copy_out};
    ///
    /// #[global_allocator]
    /// static HEAP: cuheap::Heap = cuheap::Heap::new();
    ///
    /// # let queue = cuheap::Queue::open(0)?;
    /// let mut field = vec![0.0f64; 1 << 20];
    /// queue.enter(copy_in(&field))?;
    /// // Launches find the mirror of `field`, or of any part of it.
    /// queue.exit(copy_out(&mut field))?;
    /// # Ok::<(), cuheap::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Untracked`](crate::ErrorKind::Untracked) unless the data is in a box or heap of cuheap's,
    /// which notices if it is freed or moved; `LimitReached` if it is plain only because managed
    /// memory ran out; and those of [`region`](Self::region).
    #[track_caller]
    pub fn enter(&self, clauses: impl Clauses) -> Result<()> {
        let mut construct = Construct::new(self, Timing::Blocking);
        let mut erased = ErasedClauses::new();
        clauses.list(&mut erased);
        // SAFETY: the clauses' borrows last for this call, and blocking copies outlast no borrow.
        unsafe { construct.enter(&erased, Counter::Dynamic) }.map(|holds| holds.keep())
    }

    /// Undoes one [`enter`](Self::enter). It does nothing to data that no `enter` holds. A `Vec` that
    /// has been emptied since still names its mapping.
    ///
    /// # Errors
    /// Those of [`region`](Self::region). After an error, the data stays mapped.
    #[track_caller]
    pub fn exit(&self, clauses: impl Clauses) -> Result<()> {
        let mut erased = ErasedClauses::new();
        clauses.list(&mut erased);
        // SAFETY: the clauses' borrows last for this call, and blocking copies outlast no borrow.
        unsafe { Construct::new(self, Timing::Blocking).exit(&erased) }
    }
}

/// The work on borrowed managed memory. Dropping it waits, so a panic does too.
#[derive(Default)]
struct SharedUses(Uses);

impl SharedUses {
    fn wait(&self) -> Result<()> {
        self.0.wait(0..u64::MAX, Access::Write)
    }
}

impl Drop for SharedUses {
    fn drop(&mut self) {
        let _ = self.wait();
    }
}
