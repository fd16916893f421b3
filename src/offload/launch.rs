//! Kernel launches.

use std::ffi::c_void;
use std::panic::Location;
use std::{fmt, mem};

use bytemuck::Pod;
use cudarc::driver::{CudaFunction, LaunchConfig, result};
use smallvec::SmallVec;

use super::argument::{Argument, Input, Linked, Mode, Output};
use super::resolve::{Resolved, USUAL, hold_unified, lock_mirrors};
use super::{Site, fault};
use crate::error::Named;
use crate::gpu::{Access, Call, Ending, Inspector, Note, Stream, Work};
use crate::profile::{Activity, Cause};
use crate::unified::{Holds, Target};
use crate::{Error, Fence, Fenced, Queue, Result};

impl Queue {
    /// Begins the argument list of a kernel. Add one argument for each parameter, in order.
    ///
    /// ```no_run
    /// use cuheap::cudarc::driver::LaunchConfig;
    ///
    /// # fn run(queue: &cuheap::Queue, saxpy: &cuheap::cudarc::driver::CudaFunction) -> cuheap::Result<()> {
    /// let (x, mut y) = (vec![2.0f32; 1000], vec![1.0f32; 1000]);
    /// let mut launch = queue.launch(saxpy);
    /// launch.arg(1000u64).arg(2.0f32).read(&x).read_write(&mut y);
    /// // SAFETY: the kernel takes (u64, f32, *const f32, *mut f32), and stays within 1,000 elements.
    /// unsafe { launch.run(LaunchConfig::for_num_elems(1000)) }?;
    /// assert_eq!(y[0], 5.0);
    /// # Ok(()) }
    /// ```
    #[inline]
    #[track_caller]
    pub fn launch<'a>(&'a self, function: &'a CudaFunction) -> Launch<'a> {
        Launch {
            queue: self,
            function,
            site: Location::caller(),
            values: SmallVec::new(),
            parameters: SmallVec::new(),
            pointers: SmallVec::new(),
            error: None,
        }
    }
}

