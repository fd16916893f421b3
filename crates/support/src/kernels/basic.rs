//! The host forms of `kernels/basic.cu`.

use std::cell::Cell;
use std::thread::sleep;
use std::time::Duration;

use cuheap_test::Ptr;

/// What `checksum_u8` gives for these bytes. It depends on where each byte stands.
pub fn checksum(bytes: &[u8]) -> u64 {
    weighted_sum(bytes.len(), |index| bytes[index])
}

/// A plain counted loop, which stays quick in a debug build.
fn weighted_sum(len: usize, byte: impl Fn(usize) -> u8) -> u64 {
    let (mut sum, mut index) = (0u64, 0);
    while index < len {
        let mixed = (index as u64 + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        let weight = (mixed ^ (mixed >> 32)) | 1;
        sum = sum.wrapping_add(weight.wrapping_mul(byte(index) as u64 + 1));
        index += 1;
    }
    sum
}

pub(super) fn add(data: &[Cell<u32>], value: u32) {
    for element in data {
        element.set(element.get().wrapping_add(value));
    }
}

kernels! {
    fn saxpy(n: u64, a: f32, x: Ptr<f32>, y: Ptr<f32>) {
        for (x, y) in x.read(n).iter().zip(y.write(n)) {
            y.set(a.mul_add(x.get(), y.get()));
        }
    }

    fn spin(nanoseconds: u64) {
        sleep(Duration::from_nanos(nanoseconds));
    }

    fn fill_u32(n: u64, value: u32, out: Ptr<u32>) {
        for element in out.write(n) {
            element.set(value);
        }
    }

    fn add_u32(n: u64, value: u32, data: Ptr<u32>) {
        add(data.write(n), value);
    }

    fn slow_add_u32(nanoseconds: u64, n: u64, value: u32, data: Ptr<u32>) {
        sleep(Duration::from_nanos(nanoseconds));
        add(data.write(n), value);
    }

    fn checksum_u8(n: u64, data: Ptr<u8>, out: Ptr<u64>) {
        let data = data.read(n);
        out.write(1)[0].set(weighted_sum(data.len(), |index| data[index].get()));
    }
}
