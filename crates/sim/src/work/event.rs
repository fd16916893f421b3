//! Events.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use super::capture::Progress;
use super::line::Mark;
use super::op::Op;
use super::stream::{query, synchronize};
use crate::context::Context;
use crate::entry::Out;
use crate::error::{Error, Result, require};
use crate::state::{self, Handle, Handles};

const BLOCKING_SYNC: u32 = 1;
const DISABLE_TIMING: u32 = 2;

#[derive(Clone)]
enum Record {
    Never,
    Queued(Mark),
    /// In this capture, after this much of its work.
    Captured(Handle, Progress),
}

pub struct Event {
    pub context: Arc<Context>,
    record: Record,
    blocking_sync: bool,
    /// When its latest record was reached; `None` if it keeps no time.
    reached: Option<Arc<OnceLock<Instant>>>,
}

/// Applies `ask` to the work that an event stands for, if there is any.
fn observe(handle: Handle, ask: fn(&Mark, &Context) -> Result) -> Result {
    let mut driver = state::lock();
    let event = driver.events.find(handle)?;
    let (record, context) = (event.record.clone(), event.context.clone());
    if let Record::Captured(capture, _) = record {
        let capture = driver.captures.get_mut(&capture);
        return Err(capture.map_or(Error::INVALID_VALUE, |capture| {
            capture.ruin(Error::CAPTURED_EVENT)
        }));
    }
    driver.check_safe_during_capture()?;
    drop(driver);
    match record {
        Record::Queued(mark) => ask(&mark, &context),
        _ => context.health(),
    }
}

/// Without the event's own flag, the driver spins whatever the context's flags say. Spinning would
/// starve the streams' threads, so the simulator does it only where a program asked for sleep.
fn spin(mark: &Mark, context: &Context) -> Result {
    while context.has_blocking_sync() && !mark.poll() {
        std::hint::spin_loop();
    }
    synchronize(mark, context)
}

fn time_of(handle: Handle) -> Result<Instant> {
    let mut driver = state::lock();
    let event = driver.events.find(handle)?;
    let (Record::Queued(mark), Some(reached)) = (&event.record, &event.reached) else {
        return Err(Error::INVALID_HANDLE);
    };
    query(mark, &event.context)?;
    reached.get().copied().ok_or(Error::NOT_READY)
}

fn elapsed(out: Out<f32>, start: Handle, end: Handle) -> Result {
    let (start, end) = (time_of(start)?, time_of(end)?);
    // One of the two differences saturates at zero.
    out.set(((end - start).as_secs_f32() - (start - end).as_secs_f32()) * 1e3)
}

driver_calls! {
    fn cuEventCreate(out: Out<Handle>, flags: u32) {
        let mut driver = state::lock();
        let context = driver.current()?;
        require(flags < 8, Error::INVALID_VALUE)?;
        let reached = (flags & DISABLE_TIMING == 0).then(Arc::default);
        out.set(driver.events.add(Event {
            context,
            record: Record::Never,
            blocking_sync: flags & BLOCKING_SYNC != 0,
            reached,
        }))
    }

    fn cuEventDestroy_v2(event: Handle) {
        state::lock().events.destroy(event)
    }

    fn cuEventRecord(handle: Handle, stream: Handle) {
        let mut driver = state::lock();
        let key = driver.stream_for_work(stream)?;
        let (context, capture) = (
            driver.streams[&key].context.handle,
            driver.streams[&key].capture,
        );
        let event = driver.events.find(handle)?;
        require(event.context.handle == context, Error::INVALID_HANDLE)?;
        let reached = event.reached.as_ref().map(|_| Arc::new(OnceLock::new()));
        let record = if let (Some(id), Some(capture)) = (capture, driver.capture_of(key)?) {
            Record::Captured(id, capture.progress_of(key))
        } else {
            if let Some(reached) = reached.clone() {
                driver.submit(
                    key,
                    Op::new([], move || {
                        reached.get_or_init(Instant::now);
                        Ok(())
                    }),
                )?;
            }
            Record::Queued(driver.ordered(key)?.tail())
        };
        let event = driver.events.find(handle)?;
        (event.record, event.reached) = (record, reached);
        Ok(())
    }

    fn cuStreamWaitEvent(stream: Handle, event: Handle, _flags: u32) {
        let mut driver = state::lock();
        let key = driver.stream_for_work(stream)?;
        match driver.events.find(event)?.record.clone() {
            Record::Never => Ok(()),
            Record::Captured(capture, progress) => driver.join_capture(key, capture, &progress),
            Record::Queued(mark) => match driver.capture_of(key)? {
                Some(capture) => Err(capture.ruin(Error::STREAM_CAPTURE_ISOLATION)),
                None => driver.ordered(key).map(|stream| stream.wait_for(mark)),
            },
        }
    }

    fn cuEventQuery(event: Handle) {
        observe(event, query)
    }

    fn cuEventSynchronize(event: Handle) {
        let sleeps = state::lock().events.find(event)?.blocking_sync;
        observe(event, if sleeps { synchronize } else { spin })
    }

    fn cuEventElapsedTime(out: Out<f32>, start: Handle, end: Handle) {
        elapsed(out, start, end)
    }

    fn cuEventElapsedTime_v2(out: Out<f32>, start: Handle, end: Handle) {
        elapsed(out, start, end)
    }
}
