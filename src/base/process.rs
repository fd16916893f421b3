//! The start and the threads of this process, and the CPUs that it may run on.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::SeqCst};

use super::file::find_line;

/// A count that starts again from 0 in a forked child. The high half holds the process's id.
pub(super) struct PerProcess(AtomicU64);

impl PerProcess {
    pub const fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    fn count_in(word: u64) -> u32 {
        match (word >> 32) as u32 == std::process::id() {
            true => word as u32,
            false => 0,
        }
    }

    fn get(&self) -> u32 {
        Self::count_in(self.0.load(SeqCst))
    }

    /// Gives the count from before the change.
    pub fn change(&self, new: impl Fn(u32) -> u32) -> u32 {
        let id = u64::from(std::process::id()) << 32;
        let new = |word| Some(id | u64::from(new(Self::count_in(word))));
        let (Ok(old) | Err(old)) = self.0.fetch_update(SeqCst, SeqCst, new);
        Self::count_in(old)
    }
}

static BEGUN: PerProcess = PerProcess::new();
static ENDED: PerProcess = PerProcess::new();

/// Runs `body`, the whole life of one of cuheap's threads.
pub(super) fn as_our_thread(body: impl FnOnce()) {
    BEGUN.change(|count| count.wrapping_add(1));
    body();
    ENDED.change(|count| count.wrapping_add(1));
}

/// For a forked child, whose id is its parent's if each is the first in a namespace of ids.
pub(crate) fn forget_our_threads() {
    BEGUN.change(|_| 0);
    ENDED.change(|_| 0);
}

/// How many live threads are not cuheap's, if `/proc` says. One of cuheap's that is just starting or
/// ending may be counted too, so the number is never too low.
pub(crate) fn program_threads() -> Option<usize> {
    let begun = BEGUN.get();
    let (live, main) = find_line(c"/proc/self/stat", |line| {
        let mut fields = line.rsplit_once(") ")?.1.split(' ');
        // A main thread that has ended stays in the count, as a zombie.
        let main_has_ended = fields.next()? == "Z";
        let live = (fields.nth(16)?.parse::<usize>().ok()?).checked_sub(main_has_ended.into())?;
        Some((live, usize::from(!main_has_ended)))
    })?;
    let ours_throughout = begun.wrapping_sub(ENDED.get()).cast_signed().max(0);
    // At 0 the process is ended, so no miscount may give that while the main thread runs.
    Some(live.checked_sub(ours_throughout as usize)?.max(main))
}

/// Whether the program's `main` has yet to begin. Once this is false it stays so.
///
/// Nothing announces `main`. Before it come constructors, of which the program's own run before ours,
/// and then Rust's runtime. That allocates only while it sets up its report of stack overflows: after
/// it has given the thread a signal stack, and before it has set a handler for `SIGSEGV`.
pub(crate) fn is_before_main() -> bool {
    /// A program in another language may look like that for good, so only a few calls are believed.
    static CALLS_LEFT: AtomicU8 = AtomicU8::new(8);
    // SAFETY: all zeros are valid records, which the calls only write.
    let is_in_runtime = || unsafe {
        let (mut stack, mut action): (libc::stack_t, libc::sigaction) = std::mem::zeroed();
        libc::sigaltstack(std::ptr::null(), &mut stack) == 0
            && stack.ss_flags & libc::SS_DISABLE == 0
            && libc::sigaction(libc::SIGSEGV, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_DFL
    };
    let count = |left: u8| (left > 0).then(|| if is_in_runtime() { left - 1 } else { 0 });
    AT_START.get().is_none()
        || CALLS_LEFT.fetch_update(SeqCst, SeqCst, count).is_ok() && CALLS_LEFT.load(SeqCst) > 0
}

/// A set of CPUs.
#[derive(Clone, Copy)]
pub(crate) struct Affinity(libc::cpu_set_t);

static AT_START: OnceLock<Option<Affinity>> = OnceLock::new();

#[used]
#[unsafe(link_section = ".init_array")]
static NOTE_AFFINITY: extern "C" fn() = {
    extern "C" fn note() {
        let _ = AT_START.set(Affinity::of_main_thread());
    }
    note
};

impl Affinity {
    const CPUS: usize = libc::CPU_SETSIZE as usize;

    /// Linux keeps a set for each thread, and the main thread's stands for the process. One that
    /// has bound itself to a single CPU speaks only for itself, so the set that it started with holds.
    pub fn of_process() -> Option<Self> {
        let now = Self::of_main_thread();
        let at_start = AT_START.get().copied().flatten();
        now.filter(|set| set.count() > 1).or(at_start).or(now)
    }

    fn of_main_thread() -> Option<Self> {
        // SAFETY: an all-zero set is valid, and the call is given its size.
        unsafe {
            let mut set = std::mem::zeroed();
            let code = libc::sched_getaffinity(libc::getpid(), size_of_val(&set), &mut set);
            (code == 0).then_some(Self(set))
        }
    }

    pub fn count(&self) -> usize {
        // SAFETY: it only reads the set.
        unsafe { libc::CPU_COUNT(&self.0) as usize }
    }

    pub fn has(&self, cpu: usize) -> bool {
        // SAFETY: it only reads the set, within its size.
        cpu < Self::CPUS && unsafe { libc::CPU_ISSET(cpu, &self.0) }
    }

    /// The CPUs for which `holds` is true.
    pub fn of(holds: impl Fn(usize) -> bool) -> Self {
        // SAFETY: all zeros are the empty set, and each CPU is within its size.
        unsafe {
            let mut set = std::mem::zeroed();
            let cpus = (0..Self::CPUS).filter(|&cpu| holds(cpu));
            cpus.for_each(|cpu| libc::CPU_SET(cpu, &mut set));
            Self(set)
        }
    }

    pub fn apply_to_this_thread(&self) {
        // SAFETY: the call is given the set's size.
        unsafe { libc::sched_setaffinity(0, size_of_val(&self.0), &self.0) };
    }
}
