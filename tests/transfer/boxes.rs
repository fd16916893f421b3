//! `Pinned`, `Managed` and `Device` as containers.

use std::panic::{AssertUnwindSafe, RefUnwindSafe, UnwindSafe, catch_unwind};
use std::sync::Arc;

use cuheap::{
    Device, DeviceView, Kind, Managed, Pinned, Placement, Queue, Transfer, View, ViewMut, kind_of,
    lookup, stats,
};
use cuheap_support::sim::{self, Memory};
use cuheap_support::{managed_allowed, skip};

use crate::common::*;

const _: () = {
    const fn shareable<T: Send + Sync + RefUnwindSafe + UnwindSafe>() {}
    const fn sendable<T: Send + Sync>() {}
    shareable::<(Pinned<u8>, Pinned<[f32]>, Managed<String>, Managed<[f32]>)>();
    shareable::<(Device<u8>, Device<[f32]>, View<f32>, DeviceView<f32>)>();
    sendable::<(
        Queue,
        ViewMut<f32>,
        Transfer<Vec<f32>>,
        Transfer<Pinned<[f32]>>,
    )>();
};

macro_rules! assert_is_a_container {
    ($box:ident) => {{
        let squares = $box::<[usize]>::from_fn(5, |index| index * index);
        assert_eq!(*squares, [0, 1, 4, 9, 16]);
        assert_eq!(
            (squares.kind(), kind_of(&squares[4])),
            (Kind::$box, Kind::$box)
        );
        assert_eq!(format!("{:?}", squares.clone()), "[0, 1, 4, 9, 16]");
        assert_eq!(*squares.view(1..).view(1..=2), [4, 9]);
        assert!($box::<[u8]>::zeroed(0).is_empty());

        let mut text = $box::new(String::new());
        text.push_str("moved out");
        assert_eq!(text.into_inner(), "moved out");

        for len in [100, 3 * MIB] {
            drop($box::from_slice(&vec![0xFFu8; len]));
            assert_all(&$box::<[u8]>::zeroed(len), 0);
        }
        for align in [1, 256, 4 * KIB, 2 * MIB] {
            let aligned = $box::<[u8]>::try_zeroed_in(3, Placement::aligned(align)).unwrap();
            assert!(aligned.as_ptr().addr().is_multiple_of(align));
        }
    }};
}

#[test]
fn pinned_is_a_container() {
    assert_is_a_container!(Pinned);
    assert_eq!(Pinned::from(vec![0, 1, 2]), (0..3).collect());
    assert_eq!(*Pinned::<String>::default(), "");
}

#[test]
fn managed_is_a_container() {
    if !managed_allowed() {
        return skip("needs managed memory");
    }
    // SAFETY: no copy is made of these boxes.
    unsafe { assert_is_a_container!(Managed) };
}

#[test]
fn elements_are_dropped_once_even_after_a_split_or_a_panic() {
    let counted = Arc::new(());
    let (head, tail) = Pinned::from(vec![counted.clone(); 10]).split(3);
    drop(head);
    assert_eq!(Arc::strong_count(&counted), 8);
    let chunks = tail.into_chunks(3);
    assert_eq!(
        chunks.iter().map(|chunk| chunk.len()).collect::<Vec<_>>(),
        [3, 3, 1]
    );
    drop(chunks);

    let element = |index| {
        (index < 4)
            .then(|| counted.clone())
            .expect("a failing constructor")
    };
    assert!(catch_unwind(|| Pinned::from_fn(9, element)).is_err());
    assert_eq!(Arc::strong_count(&counted), 1);
}

#[test]
fn parts_outside_a_box_panic_as_slices_do() {
    let (pinned, device) = (
        Pinned::<[u8]>::zeroed(4),
        Device::<[u8]>::zeroed(&queue(), 4).unwrap(),
    );
    assert!(catch_unwind(|| pinned.view(2..5).len()).is_err());
    assert!(catch_unwind(|| pinned.view(..=usize::MAX).len()).is_err());
    assert!(catch_unwind(|| device.view(1..).view(4..).len()).is_err());
    assert!(device.view(4..).is_empty());
    assert!(catch_unwind(AssertUnwindSafe(|| pinned.split(5))).is_err());
}

#[test]
fn a_device_box_is_in_the_registry_while_it_lives() {
    alone(|queue| {
        let boxed = Device::<[u32]>::zeroed(&queue, 1000).unwrap();
        let inside = boxed.as_ptr().wrapping_add(999);
        assert_eq!(lookup(inside).unwrap().kind(), Kind::Device);
        assert!(stats().kind(Kind::Device).live >= 4000);
        drop(boxed);
        assert!(lookup(inside).is_none());
        assert_eq!(stats().kind(Kind::Device).live, 0);
    });
}

#[test]
fn a_device_box_becomes_a_cudarc_slice_once_its_work_has_ended() {
    on_every_stream(|queue| {
        let (other, mut boxed) = (
            queue.sibling().unwrap(),
            Device::zeroed(&queue, 100).unwrap(),
        );
        slow_add(other.stream(), &mut boxed, 4);
        let slice = boxed.into_cuda_slice().unwrap();
        assert_all(&queue.stream().clone_dtoh(&slice).unwrap(), 4);
    });
}

#[test]
fn boxes_are_pooled_and_trim_hands_the_pools_back() {
    alone_with(&[("CUHEAP_SIM", "1")], || {
        let queue = queue();
        let free = || queue.context().mem_get_info().unwrap().0;
        let at_first = free();
        let round = || {
            let pinned = Pinned::<[u8]>::zeroed(MIB);
            drop((
                Device::from_slice(&queue, &pinned).unwrap(),
                // SAFETY: cudarc's copies are given no bare slice of it.
                unsafe { Managed::new(1) },
            ));
            queue.synchronize().unwrap();
            [Memory::Registered, Memory::Managed].map(|memory| sim::usage(memory).total)
        };
        let warm = round();
        (0..50).for_each(|_| assert_eq!(round(), warm));
        assert!(free() < at_first);
        cuheap::trim();
        assert_eq!((free(), sim::pinned_bytes()), (at_first, 0));
    });
}
