//! Records where Cargo puts the simulator. A doctest's executable lies nowhere near it.

use std::path::PathBuf;

fn main() {
    let out = PathBuf::from(std::env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR"));
    let profile = out
        .ancestors()
        .nth(3)
        .expect("OUT_DIR is <profile>/build/<package>/out");
    println!("cargo::rerun-if-changed=build.rs");
    println!(
        "cargo::rustc-env=CUHEAP_DEPS_DIR={}",
        profile.join("deps").display()
    );
}
