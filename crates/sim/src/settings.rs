//! The shape of the simulated platform, from `CUHEAP_SIM_*` variables and the controls.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crate::abi::Setting;

/// In the order of [`Setting`].
static VALUES: LazyLock<[AtomicU64; 6]> = LazyLock::new(|| {
    [
        variable("CUHEAP_SIM_DEVICE_BYTES", 16 << 30),
        variable("CUHEAP_SIM_MAX_PIN_BYTES", u64::MAX),
        variable("CUHEAP_SIM_PIN_DELAY_US", 0),
        variable("CUHEAP_SIM_JITTER_US", 0),
        variable("CUHEAP_SIM_SEED", 0),
        variable("CUHEAP_SIM_CALL_DELAY_US", 0),
    ]
    .map(AtomicU64::new)
});

fn variable(name: &str, default: u64) -> u64 {
    let Ok(text) = std::env::var(name) else {
        return default;
    };
    text.parse()
        .unwrap_or_else(|_| panic!("{name} takes a whole number, not {text:?}"))
}

pub fn get(setting: Setting) -> u64 {
    VALUES[setting as usize].load(Relaxed)
}

pub extern "C" fn set(setting: Setting, value: u64) {
    VALUES[setting as usize].store(value, Relaxed);
}

pub fn gpus() -> usize {
    static GPUS: LazyLock<u64> = LazyLock::new(|| variable("CUHEAP_SIM_GPUS", 1));
    *GPUS as usize
}

pub fn concurrent_managed_access() -> bool {
    static ON: LazyLock<u64> = LazyLock::new(|| variable("CUHEAP_SIM_CONCURRENT_MANAGED", 1));
    *ON != 0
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
            Duration::from_micros(fastrand::Rng::with_seed(seed).u64(..=most))
        }
    }
}
