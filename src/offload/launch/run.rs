//! Finds a launch's data on the GPU, queues the kernel, and takes the results back.

use std::ffi::c_void;

use cudarc::driver::{LaunchConfig, result};
use smallvec::SmallVec;

use super::deep::{Packing, Placed};
use super::{Launch, signature};
use crate::error::Named;
use crate::gpu::{Access, Call, Ending, Note, Stream, Work};
use crate::offload::fault;
use crate::offload::resolve::{Resolved, USUAL, hold_unified, lock_mirrors};
use crate::profile::{Activity, Cause};
use crate::unified::{Holds, Target};
use crate::{Fence, Result};

impl Launch<'_> {
    /// Queues the kernel. It is finished with borrowed host memory when it returns, so it waits for
    /// the implicit copies of a slice or of nested data, and for a kernel that uses a managed or pinned
    /// slice where it is. It does not wait for boxes, `Unified` buffers, device memory or present data.
    ///
    /// An empty grid over empty data does nothing. With something to write, it is an error.
    ///
    /// # Errors
    /// `InvalidArgument` if the arguments differ in number or size from the kernel's parameters, which
    /// drivers can tell from CUDA 12.4 on. The driver's own, if it refuses the launch; `NotPresent`, `PartlyPresent`, `NeverWritten` or
    /// `StaleMapping` for an argument; or `OutOfMemory` if the GPU has no room for a temporary, or for
    /// the `Unified` data that this launch names.
    ///
    /// # Safety
    /// The arguments match the kernel's parameters in number, order and type. The kernel stays
    /// within them, and uses each only as it was added. It writes only 0 or 1 to a `bool`, and writes
    /// every `bool` of an argument that it was not given to read. Whatever it reaches through a linked
    /// argument is in reach of the GPU, stays valid, and is not changed by the host while it runs.
    pub unsafe fn run(&mut self, config: LaunchConfig) -> Result<()> {
        if let Some(error) = &self.error {
            return Err(error.clone());
        }
        let queue = self.queue;
        let call = queue.call()?.on_behalf_of(self.site, Cause::Implicit);
        signature::check(self.site, self.function, &self.sizes)?;
        let packing = match &self.deep {
            Some(deep) => Some(Box::new(Packing::new(queue, &call, &deep.image)?)),
            None => None,
        };
        let apart = packing.as_ref().map_or(&[][..], |packing| &packing.apart);
        let mut arguments = SmallVec::<[Resolved; USUAL]>::new();
        let mut table = None;
        for (_, argument) in self.pointers.iter().chain(apart) {
            arguments.push(Resolved::new(queue, &call, argument, &mut table)?);
        }
        drop(table);
        let arguments = arguments.as_mut_slice();
        if is_nothing_to_do(config, arguments, packing.as_deref()) {
            return Ok(());
        }
        let has_host_data = arguments.iter().any(Resolved::is_unmapped);
        if has_host_data {
            (arguments.iter_mut())
                .try_for_each(|argument| argument.place_host_data(queue, &call))?;
            (arguments.iter()).try_for_each(|argument| argument.bring(queue, &call))?;
        }
        // Before the `Unified` data is held, so that there is most to evict for it.
        let mut block = match &packing {
            Some(packing) => Some(packing.allocate(queue, &call)?),
            None => None,
        };
        let mut holds = Holds::default();
        hold_unified(queue, &call, arguments, &mut holds)?;
        let values = self.values.as_mut_slice();
        for (argument, (slot, _)) in arguments.iter().zip(&self.pointers) {
            values[*slot] = argument.kernel_address(&holds);
        }
        if let (Some(deep), Some(block)) = (&self.deep, &mut block) {
            let apart = arguments[self.pointers.len()..].iter();
            block.upload(queue, &call, apart.map(|it| it.kernel_address(&holds)))?;
            for &(slot, at) in &deep.roots {
                values[slot] = block.address(at);
            }
        }
        // SAFETY: the caller vouches for the kernel, and `values` now holds the addresses.
        unsafe { self.submit(&call, arguments, &holds, block.as_ref(), config) }?;
        holds.finish(&Target::of(queue, &call));
        // Not the submission's own wait, during which other threads could not use the mirrors.
        if arguments.iter().any(Resolved::needs_wait) {
            call.stream().synchronize()?;
        }
        if has_host_data {
            (arguments.iter()).try_for_each(|argument| argument.take_back(queue, &call))?;
        }
        match &mut block {
            Some(block) => block.download(queue, &call),
            None => Ok(()),
        }
    }

    /// As [`run`](Self::run), and gives a fence that passes when the kernel has ended.
    ///
    /// # Errors
    /// Those of `run`.
    ///
    /// # Safety
    /// As for `run`.
    pub unsafe fn run_fenced(&mut self, config: LaunchConfig) -> Result<Fence> {
        // SAFETY: the caller vouches for the kernel.
        unsafe { self.run(config) }?;
        // Not the queue's own fence, which stands for its file copies too.
        self.queue.call()?.stream().fence()
    }

    /// # Safety
    /// As for [`run`](Self::run), and `values` holds the arguments' addresses.
    #[inline]
    unsafe fn submit(
        &self,
        call: &Call,
        arguments: &[Resolved],
        holds: &Holds,
        block: Option<&Placed>,
        config: LaunchConfig,
    ) -> Result<()> {
        // Mirrors are shared between threads, so their locks make a write exclusive.
        let mut locks = SmallVec::new();
        lock_mirrors(arguments, &mut locks);
        let mut ranges = SmallVec::<[_; USUAL]>::new();
        for argument in arguments {
            argument.check_mirror(call, &mut locks)?;
            ranges.push(argument.touched_with(holds));
        }
        if let Some(block) = block {
            ranges.push(block.range(Access::Write));
        }
        let launch = |stream: &Stream| {
            // The driver reads each parameter's size from its address.
            let values = self.values.as_ptr();
            let mut parameters = SmallVec::<[*mut c_void; 2 * USUAL]>::new();
            for &start in &self.parameters {
                parameters.push(values.wrapping_add(start).cast_mut().cast());
            }
            let (function, shared) = (self.function.cu_function(), config.shared_mem_bytes);
            let (grid, block) = (config.grid_dim, config.block_dim);
            // SAFETY: the caller vouches for the kernel. Its memory is kept by the ranges' trackers,
            // or by the wait below.
            unsafe {
                result::launch_kernel(function, grid, block, shared, stream.raw(), &mut parameters)
            }
            .named("cuLaunchKernel")
            .map_err(|error| fault::refused_launch(self.site, config, error))?;
            let note = Some(Note::new(Activity::Launch, 0));
            let ending = Ending::Tracked;
            Ok(Work { ending, note })
        };
        call.submit(&ranges, launch)?;
        (arguments.iter()).for_each(|argument| argument.note_launch(&mut locks));
        Ok(())
    }
}

/// Whether a launch is a loop over no elements. The driver refuses an empty grid, which is right
/// where there is something to write: that grid was worked out wrongly.
#[inline]
fn is_nothing_to_do(config: LaunchConfig, arguments: &[Resolved], deep: Option<&Packing>) -> bool {
    let (x, y, z) = config.grid_dim;
    let is_empty = |argument: &Resolved| argument.data().size == 0;
    let is_unchanged =
        |argument: &Resolved| is_empty(argument) || argument.data().access == Access::Read;
    x.min(y).min(z) == 0
        && (arguments.iter().any(is_empty) || deep.is_some_and(Packing::has_empty_array))
        && arguments.iter().all(is_unchanged)
        && !deep.is_some_and(Packing::is_written)
}
