//! Kernel launches: the list of arguments here, and what it takes to `run` them.

mod deep;
mod run;
mod signature;

use std::alloc::Layout;
use std::panic::Location;
use std::{fmt, mem, ptr};

use cudarc::driver::CudaFunction;
use smallvec::SmallVec;

use super::argument::{Argument, Input, Linked, Mode, Output};
use super::resolve::USUAL;
use super::{Site, fault};
use crate::copy::Element;
use crate::gpu::Inspector;
use crate::nested::{Deep, Image};
use crate::{Error, Queue};
use deep::DeepArguments;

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
            sizes: SmallVec::new(),
            pointers: SmallVec::new(),
            deep: None,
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
/// | nested data, by [`read_deep`](Self::read_deep) | the address of its C layout |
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
    /// For each parameter, its size.
    sizes: SmallVec<[usize; 2 * USUAL]>,
    /// Each with the index in `values` that `run` fills in. They borrow for `'a`, but if the type
    /// said so, its destructor would keep the data borrowed after the last `run`.
    pointers: SmallVec<[(usize, Argument<'static>); USUAL]>,
    /// They borrow for `'a`, as `pointers` do.
    deep: Option<Box<DeepArguments<'static>>>,
    /// The first fault in the list, for `run` to return.
    error: Option<Error>,
}

impl<'a> Launch<'a> {
    /// Adds a value: a number, or a plain struct.
    #[inline]
    pub fn arg<T: Element>(&mut self, value: T) -> &mut Self {
        const {
            assert!(
                size_of::<T>() > 0,
                "a kernel's parameter cannot be of no size"
            )
        };
        self.parameters.push(self.values.len());
        self.sizes.push(size_of::<T>());
        for bytes in bytemuck::bytes_of(&value).chunks(size_of::<u64>()) {
            let mut word = [0; size_of::<u64>()];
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

    /// Adds a pointer to data that the kernel reads and writes, or writes only in part. The target
    /// of a reduction can be a bare number: `read_write(&mut sum)`.
    #[inline]
    pub fn read_write<D: ?Sized + Output>(&mut self, data: &'a mut D) -> &mut Self {
        self.pointer(|inspector| data.as_output(inspector))
    }

    /// Adds a pointer to nested data that the kernel only reads, in the C layout that
    /// [`Offload`](trait@crate::Offload) describes. It works under any policy and allocator.
    ///
    /// Plain values and arrays travel together, in one copy. `Unified` buffers, boxes, cudarc's slices
    /// and present arrays stay where they are, and are ordered like any argument.
    ///
    /// ```no_run
    /// # fn run(queue: &cuheap::Queue, sum_rows: &cuheap::cudarc::driver::CudaFunction, grid: cuheap::cudarc::driver::LaunchConfig) -> cuheap::Result<()> {
    /// let rows = vec![vec![1.0f32; 3], vec![], vec![2.0; 500]];
    /// let mut sums = [0.0f32; 3];
    /// // SAFETY: the kernel takes (const Slice<Slice<float>>*, float*), and writes a sum for each row.
    /// unsafe { queue.launch(sum_rows).read_deep(&rows).write(&mut sums).run(grid) }?;
    /// # Ok(()) }
    /// ```
    pub fn read_deep<T: ?Sized + Deep<M>, M>(&mut self, value: &'a T) -> &mut Self {
        self.nested(T::LAYOUT, |image, at| value.lay_out(image, at))
    }

    /// As [`read_deep`](Self::read_deep), for a kernel that writes too. Plain values come back; a
    /// change to a pointer or a length is ignored. What `value` only shares, through a `&`, an `Arc`
    /// or a read-only view, is only for reading.
    ///
    /// No part of `value` can be changed between this and the last `run`:
    ///
    /// ```compile_fail,E0499
    /// # fn run(queue: &cuheap::Queue, kernel: &cuheap::cudarc::driver::CudaFunction, grid: cuheap::cudarc::driver::LaunchConfig) {
    /// let (mut rows, mut launch) = (vec![vec![0u32; 4]], queue.launch(kernel));
    /// launch.read_write_deep(&mut rows);
    /// rows[0].push(1);
    /// let _ = unsafe { launch.run(grid) };
    /// # }
    /// ```
    pub fn read_write_deep<T: ?Sized + Deep<M>, M>(&mut self, value: &'a mut T) -> &mut Self {
        self.nested(T::LAYOUT, |image, at| value.lay_out_mut(image, at))
    }

    /// Adds a pointer to managed or driver-visible pinned memory that holds values of any type, such
    /// as a `Vec<Vec<f32>>`. The kernel may read them, and what they point to. Nothing is copied, so it
    /// is an error if `data` is in other memory, or is found to point to any.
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

    fn nested(&mut self, layout: Layout, lay_out: impl FnOnce(&mut Image<'a>, usize)) -> &mut Self {
        match self.queue.inspector() {
            Ok(inspector) => {
                let new = || Box::new(DeepArguments::new(inspector));
                let deep = &mut **self.deep.get_or_insert_with(new);
                if let Some(at) = deep.image.reserve(layout, 1) {
                    deep.roots.push((self.values.len(), at));
                    // SAFETY: only `run` uses what the image borrows, and a `Launch<'a>` can be used
                    // only during `'a`.
                    let image = unsafe { &mut *ptr::from_mut(&mut deep.image).cast::<Image<'a>>() };
                    lay_out(image, at);
                }
            }
            Err(error) => _ = self.error.get_or_insert(error),
        }
        self.arg(0u64)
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
