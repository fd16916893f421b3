//! Lets a layer that is short of memory ask for what the layers above it hold.

use std::cell::Cell;
use std::sync::OnceLock;

use super::Kind;

/// How much a [`Request`] may cost later work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Depth {
    /// The memory of dropped boxes whose work has ended.
    Finished,
    /// Idle staging lanes and stale mirrors.
    Caches,
    /// Idle device memory, which is where the device memory of all those has gone.
    Pools,
}

/// The memory that is wanted. `None` stands for any.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Request {
    pub kind: Option<Kind>,
    pub gpu: Option<usize>,
    pub bytes: usize,
    pub depth: Depth,
}

impl Request {
    /// Whether memory of `kind` would serve. `gpu` is None for host memory.
    pub(crate) fn wants(&self, kind: Kind, gpu: Option<usize>) -> bool {
        self.kind.is_none_or(|wanted| wanted == kind) && (self.gpu.is_none() || self.gpu == gpu)
    }
}

/// Frees what it can of a request, without waiting for the GPU, and gives the bytes freed.
type Reclaimer = fn(&Request) -> usize;

/// A table that is only appended to needs no lock, so a reclaimer may allocate or reclaim.
static RECLAIMERS: [OnceLock<(Depth, Reclaimer)>; 16] = [const { OnceLock::new() }; 16];

thread_local! {
    /// Bit `i` says that this thread is inside `RECLAIMERS[i]`.
    static RUNNING: Cell<u16> = const { Cell::new(0) };
}

/// Adds a reclaimer. Each is registered once.
pub(crate) fn register(depth: Depth, reclaimer: Reclaimer) {
    let placed = (RECLAIMERS.iter()).any(|slot| slot.set((depth, reclaimer)).is_ok());
    debug_assert!(placed, "the table of reclaimers is full");
}

/// Calls the reclaimers of at most the request's depth, shallowest first, until its bytes are freed,
/// and gives the bytes that were. Each is told what is still wanted. One that is running on this
/// thread already is skipped.
pub(crate) fn run(request: Request) -> usize {
    struct Outer(u16);
    impl Drop for Outer {
        fn drop(&mut self) {
            RUNNING.set(self.0);
        }
    }
    let (outer, mut freed) = (Outer(RUNNING.get()), 0usize);
    for wanted in [Depth::Finished, Depth::Caches, Depth::Pools] {
        for (index, &(depth, reclaimer)) in RECLAIMERS.iter().map_while(OnceLock::get).enumerate() {
            let is_due = depth == wanted && depth <= request.depth && freed < request.bytes;
            if is_due && outer.0 & 1 << index == 0 {
                RUNNING.set(outer.0 | 1 << index);
                let bytes = request.bytes - freed;
                freed = freed.saturating_add(reclaimer(&Request { bytes, ..request }));
            }
        }
    }
    freed
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reclaimers_run_shallowest_first_and_may_reclaim() {
        // Other tests share the table, and never name this GPU.
        const GPU: Option<usize> = Some(4242);
        let ask = |bytes, depth| {
            let (kind, gpu) = (Some(Kind::Device), GPU);
            run(Request {
                kind,
                gpu,
                bytes,
                depth,
            })
        };
        register(Depth::Caches, |request| match request.gpu {
            GPU => 100 + run(*request),
            _ => 0,
        });
        register(Depth::Finished, |request| usize::from(request.gpu == GPU));
        assert_eq!(ask(1000, Depth::Finished), 1);
        assert_eq!(ask(1, Depth::Caches), 1);
        assert_eq!(ask(1000, Depth::Caches), 102);
    }
}
