//! What only the simulator promises. On a GPU these tests skip.

mod closures;
mod controls;
mod loading;
mod managed;
mod placement;
mod platforms;
mod strictness;

use cuheap_support::isolated;

/// Runs `body` on the simulator, in a process of its own.
#[track_caller]
fn simulated(variables: &[(&str, &str)], body: impl FnOnce()) {
    isolated(&[&[("CUHEAP_SIM", "1")], variables].concat(), body);
}
