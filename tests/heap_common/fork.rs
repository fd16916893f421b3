//! A forked child has a heap of its own, and makes no driver call.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use cuheap::{Kind, kind_of, trim, validate_heap};
use cuheap_support::{isolated, on_simulator, sim, skip};

use super::forking::{forked, page_survives_a_fork};
use super::{MIB, PINNED, SIMULATOR, counters, filled, holds_only, policies, with};

fn no_child_called_the_driver() {
    assert!(!on_simulator() || sim::calls_in_forked_children() + sim::violations() == 0);
}

#[test]
fn children_allocate_while_the_parents_threads_do() {
    for (variables, kind) in policies() {
        isolated(variables, || {
            assert_eq!(kind_of(filled(MIB, 1).as_ptr()), kind);
            let churn = |seed| {
                let mut random = fastrand::Rng::with_seed(seed);
                let blocks = [100, 5000, 200_000].map(|most| filled(random.usize(1..most), 6));
                blocks.iter().all(|block| holds_only(block, 6))
            };
            static DONE: AtomicBool = AtomicBool::new(false);
            let threads = [(); 8].map(|()| {
                thread::spawn(move || {
                    for seed in (0..).take_while(|_| !DONE.load(Relaxed)) {
                        assert!(churn(seed));
                        if seed % 8 == 0 {
                            thread::sleep(std::time::Duration::from_micros(500));
                        }
                    }
                })
            });
            for seed in 0..500 {
                forked(
                    || {
                        churn(seed)
                            && kind_of(filled(3 * MIB, 1).as_ptr()) == Kind::Plain
                            && validate_heap().is_ok()
                    },
                    || (),
                );
            }
            DONE.store(true, Relaxed);
            threads
                .into_iter()
                .for_each(|thread| thread.join().unwrap());
            no_child_called_the_driver();
            validate_heap().unwrap();
        });
    }
}

#[test]
fn a_command_with_pre_exec_has_its_own_copy() {
    for (variables, kind) in policies() {
        isolated(variables, || {
            let data = filled(20 * MIB, 1);
            assert_eq!(kind_of(data.as_ptr()), kind);
            let (start, len) = (data.as_ptr() as usize, data.len());
            let overwrite = move || {
                // SAFETY: the child has one thread, and its own copy of the vector.
                let bytes = unsafe { std::slice::from_raw_parts_mut(start as *mut u8, len) };
                let right = holds_only(bytes, 1);
                bytes.fill(2);
                right
                    .then_some(())
                    .ok_or(std::io::ErrorKind::InvalidData.into())
            };
            // SAFETY: the closure only touches memory.
            let status = unsafe { Command::new("true").pre_exec(overwrite).status() };
            assert!(status.unwrap().success());
            assert!(holds_only(&data, 1));
            no_child_called_the_driver();
        });
    }
}

#[test]
fn a_child_does_not_see_what_the_parent_does_afterwards() {
    use std::io::{Read, Write};
    for (variables, kind) in policies() {
        isolated(variables, || {
            let blocks = std::cell::RefCell::new(vec![
                filled(5 * MIB, 1),
                filled(40 * MIB, 1),
                filled(100, 1),
            ]);
            assert_eq!(kind_of(blocks.borrow()[0].as_ptr()), kind);
            let (mut reader, mut writer) = std::io::pipe().unwrap();
            let child = || {
                let unchanged = reader.read_exact(&mut [0]).is_ok()
                    && blocks.take().iter().all(|block| holds_only(block, 1));
                trim();
                unchanged && counters(Kind::Pinned).reserved + counters(Kind::Managed).reserved == 0
            };
            forked(child, || {
                blocks
                    .take()
                    .iter_mut()
                    .for_each(|block| std::hint::black_box(block).fill(2));
                trim();
                writer.write_all(&[0]).unwrap();
            });
            no_child_called_the_driver();
        });
    }
}

#[test]
fn the_parent_gets_pinned_memory_again_after_a_fork() {
    isolated(PINNED, || {
        for _ in 0..10 {
            let blocks = [MIB / 2, 20 * MIB].map(|len| filled(len, 1));
            assert!(
                blocks
                    .iter()
                    .all(|block| kind_of(block.as_ptr()) == Kind::Pinned)
            );
            forked(|| true, || ());
            assert_eq!(kind_of(filled(MIB / 2, 1).as_ptr()), Kind::Pinned);
        }
        trim();
        assert!(
            counters(Kind::Pinned).reserved <= 2 * MIB,
            "{}",
            cuheap::stats()
        );
        assert!(!on_simulator() || sim::pinned_bytes() <= 2 * MIB);
    });
}

