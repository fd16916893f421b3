//! Launches on nested data: what moves, what stays, and in which order.

#[path = "../../examples/patches.rs"]
mod patches;

use std::time::Duration;

use cuheap::clause::copy;
use cuheap::cudarc::driver::{CudaSlice, LaunchConfig};
use cuheap::profile::{self, Activity};
use cuheap::{Device, ErrorKind, Offload, Pinned, Queue, Result, Unified, UnifiedViewMut};
use cuheap_support::{Gate, kernels, sim};

use crate::common::*;

#[derive(Clone, Debug, PartialEq, Offload)]
struct Patch<C> {
    steps: u32,
    power: f32,
    cells: C,
}

#[derive(Clone, Debug, PartialEq, Offload)]
struct Mesh<P> {
    dt: f32,
    patches: P,
}

/// A step of it adds 1 to each cell.
fn mesh<C>(cells: impl IntoIterator<Item = C>) -> Mesh<Vec<Patch<C>>> {
    let (steps, power) = (0, 2.0);
    let patches = cells.into_iter().map(|cells| Patch {
        steps,
        power,
        cells,
    });
    let patches = patches.collect();
    Mesh { dt: 0.5, patches }
}

fn step_on<C: Offload>(
    queue: &Queue,
    mesh: &mut Mesh<Vec<Patch<C>>>,
    grid: LaunchConfig,
) -> Result<()> {
    let kernel = kernels::load(queue.context(), "heat_patches");
    // SAFETY: the tests' cells are slices of `f32`.
    unsafe { queue.launch(&kernel).read_write_deep(mesh).run(grid) }
}

fn step<C: Offload>(queue: &Queue, mesh: &mut Mesh<Vec<Patch<C>>>) -> Result<()> {
    step_on(queue, mesh, GRID)
}

/// Adds `value` to each number of `planes`, which has three levels.
fn add_deep(queue: &Queue, planes: &mut (impl Offload + ?Sized), value: u32) -> Result<()> {
    let kernel = kernels::load(queue.context(), "add_three_levels_u32");
    let mut launch = queue.launch(&kernel);
    // SAFETY: the tests pass three levels of slices, with `u32` in the last.
    unsafe { launch.arg(value).read_write_deep(planes).run(GRID) }
}

fn sum_rows(queue: &Queue, rows: &[impl Offload], sums: &mut impl cuheap::Output) -> Result<()> {
    let kernel = kernels::load(queue.context(), "sum_nested_f32");
    // SAFETY: the tests pass rows of `f32`, and a sum for each.
    unsafe { queue.launch(&kernel).read_deep(rows).write(sums).run(GRID) }
}

#[test]
fn the_example_checks_itself() {
    alone(&[], |_| patches::main());
}

#[test]
fn three_levels_come_back_whatever_becomes_of_the_pointers_and_lengths() -> Result<()> {
    let queue = queue(0);
    let kernel = kernels::load(queue.context(), "add_three_levels_u32");
    // From a few bytes, which the driver copies, to megabytes, which are staged in chunks.
    for scale in [1, 100, 5000] {
        let planes_from = |first: usize| -> Vec<Vec<_>> {
            let row = |i, j| counting(first + i..first + i + (i * j) % 7 * scale + j % 2);
            let plane = |i| (0..i % 11).map(|j| row(i, j)).collect();
            (0..30).map(plane).collect()
        };
        let mut planes = planes_from(0);
        let mut launch = queue.launch(&kernel);
        launch.arg(5u32).read_write_deep(&mut planes);
        // SAFETY: these are the kernel's parameters.
        (0..2).try_for_each(|_| unsafe { launch.run(GRID) })?;
        assert!(planes == planes_from(10), "at scale {scale}");
    }
    Ok(())
}

#[test]
fn a_second_run_starts_from_the_values_of_the_first() -> Result<()> {
    let (queue, mut mesh) = (queue(0), mesh([vec![1.0f32; 3]]));
    let kernel = kernels::load(queue.context(), "heat_patches");
    let mut launch = queue.launch(&kernel);
    launch.read_write_deep(&mut mesh);
    // SAFETY: the kernel takes a mesh.
    (0..3).try_for_each(|_| unsafe { launch.run(GRID) })?;
    assert_eq!(mesh.patches[0].steps, 3);
    assert_eq!(mesh.patches[0].cells, [4.0; 3]);
    Ok(())
}

