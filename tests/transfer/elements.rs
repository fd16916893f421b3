//! Element types.

use std::fmt::Debug;

use bytemuck::{Pod, Zeroable, cast_slice};
use cuheap::{Device, Piece, Pinned, Rect};
use cuheap_support::random;
use half::{bf16, f16};
use num_complex::{Complex32, Complex64};

use crate::common::*;

#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Particle {
    position: [f32; 3],
    charge: f16,
    flags: [u8; 6],
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C, align(128))]
struct CacheLines([u8; 128]);

fn travels<T: Pod + Debug + Send>() {
    let queue = queue();
    let same =
        |found: &[T], expected: &[T]| assert_same::<u8>(cast_slice(found), cast_slice(expected));
    for len in [7, 300 * KIB / size_of::<T>()] {
        let values = random::values::<T>(1, len);
        let slice = queue.upload(&values).unwrap();
        let boxed = Device::from_slice(&queue, &slice.slice(1..)).unwrap();
        let pinned = Pinned::<[T]>::zeroed(len - 2);
        let pinned = queue
            .download_async(&boxed.view(1..), pinned)
            .unwrap()
            .wait()
            .unwrap();
        same(&pinned, &values[2..]);

        let mut part = [T::zeroed(); 2];
        queue
            .copy_pieces(
                &slice,
                &mut part,
                &[Piece {
                    src: 3,
                    dst: 0,
                    len: 2,
                }],
            )
            .unwrap();
        same(&part, &values[3..5]);
        queue
            .copy_2d(
                &slice,
                Rect::new(0..2, 1..2, 3),
                &mut part,
                Rect::dense(2, 1),
            )
            .unwrap();
        same(&part, &[values[1], values[4]]);

        let unaligned = [&[0], cast_slice::<T, u8>(&values)].concat();
        let mut typed = queue.upload_bytes::<T>(&unaligned[1..]).unwrap();
        same(&queue.download(&typed).unwrap(), &values);
        queue
            .copy_bytes(
                &unaligned[1..][..size_of::<T>()],
                &mut typed.slice_mut(5..6),
            )
            .unwrap();
        same(&queue.download(&typed.slice(5..6)).unwrap(), &values[..1]);
    }
}

#[test]
fn half_floats() {
    travels::<f16>();
    travels::<bf16>();
}

#[test]
fn complex_numbers() {
    travels::<Complex32>();
    travels::<Complex64>();
}

#[test]
fn derived_structs_and_odd_sizes() {
    travels::<Particle>();
    travels::<CacheLines>();
    travels::<[u8; 3]>();
}

#[test]
fn elements_of_no_size_keep_their_count() {
    let queue = queue();
    let on_gpu = queue.upload(&[(); 5]).unwrap();
    let boxed = Device::from_slice(&queue, &on_gpu).unwrap();
    assert_eq!(queue.download_pinned(&boxed.view(1..)).unwrap().len(), 4);
}

#[test]
fn a_single_struct_is_an_end() {
    let (queue, particle) = (
        queue(),
        Particle {
            position: [1.0, 2.0, 3.0],
            charge: f16::ONE,
            flags: [9; 6],
        },
    );
    let on_gpu = Device::new(&queue, particle).unwrap();
    let mut pinned = Pinned::new(Particle::zeroed());
    queue.copy_async(&on_gpu, &mut pinned).unwrap();
    assert_eq!(
        (pinned.into_inner(), on_gpu.get(&queue).unwrap()),
        (particle, particle)
    );
}

#[test]
fn masks_of_bools_travel() {
    let queue = queue();
    for len in [7, 3 * MIB] {
        let mask: Vec<bool> = (0..len).map(|index| index % 3 == 0).collect();
        let slice = queue.upload(&mask).unwrap();
        assert_same(&queue.stream().clone_dtoh(&slice).unwrap(), &mask);
        let mut boxed = Device::<[bool]>::zeroed(&queue, len).unwrap();
        (queue.copy(&slice.slice(1..), &mut boxed.view_mut(1..))).unwrap();
        let pinned = queue.download_async(&boxed, Pinned::<[bool]>::zeroed(len));
        let pinned = pinned.unwrap().wait().unwrap();
        assert_eq!((pinned[0], &pinned[1..]), (false, &mask[1..]));
        assert_all(&queue.download(&queue.zeros(len).unwrap()).unwrap(), false);
    }
    assert!(Device::new(&queue, true).unwrap().get(&queue).unwrap());
}
