//! The module that `scripts/check-ecosystem` adds to another crate, so that its tests use `Heap`.

#![allow(unsafe_code)]

#[global_allocator]
static HEAP: cuheap::Heap = match option_env!("DRIVER_VISIBLE") {
    // SAFETY: these crates make no CUDA calls.
    Some(_) => unsafe { cuheap::Heap::driver_visible() },
    None => cuheap::Heap::new(),
};

#[test]
fn heap_is_of_the_expected_kind() {
    let block = std::vec![0u8; 8];
    assert!(cuheap::lookup(block.as_ptr()).is_some());
    let kind = std::format!("{:?}", cuheap::kind_of(block.as_ptr()));
    assert_eq!(kind, std::env::var("EXPECTED_KIND").unwrap());
}
