//! The one error type.

use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::{fmt, io};

use cudarc::driver::{DriverError, sys};

/// The result of a cuheap call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. The message says what was asked, what was found and what to do.
///
/// Two errors are equal if their kinds and messages are.
#[derive(Clone)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

// An error never changes once it is made, so a panic cannot leave one half changed.
impl UnwindSafe for Error {}
impl RefUnwindSafe for Error {}

/// The class of an [`Error`], for programs that react to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The CUDA driver is missing, too old, or out of reach in this process.
    NoDriver,
    /// There is no GPU with that ordinal.
    NoDevice,
    /// A driver call failed with this `CUresult`. Codes 2 and 801 are [`OutOfMemory`](Self::OutOfMemory)
    /// and [`Unsupported`](Self::Unsupported) instead.
    Driver(u32),
    /// The two ends of a copy hold different numbers of elements.
    LengthMismatch,
    /// A range, shape, size or alignment does not fit.
    InvalidArgument,
    /// The pinned or managed limit, or a pool's own, would be passed.
    LimitReached,
    /// The system or the GPU has no room.
    OutOfMemory,
    /// This machine or this kind of memory cannot do what was asked.
    Unsupported,
    /// A setting is wrong, or comes too late.
    Setting,
    /// The call would wait, and its stream is capturing a graph.
    Capturing,
    /// Queued work still uses the memory.
    Busy,
    /// Input or output failed.
    Io(std::io::ErrorKind),
    /// The data has no copy on the GPU.
    NotPresent,
    /// Only a part of the data has a copy on the GPU.
    PartlyPresent,
    /// The GPU's copy is read before anything has written it.
    NeverWritten,
    /// The host block of a mapping was freed or moved.
    StaleMapping,
    /// cuheap would not see this memory being freed, so it cannot stay mapped.
    Untracked,
    /// A mapping would end with results that never reached the host.
    LostResults,
    /// The host has changed mapped data, and no update has told the GPU.
    HostChanged,
}

impl Error {
    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        let (message, source) = (message.to_string(), None);
        Self(Box::new(Details {
            kind,
            message,
            source,
        }))
    }

    /// The failure of the driver's function `call` with the `CUresult` `code`.
    #[cold]
    pub(crate) fn driver(call: &'static str, code: u32) -> Self {
        let failure = DriverFailure { call, code };
        Self::new(failure.kind(), failure).caused_by(ResultCode(code))
    }

    fn caused_by(mut self, source: impl std::error::Error + Send + Sync + 'static) -> Self {
        self.0.source = Some(Arc::new(source));
        self
    }

    /// The same error, with `prefix` and a colon before its message.
    #[cold]
    pub(crate) fn context(mut self, prefix: impl fmt::Display) -> Self {
        self.0.message = format!("{prefix}: {self}");
        self
    }

    /// The class of this error.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }
}

impl PartialEq for Error {
    fn eq(&self, other: &Self) -> bool {
        self.0.kind == other.0.kind && self.0.message == other.0.message
    }
}

impl Eq for Error {}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        Self::driver("a call", error.0 as u32)
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::new(ErrorKind::Io(error.kind()), &error).caused_by(error)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

// `fn main() -> Result<()>` and `unwrap` print this form, so it reads as a sentence too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} [{:?}]", self.0.message, self.0.kind)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.0.source.as_deref()?)
    }
}

/// A result of the driver's, which becomes one of ours once it has the name of its call.
pub(crate) trait Named {
    type Value;

    fn named(self, call: &'static str) -> Result<Self::Value>;
}

impl Named for sys::CUresult {
    type Value = ();

    #[inline]
    fn named(self, call: &'static str) -> Result<()> {
        self.result().named(call)
    }
}

impl<T> Named for Result<T, DriverError> {
    type Value = T;

    #[inline]
    fn named(self, call: &'static str) -> Result<T> {
        self.map_err(|error| Error::driver(call, error.0 as u32))
    }
}

/// A driver call that failed. The allocator can class it and print it without allocating.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct DriverFailure {
    pub call: &'static str,
    pub code: u32,
}

impl DriverFailure {
    pub fn kind(self) -> ErrorKind {
        match self.code {
            2 => ErrorKind::OutOfMemory,
            801 => ErrorKind::Unsupported,
            code => ErrorKind::Driver(code),
        }
    }
}

impl fmt::Display for DriverFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (call, code) = (self.call, ResultCode(self.code));
        write!(f, "the CUDA driver answered {call} with {code}")?;
        match self.code {
            712 => f.write_str(": some of the range is pinned already"),
            _ => Ok(()),
        }
    }
}

/// A `CUresult`. cudarc's enum cannot hold a newer driver's codes, and printing its `DriverError`
/// calls the driver, which a stream callback or a forked child must not do.
#[derive(Debug)]
struct ResultCode(u32);

