//! The host forms of `kernels/ordering.cu`.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::host::Ptr;

kernels! {
    "ordering.ptx";

    fn accumulate_u32(gpu, n: u64, x: Ptr<u32>, y: Ptr<u32>) {
        for (x, y) in gpu.read(x, n)?.iter().zip(gpu.write(y, n)?) {
            y.set(y.get().wrapping_add(x.get()));
        }
    }

    fn wait_for_flag(gpu, nanoseconds: u64, flag: Ptr<u32>) {
        // SAFETY: `write` has checked that the word is live and aligned, and the host only uses it
        // as an atomic.
        let flag = unsafe { AtomicU32::from_ptr(gpu.write(flag, 1)?[0].as_ptr()) };
        let deadline = Instant::now() + Duration::from_nanos(nanoseconds);
        while flag.load(SeqCst) == 0 && Instant::now() < deadline {
            sleep(Duration::from_micros(300));
        }
        flag.store(1, SeqCst);
    }
}
