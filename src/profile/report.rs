//! The profile as data, and as a table.

use std::fmt;
use std::panic::Location;
use std::time::Duration;

use crate::Route;
use crate::base::Bytes;

/// What a GPU was asked to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Activity {
    /// A copy from the host to a GPU.
    Upload,
    /// A move of managed memory to a GPU.
    Prefetch,
    /// A kernel.
    Launch,
    /// A copy from a GPU to the host.
    Download,
    /// A copy with both ends on the host, or both on GPUs.
    Copy,
}

/// Why it was asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Cause {
    /// The program called for just this.
    Explicit,
    /// A launch had an argument with no mirror.
    Implicit,
    /// Data entered or left the present table.
    Mapping,
    /// The program updated present data, or asked for a [`Unified`](crate::Unified) buffer to move.
    Update,
    /// A `Unified` buffer was used on a side that lacked its newest bytes.
    Demand,
    /// A part of a `Unified` buffer left the GPU. The line is the one that made the buffer.
    Eviction,
    /// A part of a `Unified` buffer was expected to be needed next. The line is the one that made it.
    FetchAhead,
}

/// The work of one sort that one line of the program asked for.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// That line.
    pub site: &'static Location<'static>,
    /// What was done.
    pub activity: Activity,
    /// Why it was done.
    pub cause: Cause,
    /// How many times.
    pub count: u64,
    /// The bytes moved, in all.
    pub bytes: u64,
    /// The time that the work took, in all, without the wait for earlier work.
    pub time: Duration,
    /// For copies, the way that the bytes went.
    pub route: Option<Route>,
    /// For copies, that way and the reason for it, in words.
    pub path: String,
    /// The host range that went up most often, if one did again and again.
    pub repeat: Option<Repeat>,
}

/// A host range that one line uploaded again and again. Its contents are not compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Repeat {
    /// Its first address.
    pub address: usize,
    /// Its size in bytes.
    pub size: usize,
    /// How often it went up.
    pub times: u64,
}

impl Entry {
    /// Bytes over time, if there are both.
    pub fn gigabytes_per_second(&self) -> Option<f64> {
        let nanoseconds = self.time.as_nanos();
        (self.bytes > 0 && nanoseconds > 0).then(|| self.bytes as f64 / nanoseconds as f64)
    }

    pub(super) fn label(&self) -> String {
        let activity = format!("{:?}", self.activity).to_lowercase();
        match self.cause {
            Cause::Explicit => activity,
            Cause::Implicit => format!("implicit {activity}"),
            Cause::Mapping => format!("{activity} (mapping)"),
            Cause::Update => format!("{activity} (update)"),
            Cause::Demand => format!("{activity} (on demand)"),
            Cause::Eviction => format!("{activity} (eviction)"),
            Cause::FetchAhead => format!("{activity} (ahead)"),
        }
    }

    fn is_transfer(&self) -> bool {
        self.route.is_some()
    }
}

/// The profile. It displays as the table that `CUHEAP_PROFILE` prints.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// In order of file and line.
    pub entries: Vec<Entry>,
}

impl Report {
    /// The number of `activity`s, from any line.
    pub fn count(&self, activity: Activity) -> u64 {
        self.total(|entry| entry.activity == activity).0
    }

    /// The number of copies, in any direction.
    pub fn transfers(&self) -> u64 {
        self.total(Entry::is_transfer).0
    }

    /// The bytes of those copies.
    pub fn bytes_transferred(&self) -> u64 {
        self.total(Entry::is_transfer).1
    }

    fn total(&self, counts: impl Fn(&Entry) -> bool) -> (u64, u64, Duration) {
        let entries = self.entries.iter().filter(|entry| counts(entry));
        entries.fold(Default::default(), |(count, bytes, time), entry| {
            (count + entry.count, bytes + entry.bytes, time + entry.time)
        })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_implicit = |entry: &Entry| entry.cause == Cause::Implicit;
        let totals = [
            (
                "launches",
                self.total(|entry| entry.activity == Activity::Launch),
            ),
            (
                "implicit copies",
                self.total(|entry| entry.is_transfer() && is_implicit(entry)),
            ),
            (
                "other copies",
                self.total(|entry| entry.is_transfer() && !is_implicit(entry)),
            ),
            (
                "prefetches",
                self.total(|entry| entry.activity == Activity::Prefetch),
            ),
        ];
        let size = |bytes: u64| match bytes {
            0 => String::new(),
            _ => Bytes(bytes as usize).to_string(),
        };

        let head = [
            "cuheap profile",
            "what",
            "count",
            "bytes",
            "time",
            "GB/s",
            "path",
        ];
        let mut rows = vec![head.map(String::from)];
        rows.extend(self.entries.iter().map(|entry| {
            let speed = entry.gigabytes_per_second();
            [
                entry.site.to_string(),
                entry.label(),
                entry.count.to_string(),
                size(entry.bytes),
                format!("{:.2?}", entry.time),
                speed.map_or_else(String::new, |speed| format!("{speed:.2}")),
                match entry.activity {
                    Activity::Prefetch => "no copy (the memory is managed)".to_owned(),
                    _ => entry.path.clone(),
                },
            ]
        }));
        for (name, (count, bytes, time)) in totals.into_iter().filter(|(_, total)| total.0 > 0) {
            let (count, bytes, time) = (count.to_string(), size(bytes), format!("{time:.2?}"));
            rows.push(["total", name, &count, &bytes, &time, "", ""].map(String::from));
        }

        let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
        let [w0, w1, w2, w3, w4, w5] = std::array::from_fn(|column| width(column).unwrap_or(0));
        for (index, [site, what, count, bytes, time, speed, path]) in rows.iter().enumerate() {
            let line = format!(
                "{site:w0$}  {what:w1$}  {count:>w2$}  {bytes:>w3$}  {time:>w4$}  {speed:>w5$}  {path}"
            );
            write!(
                f,
                "{}{}",
                if index > 0 { "\n" } else { "" },
                line.trim_end()
            )?;
        }
        for entry in &self.entries {
            if let Some(Repeat {
                address,
                size,
                times,
            }) = entry.repeat
            {
                write!(
                    f,
                    "\nhint: {} uploaded the same {} at {address:#x} {times} times; unless the host \
                     changes them in between, keep them in a `Unified`, or map them once, outside \
                     the loop, with `Queue::region` or `Queue::enter`",
                    entry.site,
                    Bytes(size)
                )?;
            }
        }
        Ok(())
    }
}
