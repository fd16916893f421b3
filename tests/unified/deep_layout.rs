//! The C layout of nested data, and the types that can have one.

use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use cuheap::traits::Deep;
use cuheap::{Device, Offload, Result, Unified};
use cuheap_support::kernels;
use half::f16;

use crate::common::*;

/// The first `N` words of what a kernel gets for `value`.
fn words<const N: usize, T: ?Sized + Deep<M>, M>(value: &T) -> [u64; N] {
    let (queue, mut words) = (queue(0), [0; N]);
    let kernel = kernels::load(queue.context(), "accumulate_u32");
    let mut launch = queue.launch(&kernel);
    launch.arg(2 * N).read_deep(value).read_write(&mut words);
    // SAFETY: the tests ask for no more words than the layout has.
    unsafe { launch.run(GRID) }.unwrap();
    words
}

#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C, align(16))]
struct Float4([f32; 4]);

#[derive(Debug, PartialEq, Offload)]
struct Inner(u32, #[offload(skip)] bool, u8);

#[derive(Offload)]
struct Padded {
    first: u8,
    wide: f64,
    half: f16,
    nothing: (),
    inner: [Inner; 2],
    #[offload(skip)]
    name: String,
    after: u8,
    bytes: Box<[u8]>,
    vector: Float4,
    vectors: Vec<Float4>,
    boxed: Unified<u64>,
    last: u8,
}

impl Padded {
    /// Every number is `base` and a little more.
    fn new(index: usize, base: u8) -> Self {
        let number = |more: u8| base + index as u8 + more;
        let vector = |more| Float4([0, 1, 2, 3].map(|lane| number(more + lane).into()));
        Self {
            first: number(1),
            wide: number(2).into(),
            half: f16::from_bits(number(3).into()),
            nothing: (),
            inner: [4, 6].map(|more| Inner(number(more).into(), true, number(more + 1))),
            name: index.to_string(),
            after: number(8),
            bytes: (0..index as u8).map(number).collect(),
            vector: vector(9),
            vectors: (0..index as u8 % 4).map(vector).collect(),
            boxed: Unified::new(number(13).into()),
            last: number(14),
        }
    }

    fn values(&self) -> impl PartialEq + std::fmt::Debug {
        let numbers = (self.first, self.wide, self.half, self.after, self.last);
        let arrays = (&self.inner, &self.bytes, self.vector, &self.vectors);
        (numbers, arrays, *self.boxed, &self.name)
    }
}

#[test]
fn padding_and_alignment_are_those_of_nvcc() -> Result<()> {
    let queue = queue(0);
    let kernel = kernels::load(queue.context(), "increment_padded");
    let mut all: Vec<_> = (0..40).map(|index| Padded::new(index, 0)).collect();
    // SAFETY: the kernel takes a slice of these.
    unsafe { queue.launch(&kernel).read_write_deep(&mut all).run(GRID) }?;
    for (index, padded) in all.iter().enumerate() {
        let expected = Padded::new(index, 1);
        assert_eq!(padded.values(), expected.values());
    }
    Ok(())
}

#[test]
fn empty_and_zero_sized_arrays_are_null_and_keep_their_lengths() -> Result<()> {
    #[derive(Clone, Offload)]
    struct Unit;
    #[derive(Offload)]
    struct Empties {
        plain: Vec<f32>,
        nested: Vec<Vec<f32>>,
        unified: Unified<[u8]>,
        device: Device<[u8]>,
        unit: Unit,
        no_size: Vec<()>,
        units: Vec<Unit>,
    }
    let empties = Empties {
        plain: Vec::new(),
        nested: Vec::new(),
        unified: Unified::zeroed(0),
        device: Device::zeroed(&queue(0), 0)?,
        unit: Unit,
        no_size: vec![(); 5],
        units: vec![Unit; 7],
    };
    assert_eq!(words(&empties), [0, 0, 0, 0, 0, 0, 0, 0, 0, 5, 0, 7]);
    // A launch with no table at all.
    assert_eq!(words(&Unit), [0u64; 0]);
    Ok(())
}

#[test]
fn an_array_is_aligned_as_its_size_allows() {
    let sizes = [3, 4096, 6, 48, 1, 256];
    let arrays = sizes.map(|size| vec![0u8; size]);
    let slices: [[u64; 2]; 6] = bytemuck::cast(words::<12, _, _>(&arrays));
    for ([address, len], size) in slices.into_iter().zip(sizes) {
        assert_eq!(len, size as u64);
        assert!(address.trailing_zeros() >= size.trailing_zeros().min(8));
    }
}

#[test]
fn any_pod_type_is_a_field_or_an_element_with_or_without_the_derive() {
    #[derive(Clone, Copy, Pod, Zeroable, Offload)]
    #[repr(C)]
    struct Both(u32, u32);
    #[derive(Offload)]
    struct Holder(Both, [Both; 1], num_complex::Complex<u32>, Vec<Vec<Both>>);

    let (both, word) = (Both(1, 2), 1 | 2 << 32);
    let holder = Holder(both, [both], num_complex::Complex::new(1, 2), Vec::new());
    assert_eq!(words(&holder), [word, word, word, 0, 0]);
    assert_eq!(words(&both), [word]);
    assert_eq!(words::<2, _, _>(&vec![vec![f16::ONE]; 3])[1], 3);
    assert_eq!(words::<2, _, _>(&[Float4([0.0; 4]); 3][..])[1], 3);
    assert_eq!(second_word(&vec![both; 4]), 4);
}

fn second_word<T: ?Sized + Offload>(value: &T) -> u64 {
    words::<2, _, _>(value)[1]
}

#[test]
fn structs_may_be_generic_borrow_and_recur() {
    #[derive(Offload)]
    struct Grid<'a, T, Tag, const N: usize = 1>
    where
        T: Copy,
    {
        cells: &'a [T],
        ghosts: &'a [T],
        shape: [u64; N],
        #[offload(skip)]
        _tag: Tag,
    }
    #[derive(Offload)]
    struct Pair<T: Offload>(T, T, PhantomData<u8>);
    #[derive(Offload)]
    struct Field<T: Pod>(Unified<[T]>);
    #[derive(Offload)]
    struct Tree<T>(T, Vec<Tree<T>>);
    #[derive(Offload)]
    struct Node(Vec<Self>, Arc<[u8]>);

    let grid = Grid {
        cells: &[f16::ONE; 3],
        ghosts: &[],
        shape: [9],
        _tag: String::new(),
    };
    assert_eq!(words::<5, _, _>(&grid)[1..], [3, 0, 0, 9]);
    assert_eq!(second_word(&Pair(1u64, 2, PhantomData)), 2);
    let rows = Pair(vec![vec![1.0f32]; 2], vec![], PhantomData);
    assert_eq!(second_word(&rows), 2);
    assert_eq!(second_word(&[[1u64, 2]; 2]), 2);
    assert_eq!(second_word(&[vec![0u8; 6]]), 6);
    assert_eq!(second_word(&Field(Unified::<[f16]>::zeroed(8))), 8);
    let tree = Tree(7u64, vec![Tree(8, vec![]), Tree(9, vec![])]);
    assert!(matches!(words(&tree), [7, 1..=u64::MAX, 2]));
    let node = Node(vec![Node(vec![], Arc::new([]))], Arc::new([1, 2, 3]));
    assert!(matches!(words(&node), [1..=u64::MAX, 1, 1..=u64::MAX, 3]));
}

/// The derive needs no `unsafe`, and causes no warning, wherever the struct is declared.
#[forbid(unsafe_code, warnings)]
mod declared {
    use cuheap::Offload;

    #[derive(Default, Offload)]
    struct Private<T>(T);

    #[derive(Default, Offload)]
    pub struct Public<T = u64>(u64, Private<T>);

    #[derive(Default, Offload)]
    pub struct Bounded<T: Offload, U>(T, U, Vec<Self>)
    where
        U: cuheap::Offload;

    #[derive(Offload)]
    pub struct Items<I: Iterator>(pub Vec<I::Item>);

    macro_rules! declare {
        ($name:ident, $field:ident: $type:ty) => {
            #[derive(Default, Offload)]
            pub struct $name {
                r#type: u64,
                $field: $type,
            }
        };
    }
    declare!(ByMacro, image: Vec<u8>);
}

#[test]
fn structs_may_have_private_parts_and_bounds_of_their_own() {
    use declared::*;

    assert_eq!(second_word(&Public::<u64>::default()), 0);
    assert_eq!(second_word(&Bounded::<u8, Vec<u8>>::default()), 0);
    assert_eq!(second_word(&ByMacro::default()), 0);
    assert_eq!(second_word(&Items::<std::ops::Range<u8>>(vec![1; 3])), 3);
}
