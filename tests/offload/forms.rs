//! Lists of clauses, data in flight, and boxes as mirrors.

use cuheap::clause::{copy, copy_in, copy_out, create, delete};
use cuheap::{Device, Error, ErrorKind, Result};

use crate::common::*;

#[test]
fn vecs_and_arrays_of_clauses_nest_in_tuples() {
    under(EVERY_POLICY, |queue| {
        let mut patches: Vec<_> = (0..20).map(|len| vec![1u32; len]).collect();
        let (a, b) = (vec![2u32; 2], vec![3u32; 3]);
        let clauses: Vec<_> = patches.iter_mut().map(copy).collect();
        queue.region(
            (clauses, [copy_in(&a), copy_in(&b)]),
            |(patches, [_, b])| {
                let value = sum(queue, b)? as u32;
                (patches.into_iter()).try_for_each(|patch| add(queue, patch, patch.len(), value))
            },
        )?;

        queue.enter(patches.iter().map(copy_in).collect::<Vec<_>>())?;
        let clauses: Vec<_> = patches.iter_mut().map(copy).collect();
        queue.mirrors(clauses, |views| {
            let mut views = views.into_iter().enumerate();
            views.try_for_each(|(len, mut view)| add(queue, &mut view, len, 1))
        })?;
        queue.exit(patches.iter_mut().map(copy_out).collect::<Vec<_>>())?;
        assert_eq!(
            (patches.concat(), queue.mappings()),
            (vec![11; 190], vec![])
        );
        Ok(())
    });
}

#[test]
fn data_in_flight_can_exit() {
    under(EVERY_POLICY, |queue| {
        const N: usize = 100_000;
        let (mut data, table) = (vec![1u32; N], vec![0u32; N]);
        stall(queue, A_WHILE);
        queue.scope(|scope| {
            let mut data = scope.enter(copy_in(&mut data))?;
            add(queue, &mut data, N, 1)?;
            scope.exit(data.copy_out())?;
            scope.exit(scope.enter(copy_in(&table))?.delete())
        })?;
        assert_eq!((data, queue.mappings()), (vec![2; N], vec![]));
        Ok(())
    });
}

#[test]
fn a_launch_reads_data_that_is_being_downloaded() {
    under(EVERY_POLICY, |queue| {
        const N: usize = 100_000;
        let (mut data, downloads) = (vec![1u32; N], queue.sibling()?);
        let mut total = Device::new(queue, 0u64)?;
        queue.region(copy_in(&mut data), |data| {
            add(queue, data, N, 1)?;
            stall(&downloads, A_WHILE);
            downloads.scope(|scope| {
                let data = scope.update_host_shared(data)?;
                sum_into(queue, &data, N, &mut total)?;
                assert_eq!(data.wait()?, [2; N]);
                Ok(())
            })
        })?;
        assert_eq!(total.get(queue)?, 2 * N as u64);
        Ok(())
    });
}

#[test]
fn a_device_box_is_the_mirror_of_a_slice() {
    under(EVERY_POLICY, |queue| {
        let (mut data, other) = (vec![1u32; 4], queue.sibling()?);
        let mut boxed = Device::from_slice(queue, &[5u32; 4])?;
        let address = boxed.as_ptr();
        stall(&other, A_WHILE);
        add(&other, &mut boxed, 4, 1)?;
        queue.map_data(&data, boxed)?;
        add(queue, &mut data[2..], 2, 1)?;
        queue.update_host(&mut data[1..3])?;
        let boxed = queue.unmap_data(&data)?;
        assert_eq!((boxed.as_ptr(), &data[..]), (address, &[1, 6, 7, 1][..]));
        assert_eq!(queue.download(&boxed)?, [6, 6, 7, 7]);

        queue.map_data(&data, boxed)?;
        assert_eq!(exited(queue, data)?, [6, 6, 7, 7]);
        Ok(())
    });
}

#[test]
fn a_box_that_cannot_be_a_mirror_comes_back() -> Result<()> {
    let (queue, data, on_stack) = (queue(), vec![1u32; 5], [1u32; 4]);
    let mut boxed = Device::from_slice(&queue, &[5u32; 4])?;
    queue.enter(create(&data))?;
    for (data, kind) in [
        (&data[..], ErrorKind::LengthMismatch),
        (&data[..4], ErrorKind::InvalidArgument),
        (&on_stack[..], ErrorKind::Untracked),
    ] {
        let failed = queue.map_data(data, boxed).unwrap_err();
        assert_eq!(failed.error.kind(), kind);
        boxed = failed.buffer;
    }
    assert_fails(queue.unmap_data(&data), ErrorKind::InvalidArgument, &[]);
    queue.exit(delete(&data))?;

    let data = &data[..4];
    queue.map_data(data, boxed).map_err(Error::from)?;
    let inside = queue.region(copy_in(data), |data| queue.unmap_data(data));
    assert_fails(inside, ErrorKind::Busy, &[]);
    assert_fails(
        queue.unmap_data(&data[1..]),
        ErrorKind::InvalidArgument,
        &[],
    );
    assert_eq!(queue.download(&queue.unmap_data(data)?)?, [5; 4]);
    Ok(())
}