#[test]
fn plain_arrays_travel_in_one_copy_each_way() {
    alone(&[], |queue| {
        const ROWS: usize = 3000;
        let mut rows: Vec<_> = (0..ROWS).map(|row| vec![row as f32; 1000]).collect();
        let mut sums = Device::<[f32]>::zeroed(queue, ROWS)?;
        let copies = || {
            let report = profile::take();
            [Activity::Upload, Activity::Download, Activity::Copy].map(|way| report.count(way))
        };
        profile::start();
        sum_rows(queue, &rows, &mut sums)?;
        let bytes = profile::report().bytes_transferred() as usize;
        assert_eq!(bytes, (16 + ROWS * 16).next_multiple_of(32) + ROWS * 4000);
        assert_eq!(copies(), [1, 0, 0]);
        step(queue, &mut mesh(&mut rows))?;
        assert_eq!(copies(), [1, 1, 0]);

        for (index, (row, sum)) in rows.iter().zip(queue.download(&sums)?).enumerate() {
            assert_eq!(sum, (index * 1000) as f32);
            assert!(row.iter().all(|&cell| cell == index as f32 + 1.0));
        }
        Ok(())
    });
}

#[test]
fn what_is_only_shared_does_not_come_back() {
    alone(&[], |queue| {
        #[derive(Offload)]
        struct Shared<'a>(&'a u32, &'a [u32]);

        let kernel = kernels::load(queue.context(), "accumulate_u32");
        let (mut shared, mut total) = (Shared(&3, &[1, 2]), 4u32);
        profile::start();
        let mut launch = queue.launch(&kernel);
        launch.arg(1u64).read_write_deep(&mut shared);
        // SAFETY: the kernel reads the first number of `shared`, and writes `total`.
        unsafe { launch.read_write_deep(&mut total).run(GRID) }?;
        // The constants above are in read-only pages. Both arguments share one copy each way.
        assert_eq!((total, profile::report().transfers()), (7, 2));
        Ok(())
    });
}

#[test]
fn resident_arrays_stay_where_they_are_beside_plain_ones() {
    /// In C it is an array of six rows.
    #[derive(Offload)]
    struct Rows<'a>(
        Vec<u32>,
        Unified<[u32]>,
        Device<[u32]>,
        Pinned<[u32]>,
        CudaSlice<u32>,
        UnifiedViewMut<'a, u32>,
    );

    alone(&[], |queue| {
        const N: usize = 50_000;
        let (mut viewed, ones) = (Unified::from(vec![1u32; 4]), vec![1u32; N]);
        let mut rows = [Rows(
            vec![1; 2],
            Unified::from_slice(&ones),
            Device::from_slice(queue, &ones)?,
            Pinned::from_slice(&ones),
            queue.upload(&ones)?,
            viewed.view_mut(1..3),
        )];
        let kernel = kernels::load(queue.context(), "add_to_rows_u32");
        let mut launch = queue.launch(&kernel);
        launch.arg(6u64).arg(2u32).read_write_deep(&mut rows);
        // SAFETY: the kernel takes an array of rows, and its length.
        let mut run = || unsafe { launch.run(GRID) };
        run()?;
        profile::start();
        run()?;
        assert_eq!(profile::report().bytes_transferred(), 6 * 16 + 8 + 8);

        let [Rows(plain, unified, device, pinned, slice, _)] = rows;
        assert_eq!((&*plain, &*viewed), (&[5; 2][..], &[1, 5, 5, 1][..]));
        assert!(*unified == [5; N] && *pinned == [5; N]);
        assert!(queue.download(&device)? == [5; N] && queue.download(&slice)? == [5; N]);
        Ok(())
    });
}

#[test]
fn resident_arrays_are_ordered_between_queues_with_no_wait() {
    alone(&[], |first| {
        let (second, third) = (first.sibling()?, first.sibling()?);
        let mut planes = [vec![Unified::<[u32]>::zeroed(1000)]];
        let mut boxes = [vec![Device::<[u32]>::zeroed(first, 1000)?]];
        let gate = Gate::on(first.stream());
        fill(first, &mut planes[0][0], 1000, 1)?;
        fill(first, &mut boxes[0][0], 1000, 10)?;
        add_deep(&second, &mut planes[..], 2)?;
        add_deep(&second, &mut boxes[..], 20)?;
        accumulate(&third, &boxes[0][0], &mut planes[0][0], 1000)?;
        assert!(gate.is_shut());
        drop(gate);
        assert_eq!(*planes[0][0], [33; 1000]);
        Ok(())
    });
}

#[test]
fn the_host_writes_a_pinned_array_only_after_the_kernel_has_read_it() -> Result<()> {
    let queue = queue(0);
    let mut rows = [Pinned::from_slice(&[1.0f32; 8])];
    let mut sum = Unified::new(0.0f32);
    kernels::stall(queue.stream(), Duration::from_millis(100));
    sum_rows(&queue, &rows, &mut sum)?;
    rows[0].fill(0.0);
    assert_eq!(*sum, 8.0);
    Ok(())
}

#[test]
fn a_present_array_is_found_in_its_mirror() -> Result<()> {
    let (queue, mut mapped, mut plain) = (queue(0), [1u32; 4], [1u32; 4]);
    queue.region(copy(&mut mapped), |mut mapped| {
        add(&queue, &mut mapped, 4, 10)?;
        add_deep(&queue, &mut vec![vec![&mut plain[..], &mut mapped[1..]]], 1)
    })?;
    assert_eq!((mapped, plain), ([11, 12, 12, 12], [2; 4]));
    Ok(())
}

