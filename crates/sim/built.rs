//! The simulated CUDA driver, built and ready to load. Tests use it through `cuheap-test`, and
//! nothing here is a stable interface.

#[doc(hidden)]
#[path = "src/abi.rs"]
pub mod abi;
#[allow(dead_code)]
#[path = "src/shared/text.rs"]
mod base;
#[allow(dead_code)]
#[path = "src/shared/format.rs"]
mod format;
#[doc(hidden)]
#[path = "src/release.rs"]
pub mod release;

/// A shared library.
#[derive(Clone, Copy)]
pub struct Library {
    /// The contents of its file.
    pub bytes: &'static [u8],
    /// Where that file was written, with a zero at the end. It may be gone or replaced by now.
    pub built_at: &'static str,
}

macro_rules! library {
    ($file:literal) => {
        Library {
            bytes: include_bytes!(concat!(env!("OUT_DIR"), "/", $file)),
            built_at: concat!(env!("OUT_DIR"), "/", $file, "\0"),
        }
    };
}

/// Stands in for `libcuda.so`.
pub static DRIVER: Library = library!("libcuheap_sim.so");
/// Stands in for `libnvrtc.so`.
pub static NVRTC: Library = library!("libcuheap_sim_nvrtc.so");

/// Reads a switch as cuheap reads its own.
pub fn switch(text: &str) -> Option<bool> {
    format::switch(text)
}
