//! What a view's `copy_async` costs its caller while many copies of the same box are outstanding.
//!
//! The driver's queues are finite, and a call that finds them full spins until there is room. To
//! keep that out of the figure, the copies are spread over many streams and held behind a gate, and
//! a round counts only if the driver took them all with the gate shut. If it cannot hold so many,
//! the oldest are let through first, unknown to cuheap, and the row says how many were held.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use cuheap::cudarc::driver::{CudaContext, result};
use cuheap::{Pinned, Queue};
use cuheap_support::on_simulator;

use super::{WAYS, Way};
use crate::gpu::{By, Gpu, HostBuffer, Store, randomize};
use crate::harness::timing::median;
use crate::harness::{Row, Target, Unit, Worker};

/// As many as the driver can give a hardware queue each.
pub const QUEUES: usize = 32;
/// The bytes of a view.
const VIEW: usize = 256;
/// The calls that are timed, after the outstanding ones.
const TIMED: usize = 128;
const ROUNDS: usize = 3;

pub fn measure(worker: &Worker, gpu: &Gpu) {
    for count in [512, 32_768] {
        for way in WAYS {
            worker.case(&format!("{count} outstanding, {way}"), |name| {
                let count = if on_simulator() {
                    count.min(1024)
                } else {
                    count
                };
                Copies::new(gpu, way, count)?.row(name)
            });
        }
    }
}

/// Uploads of one view after another of a `Pinned` box.
struct Copies<'a> {
    gpu: &'a Gpu,
    queues: Vec<Queue>,
    host: Pinned<[u8]>,
    device: Store,
    outstanding: usize,
    /// How many of those are behind the gate.
    held: usize,
}

impl<'a> Copies<'a> {
    fn new(gpu: &'a Gpu, way: Way, outstanding: usize) -> Result<Self> {
        // Its own context, so that the default stream that checks results records no events.
        let context = CudaContext::new(0)?;
        let queue = |_| match way.by {
            By::Opened => Ok(gpu.queue.sibling()?),
            _ => Ok(Queue::from(context.new_stream()?)),
        };
        let queues = (0..QUEUES).map(queue).collect::<Result<Vec<_>>>()?;
        let len = (outstanding + TIMED) * VIEW;
        Ok(Self {
            gpu,
            host: gpu.pinned(len)?,
            device: Store::new(gpu, &queues[0], way.place, len)?,
            queues,
            outstanding,
            held: outstanding,
        })
    }

    fn row(&mut self, name: &str) -> Result<[Row; 1]> {
        let mut times = Vec::new();
        while times.len() < ROUNDS {
            if let Some(ours) = self.round(false)?
                && let Some(driver) = self.round(true)?
            {
                times.push([ours, driver]);
            } else {
                times.clear();
            }
        }
        let [ours, driver] = [0, 1].map(|side| median(times.iter().map(|pair| pair[side])));
        let name = match self.held < self.outstanding {
            true => format!("{name} (only {} held)", self.held),
            false => name.into(),
        };
        let peer = ("cuMemcpyHtoDAsync", driver);
        Ok([Row::new(
            name,
            Unit::Seconds,
            ours,
            peer,
            Target::Under(5e-6),
        )])
    }

    /// The mean seconds of a timed call, by cuheap or by the `bare` driver. If a call had to wait,
    /// it gives `None` and lowers `held`.
    fn round(&mut self, bare: bool) -> Result<Option<f64>> {
        randomize(&mut self.host);
        let (first_held, end) = (self.outstanding - self.held, self.outstanding + TIMED);
        self.queue(0..first_held, bare, &Gate::default())?;
        self.drain()?;

        let gate = Gate::shut(&self.queues)?;
        let seconds = (|| {
            self.queue(first_held..self.outstanding, bare, &gate)?;
            self.queue(self.outstanding..end, bare, &gate)
        })();
        let gave_way = gate.is_open.swap(true, SeqCst);
        self.drain()?;
        let seconds = seconds?.as_secs_f64();
        if gave_way {
            self.held = (gate.calls.load(SeqCst) * 3 / 4).saturating_sub(TIMED);
            ensure!(self.held > 0, "the calls wait for the stream");
            return Ok(None);
        }
        self.gpu
            .check(self.device.bytes(0..end * VIEW), &self.host[..])?;
        Ok(Some(seconds / TIMED as f64))
    }

