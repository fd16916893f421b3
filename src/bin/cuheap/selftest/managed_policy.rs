//! The checks of a managed heap. A heap is chosen before `main`, so each runs in a process of its own.

use std::ffi::OsStr;
use std::hint::black_box;
use std::os::unix::ffi::OsStrExt;
use std::process::{self, Command, ExitCode};
use std::{env, io, thread};

use cuheap::clause::copy_in;
use cuheap::cudarc::driver::{CudaFunction, LaunchConfig};
use cuheap::cudarc::nvrtc::Ptx;
use cuheap::{Advice, Kind, Managed, Queue, advise, kind_of};

use super::{CHECKS, Check, Done, LARGE, Outcome, require, require_same};
use crate::allocator::MANAGED_CHECK;
use crate::{open_queue, pattern};

/// A check that hangs is ended after this long.
const SECONDS_ALLOWED: u32 = 120;

fn variable() -> &'static OsStr {
    OsStr::from_bytes(MANAGED_CHECK.to_bytes())
}

/// Runs the check that is called `name` in a new process.
pub(super) fn run_apart(name: &str) -> Outcome {
    let output = (Command::new(env::current_exe()?).env(variable(), name))
        .envs([("CUHEAP_POLICY", "managed"), ("CUHEAP_MIN_SIZE", "0")])
        .env("CUHEAP_STRICT", "0")
        .output()?;
    let said = String::from_utf8_lossy(&output.stderr);
    let said = said.lines().collect::<Vec<_>>().join("; ");
    require(
        output.status.success(),
        &format!("{said} ({})", output.status),
    )
}

/// Runs the check that this process was started for, if it was.
pub fn run_if_asked() -> Option<ExitCode> {
    let asked = env::var_os(variable())?;
    // SAFETY: it only sets a timer, whose signal ends the process.
    unsafe { libc::alarm(SECONDS_ALLOWED) };
    let outcome = match CHECKS.iter().find(|(name, _)| asked == *name) {
        Some((_, Check::OfManagedPolicy(check))) => {
            (open_queue().map_err(Into::into)).and_then(|queue| check(&queue))
        }
        _ => Err(format!("{} names no check", variable().display()).into()),
    };
    let status = outcome.inspect_err(|error| eprintln!("{error}"));
    Some(status.map_or(ExitCode::FAILURE, |_| ExitCode::SUCCESS))
}

/// An entry of the table that cuheap's copy kernel walks.
#[repr(C)]
struct Link {
    src: *const u8,
    dst: *mut u8,
    len: usize,
}

fn copy_kernel(queue: &Queue) -> cuheap::Result<CudaFunction> {
    let ptx = Ptx::from_src(include_str!("../../../copy/copy_pieces.ptx"));
    let module = queue.context().load_module(ptx)?;
    Ok(module.load_function("cuheap_copy_pieces")?)
}

/// One block for each link, of the size that the kernel was built for.
fn grid(links: usize) -> LaunchConfig {
    LaunchConfig {
        grid_dim: (links as u32, 1, 1),
        block_dim: (256, 1, 1),
        shared_mem_bytes: 0,
    }
}

fn link(src: &[u8], dst: &mut [u8]) -> Link {
    Link {
        src: src.as_ptr(),
        dst: dst.as_mut_ptr(),
        len: src.len().min(dst.len()),
    }
}

/// Has a kernel copy each of `rows` through pointers, and checks the copies.
fn require_seen_by_kernel(queue: &Queue, rows: &[&[u8]]) -> Outcome {
    let mut copies: Vec<_> = rows.iter().map(|row| vec![0; row.len()]).collect();
    let pairs = rows.iter().zip(&mut copies);
    let mut links: Vec<_> = pairs.map(|(row, copy)| link(row, copy)).collect();
    let kernel = copy_kernel(queue)?;
    let mut launch = queue.launch(&kernel);
    // SAFETY: the kernel takes a table of links, whose ends are alive until the launch has returned.
    unsafe { launch.read_write_linked(&mut links).run(grid(rows.len())) }?;
    require_same(&copies.concat(), &rows.concat())
}

