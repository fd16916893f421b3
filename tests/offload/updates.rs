//! Updates of parts and faces, blocking and asynchronous.

use std::mem;

use cuheap::clause::{copy, copy_in, copy_out, create};
use cuheap::{ErrorKind, Rect, Result};

use crate::common::*;

#[test]
fn an_update_moves_just_the_part_that_it_names() -> Result<()> {
    let queue = queue();
    let mut data = vec![1u32; 6];
    queue.enter(copy_in(&data).separate())?;
    data.fill(2);
    queue.update_device(&data[1..3])?;
    add(&queue, &mut data, 6, 10)?;
    queue.update_host(&mut data[2..5])?;
    assert_eq!(*data, [2, 2, 12, 11, 11, 2]);
    assert_eq!(counts(&queue, &data), Some((0, 1)));

    let mut absent = [0u32; 2];
    assert_fails(
        queue.update_device(&absent),
        ErrorKind::NotPresent,
        &["updates.rs:"],
    );
    assert_fails(
        queue.update_host(&mut absent),
        ErrorKind::NotPresent,
        &["updates.rs:"],
    );
    Ok(())
}

#[test]
fn faces_move_both_ways() {
    under(SEPARATE, |queue| {
        const PITCH: usize = 300;
        let (up, down) = (
            Rect::new(1..299, 7..290, PITCH),
            Rect::new(0..200, 289..291, PITCH),
        );
        let holds = |rect: &Rect, i: usize| {
            rect.rows.contains(&(i / PITCH)) && rect.columns.contains(&(i % PITCH))
        };
        for is_queued in [false, true] {
            let mut matrix = vec![1u32; PITCH * PITCH];
            queue.enter(copy_in(&matrix).separate())?;
            matrix.fill(2);
            if is_queued {
                queue.scope(|scope| {
                    let mut matrix = scope.update_device_2d(&mut matrix, up.clone())?;
                    add(queue, &mut matrix, PITCH * PITCH, 10)?;
                    scope.update_host_2d(matrix, down.clone()).map(drop)
                })?;
            } else {
                queue.update_device_2d(&matrix, up.clone())?;
                add(queue, &mut matrix, PITCH * PITCH, 10)?;
                queue.update_host_2d(&mut matrix, down.clone())?;
            }
            let expected = |i| {
                if holds(&down, i) {
                    11 + u32::from(holds(&up, i))
                } else {
                    2
                }
            };
            assert!(
                matrix
                    .iter()
                    .enumerate()
                    .all(|(i, &value)| value == expected(i))
            );
        }
        Ok(())
    });
}

#[test]
fn a_face_writes_only_its_own_cells() -> Result<()> {
    let (queue, mut matrix) = (queue(), [1u32; 9]);
    let column = |index| Rect::new(0..3, index..index + 1, 3);
    queue.region(create(&mut matrix).separate(), |matrix| {
        queue.update_device_2d(matrix, column(1))?;
        assert_fails(sum(&queue, &matrix[1..3]), ErrorKind::NeverWritten, &[]);
        assert_fails(
            queue.update_host_2d(matrix, column(0)),
            ErrorKind::NeverWritten,
            &[],
        );
        matrix.fill(2);
        queue.update_host_2d(matrix, Rect::new(1..3, 0..2, 3))?;
        assert_eq!(matrix, [2, 2, 2, 2, 1, 2, 2, 1, 2]);

        [0, 2]
            .into_iter()
            .try_for_each(|index| queue.update_device_2d(matrix, column(index)))?;
        assert_eq!(sum(&queue, matrix)?, 15);
        assert_fails(
            queue.update_device_2d(matrix, column(3)),
            ErrorKind::InvalidArgument,
            &[],
        );
        queue.update_device_2d(matrix, Rect::new(0..0, 0..3, 3))
    })
}

#[test]
fn asynchronous_forms_change_the_table_at_once_and_copy_later() {
    under(SEPARATE, |queue| {
        const N: usize = 1 << 20;
        let (input, mut output) = (vec![3u32; N], vec![0u32; N]);
        let mut total = cuheap::Device::new(queue, 0u64)?;
        let other = queue.sibling()?;
        queue.enter(copy_out(&mut output))?;
        stall(queue, 10 * A_WHILE);
        queue.scope(|scope| {
            scope.enter(copy_in(&input))?;
            assert!(queue.is_present(&input));
            sum_into(&other, &input, N, &mut total)?;
            fill(&other, &mut output, N, 4)?;
            scope.exit(copy_out(&mut output))?;
            scope.exit(copy_in(&input))?;
            assert_eq!(queue.mappings(), []);
            assert!(!queue.is_idle()?);
            Ok(())
        })?;
        assert_eq!(
            (total.get(queue)?, output[0], output[N - 1]),
            (3 * N as u64, 4, 4)
        );
        Ok(())
    });
}

#[test]
fn chunks_go_up_are_changed_and_come_down_on_three_queues() {
    under(EVERY_POLICY, |uploads| {
        const CHUNK: usize = 100_000;
        let (kernels, downloads) = (uploads.sibling()?, uploads.sibling()?);
        let mut data: Vec<u32> = (0..8 * CHUNK as u32).collect();
        stall(uploads, A_WHILE);
        uploads.region(create(&mut data), |data| {
            uploads.scope(|up| {
                downloads.scope(|down| {
                    data.chunks_mut(CHUNK).try_for_each(|chunk| {
                        let mut chunk = up.update_device(chunk)?;
                        add(&kernels, &mut chunk, CHUNK, 1)?;
                        down.update_host(chunk).map(drop)
                    })
                })
            })
        })?;
        assert!(data.iter().copied().eq(1..=8 * CHUNK as u32));
        Ok(())
    });
}

#[test]
fn handles_give_the_slice_back_and_may_be_forgotten() -> Result<()> {
    let (queue, mut data) = (queue(), vec![1u32; 100_000]);
    queue.region(copy(&mut data).separate(), |data| {
        stall(&queue, A_WHILE);
        queue.scope(|scope| {
            let data = scope.update_device(data)?.wait()?;
            data.fill(9);
            add(&queue, data, 100_000, 1)?;
            let data = scope.update_host(data)?.wait()?;
            assert_eq!(data[99_999], 2);
            stall(&queue, A_WHILE);
            add(&queue, data, 100_000, 1)?;
            scope.update_host(data).map(mem::forget)
        })?;
        assert!(queue.is_idle()?);
        Ok(())
    })
}

/// The sizes are those of a direct copy, one that ends on the host, a staged one and a snapshot.
#[test]
fn a_queued_download_of_any_size_is_whole_when_it_is_handed_back() {
    under(&[PLAIN, TWINS], |queue| {
        let other = queue.sibling()?;
        for len in [16, 48 << 10, 1 << 20, 32 << 20] {
            let (mut data, scratch) = (vec![1u32; len], vec![0u32; len]);
            queue.enter(copy_in(&data))?;
            queue.scope(|up| {
                other.scope(|down| {
                    stall(queue, A_WHILE);
                    let mut data = up.update_device(&mut data)?;
                    add(queue, &mut data, len, 1)?;
                    let data = down.update_host(data)?.wait()?;
                    assert!(data.iter().all(|&value| value == 2), "{len}");
                    add(queue, data, len, 1)?;
                    down.exit(copy_out(data))?;
                    // It would take the freed mirror's memory, if that were free too early.
                    queue.region(create(&scratch).zeroed(), |_| Ok(()))
                })
            })?;
            assert!(data.iter().all(|&value| value == 3), "{len}");
        }
        Ok(())
    });
}
