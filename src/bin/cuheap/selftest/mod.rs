//! `cuheap selftest`.

mod managed_policy;

use std::error::Error;
use std::fs::File;
use std::io::Write;
use std::os::fd::FromRawFd;
use std::{io, panic, thread};

use cuheap::cudarc::driver::CudaContext;
use cuheap::{
    Device, Kind, Managed, Path, Piece, Pinned, PinnedInPlace, Queue, Rect, lookup, pinned_scope,
    plain_scope,
};
use serde_json::json;

pub use self::managed_policy::run_if_asked;
use self::managed_policy::{advice, exit, fork, linked, policy};
use crate::{Report, Verdict, open_queue, pattern};

/// Larger than the staging memory of one copy, and no multiple of anything.
const LARGE: usize = (65 << 20) + 13;

type Outcome = Result<Done, Box<dyn Error + Send + Sync>>;

enum Done {
    Passed,
    Skipped(String),
}

enum Check {
    OnHost(fn() -> Outcome),
    OnGpu(fn(&Queue) -> Outcome),
    OfManaged(fn(&Queue) -> Outcome),
    OfManagedPolicy(fn(&Queue) -> Outcome),
}

const CHECKS: [(&str, Check); 20] = [
    ("the heap keeps its blocks apart", Check::OnHost(heap)),
    ("small pageable copies", Check::OnGpu(small)),
    ("staged copies", Check::OnGpu(staged)),
    ("copies of a Pinned box", Check::OnGpu(pinned)),
    ("copies of a twin-mapped Vec", Check::OnGpu(twin)),
    ("copies of a buffer pinned in place", Check::OnGpu(in_place)),
    ("copies within the GPU and the host", Check::OnGpu(within)),
    ("copies between GPUs", Check::OnGpu(between_gpus)),
    (
        "asynchronous copies on two queues",
        Check::OnGpu(asynchronous),
    ),
    ("scattered pieces", Check::OnGpu(pieces)),
    ("2-D blocks", Check::OnGpu(blocks)),
    ("loading a file", Check::OnGpu(file)),
    ("copies of a Managed box", Check::OfManaged(managed)),
    ("copies of a managed Vec", Check::OfManaged(managed_vec)),
    ("the managed policy", Check::OfManagedPolicy(policy)),
    ("linked launches", Check::OfManagedPolicy(linked)),
    ("advice", Check::OfManagedPolicy(advice)),
    ("a fork of a managed heap", Check::OfManagedPolicy(fork)),
    ("exit with a managed heap", Check::OfManagedPolicy(exit)),
    ("the heap's records agree", Check::OnHost(records)),
];

pub fn run(with_managed: bool) -> Report {
    let queue = open_queue();
    let (mut lines, mut checks) = (Vec::new(), Vec::new());
    let mut counts = [("passed", 0), ("failed", 0), ("skipped", 0)];
    for (name, check) in &CHECKS {
        let attempt = || match (check, &queue) {
            (Check::OnHost(check), _) => check(),
            (_, Err(_)) => Ok(Done::Skipped("there is no usable GPU".into())),
            (Check::OfManaged(_) | Check::OfManagedPolicy(_), _) if !with_managed => {
                Ok(Done::Skipped("needs --managed".into()))
            }
            (Check::OfManagedPolicy(_), _) => managed_policy::run_apart(name),
            (Check::OnGpu(check) | Check::OfManaged(check), Ok(queue)) => check(queue),
        };
        let outcome = panic::catch_unwind(panic::AssertUnwindSafe(attempt));
        let (count, detail) = match outcome.unwrap_or_else(|_| Err("it panicked".into())) {
            Ok(Done::Passed) => (&mut counts[0], None),
            Err(error) => (&mut counts[1], Some(error.to_string())),
            Ok(Done::Skipped(why)) => (&mut counts[2], Some(why)),
        };
        count.1 += 1;
        let status = count.0;
        let suffix = detail.as_ref().map(|detail| format!(": {detail}"));
        lines.push(format!("{status:<9}{name}{}", suffix.unwrap_or_default()));
        checks.push(json!({ "name": name, "status": status, "detail": detail }));
    }
    let problem = queue.err().map(|error| error.to_string());
    lines.extend(
        problem
            .iter()
            .map(|problem| format!("\nPROBLEM: {problem}")),
    );
    let [passed, failed, skipped] = counts.map(|(_, count)| count);
    lines.push(format!(
        "\n{passed} passed, {failed} failed, {skipped} skipped"
    ));
    let verdict = match (failed, &problem) {
        (0, None) => Verdict::Good,
        (0, Some(_)) => Verdict::NoGpu,
        _ => Verdict::Failed,
    };
    let json = json!({
        "passed": passed, "failed": failed, "skipped": skipped, "problem": problem, "checks": checks,
    });
    Report {
        verdict,
        lines,
        json,
    }
}

