//! Clauses and counts.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;

use cuheap::clause::{copy, copy_in, copy_out, create, delete, no_create, present};
use cuheap::{Error, ErrorKind, Result};

use crate::common::*;

#[test]
fn an_overlap_is_an_error_a_part_is_a_hit_and_a_neighbour_is_new() {
    under(SEPARATE, |queue| {
        let data = vec![1u32; 200];
        queue.enter(copy_in(&data[..100]))?;
        let before = queue.mappings();

        let words = [
            &shown(&data[50..150]),
            &shown(&data[..100]),
            "regions.rs:",
            "map the whole",
        ];
        assert_fails(
            queue.enter(copy_in(&data[50..150])),
            ErrorKind::PartlyPresent,
            &words,
        );
        assert_fails(
            queue.exit(delete(&data[50..150])),
            ErrorKind::PartlyPresent,
            &words,
        );
        assert_fails(
            queue.update_device(&data[50..150]),
            ErrorKind::PartlyPresent,
            &words,
        );
        assert_fails(sum(queue, &data[50..150]), ErrorKind::PartlyPresent, &words);
        assert_fails(sum(queue, &data), ErrorKind::PartlyPresent, &[]);
        assert_eq!(queue.mappings(), before);

        queue.enter(copy_in(&data[10..20]))?;
        queue.enter(copy_in(&data[100..]))?;
        assert_eq!(
            (counts(queue, &data), counts(queue, &data[100..])),
            (Some((0, 2)), Some((0, 1)))
        );
        assert!(!queue.is_present(&data));
        Ok(())
    });
}

#[test]
fn the_last_holder_decides_on_the_download() -> Result<()> {
    let (queue, mut data) = (queue(), vec![1u32; 4]);
    queue.region(copy_in(&mut data).discard(), |data| {
        queue.region(copy(data), |data| add(&queue, data, 4, 1))
    })?;
    assert_eq!(data, [1; 4]);

    queue.enter(copy_in(&data))?;
    queue.region(copy(&mut data), |data| add(&queue, data, 4, 1))?;
    assert_eq!(data, [1; 4]);
    queue.exit(copy_out(&mut data[2..]).discard())?;
    assert_eq!(
        (&data[..], queue.is_present(&data[..2])),
        (&[1, 1, 2, 2][..], false)
    );
    Ok(())
}

#[test]
fn exit_and_finalize_leave_a_region_its_mapping() -> Result<()> {
    let (queue, mut data) = (queue(), vec![1u32; 4]);
    queue.exit(delete(&data))?;
    queue.region(copy(&mut data), |data| {
        queue.exit(copy_out(data))?;
        (0..3).try_for_each(|_| queue.enter(present(&*data)))?;
        assert_eq!(counts(&queue, data), Some((1, 3)));
        queue.exit(delete(&*data).finalize())?;
        assert_eq!(counts(&queue, data), Some((1, 0)));
        add(&queue, data, 4, 1)
    })?;
    assert_eq!((data[0], counts(&queue, &data)), (2, None));
    Ok(())
}

#[test]
fn modifiers_zero_a_new_mirror_and_force_transfers() -> Result<()> {
    let (queue, mut data) = (queue(), [9u32; 4]);
    queue.region(copy_out(&mut data).zeroed(), |data| {
        add(&queue, data, 4, 1)?;
        queue
            .region(create(&*data).zeroed(), |data| sum(&queue, data))
            .map(|sum| assert_eq!(sum, 4))?;
        data.fill(5);
        queue.region(copy(data).always(), |data| add(&queue, data, 4, 1))?;
        assert_eq!(data, [6; 4]);
        Ok(())
    })
}

#[test]
fn clauses_on_the_same_data_combine_in_any_order() -> Result<()> {
    let (queue, data) = (queue(), [1u32, 2, 3, 4]);
    let clauses = (
        present(&data[1..]),
        create(&data),
        no_create(&data),
        copy_in(&data),
    );
    assert_eq!(queue.region(clauses, |_| sum(&queue, &data))?, 10);
    assert_eq!(
        queue.region((copy_in(&data[2..]), create(&data)), |(part, _)| sum(
            &queue, part
        ))?,
        7
    );

    let mut halves = vec![1u32; 4];
    queue.enter(copy_in(&halves))?;
    let (front, back) = halves.split_at_mut(2);
    queue.region((copy(front), copy(back)), |(front, back)| {
        queue.exit(delete(&*front))?;
        add(&queue, front, 2, 1).and(add(&queue, back, 2, 2))
    })?;
    assert_eq!(halves, [2, 2, 3, 3]);
    Ok(())
}

