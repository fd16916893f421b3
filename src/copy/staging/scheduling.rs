//! What the workers ask of the kernel's scheduler: where they run, and for how long at a time.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::base::process::Affinity;
use crate::base::{cpu_time, lock};
use crate::driver::numa;
use crate::gpu::{Gpu, PerGpu};

/// Linux lets a waking thread take a busy core at once only if it asks for a shorter time slice than
/// the usual 2.8 ms. A copy of tens of megabytes fits in this one.
const TIME_SLICE: Duration = Duration::from_micros(1500);
/// A worker that has used this much of its slice begins no other piece in it.
const LONGEST_RUN: Duration = Duration::from_micros(1300);

/// For each GPU that has been served, the CPUs of its NUMA node, if they are known.
static NODES: Mutex<Vec<Option<Affinity>>> = Mutex::new(Vec::new());
/// The length of `NODES`.
static GPUS_SERVED: AtomicUsize = AtomicUsize::new(0);

/// Tells the workers that they serve `gpu`, which they cannot ask the driver about.
#[inline]
pub(super) fn serve(gpu: &'static Gpu) {
    static SERVED: PerGpu<()> = PerGpu::new();
    SERVED.get_or_init(gpu, || {
        let near = numa::cpus_near(gpu.ordinal());
        lock(&NODES).push(near);
        GPUS_SERVED.fetch_add(1, Relaxed);
    });
}

/// The CPUs of `process` that lie in `nodes`. It is all of them if a node is unknown, or if there would
/// be none for a caller beside so many `workers`.
fn choose_cpus(process: Affinity, nodes: &[Option<Affinity>], workers: usize) -> Affinity {
    let is_near = |cpu| nodes.iter().flatten().any(|node| node.has(cpu));
    let near = Affinity::of(|cpu| process.has(cpu) && is_near(cpu));
    match near.count() > workers && nodes.iter().all(Option::is_some) {
        true => near,
        false => process,
    }
}

/// One worker's dealings with the scheduler.
pub(super) struct Schedule {
    /// How many GPUs its CPUs were chosen for.
    gpus_served: usize,
    /// The CPU time that the thread had used when its slice began.
    used_before: Duration,
    /// The soonest that it can have used up the slice. It uses none while it waits for a disk.
    due: Instant,
}

impl Schedule {
    pub(super) fn of_this_thread() -> Self {
        shorten_time_slice();
        Self {
            gpus_served: 0,
            used_before: Duration::ZERO,
            due: Instant::now(),
        }
    }

    /// For each time that the thread, which is one of so many `workers`, has been woken.
    pub(super) fn resume(&mut self, workers: usize) {
        let served = GPUS_SERVED.load(Relaxed);
        if std::mem::replace(&mut self.gpus_served, served) != served
            && let Some(process) = Affinity::of_process()
        {
            let cpus = choose_cpus(process, &lock(&NODES), workers);
            cpus.apply_to_this_thread();
        }
        self.begin_slice();
    }

    fn begin_slice(&mut self) {
        (self.used_before, self.due) = (cpu_time(), Instant::now() + LONGEST_RUN);
    }

    /// For between two pieces. Where every core is busy, a thread that outruns its slice loses its core
    /// for milliseconds, and a copy would wait that long for the piece that it held. So it ends the slice
    /// itself, while it holds none. If nothing else wants the core, it goes on at once.
    pub(super) fn yield_if_due(&mut self, now: Instant) {
        if now < self.due {
            return;
        }
        match LONGEST_RUN.checked_sub(cpu_time() - self.used_before) {
            Some(left) => self.due = now + left,
            None => {
                std::thread::yield_now();
                self.begin_slice();
            }
        }
    }
}

pub(super) fn current_core() -> i32 {
    // SAFETY: the call has no preconditions.
    unsafe { libc::sched_getcpu() }
}

/// Kernels before 6.12 ignore this.
fn shorten_time_slice() {
    const SIZE: usize = size_of::<libc::sched_attr>();
    // SAFETY: all zeros are a valid `sched_attr`, and both calls are given its size.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, SIZE, 0) == 0
            && attributes.sched_policy == libc::SCHED_OTHER as u32
        {
            attributes.sched_runtime = TIME_SLICE.as_nanos() as u64;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;

    fn chosen(process: Range<usize>, nodes: &[Option<Range<usize>>]) -> Vec<usize> {
        let set = |cpus: &Range<usize>| Affinity::of(|cpu| cpus.contains(&cpu));
        let nodes = Vec::from_iter(nodes.iter().map(|node| node.as_ref().map(set)));
        let chosen = choose_cpus(set(&process), &nodes, 12);
        (0..64).filter(|&cpu| chosen.has(cpu)).collect()
    }

    #[test]
    fn workers_keep_to_the_nodes_of_their_gpus_within_the_process_s_cpus() {
        assert_eq!(chosen(0..64, &[Some(32..64)]), Vec::from_iter(32..64));
        assert_eq!(chosen(0..45, &[Some(32..64)]), Vec::from_iter(32..45));
        let two_gpus = [Some(0..8), Some(8..16)];
        assert_eq!(chosen(0..64, &two_gpus), Vec::from_iter(0..16));
    }

    #[test]
    fn workers_have_all_the_process_s_cpus_where_a_node_is_unknown_apart_or_too_small() {
        assert_eq!(chosen(0..64, &[Some(32..64), None]), Vec::from_iter(0..64));
        assert_eq!(chosen(0..32, &[Some(32..64)]), Vec::from_iter(0..32));
        assert_eq!(chosen(0..44, &[Some(32..64)]), Vec::from_iter(0..44));
    }
}
