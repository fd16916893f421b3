//! Tries programs until one fails, and shrinks that one.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use cuheap_support::{on_simulator, sim};
use proptest::test_runner::{Config, RngAlgorithm, TestCaseError, TestError, TestRng, TestRunner};

use super::{Program, Rig, SLOTS, Theme};

fn number_from(variable: &str) -> Option<u32> {
    let text = std::env::var(variable).ok()?;
    let number = text.parse();
    Some(number.unwrap_or_else(|_| panic!("{variable} takes a whole number, not {text:?}")))
}

/// Runs `check` on `cases` programs, or on as many as `CASES` says. `SEED` chooses other programs.
pub fn search(rig: &Rig, theme: Theme, cases: u32, check: impl Fn(&Program) -> Result<(), String>) {
    let seed = number_from("SEED").unwrap_or(0);
    let config = Config {
        cases: number_from("CASES").unwrap_or(cases),
        failure_persistence: None,
        max_shrink_iters: 2000,
        max_shrink_time: 60_000,
        ..Config::default()
    };
    // The test's name goes into the seed, so that tests with like themes try different programs.
    let mut key = seed.to_le_bytes().repeat(8);
    let test = std::thread::current();
    for (at, byte) in test.name().unwrap_or_default().bytes().enumerate() {
        key[at % 32] ^= byte;
    }
    let generator = TestRng::from_seed(RngAlgorithm::ChaCha, &key);
    let attempt = |program: &Program| {
        let violations = || on_simulator().then(sim::violations);
        if on_simulator() {
            let longest = Duration::from_micros(if program.jitter { 400 } else { 0 });
            sim::set_jitter(seed.into(), longest);
        }
        let before = violations();
        let verdict = check(program);
        rig.settle();
        verdict?;
        match violations() == before {
            true => Ok(()),
            false => Err("memory was released under queued work".to_owned()),
        }
    };
    let mut runner = TestRunner::new_with_rng(config, generator);
    let outcome = runner.run(&theme.programs(), |program| {
        attempt(&program).map_err(TestCaseError::fail)
    });
    if let Err(TestError::Fail(why, program)) = outcome {
        let (why, program) = prune(why.to_string(), program, attempt);
        panic!(
            "with SEED={seed}: {why}
{program:?}"
        );
    }
    outcome.unwrap();
}

/// Takes out each step that a failure does not need. proptest leaves some, since it draws steps in
/// groups, and tries each smaller program only once though a race may pass by luck.
fn prune(
    mut why: String,
    mut program: Program,
    attempt: impl Fn(&Program) -> Result<(), String>,
) -> (String, Program) {
    for index in (SLOTS..program.steps.len()).rev() {
        if index < program.steps.len() {
            let smaller = program.without(index);
            // A panic is another failure, such as a context that the first one has poisoned.
            let fails = |_| {
                catch_unwind(AssertUnwindSafe(|| attempt(&smaller)))
                    .ok()?
                    .err()
            };
            if let Some(failure) = (0..3).find_map(fails) {
                (why, program) = (failure, smaller);
            }
        }
    }
    (why, program)
}
