//! Why memory could not be had, as a value that needs no allocation.

use std::ffi::CStr;
use std::fmt;

use crate::base::{Bytes, Fallback, Kind, say};
use crate::error::DriverFailure;
use crate::{Error, ErrorKind};

const NOT_INITIALISED: u32 = 3;
const STUB_LIBRARY: u32 = 34;
const NOT_SUPPORTED: u32 = 801;
const DRIVER_MISMATCH: u32 = 803;

/// Whether the context never runs work again once a call has returned `code`.
pub(crate) fn is_fatal(code: u32) -> bool {
    matches!(
        code,
        4 | 226 | 700 | 702 | 710 | 714..=719 | 721 | 810 | 911
    )
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    NoLibrary,
    MissingSymbol(&'static CStr),
    InitFailed(u32),
    NoGpu,
    NoSuchGpu {
        ordinal: usize,
        count: usize,
    },
    /// In a forked child, or during exit.
    Closed,
    /// On a thread that may not call the driver.
    Forbidden,
    NoConcurrentAccess {
        ordinal: usize,
    },
    /// A managed heap was asked of `Heap::new()`.
    SafeConstructor,
    Limit {
        kind: Kind,
        /// The bytes that were asked for.
        wanted: usize,
        held: usize,
        limit: usize,
    },
    /// Another thread is giving memory back behind a running kernel, and the driver would wait for it.
    Unpinning,
    Driver(DriverFailure),
    System {
        call: &'static str,
        errno: i32,
    },
}

impl Refusal {
    /// The system has no room for the allocator's own records.
    pub const NO_RECORDS: Self = Self::System {
        call: "mmap",
        errno: libc::ENOMEM,
    };

    /// The failure of the system call that was just made.
    pub fn system(call: &'static str) -> Self {
        let errno = std::io::Error::last_os_error().raw_os_error().unwrap_or(0);
        Self::System { call, errno }
    }

    /// Whether asking again can never help.
    pub fn is_final(self) -> bool {
        match self {
            Self::Forbidden | Self::Unpinning | Self::System { .. } => false,
            Self::Driver(failure) => failure.code == NOT_SUPPORTED,
            Self::Limit { limit, .. } => limit == 0,
            _ => true,
        }
    }

    /// Whether giving memory back could help.
    pub fn is_shortage(self) -> bool {
        !self.is_final()
            && self != Self::Unpinning
            && matches!(
                self.error_kind(),
                ErrorKind::LimitReached | ErrorKind::OutOfMemory
            )
    }

    /// Whether the request would pass its limit even if nothing else were held.
    pub fn is_hopeless(self) -> bool {
        matches!(self, Self::Limit { wanted, limit, .. } if wanted > limit)
    }

    pub fn error_kind(self) -> ErrorKind {
        match self {
            Self::NoLibrary | Self::MissingSymbol(_) | Self::InitFailed(_) | Self::Closed => {
                ErrorKind::NoDriver
            }
            Self::NoGpu | Self::NoSuchGpu { .. } => ErrorKind::NoDevice,
            Self::Forbidden | Self::NoConcurrentAccess { .. } | Self::SafeConstructor => {
                ErrorKind::Unsupported
            }
            Self::Limit { .. } | Self::Unpinning => ErrorKind::LimitReached,
            Self::System { .. } => ErrorKind::OutOfMemory,
            Self::Driver(failure) => failure.kind(),
        }
    }

    /// Counts plain memory being served instead of `wanted`, and says so the first time.
    #[cold]
    pub fn fall_back(self, wanted: Kind) {
        let reason = match (self, self.error_kind()) {
            (Self::Closed | Self::Forbidden, _) => Fallback::DriverOffLimits,
            (_, ErrorKind::NoDriver) => Fallback::NoDriver,
            (_, ErrorKind::NoDevice) => Fallback::NoDevice,
            (_, ErrorKind::Unsupported) => Fallback::Unsupported,
            (_, ErrorKind::LimitReached) => Fallback::LimitReached,
            _ => Fallback::Refused,
        };
        // The driver being off limits is routine, and a missing GPU is reported where it is found.
        let is_news =
            reason != Fallback::DriverOffLimits && !matches!(self, Self::NoSuchGpu { .. });
        if wanted.counters().count_fallback(reason) && is_news {
            say(format_args!(
                "using plain memory instead of {wanted}: {self}"
            ));
        }
    }

    /// The error for a request of `size` bytes of `kind`.
    #[cold]
    pub fn of_request(self, kind: Kind, size: usize) -> Error {
        Error::from(self).context(format_args!("cannot get {} of {kind} memory", Bytes(size)))
    }
}

impl From<Refusal> for Error {
    #[cold]
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Driver(DriverFailure { call, code }) => Self::driver(call, code),
            _ => Self::new(refusal.error_kind(), refusal),
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::NoLibrary => f.write_str(
                "no CUDA driver was found (libcuda.so.1); install the NVIDIA driver, \
                 or give the container access to a GPU",
            ),
            Self::MissingSymbol(name) => write!(
                f,
                "the CUDA driver lacks {}; update the NVIDIA driver",
                name.to_bytes().escape_ascii()
            ),
            Self::InitFailed(code) => {
                let cure = match code {
                    NOT_INITIALISED => {
                        "in a forked child, fork before the first use of the GPU; otherwise check that `nvidia-smi` works"
                    }
                    STUB_LIBRARY => {
                        "the toolkit's stub was loaded; take its folder off the library path"
                    }
                    DRIVER_MISMATCH => {
                        "the library and the kernel module differ in version; reboot, or reinstall the driver"
                    }
                    _ => "check that `nvidia-smi` works",
                };
                write!(f, "the CUDA driver did not start (error {code}): {cure}")
            }
            Self::NoGpu => f.write_str(
                "the CUDA driver sees no GPU; check `nvidia-smi` and CUDA_VISIBLE_DEVICES",
            ),
            Self::NoSuchGpu { ordinal, count } => write!(
                f,
                "there is no GPU {ordinal}: the driver sees {count}, numbered from 0; \
                 check CUHEAP_DEVICE and CUDA_VISIBLE_DEVICES"
            ),
            Self::Closed => f.write_str(
                "the CUDA driver cannot be used in a forked child or during exit; \
                 fork before the first use of the GPU, or start a new program",
            ),
            Self::Forbidden => f.write_str(
                "the CUDA driver cannot be called from a stream callback; allocate beforehand",
            ),
            Self::NoConcurrentAccess { ordinal } => write!(
                f,
                "GPU {ordinal} lacks concurrent managed access, so touching managed memory while \
                 a kernel runs would crash; use pinned memory"
            ),
            Self::SafeConstructor => f.write_str(
                "`Heap::new()` never serves a managed heap; declare \
                 `static HEAP: Heap = unsafe { Heap::driver_visible() };` and keep its contract",
            ),
            Self::Limit {
                kind, held, limit, ..
            } => {
                let variable = match kind {
                    Kind::Managed => "CUHEAP_MANAGED_LIMIT",
                    _ => "CUHEAP_PINNED_LIMIT",
                };
                let (held, limit) = (Bytes(held), Bytes(limit));
                write!(
                    f,
                    "the {kind} limit of {limit} would be passed, with {held} held already; \
                     free some or raise {variable}"
                )
            }
            Self::Unpinning => f.write_str(
                "the driver is unpinning memory, which waits for running kernels; try again once \
                 they have ended",
            ),
            Self::Driver(failure) => failure.fmt(f),
            // `io::Error`'s own `Display` allocates.
            Self::System { call, errno } => write!(
                f,
                "the system refused {call} ({}); ask for less, or check `ulimit -a`",
                std::io::Error::from_raw_os_error(errno).kind()
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_kernels_failed_assertion_is_fatal_and_a_full_gpu_is_not() {
        assert_eq!([710, 2].map(super::is_fatal), [true, false]);
    }
}
