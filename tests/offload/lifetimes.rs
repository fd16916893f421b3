//! A mirror never outlives its host data's identity.

use std::mem;
use std::time::{Duration, Instant};

use cuheap::clause::{copy_in, copy_out, create, delete, present};
use cuheap::{ErrorKind, Pinned, Queue, Result};
use cuheap_support::{Gate, sim};

use crate::common::*;

/// Makes a value at the address that `free` has given up. The heap may merge that place with a
/// neighbour or give it to another thread, and then `free` runs again.
fn in_freed_place<B: AsRef<[u32]>, Old>(
    free: impl Fn() -> Result<(*const u32, Old)>,
    make: impl Fn() -> B,
) -> Result<(B, Old)> {
    let mut others = Vec::with_capacity(300);
    for _ in 0..10 {
        others.clear();
        let (address, old) = free()?;
        for _ in 0..others.capacity() {
            match make() {
                found if found.as_ref().as_ptr() == address => return Ok((found, old)),
                other => others.push(other),
            }
        }
    }
    panic!("the heap never used an address again");
}

#[test]
fn new_data_at_an_old_address_never_gets_the_old_mirror() {
    under(SEPARATE, |queue| {
        for (len, grows) in [(100, false), (100, true), (1 << 20, false)] {
            let free = |is_changed| {
                let mut old = vec![1u32; len];
                queue.enter(copy_in(&old))?;
                if is_changed {
                    add(queue, &mut old, len, 1)?;
                }
                let address = old.as_ptr();
                match grows {
                    true => old.reserve(1 << 20),
                    false => old = Vec::new(),
                }
                Ok((address, old))
            };
            let abandon = |is_changed| in_freed_place(|| free(is_changed), || vec![5u32; len]);
            let fives = Ok(5 * len as u64);

            let (new, _old) = abandon(true)?;
            assert!(!queue.is_present(&new));
            assert_eq!(queue.region(copy_in(&new), |new| sum(queue, new)), fives);

            for is_changed in [false, true] {
                let (new, _old) = abandon(is_changed)?;
                assert_eq!(sum(queue, &new), fives);
                let (mut new, _old) = abandon(is_changed)?;
                // Results that were dropped may be the ones that this call wants.
                while let Err(error) = queue.exit(copy_out(&mut new)) {
                    assert_eq!(error.kind(), ErrorKind::StaleMapping);
                }
                assert_eq!(new[0], 5);
            }

            let (mut new, _old) = abandon(false)?;
            let words = [&shown(&new), "lifetimes.rs:", "freed or moved", "`exit`"];
            assert_fails(queue.update_host(&mut new), ErrorKind::StaleMapping, &words);
            let (new, _old) = abandon(false)?;
            assert_fails(
                queue.region(present(&new), |_| Ok(())),
                ErrorKind::StaleMapping,
                &[],
            );
        }
        assert_eq!(queue.mappings(), []);
        Ok(())
    });
}

#[test]
fn data_that_grows_away_from_its_results_is_an_error_at_its_new_address() {
    type Use = fn(&Queue, &mut Vec<u32>) -> Result<()>;
    let uses: [Use; 4] = [
        |queue, data| sum(queue, data).map(drop),
        |queue, data| queue.exit(copy_out(data)),
        |queue, data| queue.update_host(data),
        |queue, data| queue.region(copy_in(data), |_| Ok(())),
    ];
    under(SEPARATE, |queue| {
        let grown = |before_growing: Use| {
            let mut data = vec![1u32; 100];
            queue.enter(copy_in(&data))?;
            add(queue, &mut data, 100, 1)?;
            before_growing(queue, &mut data)?;
            data.reserve(1000);
            data.reserve(1 << 20);
            Ok::<_, cuheap::Error>(data)
        };
        for use_it in uses {
            let mut data = grown(|_, _| Ok(()))?;
            let words = [&shown(&data), "has moved", "(100 elements) from", "`exit`"];
            assert_fails(use_it(queue, &mut data), ErrorKind::StaleMapping, &words);
        }
        for download in &uses[1..3] {
            assert_eq!(sum(queue, &grown(*download)?)?, 200);
        }
        Ok(())
    });
}

/// Entered data whose mirror holds results.
fn ahead_of_host(queue: &Queue, mut data: Vec<u32>) -> Result<Vec<u32>> {
    let len = data.len();
    queue.enter(copy_in(&data))?;
    add(queue, &mut data, len, 1).map(|()| data)
}