fn require(holds: bool, otherwise: &str) -> Outcome {
    if holds {
        Ok(Done::Passed)
    } else {
        Err(otherwise.into())
    }
}

fn require_same(found: &[u8], expected: &[u8]) -> Outcome {
    match found.iter().zip(expected).position(|(a, b)| a != b) {
        Some(at) => Err(format!("byte {at} of {} is wrong", expected.len()).into()),
        None => require(found.len() == expected.len(), "the length is wrong"),
    }
}

fn require_path(queue: &Queue, expected: Path) -> Outcome {
    match queue.last_path() {
        Some(Path::SharedPageTables) if matches!(expected, Path::Small | Path::Pageable) => {
            Ok(Done::Passed)
        }
        Some(path) if path != expected => Err(format!("it took {path}, not {expected}").into()),
        taken => require(taken.is_some(), "no copy was made"),
    }
}

/// Copies `host` both ways by `path`, and has cudarc check each way.
fn round_trip(queue: &Queue, host: &mut [u8], path: Path) -> Outcome {
    round_trip_by(queue, host, path, path)
}

fn round_trip_by(queue: &Queue, host: &mut [u8], up: Path, down: Path) -> Outcome {
    // A busy stream would change the upload's path.
    queue.synchronize()?;
    let mut expected = plain_scope(|| pattern(host.len()));
    host.copy_from_slice(&expected);
    let mut device = queue.upload(host)?;
    require_path(queue, up)?;
    require_same(
        &plain_scope(|| queue.stream().clone_dtoh(&device))?,
        &expected,
    )?;
    expected.reverse();
    queue.stream().memcpy_htod(&expected, &mut device)?;
    queue.copy(&device, host)?;
    require_path(queue, down)?;
    require_same(host, &expected)
}

fn heap() -> Outcome {
    let fill = |thread: usize| -> Vec<Vec<u8>> {
        let block = |index: usize| vec![(index + thread) as u8; 1 + index * index % 70_001];
        (0..1000).map(block).collect()
    };
    let threads: Vec<_> = (0..4)
        .map(|thread| thread::spawn(move || fill(thread)))
        .collect();
    for (thread, handle) in threads.into_iter().enumerate() {
        let blocks = handle.join().map_err(|_| "a thread panicked")?;
        for (index, mut block) in blocks.into_iter().enumerate() {
            block.reserve(3 * block.len());
            let found = lookup(&raw const block[block.len() / 2]);
            let is_found = found.is_some_and(|found| found.base() == block.as_ptr());
            require(is_found, "`lookup` misses a block")?;
            require_same(&block, &vec![(index + thread) as u8; block.len()])?;
        }
    }
    Ok(Done::Passed)
}

fn records() -> Outcome {
    cuheap::trim();
    cuheap::validate_heap()?;
    Ok(Done::Passed)
}

fn small(queue: &Queue) -> Outcome {
    round_trip_by(queue, &mut [0; 1001], Path::Small, Path::Pageable)
}

fn staged(queue: &Queue) -> Outcome {
    round_trip(
        queue,
        &mut plain_scope(|| vec![0; LARGE])[3..],
        Path::Pageable,
    )
}

fn pinned(queue: &Queue) -> Outcome {
    round_trip(queue, &mut Pinned::try_zeroed(LARGE)?[3..], Path::Pinned)
}

fn twin(queue: &Queue) -> Outcome {
    round_trip(
        queue,
        &mut pinned_scope(|| vec![0; LARGE]),
        Path::TwinMapped,
    )
}

fn in_place(queue: &Queue) -> Outcome {
    let mut buffer =
        PinnedInPlace::new(plain_scope(|| vec![0; LARGE])).map_err(cuheap::Error::from)?;
    // SAFETY: the buffer has this length, and only a queue's blocking copies are given the slice.
    let bytes = unsafe { std::slice::from_raw_parts_mut(buffer.as_mut_ptr(), LARGE) };
    round_trip(queue, bytes, Path::Pinned)
}

