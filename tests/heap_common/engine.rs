//! The engine, through `GlobalAlloc`, under every policy.

use cuheap_support::isolated;

use super::model::{Global, play_on_threads};
use super::{PINNED, policies};
use crate::HEAP;

#[test]
fn random_sequences_match_a_model() {
    for (variables, kind) in policies() {
        let every_block = (variables != PINNED).then_some(kind);
        isolated(variables, || play_on_threads(&Global(&HEAP), every_block));
    }
}
