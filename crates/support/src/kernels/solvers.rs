//! The host forms of `kernels/solvers.cu`. They round as the GPU does, operation for operation.

use cuheap_test::Ptr;

kernels! {
    fn count_and_add_u32(n: u64, first: u32, value: u32, data: Ptr<u32>, count: Ptr<u64>) {
        let n = n / 4 * 4;
        let elements = data.read(n).iter().enumerate();
        let matching = elements.filter(|(index, it)| it.get() == first.wrapping_add(*index as u32));
        let matches = matching.count() as u64;
        if value != 0 {
            super::basic::add(data.write(n), value);
        }
        let count = &count.write(1)[0];
        count.set(count.get() + matches);
    }

    fn poisson_f64(side: u64, x: Ptr<f64>, y: Ptr<f64>) {
        let (x, y) = (x.read(side * side), y.write(side * side));
        let side = side as usize;
        for (i, y) in y.iter().enumerate() {
            let (row, column) = (i / side, i % side);
            let above = if row > 0 { x[i - side].get() } else { 0.0 };
            let below = if row + 1 < side { x[i + side].get() } else { 0.0 };
            let left = if column > 0 { x[i - 1].get() } else { 0.0 };
            let right = if column + 1 < side { x[i + 1].get() } else { 0.0 };
            y.set(x[i].get().mul_add(4.0, -(above + below + left + right)));
        }
    }

    fn axpby_f64(n: u64, a: f64, x: Ptr<f64>, b: f64, y: Ptr<f64>) {
        for (x, y) in x.read(n).iter().zip(y.write(n)) {
            y.set(a.mul_add(x.get(), b * y.get()));
        }
    }

    fn dot_f64(n: u64, x: Ptr<f64>, y: Ptr<f64>, out: Ptr<f64>) {
        let mut lanes = [0.0; 256];
        for (index, (x, y)) in x.read(n).iter().zip(y.read(n)).enumerate() {
            let sum = &mut lanes[index % 256];
            *sum = x.get().mul_add(y.get(), *sum);
        }
        out.write(1)[0].set(lanes.iter().sum());
    }
}
