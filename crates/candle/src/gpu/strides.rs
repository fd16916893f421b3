//! Gives a copy the strides of its original.
//!
//! Packing a view would cost more than the copy, and on the GPU candle cannot pack every element type.
//! But candle makes only contiguous tensors from storage. So the copy starts as the contiguous tensor
//! that the view could have been cut from, and is cut in the same way.

use std::cmp::Reverse;

use candle_core::op::BackpropOp;
use candle_core::{D, Layout, Result, Shape, Storage, Tensor};

/// How to cut a view from a contiguous tensor.
pub(super) enum Cut {
    Whole,
    Strided {
        /// The view's axes, from the outermost in memory to the innermost.
        order: Vec<usize>,
        /// The view's lengths in that order, with 1 for a broadcast axis.
        lens: Vec<usize>,
        /// The tensor's lengths in that order, and then that of an axis for the smallest stride.
        whole: Vec<usize>,
    },
}

impl Cut {
    /// None if the rows of `layout` overlap or do not nest, as after `unfold`.
    pub(super) fn of(layout: &Layout) -> Option<Self> {
        let (dims, strides) = (layout.dims(), layout.stride());
        if layout.is_contiguous() || dims.contains(&0) {
            return Some(Self::Whole);
        }
        let len = |axis: usize| if strides[axis] == 0 { 1 } else { dims[axis] };
        let mut order: Vec<_> = (0..dims.len()).collect();
        order.sort_by_key(|&axis| (len(axis) > 1, Reverse(strides[axis])));

        let (mut whole, mut outer_stride) = (Vec::new(), None);
        for &axis in &order {
            let (len, stride) = (len(axis), strides[axis]);
            whole.push(match outer_stride {
                None => len,
                Some(outer) if outer % stride == 0 && outer / stride >= len => outer / stride,
                Some(_) => return None,
            });
            outer_stride = (len > 1).then_some(stride);
        }
        whole.push(outer_stride.unwrap_or(1));
        let lens = order.iter().map(|&axis| len(axis)).collect();
        Some(Self::Strided { order, lens, whole })
    }

    /// The view, whose first element is that of `storage`. The storage may end with its last.
    pub(super) fn apply(self, storage: Storage, shape: &Shape) -> Result<Tensor> {
        let Self::Strided { order, lens, whole } = self else {
            return Ok(Tensor::from_storage(
                storage,
                shape,
                BackpropOp::none(),
                false,
            ));
        };
        let mut tensor = Tensor::from_storage(storage, whole, BackpropOp::none(), false);
        let mut places = vec![0; order.len()];
        for (place, (axis, len)) in order.into_iter().zip(lens).enumerate() {
            tensor = tensor.narrow(place, 0, len)?;
            places[axis] = place;
        }
        let tensor = tensor.narrow(D::Minus1, 0, 1)?.squeeze(D::Minus1)?;
        tensor.permute(places)?.broadcast_as(shape)
    }
}
