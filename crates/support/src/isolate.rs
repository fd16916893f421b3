//! Runs part of a test in a process of its own.

use std::cell::RefCell;
use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, Location, catch_unwind};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use crate::{SKIPPED, managed_allowed, on_simulator, report, skip};

/// Tells a child which call's body to run.
const CHOSEN_CALL: &str = "CUHEAP_TEST_CALL";
/// A child prints it on reaching that body.
const BODY_STARTS: &str = "\n--- isolated body ---\n";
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

/// Runs `body` in a child process with these variables added, and fails if the child does.
///
/// The child runs the calling `#[test]` alone, from its start, passes over its other isolated
/// bodies, and exits after this one. So a test may call this many times, but from its own thread
/// only, and should do little else.
///
/// On a GPU, it skips if a variable starts with `CUHEAP_SIM`, or if it would lift the ban on
/// managed memory.
///
/// ```no_run
/// for policy in ["plain", "pinned"] {
///     cuheap_support::isolated(&[("CUHEAP_POLICY", policy)], || {
///         assert_eq!(std::env::var("CUHEAP_POLICY").unwrap(), policy);
///     });
/// }
/// ```
#[track_caller]
pub fn isolated(variables: &[(&str, &str)], body: impl FnOnce()) {
    if let Some(Outcome {
        status,
        stdout,
        stderr,
    }) = isolated_outcome(variables, body)
    {
        assert!(
            status.success(),
            "the child with {variables:?} ended with {status}\n{stdout}{stderr}"
        );
    }
}

/// Like [`isolated`], but leaves the verdict to the caller. It still fails if the child hangs or
/// never reaches the body.
///
/// `None` means that there is nothing to judge: the call was skipped, or this is the child of a
/// later call, which the test must go on to.
#[track_caller]
pub fn isolated_outcome(variables: &[(&str, &str)], body: impl FnOnce()) -> Option<Outcome> {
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
    if let Some(why) = reason_to_skip(variables) {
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

fn reason_to_skip(variables: &[(&str, &str)]) -> Option<&'static str> {
    variables.iter().find_map(|&(name, value)| match name {
        _ if name.starts_with("CUHEAP_SIM") && !on_simulator() => Some("needs the simulator"),
        "CUHEAP_MANAGED_LIMIT" if value != "0" && !managed_allowed() => {
            Some("needs managed memory")
        }
        _ => None,
    })
}

#[track_caller]
fn run_child(call: &str, variables: &[(&str, &str)]) -> Outcome {
    let thread = std::thread::current();
    let test = thread
        .name()
        .expect("the harness names a test's thread after the test");
    let child = Command::new(std::env::current_exe().expect("the test binary has a path"))
        .args([
            test,
            "--exact",
            "--nocapture",
            "--include-ignored",
            "--test-threads=1",
        ])
        .envs([(CHOSEN_CALL, call), ("CUHEAP_SIM_QUIET", "1")])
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
