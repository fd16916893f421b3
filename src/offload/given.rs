//! `Device` boxes as mirrors.

use std::any::Any;
use std::sync::Arc;

use bytemuck::Pod;

use super::construct::Construct;
use super::mapping::Mapping;
use super::mirror::MirrorMemory;
use super::section::{HostRange, is_checked};
use super::table::{Counter, Found};
use super::{fault, losses};
use crate::base::{lock, wait_until};
use crate::copy::{Timing, require_reachable};
use crate::gpu::ByteRange;
use crate::{Device, Failed, Queue, Result, Source};

impl Queue {
    /// As [`enter`](Self::enter), with `mirror` as the data's mirror. Nothing is copied: the box's
    /// values are results that the host lacks, until an update says otherwise.
    ///
    /// [`unmap_data`](Self::unmap_data) gives the box back, and an `exit` that ends the mapping drops it.
    ///
    /// # Errors
    /// `LengthMismatch`; `InvalidArgument` if the data is empty, `Unified` or has a mapping already,
    /// or this GPU cannot reach the box; and those of `enter`. The error holds the box.
    #[track_caller]
    pub fn map_data<S>(
        &self,
        data: &S,
        mirror: Device<[S::Elem]>,
    ) -> Result<(), Failed<Device<[S::Elem]>>>
    where
        S: ?Sized + Source<Elem: Pod + Send + Sync> + AsRef<[S::Elem]>,
    {
        let construct = Construct::new(self, Timing::Blocking);
        let checked = match data.unified_range() {
            Some(_) => Err(fault::unified_mirror(construct.site)),
            None => self.inspector().and_then(|inspector| {
                let host = ByteRange::borrowed(data.as_ref());
                require_fit(&construct, &host, &mirror.byte_range(inspector))?;
                Ok((host, inspector))
            }),
        };
        let (host, inspector) = match checked {
            Ok(checked) => checked,
            Err(error) => {
                let buffer = mirror;
                return Err(Failed { error, buffer });
            }
        };
        let mirror = MirrorMemory::Given(Box::new(mirror), inspector);
        let mapping = Arc::new(Mapping::new(construct.site, host, mirror, is_checked()));
        lock(&mapping.state).note_result(&host, host.bytes());
        // SAFETY: `data` is borrowed as a slice, so nothing writes it.
        unsafe { mapping.note_overwritten(&host) };
        insert(&construct, &mapping).map_err(|error| Failed {
            error,
            buffer: into_box(mapping),
        })
    }

    /// Undoes [`map_data`](Self::map_data), and gives the box back with the mirror's values. Nothing is
    /// copied.
    ///
    /// # Errors
    /// `NotPresent` or `PartlyPresent`; `InvalidArgument` unless `data` is just what `map_data` was
    /// given; or `Busy` while a region or another `enter` holds it.
    #[track_caller]
    pub fn unmap_data<S>(&self, data: &S) -> Result<Device<[S::Elem]>>
    where
        S: ?Sized + Source<Elem: Pod> + AsRef<[S::Elem]>,
    {
        let Construct { site, table, .. } = Construct::new(self, Timing::Blocking);
        let host = ByteRange::borrowed(data.as_ref());
        if host.size == 0 {
            return Err(fault::not_given(site, &host));
        }
        let mut entries = table.lock()?;
        let mapping = match entries.find(site, &host)? {
            Found::Present(mapping) => mapping,
            Found::Absent(stale) => {
                drop(entries);
                losses::check(site, &host)?;
                return Err(fault::absent(site, &host, self.ordinal(), stale.as_deref()));
            }
        };
        let is_its_box = matches!(&mapping.mirror, MirrorMemory::Given(boxed, _)
            if (&**boxed as &dyn Any).is::<Device<[S::Elem]>>());
        if !is_its_box || mapping.host.bytes() != host.bytes() {
            return Err(fault::not_given(site, &host));
        }
        if !entries.would_end(&mapping, Counter::Dynamic, 1) {
            return Err(fault::still_held(site, &mapping));
        }
        entries.release(&mapping, Counter::Dynamic, 1);
        drop(entries);
        Ok(into_box(mapping))
    }
}

fn require_fit(construct: &Construct, host: &HostRange, mirror: &ByteRange) -> Result<()> {
    if host.len != mirror.len || host.size == 0 {
        return Err(fault::misfit(construct.site, host, mirror));
    }
    let call = construct.call()?;
    let gpu = call.stream().gpu();
    require_reachable(gpu, mirror.gpu(gpu).unwrap_or(gpu), mirror.address)?;
    losses::check(construct.site, host)
}

fn insert(construct: &Construct, mapping: &Arc<Mapping>) -> Result<()> {
    let (site, host) = (construct.site, &mapping.host);
    let mut entries = construct.table.lock()?;
    if matches!(entries.find(site, host)?, Found::Present(_)) || entries.unmirrored.holds(host) {
        return Err(fault::mapped_already(site, host));
    }
    construct.watch(mapping, Counter::Dynamic, host)?;
    entries.insert(mapping.clone());
    entries.hold(mapping, Counter::Dynamic);
    Ok(())
}

/// The box of a mapping that is in no table, and whose mirror is a `Device<[T]>`.
fn into_box<T: Pod>(mut mapping: Arc<Mapping>) -> Device<[T]> {
    loop {
        // Another thread's call may have found the mapping just before it left the table.
        wait_until(None, || Arc::strong_count(&mapping) == 1);
        match Arc::try_unwrap(mapping).map(|mapping| mapping.mirror) {
            Ok(MirrorMemory::Given(boxed, _)) => {
                return *(boxed as Box<dyn Any>)
                    .downcast()
                    .expect("that is its type");
            }
            Ok(_) => unreachable!("its mirror is a box"),
            Err(shared) => mapping = shared,
        }
    }
}