#[rustfmt::skip]
const CODE_NAMES: &[(u32, &str)] = &[
    (1, "INVALID_VALUE"), (2, "OUT_OF_MEMORY"), (3, "NOT_INITIALIZED"), (4, "DEINITIALIZED"),
    (34, "STUB_LIBRARY"), (36, "CALL_REQUIRES_NEWER_DRIVER"), (46, "DEVICE_UNAVAILABLE"),
    (100, "NO_DEVICE"), (101, "INVALID_DEVICE"), (200, "INVALID_IMAGE"), (201, "INVALID_CONTEXT"),
    (205, "MAP_FAILED"), (209, "NO_BINARY_FOR_GPU"), (214, "ECC_UNCORRECTABLE"),
    (216, "CONTEXT_ALREADY_IN_USE"), (217, "PEER_ACCESS_UNSUPPORTED"), (218, "INVALID_PTX"),
    (220, "NVLINK_UNCORRECTABLE"), (221, "JIT_COMPILER_NOT_FOUND"),
    (222, "UNSUPPORTED_PTX_VERSION"), (223, "JIT_COMPILATION_DISABLED"), (226, "CONTAINED"),
    (301, "FILE_NOT_FOUND"), (304, "OPERATING_SYSTEM"), (400, "INVALID_HANDLE"),
    (401, "ILLEGAL_STATE"), (500, "NOT_FOUND"), (600, "NOT_READY"), (700, "ILLEGAL_ADDRESS"),
    (701, "LAUNCH_OUT_OF_RESOURCES"), (702, "LAUNCH_TIMEOUT"),
    (704, "PEER_ACCESS_ALREADY_ENABLED"), (705, "PEER_ACCESS_NOT_ENABLED"),
    (709, "CONTEXT_IS_DESTROYED"), (710, "ASSERT"), (712, "HOST_MEMORY_ALREADY_REGISTERED"),
    (713, "HOST_MEMORY_NOT_REGISTERED"), (714, "HARDWARE_STACK_ERROR"),
    (715, "ILLEGAL_INSTRUCTION"), (716, "MISALIGNED_ADDRESS"), (717, "INVALID_ADDRESS_SPACE"),
    (718, "INVALID_PC"), (719, "LAUNCH_FAILED"), (720, "COOPERATIVE_LAUNCH_TOO_LARGE"),
    (721, "TENSOR_MEMORY_LEAK"), (800, "NOT_PERMITTED"), (801, "NOT_SUPPORTED"),
    (802, "SYSTEM_NOT_READY"), (803, "SYSTEM_DRIVER_MISMATCH"), (810, "MPS_CLIENT_TERMINATED"),
    (900, "STREAM_CAPTURE_UNSUPPORTED"), (901, "STREAM_CAPTURE_INVALIDATED"),
    (902, "STREAM_CAPTURE_MERGE"), (903, "STREAM_CAPTURE_UNMATCHED"),
    (904, "STREAM_CAPTURE_UNJOINED"), (905, "STREAM_CAPTURE_ISOLATION"),
    (906, "STREAM_CAPTURE_IMPLICIT"), (907, "CAPTURED_EVENT"),
    (908, "STREAM_CAPTURE_WRONG_THREAD"), (909, "TIMEOUT"), (911, "EXTERNAL_DEVICE"),
    (999, "UNKNOWN"),
];

impl fmt::Display for ResultCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match CODE_NAMES.iter().find(|(code, _)| *code == self.0) {
            Some((code, name)) => write!(f, "CUDA_ERROR_{name} ({code})"),
            None => write!(f, "CUDA error {}", self.0),
        }
    }
}

impl std::error::Error for ResultCode {}

/// The error of a call that had been given a buffer, with that buffer. `?` turns it into an [`Error`].
pub struct Failed<B> {
    /// What went wrong.
    pub error: Error,
    /// The buffer, which nothing uses any more. A destination may be partly written.
    pub buffer: B,
}

impl<B> From<Failed<B>> for Error {
    fn from(failed: Failed<B>) -> Self {
        failed.error
    }
}

impl<B> fmt::Debug for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<B> fmt::Display for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<B> std::error::Error for Failed<B> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.error.source()
    }
}

#[cfg(test)]
mod tests {
    use std::error::Error as _;

    use super::*;

    #[test]
    fn a_driver_error_names_its_call_and_keeps_its_kind_and_source() {
        let error = sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY.named("cuMemAlloc");
        let error = error.unwrap_err().context("no mirror");
        let code = "CUDA_ERROR_OUT_OF_MEMORY (2)";
        let message = format!("no mirror: the CUDA driver answered cuMemAlloc with {code}");
        assert_eq!(
            (error.kind(), error.to_string()),
            (ErrorKind::OutOfMemory, message)
        );
        assert_eq!(error.source().unwrap().to_string(), code);
        assert_eq!(Error::driver("cuInit", 801).kind(), ErrorKind::Unsupported);
        assert_eq!(
            Error::driver("cuInit", 12345).kind(),
            ErrorKind::Driver(12345)
        );
    }

    #[test]
    fn an_io_error_is_the_source() {
        let error = Error::from(io::Error::from(io::ErrorKind::NotFound));
        assert_eq!(error.kind(), ErrorKind::Io(io::ErrorKind::NotFound));
        assert!(error.source().unwrap().is::<io::Error>());
    }
}
