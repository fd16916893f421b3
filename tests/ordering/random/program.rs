//! The steps that a program is made of.
//!
//! A program has three slots, each holding a buffer of words. All buffers have one length, so that
//! a new one is likely to get the memory of the one before.

use std::fmt;
use std::ops::Range;

use cuheap::Piece;

pub const SLOTS: usize = 3;
pub const THREADS: usize = 3;

/// A range of a buffer, in quarters.
pub type Part = Range<usize>;
pub const WHOLE: Part = 0..4;
pub const HALVES: [Part; 2] = [0..2, 2..4];

/// A stream, and the queue on it. The streams belong to three cudarc context objects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum On {
    /// From `Queue::open`, in cuheap's context object.
    Opened,
    Sibling,
    /// In a context object that has created no stream, and so records no events.
    Default,
    PerThread,
    /// In a context object that records events.
    Created,
    TrackedDefault,
    TrackedPerThread,
    /// Like `Created`, but each of cuheap's calls makes a queue on it and drops that again.
    Unwrapped,
}

impl On {
    pub const ALL: [Self; 8] = [
        Self::Opened,
        Self::Sibling,
        Self::Default,
        Self::PerThread,
        Self::Created,
        Self::TrackedDefault,
        Self::TrackedPerThread,
        Self::Unwrapped,
    ];

    pub fn is_per_thread(self) -> bool {
        matches!(self, Self::PerThread | Self::TrackedPerThread)
    }

    /// Whether it is the default stream, or one that CUDA orders with it.
    pub fn joins_default(self) -> bool {
        self.is_per_thread() || matches!(self, Self::Default | Self::TrackedDefault)
    }

    pub fn records_events(self) -> bool {
        !matches!(self, Self::Default | Self::PerThread)
    }

    /// The stream that owns a slice which cuheap makes here.
    pub fn owner_of_uploads(self) -> Self {
        match self {
            Self::Opened | Self::Sibling => Self::TrackedDefault,
            _ => self,
        }
    }
}

/// What a slot holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sort {
    Pinned,
    /// With the queue that made it.
    Device(On),
    /// With the stream that owns it.
    Slice(On),
}

/// One end of a copy.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum End {
    /// New values as a source, and a result to check as a destination.
    Vec,
    Slot(usize),
    /// The `Pinned` box in a slot, dereferenced to a plain slice.
    Bare(usize),
}

impl End {
    pub fn slot(self) -> Option<usize> {
        match self {
            Self::Vec => None,
            Self::Slot(slot) | Self::Bare(slot) => Some(slot),
        }
    }

    pub fn is_on_host(self, sorts: &[Sort]) -> bool {
        self.slot().is_none_or(|slot| sorts[slot] == Sort::Pinned)
    }
}

/// Who makes a new buffer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Maker {
    /// `upload` or `zeros`.
    Queue,
    /// `clone_htod`, `clone_dtod` or `alloc_zeros`.
    Cudarc,
    /// `Device::from_slice` or `Device::zeroed`.
    Device,
    /// `download_pinned` or `Pinned::zeroed`.
    Pinned,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Way {
    Blocking,
    /// The handle is dropped, or for a `Vec`, waited for when the program ends.
    Async,
    Scope,
    Pieces,
    Cudarc,
    /// `copy_from_slice`, between two ends on the host.
    Cpu,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Launcher {
    Queue,
    /// A queue whose kernel reaches pinned arguments across the link.
    InPlace,
    Cudarc,
}

/// What one thread does with its half of a slice. None of them waits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Half {
    Upload,
    Increment,
    Download,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Drops the buffer in a slot, and then makes a new one: a copy, or zeros.
    Replace {
        slot: usize,
        by: Maker,
        from: Option<End>,
    },
    IntoCudaSlice {
        slot: usize,
    },
    Copy {
        from: End,
        to: End,
        part: Part,
        way: Way,
    },
    /// A kernel adds another buffer, or else 1.
    Add {
        from: Option<usize>,
        to: usize,
        part: Part,
        by: Launcher,
    },
    /// cudarc's `memset_zeros`.
    Zero {
        slot: usize,
        part: Part,
    },
    /// Two threads work on the halves of a `split_at_mut` at once, the second on another stream.
    Split {
        slot: usize,
        halves: [Half; 2],
        other: On,
    },
}

