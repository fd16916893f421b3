//! Compiles the simulator's shared libraries, which `built.rs` then embeds.
//!
//! Cargo tells no crate where it put a dependency's `cdylib`, and the file's name depends on where
//! the source came from. So this script calls the compiler itself, at the price that the libraries
//! can use no other crate.

use std::env;
use std::process::Command;

fn main() {
    // A loaded library answers to its soname, so `dlopen("libcuda.so")` finds the simulator. A file
    // of that name would shadow the real driver.
    compile("src/lib.rs", "cuheap_sim", "libcuda.so");
    compile("nvrtc.rs", "cuheap_sim_nvrtc", "libnvrtc.so");
    // For the file that `cargo build --example cuheap_sim` gives.
    println!("cargo::rustc-link-arg-examples=-Wl,-soname,libcuda.so");
    println!("cargo::rerun-if-changed=src");
    println!("cargo::rerun-if-changed=nvrtc.rs");
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|error| panic!("Cargo's {name}: {error}"))
}

fn compile(source: &str, name: &str, soname: &str) {
    // Tests move gigabytes through it, so it is optimised even where they are not.
    let level = variable("OPT_LEVEL").replace('0', "1");
    let mut rustc = Command::new(variable("RUSTC"));
    rustc
        .args([source, "--edition=2024", "--crate-type=cdylib"])
        .args(["--crate-name", name, "--target", &variable("TARGET")])
        .args(["--out-dir", &variable("OUT_DIR"), "--cap-lints=allow"])
        .args(["-Cstrip=debuginfo", "-Coverflow-checks"])
        .arg(format!("-Copt-level={level}"))
        .arg(format!("-Clink-arg=-Wl,-soname,{soname}"))
        .args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")))
        .args(linker_flags());
    let status = rustc.status().expect("the compiler starts");
    assert!(status.success(), "{rustc:?} ended with {status}");
}

/// Those of the user's flags that linking may need. The rest, such as a sanitizer or coverage, are
/// meant for the code under test.
fn linker_flags() -> Vec<String> {
    let flags = variable("CARGO_ENCODED_RUSTFLAGS")
        .replace("-C\x1f", "-C")
        .replace("-L\x1f", "-L")
        .replace("--sysroot\x1f", "--sysroot=");
    let is_needed = |flag: &&str| {
        let starts = ["-Clink", "-L", "--sysroot"];
        starts.iter().any(|start| flag.starts_with(start))
    };
    let needed = flags.split('\x1f').filter(is_needed);
    needed.map(str::to_owned).collect()
}