#[test]
fn meshes_that_fit_one_at_a_time_evict_each_other() {
    limited("4M", |queue| {
        const N: usize = MIB / 4;
        let unified = |first: f32| mesh([0.0, 1.0, 2.0].map(|i| Unified::from(vec![first + i; N])));
        let (mut a, mut b) = (unified(0.0), unified(10.0));
        let mut plain = mesh(vec![vec![20.0f32; N]; 3]);
        let moved = moved(|| {
            (0..3).try_for_each(|_| {
                step(queue, &mut a)?;
                step(queue, &mut b)?;
                step(queue, &mut plain)
            })
        });
        assert!(moved.written_back.calls > 0);
        for i in 0..3 {
            let is_all = |cells: &[f32], value| cells.iter().all(|&cell| cell == value as f32);
            assert!(is_all(&a.patches[i].cells, 3 + i) && is_all(&b.patches[i].cells, 13 + i));
            assert!(is_all(&plain.patches[i].cells, 23));
        }
        Ok(())
    });
}

#[test]
fn a_mesh_that_cannot_fit_is_refused_and_loses_nothing() {
    limited("4M", |queue| {
        let cells = vec![vec![1.0f32; MIB / 4]; 5];
        let mut unified = mesh(cells.iter().cloned().map(Unified::from));
        let mut plain = mesh(cells.clone());
        for (outcome, words) in [
            (step(queue, &mut unified), "`Unified` data"),
            (step(queue, &mut plain), "nested arguments"),
        ] {
            let error = outcome.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::OutOfMemory);
            let message = error.to_string();
            assert!(
                message.contains("deep.rs:") && message.contains(words),
                "{error}"
            );
        }
        assert!(plain == mesh(cells.clone()));
        unified.patches.truncate(3);
        step(queue, &mut unified)?;
        let has_one_step = |patch: &Patch<Unified<[f32]>>| {
            patch.steps == 1 && patch.cells.iter().all(|&cell| cell == 2.0)
        };
        assert!(unified.patches.iter().all(has_one_step));
        Ok(())
    });
}

#[test]
fn an_empty_grid_is_right_only_for_empty_data() {
    let (queue, no_threads) = (queue(0), LaunchConfig::for_num_elems(0));
    let kernel = kernels::load(queue.context(), "add_three_levels_u32");
    let mut planes = Vec::<Vec<Vec<u32>>>::new();
    let mut launch = queue.launch(&kernel);
    // SAFETY: these are the kernel's parameters.
    unsafe {
        launch
            .arg(1u32)
            .read_write_deep(&mut planes)
            .run(no_threads)
    }
    .unwrap();

    let before = mesh([vec![1.0f32; 4], Vec::new()]);
    let mut after = before.clone();
    let error = step_on(&queue, &mut after, no_threads).unwrap_err();
    assert_eq!((error.kind(), after), (ErrorKind::Driver(1), before));
}

#[test]
fn an_array_on_another_gpu_is_refused() {
    alone(&[("CUHEAP_SIM", "1"), ("CUHEAP_SIM_GPUS", "2")], |first| {
        let mut mesh = mesh([Device::<[f32]>::zeroed(first, 4)?]);
        let error = step(&queue(1), &mut mesh).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument, "{error}");
        Ok(())
    });
}

#[test]
fn whichever_driver_call_fails_every_value_is_old_or_new() {
    alone(&[("CUHEAP_SIM", "1")], |queue| {
        let mut failures = 0;
        for nth in 1.. {
            let mut plain = mesh([vec![1.0f32; 100], vec![1.0; 7]]);
            let mut unified = mesh([Unified::from(vec![1.0f32; 100])]);
            let fault = sim::fail_nth_call(nth, 999);
            let outcomes = [step(queue, &mut plain), step(queue, &mut unified)];
            let has_fired = fault.fired().is_some();
            let plain = plain.patches.iter().map(|it| (it.steps, &it.cells[..]));
            let unified = unified.patches.iter().map(|it| (it.steps, &it.cells[..]));
            let patches: [Vec<_>; 2] = [plain.collect(), unified.collect()];
            for (outcome, patches) in outcomes.iter().zip(patches) {
                failures += usize::from(outcome.is_err());
                for (steps, cells) in patches {
                    let is_all = |value| cells.iter().all(|&cell| cell == value);
                    let is_right = match outcome {
                        Ok(()) => steps == 1 && is_all(2.0),
                        Err(_) => steps <= 1 && (is_all(1.0) || is_all(2.0)),
                    };
                    assert!(is_right, "call {nth}: {outcome:?}");
                }
            }
            if !has_fired {
                break;
            }
        }
        assert!(failures > 10);
        Ok(())
    });
}
