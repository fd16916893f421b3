//! The paged cache on the GPU. A sequence has the same pages in every tensor.

use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use cudarc::driver::{CudaSlice, CudaStream, DevicePtr};
use rayon::prelude::*;

/// The keys and the values of 32 layers.
pub const TENSORS: usize = 64;

pub struct Cache {
    /// The bytes of one page of one tensor.
    pub page_size: usize,
    /// Where each tensor begins. Attention kernels take a whole tensor's address, so it is the pages'
    /// owners that keep work apart, and not the tensors' borrows.
    pub addresses: Vec<u64>,
    tensors: Vec<CudaSlice<u8>>,
    free: Mutex<Vec<usize>>,
}

pub struct Sequence {
    /// The pages that it owns, which nothing else may read or write.
    pub pages: Vec<usize>,
    /// The pages that it had at first, whose contents it must still have.
    first_pages: Vec<usize>,
}

impl Cache {
    /// A cache in which no two words are alike.
    pub fn new(stream: &Arc<CudaStream>, pages: usize, page_size: usize) -> Result<Self> {
        let mut words = vec![0; pages * page_size / size_of::<u64>()];
        let (mut tensors, mut addresses) = (Vec::new(), Vec::new());
        for tensor in 0..TENSORS {
            let set = |(index, word): (usize, &mut u64)| *word = first_word(tensor, index);
            words.par_iter_mut().enumerate().for_each(set);
            let on_gpu = stream.clone_htod::<u8, [u8]>(bytemuck::cast_slice(&words))?;
            addresses.push(on_gpu.device_ptr(stream).0);
            tensors.push(on_gpu);
        }
        stream.synchronize()?;
        Ok(Self {
            page_size,
            addresses,
            tensors,
            free: Mutex::new((0..pages).collect()),
        })
    }

    pub fn tensor_size(&self) -> usize {
        self.tensors[0].len()
    }

    /// The bytes that so many pages take in all the tensors.
    pub fn size_of(&self, pages: usize) -> usize {
        pages * self.page_size * TENSORS
    }

    pub fn new_sequence(&self, pages: usize) -> Sequence {
        let pages = self.take_pages(pages);
        let first_pages = pages.clone();
        Sequence { pages, first_pages }
    }

    /// Free pages at random places, as in a server that has run for a while. There are enough for every
    /// sequence at once.
    pub fn take_pages(&self, count: usize) -> Vec<usize> {
        let mut free = self.free.lock().unwrap();
        let take = |_| {
            let index = fastrand::usize(..free.len());
            free.swap_remove(index)
        };
        (0..count).map(take).collect()
    }

    pub fn free_pages(&self, pages: Vec<usize>) {
        self.free.lock().unwrap().extend(pages);
    }

    /// Fails unless every byte of `sequences` is as it was at first. No swap may be under way.
    pub fn check(&self, sequences: &[Sequence]) -> Result<()> {
        let page_len = self.page_size / size_of::<u64>();
        let mut words = vec![0u64; self.tensor_size() / size_of::<u64>()];
        for (tensor, on_gpu) in self.tensors.iter().enumerate() {
            let stream = on_gpu.stream();
            stream.memcpy_dtoh::<u8, _, [u8]>(on_gpu, bytemuck::cast_slice_mut(&mut words))?;
            stream.synchronize()?;
            sequences.par_iter().try_for_each(|sequence| {
                for (&page, &first) in sequence.pages.iter().zip(&sequence.first_pages) {
                    let due = (first * page_len..).map(|index| first_word(tensor, index));
                    let found = words[page * page_len..][..page_len].iter().copied();
                    let is_right = found.eq(due.take(page_len));
                    ensure!(is_right, "page {page} of tensor {tensor} is wrong");
                }
                Ok(())
            })?;
        }
        Ok(())
    }
}

fn first_word(tensor: usize, index: usize) -> u64 {
    // Multiplying by an odd number keeps the words distinct, and makes all their bytes vary.
    ((index * TENSORS + tensor + 1) as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15)
}
