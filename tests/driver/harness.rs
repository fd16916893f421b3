//! The test support itself: a check that cannot fail would hide every other fault.

use std::panic::catch_unwind;

use cuheap_support::{Gate, isolated, isolated_outcome, random};

use crate::common::*;

#[test]
fn each_isolated_body_runs_alone_with_its_own_variables() {
    for word in ["one", "two"] {
        let body = || println!("{}", std::env::var("WORD").unwrap());
        if let Some(outcome) = isolated_outcome(&[("WORD", word)], body) {
            assert!(outcome.status.success());
            assert_eq!((outcome.stdout.trim(), &*outcome.stderr), (word, ""));
        }
    }
}

#[test]
fn a_panic_in_the_child_fails_the_parent() {
    assert!(catch_unwind(|| isolated(&[], || panic!("on purpose"))).is_err());
}

#[test]
#[should_panic = "never reached its body"]
fn a_child_that_runs_no_body_fails_the_parent() {
    if std::env::var_os("IN_CHILD").is_none() {
        isolated(&[("IN_CHILD", "1")], || {});
    }
}

#[test]
fn random_data_follows_its_seed() {
    assert_eq!(random::bytes(1, 99), random::bytes(1, 99));
    assert_ne!(random::bytes(1, 99), random::bytes(2, 99));
}

#[test]
fn a_gate_holds_its_stream_until_it_is_dropped() {
    alone(|stream| {
        let gate = Gate::on(&stream);
        std::thread::sleep(STALL);
        assert!(is_busy(&stream) && gate.is_shut());
        let began = std::time::Instant::now();
        drop(gate);
        stream.synchronize().unwrap();
        assert!(began.elapsed() < Gate::PATIENCE / 2);
    });
}

#[test]
fn a_gate_that_is_waited_for_opens_by_itself_and_says_so() {
    alone(|stream| {
        let gate = Gate::on(&stream);
        stream.synchronize().unwrap();
        assert!(!gate.is_shut());
    });
}
