//! What moves between the host and the GPU, while everything fits.

use cuheap::profile::{self, Cause};
use cuheap::{Kind, Path, Rect, Unified};
use cuheap_support::{Gate, isolated, on_simulator, sim};

use crate::common::*;

#[test]
fn a_naive_loop_takes_two_transfers_or_three() {
    alone(&[], |queue| {
        const N: usize = 100_000;
        for (mut y, transfers) in [(Unified::zeroed(N), 2), (vec![0; N].into(), 3)] {
            profile::start();
            let x = Unified::from(counting(0..N));
            (0..100).try_for_each(|_| accumulate(queue, &x, &mut y, N))?;
            assert!(y.iter().zip(&x).all(|(y, x)| *y == 100 * x));
            let report = profile::take();
            assert_eq!(report.transfers(), transfers, "{report}");
            assert_eq!(report.bytes_transferred(), transfers * 4 * N as u64);
            let mut copies = report.entries.iter().filter(|entry| entry.route.is_some());
            assert!(
                copies
                    .all(|copy| copy.cause == Cause::Demand && copy.site.file().contains("tests/"))
            );
        }
        Ok(())
    });
}

#[test]
fn a_launch_on_resident_data_makes_the_calls_of_one_on_a_box() {
    alone(&[("CUHEAP_SIM", "1")], |queue| {
        assert!(on_simulator());
        let (mut unified, mut boxed) = (
            on_gpu(queue, 8, 1)?,
            cuheap::Device::<[u32]>::zeroed(queue, 8)?,
        );
        let calls = |launch: &mut dyn FnMut()| {
            (0..4).for_each(|_| launch());
            let before = sim::total_calls();
            launch();
            sim::total_calls() - before
        };
        let on_box = calls(&mut || add(queue, &mut boxed, 8, 1).unwrap());
        assert_eq!(
            calls(&mut || add(queue, &mut unified, 8, 1).unwrap()),
            on_box
        );
        Ok(())
    });
}

#[test]
fn one_element_moves_alone_and_pins_nothing() {
    alone(&[], |queue| {
        const N: usize = 4 * MIB;
        let mut data = on_gpu(queue, N, 7)?;
        assert_eq!(cuheap::stats().kind(Kind::Plain).live, 0);
        assert_eq!(host_moves(|| assert_eq!(data[N / 2], 7)), (0, 4));
        assert_eq!(host_moves(|| data[5] = 1), (0, 4));
        assert_eq!(bytes_moved(|| add(queue, &mut data, N, 1)), (4, 0));
        assert!(cuheap::stats().kind(Kind::Pinned).live < 4 * N);

        profile::start();
        assert_eq!(data.iter().map(|&n| n as usize).sum::<usize>(), 8 * N - 6);
        let report = profile::take();
        assert_eq!(report.transfers(), 1);
        assert_eq!(report.entries[0].path, Path::Pinned.to_string());
        Ok(())
    });
}

#[test]
fn a_halo_exchange_moves_only_the_halos() {
    alone(&[], |queue| {
        const W: usize = 512;
        const N: usize = W * W;
        let mut grids = [on_gpu(queue, N, 1)?, on_gpu(queue, N, 2)?];
        for _ in 0..3 {
            let [a, b] = &mut grids;
            let by_index = bytes_moved(|| {
                b[..W].copy_from_slice(&a[N - 2 * W..N - W]);
                a[N - W..].copy_from_slice(&b[W..2 * W]);
                add(queue, a, N, 10).and(add(queue, b, N, 10))
            });
            assert_eq!(by_index, (2 * 4 * W, 4 * 4 * W));
        }
        let [a, b] = &mut grids;
        assert_eq!([a[0], a[N - 1], b[0], b[N - 1]], [31, 32, 31, 32]);

        // A column goes from one to the other without crossing the link.
        let column = |index| Rect::new(0..W, index..index + 1, W);
        assert_eq!(
            bytes_moved(|| queue.copy_2d(a, column(3), b, column(0))),
            (0, 0)
        );
        assert_eq!(
            bytes_moved(|| queue.update_host_2d(b, column(0))),
            (0, 4 * W)
        );
        let read = host_moves(|| (0..W - 1).for_each(|row| assert_eq!(b[row * W], 31)));
        assert_eq!(read, (0, 0));
        Ok(())
    });
}

#[test]
fn indexing_reads_ahead_in_any_order() {
    alone(&[], |queue| {
        const N: usize = MIB;
        let orders: [fn(usize) -> usize; 3] = [|i| i, |i| N - 1 - i, |i| i * 7919 % N];
        for order in orders {
            let mut data = on_gpu(queue, N, 3)?;
            let pass = moved(|| {
                (0..N).for_each(|i| data[order(i)] += data[order(i)]);
                add(queue, &mut data, N, 1)
            });
            assert!(pass.downloaded.calls < 50, "{pass:?}");
            assert_eq!(
                (pass.downloaded.bytes, pass.uploaded.bytes),
                (4 * N as u64, 4 * N as u64)
            );
            assert!(data.iter().all(|&n| n == 7));
        }
        Ok(())
    });
}

