//! A stand-in NVRTC, for a machine with no CUDA toolkit. The simulator runs no PTX, so it needs none:
//! every program compiles to one mark, which stands for a module with any kernel in it.

use std::ffi::{CStr, c_char};

#[allow(dead_code)]
#[path = "src/abi.rs"]
mod abi;

const SUCCESS: u32 = 0;

#[unsafe(no_mangle)]
extern "C" fn nvrtcVersion(major: &mut i32, minor: &mut i32) -> u32 {
    (*major, *minor) = (13, 0);
    SUCCESS
}

/// The source and the headers come after this argument, and are ignored.
#[unsafe(no_mangle)]
unsafe extern "C" fn nvrtcCreateProgram(program: *mut usize) -> u32 {
    // SAFETY: the caller gives a place for the handle.
    unsafe { program.write(1) };
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn nvrtcCompileProgram() -> u32 {
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn nvrtcDestroyProgram() -> u32 {
    SUCCESS
}

/// Exports the two calls that give the size of a text, and the text.
macro_rules! text {
    ($size:ident, $get:ident, $text:expr) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $size(_program: usize, size: *mut usize) -> u32 {
            // SAFETY: the caller gives a place for the size.
            unsafe { size.write(CStr::count_bytes($text) + 1) };
            SUCCESS
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $get(_program: usize, out: *mut c_char) -> u32 {
            // SAFETY: the caller gives as much room as the other call asked for.
            unsafe { out.copy_from($text.as_ptr(), $text.count_bytes() + 1) };
            SUCCESS
        }
    };
}

text!(nvrtcGetPTXSize, nvrtcGetPTX, abi::UNCOMPILED);
text!(nvrtcGetProgramLogSize, nvrtcGetProgramLog, c"");
