//! Exit waits for the saves that are under way, whose files would otherwise have their full length and
//! hold zeros.

use std::sync::Once;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use crate::base::say;
use crate::driver;

/// A save may be stuck behind a kernel that never ends.
const PATIENCE: Duration = Duration::from_secs(10);

static UNFINISHED: AtomicUsize = AtomicUsize::new(0);
/// It changes whenever a job gets on.
static STEPS: AtomicUsize = AtomicUsize::new(0);

/// Holds exit back until it drops.
pub(super) struct UnfinishedSave(());

impl UnfinishedSave {
    pub(super) fn new() -> Self {
        static HOOK: Once = Once::new();
        HOOK.call_once(|| driver::at_exit(wait_for_all));
        UNFINISHED.fetch_add(1, SeqCst);
        Self(())
    }
}

impl Drop for UnfinishedSave {
    fn drop(&mut self) {
        UNFINISHED.fetch_sub(1, SeqCst);
    }
}

/// For loads too, since a save may be waiting behind one.
pub(super) fn note_progress() {
    STEPS.fetch_add(1, SeqCst);
}

fn wait_for_all() {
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
