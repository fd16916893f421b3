//! Call counts, injected failures, and misuse that a real driver would let pass.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use crate::error::{Error, Result};
use crate::state;
use crate::sync::Mutex;

struct Fault {
    name: Option<CString>,
    /// Matching calls to go, the failing one included.
    countdown: u64,
    error: Error,
}

struct Calls {
    counts: BTreeMap<&'static CStr, u64>,
    armed: Option<Fault>,
    hit: Option<&'static CStr>,
    /// The calls that fail every time.
    refused: BTreeMap<CString, Error>,
}

static CALLS: Mutex<Calls> = Mutex::new(Calls {
    counts: BTreeMap::new(),
    armed: None,
    hit: None,
    refused: BTreeMap::new(),
});

impl Calls {
    fn refusal(&self, call: &CStr) -> Option<Error> {
        let mut refused = self.refused.iter();
        refused.find_map(|(name, &error)| matches(Some(name), call).then_some(error))
    }
}

pub static VIOLATIONS: AtomicU64 = AtomicU64::new(0);

/// A name without a version suffix stands for all of its versions.
fn matches(wanted: Option<&CStr>, call: &CStr) -> bool {
    wanted.is_none_or(|wanted| {
        let rest = call.to_bytes().strip_prefix(wanted.to_bytes());
        matches!(rest, Some([] | [b'_', b'v', _]))
    })
}

/// Counts a call, and fails it if its turn has come or it is refused.
pub fn count_call(name: &'static CStr) -> Result {
    let mut calls = CALLS.lock();
    *calls.counts.entry(name).or_default() += 1;
    let due = calls.armed.take_if(|fault| {
        fault.countdown -= u64::from(matches(fault.name.as_deref(), name));
        fault.countdown == 0
    });
    if due.is_some() {
        calls.hit = Some(name);
    }
    let Some(error) = due.map(|fault| fault.error).or(calls.refusal(name)) else {
        return Ok(());
    };
    // Still under the lock, so whoever learns that the fault fired finds the contexts poisoned.
    if error.is_sticky() {
        state::lock()
            .contexts
            .values()
            .for_each(|context| context.poison(error));
    }
    Err(error)
}

pub fn calls(name: Option<&CStr>) -> u64 {
    let calls = CALLS.lock();
    let matching = calls.counts.iter().filter(|(call, _)| matches(name, call));
    matching.map(|(_, count)| count).sum()
}

pub fn arm(name: Option<&CStr>, countdown: u64, error: Error) {
    let mut calls = CALLS.lock();
    calls.armed = Some(Fault {
        name: name.map(CStr::to_owned),
        countdown,
        error,
    });
    calls.hit = None;
}

pub fn disarm() -> Option<&'static CStr> {
    let mut calls = CALLS.lock();
    calls.armed = None;
    calls.hit.take()
}

/// Makes every call with this name fail from now on, or work again for `None`.
pub fn refuse(name: &CStr, error: Option<Error>) {
    let refused = &mut CALLS.lock().refused;
    match error {
        Some(error) => refused.insert(name.to_owned(), error),
        None => refused.remove(name),
    };
}

pub fn refusal(call: &CStr) -> Option<Error> {
    CALLS.lock().refusal(call)
}

pub fn violation(what: &str, address: usize) {
    VIOLATIONS.fetch_add(1, SeqCst);
    eprintln!("simulated driver: violation: {what} ({address:#x})");
}
