//! The sorts of segment.

use crate::base::Kind;

/// Where a segment's memory comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Backing {
    Plain = 0,
    /// A twin that is registered at once and stays pinned through a fork: for boxes, pools and allocators.
    Pinned,
    /// A twin that is registered on first use and that a fork makes plain: for `Heap::new()`.
    TwinHeap,
    /// Registered at the program's own address.
    Visible,
    Managed,
    /// A twin that is registered on first use and stays pinned through a fork: for the long blocks of
    /// collections, which may be outgrown or shrunk before the GPU ever sees them.
    TwinOnUse,
}

impl Backing {
    pub const ALL: [Self; 6] = [
        Self::Plain,
        Self::Pinned,
        Self::TwinHeap,
        Self::Visible,
        Self::Managed,
        Self::TwinOnUse,
    ];

    /// Undoes `backing as usize`.
    #[inline]
    pub fn from_index(index: impl Into<usize>) -> Self {
        Self::ALL[index.into().min(Self::ALL.len() - 1)]
    }

    #[inline]
    pub fn kind(self) -> Kind {
        match self {
            Self::Plain => Kind::Plain,
            Self::Pinned | Self::TwinHeap | Self::Visible | Self::TwinOnUse => Kind::Pinned,
            Self::Managed => Kind::Managed,
        }
    }

    pub(super) fn is_twin(self) -> bool {
        self == Self::Pinned || self.is_registered_on_use()
    }

    /// Whether its segments are pageable until the GPU first needs them.
    #[inline]
    pub fn is_registered_on_use(self) -> bool {
        matches!(self, Self::TwinHeap | Self::TwinOnUse)
    }
}