#[derive(Clone, Debug)]
pub struct Step {
    pub thread: usize,
    pub on: On,
    /// Whether the stream is stalled first.
    pub busy: bool,
    pub action: Action,
}

/// A step's use of a buffer that exists before it.
#[derive(Clone, Debug)]
pub struct Use {
    pub slot: usize,
    pub part: Part,
    pub writes: bool,
    pub is_bare: bool,
}

impl Step {
    pub fn is_cudarc(&self) -> bool {
        match self.action {
            Action::Replace { by, .. } => by == Maker::Cudarc,
            Action::Copy { way, .. } => way == Way::Cudarc,
            Action::Add { by, .. } => by == Launcher::Cudarc,
            Action::Zero { .. } => true,
            Action::IntoCudaSlice { .. } | Action::Split { .. } => false,
        }
    }

    pub fn uses(&self) -> Vec<Use> {
        let (read, written, part) = match self.action.clone() {
            Action::Replace { from, .. } => (from, None, WHOLE),
            Action::IntoCudaSlice { slot } | Action::Split { slot, .. } => {
                (None, Some(End::Slot(slot)), WHOLE)
            }
            Action::Copy { from, to, part, .. } => (Some(from), Some(to), part),
            Action::Add { from, to, part, .. } => (from.map(End::Slot), Some(End::Slot(to)), part),
            Action::Zero { slot, part } => (None, Some(End::Slot(slot)), part),
        };
        let used = |(end, writes): (Option<End>, bool)| {
            Some(Use {
                slot: end?.slot()?,
                part: part.clone(),
                writes,
                is_bare: matches!(end, Some(End::Bare(_))),
            })
        };
        let ends = [(read, false), (written, true)];
        ends.into_iter().filter_map(used).collect()
    }

    /// Notes what the slots hold after this step.
    pub fn update(&self, sorts: &mut [Sort]) {
        match self.action {
            Action::Replace { slot, by, .. } => {
                sorts[slot] = match by {
                    Maker::Queue => Sort::Slice(self.on.owner_of_uploads()),
                    Maker::Cudarc => Sort::Slice(self.on),
                    Maker::Device => Sort::Device(self.on),
                    Maker::Pinned => Sort::Pinned,
                }
            }
            Action::IntoCudaSlice { slot } => {
                if let Sort::Device(home) = sorts[slot] {
                    sorts[slot] = Sort::Slice(home.owner_of_uploads());
                }
            }
            _ => {}
        }
    }
}

/// Its first steps fill the slots, and its last ones read them.
#[derive(Clone)]
pub struct Program {
    pub words: usize,
    /// Whether the simulator delays each stream operation at random.
    pub jitter: bool,
    pub steps: Vec<Step>,
}

/// One line for each step, so that a failure reads as a program.
impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} words, jitter {}", self.words, self.jitter)?;
        self.steps.iter().enumerate().try_for_each(|(index, step)| {
            let (thread, busy) = (step.thread, if step.busy { "busy " } else { "" });
            let Step { on, action, .. } = step;
            writeln!(f, "{index:3}: thread {thread}, {busy}{on:?}: {action:?}")
        })
    }
}

/// Where a part lies in a buffer of `words`.
pub fn words_of(part: &Part, words: usize) -> Range<usize> {
    part.start * words / 4..part.end * words / 4
}

/// The values that a step uploads. Steps near each other have different serial numbers, also across
/// programs, so what is left in reused memory never passes for them.
pub fn fresh_values(serial: u32, len: usize) -> Vec<u32> {
    let first = serial.wrapping_mul(0x9E37_79B9);
    (0..len as u32).map(|at| first.wrapping_add(at)).collect()
}

/// Sixteen pieces that cover `len` words. They change places, so that no two can be merged.
pub fn pieces(len: usize) -> Vec<Piece> {
    let len = len / 16;
    let piece = |index: usize| Piece {
        src: index * len,
        dst: (15 - index) * len,
        len,
    };
    (0..16).map(piece).collect()
}
