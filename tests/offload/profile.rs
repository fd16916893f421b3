//! The profile as an API, at exit and as a timeline.

use std::time::Duration;
use std::{env, fs, process};

use cuheap::profile::{self, Activity, Cause};
use cuheap::{Device, Route};
use cuheap_support::{isolated_outcome, kernels, sim};
use serde_json::Value;

use crate::common::*;

#[test]
fn work_is_counted_under_the_users_line() {
    under(&[PLAIN], |queue| {
        profile::start();
        let first = line!() + 1;
        let on_gpu = queue.upload(&vec![1u32; 1 << 20])?;
        let mut mapped = entered(queue, queue.download(&on_gpu)?)?;
        queue.scope(|scope| scope.update_host(&mut mapped[..10]).map(drop))?;
        add(queue, &mut [0u32; 4], 4, 1)?;

        let report = profile::take();
        assert!(
            report
                .entries
                .iter()
                .all(|entry| entry.site.file() == file!())
        );
        let entries = report.entries.iter();
        let rows = entries.map(|it| {
            (
                it.site.line() - first,
                it.activity,
                it.cause,
                it.bytes,
                it.route,
            )
        });
        let (staged, small) = (Some(Route::Staged), Some(Route::Driver));
        let expected = [
            (0, Activity::Upload, Cause::Explicit, 4 << 20, staged),
            (1, Activity::Upload, Cause::Mapping, 4 << 20, staged),
            (1, Activity::Download, Cause::Explicit, 4 << 20, staged),
            (2, Activity::Download, Cause::Update, 40, staged),
            (3, Activity::Upload, Cause::Implicit, 16, small),
            (3, Activity::Launch, Cause::Explicit, 0, None),
            (3, Activity::Download, Cause::Implicit, 16, staged),
        ];
        assert_eq!(rows.collect::<Vec<_>>(), expected);
        assert!(report.entries[0].gigabytes_per_second().is_some());
        assert_eq!(profile::report().entries, []);
        Ok(())
    });
}

#[test]
fn a_kernels_time_is_its_own() {
    under(&[PLAIN], |queue| {
        const TIME: Duration = Duration::from_millis(500);
        let kernel = kernels::load(queue.context(), "slow_add_u32");
        let mut data = cuheap::Pinned::<[u32]>::zeroed(4);
        profile::start();
        // SAFETY: these are the kernel's parameters.
        unsafe {
            queue
                .launch(&kernel)
                .arg(TIME.as_nanos() as u64)
                .arg(4u64)
                .arg(1u32)
                .read_write(&mut data)
                .run(GRID)
        }?;
        let entries = profile::report().entries;
        let is_slow = entries
            .iter()
            .map(|entry| (entry.activity, entry.time > TIME.mul_f32(0.9)));
        let expected = [
            (Activity::Upload, false),
            (Activity::Launch, true),
            (Activity::Download, false),
        ];
        assert_eq!(is_slow.collect::<Vec<_>>(), expected);
        Ok(())
    });
}

#[test]
fn a_download_that_ends_on_another_thread_is_timed() {
    under(&[PLAIN], |queue| {
        let on_gpu = Device::<[u8]>::zeroed(queue, 128 << 20)?;
        profile::start();
        let transfer = queue.download_async(&on_gpu, vec![1; 128 << 20])?;
        assert!(profile::report().entries[0].time > Duration::ZERO);
        assert!(transfer.is_done());
        Ok(())
    });
}

#[test]
fn only_repeated_uploads_get_a_hint() {
    under(&[PLAIN], |queue| {
        let (data, mapped) = (vec![1u32; 100], entered(queue, vec![1u32; 100])?);
        profile::start();
        for chunk in data.chunks(10) {
            queue.upload(chunk)?;
            queue.update_device(&mapped)?;
        }
        assert!(!profile::take().to_string().contains("hint"));

        (0..10).try_for_each(|_| queue.upload(&data).map(drop))?;
        let repeat = profile::report().entries[0].repeat.unwrap();
        assert_eq!(
            (repeat.address, repeat.size, repeat.times),
            (data.as_ptr().addr(), 400, 10)
        );
        Ok(())
    });
}

#[test]
fn nothing_is_collected_or_timed_when_it_is_off() {
    under(&[SIMULATED], |queue| {
        add(queue, &mut [0u32; 4], 4, 1)?;
        assert_eq!(profile::report().entries, []);
        assert_eq!(sim::calls("cuEventElapsedTime"), 0);
        Ok(())
    });
}

