//! The heap leaves a program its threads, its signals and its end.
//!
//! The harness has threads of its own, so a forked child plays the program.

use std::sync::mpsc;
use std::time::Duration;

use cuheap::{Pinned, Queue};
use cuheap_support::{isolated, isolated_outcome};

use crate::common::forking::{forked, wait_status_of};
use crate::common::{MIB, PINNED, PLAIN, eventually, filled};
use crate::memory::{Growth, status};

/// Runs `program` as the only thread of a process.
fn alone(program: impl FnOnce()) {
    let succeeds = || std::panic::catch_unwind(std::panic::AssertUnwindSafe(program)).is_ok();
    forked(succeeds, || ());
}

/// The blocked signals of each of cuheap's threads, with its name.
fn our_threads() -> Vec<(String, u64)> {
    let describe = |task: std::io::Result<std::fs::DirEntry>| {
        let text = std::fs::read_to_string(task.ok()?.path().join("status")).ok()?;
        let field = |name| text.lines().find_map(|line| line.strip_prefix(name));
        let blocked = u64::from_str_radix(field("SigBlk:\t")?, 16).ok()?;
        Some((field("Name:\tcuheap-")?.to_string(), blocked))
    };
    let tasks = std::fs::read_dir("/proc/self/task").unwrap();
    tasks.filter_map(describe).collect()
}

fn has_janitor() -> bool {
    drop(filled(20 * MIB, 1));
    our_threads().iter().any(|(name, _)| name == "janitor")
}

/// Starts a second thread, which ends once the sender is dropped.
fn second_thread() -> mpsc::Sender<()> {
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || receiver.recv());
    sender
}

#[test]
fn a_program_with_one_thread_gets_no_other_and_still_gives_memory_back() {
    for variables in [PLAIN, PINNED] {
        isolated(variables, || {
            alone(|| {
                let growth = Growth::from_now();
                drop(filled(20 * MIB, 1));
                drop(filled(200 * MIB, 1));
                growth.assert_near(0);
                assert_eq!(status("Threads"), 1);
            });
            alone(|| {
                let growth = Growth::from_now();
                drop(Vec::from_iter((0..200_000).map(|_| filled(500, 1))));
                growth.assert_near(0);
                assert_eq!(status("Threads"), 1);
            });
        });
    }
}

#[test]
fn a_loop_on_one_thread_stops_faulting_its_buffer_in() {
    let faults = || {
        // SAFETY: all zeros are a valid record, which the call only writes.
        unsafe {
            let mut usage: libc::rusage = std::mem::zeroed();
            libc::getrusage(libc::RUSAGE_SELF, &mut usage);
            usage.ru_minflt
        }
    };
    let is_free_of_faults = || {
        (0..3).for_each(|_| drop(filled(20 * MIB, 1)));
        let before = faults();
        (0..3).for_each(|_| drop(filled(20 * MIB, 1)));
        faults() - before < 10
    };
    isolated(PLAIN, || alone(|| eventually(is_free_of_faults)));
}

#[test]
fn the_janitor_leaves_with_the_programs_second_thread() {
    isolated(PLAIN, || {
        alone(|| {
            let second = second_thread();
            eventually(has_janitor);
            drop(second);
            eventually(|| status("Threads") == 1);
        });
    });
}

#[test]
fn a_process_ends_with_the_programs_last_thread() {
    isolated(PLAIN, || {
        alone(|| {
            let second = second_thread();
            eventually(has_janitor);
            drop(second);
            // SAFETY: it ends only this thread, as `pthread_exit` would but with no unwinding.
            unsafe { libc::syscall(libc::SYS_exit, 0) };
        });
    });
}

#[test]
fn a_thread_that_could_not_start_is_tried_again() {
    unsafe extern "C" {
        fn pthread_setattr_default_np(attributes: *const libc::pthread_attr_t) -> libc::c_int;
    }
    let set_default_stack = |size| {
        // SAFETY: the attributes are initialised before they are used.
        unsafe {
            let mut attributes = std::mem::zeroed();
            libc::pthread_attr_init(&mut attributes);
            libc::pthread_attr_setstacksize(&mut attributes, size);
            assert_eq!(pthread_setattr_default_np(&attributes), 0);
        }
    };
    isolated(PLAIN, || {
        alone(|| {
            let (_second, growth) = (second_thread(), Growth::from_now());
            set_default_stack(1 << 60);
            std::thread::sleep(Duration::from_millis(50));
            drop(filled(200 * MIB, 1));
            assert_eq!(our_threads(), []);
            growth.assert_near(0);
            set_default_stack(MIB);
            eventually(|| (drop(filled(200 * MIB, 1)), has_janitor()).1);
        });
    });
}

#[test]
fn no_thread_of_ours_takes_a_signal() {
    isolated(PLAIN, || {
        let queue = Queue::open(0).unwrap();
        let on_gpu = queue.upload(&filled(64 * MIB, 1)).unwrap();
        pollster::block_on(queue.download_async(&on_gpu, filled(64 * MIB, 0)).unwrap()).unwrap();
        eventually(has_janitor);
        for (name, blocked) in our_threads() {
            for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGUSR1, libc::SIGCHLD] {
                assert!(blocked >> (signal - 1) & 1 != 0, "{name} takes {signal}");
            }
        }
    });
}

#[test]
fn a_child_that_cannot_have_its_copy_stops_and_says_why() {
    let outcome = isolated_outcome(PLAIN, || {
        let mut data = Pinned::<[u8]>::try_zeroed(128 * MIB).unwrap();
        let most = (status("VmSize") + 32 * MIB) as u64;
        let limit = libc::rlimit {
            rlim_cur: most,
            rlim_max: most,
        };
        // SAFETY: `limit` is valid for reading.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_AS, &limit) }, 0);
        let status = wait_status_of(|| (data.fill(1), true).1, || ());
        assert!(libc::WIFEXITED(status) && libc::WEXITSTATUS(status) == 1);
        assert!(data.iter().all(|&byte| byte == 0));
    });
    if let Some(outcome) = outcome {
        assert!(outcome.status.success(), "{outcome:?}");
        assert!(outcome.stderr.contains("a forked child stops"));
    }
}

#[test]
fn a_program_whose_name_is_cut_inside_a_letter_still_gets_a_janitor() {
    isolated(PLAIN, || {
        alone(|| {
            // SAFETY: the name is a C string. The kernel keeps 15 of its 16 bytes.
            unsafe { libc::prctl(libc::PR_SET_NAME, c"обучение".as_ptr()) };
            let _second = second_thread();
            eventually(has_janitor);
        });
    });
}
