//! Letting go of a buffer that is pinned in place.

use cuheap::PinnedInPlace;
use cuheap_support::Gate;
use cuheap_support::sim::{self, Memory};

use crate::common::*;

const LEN: usize = 256 * KIB;

#[test]
fn a_failed_unpin_is_an_error_and_a_good_one_gives_the_buffer_back() {
    alone_with(&[("CUHEAP_SIM", "1")], || {
        let _queue = queue();
        let registered = || sim::usage(Memory::Registered).live;
        let before = registered();
        let pinned = PinnedInPlace::new(vec![1u32; LEN]).unwrap();
        assert_eq!((pinned.len(), registered()), (LEN, before + 1));
        assert_all(&pinned.unpin().unwrap(), 1);
        assert_eq!(registered(), before);

        let pinned = PinnedInPlace::new(vec![1u32; LEN]).unwrap();
        let _fault = sim::fail_nth_call_to("cuMemHostUnregister", 1, 999);
        assert!(pinned.unpin().is_err());
    });
}

#[test]
fn dropping_a_buffer_neither_waits_for_a_kernel_nor_holds_up_a_launch() {
    alone(|queue| {
        let other = queue.sibling().unwrap();
        let pinned = PinnedInPlace::new(vec![1u32; LEN]).unwrap();
        let gate = Gate::on(queue.stream());
        drop(pinned);
        // Time for a background thread to start an unpin.
        std::thread::sleep(10 * BRIEF);
        stall(&other, BRIEF);
        assert!(gate.is_shut());
    });
}
