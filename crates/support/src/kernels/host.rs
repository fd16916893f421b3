//! What the host form of a kernel is written with.
//!
//! It runs once for the whole grid, on a thread of the simulator. It must not allocate, since the
//! global allocator is the thing under test.

use std::cell::Cell;
use std::marker::PhantomData;

use bytemuck::{Pod, Zeroable};

use crate::abi::{HostKernel, Launch};

/// The kernels of one PTX file, under names that end with a zero.
pub struct Group {
    pub ptx: &'static str,
    pub kernels: &'static [(&'static str, HostKernel)],
}

/// Defines `GROUP` from the name of a PTX file and host functions. Each takes a [`Gpu`] and then
/// the kernel's parameters, and may use `?` on memory accesses.
macro_rules! kernels {
    ($ptx:literal; $(fn $name:ident($gpu:ident $(, $arg:ident: $type:ty)* $(,)?) $body:block)*) => {
        pub(super) const GROUP: super::host::Group = super::host::Group {
            ptx: include_str!(concat!("../../kernels/", $ptx)),
            kernels: &[$((concat!(stringify!($name), "\0"), {
                extern "C" fn kernel(launch: &$crate::abi::Launch) -> u32 {
                    super::host::run(launch, |$gpu, arguments| {
                        $(let $arg: $type = arguments.take()?;)*
                        arguments.finish()?;
                        $body
                        Ok(())
                    })
                }
                kernel
            })),*],
        };
    };
}

/// Why a kernel dies; the values are the driver's error codes.
#[derive(Clone, Copy)]
pub enum Trap {
    IllegalAddress = 700,
    MisalignedAddress = 716,
    /// The host function's parameters are not those of the PTX.
    WrongParameters = 719,
}

/// A pointer as a kernel sees it. Only a [`Gpu`] can follow it.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Ptr<T>(pub u64, PhantomData<T>);

// SAFETY: it is a `u64` and nothing else.
unsafe impl<T> Zeroable for Ptr<T> {}
// SAFETY: it is a `u64` and nothing else.
unsafe impl<T: Pod> Pod for Ptr<T> {}

/// Checked access to memory. It gives cells, because a kernel's arguments may overlap.
pub struct Gpu<'a>(&'a Launch);

impl Gpu<'_> {
    pub fn read<T: Pod>(&self, pointer: Ptr<T>, len: u64) -> Result<&[Cell<T>], Trap> {
        self.access(pointer, len, false)
    }

    pub fn write<T: Pod>(&self, pointer: Ptr<T>, len: u64) -> Result<&[Cell<T>], Trap> {
        self.access(pointer, len, true)
    }

    fn access<T: Pod>(&self, pointer: Ptr<T>, len: u64, write: bool) -> Result<&[Cell<T>], Trap> {
        if len == 0 {
            return Ok(&[]);
        }
        let bytes = (len as usize).saturating_mul(size_of::<T>());
        let first = (self.0.resolve)(self.0, pointer.0, bytes, write).cast::<Cell<T>>();
        if first.is_null() {
            return Err(Trap::IllegalAddress);
        }
        if !first.is_aligned() {
            return Err(Trap::MisalignedAddress);
        }
        // SAFETY: the simulator keeps the range alive until the kernel returns, and any bits are a
        // `T`.
        Ok(unsafe { std::slice::from_raw_parts(first, len as usize) })
    }
}

/// The arguments not yet taken.
pub struct Arguments<'a>(&'a [u8]);

impl Arguments<'_> {
    pub fn take<T: Pod>(&mut self) -> Result<T, Trap> {
        let bytes = self
            .0
            .split_off(..size_of::<T>())
            .ok_or(Trap::WrongParameters)?;
        Ok(bytemuck::pod_read_unaligned(bytes))
    }

    pub fn finish(&self) -> Result<(), Trap> {
        if self.0.is_empty() {
            Ok(())
        } else {
            Err(Trap::WrongParameters)
        }
    }
}

pub fn run(launch: &Launch, body: fn(&Gpu, &mut Arguments) -> Result<(), Trap>) -> u32 {
    // SAFETY: the simulator keeps the arguments until the kernel returns.
    let arguments = unsafe { std::slice::from_raw_parts(launch.arguments, launch.argument_bytes) };
    body(&Gpu(launch), &mut Arguments(arguments)).map_or_else(|trap| trap as u32, |()| 0)
}
