//! The host forms of `kernels/solvers.cu`. They round as the GPU does, operation for operation.

use super::host::Ptr;

kernels! {
    "solvers.ptx";

    fn count_and_add_u32(gpu, n: u64, first: u32, value: u32, data: Ptr<u32>, count: Ptr<u64>) {
        let n = n / 4 * 4;
        let data = if value == 0 { gpu.read(data, n)? } else { gpu.write(data, n)? };
        let mut matches = 0;
        for (index, element) in data.iter().enumerate() {
            matches += u64::from(element.get() == first.wrapping_add(index as u32));
            if value != 0 {
                element.set(element.get().wrapping_add(value));
            }
        }
        let count = &gpu.write(count, 1)?[0];
        count.set(count.get() + matches);
    }

    fn poisson_f64(gpu, side: u64, x: Ptr<f64>, y: Ptr<f64>) {
        let (x, y) = (gpu.read(x, side * side)?, gpu.write(y, side * side)?);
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

    fn axpby_f64(gpu, n: u64, a: f64, x: Ptr<f64>, b: f64, y: Ptr<f64>) {
        for (x, y) in gpu.read(x, n)?.iter().zip(gpu.write(y, n)?) {
            y.set(a.mul_add(x.get(), b * y.get()));
        }
    }

    fn dot_f64(gpu, n: u64, x: Ptr<f64>, y: Ptr<f64>, out: Ptr<f64>) {
        let mut lanes = [0.0; 256];
        for (index, (x, y)) in gpu.read(x, n)?.iter().zip(gpu.read(y, n)?).enumerate() {
            let sum = &mut lanes[index % 256];
            *sum = x.get().mul_add(y.get(), *sum);
        }
        gpu.write(out, 1)?[0].set(lanes.iter().sum());
    }
}