    /// Queues the copies of these views, or stops once `gate` has given way. It returns the time of
    /// the calls. The caller must [`drain`](Self::drain) before it touches either end.
    fn queue(&mut self, views: Range<usize>, bare: bool, gate: &Gate) -> Result<Duration> {
        let Self {
            queues,
            host,
            device,
            ..
        } = self;
        queues[0].context().bind_to_thread()?;
        // Both may wait for queued copies of cuheap's, and there are none in a bare round.
        let bare_ends = bare.then(|| (host.for_driver(), device.address(queues[0].stream())));
        let start = Instant::now();
        for view in views.take_while(|_| gate.note_call()) {
            let (queue, part) = (&queues[view % QUEUES], view * VIEW..(view + 1) * VIEW);
            match (bare_ends, &mut *device) {
                // SAFETY: the part lies within both ends, and nothing else uses them until `drain`.
                (Some((src, dst)), _) => unsafe {
                    let stream = queue.stream().cu_stream();
                    result::memcpy_htod_async(dst + part.start as u64, &src[part], stream)?;
                },
                (None, Store::Device(slice)) => {
                    drop(queue.copy_async(&host.view(part.clone()), &mut slice.slice_mut(part))?);
                }
                (None, Store::DeviceBox(boxed)) => {
                    drop(queue.copy_async(&host.view(part.clone()), &mut boxed.view_mut(part))?);
                }
                _ => unreachable!("it is a device store"),
            }
        }
        Ok(start.elapsed())
    }

    /// Waits through cudarc, so that cuheap does not learn that the copies have ended.
    fn drain(&self) -> Result<()> {
        let mut streams = self.queues.iter().map(Queue::stream);
        Ok(streams.try_for_each(|stream| stream.synchronize())?)
    }
}

/// Holds up streams until it is opened. If the calls stop coming, one must be waiting for the
/// streams, so it opens by itself.
#[derive(Default)]
struct Gate {
    is_open: AtomicBool,
    calls: AtomicUsize,
}

impl Gate {
    const PATIENCE: Duration = Duration::from_millis(100);

    fn shut(queues: &[Queue]) -> Result<Arc<Self>> {
        let (gate, first) = (Arc::new(Self::default()), queues[0].stream());
        first.context().bind_to_thread()?;
        let lent = Arc::into_raw(gate.clone()).cast_mut().cast();
        // SAFETY: `hold` runs once, takes over this count of the `Arc`, and makes no driver call.
        unsafe { result::stream::launch_host_function(first.cu_stream(), Self::hold, lent) }?;
        let passed = first.record_event(None)?;
        for queue in &queues[1..] {
            queue.stream().wait(&passed)?;
        }
        Ok(gate)
    }

    /// # Safety
    /// `gate` comes from `Arc::<Gate>::into_raw`, and is given up.
    unsafe extern "C" fn hold(gate: *mut c_void) {
        // SAFETY: the caller gives up its count of this `Arc`.
        let gate = unsafe { Arc::from_raw(gate.cast::<Self>()) };
        let (mut seen, mut since) = (0, Instant::now());
        while !gate.is_open.load(SeqCst) && since.elapsed() < Self::PATIENCE {
            thread::sleep(Duration::from_millis(1));
            let calls = gate.calls.load(SeqCst);
            if calls != seen {
                (seen, since) = (calls, Instant::now());
            }
        }
        gate.is_open.store(true, SeqCst);
    }

    /// Counts a call that is about to be made, and says whether the gate is still shut.
    fn note_call(&self) -> bool {
        self.calls.fetch_add(1, SeqCst);
        !self.is_open.load(SeqCst)
    }
}
