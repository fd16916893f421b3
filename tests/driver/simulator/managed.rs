use cudarc::driver::sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL;
use cuheap_support::kernels::stall;
use cuheap_support::sim::{self, Advice, Place, Prefetch};

use super::simulated;
use crate::common::*;

pub fn managed(bytes: usize) -> u64 {
    assert!(cuheap_support::managed_allowed());
    let mut address = 0;
    call!(cuMemAllocManaged(
        &mut address,
        bytes,
        CU_MEM_ATTACH_GLOBAL as u32
    ));
    address
}

fn first_word(address: u64) -> u32 {
    // SAFETY: these tests pass live managed memory.
    unsafe { (address as *const u32).read_volatile() }
}

#[test]
fn managed_memory_is_dirty_barely_aligned_and_absent_after_fork() {
    simulated(&[], || {
        let stream = new_stream();
        let block = managed(MIB);
        assert_eq!(block % 512, 256);
        let dirt = first_word(block);
        assert_ne!(dirt, 0);
        stall(&stream, STALL);
        add(&stream, 1, 1, block);
        assert_eq!(first_word(block), dirt);
        stream.synchronize().unwrap();
        assert_eq!(first_word(block), dirt + 1);
        assert_eq!(in_forked_child(|| !is_readable(block)), 0);
    });
}

#[test]
fn without_concurrent_access_any_kernel_shuts_the_cpu_out() {
    simulated(&[("CUHEAP_SIM_CONCURRENT_MANAGED", "0")], || {
        let stream = new_stream();
        let block = managed(PAGE);
        let before = first_word(block);
        stall(&stream, STALL);
        assert!(!is_readable(block));
        add(&stream, 1, 1, block);
        stream.synchronize().unwrap();
        assert_eq!(first_word(block), before + 1);
    });
}

#[test]
fn advice_covers_whole_pages_and_prefetches_are_logged() {
    simulated(&[], || {
        let _stream = new_stream();
        let block = managed(4 * PAGE);
        let advise: extern "C" fn(u64, usize, u32, i32) -> u32 = symbol("cuMemAdvise").unwrap();
        let prefetch: extern "C" fn(u64, usize, i32, usize) -> u32 =
            symbol("cuMemPrefetchAsync").unwrap();
        let advice_at = |offset| sim::advice((block as usize + offset) as *const u8);
        let (set_preferred, unset_preferred) = (3, 4);
        assert_eq!(advise(block, 1, set_preferred, 0), 0);
        assert_eq!(advice_at(100).unwrap().preferred, Place::Gpu(0));
        assert_eq!(advice_at(PAGE), Some(Advice::default()));
        assert_eq!(advise(block, 4 * PAGE, unset_preferred, 0), 0);
        assert_eq!(
            (advice_at(100), advice_at(4 * PAGE)),
            (Some(Advice::default()), None)
        );

        assert_eq!(
            [prefetch(block, 10, -1, 0), prefetch(block, 5 * PAGE, 0, 0)],
            [0, 1]
        );
        assert_eq!(
            sim::prefetches(),
            [Prefetch {
                address: block as usize,
                bytes: 10,
                to: Place::Host
            }]
        );
    });
}
