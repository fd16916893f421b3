//! Strategies for programs.
//!
//! Steps are drawn independently, so that proptest can take any of them out. `mend` then turns each
//! into one that fits what the slots hold at that point.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::{bool::weighted, option};

use super::program::*;

/// A fault needs a few particular steps on one buffer. A theme makes that likely by leaving out the
/// streams and buffers that have no part in it.
#[derive(Clone, Copy)]
pub struct Theme {
    /// Each program uses three of these. One that is listed twice comes up more often.
    pub streams: &'static [On],
    pub makers: &'static [Maker],
    pub words: &'static [usize],
    /// Whether threads have no current context when they call cuheap, as if only others used cudarc.
    pub unbound: bool,
}

fn slot() -> impl Strategy<Value = usize> {
    select(&[0, 0, 0, 1, 1, 2][..])
}

fn part() -> impl Strategy<Value = Part> {
    let some = (0..4usize, 1..4usize).prop_map(|(start, len)| start..(start + len).min(4));
    prop_oneof![2 => Just(WHOLE), 1 => some]
}

fn end() -> impl Strategy<Value = End> {
    prop_oneof![
        3 => Just(End::Vec),
        5 => slot().prop_map(End::Slot),
        1 => slot().prop_map(End::Bare),
    ]
}

fn way() -> impl Strategy<Value = Way> {
    prop_oneof![
        2 => Just(Way::Blocking),
        4 => Just(Way::Async),
        4 => Just(Way::Cudarc),
        1 => select(&[Way::Scope, Way::Pieces][..]),
    ]
}

fn split(slot: impl Strategy<Value = usize>, theme: Theme) -> impl Strategy<Value = Action> {
    let half = || select(&[Half::Upload, Half::Increment, Half::Download][..]);
    (slot, [half(), half()], select(theme.streams)).prop_map(|(slot, halves, other)| {
        Action::Split {
            slot,
            halves,
            other,
        }
    })
}

fn action(theme: Theme) -> impl Strategy<Value = Action> {
    use Launcher::*;
    let source = prop_oneof![2 => Just(Some(End::Vec)), 1 => option::of(end())];
    let launcher = select(&[Cudarc, Cudarc, Cudarc, Queue, InPlace][..]);
    prop_oneof![
        9 => (end(), end(), part(), way())
            .prop_map(|(from, to, part, way)| Action::Copy { from, to, part, way }),
        4 => (option::of(slot()), slot(), part(), launcher)
            .prop_map(|(from, to, part, by)| Action::Add { from, to, part, by }),
        1 => (slot(), part()).prop_map(|(slot, part)| Action::Zero { slot, part }),
        4 => (slot(), select(theme.makers), source)
            .prop_map(|(slot, by, from)| Action::Replace { slot, by, from }),
        2 => slot().prop_map(|slot| Action::IntoCudaSlice { slot }),
        1 => split(slot(), theme),
    ]
}

/// A step's thread, which of the program's three streams it is on, and whether that is busy.
type Place = (usize, usize, bool);

fn place(busy: f64) -> impl Strategy<Value = Place> {
    (0..THREADS, 0..3usize, weighted(busy))
}

/// Puts a new buffer in the first slot, and sometimes hands it to cudarc if it is a `Device` box.
fn renewal(theme: Theme) -> impl Strategy<Value = Vec<(Place, Action)>> {
    let (slot, from) = (0, Some(End::Vec));
    (place(0.0), select(theme.makers), any::<bool>()).prop_map(move |(place, by, hand_over)| {
        let mut steps = vec![(place, Action::Replace { slot, by, from })];
        steps.extend(hand_over.then_some((place, Action::IntoCudaSlice { slot })));
        steps
    })
}

/// A use of all of the first slot, which seldom makes the host wait.
fn touch(theme: Theme) -> impl Strategy<Value = Action> {
    let copy = |from, to, way| Action::Copy {
        from,
        to,
        part: WHOLE,
        way,
    };
    let way = || {
        select(
            &[
                Way::Cudarc,
                Way::Async,
                Way::Cudarc,
                Way::Async,
                Way::Blocking,
            ][..],
        )
    };
    let other = || select(&[End::Slot(1), End::Slot(2), End::Vec][..]);
    let first = || select(&[End::Slot(0), End::Slot(0), End::Bare(0)][..]);
    let (slot, from) = (0, Some(End::Vec));
    prop_oneof![
        5 => (first(), other(), way()).prop_map(move |(from, to, way)| copy(from, to, way)),
        4 => (other(), first(), way()).prop_map(move |(from, to, way)| copy(from, to, way)),
        1 => Just(Action::Zero { slot, part: WHOLE }),
        2 => select(theme.makers).prop_map(move |by| Action::Replace { slot, by, from }),
        2 => split(Just(slot), theme),
    ]
}

/// A use of the first slot on a busy stream, and a few more that would overtake it if they could.
/// Most faults of order have this shape, and independent steps seldom fall into it.
fn race(theme: Theme) -> impl Strategy<Value = Vec<(Place, Action)>> {
    let chasers = vec((place(0.0), touch(theme)), 1..4);
    let parts = (
        option::of(renewal(theme)),
        place(0.0),
        touch(theme),
        chasers,
    );
    parts.prop_map(|(renewal, (thread, stream, _), first, chasers)| {
        let mut steps = renewal.unwrap_or_default();
        steps.push(((thread, stream, true), first));
        steps.extend(chasers);
        steps
    })
}

