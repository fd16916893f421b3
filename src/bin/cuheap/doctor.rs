//! `cuheap doctor`.

use std::time::Instant;

use cuheap::cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use cuheap::cudarc::driver::{CudaContext, result};
use cuheap::{Heap, Pinned, Policy, Queue, Result, plain_scope};
use serde_json::{Value, json};

use crate::{Report, Verdict, open_queue, pattern};

const COPY_BYTES: usize = 256 << 20;

/// One part of the report: its entries as JSON, each with its line of text.
type Section = Vec<(Value, String)>;

pub fn run() -> Report {
    let mut report = Report {
        verdict: Verdict::Good,
        lines: vec![format!("cuheap {}", env!("CARGO_PKG_VERSION"))],
        json: json!({ "version": env!("CARGO_PKG_VERSION"), "problem": null }),
    };
    let queue = open_queue();
    let has_gpu = queue.is_ok();
    // cudarc panics without a driver, so it is left alone until a queue shows that there is one.
    let when_usable = |section: &dyn Fn(&Queue) -> Result<Section>| match &queue {
        Ok(queue) => section(queue),
        Err(_) => Ok(Section::new()),
    };
    let sections = [
        ("driver", "Driver", queue.clone().and_then(|_| driver())),
        ("gpus", "GPUs", when_usable(&|_| gpus())),
        ("policies", "Policies", Ok(policies())),
        ("settings", "Settings", Ok(settings())),
        ("copies", "Copies of 256 MiB, in GB/s", when_usable(&copies)),
    ];
    for (key, title, section) in sections {
        let (entries, lines): (Vec<_>, Vec<_>) = match section {
            Ok(section) => section.into_iter().unzip(),
            Err(error) => {
                report.verdict = if has_gpu {
                    Verdict::Failed
                } else {
                    Verdict::NoGpu
                };
                report.json["problem"] = error.to_string().into();
                (Vec::new(), vec![format!("PROBLEM: {error}")])
            }
        };
        report.json[key] = match key {
            "driver" => entries.into_iter().next().into(),
            _ => entries.into(),
        };
        if !lines.is_empty() {
            report.lines.push(format!("\n{title}"));
            report
                .lines
                .extend(lines.iter().map(|line| format!("  {line}")));
        }
    }
    report
}

fn driver() -> Result<Section> {
    let mut version = 0;
    // SAFETY: the out-pointer is valid.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result()?;
    let cuda = format!("{}.{}", version / 1000, version % 1000 / 10);
    Ok(vec![(
        json!({ "cuda": cuda }),
        format!("supports CUDA {cuda}"),
    )])
}

fn gpus() -> Result<Section> {
    let describe = |ordinal| {
        // Asked of the device, since a context would take memory on a GPU that we do not use.
        let device = result::device::get(ordinal)?;
        let name = result::device::get_name(device)?;
        // SAFETY: the driver has just named this device.
        let memory = unsafe { result::device::total_mem(device) }?;
        // SAFETY: `device` is a handle that the driver gave out.
        let attribute = |which| unsafe { result::device::get_attribute(device, which) };
        let major = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let concurrent = attribute(Attribute::CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS)? != 0;
        let entry = json!({
            "ordinal": ordinal,
            "name": name,
            "memory_bytes": memory,
            "compute_capability": format!("{major}.{minor}"),
            "concurrent_managed_access": concurrent,
        });
        let line = format!(
            "{ordinal}: {name}, {:.1} GiB, compute capability {major}.{minor}, {} concurrent managed access",
            memory as f64 / f64::from(1 << 30),
            if concurrent { "with" } else { "without" },
        );
        Ok((entry, line))
    };
    (0..CudaContext::device_count()?).map(describe).collect()
}

fn policies() -> Section {
    // SAFETY: this value allocates nothing; it is only asked what it would do.
    let visible = unsafe { Heap::driver_visible() };
    let heaps = [
        ("Heap::new()", Heap::new()),
        ("Heap::driver_visible()", visible),
    ];
    let mut section = Section::new();
    for policy in Policy::ALL {
        for (constructor, heap) in &heaps {
            let outlook = heap.outlook(policy);
            let entry = json!({
                "policy": policy.to_string(),
                "constructor": constructor,
                "kind": outlook.kind.to_string(),
                "as_asked": outlook.as_asked,
                "reason": outlook.reason,
            });
            let line = format!(
                "{policy:<10}{constructor:<24}{:<8}{}",
                outlook.kind, outlook.reason
            );
            section.push((entry, line));
        }
    }
    section
}

fn settings() -> Section {
    let describe = |setting: cuheap::Setting| {
        let (name, value, origin) = (setting.name, setting.value, setting.origin.to_string());
        let line = format!("{name:<22}{value} ({origin})");
        (
            json!({ "name": name, "value": value, "origin": origin }),
            line,
        )
    };
    cuheap::settings()
        .list()
        .into_iter()
        .map(describe)
        .collect()
}

fn copies(queue: &Queue) -> Result<Section> {
    let stream = queue.stream();
    let mut pageable = plain_scope(|| pattern(COPY_BYTES));
    let mut pinned = Pinned::from_slice(&pageable);
    let mut device = queue.zeros::<u8>(COPY_BYTES)?;
    let mut section = Section::new();
    let mut row = |memory: &str, up: f64, down: f64, path: String| {
        let line = format!("{memory:<20}{up:6.1} up {down:6.1} down   {path}");
        let entry = json!({ "memory": memory, "up_gb_s": up, "down_gb_s": down, "path": path });
        section.push((entry, line));
    };

    let up = speed(|| {
        Ok(stream
            .memcpy_htod(&pageable, &mut device)
            .and(stream.synchronize())?)
    })?;
    let down = speed(|| {
        Ok(stream
            .memcpy_dtoh(&device, &mut pageable)
            .and(stream.synchronize())?)
    })?;
    row("pageable, by cudarc", up, down, "the driver's copy".into());
    for (memory, host) in [("pageable", &mut pageable[..]), ("Pinned", &mut pinned[..])] {
        let up = speed(|| queue.copy(host, &mut device))?;
        let down = speed(|| queue.copy(&device, host))?;
        let path = queue.last_path().map(|path| path.to_string());
        row(memory, up, down, path.unwrap_or_default());
    }
    Ok(section)
}

/// The median of five copies after a warm-up, in GB/s.
fn speed(mut copy: impl FnMut() -> Result<()>) -> Result<f64> {
    copy()?;
    let mut times = Vec::new();
    for _ in 0..5 {
        let start = Instant::now();
        copy()?;
        times.push(start.elapsed());
    }
    times.sort();
    Ok(COPY_BYTES as f64 / times[2].as_secs_f64() / 1e9)
}