#[test]
fn only_the_data_that_lost_its_results_gets_the_error() {
    under(SEPARATE, |queue| {
        let mut innocent = ahead_of_host(queue, vec![1; 100])?;
        queue.exit(copy_out(&mut innocent))?;
        let mut given_up = ahead_of_host(queue, vec![1; 200])?;
        let mut guilty = ahead_of_host(queue, vec![1; 300])?;
        drop(ahead_of_host(queue, vec![1; 400])?);
        for data in [&mut innocent, &mut given_up, &mut guilty] {
            data.reserve(1 << 20);
        }
        assert_eq!(sum(queue, &innocent)?, 200);
        queue.exit(delete(&given_up))?;
        assert_eq!(sum(queue, &given_up)?, 200);
        assert_fails(
            sum(queue, &guilty),
            ErrorKind::StaleMapping,
            &["(300 elements) from"],
        );
        Ok(())
    });
}

#[test]
fn data_that_shrinks_away_from_its_results_is_an_error() {
    under(SEPARATE, |queue| {
        for len in [100, 1 << 20] {
            let mut data = vec![1; len + 1];
            data.pop();
            let mut data = ahead_of_host(queue, data)?.into_boxed_slice();
            // As the caches are after a while.
            cuheap::trim();
            assert_fails(
                queue.exit(copy_out(&mut data)),
                ErrorKind::StaleMapping,
                &["shrunk"],
            );
        }
        Ok(())
    });
}

#[test]
fn results_lost_on_one_gpu_are_an_error_on_another() {
    const TWO_GPUS: Variables = &[("CUHEAP_SIM_GPUS", "2"), SIMULATED[0]];
    under(&[TWO_GPUS], |queue| {
        let mut data = ahead_of_host(queue, vec![1; 100])?;
        data.reserve(1 << 20);
        assert_fails(
            sum(&Queue::open(1)?, &data),
            ErrorKind::StaleMapping,
            &["has moved"],
        );
        Ok(())
    });
}

#[test]
fn a_box_can_be_entered_and_its_end_is_seen() {
    under(&[PLAIN], |queue| {
        let free = || {
            let mut old = Pinned::from_slice(&[1u32; 100]);
            queue.enter(copy_in(&old))?;
            add(queue, &mut old, 100, 1)?;
            assert_eq!((old[0], sum(queue, &old)?), (1, 200));
            Ok((old[..].as_ptr(), ()))
        };
        let (new, ()) = in_freed_place(free, || Pinned::from_slice(&[5u32; 100]))?;
        assert!(!queue.is_present(&new));
        Ok(())
    });
}

#[test]
fn shrinking_a_large_block_ends_its_mapping() {
    under(&[PLAIN], |queue| {
        let mut data = vec![1u32; 4 << 20];
        queue.enter(create(&data))?;
        data.truncate(1 << 20);
        data.shrink_to_fit();
        assert!(!queue.is_present(&data));
        Ok(())
    });
}

#[test]
fn memory_whose_end_is_unseen_cannot_be_entered() -> Result<()> {
    let (queue, array) = (queue(), [1u32; 4]);
    let words = [
        &shown(&array),
        "lifetimes.rs:",
        "on the stack",
        "`Queue::region`",
        "`Unified`",
    ];
    assert_fails(queue.enter(copy_in(&array)), ErrorKind::Untracked, &words);
    let inside_region = queue.region(copy_in(&array), |array| queue.enter(copy_in(array)));
    assert_fails(inside_region, ErrorKind::Untracked, &words);
    assert!(!queue.is_present(&array));

    let pages = || memmap2::MmapMut::map_anon(4096).unwrap();
    assert_fails(
        queue.enter(copy_in(&pages())),
        ErrorKind::Untracked,
        &["not in a block"],
    );
    assert!(queue.region(copy_in(&pages()), |pages| Ok(queue.is_present(pages)))?);
    Ok(())
}

