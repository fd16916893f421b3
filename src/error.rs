//! The one error type.

use std::fmt;

use cudarc::driver::DriverError;

/// The result of a cuheap call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. The message says what was asked, what was found and what to do.
#[derive(Clone, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    message: Box<str>,
}

/// The class of an [`Error`], for programs that react to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The CUDA driver is missing, too old, or out of reach in this process.
    NoDriver,
    /// There is no GPU with that ordinal.
    NoDevice,
    /// A driver call failed with this `CUresult`.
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
    /// A file could not be read.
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
}

impl Error {
    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        let message = message.to_string().into();
        Self { kind, message }
    }

    /// The class of this error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl From<DriverError> for Error {
    #[cold]
    fn from(error: DriverError) -> Self {
        // The code's own name, because `DriverError`'s `Debug` calls the driver.
        let (name, code) = (error.0, error.0 as u32);
        Self::new(
            ErrorKind::Driver(code),
            format_args!("the CUDA driver reported {name:?} ({code})"),
        )
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

// `fn main() -> Result<()>` and `unwrap` print this form, so it reads as a sentence too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} [{:?}]", self.message, self.kind)
    }
}

impl std::error::Error for Error {}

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

impl<B> std::error::Error for Failed<B> {}
