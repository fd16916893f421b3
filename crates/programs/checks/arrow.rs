//! A `Pinned` box behind an Arrow buffer, for `scripts/check-ecosystem`.

use std::panic::RefUnwindSafe;
use std::ptr::NonNull;
use std::sync::Arc;

use arrow_buffer::{ArrowNativeType, Buffer, ScalarBuffer};
use cuheap::{Kind, Path, Pinned, Queue};

fn into_arrow<T: ArrowNativeType + RefUnwindSafe>(values: Pinned<[T]>) -> ScalarBuffer<T> {
    // Dereferencing waits for queued work that writes the box.
    let (start, size) = (NonNull::from(&*values).cast(), size_of_val(&*values));
    // SAFETY: moving the box does not move its contents, and nothing can write them any more.
    unsafe { Buffer::from_custom_allocation(start, size, Arc::new(values)) }.into()
}

fn main() -> cuheap::Result<()> {
    let queue = Queue::open(0)?;
    let live = || cuheap::stats().kind(Kind::Pinned).live;
    let expected: Vec<i64> = (0..1 << 20).collect();
    let on_gpu = queue.upload(&expected)?;
    let mut values = Pinned::<[i64]>::try_zeroed(expected.len())?;
    queue.copy_async(&on_gpu, &mut values)?;
    let column = into_arrow(values);
    assert!(column[..] == expected);

    let part = column.slice(3, 500_000);
    drop(column);
    let on_gpu = queue.upload(&part[..])?;
    assert_eq!(queue.last_path(), Some(Path::Pinned));
    assert!(queue.download(&on_gpu)? == expected[3..500_003]);

    let before = live();
    drop(part);
    assert!(before - live() >= size_of_val(&expected[..]));
    Ok(())
}
