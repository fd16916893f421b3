//! The host forms of `kernels/ordering.cu`.

use cuheap_test::Ptr;

kernels! {
    fn accumulate_u32(n: u64, x: Ptr<u32>, y: Ptr<u32>) {
        for (x, y) in x.read(n).iter().zip(y.write(n)) {
            y.set(y.get().wrapping_add(x.get()));
        }
    }
}