#[test]
fn a_mirror_follows_its_buffer_through_moves_and_swaps() -> Result<()> {
    let queue = queue();
    let (mut a, mut b) = (
        entered(&queue, vec![1u32; 4])?,
        entered(&queue, vec![0u32; 2])?,
    );
    add(&queue, &mut a, 4, 1)?;
    fill(&queue, &mut b, 2, 7)?;
    mem::swap(&mut a, &mut b);
    assert_eq!(exited(&queue, a)?, [7, 7]);
    assert_eq!(sum(&queue, &b)?, 8);
    queue.exit(delete(&b))?;
    assert_eq!((b[0], queue.is_present(&b)), (1, false));
    Ok(())
}

#[test]
fn abandoned_mirrors_give_their_memory_back() {
    under(&[SIMULATED], |queue| {
        const SIZE: usize = 4 << 20;
        sim::set_device_bytes(16 * SIZE);
        let mut blocks: Vec<_> = (0..40).map(|_| vec![0u8; SIZE]).collect();
        while let Some(block) = blocks.pop() {
            queue.enter(create(&block))?;
        }
        let last = vec![0u8; 14 * SIZE];
        queue.enter(create(&last))?;
        queue.exit(delete(&last))
    });
}

#[test]
fn an_emptied_vec_still_names_its_mapping() {
    under(EVERY_POLICY, |queue| {
        let (mut batch, mut done) = (Vec::with_capacity(4), Vec::new());
        for round in 1..=3 {
            batch.push(100 * round);
            queue.enter(copy_in(&batch))?;
            add(queue, &mut batch, 1, 1)?;
            queue.update_host(&mut batch)?;
            done.append(&mut batch);
            queue.exit(delete(&batch))?;
        }
        assert_eq!((done, queue.mappings()), (vec![101, 201, 301], vec![]));
        Ok(())
    });
}

#[test]
fn an_empty_part_leaves_its_neighbour_entered() {
    under(EVERY_POLICY, |queue| {
        let mut data = vec![1u32; 4];
        let (empty, rest) = data.split_at_mut(0);
        queue.enter((copy_in(&*empty), copy_in(&*rest)))?;
        add(queue, rest, 4, 1)?;
        queue.exit(delete(&*empty))?;
        queue.exit(copy_out(rest))?;
        assert_eq!(data, [2; 4]);
        Ok(())
    });
}

#[test]
fn every_one_of_many_grown_vecs_gets_the_error() {
    under(&[PLAIN], |queue| {
        let all = (0..5000).map(|_| ahead_of_host(queue, vec![1; 4]));
        let mut all = all.collect::<Result<Vec<_>>>()?;
        all.iter_mut().for_each(|data| data.reserve(100));
        for (index, data) in all.iter_mut().enumerate() {
            let outcome = match index % 2 {
                0 => queue.exit(copy_out(data)),
                _ => sum(queue, data).map(drop),
            };
            assert_fails(outcome, ErrorKind::StaleMapping, &["has moved"]);
        }
        Ok(())
    });
}

#[test]
fn data_that_replaced_an_entered_vec_does_not_pass_for_its_results() {
    under(SEPARATE, |queue| {
        let mut never_entered = vec![1u32; 4];
        drop(entered(queue, vec![1u32; 4])?);
        queue.exit(copy_out(&mut never_entered))?;

        let mut data = ahead_of_host(queue, vec![1; 100])?;
        data = data.iter().copied().chain([1]).collect();
        let words = [&shown(&data), "(100 elements) from", "replaced", "`exit`"];
        let outcome = queue.exit(copy_out(&mut data));
        assert_fails(outcome, ErrorKind::StaleMapping, &words);
        queue.exit(copy_out(&mut never_entered))
    });
}

#[test]
fn a_dropped_vec_gives_its_mirror_to_cudarc_with_no_further_call() {
    under(&[SIMULATED], |queue| {
        const LEN: usize = 8 << 20;
        sim::set_device_bytes(6 * LEN);
        let stream = queue.context().new_stream()?;
        let mut data = entered(queue, vec![0u32; LEN])?;
        let gate = Gate::on(queue.stream());
        add(queue, &mut data, 1, 1)?;
        drop(data);
        std::thread::sleep(A_WHILE);
        assert!(stream.alloc_zeros::<u32>(LEN).is_err(), "a kernel uses it");
        drop(gate);
        let deadline = Instant::now() + Duration::from_secs(5);
        while stream.alloc_zeros::<u32>(LEN).is_err() {
            assert!(Instant::now() < deadline, "the mirror was kept");
            std::thread::sleep(A_WHILE / 10);
        }
        Ok(())
    });
}
