//! The kinds of memory, the routes of copies, and the reasons for a fallback.

use std::fmt;

/// Where a block lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Kind {
    /// Ordinary pageable host memory.
    Plain,
    /// Page-locked host memory, which the GPU reaches by DMA.
    Pinned,
    /// CUDA managed memory, which migrates between the CPU and the GPU.
    Managed,
    /// The GPU's own memory.
    Device,
}

impl Kind {
    /// Every kind.
    pub const ALL: [Self; 4] = [Self::Plain, Self::Pinned, Self::Managed, Self::Device];
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["plain", "pinned", "managed", "device"][*self as usize])
    }
}

/// The way that a copy's bytes went.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Route {
    /// By DMA, straight from or to pinned memory.
    Direct,
    /// By the CPU and then by DMA, through pinned memory of cuheap's own.
    Staged,
    /// Pageable memory, handed straight to the driver.
    Driver,
    /// From or to managed memory.
    Managed,
    /// Within one GPU, or between two.
    DeviceToDevice,
    /// Within host memory.
    HostToHost,
}

impl Route {
    /// Every route.
    pub const ALL: [Self; 6] = [
        Self::Direct,
        Self::Staged,
        Self::Driver,
        Self::Managed,
        Self::DeviceToDevice,
        Self::HostToHost,
    ];
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Direct => "direct",
            Self::Staged => "staged",
            Self::Driver => "driver",
            Self::Managed => "managed",
            Self::DeviceToDevice => "device to device",
            Self::HostToHost => "host to host",
        })
    }
}

/// Why plain memory was served where another kind was wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Fallback {
    /// There is no usable CUDA driver.
    NoDriver,
    /// There is no such GPU.
    NoDevice,
    /// The machine, or the heap's constructor, does not allow this kind.
    Unsupported,
    /// The kind's limit was reached.
    LimitReached,
    /// The driver or the system refused the memory.
    Refused,
    /// The driver could not be called: in a stream callback, in a forked child, or during exit.
    DriverOffLimits,
}

impl Fallback {
    /// Every reason.
    pub const ALL: [Self; 6] = [
        Self::NoDriver,
        Self::NoDevice,
        Self::Unsupported,
        Self::LimitReached,
        Self::Refused,
        Self::DriverOffLimits,
    ];
}
