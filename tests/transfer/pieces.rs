//! Batches of scattered pieces, and 2-D blocks.

use cuheap::{ErrorKind, Piece, Pinned, Rect};
use cuheap_support::{random, sim};

use crate::buffer::Sort;
use crate::common::*;

/// Every way across the link, and within each side.
const PAIRS: [(Sort, Sort); 6] = [
    (Sort::Pinned, Sort::Device),
    (Sort::Device, Sort::Pinned),
    (Sort::Vec, Sort::Slice),
    (Sort::Slice, Sort::Vec),
    (Sort::Device, Sort::Slice),
    (Sort::Vec, Sort::Pinned),
];

/// The copy kernel works in vectors of 16 bytes, tiles of 4 KiB and blocks of 16 KiB.
#[test]
fn pieces_at_every_alignment_touch_nothing_else() {
    let queue = queue();
    let around = |edge: usize| {
        scaled(
            vec![
                edge - 17,
                edge - 16,
                edge - 15,
                edge - 1,
                edge,
                edge + 1,
                edge + 15,
                edge + 16,
                edge + 17,
            ],
            vec![edge - 1, edge + 1],
        )
    };
    for lengths in [(0..50).collect(), around(4 * KIB), around(16 * KIB)] {
        let (mut pieces, mut size) = (Vec::new(), 0);
        for len in lengths {
            for (src, dst) in (0..=17).flat_map(|src| (0..=17).map(move |dst| (src, dst))) {
                pieces.push(Piece {
                    src: size + src,
                    dst: size + dst,
                    len,
                });
                size += (len + 18).next_multiple_of(32);
            }
        }
        let (bytes, before) = (random::bytes(1, size), random::bytes(2, size));
        let mut expected = before.clone();
        for Piece { src, dst, len } in pieces.iter().copied() {
            expected[dst..dst + len].copy_from_slice(&bytes[src..src + len]);
        }
        for (from, to) in PAIRS {
            println!("{size} bytes from {from:?} to {to:?}");
            let (src, mut dst) = (from.holding(&queue, &bytes), to.holding(&queue, &before));
            queue
                .copy_pieces(&*src.part(0..size), &mut *dst.part_mut(0..size), &pieces)
                .unwrap();
            assert_same(&dst.read(&queue, 0..size), &expected);
        }
    }
}

#[test]
fn blocks_at_every_alignment_touch_nothing_else() {
    let queue = queue();
    for (rows, width) in [
        (0, 5),
        (5, 0),
        (1, 33),
        (3, 1),
        (7, 15),
        (6, 16),
        (5, 17),
        (3, 4097),
        (70, 4095),
    ] {
        // The pitches are odd, so the rows of one block have many alignments too.
        let (src_pitch, dst_pitch) = ((width + 17) | 1, (width + 40) | 1);
        let size = (rows + 2) * dst_pitch;
        let bytes = random::bytes(1, size);
        for (from, to) in PAIRS {
            let mut expected = random::bytes(2, size);
            let (src, mut dst) = (from.holding(&queue, &bytes), to.holding(&queue, &expected));
            for (left, to_left) in (0..=17)
                .step_by(scaled(1, 4))
                .map(|left| (left, left * 7 % 18))
            {
                println!("{rows} by {width} from {from:?} at {left} to {to:?} at {to_left}");
                for row in 0..rows {
                    let line = &bytes[(row + 2) * src_pitch + left..][..width];
                    expected[(row + 1) * dst_pitch + to_left..][..width].copy_from_slice(line);
                }
                let read = Rect::new(2..2 + rows, left..left + width, src_pitch);
                let written = Rect::new(1..1 + rows, to_left..to_left + width, dst_pitch);
                queue
                    .copy_2d(
                        &*src.part(0..size),
                        read,
                        &mut *dst.part_mut(0..size),
                        written,
                    )
                    .unwrap();
                assert_same(&dst.read(&queue, 0..size), &expected);
            }
        }
    }
}

