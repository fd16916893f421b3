//! Boxes and views as arguments of cudarc's copies, its launch builder and cuBLAS.

use std::slice;
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, HostSlice, LaunchArgs, PushKernelArg,
    SyncOnDrop,
};

use super::host::settle;
use super::region::KernelAddress;
use super::{
    Contents, Device, DeviceView, DeviceViewMut, HasRegion, HostBox, HostMemory, Region, View,
    ViewMut,
};
use crate::backing::{self, Ask};
use crate::order::{Access, Gpu, Stream, Work};

/// The address by which a GPU reaches `region`.
fn gpu_address(region: &Region) -> u64 {
    if region.home.is_none() {
        return backing::classify(region.address, 1, Ask::Registry).driver_address(region.address);
    }
    region.address
}

/// Readies `region` for a copy that cudarc is about to queue, and waits for that copy afterwards.
fn lend_to_copy<'a>(region: &Region, access: Access, stream: &'a CudaStream) -> SyncOnDrop<'a> {
    settle(region.uses, region.bytes(), access);
    SyncOnDrop::sync_stream(stream)
}

/// Readies `region` for work that other code is about to queue on `stream`.
fn lend_to_stream<'a>(
    region: Region,
    access: Access,
    stream: &'a CudaStream,
) -> (u64, SyncOnDrop<'a>) {
    let known = Stream::find(stream);
    let ordered = Gpu::of(stream.context()).bind().and_then(|_bound| {
        (region.uses).order_raw(stream.cu_stream(), known.as_deref(), region.bytes(), access)
    });
    if ordered.is_err() {
        settle(region.uses, region.bytes(), access);
    }
    // cudarc's guard can only record its own events or wait. A stream that a queue keeps alive
    // can be asked later instead, and then nobody waits now.
    let guard = match known {
        Some(known) => {
            (region.uses).add(region.bytes(), access, Work::OnStream(known));
            SyncOnDrop::Sync(None)
        }
        None => SyncOnDrop::sync_stream(stream),
    };
    (gpu_address(&region), guard)
}

/// Readies `region` for cudarc's launch builder, which does not show its stream.
fn lend_to_builder<'a>(region: Region, access: Access, address: &'a KernelAddress) -> &'a u64 {
    settle(region.uses, region.bytes(), access);
    region.uses.add(region.bytes(), access, Work::Anywhere);
    address.get_or_set(gpu_address(&region))
}

/// The stream that cudarc takes `region` to belong to. Host memory belongs to none, and any does.
fn nominal_stream(region: Region<'_>) -> &Arc<CudaStream> {
    match region.home {
        Some(home) => home.cudarc(),
        None => {
            let block = crate::lookup(region.address as *const u8);
            let ordinal = block.and_then(|block| block.ordinal()).unwrap_or(0);
            Gpu::open(ordinal).unwrap_or_else(|error| panic!("{error}"))
        }
    }
}

macro_rules! readable_by_gpu {
    ($([$($generics:tt)*] $type:ty, $elem:ty;)*) => {$(
        impl<$($generics)*> DeviceSlice<$elem> for $type {
            fn len(&self) -> usize {
                self.region().len
            }

            fn stream(&self) -> &Arc<CudaStream> {
                nominal_stream(self.region())
            }
        }

        impl<$($generics)*> DevicePtr<$elem> for $type {
            fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
                lend_to_stream(self.region(), Access::Read, stream)
            }
        }
    )*};
}

macro_rules! writable_by_gpu {
    ($([$($generics:tt)*] $type:ty, $elem:ty;)*) => {$(
        readable_by_gpu! { [$($generics)*] $type, $elem; }

        impl<$($generics)*> DevicePtrMut<$elem> for $type {
            fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
                lend_to_stream(self.region(), Access::Write, stream)
            }
        }
    )*};
}

readable_by_gpu! {
    [T: Pod] View<'_, T>, T;
    [T: Pod] DeviceView<'_, T>, T;
}
writable_by_gpu! {
    [T: ?Sized + Contents, M: HostMemory] HostBox<T, M>, T::Elem;
    [T: ?Sized + Contents] Device<T>, T::Elem;
    [T: Pod] ViewMut<'_, T>, T;
    [T: Pod] DeviceViewMut<'_, T>, T;
}

macro_rules! kernel_argument {
    ($([$($generics:tt)*] $type:ty, $region:ident, $access:ident;)*) => {$(
        // SAFETY: the builder gets a pointer to a `u64` that outlives it, and the box is marked so
        // that its next conflicting use waits for the launch.
        unsafe impl<'a, 'b: 'a, $($generics)*> PushKernelArg<$type> for LaunchArgs<'a> {
            fn arg(&mut self, arg: $type) -> &mut Self {
                let arg = &*arg;
                self.arg(lend_to_builder(arg.$region(), Access::$access, &arg.kernel_address))
            }
        }
    )*};
}

kernel_argument! {
    [T: ?Sized, M: HostMemory] &'b HostBox<T, M>, byte_region, Read;
    [T: ?Sized, M: HostMemory] &'b mut HostBox<T, M>, byte_region, Write;
    [T: ?Sized + Contents] &'b Device<T>, region, Read;
    [T: ?Sized + Contents] &'b mut Device<T>, region, Write;
    [T: Pod] &'b View<'_, T>, region, Read;
    [T: Pod] &'b ViewMut<'_, T>, region, Read;
    [T: Pod] &'b mut ViewMut<'_, T>, region, Write;
    [T: Pod] &'b DeviceView<'_, T>, region, Read;
    [T: Pod] &'b DeviceViewMut<'_, T>, region, Read;
    [T: Pod] &'b mut DeviceViewMut<'_, T>, region, Write;
}

macro_rules! host_slice {
    ($([$($generics:tt)*] $type:ty, $elem:ty, writable: $writable:literal;)*) => {$(
        impl<$($generics)*> HostSlice<$elem> for $type {
            fn len(&self) -> usize {
                self.region().len
            }

            unsafe fn stream_synced_slice<'a>(
                &'a self,
                stream: &'a CudaStream,
            ) -> (&'a [$elem], SyncOnDrop<'a>) {
                let region = self.region();
                let guard = lend_to_copy(&region, Access::Read, stream);
                // SAFETY: the region holds these elements, and no queued work writes them.
                (unsafe { slice::from_raw_parts(region.address as _, region.len) }, guard)
            }

            unsafe fn stream_synced_mut_slice<'a>(
                &'a mut self,
                stream: &'a CudaStream,
            ) -> (&'a mut [$elem], SyncOnDrop<'a>) {
                // One trait serves both directions, so the compiler cannot catch this.
                if !$writable {
                    panic!("a `View` cannot be written: use `view_mut`");
                }
                let region = self.region();
                let guard = lend_to_copy(&region, Access::Write, stream);
                // SAFETY: the region is borrowed exclusively, and no queued work uses it.
                (unsafe { slice::from_raw_parts_mut(region.address as _, region.len) }, guard)
            }
        }
    )*};
}

host_slice! {
    [T: ?Sized + Contents, M: HostMemory] HostBox<T, M>, T::Elem, writable: true;
    [T: Pod] ViewMut<'_, T>, T, writable: true;
    [T: Pod] View<'_, T>, T, writable: false;
}
