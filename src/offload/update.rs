//! Updates of present data, and the question whether it is.

use super::host_range::{Face, HostRange};
use super::table::{Found, Table};
use super::{fault, losses};
use crate::order::Fence;
use crate::profile::Cause;
use crate::transfer::{Call, Direction, Timing};
use crate::{Queue, Rect, Result, Source};

impl Queue {
    /// Whether one mapping holds all of `data`, or it is managed memory. For an empty slice, it
    /// tests the address.
    pub fn is_present<S: ?Sized + Source + AsRef<[S::Elem]>>(&self, data: &S) -> bool {
        let mut host = HostRange::of(data.as_ref());
        host.size = host.size.max(1);
        let is_mapped = (Table::of(self).lock()).is_ok_and(|entries| entries.holds(&host));
        is_mapped || host.is_shared()
    }

    /// Copies `data`, which may be any part of a mapping, to its mirror.
    #[track_caller]
    pub fn update_device<S: ?Sized + Source + AsRef<[S::Elem]>>(&self, data: &S) -> Result<()> {
        let face = Face::whole(HostRange::of(data.as_ref()));
        // SAFETY: `data` is borrowed, and the copy ends in this call.
        unsafe { self.update(face, Direction::Up, Timing::Blocking) }.map(drop)
    }

    /// Copies the mirror of `data`, which may be any part of a mapping, to the host. Elements whose
    /// mirror nothing has written keep their values; if that is all of them, it is an error.
    #[track_caller]
    pub fn update_host<D: ?Sized + Source + AsMut<[D::Elem]>>(&self, data: &mut D) -> Result<()> {
        let face = Face::whole(HostRange::of(&raw mut *data.as_mut()));
        // SAFETY: `data` is borrowed exclusively, and the copy ends in this call.
        unsafe { self.update(face, Direction::Down, Timing::Blocking) }.map(drop)
    }

    /// As [`update_device`](Self::update_device), for a strided block of a matrix.
    #[track_caller]
    pub fn update_device_2d<S>(&self, matrix: &S, block: Rect) -> Result<()>
    where
        S: ?Sized + Source + AsRef<[S::Elem]>,
    {
        let face = Face::within(HostRange::of(matrix.as_ref()), &block)?;
        // SAFETY: `matrix` is borrowed, and the copy ends in this call.
        unsafe { self.update(face, Direction::Up, Timing::Blocking) }.map(drop)
    }

    /// As [`update_host`](Self::update_host), for a strided block of a matrix.
    #[track_caller]
    pub fn update_host_2d<D>(&self, matrix: &mut D, block: Rect) -> Result<()>
    where
        D: ?Sized + Source + AsMut<[D::Elem]>,
    {
        let face = Face::within(HostRange::of(&raw mut *matrix.as_mut()), &block)?;
        // SAFETY: `matrix` is borrowed exclusively, and the copy ends in this call.
        unsafe { self.update(face, Direction::Down, Timing::Blocking) }.map(drop)
    }

    /// # Safety
    /// `face` is borrowed until the fence has ended; for a download, exclusively.
    #[track_caller]
    pub(super) unsafe fn update(
        &self,
        face: Face,
        direction: Direction,
        timing: Timing,
    ) -> Result<Fence> {
        let (site, host) = (std::panic::Location::caller(), &face.span);
        if host.size == 0 {
            return Ok(Fence::passed());
        }
        let call = Call::begin(self)?.on_behalf_of(site, Cause::Update);
        let found = Table::of(self).lock()?.find(site, host)?;
        let mapping = match found {
            Found::Present(mapping) => mapping,
            Found::Absent(stale) => {
                losses::check(site, host)?;
                return match host.is_shared() {
                    true => Ok(Fence::passed()),
                    false => Err(fault::absent(site, host, self.ordinal(), stale.as_deref())),
                };
            }
        };
        // SAFETY: by the caller's promise.
        unsafe {
            match direction {
                Direction::Up => mapping.claim(face).upload(&call, timing),
                Direction::Down => mapping.download(&call, &face, timing),
            }
        }
    }
}
