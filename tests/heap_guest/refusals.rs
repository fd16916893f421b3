//! What the driver or a limit refuses is not asked for again and again, and counts in no peak.

use cuheap::{Kind, Pinned, Pool, Queue};
use cuheap_support::{isolated, isolated_outcome, sim};

use crate::{MIB, counters};

#[test]
fn a_refused_attempt_is_in_no_peak() {
    isolated(&[("CUHEAP_SIM_MAX_PIN_BYTES", "8388608")], || {
        let pool = Pool::new(Kind::Pinned, usize::MAX).unwrap();
        Pinned::<[u8]>::try_zeroed_in(64 * MIB, &pool).unwrap_err();
        assert_eq!(
            (pool.stats().peak, counters(Kind::Pinned).peak_reserved),
            (0, 0)
        );
    });
}

#[test]
fn a_driver_that_cannot_register_is_asked_once() {
    isolated(&[("CUHEAP_SIM", "1")], || {
        let _fault = sim::fail_nth_call_to("cuMemHostRegister", 1, 801);
        assert!((0..100).all(|_| Pinned::<[u8]>::zeroed(MIB).kind() == Kind::Plain));
        assert_eq!(sim::calls("cuMemHostRegister"), 1);
    });
}

#[test]
fn a_gpu_that_refuses_a_context_is_seldom_asked() {
    const CALL: &str = "cuDevicePrimaryCtxRetain";
    isolated(&[("CUHEAP_SIM", "1")], || {
        let _full = sim::refuse(CALL, 2);
        for _ in 0..3000 {
            assert_eq!(Pinned::<[u8]>::zeroed(100).kind(), Kind::Plain);
        }
        assert!((1..10).contains(&sim::calls(CALL)), "{}", sim::calls(CALL));
    });
}

#[test]
fn a_device_that_does_not_exist_is_named_once_when_staging_needs_it() {
    let outcome = isolated_outcome(&[("CUHEAP_DEVICE", "77")], || {
        let queue = Queue::open(0).unwrap();
        for _ in 0..3 {
            queue.upload(&vec![1u8; 32 * MIB]).unwrap();
        }
    });
    if let Some(outcome) = outcome {
        assert!(outcome.status.success(), "{outcome:?}");
        assert_eq!(outcome.stderr.matches("no GPU 77").count(), 1);
    }
}
