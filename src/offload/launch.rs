//! Kernel launches.

use std::panic::Location;

use bytemuck::Pod;
use cudarc::driver::{CudaFunction, LaunchConfig, PushKernelArg};
use smallvec::SmallVec;

use super::argument::{Argument, Input, Linked, Mode, Output};
use super::resolve::{Resolved, USUAL, lock_mirrors};
use super::{Site, fault};
use crate::profile::Cause;
use crate::transfer::{Call, observe};
use crate::{Queue, Result};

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
            has_misplaced_modifier: false,
        }
    }
}

/// A kernel and its arguments, from [`Queue::launch`].
///
/// | Data | The kernel gets |
/// |---|---|
/// | device memory | its address |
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
    /// Whether `present` or `in_place` came where there was no pointer for it.
    has_misplaced_modifier: bool,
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
        self.pointer(data.as_input())
    }

    /// Adds a pointer to data that the kernel overwrites, all of it, and does not read first.
    #[inline]
    pub fn write<D: ?Sized + Output>(&mut self, data: &'a mut D) -> &mut Self {
        let mut argument = data.as_output();
        argument.is_read = false;
        self.pointer(argument)
    }

    /// Adds a pointer to data that the kernel reads and writes, or writes only in part.
    #[inline]
    pub fn read_write<D: ?Sized + Output>(&mut self, data: &'a mut D) -> &mut Self {
        self.pointer(data.as_output())
    }

    /// Adds a pointer to managed memory that holds values of any type, such as a `Vec<Vec<f32>>`.
    /// The kernel may read them, and what they point to. Nothing is copied, so it is an error if
    /// `data` is not managed.
    pub fn read_linked<L: ?Sized + Linked>(&mut self, data: &'a L) -> &mut Self {
        self.pointer(Argument::linked(data))
    }

    /// As [`read_linked`](Self::read_linked), for a kernel that writes too.
    pub fn read_write_linked<L: ?Sized + Linked>(&mut self, data: &'a mut L) -> &mut Self {
        self.pointer(Argument::linked_mut(data))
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
            _ => self.has_misplaced_modifier = true,
        }
        self
    }

    #[inline]
    fn pointer(&mut self, argument: Argument<'a>) -> &mut Self {
        self.pointers
            .push((self.values.len(), argument.without_lifetime()));
        self.arg(0u64)
    }

    /// Queues the kernel. It is finished with borrowed host memory when it returns, so it waits for
    /// the implicit copies of a slice, and for a kernel that uses a managed or pinned slice where
    /// it is. It does not wait for boxes, device memory or present data.
    ///
    /// An empty grid over empty data does nothing. With something to write, it is an error.
    ///
    /// # Safety
    /// The arguments match the kernel's parameters in number, order and size. The kernel stays
    /// within them, and uses each only as it was added. Whatever it reaches through a linked
    /// argument is managed memory, stays valid, and is not changed by the host while it runs.
    pub unsafe fn run(&mut self, config: LaunchConfig) -> Result<()> {
        if self.has_misplaced_modifier {
            return Err(fault::misplaced_modifier(self.site));
        }
        let call = Call::begin(self.queue)?.on_behalf_of(self.site, Cause::Implicit);
        let mut arguments = SmallVec::<[Resolved; USUAL]>::new();
        let (mut table, mut is_all_on_gpu) = (None, true);
        let (stream, values) = (self.queue.stream(), self.values.as_mut_slice());
        for (slot, argument) in &self.pointers {
            // SAFETY: `self` keeps the data borrowed, and the ends of an earlier run went with it.
            let data = unsafe { argument.as_end(stream) };
            let resolved = Resolved::new(&call, argument, data, &mut table)?;
            is_all_on_gpu &= !resolved.is_unmapped();
            values[*slot] = resolved.kernel_address();
            arguments.push(resolved);
        }
        drop(table);
        if is_nothing_to_do(config, &arguments) {
            return Ok(());
        }
        // SAFETY: by the caller's promise.
        unsafe {
            match is_all_on_gpu {
                true => self.queue_kernel(&call, &arguments, config),
                false => self.run_on_host_data(&call, &mut arguments, config),
            }
        }
    }

    /// The rest of a launch that has arguments with no mirror.
    ///
    /// # Safety
    /// As for [`run`](Self::run).
    #[inline(never)]
    unsafe fn run_on_host_data(
        &mut self,
        call: &Call,
        arguments: &mut [Resolved],
        config: LaunchConfig,
    ) -> Result<()> {
        for (resolved, (slot, argument)) in arguments.iter_mut().zip(&self.pointers) {
            resolved.settle(call, argument)?;
            self.values[*slot] = resolved.kernel_address();
        }
        arguments
            .iter()
            .try_for_each(|argument| argument.bring(call))?;
        // SAFETY: by the caller's promise.
        unsafe { self.queue_kernel(call, arguments, config) }?;
        let taken = arguments
            .iter()
            .try_for_each(|argument| argument.take_back(call));
        match arguments.iter().any(Resolved::needs_wait) {
            true => taken.and(call.stream().synchronize()),
            false => taken,
        }
    }

    /// Orders the kernel, queues it and records it. After an error, it is not running.
    ///
    /// # Safety
    /// As for [`run`](Self::run), and `values` holds the arguments' addresses.
    unsafe fn queue_kernel(
        &self,
        call: &Call,
        arguments: &[Resolved],
        config: LaunchConfig,
    ) -> Result<()> {
        let mut locks = SmallVec::new();
        lock_mirrors(arguments, &mut locks);
        let locks = locks.as_mut_slice();
        for argument in arguments {
            argument.order(call, locks)?;
        }

        let mut builder = self.queue.stream().launch_builder(self.function);
        let values = self.values.as_slice();
        for &start in &self.parameters {
            // cudarc passes the address on, and the driver reads the parameter's size from there.
            builder.arg(&values[start]);
        }
        let watch = observe::start(call);
        // SAFETY: by the caller's promise. The memory is kept by the records below or by a wait.
        unsafe { builder.launch(config) }
            .map_err(|error| fault::refused_launch(self.site, config, error))?;
        observe::note_kernel(call, watch);
        if arguments.is_empty() {
            return Ok(());
        }

        let recorded = call.stream().fence().and_then(|fence| {
            arguments
                .iter()
                .try_for_each(|argument| argument.record(call, locks, &fence))
        });
        recorded.inspect_err(|_| drop(call.stream().synchronize()))
    }
}

/// Whether a launch is a loop over no elements. The driver refuses an empty grid, which is right
/// where there is something to write: that grid was worked out wrongly.
#[inline]
fn is_nothing_to_do(config: LaunchConfig, arguments: &[Resolved]) -> bool {
    let (x, y, z) = config.grid_dim;
    let is_unchanged = |argument: &Resolved| argument.is_empty() || argument.is_read_only();
    x.min(y).min(z) == 0
        && arguments.iter().any(Resolved::is_empty)
        && arguments.iter().all(is_unchanged)
}