/// Leaves a kernel running at exit.
fn program() {
    let queue = queue();
    let mut data = entered(&queue, vec![0u32; 1024]).unwrap();
    let other = queue.sibling().unwrap();
    stall(&other, A_WHILE);
    add(&other, &mut data, 1024, 1).unwrap();
    // The first pinned memory makes the heap set an exit handler of its own.
    std::mem::forget(cuheap::Pinned::new(0u8));
}

#[test]
fn the_table_is_printed_at_exit() {
    if let Some(outcome) = isolated_outcome(&[("CUHEAP_PROFILE", "1")], program) {
        assert!(outcome.status.success(), "{outcome:?}");
        assert_eq!(
            outcome.stderr.matches("cuheap profile").count(),
            1,
            "{outcome:?}"
        );
        for word in [
            file!(),
            "upload (mapping)",
            "4 KiB",
            "too small to stage",
            "launches",
        ] {
            assert!(outcome.stderr.contains(word), "no {word:?} in {outcome:?}");
        }
    }
}

#[test]
fn the_trace_is_json_with_a_track_for_each_stream() {
    let folder = env::var_os("CUHEAP_TRACE")
        .is_none()
        .then(|| tempfile::tempdir().unwrap());
    let pattern = folder
        .as_ref()
        .map(|folder| folder.path().join("a \"trace\" %p.json"));
    let variables = [(
        "CUHEAP_TRACE",
        pattern.as_ref().map_or("", |path| path.to_str().unwrap()),
    )];
    let outcome = isolated_outcome(&variables, || {
        println!("{}", process::id());
        program();
    });
    let (Some(outcome), Some(folder)) = (outcome, folder) else {
        return;
    };
    let path = folder
        .path()
        .join(format!("a \"trace\" {}.json", outcome.stdout.trim()));
    let events: Vec<Value> = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();

    let spans: Vec<_> = events.iter().filter(|event| event["ph"] == "X").collect();
    let [upload, launch] = spans[..] else {
        panic!("{events:?}")
    };
    assert_eq!(
        (&upload["args"]["bytes"], &launch["cat"]),
        (&4096.into(), &"launch".into())
    );
    assert!(launch["name"].as_str().unwrap().contains(file!()));
    assert_ne!(upload["tid"], launch["tid"]);
    let start = |event: &Value| event["ts"].as_f64().unwrap();
    assert!(
        start(launch) - start(upload) > 0.9 * A_WHILE.as_micros() as f64,
        "{events:?}"
    );
    assert_eq!(
        events
            .iter()
            .filter(|event| event["name"] == "thread_name")
            .count(),
        2
    );
}

#[test]
fn a_trace_that_cannot_be_written_is_reported_and_harmless() {
    if let Some(outcome) =
        isolated_outcome(&[("CUHEAP_TRACE", "/no/such/folder/trace.json")], program)
    {
        assert!(outcome.status.success(), "{outcome:?}");
        assert!(
            outcome
                .stderr
                .contains("CUHEAP_TRACE: cannot write \"/no/such/folder"),
            "{outcome:?}"
        );
    }
}

/// The slices in the trace of a process that runs `body`.
#[track_caller]
fn traced(body: impl FnOnce()) -> Option<Vec<Value>> {
    let file =
        (env::var_os("CUHEAP_TRACE").is_none()).then(|| tempfile::NamedTempFile::new().unwrap());
    let path = file
        .as_ref()
        .map_or("", |file| file.path().to_str().unwrap());
    let outcome = isolated_outcome(&[("CUHEAP_TRACE", path), SIMULATED[0]], body)?;
    assert!(outcome.status.success(), "{outcome:?}");
    let mut events: Vec<Value> = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    events.retain(|event| event["ph"] == "X");
    Some(events)
}

#[test]
fn a_kernel_that_never_ends_holds_up_neither_exit_nor_other_times() {
    let slices = traced(|| {
        let (stuck, other) = (queue(), queue());
        let mut data = Device::from_slice(&other, &[0u32; 4]).unwrap();
        let kernel = kernels::load(stuck.context(), "spin");
        // SAFETY: this is the kernel's parameter.
        unsafe { stuck.launch(&kernel).arg(u64::MAX / 4).run(GRID) }.unwrap();
        (0..100).for_each(|_| add(&other, &mut data, 4, 1).unwrap());
    });
    if let Some(slices) = slices {
        assert_eq!(slices.len(), 101);
    }
}

#[test]
fn a_forked_child_leaves_the_profile_to_its_parent() {
    let slices = traced(|| {
        program();
        in_forked_child(|| assert_eq!(profile::report().entries, []));
    });
    if let Some(slices) = slices {
        assert_eq!(slices.len(), 2);
    }
}
