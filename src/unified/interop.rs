//! Buffers and views as arguments of cuBLAS, of cudarc's copies and of its launch builder.

use std::panic::Location;
use std::sync::Arc;
use std::{mem, ptr, thread};

use bytemuck::Pod;
use cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, HostSlice, LaunchArgs, PushKernelArg,
    SyncOnDrop, sys,
};

use super::buffer::{Buffer, Coherence};
use super::extent::Resident;
use super::hold::{Holds, Target};
use super::movers::Client;
use super::transfer::Reason;
use super::{Offsets, Unified, UnifiedView, UnifiedViewMut};
use crate::Result;
use crate::buffer::{Contents, nominal_stream};
use crate::gpu::{Access, Borrower, ByteRange, Gpu, Receipt, Uses};
use crate::profile::Cause;

/// Holds an extent whose address other code has, until that code has queued its work.
pub(super) struct ExtentLoan {
    /// For the builder, keeps the extent's uses from dropping its argument. It borrows `resident`, so it
    /// comes first.
    _open: Option<Box<dyn Send + Sync>>,
    resident: Arc<Resident>,
    span: Offsets,
    access: Access,
    /// None for the launch builder, which may launch again for as long as it borrows the buffer.
    receipt: Option<Arc<Receipt>>,
    thread: thread::ThreadId,
}

impl ExtentLoan {
    /// Leaves the borrower's work to the uses of the extent.
    fn close(mut self) {
        self._open = None;
        let range = self.resident.place().part(&self.span, self.access);
        if let Some((receipt, uses)) = self.receipt.take().zip(range.uses()) {
            uses.add(range.bytes(), self.access, &receipt.into_fence());
        }
    }
}

impl Coherence {
    /// Closes the loans that cannot have outlived the caller's borrow for `access`.
    #[inline]
    pub(super) fn end_loans(&mut self, access: Access) {
        if !self.loans.is_empty() {
            let is_over = |loan: &mut ExtentLoan| access.max(loan.access) == Access::Write;
            for mut loan in self.loans.extract_if(.., is_over) {
                // A guard that was forgotten stands for no work, not even for what came before it.
                loan.receipt
                    .take_if(|receipt| receipt.is_returned() == Ok(false));
                loan.close();
            }
        }
    }

    /// Closes the loans whose guards have been dropped.
    pub(super) fn collect_returned_loans(&mut self) -> Result<()> {
        for index in (0..self.loans.len()).rev() {
            if (self.loans[index].receipt.as_ref()).map_or(Ok(false), |it| it.is_returned())? {
                self.loans.swap_remove(index).close();
            }
        }
        Ok(())
    }

    /// Whether `resident` has a loan that this thread would wait for in vain.
    pub(super) fn is_lent_for_long(&self, resident: &Resident) -> bool {
        let mut loans = (self.loans.iter()).filter(|loan| ptr::eq(&*loan.resident, resident));
        loans.any(|loan| loan.receipt.is_none() || loan.thread == thread::current().id())
    }
}

impl Drop for Coherence {
    fn drop(&mut self) {
        self.end_loans(Access::Write);
    }
}

/// Makes `range` resident for `stream`, a stream of `gpu`, and has `lend` order that stream after the
/// range's earlier work. It holds the extent until the receipt that `lend` gives has been returned.
#[track_caller]
fn lend<R>(
    range: ByteRange,
    (gpu, stream): (&'static Gpu, sys::CUstream),
    lend: impl FnOnce(ByteRange) -> Result<(R, Option<Arc<Receipt>>)>,
) -> Result<R> {
    let (_bound, site, cause) = (gpu.bind()?, Location::caller(), Cause::Demand);
    let target = Target {
        gpu,
        client: Client::of(stream),
        queue: None,
        reason: Reason { site, cause },
    };
    let buffer = Buffer::of(&range).expect("the range is of a `Unified` buffer");
    buffer.lock().collect_returned_loans()?;
    let mut holds = Holds::default();
    holds.add(&range, true);
    holds.take(&target)?;
    let resident = holds.resident(0).clone();
    // SAFETY: only the guard has this reference, and it is dropped before `resident` is.
    let uses: &'static Uses = unsafe { &*ptr::from_ref(resident.memory.uses()) };
    let open = uses.keep_loans_open();
    let (value, receipt) = lend(holds.range(0))?;
    let _open = receipt.is_none().then(|| Box::new(open) as _);
    let mut state = buffer.lock();
    let is_alike =
        |loan: &ExtentLoan| loan.receipt.is_none() && Arc::ptr_eq(&loan.resident, &resident);
    if receipt.is_some() || !state.loans.iter().any(is_alike) {
        let (span, access, thread) = (range.bytes(), range.access, thread::current().id());
        state.loans.push(ExtentLoan {
            _open,
            resident,
            span,
            access,
            receipt,
            thread,
        });
    }
    drop(state);
    holds.finish(&target);
    Ok(value)
}

/// cudarc's traits cannot return an error, and there is no address to give instead.
#[track_caller]
fn lend_to_stream<'a>(range: ByteRange<'a>, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
    if range.size == 0 {
        return (0, SyncOnDrop::Sync(None));
    }
    let gpu = Gpu::of(stream.context());
    let lent = lend(range, (gpu, stream.cu_stream()), |on_gpu| {
        // This orders the stream. It gives no guard if it had to ruin a capture, which queues nothing.
        let SyncOnDrop::Record(unused) = &mut on_gpu.lend_with_guard(stream)? else {
            return Ok(((on_gpu.address, SyncOnDrop::Sync(None)), None));
        };
        *unused = None;
        let receipt = Receipt::new(gpu, stream)?;
        // SAFETY: the loan keeps the receipt until this guard has been dropped, or its borrow is over.
        let guard = unsafe { mem::transmute::<SyncOnDrop<'_>, SyncOnDrop<'a>>(receipt.guard()) };
        Ok(((on_gpu.address, guard), Some(receipt)))
    });
    match lent {
        Ok(lent) => lent,
        Err(error) => panic!("this `Unified` buffer cannot be lent to cudarc: {error}"),
    }
}

