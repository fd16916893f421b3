//! The CPU's part of a staged copy.

use std::ptr;

use crate::copy::shape::Run;

/// Where a copy leaves what it writes. [`publish`] must follow it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stores {
    /// In this core's caches.
    Cached,
    /// In memory, which saves reading the destination first.
    Streaming,
    /// In the cache that all cores share. It costs a thread more than streaming does, but the GPU
    /// then reads at full speed, which it cannot from memory that the CPU is busy with.
    Shared,
}

/// Whether this CPU has the instruction that [`Stores::Shared`] needs to be of use.
pub(super) fn can_store_shared() -> bool {
    #[cfg(target_arch = "x86_64")]
    return *x86::HAS_CLDEMOTE;
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// # Safety
/// `run` names two valid, disjoint ranges of host memory.
pub(super) unsafe fn copy(run: Run, stores: Stores) {
    let (src, dst) = (run.src as *const u8, run.dst as *mut u8);
    match stores {
        #[cfg(target_arch = "x86_64")]
        Stores::Streaming | Stores::Shared
            if run.len >= 1024 && is_x86_feature_detected!("avx") =>
        {
            let by_lines = match stores {
                Stores::Shared => x86::by_lines::<true>,
                _ => x86::by_lines::<false>,
            };
            // SAFETY: the ranges are valid and disjoint, longer than a line, and the CPU has AVX.
            unsafe { by_lines(src, dst, run.len) }
        }
        // SAFETY: the caller has given two valid, disjoint ranges.
        _ => unsafe { ptr::copy_nonoverlapping(src, dst, run.len) },
    }
}

/// Starts fetching `len` bytes at `address` into this core's cache, for writing. It never faults.
pub(super) fn prefetch_for_writing(_address: u64, _len: usize) {
    #[cfg(target_arch = "x86_64")]
    for line in (_address.._address + _len as u64).step_by(64) {
        // SAFETY: it is only a hint. The intrinsic would need a target feature to ask for writing.
        unsafe { std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly)) };
    }
}

/// Orders this thread's streaming stores before its later ones, which ordinary fences do not.
pub(super) fn publish() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has SSE.
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::asm;
    use std::arch::x86_64::{
        __cpuid, __cpuid_count, __m256i, _MM_HINT_T0, _mm_prefetch, _mm256_loadu_si256,
        _mm256_stream_si256,
    };
    use std::ptr;
    use std::sync::LazyLock;

    const LINE: usize = 64;
    const PAGE: usize = 4096;
    /// The hardware prefetches within a page only, so several at once keep more misses in flight.
    const PAGES: usize = 4;

    #[allow(unused_unsafe, reason = "Rust 1.88 needs it")]
    pub(super) static HAS_CLDEMOTE: LazyLock<bool> = LazyLock::new(|| {
        // SAFETY: every x86-64 processor has `cpuid`.
        unsafe { __cpuid(0).eax >= 7 && __cpuid_count(7, 0).ecx & 1 << 25 != 0 }
    });

    /// # Safety
    /// The ranges are valid and disjoint, `len` is at least a line, and the CPU has AVX.
    #[target_feature(enable = "avx")]
    pub(super) unsafe fn by_lines<const SHARED: bool>(src: *const u8, dst: *mut u8, len: usize) {
        let line = |at: usize| {
            // SAFETY: the loops below pass only whole lines, aligned in the destination. The
            // hints never fault, and a CPU that lacks them ignores them.
            unsafe {
                _mm_prefetch::<_MM_HINT_T0>(src.wrapping_add(at + 8 * LINE).cast());
                let (from, to) = (src.add(at).cast::<__m256i>(), dst.add(at).cast::<__m256i>());
                let (low, high) = (_mm256_loadu_si256(from), _mm256_loadu_si256(from.add(1)));
                if SHARED {
                    to.write(low);
                    to.add(1).write(high);
                    asm!("prefetchw [{0} + 256]", "cldemote [{0} - 64]", in(reg) to, options(nostack));
                } else {
                    _mm256_stream_si256(to, low);
                    _mm256_stream_si256(to.add(1), high);
                }
            }
        };
        let mut at = dst.align_offset(LINE);
        // SAFETY: the head is shorter than a line.
        unsafe { ptr::copy_nonoverlapping(src, dst, at) };
        while len - at >= PAGES * PAGE {
            for offset in (at..at + PAGE).step_by(LINE) {
                (0..PAGES).for_each(|page| line(offset + page * PAGE));
            }
            at += PAGES * PAGE;
        }
        while len - at >= LINE {
            line(at);
            at += LINE;
        }
        // SAFETY: this is the rest of the ranges.
        unsafe { ptr::copy_nonoverlapping(src.add(at), dst.add(at), len - at) };
    }
}
