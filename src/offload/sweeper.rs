//! The thread that frees the mirror of entered data which was dropped with no `exit`.
//!
//! Freeing host memory never calls the driver, and the program's next request for device memory may
//! go to another library. So this thread looks at the watches for as long as any data is entered.

use std::sync::{Arc, LazyLock, Weak};
use std::time::{Duration, Instant};

use crossbeam::channel::{self, Receiver, Sender};

use super::mapping::Mapping;
use super::mirror::MirrorMemory;
use super::table::Table;
use crate::base::thread;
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

/// Has the mirror of `mapping` freed soon after `watch` ends.
#[cold]
pub(super) fn follow(table: &'static Table, mapping: &Arc<Mapping>, watch: Watch) {
    static SWEEPER: LazyLock<Sender<Followed>> = LazyLock::new(|| {
        let (sender, arrivals) = channel::unbounded();
        thread::spawn(c"cuheap-sweeper", move || run(&arrivals));
        sender
    });
    // It fails if the thread could not start. The tables then free stale mirrors when they need room.
    let _ = SWEEPER.send(Followed {
        table,
        mapping: Arc::downgrade(mapping),
        watch,
    });
}

fn run(arrivals: &Receiver<Followed>) {
    let _own = Scope::for_own_state();
    let mut followed = Vec::new();
    loop {
        if followed.is_empty() {
            followed.extend(arrivals.recv());
        }
        followed.extend(arrivals.try_iter());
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
