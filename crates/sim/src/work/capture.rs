//! Stream capture and graphs. A graph is its operations in the order of their capture.

use std::cell::Cell;
use std::collections::BTreeMap;

use super::op::Op;
use super::stream::{Role, Stream};
use crate::entry::Out;
use crate::error::{Error, Result, require};
use crate::state::{self, Driver, Handle, Handles, this_thread};

const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;

thread_local! {
    static THREAD_MODE: Cell<u32> = const { Cell::new(GLOBAL) };
}

/// A vector clock: for each stream, how many of its captured operations come before some point.
pub(super) type Progress = BTreeMap<Handle, usize>;

pub struct Capture {
    origin: Handle,
    thread: Handle,
    mode: u32,
    ruined: bool,
    ops: Vec<Op>,
    /// What each stream in the capture is ordered after.
    members: BTreeMap<Handle, Progress>,
}

impl Capture {
    pub(super) fn add(&mut self, stream: Handle, op: Op) {
        self.ops.push(op);
        *self
            .members
            .entry(stream)
            .or_default()
            .entry(stream)
            .or_default() += 1;
    }

    pub(super) fn progress_of(&self, stream: Handle) -> Progress {
        self.members.get(&stream).cloned().unwrap_or_default()
    }

    pub(super) fn ruin(&mut self, cause: Error) -> Error {
        self.ruined = true;
        cause
    }

    fn is_joined(&self) -> bool {
        self.progress_of(self.origin).values().sum::<usize>() == self.ops.len()
    }

    fn forbids_unsafe_calls_here(&self) -> bool {
        match THREAD_MODE.get() {
            RELAXED => false,
            _ if self.thread == this_thread() => self.mode != RELAXED,
            mode => mode == GLOBAL && self.mode == GLOBAL,
        }
    }
}

impl Driver {
    /// The capture that a stream is in, or an error if that is ruined.
    pub(super) fn capture_of(&mut self, stream: Handle) -> Result<Option<&mut Capture>> {
        let Some(capture) = self.streams[&stream].capture else {
            return Ok(None);
        };
        let capture = self.captures.find(capture)?;
        require(!capture.ruined, Error::STREAM_CAPTURE_INVALIDATED)?;
        Ok(Some(capture))
    }

    /// For calls that allocate, free or wait: they fail, and ruin each capture that forbids them.
    pub fn check_safe_during_capture(&mut self) -> Result {
        let mut result = Ok(());
        for capture in self
            .captures
            .values_mut()
            .filter(|it| it.forbids_unsafe_calls_here())
        {
            result = Err(capture.ruin(Error::STREAM_CAPTURE_UNSUPPORTED));
        }
        result
    }

    /// Fails, and ruins the captures, if any of the chosen streams is capturing.
    pub fn refuse_if_capturing(
        &mut self,
        error: Error,
        chosen: impl Fn(&Stream) -> bool,
    ) -> Result {
        let mut result = Ok(());
        for capture in self
            .streams
            .values()
            .filter(|it| chosen(it))
            .filter_map(|it| it.capture)
        {
            result = Err(self.captures.find(capture)?.ruin(error));
        }
        result
    }

    /// What waiting for a captured event does to a stream.
    pub(super) fn join_capture(&mut self, key: Handle, id: Handle, progress: &Progress) -> Result {
        let capture = self.captures.get_mut(&id).ok_or(Error::INVALID_VALUE)?;
        let stream = self.streams.find(key)?;
        if stream.role == Role::Legacy {
            return Err(capture.ruin(Error::STREAM_CAPTURE_IMPLICIT));
        }
        if *stream.capture.get_or_insert(id) != id {
            return Err(capture.ruin(Error::STREAM_CAPTURE_MERGE));
        }
        let known = capture.members.entry(key).or_default();
        for (&other, &count) in progress {
            let seen = known.entry(other).or_default();
            *seen = count.max(*seen);
        }
        Ok(())
    }

