//! Boxes and views as arguments of cudarc's copies, its launch builder and cuBLAS.

use std::sync::Arc;
use std::{ptr, slice};

use cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, HostSlice, LaunchArgs, PushKernelArg,
    SyncOnDrop,
};

use super::host::{driver_view, settle};
use super::{Contents, Device, DeviceView, DeviceViewMut, HostBox, HostMemory, View, ViewMut};
use crate::backing::{self, Ask, Memory};
use crate::copy::Element;
use crate::gpu::{Access, Borrower, ByteRange, Gpu, Tracker};
use crate::lookup;

/// Readies `range` for work that other code is about to queue on `stream`.
fn lend_to_stream<'a>(range: ByteRange<'a>, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
    // cudarc's traits cannot return an error, so the host waits instead, before and after.
    let guard = range.lend_with_guard(stream).unwrap_or_else(|_| {
        settle(range);
        SyncOnDrop::sync_stream(stream)
    });
    (driver_view(range), guard)
}

/// Readies `range`, which is host memory, for a copy that cudarc is about to queue on `stream`.
fn lend_to_copy<'a>(range: ByteRange<'a>, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
    let stretch = backing::classify(range.address, range.size.max(1), Ask::Driver);
    match (stretch.memory, stretch.lease.is_some()) {
        (Memory::Pinned | Memory::Managed, false) => lend_to_stream(range, stream),
        // The driver touches pageable memory during the call, and not in the stream's order.
        (Memory::Pageable | Memory::TwinHeap, _) => (settle(range).address, SyncOnDrop::Sync(None)),
        _ => (settle(range).address, SyncOnDrop::sync_stream(stream)),
    }
}

/// Adds `range` to a launch. On a capturing stream that launch fails, and any address will do.
#[track_caller]
fn lend_to_builder<'a>(range: ByteRange<'a>, builder: &mut LaunchArgs<'a>) {
    let lend = |borrower| range.lend_as_argument(borrower, driver_view(range));
    match Borrower::of_builder(builder).and_then(lend) {
        Ok(Some(argument)) => builder.arg(argument),
        Ok(None) => builder.arg(&0u64),
        Err(error) => panic!("this box cannot be given to cudarc's launch builder: {error}"),
    };
}

/// The stream that cudarc takes `range` to belong to.
///
/// If that is of another context than the stream which copies, `memcpy_dtod` asks for the address on
/// behalf of the wrong stream, and the box would not learn of the copy. It has just made the copying
/// stream's context current, so the answer is a stream of that context.
pub(crate) fn nominal_stream(range: ByteRange<'_>) -> &Arc<CudaStream> {
    let refuse = |error| panic!("this box cannot be given to cudarc: {error}");
    let current = Gpu::current().map(|gpu| gpu.unwrap_or_else(refuse));
    match (range.tracker, current) {
        (Tracker::DeviceBox(_, home), current)
            if current.is_none_or(|gpu| ptr::eq(gpu, home.gpu())) =>
        {
            home.cudarc()
        }
        (_, Some(current)) => current.default_stream(),
        (_, None) => {
            let ordinal = lookup(range.address as *const u8).and_then(|block| block.ordinal());
            let opened = Gpu::open(ordinal.unwrap_or(0));
            Gpu::of(opened.unwrap_or_else(|error| panic!("{error}"))).default_stream()
        }
    }
}

macro_rules! readable_by_gpu {
    ($([$($generics:tt)*] $type:ty, $elem:ty;)*) => {$(
        impl<$($generics)*> DeviceSlice<$elem> for $type {
            fn len(&self) -> usize {
                self.tracked().len
            }

            fn stream(&self) -> &Arc<CudaStream> {
                nominal_stream(self.tracked())
            }
        }

        impl<$($generics)*> DevicePtr<$elem> for $type {
            fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
                lend_to_stream(self.tracked(), stream)
            }
        }
    )*};
}

