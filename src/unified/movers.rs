//! The streams on which buffers move, so that moves overlap kernels and each other.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use cudarc::driver::{CudaContext, sys};

use crate::base::lock;
use crate::error::Named;
use crate::gpu::{Gpu, PerGpu};
use crate::{Queue, Result};

/// How many of the program's streams keep their movers.
const MOST_KEPT: usize = 16;

/// The program's stream that a move is for. Each has its own movers, since a move that waits for one
/// stream's kernel would hold up the moves of all the others.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Client(usize);

impl Client {
    /// For calls that name no stream.
    pub(super) const NO_STREAM: Self = Self(usize::MAX);

    pub(super) fn of(stream: sys::CUstream) -> Self {
        Self(stream as usize)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Up(Client),
    Down(Client),
}

struct Movers {
    context: &'static Arc<CudaContext>,
    /// The most recently used is last.
    kept: Mutex<VecDeque<(Role, Queue)>>,
    idle: Mutex<Vec<Queue>>,
}

impl Movers {
    fn of(gpu: &'static Gpu) -> Result<&'static Self> {
        static ALL: PerGpu<Movers> = PerGpu::new();
        ALL.get_or_try_init(gpu, || {
            let context = gpu.private_context()?;
            // With tracking on, an object's first stream waits for every kernel on the GPU.
            // SAFETY: the object never has slices.
            unsafe { context.disable_event_tracking() };
            let (kept, idle) = Default::default();
            Ok(Self {
                context,
                kept,
                idle,
            })
        })
    }

    fn create(&self) -> Result<Queue> {
        let _bound = Gpu::of(self.context).bind()?;
        Ok(Queue::new(
            self.context.new_stream().named("cuStreamCreate")?,
        ))
    }

    fn in_role(&self, role: Role) -> Result<Queue> {
        let mut kept = lock(&self.kept);
        let index = kept.iter().rposition(|(other, _)| *other == role);
        let queue = match index.and_then(|index| kept.remove(index)) {
            Some((_, queue)) => queue,
            None => self.create()?,
        };
        if kept.len() == 2 * MOST_KEPT {
            kept.pop_front();
        }
        kept.push_back((role, queue.clone()));
        Ok(queue)
    }
}

/// The queue of `gpu` that fills extents for `client`.
pub(super) fn up(gpu: &'static Gpu, client: Client) -> Result<Queue> {
    Movers::of(gpu)?.in_role(Role::Up(client))
}

/// Runs `download` with the queue of `gpu` that downloads for `client`. With no client, it gets a queue
/// to itself, which it must leave idle.
pub(super) fn down<R>(
    gpu: &'static Gpu,
    client: Option<Client>,
    download: impl FnOnce(&Queue) -> Result<R>,
) -> Result<R> {
    let movers = Movers::of(gpu)?;
    if let Some(client) = client {
        return download(&movers.in_role(Role::Down(client))?);
    }
    let spare = lock(&movers.idle).pop();
    let queue = spare.map_or_else(|| movers.create(), Ok)?;
    let outcome = download(&queue);
    lock(&movers.idle).push(queue);
    outcome
}