/// Adds `range` to a launch. On a capturing stream that launch fails, and any address will do.
#[track_caller]
fn lend_to_builder<'a>(range: ByteRange<'a>, builder: &mut LaunchArgs<'a>) {
    let argument = match Borrower::of_builder(builder) {
        Ok(_) if range.size == 0 => Ok(None),
        Ok(borrower) => lend(range, borrower.place(), |on_gpu| {
            Ok((
                on_gpu
                    .lend_as_argument(borrower, on_gpu.address)?
                    .map(ptr::from_ref),
                None,
            ))
        }),
        Err(error) => Err(error),
    };
    match argument {
        // SAFETY: the argument lives in the extent's uses while the loan is open. Only an access that
        // conflicts closes that, and none can overlap the borrow for `'a`.
        Ok(Some(argument)) => builder.arg(unsafe { &*argument }),
        Ok(None) => builder.arg(&0u64),
        Err(error) => {
            panic!("this `Unified` buffer cannot be given to cudarc's launch builder: {error}")
        }
    };
}

macro_rules! readable {
    ($([$($generics:tt)*] $type:ty, $elem:ty;)*) => {$(
        impl<$($generics)*> DeviceSlice<$elem> for $type {
            fn len(&self) -> usize {
                self.part().len
            }

            fn stream(&self) -> &Arc<CudaStream> {
                nominal_stream(self.part().range())
            }
        }

        impl<$($generics)*> DevicePtr<$elem> for $type {
            #[track_caller]
            fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
                lend_to_stream(self.part().range(), stream)
            }
        }

        // SAFETY: the builder gets a view that outlives it, whose event the buffer's later uses wait for.
        unsafe impl<'a, 'b: 'a, $($generics)*> PushKernelArg<&'b $type> for LaunchArgs<'a> {
            #[track_caller]
            fn arg(&mut self, arg: &'b $type) -> &mut Self {
                lend_to_builder(arg.part().range(), self);
                self
            }
        }
    )*};
}

macro_rules! writable {
    ($([$($generics:tt)*] $type:ty, $elem:ty;)*) => {$(
        readable! { [$($generics)*] $type, $elem; }

        impl<$($generics)*> DevicePtrMut<$elem> for $type {
            #[track_caller]
            fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
                lend_to_stream(self.part().range().with(Access::Write), stream)
            }
        }

        // SAFETY: the builder gets a view that outlives it, whose event the buffer's later uses wait for.
        unsafe impl<'a, 'b: 'a, $($generics)*> PushKernelArg<&'b mut $type> for LaunchArgs<'a> {
            #[track_caller]
            fn arg(&mut self, arg: &'b mut $type) -> &mut Self {
                let arg: &'b $type = arg;
                lend_to_builder(arg.part().range().with(Access::Write), self);
                self
            }
        }

        /// As the host's end of cudarc's copies, it is a bare slice.
        impl<$($generics)*> HostSlice<$elem> for $type {
            fn len(&self) -> usize {
                self.part().len
            }

            unsafe fn stream_synced_slice<'a>(&'a self, _: &'a CudaStream) -> (&'a [$elem], SyncOnDrop<'a>) {
                (self.part().slice(), SyncOnDrop::Sync(None))
            }

            unsafe fn stream_synced_mut_slice<'a>(&'a mut self, _: &'a CudaStream) -> (&'a mut [$elem], SyncOnDrop<'a>) {
                // SAFETY: the part is borrowed exclusively.
                (unsafe { self.part().slice_mut() }, SyncOnDrop::Sync(None))
            }
        }
    )*};
}

readable! {
    [T: Pod] UnifiedView<'_, T>, T;
}
writable! {
    [T: ?Sized + Contents<Elem: Pod>] Unified<T>, T::Elem;
    [T: Pod] UnifiedViewMut<'_, T>, T;
}
