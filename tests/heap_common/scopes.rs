//! Scopes, which route one thread's allocations to a kind.

use std::thread;

use cuheap::{Kind, kind_of, lookup, managed_scope, pinned_scope, plain_scope};
use cuheap_support::isolated;

use super::model::{Global, Model};
use super::{ALL_PINNED, MIB, PLAIN, filled, holds_only, with};
use crate::{DRIVER_VISIBLE, HEAP};

fn kind_of_new(len: usize) -> Kind {
    kind_of(filled(len, 1).as_ptr())
}

#[test]
fn a_scope_routes_every_size_on_its_own_thread_only() {
    isolated(PLAIN, || {
        for len in [1, 100, 60_000, 3 * MIB] {
            assert_eq!(kind_of_new(len), Kind::Plain);
            let kept = pinned_scope(|| {
                assert_eq!(plain_scope(|| kind_of_new(len)), Kind::Plain);
                assert_eq!(
                    thread::spawn(move || kind_of_new(len)).join().unwrap(),
                    Kind::Plain
                );
                filled(len, 2)
            });
            assert_eq!(kind_of(kept.as_ptr()), Kind::Pinned);
            let block = lookup(kept.as_ptr()).unwrap();
            let twinned = block.device_address() != Some(block.base() as u64);
            assert!(twinned || DRIVER_VISIBLE);
            drop(kept);
            assert_eq!(kind_of_new(len), Kind::Plain);
        }
    });
}

#[test]
fn a_vector_that_grows_in_a_scope_moves_to_its_kind() {
    isolated(PLAIN, || {
        for len in [9, MIB] {
            let mut output = filled(len, 3);
            pinned_scope(|| output.reserve_exact(1));
            assert_eq!(kind_of(output.as_ptr()), Kind::Pinned);
            output.shrink_to_fit();
            assert_eq!(kind_of(output.as_ptr()), Kind::Pinned);
            assert!(holds_only(&output, 3));
        }
    });
}

#[test]
fn a_panic_ends_a_scope() {
    isolated(ALL_PINNED, || {
        assert!(std::panic::catch_unwind(|| plain_scope(|| panic!("on purpose"))).is_err());
        assert_eq!(kind_of_new(10), Kind::Pinned);
    });
}

#[test]
fn blocks_of_several_scopes_mix() {
    isolated(&with(PLAIN, &[("CUHEAP_MANAGED_LIMIT", "4G")]), || {
        let (mut model, heap) = (Model::default(), Global(&HEAP));
        pinned_scope(|| model.play(&heap, Some(Kind::Pinned), 1, 600));
        // SAFETY: nothing here is copied to a GPU.
        unsafe { managed_scope(|| model.play(&heap, Some(Kind::Managed), 2, 600)) };
        plain_scope(|| model.play(&heap, Some(Kind::Plain), 3, 600));
        model.free_all(&heap);
        assert!((1..5000).all(|len| kind_of_new(len) == Kind::Plain));
    });
}
