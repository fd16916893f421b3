//! One comparison, and its target.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::table::MET;
use super::{GIB, KIB, MIB, Table};

/// How a cost is shown.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Unit {
    Seconds,
    /// Seconds, shown as the rate at which this many bytes moved.
    Moving(usize),
    Bytes,
    Count,
}

impl Unit {
    pub fn show(self, cost: f64) -> String {
        match self {
            Self::Moving(bytes) if bytes >= MIB => {
                format!("{} GB/s", digits(bytes as f64 / cost / 1e9))
            }
            Self::Seconds | Self::Moving(_) => match cost {
                ..1e-6 => format!("{} ns", digits(cost * 1e9)),
                ..1e-3 => format!("{} µs", digits(cost * 1e6)),
                _ => format!("{} ms", digits(cost * 1e3)),
            },
            Self::Bytes => format!("{} MiB", digits(cost / MIB as f64)),
            Self::Count => cost.to_string(),
        }
    }
}

/// What a row should reach.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Target {
    /// At least this many times the peer's speed.
    Times(f64),
    /// At most this many times the peer's cost.
    Within(f64),
    /// At most this many times the peer's memory, and this many bytes more.
    WithinPlus(f64, usize),
    /// At most this many seconds more than the peer.
    Plus(f64),
    /// At most this many seconds.
    Under(f64),
    /// No more than 5% or 1 µs behind the peer.
    Level,
}

impl Target {
    /// The highest cost that meets it.
    pub fn allowance(self, peer: f64) -> f64 {
        match self {
            Self::Times(times) => peer / times,
            Self::Within(factor) => peer * factor,
            Self::WithinPlus(factor, bytes) => peer * factor + bytes as f64,
            Self::Plus(seconds) => peer + seconds,
            Self::Under(seconds) => seconds,
            Self::Level => (peer * 1.05).max(peer + 1e-6),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Times(times) => write!(f, "{times}x"),
            Self::Within(factor) => write!(f, "+{:.0}%", (factor - 1.0) * 100.0),
            Self::WithinPlus(factor, bytes) => {
                write!(f, "{} +{}", Self::Within(factor), size_name(bytes))
            }
            Self::Plus(seconds) => write!(f, "+{} µs", (seconds * 1e9).round() / 1e3),
            Self::Under(seconds @ 1e-3..) => write!(f, "{:.0} ms", seconds * 1e3),
            Self::Under(seconds) => write!(f, "{:.0} µs", seconds * 1e6),
            Self::Level => f.write_str("+5%/1 µs"),
        }
    }
}

/// cuheap beside one peer. Both figures are costs, so less is better.
#[derive(Clone, Serialize, Deserialize)]
pub struct Row {
    pub name: String,
    pub unit: Unit,
    pub cost: f64,
    pub peer: String,
    /// `None` where this driver lacks the peer.
    pub peer_cost: Option<f64>,
    pub target: Option<Target>,
}

impl Row {
    pub fn new(
        name: impl Into<String>,
        unit: Unit,
        cost: f64,
        (peer, peer_cost): (&str, impl Into<Option<f64>>),
        target: impl Into<Option<Target>>,
    ) -> Self {
        let (name, peer) = (name.into(), peer.into());
        Self {
            name,
            unit,
            cost,
            peer,
            peer_cost: peer_cost.into(),
            target: target.into(),
        }
    }

    /// Above 1, cuheap is ahead.
    pub fn ratio(&self) -> Option<f64> {
        Some(self.peer_cost? / self.cost)
    }

    /// The cost as a multiple of the most that the target allows.
    fn strain(&self) -> Option<f64> {
        Some(self.cost / self.target?.allowance(self.peer_cost?))
    }

    pub fn misses(&self) -> bool {
        self.strain().is_some_and(|strain| strain > 1.0)
    }

    /// Whether the target is met, or nothing if there is none to judge by.
    pub fn verdict(&self) -> &'static str {
        let verdict = if self.misses() { "NO" } else { "yes" };
        self.strain().map_or("", |_| verdict)
    }

    pub fn worst_first(rows: impl IntoIterator<Item = Row>) -> Vec<Row> {
        let mut rows: Vec<_> = rows.into_iter().collect();
        let strain = |row: &Row| row.strain().unwrap_or(0.0);
        rows.sort_by(|a, b| strain(b).total_cmp(&strain(a)));
        rows
    }

    /// A row that has the name of the one above it shows only its peer.
    pub fn table<'a>(title: &str, rows: impl IntoIterator<Item = &'a Row>) -> Table {
        let header = ["Work", "cuheap", "Peer", "Peer's", "Ratio", "Target", MET];
        let mut table = Table::new(title, header);
        let mut above = "";
        for row in rows {
            let is_new = std::mem::replace(&mut above, &row.name) != row.name;
            table.push([
                if is_new {
                    row.name.clone()
                } else {
                    String::new()
                },
                row.unit.show(row.cost),
                row.peer.clone(),
                row.peer_cost
                    .map_or("absent".into(), |cost| row.unit.show(cost)),
                row.ratio().map(digits).unwrap_or_default(),
                row.target
                    .map(|target| target.to_string())
                    .unwrap_or_default(),
                row.verdict().into(),
            ]);
        }
        table
    }
}

/// `value` to about three significant digits.
pub fn digits(value: f64) -> String {
    match value {
        ..10.0 => format!("{value:.2}"),
        ..100.0 => format!("{value:.1}"),
        _ => format!("{value:.0}"),
    }
}

/// `size` in the largest unit that divides it.
pub fn size_name(size: usize) -> String {
    let units = [
        (GIB, "GiB"),
        (MIB, "MiB"),
        (1_000_000, "MB"),
        (KIB, "KiB"),
        (1000, "kB"),
    ];
    let exact = units
        .into_iter()
        .find(|&(unit, _)| size.is_multiple_of(unit));
    let (unit, name) = exact.unwrap_or((1, "B"));
    format!("{} {name}", size / unit)
}

pub fn threads_name(threads: usize) -> String {
    format!("{threads} thread{}", if threads == 1 { "" } else { "s" })
}
