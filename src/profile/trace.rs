//! The timeline, in the JSON array form of the Trace Event Format. Viewers accept that form without
//! its closing bracket.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::process;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::ORIGIN;
use super::report::Entry;
use crate::config::say;

/// A GPU, and a stream's handle or `None` for host threads.
pub(super) type Track = (usize, Option<usize>);

pub(super) struct Trace {
    path: PathBuf,
    /// `None` after a failure, which has been reported.
    file: Option<BufWriter<File>>,
    tracks: HashMap<Track, usize>,
}

impl Trace {
    pub(super) fn create(pattern: &Path) -> Option<Self> {
        let path = with_process_id(pattern);
        let file = File::create(&path)
            .inspect_err(|error| complain(&path, error))
            .ok()?;
        let mut trace = Self {
            path,
            file: Some(BufWriter::new(file)),
            tracks: HashMap::new(),
        };
        let name = json!({"name": "cuheap"});
        trace.write(
            "[\n",
            &json!({"ph": "M", "name": "process_name", "pid": process::id(), "args": name}),
        );
        Some(trace)
    }

    /// Adds one piece of the work that `entry` sums up.
    pub(super) fn add(&mut self, entry: &Entry, bytes: usize, track: Track, span: Range<Instant>) {
        let microseconds = |time: Duration| time.as_nanos() as f64 / 1e3;
        let mut args = json!({"site": entry.site.to_string()});
        if bytes > 0 {
            args["bytes"] = bytes.into();
        }
        if entry.route.is_some() {
            args["path"] = entry.path.as_str().into();
        }
        let event = json!({
            "ph": "X",
            "name": format!("{} at {}", entry.label(), entry.site),
            "cat": entry.label(),
            "pid": process::id(),
            "tid": self.number(track),
            "ts": microseconds(span.start - *ORIGIN),
            "dur": microseconds(span.end - span.start),
            "args": args,
        });
        self.write(",\n", &event);
    }

    /// The number of `track`, which gets its name when it is first met.
    fn number(&mut self, track: Track) -> usize {
        let next = self.tracks.len() + 1;
        let number = *self.tracks.entry(track).or_insert(next);
        if number == next {
            let name = match track {
                (gpu, Some(stream)) => format!("GPU {gpu}, stream {stream:#x}"),
                (gpu, None) => format!("GPU {gpu}, host threads"),
            };
            let (pid, args) = (process::id(), json!({"name": name}));
            let event =
                json!({"ph": "M", "name": "thread_name", "pid": pid, "tid": number, "args": args});
            self.write(",\n", &event);
        }
        number
    }

    pub(super) fn finish(mut self) {
        self.attempt(|file| file.write_all(b"\n]\n").and_then(|()| file.flush()));
    }

    fn write(&mut self, separator: &str, event: &Value) {
        // One piece, so that the buffer is flushed only between events.
        self.attempt(|file| file.write_all(format!("{separator}{event}").as_bytes()));
    }

    fn attempt(&mut self, write: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>) {
        if let Some(Err(error)) = self.file.as_mut().map(write) {
            complain(&self.path, &error);
            self.file = None;
        }
    }
}

fn complain(path: &Path, error: &io::Error) {
    say(format_args!("CUHEAP_TRACE: cannot write {path:?}: {error}"));
}

fn with_process_id(pattern: &Path) -> PathBuf {
    let mut path = Vec::new();
    for &byte in pattern.as_os_str().as_bytes() {
        match byte == b'p' && path.pop_if(|last| *last == b'%').is_some() {
            true => path.extend(process::id().to_string().bytes()),
            false => path.push(byte),
        }
    }
    OsString::from_vec(path).into()
}
