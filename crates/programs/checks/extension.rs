//! An extension module with its own cuheap, for `scripts/check-ecosystem`. A panic aborts.

use std::slice;

use cuheap::{Heap, Pinned, Queue, Route};

#[global_allocator]
static HEAP: Heap = Heap::new();

/// Lends `len` zeros, in a `Pinned` box or on the heap, for the rest of the process.
#[unsafe(no_mangle)]
extern "C" fn lend(len: usize, boxed: bool) -> *mut u32 {
    match boxed {
        true => Box::leak(Box::new(Pinned::<[u32]>::zeroed(len))).as_mut_ptr(),
        false => vec![0; len].leak().as_mut_ptr(),
    }
}

/// Adds one to each element by way of the GPU, and tells whether both copies were direct.
///
/// # Safety
/// The `len` elements at `start` are lent to this call.
#[unsafe(no_mangle)]
unsafe extern "C" fn increment(start: *mut u32, len: usize) -> bool {
    // SAFETY: the caller lends these elements to this call alone.
    let elements = unsafe { slice::from_raw_parts_mut(start, len) };
    let queue = Queue::open(0).unwrap();
    let was_direct = || queue.last_path().unwrap().route() == Route::Direct;
    let mut on_gpu = queue.upload(elements).unwrap();
    let direct_up = was_direct();
    let mut sums = queue.download(&on_gpu).unwrap();
    sums.iter_mut().for_each(|element| *element += 1);
    queue.copy(&sums, &mut on_gpu).unwrap();
    queue.copy(&on_gpu, elements).unwrap();
    direct_up && was_direct()
}
