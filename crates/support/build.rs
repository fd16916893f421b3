//! Makes Cargo set `OUT_DIR`, from which the loader finds the simulator. A doctest's executable
//! lies nowhere near it.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
}
