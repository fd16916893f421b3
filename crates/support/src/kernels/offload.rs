//! The host forms of `kernels/offload.cu`.

use std::cell::Cell;
use std::ops::Add;

use bytemuck::Pod;

use super::host::{Gpu, Ptr, Trap};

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

fn at<T: Pod>(address: u64) -> Ptr<T> {
    bytemuck::cast(address)
}

fn load<T: Pod>(gpu: &Gpu, address: u64) -> Result<T, Trap> {
    Ok(gpu.read(at(address), 1)?[0].get())
}

/// The addresses of the elements, of `size` bytes each, of the `Slice` at `address`.
fn elements(gpu: &Gpu, address: u64, size: u64) -> Result<impl Iterator<Item = u64>, Trap> {
    let [data, len]: [u64; 2] = load(gpu, address)?;
    Ok((0..len).map(move |index| data + index * size))
}

/// Adds `value` to the `len` numbers at `address`.
fn add<T: Pod + Add<Output = T>>(
    gpu: &Gpu,
    [address, len]: [u64; 2],
    value: T,
) -> Result<(), Trap> {
    for number in gpu.write(at::<T>(address), len)? {
        number.set(number.get() + value);
    }
    Ok(())
}

/// Adds 1 to the `len` of `float4` at `address`.
fn increment_vectors(gpu: &Gpu, [address, len]: [u64; 2]) -> Result<(), Trap> {
    match address.is_multiple_of(16) {
        true => add(gpu, [address, 4 * len], 1.0f32),
        false => Err(Trap::MisalignedAddress),
    }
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

    fn sum_nested_f32(gpu, rows: u64, sums: Ptr<f32>) {
        let [data, len]: [u64; 2] = load(gpu, rows)?;
        for (row, sum) in gpu.read(at::<[u64; 2]>(data), len)?.iter().zip(gpu.write(sums, len)?) {
            let [data, len] = row.get();
            sum.set(gpu.read(at::<f32>(data), len)?.iter().fold(0.0, |sum, term| sum + term.get()));
        }
    }

    fn add_to_rows_u32(gpu, n: u64, value: u32, rows: Ptr<[u64; 2]>) {
        for row in gpu.read(rows, n)? {
            add(gpu, row.get(), value)?;
        }
    }

    fn heat_patches(gpu, mesh: u64) {
        let dt: f32 = load(gpu, mesh)?;
        for patch in elements(gpu, mesh + 8, 24)? {
            let (power, [data, len]): (f32, [u64; 2]) = (load(gpu, patch + 4)?, load(gpu, patch + 8)?);
            for cell in gpu.write(at::<f32>(data), len)? {
                cell.set(power.mul_add(dt, cell.get()));
            }
            add(gpu, [patch, 1], 1u32)?;
        }
    }

    fn add_three_levels_u32(gpu, value: u32, planes: u64) {
        let ruin = |slice| gpu.write(at(slice), 1).map(|slice| slice[0].set([8, u64::MAX]));
        for plane in elements(gpu, planes, 16)? {
            for row in elements(gpu, plane, 16)? {
                add(gpu, load(gpu, row)?, value)?;
                ruin(row)?;
            }
            ruin(plane)?;
        }
    }

    fn increment_padded(gpu, all: u64) {
        for it in elements(gpu, all, 112)? {
            for offset in [0, 24, 32, 36, 104] {
                add(gpu, [it + offset, 1], 1u8)?;
            }
            add(gpu, [it + 8, 1], 1.0f64)?;
            add(gpu, [it + 16, 1], 1u16)?;
            add(gpu, [it + 20, 1], 1u32)?;
            add(gpu, [it + 28, 1], 1u32)?;
            add(gpu, load(gpu, it + 40)?, 1u8)?;
            increment_vectors(gpu, [it + 64, 1])?;
            increment_vectors(gpu, load(gpu, it + 80)?)?;
            add(gpu, [load(gpu, it + 96)?, 1], 1u64)?;
        }
    }
}