#[test]
fn slices_of_mixed_kinds_are_gathered_and_scattered() {
    let queue = queue();
    let make = |index: usize| -> Box<dyn AsMut<[u16]>> {
        let values = random::values(index as u64, index * 37 % 3000);
        if index.is_multiple_of(3) {
            Box::new(Pinned::from(values))
        } else {
            Box::new(values)
        }
    };
    let mut owners: Vec<_> = (0..400).map(make).collect();
    let mut slices: Vec<_> = owners.iter_mut().map(|owner| (**owner).as_mut()).collect();
    let packed = slices
        .iter()
        .map(|slice| &**slice)
        .collect::<Vec<_>>()
        .concat();
    let offsets = slices.iter().scan(0, |end, slice| {
        Some(std::mem::replace(end, *end + slice.len()))
    });
    let offsets: Vec<_> = offsets.collect();

    let mut on_gpu = queue.zeros(packed.len()).unwrap();
    let pieces = offsets
        .iter()
        .copied()
        .zip(slices.iter().map(|slice| &**slice));
    queue.gather(pieces.rev(), &mut on_gpu).unwrap();
    assert_same(&queue.download(&on_gpu).unwrap(), &packed);

    slices.iter_mut().for_each(|slice| slice.fill(0));
    queue
        .scatter(
            &on_gpu,
            offsets
                .into_iter()
                .zip(slices.iter_mut().map(|slice| &mut **slice)),
        )
        .unwrap();
    assert_same(
        &slices
            .iter()
            .map(|slice| &**slice)
            .collect::<Vec<_>>()
            .concat(),
        &packed,
    );
}

#[test]
fn a_pitch_that_the_driver_refuses_is_copied_row_by_row() {
    alone_with(&[("CUHEAP_SIM", "1")], || {
        let (queue, pinned) = (queue(), Pinned::from_fn(100, |index| index as u8));
        let mut on_gpu = queue.zeros(6).unwrap();
        let refusal = sim::fail_nth_call_to("cuMemcpy2DAsync", 1, 1);
        queue
            .copy_2d(
                &pinned,
                Rect::new(1..7, 3..4, 10),
                &mut on_gpu,
                Rect::dense(6, 1),
            )
            .unwrap();
        assert!(refusal.fired().is_some());
        assert_eq!(queue.download(&on_gpu).unwrap(), [13, 23, 33, 43, 53, 63]);
    });
}

#[test]
fn bad_pieces_and_blocks_are_refused_before_anything_is_copied() {
    let (queue, host, invalid) = (queue(), [1u32; 100], ErrorKind::InvalidArgument);
    let mut on_gpu = queue.zeros::<u32>(50).unwrap();
    let good = Piece {
        src: 0,
        dst: 0,
        len: 10,
    };
    for (bad, words) in [
        (
            Piece {
                src: 95,
                dst: 20,
                len: 6,
            },
            ["piece 1", "source"],
        ),
        (
            Piece {
                src: 0,
                dst: 45,
                len: 6,
            },
            ["piece 1", "destination"],
        ),
        (
            Piece {
                src: 2,
                dst: 20,
                len: usize::MAX,
            },
            ["piece 1", "source"],
        ),
        (
            Piece {
                src: 50,
                dst: 9,
                len: 2,
            },
            ["two pieces", "element 9"],
        ),
    ] {
        assert_error(
            queue.copy_pieces(&host, &mut on_gpu, &[good, bad]),
            invalid,
            &words,
        );
    }
    assert_error(
        queue.gather([(&host[..5], 0), (&host[..5], 4)], &mut on_gpu),
        invalid,
        &["element 4"],
    );
    assert_error(
        queue.scatter(&on_gpu, [(49, &mut [0; 2][..])]),
        invalid,
        &["piece 0"],
    );

    let backwards = std::ops::Range { start: 3, end: 1 };
    for bad in [
        Rect::new(9..11, 0..2, 10),
        Rect::new(0..2, 9..11, 10),
        Rect::new(0..2, 0..2, 0),
        Rect::new(1..3, 0..2, usize::MAX),
        Rect::new(backwards, 0..2, 10),
    ] {
        assert_error(
            queue.copy_2d(&host, bad, &mut on_gpu, Rect::dense(2, 2)),
            invalid,
            &["source"],
        );
    }
    let transposed = queue.copy_2d(&host, Rect::dense(2, 3), &mut on_gpu, Rect::dense(3, 2));
    assert_error(transposed, ErrorKind::LengthMismatch, &["2 by 3", "3 by 2"]);
    assert_all(&queue.download(&on_gpu).unwrap(), 0);
}