/// A new buffer in the first slot, which is dropped while cudarc's copy of it waits on a busy stream.
/// Any call of cuheap's in between would order the free, so a race seldom tests it.
fn early_drop(theme: Theme) -> impl Strategy<Value = Vec<(Place, Action)>> {
    let parts = (renewal(theme), place(1.0), any::<bool>(), renewal(theme));
    parts.prop_map(|(first, place, writes, second)| {
        let copy = Action::Copy {
            from: End::Slot(usize::from(writes)),
            to: End::Slot(usize::from(!writes)),
            part: WHOLE,
            way: Way::Cudarc,
        };
        [first, vec![(place, copy)], second].concat()
    })
}

impl Theme {
    pub fn programs(self) -> impl Strategy<Value = Program> {
        let opening = [0, 1, 2].map(|slot| {
            let fill = move |by| Action::Replace {
                slot,
                by,
                from: Some(End::Vec),
            };
            (place(0.1), select(self.makers).prop_map(fill))
        });
        let closing = [0, 1, 2].map(|slot| {
            let read = move |way| Action::Copy {
                from: End::Slot(slot),
                to: End::Vec,
                part: WHOLE,
                way,
            };
            (place(0.0), way().prop_map(read))
        });
        let single = (place(0.35), action(self)).prop_map(|step| vec![step]);
        let group = prop_oneof![6 => single, 3 => race(self), 1 => early_drop(self)];
        let body = vec(group, 0..12);
        let streams = Just(self.streams.to_vec()).prop_shuffle();
        let shape = (streams, select(self.words), any::<bool>());
        (body, opening, closing, shape).prop_map(|(body, opening, closing, shape)| {
            let (streams, words, jitter) = shape;
            let drawn = opening.into_iter().chain(body.concat()).chain(closing);
            let steps = drawn.map(|((thread, stream, busy), action)| Step {
                thread,
                on: streams[stream],
                busy,
                action,
            });
            let steps = mend_all(steps);
            Program {
                words,
                jitter,
                steps,
            }
        })
    }
}

impl Program {
    /// The same program with one step fewer. The first `SLOTS` steps must stay.
    pub fn without(&self, index: usize) -> Self {
        let mut steps = self.steps.clone();
        steps.remove(index);
        Self {
            steps: mend_all(steps),
            ..*self
        }
    }
}

fn mend_all(steps: impl IntoIterator<Item = Step>) -> Vec<Step> {
    let mut sorts = [Sort::Pinned; SLOTS];
    let mended = |step| mend(step, &sorts).inspect(|step| step.update(&mut sorts));
    steps.into_iter().filter_map(mended).collect()
}

/// Whether cudarc alone would free a slice of `owner` after its own work `on` a stream. It can tell
/// by events, or CUDA can by the default stream.
fn cudarc_orders(owner: On, on: On) -> bool {
    (owner.records_events() && on.records_events()) || (owner.joins_default() && on.joins_default())
}

/// The nearest step that compiles and uses cudarc rightly, if there is one.
fn mend(mut step: Step, sorts: &[Sort]) -> Option<Step> {
    if let Action::Copy { from, to, .. } = &mut step.action
        && from.slot() == to.slot()
    {
        *to = from.slot().map_or(End::Slot(0), |_| End::Vec);
    }
    let cudarc_may = step.uses().iter().all(|used| match sorts[used.slot] {
        Sort::Slice(owner) => cudarc_orders(owner, step.on),
        _ => true,
    });
    let typed = |end| match end {
        End::Bare(slot) if sorts[slot] != Sort::Pinned => End::Slot(slot),
        _ => end,
    };
    match &mut step.action {
        Action::Replace { slot, by, from } => {
            *from = from.map(|end| match end.slot() == Some(*slot) {
                true => End::Vec,
                false => typed(end),
            });
            if *by == Maker::Cudarc && !cudarc_may {
                *by = Maker::Queue;
            }
        }
        Action::IntoCudaSlice { slot } => matches!(sorts[*slot], Sort::Device(_)).then_some(())?,
        Action::Copy { from, to, way, .. } => {
            (*from, *to) = (typed(*from), typed(*to));
            if matches!(way, Way::Cudarc | Way::Cpu) {
                *way = match from.is_on_host(sorts) && to.is_on_host(sorts) {
                    true => Way::Cpu,
                    false if cudarc_may => Way::Cudarc,
                    false => Way::Async,
                };
            }
            if *way == Way::Async && matches!((from, to), (End::Bare(_), _) | (_, End::Bare(_))) {
                *way = Way::Scope;
            }
        }
        Action::Add { from, to, by, .. } => {
            from.take_if(|from| from == to);
            if *by == Launcher::Cudarc && !cudarc_may {
                *by = Launcher::Queue;
            }
        }
        Action::Zero { .. } => cudarc_may.then_some(())?,
        Action::Split { slot, other, .. } => {
            matches!(sorts[*slot], Sort::Slice(_)).then_some(())?;
            // The second thread ends with the step, and a driver can hang if it has work then.
            if other.is_per_thread() {
                *other = On::Opened;
            }
        }
    }
    Some(step)
}
