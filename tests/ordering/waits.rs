//! In random programs, no call waits for work that it does not name.
//!
//! A busy stream is held by a gate. [`Held`] works out all that may be stuck behind it. Before a
//! step that may wait for any of that, the gate is opened. Every other step must return with the
//! gate still shut.

use std::cell::Cell;
use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use cuheap::Queue;
use cuheap_support::{Gate, kernels, on_simulator, sim, skip};

use crate::common::*;
use crate::random::*;
use crate::setup::MANY_HARDWARE_QUEUES;

/// A quarter of a buffer.
#[derive(Clone, Copy, Default)]
struct Quarter {
    /// Whether held work may read or write it.
    read: bool,
    written: bool,
    /// cudarc's launch builder does not show its stream. Where it records no events either, later
    /// uses of a box follow the default stream as it is then.
    follows_default: bool,
}

/// The work that may be held up by the gate.
#[derive(Clone)]
struct Held {
    /// `On::Default` stands for all streams that CUDA orders with it.
    streams: HashSet<On>,
    sorts: [Sort; SLOTS],
    slots: [[Quarter; 4]; SLOTS],
}

fn key(on: On) -> On {
    if on.joins_default() { On::Default } else { on }
}

/// Whether work on a slice of `owner` follows and rejoins the default stream.
fn is_ordered_by_default(owner: On) -> bool {
    owner.joins_default() || matches!(owner, On::Opened | On::Sibling)
}

impl Held {
    fn new() -> Self {
        Self {
            streams: HashSet::new(),
            sorts: [Sort::Pinned; SLOTS],
            slots: Default::default(),
        }
    }

    fn hold(&mut self, on: On) {
        self.streams.insert(key(on));
    }

    fn holds(&self, on: On) -> bool {
        self.streams.contains(&key(on))
    }

    fn open_gate(&mut self) {
        self.streams.clear();
        for quarter in self.slots.as_flattened_mut() {
            (quarter.read, quarter.written) = (false, false);
        }
    }

    fn has_held_work(&self, slot: usize) -> bool {
        self.slots[slot].iter().any(|it| it.read || it.written)
    }

    fn conflicts(&self, slot: usize, part: Part, writes: bool) -> bool {
        let default = self.holds(On::Default);
        match self.sorts[slot] {
            // A slice is one unit, and a queued read of it counts as a write.
            Sort::Slice(owner) => {
                self.has_held_work(slot) || (is_ordered_by_default(owner) && default)
            }
            _ => (self.slots[slot][part].iter())
                .any(|it| it.written || (it.read && writes) || (it.follows_default && default)),
        }
    }

    /// Whether the host may wait in `step` before it queues anything, to get at a box.
    fn waits_for_box(&self, step: &Step, used: &Use) -> bool {
        let part = match step.action {
            _ if used.is_bare => WHOLE,
            Action::Copy { way: Way::Cpu, .. } => used.part.clone(),
            Action::Add {
                by: Launcher::Cudarc,
                ..
            } if !matches!(self.sorts[used.slot], Sort::Slice(_)) => used.part.clone(),
            _ => return false,
        };
        self.conflicts(used.slot, part, used.writes)
    }

    /// Whether the host may wait in `step` for the work that it queues.
    fn waits_for_own_work(&self, step: &Step) -> bool {
        // cuheap may copy straight from a bare slice that is pinned, and nothing else guards that.
        let borrows = |from| matches!(from, End::Bare(_)) && !step.is_cudarc();
        match step.action {
            Action::Replace { by, from, .. } => {
                from.is_some_and(|from| by == Maker::Pinned || borrows(from))
            }
            Action::Copy { from, to, way, .. } => match way {
                Way::Blocking => to.is_on_host(&self.sorts) || borrows(from),
                Way::Cudarc => !matches!(to, End::Slot(_)),
                Way::Scope | Way::Pieces => true,
                Way::Async | Way::Cpu => false,
            },
            _ => false,
        }
    }

    /// The streams that `step` queues work on.
    fn streams_of(&self, step: &Step) -> Vec<On> {
        match step.action {
            Action::Copy { way: Way::Cpu, .. } => vec![],
            Action::Replace { by, from, .. } if (by, from) == (Maker::Pinned, None) => vec![],
            Action::IntoCudaSlice { slot } => match self.sorts[slot] {
                Sort::Device(home) => vec![home, home.owner_of_uploads()],
                _ => unreachable!("only a `Device` box becomes a slice"),
            },
            Action::Split { other, .. } => vec![step.on, other],
            _ => vec![step.on],
        }
    }

