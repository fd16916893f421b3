//! Memory that other code pinned.

use cuheap::{Device, Kind, Path, Piece, Pinned, Rect, Route, kind_of, stats};
use cuheap_support::{on_simulator, random, sim};

use crate::buffer::Registration;
use crate::common::*;

fn bytes_by(route: Route) -> usize {
    stats().transfers(route).bytes as usize
}

#[test]
fn boxes_their_slices_and_memory_pinned_by_others_all_go_direct() {
    alone(|queue| {
        let bytes = random::bytes(1, 2 * MIB);
        let (mut boxed, mut registered) = (Pinned::from(&bytes[..]), bytes.clone());
        let _registration = Registration::new(&queue, &registered);
        // SAFETY: it is filled before it is read.
        let mut cudarcs = unsafe { queue.context().alloc_pinned::<u8>(bytes.len()) }.unwrap();
        cudarcs.as_mut_slice().unwrap().copy_from_slice(&bytes);

        let mut on_gpu = queue.upload(&boxed).unwrap();
        queue.copy(&on_gpu, &mut cudarcs).unwrap();
        let mut cudarcs = queue
            .upload_async(cudarcs, &mut on_gpu)
            .unwrap()
            .wait()
            .unwrap();
        for host in [
            &mut boxed[..],
            &mut registered,
            cudarcs.as_mut_slice().unwrap(),
        ] {
            assert_eq!(kind_of(&host[77]), Kind::Pinned);
            for part in [0..bytes.len(), 3..100, 4097..MIB + 4099] {
                // Behind the last slice's free, the upload would be staged so as not to wait.
                queue.synchronize().unwrap();
                let on_gpu = queue.upload(&host[part.clone()]).unwrap();
                host[part.clone()].fill(0);
                queue.copy(&on_gpu, &mut host[part]).unwrap();
                assert_same(host, &bytes);
            }
        }
        assert_eq!((bytes_by(Route::Staged), bytes_by(Route::Driver)), (0, 0));
    });
}

#[test]
fn three_registered_matrices_upload_in_one_dma_each() {
    alone(|queue| {
        let matrices = [1.0, 2.0, 3.0].map(|value| vec![value; 2000 * 2000]);
        let _registrations = matrices
            .each_ref()
            .map(|it| Registration::new::<f64>(&queue, it));
        let on_gpu = matrices
            .each_ref()
            .map(|matrix| queue.upload(matrix).unwrap());
        let direct = stats().transfers(Route::Direct);
        assert_eq!((direct.calls, direct.bytes), (3, 96_000_000));
        assert_eq!(
            (
                bytes_by(Route::Staged),
                stats().kind(Kind::Pinned).peak_reserved
            ),
            (0, 0)
        );
        if on_simulator() {
            assert_eq!(
                sim::calls("cuMemcpyAsync") + sim::calls("cuMemcpyHtoDAsync"),
                3
            );
        }
        for (on_gpu, matrix) in on_gpu.iter().zip(&matrices) {
            assert_same(&queue.download(on_gpu).unwrap(), matrix);
        }
    });
}

#[test]
fn partly_registered_ranges_are_split() {
    // In eighths of the buffer.
    let layouts: [&[(usize, usize)]; 6] = [
        &[(2, 6)],
        &[(0, 4)],
        &[(4, 8)],
        &[(0, 4), (4, 8)],
        &[(0, 1), (7, 8)],
        &[(1, 3), (3, 5), (6, 7)],
    ];
    for variables in [&[][..], &[("CUHEAP_PINNED_LIMIT", "0")]] {
        alone_with(variables, || {
            let queue = queue();
            for (eighth, layout) in [100, 20 * KIB, MIB]
                .into_iter()
                .flat_map(|it| layouts.map(|layout| (it, layout)))
            {
                println!("{layout:?} in eighths of {eighth} bytes");
                let bytes = random::bytes(1, 8 * eighth);
                let mut host = bytes.clone();
                let register = |&(start, end): &(usize, usize)| {
                    Registration::new(&queue, &host[start * eighth..end * eighth])
                };
                let _registrations: Vec<_> = layout.iter().map(register).collect();

                let before = bytes_by(Route::Direct);
                let mut on_gpu = Device::from_slice(&queue, &host).unwrap();
                if eighth == MIB {
                    let registered: usize =
                        layout.iter().map(|(start, end)| (end - start) * MIB).sum();
                    assert_eq!(bytes_by(Route::Direct) - before, registered);
                }
                host.fill(0);
                queue.copy(&on_gpu, &mut host).unwrap();
                assert_same(&host, &bytes);

                queue
                    .scope(|scope| scope.upload(&host, &mut on_gpu).map(drop))
                    .unwrap();
                host.fill(0);
                queue
                    .scope(|scope| scope.download(&on_gpu, &mut host).map(drop))
                    .unwrap();
                assert_same(&host, &bytes);

                // Each piece and each row lies across the edge of an eighth.
                let starts = (0..7).map(|index| index * eighth + eighth / 2);
                let pieces: Vec<_> = starts
                    .map(|at| Piece {
                        src: at,
                        dst: at,
                        len: eighth - 1,
                    })
                    .collect();
                queue.copy_pieces(&host, &mut on_gpu, &pieces).unwrap();
                let rows = Rect::new(0..7, 0..eighth - 1, eighth);
                queue
                    .copy_2d(
                        &on_gpu.view(eighth / 2..),
                        rows.clone(),
                        &mut host[eighth / 2..],
                        rows,
                    )
                    .unwrap();
                assert_same(&host, &bytes);
            }
        });
    }
}

#[test]
fn a_registration_is_not_remembered_after_it_has_gone() {
    let (queue, bytes) = (queue(), random::bytes(1, MIB));
    let registration = Registration::new(&queue, &bytes);
    let mut on_gpu = queue.upload(&bytes).unwrap();
    assert_eq!(queue.last_path(), Some(Path::PinnedElsewhere));
    drop(registration);
    queue.copy(&bytes, &mut on_gpu).unwrap();
    assert_eq!(queue.last_path(), Some(Path::Pageable));
}
