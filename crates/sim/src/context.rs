//! Contexts, and each thread's stack of current ones.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use crate::device::ordinal;
use crate::entry::Out;
use crate::error::{Error, Result, require};
use crate::state::{self, Driver, Handle, new_handle};
use crate::work::Mark;

/// The bits of a context's flags that say how a thread waits, and one of their values.
const SCHEDULING: u32 = 7;
const BLOCKING_SYNC: u32 = 4;

pub struct Context {
    pub handle: Handle,
    pub gpu: usize,
    flags: AtomicU32,
    sticky_error: AtomicU32,
}

impl Context {
    fn new(gpu: usize, flags: u32) -> Arc<Self> {
        Arc::new(Self {
            handle: new_handle(),
            gpu,
            flags: flags.into(),
            sticky_error: 0.into(),
        })
    }

    /// The first error stays.
    pub fn poison(&self, error: Error) {
        _ = self
            .sticky_error
            .compare_exchange(0, error.0, SeqCst, SeqCst);
    }

    /// Whether the program has asked for waits that sleep.
    pub fn has_blocking_sync(&self) -> bool {
        self.flags.load(SeqCst) & SCHEDULING == BLOCKING_SYNC
    }

    pub fn health(&self) -> Result {
        Error::check(self.sticky_error.load(SeqCst))
    }
}

/// A GPU's primary context keeps its handle from one life to the next.
pub struct Primary {
    context: Arc<Context>,
    retains: usize,
}

const STACK_DEPTH: usize = 32;

thread_local! {
    /// The top comes first, and 0 marks the end.
    static STACK: Cell<[Handle; STACK_DEPTH]> = const { Cell::new([0; STACK_DEPTH]) };
}

fn top() -> Handle {
    STACK.get()[0]
}

fn push(context: Handle) -> Result {
    let mut stack = STACK.get();
    stack.rotate_right(1);
    require(stack[0] == 0, Error::OUT_OF_MEMORY)?;
    stack[0] = context;
    STACK.set(stack);
    Ok(())
}

fn pop() -> Handle {
    let mut stack = STACK.get();
    let context = std::mem::take(&mut stack[0]);
    stack.rotate_left(1);
    STACK.set(stack);
    context
}

impl Driver {
    /// The calling thread's context, if it is fit for work.
    pub fn current(&self) -> Result<Arc<Context>> {
        let context = self.current_even_if_poisoned()?;
        context.health()?;
        Ok(context.clone())
    }

    fn current_even_if_poisoned(&self) -> Result<&Arc<Context>> {
        require(top() != 0, Error::INVALID_CONTEXT)?;
        self.contexts.get(&top()).ok_or(Error::CONTEXT_IS_DESTROYED)
    }

    fn check_known(&self, handle: Handle) -> Result {
        let primary = self
            .primaries
            .values()
            .any(|primary| primary.context.handle == handle);
        require(
            primary || self.contexts.contains_key(&handle),
            Error::INVALID_CONTEXT,
        )
    }

    fn primary(&mut self, device: i32) -> Result<&mut Primary> {
        let gpu = ordinal(device)?;
        let new = || Primary {
            context: Context::new(gpu, 0),
            retains: 0,
        };
        Ok(self.primaries.entry(gpu).or_insert_with(new))
    }

    fn destroy_context(&mut self, handle: Handle) {
        self.contexts.remove(&handle);
        let streams = &self.streams;
        let doomed = |id| {
            streams
                .values()
                .any(|it| it.capture == Some(id) && it.context.handle == handle)
        };
        self.captures.retain(|&id, _| !doomed(id));
        self.streams
            .retain(|_, stream| stream.context.handle != handle);
        self.events
            .retain(|_, event| event.context.handle != handle);
        self.modules.retain(|_, module| module.context != handle);
        self.functions
            .retain(|_, function| function.context != handle);
        self.peer_access
            .retain(|&(from, to)| from != handle && to != handle);
        self.memory.remove_owned_by(handle);
    }
}