    fn end_capture(&mut self, id: Handle) -> Option<Capture> {
        for stream in self.streams.values_mut() {
            stream.capture.take_if(|capture| *capture == id);
        }
        self.captures.remove(&id)
    }

    pub(super) fn abandon_capture_from(&mut self, origin: Handle) {
        if let Some((&id, _)) = self
            .captures
            .iter()
            .find(|(_, capture)| capture.origin == origin)
        {
            self.end_capture(id);
        }
    }
}

driver_calls! {
    fn cuThreadExchangeStreamCaptureMode(mode: Option<&mut u32>) {
        let mode = mode
            .filter(|mode| **mode <= RELAXED)
            .ok_or(Error::INVALID_VALUE)?;
        *mode = THREAD_MODE.replace(*mode);
        Ok(())
    }

    fn cuStreamBeginCapture_v2(stream: Handle, mode: u32) {
        let mut driver = state::lock();
        let origin = driver.stream_for_work(stream)?;
        require(mode <= RELAXED, Error::INVALID_VALUE)?;
        require(
            driver.streams[&origin].role != Role::Legacy,
            Error::STREAM_CAPTURE_UNSUPPORTED,
        )?;
        require(
            driver.streams[&origin].capture.is_none(),
            Error::ILLEGAL_STATE,
        )?;
        let (thread, ops, members) = (this_thread(), Vec::new(), BTreeMap::new());
        let id = driver.captures.add(Capture {
            origin,
            thread,
            mode,
            ruined: false,
            ops,
            members,
        });
        driver.streams.find(origin)?.capture = Some(id);
        Ok(())
    }

    fn cuStreamEndCapture(stream: Handle, graph: Out<Handle>) {
        let mut driver = state::lock();
        let key = driver.stream(stream)?;
        graph.set(0)?;
        let id = driver.streams[&key].capture.ok_or(Error::ILLEGAL_STATE)?;
        let capture = driver.captures.find(id)?;
        if capture.origin != key {
            return Err(capture.ruin(Error::STREAM_CAPTURE_UNMATCHED));
        }
        let capture = driver.end_capture(id).ok_or(Error::ILLEGAL_STATE)?;
        let may_end = capture.mode == RELAXED || capture.thread == this_thread();
        require(may_end, Error::STREAM_CAPTURE_WRONG_THREAD)?;
        require(!capture.ruined, Error::STREAM_CAPTURE_INVALIDATED)?;
        require(capture.is_joined(), Error::STREAM_CAPTURE_UNJOINED)?;
        graph.set(driver.graphs.add(capture.ops))
    }

    fn cuStreamIsCapturing(stream: Handle, status: Out<u32>) {
        let mut driver = state::lock();
        let key = driver.stream(stream)?;
        let stream = &driver.streams[&key];
        let blocked = driver
            .streams
            .values()
            .any(|other| other.capture.is_some() && stream.follows(other));
        require(!blocked, Error::STREAM_CAPTURE_IMPLICIT)?;
        status.set(
            driver
                .capture_of(key)
                .map_or(2, |capture| capture.is_some().into()),
        )
    }

    fn cuGraphInstantiateWithFlags(out: Out<Handle>, graph: Handle, _flags: u64) {
        let mut driver = state::lock();
        driver.current()?;
        let ops = driver.graphs.find(graph)?.clone();
        out.set(driver.graphs.add(ops))
    }

    fn cuGraphUpload(graph: Handle, stream: Handle) {
        let mut driver = state::lock();
        driver.stream_for_work(stream)?;
        driver.graphs.find(graph).map(drop)
    }

    fn cuGraphLaunch(graph: Handle, stream: Handle) {
        let mut driver = state::lock();
        let key = driver.stream_for_work(stream)?;
        let ops = driver.graphs.find(graph)?.clone();
        ops.into_iter()
            .try_for_each(|op| driver.submit(key, op).map(drop))
    }

    fn cuGraphDestroy(graph: Handle) {
        state::lock().graphs.destroy(graph)
    }

    fn cuGraphExecDestroy(graph: Handle) {
        state::lock().graphs.destroy(graph)
    }
}
