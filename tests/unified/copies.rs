//! Buffers as ends of copies.

use std::io::Write;

use cuheap::{Device, ErrorKind, Path, Pinned, Unified};

use crate::common::*;

const N: usize = 50_000;

#[test]
fn a_copy_takes_the_side_that_is_current() {
    alone(&[], |queue| {
        let (on_host, mut resident) = (Unified::from(counting(0..N)), on_gpu(queue, N, 7)?);
        let (mut boxed, mut pinned) = (
            Device::<[u32]>::zeroed(queue, N)?,
            Pinned::<[u32]>::zeroed(N),
        );
        let own_moves = bytes_moved(|| {
            assert_eq!(queue.path(&resident, &pinned)?, Path::Pinned);
            queue.copy_async(&resident, &mut pinned)?;
            assert_eq!(
                (queue.last_path(), &pinned[..]),
                (Some(Path::Pinned), &[7; N][..])
            );
            assert_eq!(queue.path(&on_host, &pinned)?, Path::HostToHost);
            assert_eq!(queue.download(&on_host)?, counting(0..N));
            assert_eq!(queue.last_path(), Some(Path::HostToHost));
            queue.copy(&on_host, &mut boxed)?;
            assert_eq!(queue.path(&boxed, &resident)?, Path::SameGpu);
            queue.copy(&boxed, &mut resident)?;
            assert_eq!(queue.last_path(), Some(Path::SameGpu));
            queue.gather([(1, &[9u32][..]), (3, &[8][..])], &mut resident)?;
            assert_eq!(
                queue.download(&queue.upload(&resident.view(..5))?)?,
                [0, 9, 2, 8, 4]
            );
            Ok(())
        });
        assert_eq!(own_moves, (0, 0));
        // SAFETY: the call is refused.
        let bare = unsafe { queue.enqueue_copy(&resident, &mut pinned) };
        assert_eq!(bare.unwrap_err().kind(), ErrorKind::Unsupported);
        Ok(())
    });
}

#[test]
fn a_file_loads_straight_to_the_gpu() {
    alone(&[], |queue| {
        let mut file = tempfile::tempfile()?;
        file.write_all(cuheap::bytemuck::cast_slice(&counting(0..N)))?;
        let (mut data, mut empty) = (Unified::from(vec![1u32; N]), Unified::<[u32]>::default());
        let mut load = queue.load_file(&file);
        load.range(8, &mut data);
        assert!(load.run().is_err());
        assert_eq!(data[..], [1; N]);
        let loaded = bytes_moved(|| {
            let mut load = queue.load_file(&file);
            load.range(0, &mut data).range(0, &mut empty);
            load.run().and(add(queue, &mut data, N, 1))
        });
        assert_eq!((loaded, &data[..]), ((0, 0), &counting(1..N + 1)[..]));
        Ok(())
    });
}

#[test]
fn a_bare_slice_of_it_is_host_data() {
    let queue = queue(0);
    let mut data = on_gpu(&queue, N, 1).unwrap();
    add(&queue, &mut &mut data[..10], 10, 1).unwrap();
    add(&queue, &mut data, N, 1).unwrap();
    assert!(queue.is_present(&data) && !queue.is_present(&data[..10]));
    assert_eq!(data[9..11], [3, 2]);
}
