//! Exit waits for the saves that are under way, whose files would otherwise have their full length and
//! hold zeros.

use std::sync::Once;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use crate::base::say;
use crate::driver;

/// A save may be stuck behind a kernel that never ends.
const PATIENCE: Duration = Duration::from_secs(10);

static UNFINISHED: AtomicUsize = AtomicUsize::new(0);
/// It changes whenever a job gets on.
static STEPS: AtomicUsize = AtomicUsize::new(0);
static IS_EXITING: AtomicBool = AtomicBool::new(false);

/// A job as exit sees it. A load counts too, since a save may be waiting behind it.
pub(super) struct Progress {
    /// Other threads may go on starting jobs for ever, so exit heeds only those that it finds.
    is_heeded: bool,
    is_save: bool,
}

impl Progress {
    pub(super) fn new(is_save: bool) -> Self {
        static HOOK: Once = Once::new();
        HOOK.call_once(|| driver::at_exit(wait_for_all));
        let is_heeded = !IS_EXITING.load(SeqCst);
        UNFINISHED.fetch_add(usize::from(is_heeded && is_save), SeqCst);
        Self { is_heeded, is_save }
    }

    pub(super) fn note_step(&self) {
        STEPS.fetch_add(usize::from(self.is_heeded), SeqCst);
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.note_step();
        UNFINISHED.fetch_sub(usize::from(self.is_heeded && self.is_save), SeqCst);
    }
}

fn wait_for_all() {
    IS_EXITING.store(true, SeqCst);
    let (mut steps, mut since) = (STEPS.load(SeqCst), Instant::now());
    while let left @ 1.. = UNFINISHED.load(SeqCst) {
        if std::mem::replace(&mut steps, STEPS.load(SeqCst)) != steps {
            since = Instant::now();
        } else if since.elapsed() > PATIENCE {
            return say(format_args!(
                "{left} saves to files are unfinished at exit, and have not moved for {PATIENCE:?}"
            ));
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}