fn within(queue: &Queue) -> Outcome {
    let expected = pattern(LARGE);
    let on_host = queue.download(&expected)?;
    require_path(queue, Path::HostToHost)?;
    let on_gpu = Device::from_slice(queue, &queue.upload(&on_host)?)?;
    require_path(queue, Path::SameGpu)?;
    require_same(&queue.download(&on_gpu)?, &expected)
}

fn between_gpus(queue: &Queue) -> Outcome {
    let count = CudaContext::device_count()? as usize;
    if count < 2 {
        return Ok(Done::Skipped("there is one GPU".into()));
    }
    let other = Queue::open((queue.ordinal() + 1) % count)?;
    let expected = pattern(LARGE);
    let there = other.upload(&queue.upload(&expected)?)?;
    require_path(&other, Path::BetweenGpus)?;
    require_same(&other.download(&there)?, &expected)
}

fn asynchronous(queue: &Queue) -> Outcome {
    let other = queue.sibling()?;
    // Each size takes another way through staging.
    for len in [1001, LARGE, 2 * LARGE] {
        let mut device = Device::unwritten(queue, len)?;
        let up = queue.upload_async(plain_scope(|| pattern(len)), &mut device)?;
        let down = other.download_async(&device, plain_scope(|| vec![0; len]))?;
        drop(device);
        require_same(&down.wait()?, &up.wait()?)?;
    }
    Ok(Done::Passed)
}

/// Runs `check` on a pageable and on a pinned source.
fn from_both_kinds(check: impl Fn(&[u8]) -> Outcome) -> Outcome {
    let source = plain_scope(|| pattern(8 << 20));
    check(&source)?;
    check(&Pinned::try_from_slice(&source)?)
}

fn pieces(queue: &Queue) -> Outcome {
    from_both_kinds(|source| {
        let piece = |index: usize| Piece {
            src: index * 7919,
            dst: (999 - index) * 8009,
            len: index * 8,
        };
        let pieces: Vec<_> = (0..1000).map(piece).collect();
        let mut expected = vec![0; source.len()];
        for &Piece { src, dst, len } in &pieces {
            expected[dst..][..len].copy_from_slice(&source[src..][..len]);
        }
        let mut device = queue.zeros(source.len())?;
        queue.copy_pieces(source, &mut device, &pieces)?;
        require_same(&queue.download(&device)?, &expected)
    })
}

fn blocks(queue: &Queue) -> Outcome {
    from_both_kinds(|source| {
        let rows = source.chunks(4096).skip(5).take(2000);
        let expected: Vec<u8> = rows.flat_map(|row| &row[7..1008]).copied().collect();
        let mut device = queue.zeros(expected.len())?;
        let (from, to) = (Rect::new(5..2005, 7..1008, 4096), Rect::dense(2000, 1001));
        queue.copy_2d(source, from, &mut device, to)?;
        require_same(&queue.download(&device)?, &expected)
    })
}

fn file(queue: &Queue) -> Outcome {
    // SAFETY: the name is a C string.
    let descriptor = unsafe { libc::memfd_create(c"cuheap-selftest".as_ptr(), libc::MFD_CLOEXEC) };
    if descriptor < 0 {
        return Err(io::Error::last_os_error().into());
    }
    // SAFETY: the descriptor is new.
    let mut file = unsafe { File::from_raw_fd(descriptor) };
    let expected = pattern(LARGE);
    file.write_all(&expected)?;
    let (mut head, mut tail) = (queue.zeros::<u8>(101)?, queue.zeros::<u8>(LARGE - 101)?);
    let mut load = queue.load_file(&file);
    load.range(101, &mut tail).range(0, &mut head);
    load.run()?;
    require_same(
        &[queue.download(&head)?, queue.download(&tail)?].concat(),
        &expected,
    )
}

fn managed(queue: &Queue) -> Outcome {
    // SAFETY: cudarc's copies are given no bare slice of it.
    let mut data = unsafe { Managed::try_zeroed(LARGE) }?;
    queue.prefetch(&data)?;
    round_trip(queue, &mut data, Path::Managed)
}

fn managed_vec(queue: &Queue) -> Outcome {
    // SAFETY: only the queue copies this vector.
    let mut data = unsafe { cuheap::managed_scope(|| vec![0; LARGE]) };
    require(
        cuheap::kind_of(data.as_ptr()) == Kind::Managed,
        "the Vec is not managed",
    )?;
    round_trip(queue, &mut data, Path::Managed)
}
