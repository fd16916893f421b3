//! The host forms of `kernels/offload.cu`.

use std::cell::Cell;

use super::host::Ptr;

/// The size of a `Vec<f32>` and the places of its pointer and length, in words. Rust does not fix
/// them, so a kernel that follows a `Vec` has to be told.
pub fn vec_layout() -> [u64; 3] {
    let mut sample = Vec::with_capacity(2);
    sample.push(0.0f32);
    // SAFETY: a `Vec` is a pointer, a capacity and a length, in some order.
    let words: [usize; 3] = unsafe { std::mem::transmute_copy(&sample) };
    let place = |value| {
        words
            .iter()
            .position(|&word| word == value)
            .expect("a field") as u64
    };
    [3, place(sample.as_ptr().addr()), place(sample.len())]
}

kernels! {
    "offload.ptx";

    fn sum_powers_i32(gpu, n: u64, power: u32, data: Ptr<i32>, out: Ptr<i64>) {
        let terms = gpu.read(data, n)?.iter().map(|term| i64::from(term.get()).pow(power));
        gpu.write(out, 1)?[0].set(terms.sum());
    }

    fn add_f32(gpu, n: u64, value: f32, data: Ptr<f32>) {
        for element in gpu.write(data, n)? {
            element.set(element.get() + value);
        }
    }

    fn multiply_add_f32(gpu, n: u64, b: Ptr<f32>, c: Ptr<f32>, a: Ptr<f32>) {
        let factors = gpu.read(b, n)?.iter().zip(gpu.read(c, n)?);
        for ((b, c), a) in factors.zip(gpu.write(a, n)?) {
            a.set(c.get().mul_add(b.get(), a.get()));
        }
    }

    fn jacobi_f64(gpu, rows: u64, columns: u64, old: Ptr<f64>, new: Ptr<f64>) {
        let (old, new) = (gpu.read(old, rows * columns)?, gpu.write(new, rows * columns)?);
        let (rows, columns) = (rows as usize, columns as usize);
        let inner_cells = |row| row * columns + 1..(row + 1) * columns - 1;
        for i in (1..rows.saturating_sub(1)).flat_map(inner_cells) {
            let around = [i - columns, i + columns, i - 1, i + 1];
            new[i].set(around.iter().map(|&j| old[j].get()).sum::<f64>() * 0.25);
        }
    }

    fn sum_rows_f32(gpu, n: u64, layout: [u64; 3], rows: Ptr<u64>, sums: Ptr<f32>) {
        let [words, pointer, len] = layout.map(|word| word as usize);
        let rows = gpu.read(rows, n * words as u64)?.chunks(words);
        for (row, sum) in rows.zip(gpu.write(sums, n)?) {
            let elements: Ptr<f32> = bytemuck::cast(row[pointer].get());
            sum.set(gpu.read(elements, row[len].get())?.iter().map(Cell::get).sum());
        }
    }
}
