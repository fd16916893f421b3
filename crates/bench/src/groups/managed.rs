//! Managed memory. These are the only rows that allocate any.

use anyhow::{Result, ensure};
use cuheap::Managed;

use super::copies::{Against, Sheet};
use crate::gpu::{Form, Gpu, Place, Trip};
use crate::harness::timing::per_pair;
use crate::harness::{KIB, MIB, Row, Target, Unit, Worker, size_name};

pub fn measure(worker: &Worker, gpu: &Gpu) -> Result<()> {
    ensure!(
        cuheap_support::managed_allowed(),
        "managed memory needs --managed"
    );
    let context = gpu.stream.context();
    for size in [256, MIB] {
        worker.case(&format!("warm Managed {}", size_name(size)), |name| {
            // SAFETY: cudarc's copies are given no bare slice of it.
            let ours = per_pair(1, || Ok(unsafe { Managed::<[u8]>::try_uninit(size) }?))?;
            // SAFETY: the memory is never read.
            let new = || Ok(unsafe { context.alloc_unified::<u8>(size, true) }?);
            let cudarc = per_pair(1, new)?;
            Ok([Row::new(
                name,
                Unit::Seconds,
                ours,
                ("alloc_unified", cudarc),
                None,
            )])
        });
    }
    let mut sheet = Sheet::new(worker, gpu, "Managed");
    let up = (
        "copy up",
        Trip::new(Form::Existing, Place::Managed, Place::Device),
    );
    let down = (
        "copy down",
        Trip::new(Form::Existing, Place::Device, Place::Managed),
    );
    for size in [4 * KIB, 4 * MIB, 256 * MIB] {
        for call in [up, down] {
            sheet.race(call, size, &[Against::Cudarc(Some(Target::Level))]);
        }
    }
    Ok(())
}