#[test]
fn zeros_and_uploads_of_one_call_each_reach_their_part() -> Result<()> {
    let (queue, data) = (queue(), [1u32, 2, 3, 4]);
    let clauses = (create(&data).zeroed(), copy_in(&data[2..]));
    assert_eq!(queue.region(clauses, |_| sum(&queue, &data))?, 7);
    let clauses = (
        create(&data),
        copy_in(&data[..3]),
        create(&data[2..]).zeroed(),
    );
    assert_eq!(queue.region(clauses, |_| sum(&queue, &data))?, 6);
    Ok(())
}

#[test]
fn a_view_that_is_written_in_part_delivers_no_garbage() -> Result<()> {
    let (queue, mut data) = (queue(), [7u32; 5]);
    queue.region(copy_out(&mut data), |data| {
        queue.update_device(&data[2..3])?;
        queue.mirrors(create(data), |mut view| {
            queue.copy(&[1], &mut view.view_mut(..1))
        })
    })?;
    assert_eq!(data, [1, 0, 7, 0, 0]);
    Ok(())
}

#[test]
fn a_forked_child_has_no_mirrors() {
    under(&[PLAIN], |queue| {
        let data = entered(queue, vec![1u32; 4])?;
        in_forked_child(|| {
            assert!(!queue.is_present(&data) && queue.mappings().is_empty());
            assert_fails(queue.enter(copy_in(&data)), ErrorKind::NoDriver, &["fork"]);
        });
        assert_eq!(sum(queue, &data)?, 4);
        Ok(())
    });
}

#[test]
fn absent_and_empty_data() -> Result<()> {
    let (queue, data, other) = (queue(), vec![1u32; 4], vec![1u32; 4]);
    let outcome = queue.region((copy_in(&other), present(&data)), |_| Ok(()));
    assert_fails(
        outcome,
        ErrorKind::NotPresent,
        &[&shown(&data), "regions.rs:", "Queue::enter"],
    );
    assert!(!queue.is_present(&other));
    assert!(!queue.region(no_create(&data), |data| Ok(queue.is_present(data)))?);

    queue.enter(present(&data[..0]))?;
    queue.region(copy(&mut [0u32; 0]), |empty| queue.update_host(empty))?;
    assert!(!queue.is_present(&data[1..1]));
    assert!(queue.region(create(&data), |data| Ok(queue.is_present(&data[1..1])))?);
    Ok(())
}

#[test]
fn an_unwritten_mirror_is_never_read() -> Result<()> {
    let (queue, mut data) = (queue(), [7u32; 6]);
    assert_fails(
        queue.region(copy_out(&mut data), |_| Ok(())),
        ErrorKind::NeverWritten,
        &[],
    );
    queue.region(copy_out(&mut data), |data| {
        fill(&queue, &mut data[1..3], 2, 1)?;
        queue.update_device(&data[4..5])?;
        assert_fails(
            sum(&queue, &data[1..5]),
            ErrorKind::NeverWritten,
            &[&shown(&data[3..4]), "`write`"],
        );
        assert_fails(
            add(&queue, data, 6, 1),
            ErrorKind::NeverWritten,
            &[&shown(&data[..1])],
        );
        assert_fails(
            queue.update_host(&mut data[5..]),
            ErrorKind::NeverWritten,
            &[],
        );
        add(&queue, &mut data[4..5], 1, 1)
    })?;
    assert_eq!(data, [7, 1, 1, 7, 8, 7]);
    Ok(())
}

#[test]
fn a_failed_download_loses_nothing_else() -> Result<()> {
    let (queue, mut unwritten, mut written) = (queue(), vec![0u32; 4], vec![0u32; 4]);
    let clauses = (copy_out(&mut unwritten), copy_out(&mut written));
    let outcome = queue.region(clauses, |(_, written)| fill(&queue, written, 4, 1));
    assert_fails(outcome, ErrorKind::NeverWritten, &[]);
    assert_eq!(written, [1; 4]);

    queue.enter(create(&unwritten))?;
    assert_fails(
        queue.exit(copy_out(&mut unwritten)),
        ErrorKind::NeverWritten,
        &[],
    );
    assert_eq!(counts(&queue, &unwritten), Some((0, 1)));
    queue.exit(delete(&unwritten))
}

