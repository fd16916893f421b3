//! The timeline, in the JSON array form of the Trace Event Format. Viewers accept that form without
//! its closing bracket.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::process;
use std::time::{Duration, Instant};

use miniserde::{Serialize, json};

use super::ORIGIN;
use super::report::Entry;
use crate::base::say;

/// A GPU, and a stream's handle or `None` for host threads.
pub(super) type Track = (usize, Option<usize>);

/// A member of a JSON object.
type Field<'a> = (&'a str, &'a dyn Serialize);

/// Slices that overlap by less did so only in the conversion from a GPU's clock.
const CLOCK_ERROR: Duration = Duration::from_micros(50);

pub(super) struct Trace {
    path: PathBuf,
    /// `None` after a failure, which has been reported.
    file: Option<BufWriter<File>>,
    rows: Vec<Row>,
}

/// The slices of one row must not overlap, so a track gets more rows where its work does.
struct Row {
    track: Track,
    end: Instant,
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
            rows: Vec::new(),
        };
        trace.write(
            "[\n",
            &[("ph", &"M"), ("name", &"process_name")],
            &[("name", &"cuheap")],
        );
        Some(trace)
    }

    /// Adds one piece of the work that `entry` sums up.
    pub(super) fn add(
        &mut self,
        entry: &Entry,
        bytes: usize,
        track: Track,
        mut span: Range<Instant>,
    ) {
        let microseconds = |time: Duration| time.as_nanos() as f64 / 1e3;
        let site = entry.site.to_string();
        let mut args: Vec<Field> = vec![("site", &site)];
        if bytes > 0 {
            args.push(("bytes", &bytes));
        }
        if entry.route.is_some() {
            args.push(("path", &entry.path));
        }
        let row = self.place(track, &mut span);
        let event: &[Field] = &[
            ("ph", &"X"),
            ("name", &format!("{} at {site}", entry.label())),
            ("cat", &entry.label()),
            ("tid", &row),
            ("ts", &microseconds(span.start - *ORIGIN)),
            ("dur", &microseconds(span.end - span.start)),
        ];
        self.write(",\n", event, &args);
    }

    /// The number of a row of `track` that has room for `span`, which is trimmed to fit.
    fn place(&mut self, track: Track, span: &mut Range<Instant>) -> usize {
        let has_room = |row: &Row| row.track == track && row.end <= span.start + CLOCK_ERROR;
        let number = self
            .rows
            .iter()
            .position(has_room)
            .unwrap_or_else(|| self.add_row(track));
        let row = &mut self.rows[number];
        *span = span.start.max(row.end)..span.end.max(row.end);
        row.end = span.end;
        number + 1
    }

    fn add_row(&mut self, track: Track) -> usize {
        self.rows.push(Row {
            track,
            end: *ORIGIN,
        });
        let name = match track {
            (gpu, Some(stream)) => format!("GPU {gpu}, stream {stream:#x}"),
            (gpu, None) => format!("GPU {gpu}, host threads"),
        };
        let event: &[Field] = &[
            ("ph", &"M"),
            ("name", &"thread_name"),
            ("tid", &self.rows.len()),
        ];
        self.write(",\n", event, &[("name", &name)]);
        self.rows.len() - 1
    }

    pub(super) fn finish(mut self) {
        self.attempt(|file| file.write_all(b"\n]\n").and_then(|()| file.flush()));
    }

    fn write(&mut self, separator: &str, event: &[Field], args: &[Field]) {
        let args = BTreeMap::from_iter(args.iter().copied());
        let common: &[Field] = &[("pid", &process::id()), ("args", &args)];
        let event = json::to_string(&BTreeMap::from_iter(event.iter().chain(common).copied()));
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
