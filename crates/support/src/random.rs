//! Test data that is the same for the same seed.

use bytemuck::Pod;
use fastrand::Rng;

/// Fills `values` with random bits. Floats may come out as NaN; see [`floats`].
pub fn fill<T: Pod>(seed: u64, values: &mut [T]) {
    Rng::with_seed(seed).fill(bytemuck::cast_slice_mut(values));
}

/// `len` values of random bits.
pub fn values<T: Pod>(seed: u64, len: usize) -> Vec<T> {
    let mut values = vec![T::zeroed(); len];
    fill(seed, &mut values);
    values
}

/// `len` random bytes.
pub fn bytes(seed: u64, len: usize) -> Vec<u8> {
    values(seed, len)
}

/// `len` floats from 0 up to 1.
pub fn floats(seed: u64, len: usize) -> Vec<f32> {
    let mut rng = Rng::with_seed(seed);
    (0..len).map(|_| rng.f32()).collect()
}
