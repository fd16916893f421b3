//! The host forms of `kernels/offload.cu`.

use std::ops::Add;

use bytemuck::{Pod, Zeroable};
use cuheap_test::{Ptr, ReadOnly};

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

/// A pointer to anything, which the helpers below offset by bytes.
type Raw<'k> = Ptr<'k, u8>;

/// A `float4`, which the GPU needs aligned.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(16))]
struct Float4([f32; 4]);

fn field<'k, T: Pod>(base: Raw<'k>, offset: u64) -> Ptr<'k, T> {
    base.at(base.address() + offset)
}

fn load<T: Pod>(base: Raw, offset: u64) -> T {
    field(base, offset).read(1)[0].get()
}

/// The pointer and the length of the `Slice` at this offset.
fn slice<'k, T: Pod>(base: Raw<'k>, offset: u64) -> (Ptr<'k, T>, u64) {
    let [data, len]: [u64; 2] = load(base, offset);
    (base.at(data), len)
}

/// The elements, of `size` bytes each, of the `Slice` at this offset.
fn elements(base: Raw<'_>, offset: u64, size: u64) -> impl Iterator<Item = Raw<'_>> {
    let (data, len) = slice(base, offset);
    (0..len).map(move |index| field(data, index * size))
}

fn add<T: Pod + Add<Output = T>>((data, len): (Ptr<T>, u64), value: T) {
    for number in data.write(len) {
        number.set(number.get() + value);
    }
}

fn increment_vectors((data, len): (Ptr<Float4>, u64)) {
    for vector in data.write(len) {
        vector.set(Float4(vector.get().0.map(|number| number + 1.0)));
    }
}

kernels! {
    fn sum_powers_i32(n: u64, power: u32, data: Ptr<i32>, out: Ptr<i64>) {
        let terms = data.read(n).iter().map(|term| i64::from(term.get()).pow(power));
        out.write(1)[0].set(terms.sum());
    }

    fn add_f32(n: u64, value: f32, data: Ptr<f32>) {
        for element in data.write(n) {
            element.set(element.get() + value);
        }
    }

    fn multiply_add_f32(n: u64, b: Ptr<f32>, c: Ptr<f32>, a: Ptr<f32>) {
        let factors = b.read(n).iter().zip(c.read(n));
        for ((b, c), a) in factors.zip(a.write(n)) {
            a.set(c.get().mul_add(b.get(), a.get()));
        }
    }

    fn jacobi_f64(rows: u64, columns: u64, old: Ptr<f64>, new: Ptr<f64>) {
        let (old, new) = (old.read(rows * columns), new.write(rows * columns));
        let (rows, columns) = (rows as usize, columns as usize);
        let inner_cells = |row| row * columns + 1..(row + 1) * columns - 1;
        for i in (1..rows.saturating_sub(1)).flat_map(inner_cells) {
            let around = [i - columns, i + columns, i - 1, i + 1];
            new[i].set(around.iter().map(|&j| old[j].get()).sum::<f64>() * 0.25);
        }
    }

    fn sum_rows_f32(n: u64, layout: [u64; 3], rows: Ptr<u64>, sums: Ptr<f32>) {
        let [words, pointer, len] = layout.map(|word| word as usize);
        let rows = rows.read(n * words as u64).chunks(words);
        for (row, sum) in rows.zip(sums.write(n)) {
            let elements = sums.at::<f32>(row[pointer].get());
            sum.set(elements.read(row[len].get()).iter().map(ReadOnly::get).sum());
        }
    }

    fn sum_nested_f32(rows: Raw, sums: Ptr<f32>) {
        let (_, len) = slice::<u8>(rows, 0);
        for (row, sum) in elements(rows, 0, 16).zip(sums.write(len)) {
            let (data, len) = slice::<f32>(row, 0);
            sum.set(data.read(len).iter().fold(0.0, |sum, term| sum + term.get()));
        }
    }

    fn add_to_rows_u32(n: u64, value: u32, rows: Raw) {
        for row in 0..n {
            add(slice(rows, 16 * row), value);
        }
    }

    fn heat_patches(mesh: Raw) {
        let dt: f32 = load(mesh, 0);
        for patch in elements(mesh, 8, 24) {
            let (power, (data, len)) = (load::<f32>(patch, 4), slice(patch, 8));
            for cell in data.write(len) {
                cell.set(power.mul_add(dt, cell.get()));
            }
            add((field(patch, 0), 1), 1u32);
        }
    }

    fn add_three_levels_u32(value: u32, planes: Raw) {
        let ruin = |slice| field(slice, 0).write(1)[0].set([8, u64::MAX]);
        for plane in elements(planes, 0, 16) {
            for row in elements(plane, 0, 16) {
                add(slice(row, 0), value);
                ruin(row);
            }
            ruin(plane);
        }
    }

    fn increment_padded(all: Raw) {
        for it in elements(all, 0, 112) {
            for offset in [0, 24, 32, 36, 104] {
                add((field(it, offset), 1), 1u8);
            }
            add((field(it, 8), 1), 1.0f64);
            add((field(it, 16), 1), 1u16);
            add((field(it, 20), 1), 1u32);
            add((field(it, 28), 1), 1u32);
            add(slice(it, 40), 1u8);
            increment_vectors((field(it, 64), 1));
            increment_vectors(slice(it, 80));
            add((it.at(load(it, 96)), 1), 1u64);
        }
    }
}