macro_rules! writable_by_gpu {
    ($([$($generics:tt)*] $type:ty, $elem:ty;)*) => {$(
        readable_by_gpu! { [$($generics)*] $type, $elem; }

        impl<$($generics)*> DevicePtrMut<$elem> for $type {
            fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
                lend_to_stream(self.tracked().with(Access::Write), stream)
            }
        }
    )*};
}

readable_by_gpu! {
    [T: Element] View<'_, T>, T;
    [T: Element] DeviceView<'_, T>, T;
}
writable_by_gpu! {
    [T: ?Sized + Contents, M: HostMemory] HostBox<T, M>, T::Elem;
    [T: ?Sized + Contents] Device<T>, T::Elem;
    [T: Element] ViewMut<'_, T>, T;
    [T: Element] DeviceViewMut<'_, T>, T;
}

macro_rules! kernel_argument {
    ($([$($generics:tt)*] $type:ty, $range:ident, $access:ident $(, $raw:ident)?;)*) => {$(
        // SAFETY: the builder gets a view that outlives it, whose event the box's later uses wait for.
        unsafe impl<'a, 'b: 'a, $($generics)*> PushKernelArg<$type> for LaunchArgs<'a> {
            #[track_caller]
            fn arg(&mut self, arg: $type) -> &mut Self {
                let arg = &*arg;
                $(if let Some(address) = arg.$raw() {
                    return self.arg(address);
                })?
                lend_to_builder(arg.$range().with(Access::$access), self);
                self
            }
        }
    )*};
}

// The host could change atomics or cells through a shared reference while the kernel reads them, so
// only plain data can be lent shared.
kernel_argument! {
    [T: ?Sized + Contents, M: HostMemory] &'b HostBox<T, M>, tracked, Read;
    [T: ?Sized, M: HostMemory] &'b mut HostBox<T, M>, tracked_bytes, Write;
    [T: ?Sized + Contents] &'b Device<T>, tracked, Read;
    [T: ?Sized + Contents] &'b mut Device<T>, tracked, Write;
    [T: Element] &'b View<'_, T>, tracked, Read;
    [T: Element] &'b ViewMut<'_, T>, tracked, Read;
    [T: Element] &'b mut ViewMut<'_, T>, tracked, Write;
    [T: Element] &'b DeviceView<'_, T>, tracked, Read, raw_address;
    [T: Element] &'b DeviceViewMut<'_, T>, tracked, Read, raw_address;
    [T: Element] &'b mut DeviceViewMut<'_, T>, tracked, Write, raw_address;
}

macro_rules! host_slice {
    ($([$($generics:tt)*] $type:ty, $elem:ty, writable: $writable:literal;)*) => {$(
        impl<$($generics)*> HostSlice<$elem> for $type {
            fn len(&self) -> usize {
                self.tracked().len
            }

            unsafe fn stream_synced_slice<'a>(
                &'a self,
                stream: &'a CudaStream,
            ) -> (&'a [$elem], SyncOnDrop<'a>) {
                let range = self.tracked();
                let (address, guard) = lend_to_copy(range, stream);
                // SAFETY: the elements are there, and the caller uses them only in the stream's order.
                (unsafe { slice::from_raw_parts(address as _, range.len) }, guard)
            }

            unsafe fn stream_synced_mut_slice<'a>(
                &'a mut self,
                stream: &'a CudaStream,
            ) -> (&'a mut [$elem], SyncOnDrop<'a>) {
                // One trait serves both directions, so the compiler cannot catch this.
                if !$writable {
                    panic!("a `View` cannot be written: use `view_mut`");
                }
                let range = self.tracked().with(Access::Write);
                let (address, guard) = lend_to_copy(range, stream);
                // SAFETY: the elements are borrowed exclusively, and the caller uses them only in the
                // stream's order.
                (unsafe { slice::from_raw_parts_mut(address as _, range.len) }, guard)
            }
        }
    )*};
}

host_slice! {
    [T: ?Sized + Contents, M: HostMemory] HostBox<T, M>, T::Elem, writable: true;
    [T: Element] ViewMut<'_, T>, T, writable: true;
    [T: Element] View<'_, T>, T, writable: false;
}
