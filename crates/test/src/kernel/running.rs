//! One run of a closure: its arguments, the checks on what it touches, and its failures.
//!
//! Nothing here allocates unless the kernel fails, since the global allocator may be under test.

use std::cell::Cell;
use std::fmt::Arguments;
use std::io::Write;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, Location, catch_unwind, resume_unwind};
use std::ptr::{self, NonNull};

use cuheap_sim::abi::{Declared, Found, Launch, Sort};

use super::MOST_ARGUMENTS;

/// Why a kernel dies. The values are the driver's error codes.
#[derive(Clone, Copy)]
enum Trap {
    IllegalAddress = 700,
    MisalignedAddress = 716,
    LaunchFailed = 719,
}

/// How an argument reaches memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    None,
    Pointer,
    Shared,
    Exclusive,
}

/// What an argument's type says of it.
pub struct Description {
    pub(super) declared: Declared,
    pub(super) access: Access,
}

pub struct Running<'a> {
    pub(super) launch: &'a Launch<'a>,
    arguments: &'a [Description],
    /// The bytes of each argument.
    values: [&'a [u8]; MOST_ARGUMENTS],
    /// The addresses that each argument has as a slice, or an empty range.
    claims: [Range<u64>; MOST_ARGUMENTS],
    /// Whether a `Ptr` may reach host memory.
    reaches_host: bool,
    trap: &'a Cell<Option<Trap>>,
}

/// Runs `body`, and gives the driver's error code or 0.
pub fn run(
    launch: &Launch,
    arguments: &[Description],
    reaches_host: bool,
    body: &dyn Fn(&Running),
) -> u32 {
    let trap = Cell::new(None);
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        body(&Running::new(launch, arguments, reaches_host, &trap));
    }));
    if outcome.is_err() && trap.get().is_none() {
        report(launch, format_args!("its closure panicked"));
        trap.set(Some(Trap::LaunchFailed));
    }
    trap.get().map_or(0, |trap| trap as u32)
}

fn report(launch: &Launch, why: Arguments) {
    let (name, mut stderr) = (launch.name.get(), std::io::stderr().lock());
    _ = writeln!(
        stderr,
        "simulated driver: the kernel `{name}` failed: {why}"
    );
}

impl<'a> Running<'a> {
    fn new(
        launch: &'a Launch,
        arguments: &'a [Description],
        reaches_host: bool,
        trap: &'a Cell<Option<Trap>>,
    ) -> Self {
        // SAFETY: the simulator keeps the arguments until the kernel returns.
        let mut bytes =
            unsafe { std::slice::from_raw_parts(launch.arguments, launch.argument_bytes) };
        let values = std::array::from_fn(|index| {
            let size = arguments.get(index).map_or(0, |it| it.declared.size);
            bytes.split_off(..size).expect("the launch was checked")
        });
        let mut running = Self {
            launch,
            arguments,
            values,
            claims: Default::default(),
            reaches_host,
            trap,
        };
        for (index, argument) in arguments.iter().enumerate() {
            if matches!(argument.access, Access::Shared | Access::Exclusive) {
                running.claims[index] = running.claim(index);
            }
        }
        running
    }

    fn fail(&self, trap: Trap, why: Arguments) -> ! {
        report(self.launch, why);
        self.trap.set(Some(trap));
        resume_unwind(Box::new(()))
    }

    /// An argument's place among the kernel's parameters, from 1.
    fn number(&self, index: usize) -> usize {
        let arguments = self.arguments[..=index].iter();
        (arguments.filter(|it| it.declared.sort != Sort::NoParameter)).count()
    }

    pub(super) fn value(&self, index: usize) -> &[u8] {
        self.values[index]
    }

    pub(super) fn address(&self, index: usize) -> u64 {
        bytemuck::pod_read_unaligned(self.values[index])
    }

