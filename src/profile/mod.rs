//! What was launched and what was moved, by the line of the program that asked for it.
//!
//! `CUHEAP_PROFILE=1` prints a [`Report`] at exit, and `CUHEAP_TRACE=file` writes a timeline. A
//! program can also collect and read the report itself:
//!
//! ```
//! # cuheap_test::init!();
//! cuheap::profile::start();
//! let queue = cuheap::Queue::open(0)?;
//! let on_gpu = queue.upload(&vec![0u8; 1 << 20])?;
//! let report = cuheap::profile::report();
//! assert_eq!(report.transfers(), 1);
//! println!("{report}");
//! # Ok::<(), cuheap::Error>(())
//! ```

mod ledger;
pub(crate) mod path;
mod report;
mod trace;

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::time::Instant;

pub(crate) use ledger::{Sample, Timer, record};
pub use report::{Activity, Cause, Entry, Repeat, Report};

use crate::config::{Key, settings};

const UNDECIDED: u8 = 0;
const OFF: u8 = 1;
const ON: u8 = 2;

static SWITCH: AtomicU8 = AtomicU8::new(UNDECIDED);
/// Time 0 of the trace. It is set before the switch is.
static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);

/// Whether work is to be recorded.
#[inline]
pub(crate) fn is_on() -> bool {
    #[cold]
    fn decide() -> bool {
        let settings = settings().fix(Key::Profile).fix(Key::Trace);
        let is_asked_for = settings.profile() || settings.trace().is_some();
        LazyLock::force(&ORIGIN);
        let position = if is_asked_for { ON } else { OFF };
        position.max(SWITCH.fetch_max(position, Relaxed)) == ON
    }
    match SWITCH.load(Relaxed) {
        UNDECIDED => decide(),
        position => position == ON,
    }
}

/// Collects from now on, on every thread, whatever the settings say.
pub fn start() {
    LazyLock::force(&ORIGIN);
    SWITCH.store(ON, Relaxed);
}

/// All that has been collected. It waits for the work queued so far, to learn how long it took.
pub fn report() -> Report {
    ledger::read(|ledger| ledger.report())
}

/// As [`report`], and begins a new one, for looking at one phase of a program at a time.
pub fn take() -> Report {
    ledger::read(|ledger| ledger.take())
}
