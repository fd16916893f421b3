//! Streams, and the implicit order between the legacy stream and the blocking ones.

use std::sync::Arc;

use super::line::{Line, Mark};
use super::op::Op;
use crate::context::Context;
use crate::entry::Out;
use crate::error::{Error, Result, require};
use crate::state::{self, Driver, Handle, Handles, this_thread};

pub const GREATEST_PRIORITY: i32 = -5;
pub(super) const LEGACY: Handle = 1;
const PER_THREAD: Handle = 2;
const NON_BLOCKING: u32 = 1;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Legacy,
    PerThread(Handle),
    Created,
    /// Its handle is dead, but its work goes on.
    Destroyed,
}

#[derive(Clone)]
pub struct Stream {
    pub context: Arc<Context>,
    /// The capture that takes its work.
    pub capture: Option<Handle>,
    pub(super) role: Role,
    blocking: bool,
    priority: i32,
    line: Arc<Line>,
}

impl Stream {
    pub fn tail(&self) -> Mark {
        self.line.tail()
    }

    /// Whether its new work waits for the other's without being told to.
    pub(super) fn follows(&self, other: &Self) -> bool {
        let one_is_legacy = (self.role == Role::Legacy) != (other.role == Role::Legacy);
        one_is_legacy
            && self.blocking
            && other.blocking
            && self.context.handle == other.context.handle
    }

    pub(super) fn wait_for(&self, mark: Mark) {
        if !mark.is_done() && !mark.shares_line(&self.tail()) {
            self.line.push(move || mark.wait());
        }
    }
}

impl Driver {
    fn add_stream(&mut self, role: Role, blocking: bool, priority: i32) -> Result<Handle> {
        let context = self.current()?;
        // An idle per-thread stream has no state to lose, and its thread may be gone.
        self.streams.retain(|_, stream| {
            matches!(stream.role, Role::Legacy | Role::Created)
                || stream.capture.is_some()
                || !stream.tail().is_done()
        });
        Ok(self.streams.add(Stream {
            context,
            capture: None,
            role,
            blocking,
            priority,
            line: Arc::default(),
        }))
    }

    /// The key in `streams` for a caller's handle, good while the lock is held.
    pub fn stream(&mut self, handle: Handle) -> Result<Handle> {
        let role = match handle {
            0 | LEGACY => Role::Legacy,
            PER_THREAD => Role::PerThread(this_thread()),
            _ => {
                let stream = self.streams.find(handle)?;
                require(stream.role == Role::Created, Error::INVALID_HANDLE)?;
                return stream.context.health().map(|()| handle);
            }
        };
        let context = self.current()?.handle;
        match self
            .streams
            .iter()
            .find(|(_, it)| it.role == role && it.context.handle == context)
        {
            Some((&key, _)) => Ok(key),
            None => self.add_stream(role, true, 0),
        }
    }

    /// Like [`Self::stream`], for the calls that need a current context whatever the stream.
    pub fn stream_for_work(&mut self, handle: Handle) -> Result<Handle> {
        self.current()?;
        self.stream(handle)
    }

    /// The ends of the unfinished work of the chosen streams.
    pub fn tails(&self, chosen: impl Fn(&Stream) -> bool) -> Vec<Mark> {
        let tails = self
            .streams
            .values()
            .filter(|stream| chosen(stream))
            .map(Stream::tail);
        tails.filter(|tail| !tail.is_done()).collect()
    }

    /// Makes a stream that is not capturing wait for what it implicitly follows.
    pub(super) fn ordered(&mut self, key: Handle) -> Result<&Stream> {
        if self.streams[&key].blocking {
            let stream = self.streams[&key].clone();
            self.refuse_if_capturing(Error::STREAM_CAPTURE_IMPLICIT, |other| {
                stream.follows(other)
            })?;
            for tail in self.tails(|other| stream.follows(other)) {
                stream.wait_for(tail);
            }
        }
        Ok(&self.streams[&key])
    }

    /// Queues an operation and returns its end, or `None` if a capture took it.
    pub fn submit(&mut self, key: Handle, op: Op) -> Result<Option<Mark>> {
        if let Some(capture) = self.capture_of(key)? {
            capture.add(key, op);
            return Ok(None);
        }
        let stream = self.ordered(key)?;
        let (line, context) = (stream.line.clone(), stream.context.clone());
        Ok(Some(line.push(op.schedule(self, context))))
    }
}

/// The end of a stream's work, for a caller that wants to know about it.
fn observe(handle: Handle) -> Result<(Mark, Arc<Context>)> {
    let mut driver = state::lock();
    let key = driver.stream(handle)?;
    if let Some(capture) = driver.capture_of(key)? {
        return Err(capture.ruin(Error::STREAM_CAPTURE_UNSUPPORTED));
    }
    driver.check_safe_during_capture()?;
    // Only the legacy stream answers for other streams' work.
    if driver.streams[&key].role == Role::Legacy {
        driver.ordered(key)?;
    }
    let stream = &driver.streams[&key];
    Ok((stream.tail(), stream.context.clone()))
}

pub(super) fn synchronize(mark: &Mark, context: &Context) -> Result {
    mark.wait();
    state::lock().shrink_pools();
    context.health()
}

pub(super) fn query(mark: &Mark, context: &Context) -> Result {
    let done = mark.poll();
    context.health()?;
    require(done, Error::NOT_READY)
}

fn create(out: Out<Handle>, flags: u32, priority: i32) -> Result {
    require(flags <= NON_BLOCKING, Error::INVALID_VALUE)?;
    let priority = priority.clamp(GREATEST_PRIORITY, 0);
    out.set(state::lock().add_stream(Role::Created, flags != NON_BLOCKING, priority)?)
}

fn inspect<T>(handle: Handle, read: impl FnOnce(&Stream) -> T) -> Result<T> {
    let mut driver = state::lock();
    let key = driver.stream(handle)?;
    Ok(read(&driver.streams[&key]))
}

driver_calls! {
    fn cuStreamCreate(out: Out<Handle>, flags: u32) {
        create(out, flags, 0)
    }

    fn cuStreamCreateWithPriority(out: Out<Handle>, flags: u32, priority: i32) {
        create(out, flags, priority)
    }

    fn cuStreamDestroy_v2(handle: Handle) {
        let mut driver = state::lock();
        require(driver.stream(handle)? == handle, Error::INVALID_HANDLE)?;
        driver.streams.find(handle)?.role = Role::Destroyed;
        driver.abandon_capture_from(handle);
        Ok(())
    }

    fn cuStreamSynchronize(handle: Handle) {
        let (tail, context) = observe(handle)?;
        synchronize(&tail, &context)
    }

    fn cuStreamQuery(handle: Handle) {
        let (tail, context) = observe(handle)?;
        query(&tail, &context)
    }

    fn cuStreamGetCtx(handle: Handle, out: Out<Handle>) {
        out.set(inspect(handle, |stream| stream.context.handle)?)
    }

    fn cuStreamGetFlags(handle: Handle, out: Out<u32>) {
        out.set(inspect(handle, |stream| (!stream.blocking).into())?)
    }

    fn cuStreamGetPriority(handle: Handle, out: Out<i32>) {
        out.set(inspect(handle, |stream| stream.priority)?)
    }
}