    /// The range of a slice: up to the end of its allocation, or to the next argument that it may not
    /// share memory with.
    fn claim(&self, index: usize) -> Range<u64> {
        let (start, number) = (self.address(index), self.number(index));
        let mut end = match (self.launch.find)(start) {
            _ if start == 0 => return 0..0,
            Found::Device(0) => return 0..0,
            Found::Device(bytes) => start + bytes as u64,
            // One such allocation may hold many of the program's own objects.
            Found::HostVisible => self.fail(
                Trap::LaunchFailed,
                format_args!(
                    "parameter {number} points to pinned or managed memory, where the simulator \
                     cannot tell how long a slice is; take it as a `Ptr`, under `host_memory_kernel`"
                ),
            ),
            Found::Nothing => self.fail(
                Trap::IllegalAddress,
                format_args!("parameter {number} is {start:#x}, which is not in device memory"),
            ),
        };
        for (other, argument) in self.arguments.iter().enumerate() {
            let accesses = [self.arguments[index].access, argument.access];
            if other == index || argument.access == Access::None || accesses == [Access::Shared; 2]
            {
                continue;
            }
            let address = self.address(other);
            if address > start {
                end = end.min(address);
            } else if address == start && argument.access != Access::Pointer {
                self.fail(
                    Trap::LaunchFailed,
                    format_args!(
                        "parameters {number} and {} are the same memory, which a `&mut` slice \
                         cannot share; take both as `Ptr`s",
                        self.number(other)
                    ),
                );
            }
        }
        start..end
    }

    /// Where the CPU finds the elements of a slice argument. They are live and aligned.
    pub(super) fn slice<T>(&self, index: usize) -> *mut [T] {
        let Range { start, end } = self.claims[index];
        let write = self.arguments[index].access == Access::Exclusive;
        let len = (end - start) as usize / size_of::<T>();
        self.resolve(
            start,
            len,
            write,
            format_args!("parameter {}", self.number(index)),
        )
    }

    /// The same for a range that a `Ptr` asks for, which must not alias a slice argument.
    #[track_caller]
    pub(super) fn range<T>(&self, start: u64, len: Option<usize>, write: bool) -> *mut [T] {
        let place = Location::caller();
        let Some(len) = len else {
            self.fail(
                Trap::IllegalAddress,
                format_args!("the length at {place} is negative or too large"),
            );
        };
        let end = start.saturating_add(len.saturating_mul(size_of::<T>()) as u64);
        for (index, (argument, claim)) in self.arguments.iter().zip(&self.claims).enumerate() {
            let overlaps = start.max(claim.start) < end.min(claim.end);
            if overlaps && (write || argument.access == Access::Exclusive) {
                self.fail(
                    Trap::LaunchFailed,
                    format_args!(
                        "the access at {place} overlaps the slice of parameter {}; take that as a \
                         `Ptr` too",
                        self.number(index)
                    ),
                );
            }
        }
        let range = self.resolve(start, len, write, format_args!("the access at {place}"));
        if len > 0 && !self.reaches_host && !matches!((self.launch.find)(start), Found::Device(1..))
        {
            self.fail(
                Trap::LaunchFailed,
                format_args!(
                    "the access at {place} is to host memory, which only the closure of a \
                     `host_memory_kernel` may touch"
                ),
            );
        }
        range
    }

    fn resolve<T>(&self, start: u64, len: usize, write: bool, what: Arguments) -> *mut [T] {
        let bytes = len.saturating_mul(size_of::<T>());
        if bytes == 0 {
            return ptr::slice_from_raw_parts_mut(NonNull::dangling().as_ptr(), len);
        }
        let first = (self.launch.resolve)(self.launch, start, bytes, write).cast::<T>();
        if first.is_null() {
            let verb = if write { "write" } else { "read" };
            self.fail(
                Trap::IllegalAddress,
                format_args!(
                    "{what} is for {bytes} bytes at {start:#x}, which are not within one \
                     allocation that this GPU may {verb}"
                ),
            );
        }
        if !first.is_aligned() {
            self.fail(
                Trap::MisalignedAddress,
                format_args!(
                    "{what} is at {start:#x}, which is not a multiple of {}",
                    align_of::<T>()
                ),
            );
        }
        ptr::slice_from_raw_parts_mut(first, len)
    }
}
