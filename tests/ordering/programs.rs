//! Random programs give what they would if each step ended before the next began.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use cuheap_support::kernels;

use crate::common::*;
use crate::random::Maker::{Cudarc, Device, Pinned, Queue};
use crate::random::On::*;
use crate::random::*;

/// Long enough for the next few steps to get ahead of the stream.
const STALL: Duration = Duration::from_millis(4);

/// The slots, in a world with no streams.
struct Model {
    words: usize,
    slots: [Vec<u32>; SLOTS],
}

impl Model {
    fn read(&self, end: End, part: &Part, serial: u32) -> Vec<u32> {
        let range = words_of(part, self.words);
        match end.slot() {
            Some(slot) => self.slots[slot][range].to_vec(),
            None => fresh_values(serial, range.len()),
        }
    }

    fn part(&mut self, slot: usize, part: &Part) -> &mut [u32] {
        &mut self.slots[slot][words_of(part, self.words)]
    }

    fn add(&mut self, from: Option<usize>, to: usize, part: &Part) {
        let addends = from.map(|from| self.part(from, part).to_vec());
        for (at, word) in self.part(to, part).iter_mut().enumerate() {
            *word = word.wrapping_add(addends.as_ref().map_or(1, |addends| addends[at]));
        }
    }

    /// Returns what the step must see.
    fn run(&mut self, action: &Action, serial: u32) -> Vec<Vec<u32>> {
        let mut seen = Vec::new();
        match action.clone() {
            Action::Replace { slot, from, .. } => {
                let copied = from.map(|from| self.read(from, &WHOLE, serial));
                self.slots[slot] = copied.unwrap_or_else(|| vec![0; self.words]);
            }
            Action::IntoCudaSlice { .. } => {}
            Action::Copy {
                from,
                to,
                part,
                way,
            } => {
                let mut values = self.read(from, &part, serial);
                if way == Way::Pieces {
                    let source = values.clone();
                    for piece in pieces(source.len()) {
                        let moved = &source[piece.src..][..piece.len];
                        values[piece.dst..][..piece.len].copy_from_slice(moved);
                    }
                }
                match to.slot() {
                    Some(slot) => self.part(slot, &part).copy_from_slice(&values),
                    None => seen.push(values),
                }
            }
            Action::Add { from, to, part, .. } => self.add(from, to, &part),
            Action::Zero { slot, part } => self.part(slot, &part).fill(0),
            Action::Split { slot, halves, .. } => {
                for (half, part) in halves.into_iter().zip(&HALVES) {
                    match half {
                        Half::Upload => {
                            let values = self.read(End::Vec, part, serial);
                            self.part(slot, part).copy_from_slice(&values);
                        }
                        Half::Increment => self.add(None, slot, part),
                        Half::Download => seen.push(self.part(slot, part).to_vec()),
                    }
                }
            }
        }
        seen
    }
}

fn compare_with_model(rig: &'static Rig, program: &Program) -> Result<(), String> {
    static SERIAL: AtomicU32 = AtomicU32::new(1);
    let mut model = Model {
        words: program.words,
        slots: [const { Vec::new() }; SLOTS],
    };
    // The model runs first, so that its time does not let the streams catch up.
    let plan = program.steps.iter().map(|step| {
        let serial = SERIAL.fetch_add(1, Relaxed);
        (step, serial, model.run(&step.action, serial))
    });
    let plan: Vec<_> = plan.collect();

    let machine = Machine::new(rig, program.words);
    let mut results: Vec<(usize, Seen, Vec<u32>)> = Vec::new();
    for (index, (step, serial, expected)) in plan.into_iter().enumerate() {
        let busy = step.busy;
        let seen = machine.run(step, serial, move |stream| {
            if busy {
                kernels::stall(stream, STALL);
            }
        });
        assert_eq!(seen.len(), expected.len());
        let pairs = seen.into_iter().zip(expected);
        results.extend(pairs.map(|(seen, expected)| (index, seen, expected)));
    }
    // Downloads that are still queued must outlast the drop of their sources.
    drop(machine);

    results.into_iter().try_for_each(|(index, seen, expected)| {
        let found = seen.wait();
        match found.iter().zip(&expected).position(|(a, b)| a != b) {
            None => Ok(()),
            Some(at) => Err(format!(
                "step {index} saw {:#010x} at word {at}, and not {:#010x}",
                found[at], expected[at]
            )),
        }
    })
}

#[track_caller]
fn check(variables: &[(&str, &str)], cases: u32, theme: Theme) {
    alone_with(variables, || {
        let rig = Rig::new(theme.unbound);
        search(rig, theme, cases, |program| {
            compare_with_model(rig, program)
        });
    });
}

/// Mostly small, since order does not depend on size. The others take the paths of larger copies.
const EVERYTHING: Theme = Theme {
    streams: &On::ALL,
    makers: &[Queue, Cudarc, Device, Pinned],
    words: &[64, 64, 64, 64, 20 << 10, 100 << 10],
    unbound: false,
};

const OPENED_BESIDE_DEFAULT: Theme = Theme {
    streams: &[Opened, Default, Opened, Default, Sibling, PerThread],
    makers: &[Queue, Queue, Device, Device, Cudarc],
    ..EVERYTHING
};

#[test]
fn opened_queues_beside_the_default_stream() {
    check(&[], 600, OPENED_BESIDE_DEFAULT);
}

#[test]
fn opened_queues_on_threads_that_have_no_context() {
    let theme = Theme {
        unbound: true,
        ..OPENED_BESIDE_DEFAULT
    };
    check(&[], 600, theme);
}

#[test]
fn slices_that_pass_between_per_thread_streams() {
    let theme = Theme {
        streams: &[PerThread, PerThread, TrackedPerThread, Default, Created],
        makers: &[Queue, Cudarc, Device],
        ..EVERYTHING
    };
    check(&[], 500, theme);
}

#[test]
fn slices_on_streams_that_record_events() {
    let theme = Theme {
        streams: &[Created, Unwrapped, Opened, Sibling, TrackedDefault],
        makers: &[Queue, Cudarc],
        ..EVERYTHING
    };
    check(&[], 600, theme);
}

#[test]
fn slices_that_only_their_events_order() {
    let theme = Theme {
        streams: &[Created, Unwrapped, Opened],
        makers: &[Cudarc, Queue],
        words: &[64],
        unbound: false,
    };
    check(&[], 600, theme);
}

#[test]
fn boxes_on_every_stream() {
    let theme = Theme {
        makers: &[Device, Pinned],
        ..EVERYTHING
    };
    check(&[], 500, theme);
}

#[test]
fn everything_on_every_stream() {
    check(&[], 500, EVERYTHING);
}

#[test]
fn vectors_on_a_pinned_heap() {
    let theme = Theme {
        words: &[100 << 10],
        ..EVERYTHING
    };
    check(&[("CUHEAP_POLICY", "pinned")], 100, theme);
}

#[test]
fn buffers_too_large_for_the_driver_to_take_at_once() {
    let theme = Theme {
        words: &[640 << 10],
        ..EVERYTHING
    };
    check(&[("CUHEAP_BUFFER_SIZE", "512K")], 40, theme);
}