/// A kernel and its arguments, from [`Queue::launch`].
///
/// | Data | The kernel gets |
/// |---|---|
/// | device memory | its address |
/// | a [`Unified`](crate::Unified) buffer or view | its address on the GPU, after an upload of what is newer elsewhere |
/// | present host data | the address of its mirror; nothing is copied |
/// | managed memory | its address, after a prefetch |
/// | other host data | a temporary, copied in before the kernel and out after it |
/// | empty | null |
///
/// The kernel comes after the work, on any queue, that writes what it reads or uses what it writes.
///
/// The arguments stay borrowed until the last [`run`](Self::run):
///
/// ```compile_fail,E0505
/// # fn run(queue: &cuheap::Queue, kernel: &cuheap::cudarc::driver::CudaFunction, grid: cuheap::cudarc::driver::LaunchConfig) {
/// let (data, mut launch) = (vec![0u32; 4], queue.launch(kernel));
/// launch.read(&data);
/// drop(data);
/// let _ = unsafe { launch.run(grid) };
/// # }
/// ```
#[must_use = "nothing is launched until `run` is called"]
pub struct Launch<'a> {
    queue: &'a Queue,
    function: &'a CudaFunction,
    site: Site,
    /// The bytes of the parameters, each from the start of a word.
    values: SmallVec<[u64; 2 * USUAL]>,
    /// For each parameter, its index in `values`.
    parameters: SmallVec<[usize; 2 * USUAL]>,
    /// Each with the index in `values` that `run` fills in. They borrow for `'a`, but if the type
    /// said so, its destructor would keep the data borrowed after the last `run`.
    pointers: SmallVec<[(usize, Argument<'static>); USUAL]>,
    /// The first fault in the list, for `run` to return.
    error: Option<Error>,
}

impl<'a> Launch<'a> {
    /// Adds a value: a number, or a plain struct.
    #[inline]
    pub fn arg<T: Pod>(&mut self, value: T) -> &mut Self {
        const {
            assert!(
                size_of::<T>() > 0,
                "a kernel's parameter cannot be of no size"
            )
        };
        self.parameters.push(self.values.len());
        for bytes in bytemuck::bytes_of(&value).chunks(size_of::<u64>()) {
            let mut word = [0; _];
            word[..bytes.len()].copy_from_slice(bytes);
            self.values.push(u64::from_ne_bytes(word));
        }
        self
    }

    /// Adds a pointer to data that the kernel only reads.
    #[inline]
    pub fn read<S: ?Sized + Input>(&mut self, data: &'a S) -> &mut Self {
        self.pointer(|inspector| data.as_input(inspector))
    }

    /// Adds a pointer to data that the kernel overwrites, all of it, and does not read first.
    #[inline]
    pub fn write<D: ?Sized + Output>(&mut self, data: &'a mut D) -> &mut Self {
        self.pointer(|inspector| Argument {
            is_read: false,
            ..data.as_output(inspector)
        })
    }

    /// Adds a pointer to data that the kernel reads and writes, or writes only in part.
    #[inline]
    pub fn read_write<D: ?Sized + Output>(&mut self, data: &'a mut D) -> &mut Self {
        self.pointer(|inspector| data.as_output(inspector))
    }

    /// Adds a pointer to managed memory that holds values of any type, such as a `Vec<Vec<f32>>`.
    /// The kernel may read them, and what they point to. Nothing is copied, so it is an error if
    /// `data` is not managed.
    pub fn read_linked<L: ?Sized + Linked>(&mut self, data: &'a L) -> &mut Self {
        self.pointer(|_| Argument::new::<u8>(data.contents(), Mode::Linked))
    }

    /// As [`read_linked`](Self::read_linked), for a kernel that writes too.
    pub fn read_write_linked<L: ?Sized + Linked>(&mut self, data: &'a mut L) -> &mut Self {
        self.pointer(|_| Argument::new::<u8>(data.contents_mut(), Mode::Linked))
    }

    /// Makes it an error, and not an implicit copy, if the argument just added is absent.
    #[inline]
    pub fn present(&mut self) -> &mut Self {
        self.instead_of_copying(Mode::RequirePresent)
    }

    /// Lets the kernel reach the argument just added across the link, with no copy, if it is pinned
    /// and has no mirror. That suits data which the kernel touches once, or only in part.
    pub fn in_place(&mut self) -> &mut Self {
        self.instead_of_copying(Mode::InPlace)
    }

    #[inline]
    fn instead_of_copying(&mut self, mode: Mode) -> &mut Self {
        match self.pointers.last_mut() {
            Some((slot, argument)) if self.parameters.last() == Some(slot) => {
                argument.mode = argument.mode.max(mode);
            }
            _ => {
                _ = self
                    .error
                    .get_or_insert(fault::misplaced_modifier(self.site))
            }
        }
        self
    }

    #[inline]
    fn pointer(&mut self, argument: impl FnOnce(&'static Inspector) -> Argument<'a>) -> &mut Self {
        match self.queue.inspector().map(argument) {
            Ok(argument) => {
                // SAFETY: only `run` uses it, and a `Launch<'a>` can be used only during `'a`.
                let argument =
                    unsafe { mem::transmute::<Argument<'a>, Argument<'static>>(argument) };
                self.pointers.push((self.values.len(), argument));
            }
            Err(error) => _ = self.error.get_or_insert(error),
        }
        self.arg(0u64)
    }

    /// Queues the kernel. It is finished with borrowed host memory when it returns, so it waits for
    /// the implicit copies of a slice, and for a kernel that uses a managed or pinned slice where
    /// it is. It does not wait for boxes, `Unified` buffers, device memory or present data.
    ///
    /// An empty grid over empty data does nothing. With something to write, it is an error.
    ///
    /// # Errors
    /// The driver's, if it refuses the launch; `NotPresent`, `PartlyPresent`, `NeverWritten` or
    /// `StaleMapping` for an argument; or `OutOfMemory` if the GPU has no room for a temporary, or for
    /// the `Unified` data that this launch names.
    ///
    /// # Safety
    /// The arguments match the kernel's parameters in number, order and size. The kernel stays
    /// within them, and uses each only as it was added. Whatever it reaches through a linked
    /// argument is managed memory, stays valid, and is not changed by the host while it runs.
    pub unsafe fn run(&mut self, config: LaunchConfig) -> Result<()> {
        if let Some(error) = &self.error {
            return Err(error.clone());
        }
        let queue = self.queue;
        let call = queue.call()?.on_behalf_of(self.site, Cause::Implicit);
        let mut arguments = SmallVec::<[Resolved; USUAL]>::new();
        let mut table = None;
        for (_, argument) in &self.pointers {
            arguments.push(Resolved::new(queue, &call, argument, &mut table)?);
        }
        drop(table);
        let arguments = arguments.as_mut_slice();
        if is_nothing_to_do(config, arguments) {
            return Ok(());
        }
        let has_host_data = arguments.iter().any(Resolved::is_unmapped);
        if has_host_data {
            (arguments.iter_mut())
                .try_for_each(|argument| argument.place_host_data(queue, &call))?;
            (arguments.iter()).try_for_each(|argument| argument.bring(queue, &call))?;
        }
        let mut holds = Holds::default();
        hold_unified(queue, &call, arguments, &mut holds)?;
        let values = self.values.as_mut_slice();
        for (argument, (slot, _)) in arguments.iter().zip(&self.pointers) {
            values[*slot] = argument.kernel_address(&holds);
        }
        // SAFETY: the caller vouches for the kernel, and `values` now holds the addresses.
        unsafe { self.submit(&call, arguments, &holds, config) }?;
        holds.finish(&Target::of(queue, &call));
        // Not the submission's own wait, during which other threads could not use the mirrors.
        if arguments.iter().any(Resolved::needs_wait) {
            call.stream().synchronize()?;
        }
        if has_host_data {
            (arguments.iter()).try_for_each(|argument| argument.take_back(queue, &call))?;
        }
        Ok(())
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
        unsafe { self.run(config) }.and_then(|()| self.queue.to_fence())
    }

    /// # Safety
    /// As for [`run`](Self::run), and `values` holds the arguments' addresses.
    #[inline]
    unsafe fn submit(
        &self,
        call: &Call,
        arguments: &[Resolved],
        holds: &Holds,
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

impl fmt::Debug for Launch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Launch({} arguments, from {})",
            self.parameters.len(),
            self.site
        )
    }
}

/// Whether a launch is a loop over no elements. The driver refuses an empty grid, which is right
/// where there is something to write: that grid was worked out wrongly.
#[inline]
fn is_nothing_to_do(config: LaunchConfig, arguments: &[Resolved]) -> bool {
    let (x, y, z) = config.grid_dim;
    let is_empty = |argument: &Resolved| argument.data().size == 0;
    let is_unchanged =
        |argument: &Resolved| is_empty(argument) || argument.data().access == Access::Read;
    x.min(y).min(z) == 0 && arguments.iter().any(is_empty) && arguments.iter().all(is_unchanged)
}
