//! The CPU's part of a staged copy.

use std::ptr;

use crate::transfer::shape::Run;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stores {
    Cached,
    /// Past the caches, which saves reading the destination first. [`publish`] must follow.
    Streaming,
}

/// # Safety
/// `run` names two valid, disjoint ranges of host memory.
pub(super) unsafe fn copy(run: Run, stores: Stores) {
    let (src, dst) = (run.src as *const u8, run.dst as *mut u8);
    #[cfg(target_arch = "x86_64")]
    if stores == Stores::Streaming && run.len >= 1024 && is_x86_feature_detected!("avx") {
        // SAFETY: by the caller's promise, and the CPU has AVX.
        return unsafe { x86::stream(src, dst, run.len) };
    }
    let _ = stores;
    // SAFETY: by the caller's promise.
    unsafe { ptr::copy_nonoverlapping(src, dst, run.len) }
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
    use std::arch::x86_64::{
        __m256i, _MM_HINT_T0, _mm_prefetch, _mm256_loadu_si256, _mm256_stream_si256,
    };
    use std::ptr;

    const LINE: usize = 64;
    const PAGE: usize = 4096;
    /// The hardware prefetches within a page only, so several at once keep more misses in flight.
    const PAGES: usize = 4;

    /// # Safety
    /// The ranges are valid and disjoint, `len` is at least a line, and the CPU has AVX.
    #[target_feature(enable = "avx")]
    pub(super) unsafe fn stream(src: *const u8, dst: *mut u8, len: usize) {
        let line = |at: usize| {
            _mm_prefetch::<_MM_HINT_T0>(src.wrapping_add(at + 4 * LINE).cast());
            // SAFETY: the loops below pass only whole lines, aligned in the destination.
            unsafe {
                let (from, to) = (src.add(at).cast::<__m256i>(), dst.add(at).cast::<__m256i>());
                let (low, high) = (_mm256_loadu_si256(from), _mm256_loadu_si256(from.add(1)));
                _mm256_stream_si256(to, low);
                _mm256_stream_si256(to.add(1), high);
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