/// Waits for all the work that the context has been given so far.
pub fn drain(context: Handle) {
    let tails = state::lock().tails(|stream| stream.context.handle == context);
    tails.iter().for_each(Mark::wait);
}

fn create(out: Out<Handle>, flags: u32, device: i32) -> Result {
    let context = Context::new(ordinal(device)?, flags);
    out.set(context.handle)?;
    push(context.handle)?;
    state::lock().contexts.insert(context.handle, context);
    Ok(())
}

driver_calls! {
    fn cuDevicePrimaryCtxRetain(out: Out<Handle>, device: i32) {
        let mut driver = state::lock();
        let primary = driver.primary(device)?;
        out.set(primary.context.handle)?;
        primary.retains += 1;
        let context = primary.context.clone();
        driver.contexts.insert(context.handle, context);
        Ok(())
    }

    fn cuDevicePrimaryCtxRelease_v2(device: i32) {
        let mut driver = state::lock();
        let Primary { context, retains } = driver.primary(device)?;
        let handle = context.handle;
        if *retains == 1 {
            drop(driver);
            drain(handle);
            driver = state::lock();
        }
        let primary = driver.primary(device)?;
        primary.retains = primary
            .retains
            .checked_sub(1)
            .ok_or(Error::INVALID_CONTEXT)?;
        if primary.retains == 0 {
            driver.destroy_context(handle);
        }
        Ok(())
    }

    fn cuDevicePrimaryCtxGetState(device: i32, flags: Out<u32>, active: Out<i32>) {
        let mut driver = state::lock();
        let primary = driver.primary(device)?;
        flags.set(primary.context.flags.load(SeqCst))?;
        active.set((primary.retains > 0).into())
    }

    fn cuCtxCreate_v2(out: Out<Handle>, flags: u32, device: i32) {
        create(out, flags, device)
    }

    fn cuCtxCreate_v3(out: Out<Handle>, _affinity: usize, _count: i32, flags: u32, device: i32) {
        create(out, flags, device)
    }

    fn cuCtxCreate_v4(out: Out<Handle>, _parameters: usize, flags: u32, device: i32) {
        create(out, flags, device)
    }

    fn cuCtxDestroy_v2(context: Handle) {
        require(
            state::lock().contexts.contains_key(&context),
            Error::INVALID_CONTEXT,
        )?;
        drain(context);
        state::lock().destroy_context(context);
        if top() == context {
            pop();
        }
        Ok(())
    }

    fn cuCtxGetCurrent(out: Out<Handle>) {
        out.set(top())
    }

    fn cuCtxSetCurrent(context: Handle) {
        if context == 0 {
            pop();
            return Ok(());
        }
        state::lock().check_known(context)?;
        pop();
        push(context)
    }

    fn cuCtxPushCurrent_v2(context: Handle) {
        state::lock().check_known(context)?;
        push(context)
    }

    fn cuCtxPopCurrent_v2(out: Out<Handle>) {
        require(top() != 0, Error::INVALID_CONTEXT)?;
        // The output is optional.
        _ = out.set(pop());
        Ok(())
    }

    fn cuCtxGetDevice(out: Out<i32>) {
        out.set(state::lock().current_even_if_poisoned()?.gpu as i32)
    }

    fn cuCtxGetFlags(out: Out<u32>) {
        out.set(state::lock().current()?.flags.load(SeqCst))
    }

    fn cuCtxSetFlags(flags: u32) {
        state::lock().current()?.flags.store(flags, SeqCst);
        Ok(())
    }

    fn cuCtxGetStreamPriorityRange(least: Out<i32>, greatest: Out<i32>) {
        state::lock().current()?;
        // Either output is optional.
        _ = (least.set(0), greatest.set(crate::work::GREATEST_PRIORITY));
        Ok(())
    }

    fn cuCtxSynchronize() {
        let mut driver = state::lock();
        let context = driver.current()?;
        let refusal = Error::STREAM_CAPTURE_UNSUPPORTED;
        driver.refuse_if_capturing(refusal, |stream| stream.context.handle == context.handle)?;
        drop(driver);
        drain(context.handle);
        state::lock().shrink_pools();
        context.health()
    }
}