#[test]
fn references_outlive_later_downloads_and_pinning() {
    alone(&[], |queue| {
        const N: usize = MIB;
        let mut data = Unified::from(counting(0..N));
        add(queue, &mut data.view_mut(10..), N - 10, 1)?;
        let (head, one) = (&data[..10], &data[500]);
        data.evict()?;
        assert_eq!(data[10..], counting(11..N + 1));
        assert_ne!(head.as_ptr(), data.as_ptr(), "eviction pins the pages");
        assert_eq!((head, *one), (&counting(0..10)[..], 501));
        Ok(())
    });
}

#[test]
fn growth_leaves_the_old_elements_on_the_gpu() {
    alone(&[], |queue| {
        let mut data = on_gpu(queue, 1000, 5)?;
        let growth = bytes_moved(|| {
            data.push(1);
            data.extend_from_slice(&[2, 3]);
            data.resize(5000, 0);
            add(queue, &mut data, 5000, 1)
        });
        assert_eq!(growth, (12, 0));
        assert_eq!(data[999..1004], [6, 2, 3, 4, 1]);
        assert_eq!(cuheap::stats().unified().resident, 4 * 5000);
        Ok(())
    });
}

#[test]
fn a_vec_is_taken_over_and_given_back() {
    let (queue, elements) = (queue(0), counting(0..1000));
    let address = elements.as_ptr();
    let mut data = Unified::from(elements);
    add(&queue, &mut data, 1000, 1).unwrap();
    let back = data.into_vec();
    assert_eq!((back.as_ptr(), back), (address, counting(1..1001)));
}

#[test]
fn calls_wait_only_for_the_bytes_that_they_name() {
    alone(&[], |queue| {
        const N: usize = MIB;
        let other = queue.sibling()?;
        let (mut data, mut beside) = (on_gpu(queue, N, 1)?, Unified::from_fn(N, |_| 1));
        // Pinning and making streams come first, outside the gate.
        assert_eq!(data.iter().min(), Some(&1));
        add(queue, &mut data, N, 1)?;
        queue.synchronize()?;
        let gate = Gate::on(queue.stream());
        add(queue, &mut data.view_mut(..N / 2), N / 2, 1)?;
        assert!((N / 2..N).rev().all(|index| data[index] == 2));
        add(&other, &mut beside, N, 1)?;
        assert_eq!(beside[0], 2);
        queue.update_host(&mut data)?;
        queue.prefetch(&beside)?;
        drop(on_gpu(queue, N, 1)?);
        assert!(gate.is_shut());
        drop(gate);
        assert_eq!(host_moves(|| assert_eq!(data[0], 3)), (0, 0));
        Ok(())
    });
}

#[test]
fn with_no_gpu_it_is_an_ordinary_buffer() {
    isolated(&[("CUHEAP_SIM", "none")], || {
        let mut data = Unified::from_fn(MIB, |index| index as u32);
        data.truncate(3);
        data.resize(5, 0);
        data.resize(6, 9);
        data[0] = 4;
        data.evict().unwrap();
        assert_eq!(data.clone().into_vec(), [4, 1, 2, 0, 0, 9]);
        let mut one = Unified::new(1.5f64);
        *one.try_write().unwrap() += 1.0;
        assert_eq!(*one, 2.5);
        let mut units = Unified::<[()]>::zeroed(2);
        units.push(());
        assert_eq!((units[2], units.into_vec().len()), ((), 3));
    });
}

#[test]
#[should_panic(expected = "the len is 2 but the index is 2")]
fn a_view_checks_its_own_bounds() {
    let data = Unified::from(counting(0..10));
    assert_eq!(data.view(4..6)[1], 5);
    assert_eq!(data.view(4..6)[2], 6);
}

#[test]
fn a_move_of_two_ranges_holds_up_nothing_between_them() {
    alone(&[], |queue| {
        const N: usize = MIB;
        let mut data = Unified::from_fn(N, |_| 1u32);
        let add_to_ends = |data: &mut Unified<[u32]>| {
            add(queue, &mut data.view_mut(..10), 10, 1)?;
            add(queue, &mut data.view_mut(N - 10..), 10, 1)?;
            queue.update_host(data)
        };
        // Allocating and making streams come first, outside the gate.
        add_to_ends(&mut data)?;
        queue.synchronize()?;
        let gate = Gate::on(queue.stream());
        add_to_ends(&mut data)?;
        data[N / 2] += 4;
        assert!(gate.is_shut());
        drop(gate);
        assert_eq!([data[0], data[N / 2], data[N - 1]], [3, 5, 3]);
        Ok(())
    });
}

#[test]
fn reading_ahead_waits_for_no_upload_of_other_bytes() {
    alone(&[], |queue| {
        const N: usize = MIB;
        let mut data = Unified::from_fn(N, |_| 1u32);
        add(queue, &mut data, N, 1)?;
        data[20..30].fill(7);
        queue.synchronize()?;
        let gate = Gate::on(queue.stream());
        queue.prefetch(&data.view(20..30))?;
        // The ninth miss is the first to read ahead.
        assert!((N - 8..N).all(|index| data[index] == 2));
        assert_eq!(data[0], 2);
        assert!(gate.is_shut());
        Ok(())
    });
}
