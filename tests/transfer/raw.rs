//! Streams and device memory that another library owns.

use cuheap::cudarc::driver::result::stream::StreamKind;
use cuheap::cudarc::driver::{CudaContext, PushKernelArg, result};
use cuheap::{DeviceView, DeviceViewMut, Piece, Pinned, Queue};
use cuheap_support::{Gate, kernels};

use crate::common::*;

#[test]
fn a_raw_stream_and_raw_memory_are_copied_in_the_streams_order_and_stay_their_owners() {
    for is_primary in [true, false] {
        alone_with(&[], || {
            let context = match is_primary {
                true => CudaContext::new(0).unwrap(),
                false => non_primary_context(),
            };
            let context = Box::leak(Box::new(context));
            let kernel = kernels::load(context, "add_u32");
            let stream = result::stream::create(StreamKind::NonBlocking).unwrap();
            // SAFETY: the stream and the 400 bytes outlive the queue and the view, and only the stream
            // uses those bytes.
            let (address, queue, mut raw) = unsafe {
                let address = result::malloc_sync(400).unwrap();
                let queue = Queue::from_raw(stream.cast()).unwrap();
                let raw = DeviceViewMut::from_raw_parts(&queue, address as *mut u32, 100);
                (address, queue, raw)
            };
            assert_eq!(queue.context().cu_ctx(), context.cu_ctx());
            stall(&queue, BRIEF);
            queue.upload_async(vec![1; 100], &mut raw).unwrap();
            slow_add(queue.stream(), &mut raw, 2);
            let mut launch = queue.stream().launch_builder(&kernel);
            // SAFETY: the arguments are the kernel's.
            unsafe {
                launch
                    .arg(&100u64)
                    .arg(&4u32)
                    .arg(&mut raw)
                    .launch(ONE_BLOCK)
                    .unwrap();
                queue
                    .launch(&kernel)
                    .arg(100u64)
                    .arg(8u32)
                    .read_write(&mut raw)
                    .run(ONE_BLOCK)
                    .unwrap();
            }
            assert_all(&queue.download(&raw).unwrap(), 15);
            drop(queue);
            // SAFETY: the queue has not destroyed either.
            unsafe { result::free_sync(address).and(result::stream::destroy(stream)) }.unwrap();
        });
    }
}

#[test]
fn pages_are_swapped_out_by_a_raw_view_while_the_cache_is_in_use() {
    alone_with(&[("CUDA_DEVICE_MAX_CONNECTIONS", "32")], || {
        let (decoding, swapping) = (queue(), queue());
        let mut cache = cuheap::Device::from_slice(&decoding, &[5u32; 1000]).unwrap();
        let mut saved = Pinned::<[u32]>::zeroed(100);
        cache.wait().unwrap();
        let gate = Gate::on(decoding.stream());
        slow_add(decoding.stream(), &mut cache.view_mut(..500), 1);
        // SAFETY: the box outlives the copy, and the kernel writes none of the pages that it reads.
        let raw = unsafe { DeviceView::from_raw_parts(&swapping, cache.as_ptr(), cache.len()) };
        let mut batch = swapping.batch();
        batch.copy_pieces(
            raw,
            &mut saved,
            vec![Piece {
                src: 700,
                dst: 0,
                len: 100,
            }],
        );
        batch.submit().unwrap().wait().unwrap();
        assert!(gate.is_shut());
        assert_all(&saved, 5);
    });
}
