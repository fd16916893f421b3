//! The thread that frees the mirror of entered data which was dropped with no `exit`.
//!
//! Freeing host memory never calls the driver, and the program's next request for device memory may
//! go to another library. So this thread looks at the watches for as long as any data is entered.

use std::sync::{Arc, Condvar, Mutex, Once, PoisonError, Weak};
use std::time::{Duration, Instant};

use super::mapping::Mapping;
use super::mirror::MirrorMemory;
use super::table::Table;
use crate::base::{lock, thread};
use crate::driver;
use crate::gpu::Access;
use crate::heap::{Scope, Watch};

const SHORTEST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// Between those, a pause is this many times as long as the round before it.
const PAUSE_PER_ROUND: u32 = 100;

struct Followed {
    table: &'static Table,
    mapping: Weak<Mapping>,
    watch: Watch,
}

struct Arrivals {
    /// None if the thread could not start. The tables then free stale mirrors when they need room.
    new: Option<Vec<Followed>>,
    is_parked: bool,
}

static ARRIVALS: Mutex<Arrivals> = Mutex::new(Arrivals {
    new: Some(Vec::new()),
    is_parked: false,
});
static ARRIVED: Condvar = Condvar::new();

/// Has the mirror of `mapping` freed soon after `watch` ends.
#[cold]
pub(super) fn follow(table: &'static Table, mapping: &Arc<Mapping>, watch: Watch) {
    static START: Once = Once::new();
    START.call_once(|| {
        if !thread::spawn(c"cuheap-sweeper", run) {
            lock(&ARRIVALS).new = None;
        }
    });
    let (mut arrivals, mapping) = (lock(&ARRIVALS), Arc::downgrade(mapping));
    if let Some(new) = &mut arrivals.new {
        new.push(Followed {
            table,
            mapping,
            watch,
        });
    }
    if std::mem::take(&mut arrivals.is_parked) {
        ARRIVED.notify_one();
    }
}

fn run() {
    let _own = Scope::for_own_state();
    let mut followed = Vec::new();
    loop {
        let mut arrivals = lock(&ARRIVALS);
        followed.extend(arrivals.new.iter_mut().flat_map(|new| new.drain(..)));
        arrivals.is_parked = followed.is_empty();
        let woken = ARRIVED.wait_while(arrivals, |arrivals| arrivals.is_parked);
        drop(woken.unwrap_or_else(PoisonError::into_inner));

        let Some(permit) = driver::permit() else {
            return;
        };
        let began = Instant::now();
        followed.retain(|it| it.mapping.strong_count() > 0 && (it.watch.is_live() || !it.free()));
        drop(permit);
        let pause = began.elapsed() * PAUSE_PER_ROUND;
        std::thread::sleep(pause.clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
    }
}

impl Followed {
    /// Frees the mirror of a stale mapping. False while queued work still uses it.
    fn free(&self) -> bool {
        let Some(mapping) = self.mapping.upgrade() else {
            return true;
        };
        // A box is freed in the order of its stream, and so must a mirror with untracked work be. On
        // that stream, a background thread could harm a capture.
        if !matches!(mapping.mirror, MirrorMemory::Own(_)) || mapping.is_exposed() {
            return true;
        }
        match mapping.uses().is_free(0..u64::MAX, Access::Write) {
            Ok(true) => {}
            outcome => return outcome.is_err(),
        }
        if let Ok(mut entries) = self.table.lock() {
            entries.take_mirror_of(&mapping);
        }
        if let Some(MirrorMemory::Own(memory)) =
            Arc::into_inner(mapping).map(|mapping| mapping.mirror)
        {
            memory.free_unused();
        }
        true
    }
}
