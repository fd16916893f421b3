//! The shape of the simulated platform, from `CUHEAP_SIM_*` variables and the controls.

use std::fmt::Display;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crate::abi::Setting;
use crate::error::Error;
use crate::faults;
use crate::format::Format;
use crate::release::Release;

/// Sets of GPUs are bits of a word, beside one for the host.
const MOST_GPUS: usize = 63;
const ANY_NUMBER: Format = Format::Number(usize::MAX);

/// What is fixed for the life of the process.
pub struct Platform {
    pub gpus: usize,
    pub release: Release,
    pub has_concurrent_managed_access: bool,
    pub has_pools: bool,
    /// Whether each GPU can be given access to the others' memory.
    pub has_peers: bool,
    /// Whether the GPUs reach pageable memory through the host's page tables.
    pub shares_page_tables: bool,
}

pub static PLATFORM: LazyLock<Platform> = LazyLock::new(|| {
    let switch = |name, default: bool| number(name, Format::Switch, default.into()) != 0;
    let branches = "a driver branch: 470, 525, 535, 550, 570, 580 or 595";
    Platform {
        gpus: number("CUHEAP_SIM_GPUS", Format::Number(MOST_GPUS), 1) as usize,
        release: variable("CUHEAP_SIM_DRIVER", branches, Release::named)
            .unwrap_or(Release::DEFAULT),
        has_concurrent_managed_access: switch("CUHEAP_SIM_CONCURRENT_MANAGED", true),
        has_pools: switch("CUHEAP_SIM_POOLS", true),
        has_peers: switch("CUHEAP_SIM_PEERS", false),
        shares_page_tables: switch("CUHEAP_SIM_SHARED_PAGE_TABLES", false),
    }
});

/// In the order of [`Setting`].
static VALUES: LazyLock<[AtomicU64; 6]> = LazyLock::new(|| {
    [
        number("CUHEAP_SIM_DEVICE_BYTES", Format::Size, 16 << 30),
        number("CUHEAP_SIM_MAX_PIN_BYTES", Format::Size, u64::MAX),
        number("CUHEAP_SIM_PIN_DELAY_US", ANY_NUMBER, 0),
        number("CUHEAP_SIM_JITTER_US", ANY_NUMBER, 0),
        number("CUHEAP_SIM_SEED", ANY_NUMBER, 0),
        number("CUHEAP_SIM_CALL_DELAY_US", ANY_NUMBER, 0),
    ]
    .map(AtomicU64::new)
});

/// Reads every variable, so that a bad one stops the program before it starts.
pub fn read_variables() {
    LazyLock::force(&PLATFORM);
    LazyLock::force(&VALUES);
    let takes = "calls with their error codes, such as cuMemPoolCreate=801,cuModuleLoadData=221";
    let refusals = variable("CUHEAP_SIM_REFUSE", takes, |text| {
        text.split(',').map(refusal).collect::<Option<Vec<_>>>()
    });
    for (name, error) in refusals.into_iter().flatten() {
        faults::refuse(&name, Some(error));
    }
}

fn refusal(text: &str) -> Option<(std::ffi::CString, Error)> {
    let (name, code) = text.trim().split_once('=')?;
    let code = code.trim().parse().ok().filter(|&code| code != 0)?;
    let name = Some(name.trim()).filter(|name| name.starts_with("cu"))?;
    Some((std::ffi::CString::new(name).ok()?, Error(code)))
}

fn number(name: &str, format: Format, default: u64) -> u64 {
    let value = variable(name, format, |text| format.parse(text.as_bytes()));
    value.map_or(default, |value| value as u64)
}

/// `None` if it is unset or empty.
fn variable<T>(name: &str, takes: impl Display, parse: impl Fn(&str) -> Option<T>) -> Option<T> {
    let value = std::env::var_os(name)?;
    let text = value.to_string_lossy();
    let text = Some(text.trim()).filter(|text| !text.is_empty())?;
    parse(text).or_else(|| {
        eprintln!("simulated driver: {name} takes {takes}, not {text:?}");
        // SAFETY: it takes no pointer. `exit` would run handlers under the loader's lock.
        unsafe { libc::_exit(2) }
    })
}

pub fn get(setting: Setting) -> u64 {
    VALUES[setting as usize].load(Relaxed)
}

pub extern "C" fn set(setting: Setting, value: u64) {
    VALUES[setting as usize].store(value, Relaxed);
}

pub fn device_bytes() -> usize {
    get(Setting::DeviceBytes) as usize
}

/// The next delay in the seeded sequence, of up to as many microseconds as `longest` is set to.
pub fn random_delay(longest: Setting) -> Duration {
    match get(longest) {
        0 => Duration::ZERO,
        most => {
            let seed = VALUES[Setting::Seed as usize].fetch_add(1, Relaxed);
            let random = BuildHasherDefault::<DefaultHasher>::new().hash_one(seed);
            Duration::from_micros(random % most.saturating_add(1))
        }
    }
}
