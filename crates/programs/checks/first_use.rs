//! A new user's first program, for `scripts/check-ecosystem`. Without a driver it must say so.

use cuheap::{Heap, Kind, Path, Pinned, Queue};

#[global_allocator]
static HEAP: Heap = Heap::new();

fn main() {
    let x: Vec<f32> = (0..1 << 20).map(|i| i as f32).collect();
    assert!(cuheap::lookup(x.as_ptr()).is_some());
    match Queue::open(0) {
        Ok(queue) => copy(&queue, &x).unwrap(),
        Err(error) => println!("{error}"),
    }
}

fn copy(queue: &Queue, x: &[f32]) -> Result<(), Box<dyn std::error::Error>> {
    let on_gpu = queue.upload(x)?;
    assert_eq!(queue.last_path(), Some(Path::Pageable));
    assert!(queue.download(&on_gpu)? == x);

    let mut pinned = Pinned::<[f32]>::zeroed(x.len());
    assert_eq!(cuheap::kind_of(pinned.as_ptr()), Kind::Pinned);
    queue.stream().memcpy_dtoh(&on_gpu, &mut pinned)?;
    assert!(*pinned == *x);
    println!("copied both ways");
    Ok(())
}
