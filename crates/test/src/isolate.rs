//! Runs part of a test in a process of its own.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io::Write;
use std::panic::{AssertUnwindSafe, Location, catch_unwind};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::mpsc;
use std::time::Duration;

/// Tells a child which call's body to run.
const CHOSEN_CALL: &str = "CUHEAP_TEST_CALL";
/// A child prints it on reaching that body.
const BODY_STARTS: &str = "\n--- isolated body ---\n";
const SKIPPED: &str = "SKIPPED ";
const TIME_LIMIT: Duration = Duration::from_secs(180);

/// How a child ended, and what it printed.
#[derive(Debug)]
pub struct Outcome {
    /// Success if the body returned, 101 if it panicked.
    pub status: ExitStatus,
    /// From the start of the body.
    pub stdout: String,
    /// From the start of the process.
    pub stderr: String,
}

impl Outcome {
    /// Fails, and shows what the child printed, unless its body returned. `variables` name the child.
    #[track_caller]
    pub fn assert_success(&self, variables: &[(&str, &str)]) {
        let Self {
            status,
            stdout,
            stderr,
        } = self;
        assert!(
            status.success(),
            "the child with {variables:?} ended with {status}\n{stdout}{stderr}"
        );
    }
}

/// Runs `body` in a child process with these variables added, and fails if the child does.
///
/// The child runs the calling `#[test]` alone, from its start, passes over its other isolated
/// bodies, and exits after this one. So a test may call this many times, but from its own thread
/// only, and should do little else.
///
/// A variable that starts with `CUHEAP_SIM_` puts the child on the simulator, even beside a GPU. A
/// child that takes over three minutes is killed.
///
/// ```
/// cuheap_test::init!();
///
/// cuheap_test::isolated(&[("CUHEAP_SIM_DEVICE_BYTES", "256M")], || {
///     let stream = cudarc::driver::CudaContext::new(0).unwrap().default_stream();
///     assert!(stream.alloc_zeros::<u8>(300 << 20).is_err());
/// });
/// ```
#[track_caller]
pub fn isolated(variables: &[(&str, &str)], body: impl FnOnce()) {
    if let Some(outcome) = isolated_outcome(variables, body) {
        outcome.assert_success(variables);
    }
}

/// Runs `body` on a simulator of its own, even beside a GPU. Other tests then neither disturb its counts
/// nor meet its faults. It is [`isolated`] with `CUHEAP_SIM=1`.
#[track_caller]
pub fn simulated(body: impl FnOnce()) {
    isolated(&[("CUHEAP_SIM", "1")], body);
}

/// Like [`isolated`], but leaves the verdict to the caller. It still fails if the child hangs or
/// never reaches the body.
///
/// `None` means that there is nothing to judge: this is the child of a later call, which the test must
/// go on to.
#[track_caller]
pub fn isolated_outcome(variables: &[(&str, &str)], body: impl FnOnce()) -> Option<Outcome> {
    isolated_unless(None, variables, body)
}

/// Like [`isolated_outcome`], but with a reason it skips. Only the parent decides that, as the child has
/// other variables.
#[track_caller]
pub fn isolated_unless(
    reason_to_skip: Option<&str>,
    variables: &[(&str, &str)],
    body: impl FnOnce(),
) -> Option<Outcome> {
    let call = name_call(Location::caller());
    if let Ok(chosen) = std::env::var(CHOSEN_CALL) {
        if chosen == call {
            // SAFETY: this only asks for a signal, so that a hung child dies with its parent.
            unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) };
            print!("{BODY_STARTS}");
            // The rest of the test must not see the panic: it might take it for a pass.
            let panicked = catch_unwind(AssertUnwindSafe(body)).is_err();
            std::process::exit(if panicked { 101 } else { 0 });
        }
        return None;
    }
    if let Some(why) = reason_to_skip {
        skip(why);
        return None;
    }
    let outcome = run_child(&call, variables);
    outcome
        .stderr
        .lines()
        .filter(|line| line.starts_with(SKIPPED))
        .for_each(report);
    Some(outcome)
}

/// A name that parent and child agree on: the place, and how often this test has been there.
fn name_call(place: &'static Location<'static>) -> String {
    thread_local!(static VISITS: RefCell<HashMap<&'static Location<'static>, usize>> = RefCell::default());
    VISITS.with_borrow_mut(|visits| {
        let visit = visits.entry(place).or_default();
        *visit += 1;
        format!("{place}#{visit}")
    })
}

/// Says that the calling test is skipped, past the harness's capture: `return skip("why")`.
pub fn skip(why: &str) {
    let thread = std::thread::current();
    let test = thread.name().unwrap_or("test");
    report(&format!("{SKIPPED}{test}: {why}"));
}

/// One write, so that the lines of parallel tests do not mix.
fn report(line: &str) {
    _ = std::io::stderr().write_all(format!("{line}\n").as_bytes());
}

#[track_caller]
fn run_child(call: &str, variables: &[(&str, &str)]) -> Outcome {
    let thread = std::thread::current();
    let test = thread
        .name()
        .expect("call this from the test's own thread, whose name says which test to run");
    let is_simulated = variables.iter().any(|it| it.0.starts_with("CUHEAP_SIM_"));
    let child = Command::new(std::env::current_exe().expect("the test binary has a path"))
        .args([
            test,
            "--exact",
            "--nocapture",
            "--include-ignored",
            "--test-threads=1",
        ])
        .envs([(CHOSEN_CALL, call), ("CUHEAP_SIM_QUIET", "1")])
        .envs(is_simulated.then_some(("CUHEAP_SIM", "1")))
        .envs(variables.iter().copied())
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .expect("the test binary starts");

    let id = child.id();
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || sender.send(child.wait_with_output().expect("the child is ours")));
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let Ok(output) = receiver.recv_timeout(TIME_LIMIT) else {
        // SAFETY: the child has not been reaped, so the id is still its own.
        unsafe { libc::kill(id as i32, libc::SIGKILL) };
        let output = receiver.recv_timeout(Duration::from_secs(5));
        let printed = output
            .map(|it| text(&it.stdout) + &text(&it.stderr))
            .unwrap_or_default();
        panic!("the child with {variables:?} hung for {TIME_LIMIT:?}\n{printed}");
    };

    let (status, stdout, stderr) = (output.status, text(&output.stdout), text(&output.stderr));
    let Some((_, stdout)) = stdout.split_once(BODY_STARTS) else {
        panic!("the child with {variables:?} never reached its body ({status})\n{stdout}{stderr}");
    };
    Outcome {
        status,
        stdout: stdout.to_owned(),
        stderr,
    }
}
