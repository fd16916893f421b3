//! Gives the library the driver's soname, so that once it is loaded `dlopen("libcuda.so")` finds
//! it. A file of that name would shadow the real driver.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcuda.so");
}