fn managed_pattern(len: usize) -> Result<Vec<u8>, &'static str> {
    let data = pattern(len);
    let is_managed = kind_of(data.as_ptr()) == Kind::Managed;
    is_managed.then_some(data).ok_or("the heap is not managed")
}

pub(super) fn policy(queue: &Queue) -> Outcome {
    for len in [1, 1001, LARGE] {
        let data = managed_pattern(len)?;
        queue.enter(copy_in(&data))?;
        require(queue.mappings().is_empty(), "managed data got a mirror")?;
        require_same(&queue.download(&queue.upload(&data)?)?, &data)?;
    }
    Ok(Done::Passed)
}

pub(super) fn linked(queue: &Queue) -> Outcome {
    let rows = (1..300).map(|index| managed_pattern(index * index));
    let rows = rows.collect::<Result<Vec<_>, _>>()?;
    require_seen_by_kernel(queue, &rows.iter().map(Vec::as_slice).collect::<Vec<_>>())
}

pub(super) fn advice(queue: &Queue) -> Outcome {
    let (mut data, gpu) = (managed_pattern(1 << 20)?, queue.ordinal());
    for advice in [
        Advice::ReadMostly,
        Advice::Clear,
        Advice::PreferHost,
        Advice::AccessedByDevice(gpu),
        Advice::PreferDevice(gpu),
        Advice::AccessedByHost,
    ] {
        require(advise(&data, advice)?, "the advice was not given")?;
        queue.prefetch(&data)?;
        queue.synchronize()?;
        data.rotate_left(1);
        require_seen_by_kernel(queue, &[&data])?;
    }
    // The next block may be this one, whose advice has to be withdrawn first.
    drop(data);
    cuheap::trim();
    require_seen_by_kernel(queue, &[&managed_pattern(1 << 20)?])
}

pub(super) fn fork(queue: &Queue) -> Outcome {
    const LEN: usize = 4 << 20;
    let mut data = managed_pattern(LEN)?;
    require_seen_by_kernel(queue, &[&data])?;
    // SAFETY: the child uses only the heap, which is made for that, and never returns.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let is_whole = data == pattern(LEN);
        black_box(&mut data).fill(0);
        process::exit(i32::from(!is_whole));
    }
    let mut status = 0;
    // SAFETY: `status` is valid for writing.
    if child < 0 || unsafe { libc::waitpid(child, &mut status, 0) } != child {
        return Err(io::Error::last_os_error().into());
    }
    require(
        status == 0,
        "a forked child did not get its copy of the heap",
    )?;
    require_same(black_box(&data), &pattern(LEN))?;
    require_seen_by_kernel(queue, &[&data])
}

/// The verdict is the status with which the process ends, while a kernel is queued and another
/// thread uses the heap.
pub(super) fn exit(queue: &Queue) -> Outcome {
    extern "C" fn use_the_heap() {
        black_box(pattern(1 << 20));
    }
    let (src, dst) = (managed_pattern(LARGE)?.leak(), vec![0; LARGE].leak());
    // SAFETY: the box is given only to a launch.
    let mut links = unsafe { Managed::new([link(src, dst)]) };
    let kernel = copy_kernel(queue)?;
    // SAFETY: the kernel takes a table of links, whose ends are never freed or touched again.
    unsafe {
        queue
            .launch(&kernel)
            .read_write_linked(&mut links)
            .run(grid(1))
    }?;
    thread::spawn(|| {
        for len in (1..100_000).cycle() {
            black_box(pattern(len));
        }
    });
    // SAFETY: the handler is a function of this program, which is never unloaded.
    require(unsafe { libc::atexit(use_the_heap) } == 0, "atexit failed")
}