    /// Notes the work of `step`, and returns whether its call may wait for the gate.
    fn run(&mut self, step: &Step) -> bool {
        let mut sorts_after = self.sorts;
        step.update(&mut sorts_after);
        let mut made = None;
        if let Action::Replace { slot, .. } = step.action {
            // cudarc puts the free of a slice on its owner, behind the slice's work.
            if let (Sort::Slice(owner), true) = (self.sorts[slot], self.has_held_work(slot)) {
                self.hold(owner);
            }
            made = Some(slot);
        }
        let on_default = |sort| matches!(sort, Sort::Slice(owner) if is_ordered_by_default(owner));
        let makes_default_slice = made.is_some_and(|slot| on_default(sorts_after[slot]));

        let (uses, streams) = (step.uses(), self.streams_of(step));
        let for_data = (uses.iter()).any(|it| self.conflicts(it.slot, it.part.clone(), it.writes));
        let stuck = for_data
            || streams.iter().any(|&on| self.holds(on))
            || (makes_default_slice && self.holds(On::Default));
        let may_wait = uses.iter().any(|used| self.waits_for_box(step, used))
            || (stuck && self.waits_for_own_work(step));

        if stuck {
            streams.into_iter().for_each(|on| self.hold(on));
        }
        // A busy queue alone is no reason for a new slice to hold the default stream back.
        if (makes_default_slice && for_data)
            || (stuck && uses.iter().any(|used| on_default(self.sorts[used.slot])))
        {
            self.hold(On::Default);
        }
        let by_builder = step.is_cudarc() && matches!(step.action, Action::Add { .. });
        for used in uses {
            for quarter in &mut self.slots[used.slot][used.part] {
                quarter.read |= stuck;
                quarter.written |= stuck && used.writes;
                quarter.follows_default |= by_builder && step.on.joins_default();
            }
        }
        if let Some(slot) = made {
            let quarter = Quarter {
                written: stuck,
                ..Quarter::default()
            };
            self.slots[slot] = [quarter; 4];
        }
        self.sorts = sorts_after;
        may_wait
    }
}

/// compute-sanitizer adds waits of its own, so under it the programs run for its checks alone.
fn is_sanitized() -> bool {
    std::env::var_os("NV_SANITIZER_INJECTION_PORT_BASE").is_some()
}

/// One program under way.
struct Run<'a> {
    rig: &'static Rig,
    machine: Machine,
    /// A queue that no step uses.
    probe: &'a Queue,
    gate: Arc<Gate>,
    patience: Duration,
    held: Held,
}

impl Run<'_> {
    fn require_shut(&self, what: impl FnOnce() -> String) -> Result<(), String> {
        let waited = || format!("{} waited for work that it does not name", what());
        (self.gate.is_shut() || is_sanitized())
            .then_some(())
            .ok_or_else(waited)
    }

    /// A needless wait that was queued shows only when the host waits for what lies behind it. So
    /// before the gate opens, this waits for all that should be free.
    fn probe_and_open(&mut self, before: usize) -> Result<(), String> {
        if self.held.streams.is_empty() {
            return Ok(());
        }
        for on in On::ALL.into_iter().filter(|&on| !self.held.holds(on)) {
            self.rig.stream(on).synchronize().unwrap();
            self.require_shut(|| format!("before step {before}, the stream {on:?}"))?;
        }
        for (slot, at) in (0..SLOTS).flat_map(|slot| WHOLE.map(move |at| (slot, at))) {
            if !self.held.conflicts(slot, at..at + 1, false) {
                self.machine.download(self.probe, slot, &(at..at + 1));
                self.require_shut(|| format!("before step {before}, a download of slot {slot}"))?;
            }
        }
        self.gate = Arc::new(Gate::new(self.probe.context(), self.patience));
        self.held.open_gate();
        Ok(())
    }

    /// Returns how many steps ran beside held work.
    fn all(&mut self, steps: &[Step]) -> Result<usize, String> {
        let (mut beside_held_work, mut downloads) = (0, Vec::new());
        for (index, step) in steps.iter().enumerate() {
            if self.held.clone().run(step) {
                self.probe_and_open(index)?;
            }
            // A step that waits for its own stream cannot have that stream held.
            let mut with_gate = self.held.clone();
            with_gate.hold(step.on);
            let gate = (step.busy && !with_gate.run(step)).then(|| {
                self.held.hold(step.on);
                self.gate.clone()
            });
            beside_held_work += usize::from(!self.held.streams.is_empty());
            self.held.run(step);
            downloads.extend(self.machine.run(step, 0, |stream| {
                gate.into_iter().for_each(|gate| gate.hold(stream));
            }));
            self.require_shut(|| format!("step {index}"))?;
        }
        self.probe_and_open(steps.len())?;
        Ok(beside_held_work)
    }
}

