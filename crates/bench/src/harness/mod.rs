//! What every group shares: workers, timing, rows and tables.

pub mod memory;
mod row;
mod runner;
mod table;
pub mod timing;
mod worker;

pub use row::{Row, Target, Unit, digits, size_name, threads_name};
pub use runner::{Allocator, Filter, Job, Runner};
pub use table::Table;
pub use worker::Worker;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
pub const GIB: usize = 1 << 30;

/// What a group hands back.
#[derive(Default)]
pub struct Report {
    pub tables: Vec<Table>,
    /// The tables for the docs, where more than their last columns speak of targets.
    pub for_docs: Option<Vec<Table>>,
    /// An SVG document.
    pub chart: Option<String>,
}

impl FromIterator<Table> for Report {
    fn from_iter<I: IntoIterator<Item = Table>>(tables: I) -> Self {
        Self {
            tables: tables.into_iter().collect(),
            ..Self::default()
        }
    }
}

/// `size` on a GPU. The simulator only checks that a benchmark works, so there large sizes shrink.
pub fn scaled(size: usize) -> usize {
    match cuheap_support::on_simulator() && size > MIB {
        true => (size / 128).max(MIB),
        false => size,
    }
}