#[test]
fn a_body_that_panics_or_fails_leaves_the_table_as_it_was() {
    under(SEPARATE, |queue| {
        const N: usize = 100_000;
        let other = queue.sibling()?;
        let mut held = entered(queue, vec![0u32; N])?;
        let before = queue.mappings();
        for panics in [true, false] {
            let mut data = vec![1u32; N];
            let region = AssertUnwindSafe(|| {
                queue.region((copy(&mut data), copy(&mut held)), |(data, held)| {
                    stall(&other, A_WHILE);
                    add(&other, data, N, 1).and(add(&other, held, N, 1))?;
                    assert!(!panics, "the body panics");
                    queue.update_device(&[0u8])
                })
            });
            assert_eq!(
                catch_unwind(region).map(|outcome| outcome.is_err()).ok(),
                (!panics).then_some(true)
            );
            assert_eq!(queue.mappings(), before);

            let canary = entered(queue, vec![3u32; N])?;
            other.synchronize()?;
            assert_eq!((sum(queue, &canary)?, data[N - 1]), (3 * N as u64, 1));
        }
        assert_eq!(exited(queue, held)?[0], 2);
        Ok(())
    });
}

#[test]
fn sixteen_threads_enter_and_exit_one_range() {
    under(&[PLAIN], |queue| {
        let data: Vec<u32> = (0..1000).collect();
        let work = |number: usize| {
            let queue = queue.sibling()?;
            for round in 0..10_000 {
                queue.enter(copy_in(&data))?;
                // Using it rarely lets the counts fall to zero often.
                if round % 100 == number {
                    assert_eq!(sum(&queue, &data)?, 499_500);
                }
                queue.exit(delete(&data))?;
                if round % 500 == 0 {
                    thread::sleep(A_WHILE / 10);
                }
            }
            Ok::<(), Error>(())
        };
        thread::scope(|scope| {
            for number in 0..16 {
                scope.spawn(move || work(number).unwrap());
            }
        });
        assert_eq!(queue.mappings(), []);
        Ok(())
    });
}

#[test]
fn a_second_thread_waits_for_the_first_ones_upload() {
    under(&[PLAIN], |queue| {
        let (data, other) = (vec![2u32; 1000], queue.sibling()?);
        stall(queue, 3 * A_WHILE);
        thread::scope(|scope| {
            scope.spawn(|| queue.enter(copy_in(&data)).unwrap());
            while !other.is_present(&data) {
                thread::yield_now();
            }
            assert_eq!(
                other.region(present(&data), |data| sum(&other, data)),
                Ok(2000)
            );
        });
        Ok(())
    });
}

#[test]
fn mirrors_pass_to_cudarc_in_order() -> Result<()> {
    let (queue, mut x, mut y) = (queue(), vec![1u32; 4], [0u32; 2]);
    let foreign = queue.context().new_stream()?;
    queue.enter(copy_in(&x))?;
    stall(&queue, A_WHILE);
    add(&queue, &mut x[3..], 1, 4)?;
    queue.mirrors((present(&x[2..]), copy_out(&mut y)), |(x, mut y)| {
        foreign.memcpy_dtod(&x, &mut y).map_err(Error::from)
    })?;
    assert_eq!(y, [1, 5]);

    let mapping = queue
        .mappings()
        .into_iter()
        .find(|mapping| mapping.host.start == x.as_ptr().addr());
    stall(&queue, A_WHILE);
    add(&queue, &mut x, 4, 1)?;
    let address = queue.mirrors(present(&x[1..]), |x| x.fenced_ptr())?;
    assert!(queue.is_idle()?);
    assert_eq!(address as u64, mapping.unwrap().device_address + 4);

    assert_fails(
        queue.mirrors(create(&y), |_| Ok(())),
        ErrorKind::NeverWritten,
        &[],
    );
    assert_fails(
        queue.mirrors(no_create(&y), |_| Ok(())),
        ErrorKind::NotPresent,
        &[],
    );
    queue.exit(delete(&x))
}
