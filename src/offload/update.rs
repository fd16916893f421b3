//! Updates of present data, and the question whether it is.

use bytemuck::Pod;

use super::section::{Section, is_shared};
use super::table::{Found, Table};
use super::transfer::Wanted;
use super::{fault, losses};
use crate::copy::{Direction, Shape, Timing};
use crate::gpu::{ByteRange, Fence};
use crate::profile::Cause;
use crate::queue::rows_between;
use crate::{Queue, Rect, Result, Source, unified};

impl Queue {
    /// Whether one mapping holds all of `data`, or it is managed memory or `Unified`. For an empty
    /// slice, it tests the address.
    pub fn is_present<S: ?Sized + Source<Elem: Pod> + AsRef<[S::Elem]>>(&self, data: &S) -> bool {
        if data.unified_range().is_some() {
            return true;
        }
        let mut host = ByteRange::borrowed(data.as_ref());
        host.size = host.size.max(1);
        let is_mapped = (Table::of(self).lock()).is_ok_and(|entries| entries.holds(&host));
        is_mapped || is_shared(&host)
    }

    /// Copies `data`, which may be any part of a mapping, to its mirror. It returns when
    /// [`copy`](Self::copy) would.
    ///
    /// For a [`Unified`](crate::Unified) buffer or view, this and the other updates are hints: they
    /// start the move of what that side lacks, and do not wait.
    ///
    /// # Errors
    /// `NotPresent`, `PartlyPresent` or `StaleMapping`, if no one mapping holds `data`.
    #[track_caller]
    pub fn update_device<S: ?Sized + Source<Elem: Pod> + AsRef<[S::Elem]>>(
        &self,
        data: &S,
    ) -> Result<()> {
        if let Some(hinted) = self.hint(data, None, Direction::Up) {
            return hinted;
        }
        let section = Section::whole(ByteRange::borrowed(data.as_ref()));
        // SAFETY: `data` is borrowed, and a blocking copy outlasts no borrow.
        unsafe { self.update(section, Direction::Up, Timing::Blocking) }.map(drop)
    }

    /// Copies the mirror of `data`, which may be any part of a mapping, to the host. Elements whose
    /// mirror nothing has written keep their values.
    ///
    /// # Errors
    /// `NeverWritten` if that is all of them; `HostChanged` if the host is seen to have changed one
    /// that would be overwritten; and those of [`update_device`](Self::update_device).
    #[track_caller]
    pub fn update_host<D: ?Sized + Source<Elem: Pod> + AsMut<[D::Elem]>>(
        &self,
        data: &mut D,
    ) -> Result<()> {
        if let Some(hinted) = self.hint(data, None, Direction::Down) {
            return hinted;
        }
        let section = Section::whole(ByteRange::borrowed(&raw mut *data.as_mut()));
        // SAFETY: `data` is borrowed exclusively, and a blocking copy outlasts no borrow.
        unsafe { self.update(section, Direction::Down, Timing::Blocking) }.map(drop)
    }

    /// As [`update_device`](Self::update_device), for a strided block of a matrix.
    ///
    /// # Errors
    /// The same, and `InvalidArgument` if the block lies outside the matrix.
    #[track_caller]
    pub fn update_device_2d<S>(&self, matrix: &S, block: Rect) -> Result<()>
    where
        S: ?Sized + Source<Elem: Pod> + AsRef<[S::Elem]>,
    {
        if let Some(hinted) = self.hint(matrix, Some(&block), Direction::Up) {
            return hinted;
        }
        let section = Section::within(ByteRange::borrowed(matrix.as_ref()), &block)?;
        // SAFETY: `matrix` is borrowed, and a blocking copy outlasts no borrow.
        unsafe { self.update(section, Direction::Up, Timing::Blocking) }.map(drop)
    }

    /// As [`update_host`](Self::update_host), for a strided block of a matrix.
    ///
    /// # Errors
    /// The same, and `InvalidArgument` if the block lies outside the matrix.
    #[track_caller]
    pub fn update_host_2d<D>(&self, matrix: &mut D, block: Rect) -> Result<()>
    where
        D: ?Sized + Source<Elem: Pod> + AsMut<[D::Elem]>,
    {
        if let Some(hinted) = self.hint(matrix, Some(&block), Direction::Down) {
            return hinted;
        }
        let section = Section::within(ByteRange::borrowed(&raw mut *matrix.as_mut()), &block)?;
        // SAFETY: `matrix` is borrowed exclusively, and a blocking copy outlasts no borrow.
        unsafe { self.update(section, Direction::Down, Timing::Blocking) }.map(drop)
    }

    /// Starts the move of `data`, or of a block of it. None if it is not `Unified`.
    #[inline]
    #[track_caller]
    fn hint<S: ?Sized + Source>(
        &self,
        data: &S,
        block: Option<&Rect>,
        direction: Direction,
    ) -> Option<Result<()>> {
        let (range, call) = (data.unified_range()?, self.call());
        Some(call.and_then(|call| {
            let shape = match block {
                Some(block) => Shape::of_rows(rows_between(
                    (block, &range),
                    (block, &range),
                    ["slice"; 2],
                )?),
                None => Shape::whole(&range, &range),
            };
            unified::start_move(self, &call, range, &shape, direction)
        }))
    }

    /// # Safety
    /// `section` is borrowed until the fence has ended; for a download, exclusively.
    #[track_caller]
    pub(super) unsafe fn update(
        &self,
        section: Section,
        direction: Direction,
        timing: Timing,
    ) -> Result<Option<Fence>> {
        let (site, host) = (std::panic::Location::caller(), &section.span);
        if host.size == 0 {
            return Ok(None);
        }
        let call = self.call()?.on_behalf_of(site, Cause::Update);
        let found = Table::of(self).lock()?.find(site, host)?;
        let mapping = match found {
            Found::Present(mapping) => mapping,
            Found::Absent(stale) => {
                losses::check(site, host)?;
                return match is_shared(host) {
                    true => Ok(None),
                    false => Err(fault::absent(site, host, self.ordinal(), stale.as_deref())),
                };
            }
        };
        // SAFETY: the caller keeps the section borrowed for this direction until the fence has ended.
        unsafe {
            match direction {
                Direction::Up => mapping.begin_filling(section).upload(self, &call, timing),
                Direction::Down => mapping.download(self, &call, &section, Wanted::Written, timing),
            }
        }
    }
}
