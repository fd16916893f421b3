//! The context and capture mode in which the allocator's own calls run.

use std::ffi::{c_int, c_uint};
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::{Once, OnceLock};

use super::backoff::Backoff;
use super::lifetime::{Forbidden, watch_for_exit};
use super::table::{EntryPoints, Handle, check};
use super::{Permit, Refusal, forbid_on_this_thread, may_call, permit, ready, usable};
use crate::base::say;
use crate::config::{Key, settings};

const CAPTURE_MODE_RELAXED: c_uint = 2;
const CONCURRENT_MANAGED_ACCESS: c_uint = 89;

/// A GPU that is full, or is another process's alone, takes a long time to refuse each context.
pub(super) static CONTEXTS: Backoff = Backoff::new();

/// While it lives, this thread's calls cannot ruin a graph capture that is going on elsewhere.
pub(crate) struct RelaxedCapture {
    before: Option<c_uint>,
    on_this_thread: PhantomData<*const ()>,
}

impl RelaxedCapture {
    #[must_use]
    pub fn enter() -> Self {
        Self {
            before: exchange_capture_mode(CAPTURE_MODE_RELAXED),
            on_this_thread: PhantomData,
        }
    }
}

impl Drop for RelaxedCapture {
    fn drop(&mut self) {
        if let Some(mode) = self.before.filter(|&mode| mode != CAPTURE_MODE_RELAXED) {
            exchange_capture_mode(mode);
        }
    }
}

fn exchange_capture_mode(mut mode: c_uint) -> Option<c_uint> {
    let table = usable().then(EntryPoints::get)?.ok()?;
    // SAFETY: `mode` is valid for reading and writing.
    (unsafe { (table.exchange_capture_mode)(&mut mode) } == 0).then_some(mode)
}

/// A run of the allocator's own calls, with the context that backs host memory current.
pub(crate) struct Session {
    pub(super) table: &'static EntryPoints,
    /// The GPU that the context belongs to.
    pub ordinal: usize,
    _guards: (RelaxedCapture, Forbidden, Permit),
}

impl Session {
    pub fn open() -> Result<Self, Refusal> {
        let count = ready()?;
        may_call()?;
        let permit = permit().ok_or(Refusal::Closed)?;
        let guards = (RelaxedCapture::enter(), forbid_on_this_thread(), permit);
        let table = EntryPoints::get()?;
        let (context, ordinal) = home_context(table, count)?;
        // SAFETY: the context is retained for good.
        check("cuCtxPushCurrent", unsafe {
            (table.push_context)(context as Handle)
        })?;
        Ok(Self {
            table,
            ordinal,
            _guards: guards,
        })
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // SAFETY: this pops what `open` pushed on this thread.
        unsafe { (self.table.pop_context)(&mut null_mut()) };
    }
}

/// The primary context that backs host memory, and its GPU. It is never released, because the
/// last release would destroy that memory.
fn home_context(table: &EntryPoints, count: usize) -> Result<(usize, usize), Refusal> {
    static HOME: OnceLock<(usize, usize)> = OnceLock::new();
    if let Some(&home) = HOME.get() {
        return Ok(home);
    }
    let (context, ordinal) = CONTEXTS.attempt(|| {
        let named = settings().fix(Key::Device).device();
        let ordinal = named.or_else(|| gpu_in_use(table, count)).unwrap_or(0);
        if ordinal >= count {
            static SAID: Once = Once::new();
            let refusal = Refusal::NoSuchGpu { ordinal, count };
            SAID.call_once(|| say(format_args!("nothing is pinned or staged: {refusal}")));
            return Err(refusal);
        }
        let (device, mut context) = (device(table, ordinal)?, null_mut());
        // SAFETY: `context` is valid for writing.
        check("cuDevicePrimaryCtxRetain", unsafe {
            (table.primary_retain)(&mut context, device)
        })?;
        Ok((context, ordinal))
    })?;
    // Making a context may have set more exit handlers of the driver's.
    watch_for_exit();
    super::numa::choose_home(table, ordinal);
    Ok(*HOME.get_or_init(|| (context as usize, ordinal)))
}

/// The GPU of the caller's context, or else the first that has a primary context. A context on
/// any other would cost that GPU hundreds of megabytes.
fn gpu_in_use(table: &EntryPoints, count: usize) -> Option<usize> {
    let mut current = 0;
    // SAFETY: `current` is valid for writing.
    let has_context = unsafe { (table.current_device)(&mut current) } == 0;
    (0..count).find(|&ordinal| match device(table, ordinal) {
        Ok(device) if has_context => device == current,
        Ok(device) => {
            let mut active = 0;
            // SAFETY: both results are valid for writing.
            unsafe { (table.primary_state)(device, &mut 0, &mut active) == 0 && active != 0 }
        }
        Err(_) => false,
    })
}

pub(super) fn device(table: &EntryPoints, ordinal: usize) -> Result<c_int, Refusal> {
    let mut device = 0;
    // SAFETY: `device` is valid for writing.
    check("cuDeviceGet", unsafe {
        (table.device)(&mut device, ordinal as c_int)
    })?;
    Ok(device)
}

/// Refuses where a kernel on any visible GPU would make the CPU's access to managed memory fatal.
pub(crate) fn check_managed_access() -> Result<(), Refusal> {
    let count = ready()?;
    may_call()?;
    let _permit = permit().ok_or(Refusal::Closed)?;
    let table = EntryPoints::get()?;
    (0..count).try_for_each(|ordinal| {
        let (device, mut concurrent) = (device(table, ordinal)?, 0);
        // SAFETY: `concurrent` is valid for writing.
        check("cuDeviceGetAttribute", unsafe {
            (table.device_attribute)(&mut concurrent, CONCURRENT_MANAGED_ACCESS, device)
        })?;
        match concurrent {
            0 => Err(Refusal::NoConcurrentAccess { ordinal }),
            _ => Ok(()),
        }
    })
}
