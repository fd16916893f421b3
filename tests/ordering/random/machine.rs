//! Runs the steps of a program on real buffers.

use std::ops::Range;
use std::sync::{Arc, Barrier, Mutex};
use std::time::Duration;

use cudarc::driver::{CudaEvent, CudaSlice, CudaStream, CudaView, CudaViewMut, PushKernelArg};
use cuheap::{
    Device, DeviceView, DeviceViewMut, Input, Output, Pinned, Queue, Transfer, View, ViewMut,
};
use cuheap_support::{kernels, on_simulator, sim};

use super::program::*;
use super::rig::Rig;
use crate::common::ONE_BLOCK;

enum Buffer {
    Pinned(Pinned<[u32]>),
    Device(Device<[u32]>),
    Slice(CudaSlice<u32>),
}

enum Src<'a> {
    Bare(&'a [u32]),
    Pinned(View<'a, u32>),
    Device(DeviceView<'a, u32>),
    Slice(CudaView<'a, u32>),
}

enum Dst<'a> {
    Bare(&'a mut [u32]),
    Pinned(ViewMut<'a, u32>),
    Device(DeviceViewMut<'a, u32>),
    Slice(CudaViewMut<'a, u32>),
}

/// Evaluates `$body` on the contents of whichever of the named variants `$value` is.
macro_rules! with {
    ($value:expr, $enum:ident::{$($variant:ident),+}($inner:ident) => $body:expr) => {
        match $value {
            $($enum::$variant($inner) => $body,)+
            #[allow(unreachable_patterns, reason = "some uses name every variant")]
            _ => unreachable!("`mend` lets no such step through"),
        }
    };
}

impl Buffer {
    fn src(&self, end: End, range: Range<usize>) -> Src<'_> {
        match (self, end) {
            (Self::Pinned(pinned), End::Bare(_)) => Src::Bare(&pinned[range]),
            (Self::Pinned(pinned), _) => Src::Pinned(pinned.view(range)),
            (Self::Device(device), _) => Src::Device(device.view(range)),
            (Self::Slice(slice), _) => Src::Slice(slice.slice(range)),
        }
    }

    fn dst(&mut self, end: End, range: Range<usize>) -> Dst<'_> {
        match (self, end) {
            (Self::Pinned(pinned), End::Bare(_)) => Dst::Bare(&mut pinned[range]),
            (Self::Pinned(pinned), _) => Dst::Pinned(pinned.view_mut(range)),
            (Self::Device(device), _) => Dst::Device(device.view_mut(range)),
            (Self::Slice(slice), _) => Dst::Slice(slice.slice_mut(range)),
        }
    }
}

/// What a step has copied to a `Vec`.
pub enum Seen {
    Now(Vec<u32>),
    Later(Transfer<Vec<u32>>),
}

impl Seen {
    pub fn wait(self) -> Vec<u32> {
        match self {
            Self::Now(values) => values,
            Self::Later(transfer) => transfer.wait().unwrap(),
        }
    }
}

/// A buffer, and for a cudarc slice, the end of cudarc's own latest work on it.
///
/// cudarc does not order all of its own calls: it records no events in some contexts, and forgets
/// the first of two readers. So each of its calls on a slice is made to follow the one before, as a
/// careful program would. That says nothing about cuheap's work, or about any work on a box.
struct Slot {
    buffer: Buffer,
    cudarc_done: Option<CudaEvent>,
}

impl Slot {
    fn follow_cudarc(&self, stream: &CudaStream) {
        if let Some(done) = &self.cudarc_done {
            stream.wait(done).unwrap();
        }
    }

    fn note_cudarc(&mut self, stream: &CudaStream) {
        if let Buffer::Slice(_) = self.buffer {
            self.cudarc_done = Some(stream.record_event(None).unwrap());
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        if let Buffer::Slice(slice) = &self.buffer {
            let owner = slice.stream();
            // cudarc frees with whatever context is current, and on this thread's stream.
            owner.context().bind_to_thread().unwrap();
            if owner.cu_stream() == owner.context().per_thread_stream().cu_stream() {
                self.follow_cudarc(owner);
            }
        }
    }
}

struct State {
    rig: &'static Rig,
    words: usize,
    slots: [Option<Slot>; SLOTS],
}

/// The buffers of one program, which pass from thread to thread.
pub struct Machine {
    rig: &'static Rig,
    state: Arc<Mutex<State>>,
}

impl Machine {
    pub fn new(rig: &'static Rig, words: usize) -> Self {
        let slots = Default::default();
        let state = Arc::new(Mutex::new(State { rig, words, slots }));
        Self { rig, state }
    }

    /// Runs a step on its thread, straight after `first`, which is given the step's stream.
    pub fn run(
        &self,
        step: &Step,
        serial: u32,
        first: impl FnOnce(&CudaStream) + Send + 'static,
    ) -> Vec<Seen> {
        let (rig, state, step) = (self.rig, self.state.clone(), step.clone());
        rig.on_thread(step.thread, move || {
            first(rig.stream(step.on));
            state.lock().unwrap().run(&step, serial)
        })
    }

    /// Downloads a part of a slot on the calling thread.
    pub fn download(&self, queue: &Queue, slot: usize, part: &Part) -> Option<Vec<u32>> {
        let state = self.state.lock().unwrap();
        let buffer = &state.slots[slot].as_ref()?.buffer;
        let src = buffer.src(End::Slot(slot), words_of(part, state.words));
        Some(with!(&src, Src::{Pinned, Device, Slice}(src) => queue.download(src)).unwrap())
    }
}

impl State {
    fn run(&mut self, step: &Step, serial: u32) -> Vec<Seen> {
        let stream = self.rig.stream(step.on);
        let mut by_cudarc = Vec::new();
        if step.is_cudarc() {
            by_cudarc.extend(step.uses().iter().map(|used| used.slot));
        }
        for &slot in &by_cudarc {
            self.slot(slot).follow_cudarc(stream);
        }
        let mut seen = Vec::new();
        match step.action.clone() {
            Action::Replace { slot, by, from } => {
                self.slots[slot] = None;
                self.slots[slot] = Some(Slot {
                    buffer: self.make(step.on, by, from, serial),
                    cudarc_done: None,
                });
                by_cudarc.extend(step.is_cudarc().then_some(slot));
            }
            Action::IntoCudaSlice { slot } => {
                self.rig.unbind();
                let buffer = &mut self.slot(slot).buffer;
                let boxed = std::mem::replace(buffer, Buffer::Pinned(Pinned::zeroed(0)));
                let slice = with!(boxed, Buffer::{Device}(boxed) => boxed.into_cuda_slice());
                *buffer = Buffer::Slice(slice.unwrap());
            }
            Action::Copy {
                from,
                to,
                part,
                way,
            } => seen.extend(self.copy(step.on, (from, to), &part, way, serial)),
            Action::Add { from, to, part, by } => self.add(step.on, (from, to), &part, by),
            Action::Zero { slot, part } => {
                let range = words_of(&part, self.words);
                let dst = &mut self.slot(slot).buffer.dst(End::Slot(slot), range);
                with!(dst, Dst::{Pinned, Device, Slice}(dst) => stream.memset_zeros(dst)).unwrap();
            }
            Action::Split {
                slot,
                halves,
                other,
            } => seen = self.split(slot, halves, [step.on, other], serial),
        }
        for slot in by_cudarc {
            self.slot(slot).note_cudarc(stream);
        }
        seen
    }

    fn slot(&mut self, slot: usize) -> &mut Slot {
        self.slots[slot].as_mut().expect("the slot has been filled")
    }

    /// The buffers of two different slots.
    fn pair(
        &mut self,
        from: Option<usize>,
        to: Option<usize>,
    ) -> (Option<&Buffer>, Option<&mut Buffer>) {
        let mut buffers = (self.slots.each_mut()).map(|slot| Some(&mut slot.as_mut()?.buffer));
        let mut take = |slot: Option<usize>| Some(buffers[slot?].take().expect("a filled slot"));
        (take(from).map(|buffer| &*buffer), take(to))
    }

    fn make(&mut self, on: On, by: Maker, from: Option<End>, serial: u32) -> Buffer {
        let (rig, words) = (self.rig, self.words);
        let stream = rig.stream(on);
        let Some(from) = from else {
            return match by {
                Maker::Queue => Buffer::Slice(rig.queue(on).zeros(words).unwrap()),
                Maker::Cudarc => Buffer::Slice(stream.alloc_zeros(words).unwrap()),
                Maker::Device => Buffer::Device(Device::zeroed(&rig.queue(on), words).unwrap()),
                Maker::Pinned => Buffer::Pinned(Pinned::zeroed(words)),
            };
        };
        let mut values = fresh_values(serial, words);
        let src = match self.pair(from.slot(), None).0 {
            Some(buffer) => buffer.src(from, 0..words),
            None => Src::Bare(&values),
        };
        let made = match (by, &src) {
            (Maker::Cudarc, Src::Bare(src)) => Buffer::Slice(stream.clone_htod(*src).unwrap()),
            (Maker::Cudarc, Src::Pinned(src)) => Buffer::Slice(stream.clone_htod(src).unwrap()),
            (Maker::Cudarc, _) => {
                let slice = with!(&src, Src::{Device, Slice}(src) => stream.clone_dtod(src));
                Buffer::Slice(slice.unwrap())
            }
            _ => {
                let queue = rig.queue(on);
                with!(&src, Src::{Bare, Pinned, Device, Slice}(src) => match by {
                    Maker::Device => Device::from_slice(&queue, src).map(Buffer::Device),
                    Maker::Pinned => queue.download_pinned(src).map(Buffer::Pinned),
                    _ => queue.upload(src).map(Buffer::Slice),
                })
                .unwrap()
            }
        };
        scribble(&mut values);
        made
    }

    fn copy(
        &mut self,
        on: On,
        (from, to): (End, End),
        part: &Part,
        way: Way,
        serial: u32,
    ) -> Option<Seen> {
        let (rig, range) = (self.rig, words_of(part, self.words));
        let len = range.len();
        // At most one end is a `Vec`.
        let mut values = fresh_values(serial, len);
        let (src, dst) = self.pair(from.slot(), to.slot());
        let src = src.map(|buffer| buffer.src(from, range.clone()));
        let dst = dst.map(|buffer| buffer.dst(to, range));
        match (src, dst) {
            (Some(src), Some(mut dst)) => copy(rig, on, way, (&src, &mut dst), len),
            (None, Some(mut dst)) if way == Way::Async => {
                let queue = rig.queue(on);
                let transfer = with!(&mut dst, Dst::{Pinned, Device, Slice}(dst) => {
                    queue.upload_async(values, dst)
                });
                drop(transfer.unwrap());
            }
            (None, Some(mut dst)) => {
                copy(rig, on, way, (&Src::Bare(&values), &mut dst), len);
                scribble(&mut values);
            }
            (Some(src), None) if way == Way::Async => {
                let queue = rig.queue(on);
                let transfer = with!(&src, Src::{Pinned, Device, Slice}(src) => {
                    queue.download_async(src, values)
                });
                return Some(Seen::Later(transfer.unwrap()));
            }
            (Some(src), None) => {
                copy(rig, on, way, (&src, &mut Dst::Bare(&mut values)), len);
                // The clone holds what had arrived when the call returned.
                return Some(Seen::Now(values.clone()));
            }
            (None, None) => unreachable!("`mend` lets no such step through"),
        }
        None
    }

    fn add(&mut self, on: On, (from, to): (Option<usize>, usize), part: &Part, by: Launcher) {
        let (rig, range) = (self.rig, words_of(part, self.words));
        let (stream, len) = (rig.stream(on), range.len() as u64);
        let (src, dst) = self.pair(from, Some(to));
        let dst = dst.expect("a launch writes a slot");
        let name = src.map_or("add_u32", |_| "accumulate_u32");
        let kernel = kernels::load(stream.context(), name);

        macro_rules! launch {
            ($enum:ident, $src:expr, $mut_enum:ident, $dst:expr) => {{
                let (src, dst) = ($src, $dst);
                if by == Launcher::Cudarc {
                    let mut launch = stream.launch_builder(&kernel);
                    launch.arg(&len);
                    match src {
                        Some(src) => with!(src, $enum::{Pinned, Device, Slice}(x) => launch.arg(x)),
                        None => launch.arg(&1u32),
                    };
                    with!(dst, $mut_enum::{Pinned, Device, Slice}(y) => launch.arg(y));
                    // SAFETY: both kernels take a length, a word or that many words, and as many
                    // words to add to.
                    unsafe { launch.launch(ONE_BLOCK) }.unwrap();
                } else {
                    let x = src.map(|src| with!(src, $enum::{Pinned, Device, Slice}(x) => x as _));
                    let y = with!(dst, $mut_enum::{Pinned, Device, Slice}(y) => y as _);
                    add_on_queue(&rig.queue(on), len, (x, y), by == Launcher::InPlace);
                }
            }};
        }
        // Boxes and views reach cudarc's launch builder by different code.
        if *part == WHOLE {
            launch!(Buffer, src, Buffer, dst);
        } else {
            let src = from.zip(src);
            let src = src.map(|(slot, buffer)| buffer.src(End::Slot(slot), range.clone()));
            launch!(Src, src.as_ref(), Dst, &mut dst.dst(End::Slot(to), range));
        }
    }

    fn split(&mut self, slot: usize, halves: [Half; 2], on: [On; 2], serial: u32) -> Vec<Seen> {
        let (rig, len) = (self.rig, self.words / 2);
        let buffer = &mut self.slot(slot).buffer;
        let (first, second) = with!(buffer, Buffer::{Slice}(slice) => slice.split_at_mut(len));
        let barrier = Barrier::new(2);
        let work = |index: usize, mut half: CudaViewMut<u32>| {
            let (queue, values) = (rig.queue(on[index]), fresh_values(serial, len));
            barrier.wait();
            match halves[index] {
                Half::Upload => drop(queue.upload_async(values, &mut half).unwrap()),
                Half::Increment => add_on_queue(&queue, len as u64, (None, &mut half), false),
                Half::Download => {
                    return Some(Seen::Later(queue.download_async(&half, values).unwrap()));
                }
            }
            None
        };
        let delay_calls = |micros| {
            if on_simulator() {
                sim::set_call_delay(Duration::from_micros(micros));
            }
        };
        delay_calls(150);
        let seen = std::thread::scope(|scope| {
            let second = scope.spawn(|| work(1, second));
            [work(0, first), second.join().unwrap()]
        });
        delay_calls(0);
        seen.into_iter().flatten().collect()
    }
}

/// Overwrites a source that a call has given back, so that a copy which still reads it goes wrong.
fn scribble(values: &mut [u32]) {
    values.fill(0xBAD0_BAD0);
    std::hint::black_box(values);
}

fn copy(rig: &Rig, on: On, way: Way, (src, dst): (&Src, &mut Dst), len: usize) {
    match way {
        Way::Cudarc => copy_by_cudarc(rig.stream(on), src, dst),
        Way::Cpu => with!(src, Src::{Bare, Pinned}(src) => {
            with!(dst, Dst::{Bare, Pinned}(dst) => dst.copy_from_slice(src));
        }),
        Way::Async => with!(src, Src::{Pinned, Device, Slice}(src) => {
            with!(dst, Dst::{Pinned, Device, Slice}(dst) => {
                drop(rig.queue(on).copy_async(src, dst).unwrap());
            });
        }),
        Way::Blocking | Way::Scope | Way::Pieces => {
            let queue = rig.queue(on);
            with!(src, Src::{Bare, Pinned, Device, Slice}(src) => {
                with!(dst, Dst::{Bare, Pinned, Device, Slice}(dst) => match way {
                    Way::Scope => queue.scope(|scope| scope.copy(src, dst).map(drop)),
                    Way::Pieces => queue.copy_pieces(src, dst, &pieces(len)),
                    _ => queue.copy(src, dst),
                })
            })
            .unwrap();
        }
    }
}

fn copy_by_cudarc(stream: &Arc<CudaStream>, src: &Src, dst: &mut Dst) {
    match (src, dst) {
        (Src::Bare(src), dst) => {
            with!(dst, Dst::{Device, Slice}(dst) => stream.memcpy_htod(*src, dst))
        }
        (Src::Pinned(src), dst) => {
            with!(dst, Dst::{Device, Slice}(dst) => stream.memcpy_htod(src, dst))
        }
        (src, dst) => with!(src, Src::{Device, Slice}(src) => match dst {
            Dst::Bare(dst) => stream.memcpy_dtoh(src, *dst),
            Dst::Pinned(dst) => stream.memcpy_dtoh(src, dst),
            Dst::Device(dst) => stream.memcpy_dtod(src, dst),
            Dst::Slice(dst) => stream.memcpy_dtod(src, dst),
        }),
    }
    .unwrap();
}

/// Adds `x`, or else 1, to `y`. Each has `len` words.
fn add_on_queue(
    queue: &Queue,
    len: u64,
    (x, y): (Option<&dyn Input>, &mut dyn Output),
    in_place: bool,
) {
    let kernel = kernels::load(queue.context(), x.map_or("add_u32", |_| "accumulate_u32"));
    let mut launch = queue.launch(&kernel);
    launch.arg(len);
    match x {
        Some(x) if in_place => launch.read(x).in_place(),
        Some(x) => launch.read(x),
        None => launch.arg(1u32),
    };
    launch.read_write(y);
    if in_place {
        launch.in_place();
    }
    // SAFETY: both kernels take a length, a word or that many words, and as many words to add to.
    unsafe { launch.run(ONE_BLOCK) }.unwrap();
}
