//! The driver's tables. Each module adds the methods for its own part.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use crate::abi::Prefetch;
use crate::context::{Context, Primary};
use crate::error::{Error, Result};
use crate::memory::{AddressSpace, Pool};
use crate::sync::{Mutex, MutexGuard};
use crate::work::{Capture, Event, Function, Module, Op, Stream};

/// Any of the driver's opaque pointers. None is used twice, so a stale one is caught.
pub type Handle = usize;

pub fn new_handle() -> Handle {
    static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
    NEXT.fetch_add(0x10, Relaxed)
}

/// Names the calling thread. Like all thread state here, it outlives thread-local destructors.
pub fn this_thread() -> Handle {
    thread_local!(static NAME: Cell<Handle> = const { Cell::new(0) });
    if NAME.get() == 0 {
        NAME.set(new_handle());
    }
    NAME.get()
}

pub type Table<T> = BTreeMap<Handle, T>;

pub trait Handles<T> {
    fn add(&mut self, value: T) -> Handle;
    fn find(&mut self, handle: Handle) -> Result<&mut T>;
    fn destroy(&mut self, handle: Handle) -> Result;
}

impl<T> Handles<T> for Table<T> {
    fn add(&mut self, value: T) -> Handle {
        let handle = new_handle();
        self.insert(handle, value);
        handle
    }

    fn find(&mut self, handle: Handle) -> Result<&mut T> {
        self.get_mut(&handle).ok_or(Error::INVALID_HANDLE)
    }

    fn destroy(&mut self, handle: Handle) -> Result {
        self.remove(&handle).map(drop).ok_or(Error::INVALID_HANDLE)
    }
}

#[derive(Default)]
pub struct Driver {
    /// Those that are alive.
    pub contexts: Table<Arc<Context>>,
    /// By GPU.
    pub primaries: BTreeMap<usize, Primary>,
    pub streams: Table<Stream>,
    pub events: Table<Event>,
    pub modules: Table<Module>,
    pub functions: Table<Function>,
    pub captures: Table<Capture>,
    /// Graphs and their executable forms alike.
    pub graphs: Table<Vec<Op>>,
    pub pools: Table<Pool>,
    /// Pairs of a context and another whose memory its kernels may use.
    pub peer_access: BTreeSet<(Handle, Handle)>,
    pub memory: AddressSpace,
    pub prefetches: Vec<Prefetch>,
}

pub fn lock() -> MutexGuard<'static, Driver> {
    static DRIVER: LazyLock<Mutex<Driver>> = LazyLock::new(Mutex::default);
    DRIVER.lock()
}