#[test]
fn a_vector_is_pinned_after_a_fork_only_if_it_has_the_same_pages() {
    isolated(PINNED, || {
        let mut data = filled(3 * MIB, 1);
        assert_eq!(kind_of(data.as_ptr()), Kind::Pinned);
        assert_eq!(page_survives_a_fork(&mut data[MIB]), crate::DRIVER_VISIBLE);
        assert_eq!(
            kind_of(data.as_ptr()) == Kind::Pinned,
            crate::DRIVER_VISIBLE
        );
    });
}

#[test]
fn registrations_that_forks_left_behind_go_at_the_limit() {
    isolated(&with(PINNED, &[("CUHEAP_PINNED_LIMIT", "64M")]), || {
        let mut kept = Vec::new();
        for _ in 0..8 {
            let mut block = filled(20 * MIB, 1);
            assert_eq!(kind_of(block.as_ptr()), Kind::Pinned);
            forked(|| true, || ());
            block.fill(2);
            kept.extend((!crate::DRIVER_VISIBLE).then_some(block));
        }
        assert!(kept.iter().all(|block| holds_only(block, 2)));
    });
}

#[test]
fn a_vector_that_the_program_registered_stays_registered() {
    use cuheap::cudarc::driver::{CudaContext, sys};
    isolated(
        if crate::DRIVER_VISIBLE {
            super::PLAIN
        } else {
            PINNED
        },
        || {
            let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
            let mut data = filled(3 * MIB, 1);
            let start = data.as_mut_ptr();
            let is_shared = || {
                let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
                let head = format!("{:x}-", start.addr());
                maps.lines()
                    .any(|line| line.starts_with(&head) && line.contains(" rw-s "))
            };
            // SAFETY: the vector is unregistered before it is freed.
            unsafe { sys::cuMemHostRegister_v2(start.cast(), data.len(), 0) }
                .result()
                .unwrap();
            let child = || {
                let right = holds_only(&data, 1);
                std::hint::black_box(&mut data).fill(3);
                right
            };
            forked(child, || ());
            // The simulator copies by address, so only this shows that the pages are the same ones.
            assert_eq!(is_shared(), !crate::DRIVER_VISIBLE);
            assert!(holds_only(&data, 1));
            data.fill(2);
            let back = stream
                .clone_dtoh(&stream.clone_htod(&data).unwrap())
                .unwrap();
            stream.synchronize().unwrap();
            assert!(holds_only(&back, 2));
            // SAFETY: the copy is done.
            unsafe { sys::cuMemHostUnregister(start.cast()) }
                .result()
                .unwrap();
        },
    );
}

#[test]
fn a_program_that_locks_its_memory_keeps_its_data() {
    isolated(PINNED, || {
        let mut data = filled(MIB, 0);
        // What `mlockall` does to a twin's views, within the usual limit on locked memory.
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        for line in maps.lines().filter(|line| line.contains("memfd:cuheap")) {
            let start = usize::from_str_radix(line.split('-').next().unwrap(), 16).unwrap();
            // SAFETY: locking changes no byte.
            let refused = unsafe { libc::mlock(start as *const _, 2 * MIB) } != 0;
            if refused && line.contains(" rw-") {
                return skip("needs to lock 6 MiB");
            }
        }
        for byte in 1..=2 {
            std::hint::black_box(&mut data).fill(byte);
            forked(|| holds_only(&data, byte), || ());
            assert!(holds_only(std::hint::black_box(&data), byte));
        }
    });
}

#[test]
fn a_child_leaves_alone_a_driver_that_another_library_started() {
    let unused_by_parent = with(PINNED, &[SIMULATOR, ("CUHEAP_MIN_SIZE", "8M")]);
    let large_kind = || kind_of(filled(9 * MIB, 1).as_ptr());
    isolated(&unused_by_parent, || {
        let _context = cuheap::cudarc::driver::CudaContext::new(0).unwrap();
        forked(|| large_kind() == Kind::Plain, || ());
        no_child_called_the_driver();
        assert_eq!(large_kind(), Kind::Pinned);
    });
    // A driver that is only loaded is still the child's to start.
    isolated(&unused_by_parent, || {
        let tries = || large_kind() == Kind::Plain && sim::calls_in_forked_children() > 0;
        forked(tries, || ());
    });
}