/// Whether cudarc's own work on each stream gets past a gate on any other. It does not where streams
/// share a hardware queue, or a tool runs one kernel at a time.
fn streams_are_independent(rig: &Rig, probe: &Queue) -> bool {
    let mut streams = vec![probe.stream()];
    let distinct = On::ALL.into_iter().filter(|&on| key(on) == on);
    streams.extend(distinct.map(|on| rig.stream(on)));
    let exercise = |stream: &Arc<_>| {
        kernels::stall(stream, BRIEF / 1000);
        let zeros = stream.alloc_zeros::<u32>(64).unwrap();
        let copy = stream.clone_dtod(&zeros).unwrap();
        assert_all(&stream.clone_dtoh(&copy).unwrap(), 0);
    };
    // The driver may load kernels of its own at their first use, which waits.
    streams.iter().copied().for_each(exercise);
    streams.iter().all(|&held| {
        let gate = Gate::on(held);
        let others = streams.iter().copied().filter(|&other| other != held);
        others.for_each(exercise);
        gate.is_shut()
    })
}

#[track_caller]
fn check(cases: u32, streams: &'static [On], makers: &'static [Maker]) {
    alone_with(&[MANY_HARDWARE_QUEUES], || {
        let theme = Theme {
            streams,
            makers,
            // A real driver's buffer for pageable uploads fills up, and then cudarc's calls wait.
            words: scaled(&[64, 4 << 10], &[64, 64, 20 << 10, 100 << 10]),
            unbound: false,
        };
        let (rig, probe) = (Rig::new(false), queue());
        let (beside_held_work, patience) = (Cell::new(0), Cell::new(Gate::PATIENCE));
        if is_sanitized() {
            skip("the check of waits, since compute-sanitizer adds its own");
            patience.set(BRIEF);
        } else if !streams_are_independent(rig, &probe) {
            assert!(!on_simulator());
            return skip("a kernel on one stream holds up the others here");
        }
        let whole_gpu_waits = || on_simulator().then(|| sim::calls("cuCtxSynchronize"));
        search(rig, theme, cases, |program| {
            let before = whole_gpu_waits();
            let mut run = Run {
                rig,
                machine: Machine::new(rig, program.words),
                probe: &probe,
                gate: Arc::new(Gate::new(probe.context(), patience.get())),
                patience: patience.get(),
                held: Held::new(),
            };
            // Shrinking fails many times, and each failure lasts as long as a gate's patience.
            let count = (run.all(&program.steps)).inspect_err(|_| patience.set(LONG / 4))?;
            beside_held_work.update(|total| total + count);
            match whole_gpu_waits() == before {
                true => Ok(()),
                false => Err("a call waited for the whole GPU".into()),
            }
        });
        assert!(beside_held_work.get() > 0, "no program held a stream");
    });
}

#[test]
fn slices_on_every_stream() {
    check(200, &On::ALL, &[Maker::Queue, Maker::Cudarc]);
}

#[test]
fn slices_of_opened_queues() {
    let streams = &[On::Opened, On::Sibling, On::Created];
    check(200, streams, &[Maker::Queue, Maker::Device]);
}

#[test]
fn boxes_on_every_stream() {
    check(200, &On::ALL, &[Maker::Device, Maker::Pinned]);
}

#[test]
fn everything_on_every_stream() {
    use Maker::*;
    check(200, &On::ALL, &[Queue, Cudarc, Device, Pinned]);
}
