//! The types that a closure's arguments can have.

use std::any::{TypeId, type_name};

use bytemuck::{AnyBitPattern, Pod};
use cudarc::driver::LaunchConfig;
use cuheap_sim::abi::{Declared, Sort, Text};

use super::pointer::Ptr;
use super::running::{Access, Description, Running};

/// A closure or function that can stand in for a kernel. [`kernel`](crate::kernel) lists the types that
/// its arguments can have, of which there may be up to twenty. The compiler infers `Arguments`.
#[diagnostic::on_unimplemented(
    message = "this cannot stand in for a kernel",
    note = "give each argument a type: a number, a struct that is `bytemuck::AnyBitPattern`, `&[T]`, \
            `&mut [T]`, `Ptr<T>` or `LaunchConfig`",
    note = "the closure must be `Fn + Send + Sync + 'static`, and return nothing"
)]
pub trait KernelFn<Arguments>: Send + Sync + 'static {
    #[doc(hidden)]
    fn describe<R>(with: impl FnOnce(&[Description]) -> R) -> R;
    #[doc(hidden)]
    fn call_with(&self, running: &Running);
}

/// `Form` only keeps the implementations apart, since a reference might one day be `AnyBitPattern`.
pub trait Argument<Form> {
    /// `Self`, borrowed for one launch.
    type During<'k>;

    fn describe() -> Description;
    fn take<'k>(running: &'k Running, index: usize) -> Self::During<'k>;
}

pub enum ByValue {}
pub enum Supplied {}

fn declare<T>(sort: Sort, type_name: &'static str) -> Declared {
    Declared {
        size: size_of::<T>(),
        alignment: align_of::<T>(),
        sort,
        type_name: Text::new(type_name),
    }
}

pub fn no_parameter() -> Declared {
    declare::<()>(Sort::NoParameter, "")
}

fn pointer<A, Element>(access: Access) -> Description {
    const { assert!(size_of::<Element>() > 0, "a kernel's elements have a size") };
    let name = type_name::<A>();
    // Users know `Ptr` by its public path.
    let name = name.trim_start_matches("cuheap_test::kernel::pointer::");
    let declared = declare::<u64>(Sort::Integer, name);
    Description { declared, access }
}

impl<T: AnyBitPattern> Argument<ByValue> for T {
    type During<'k> = T;

    fn describe() -> Description {
        macro_rules! is_one_of {
            ($($type:ty),*) => { [$(TypeId::of::<$type>()),*].contains(&TypeId::of::<T>()) };
        }
        let sort = match () {
            () if is_one_of!(f32, f64) => Sort::Float,
            () if is_one_of!(u8, i8, u16, i16, u32, i32, u64, i64, usize, isize) => Sort::Integer,
            () => Sort::Bytes,
        };
        Description {
            declared: declare::<T>(sort, type_name::<T>()),
            access: Access::None,
        }
    }

    fn take(running: &Running, index: usize) -> T {
        bytemuck::pod_read_unaligned(running.value(index))
    }
}

impl Argument<Supplied> for LaunchConfig {
    type During<'k> = Self;

    fn describe() -> Description {
        Description {
            declared: no_parameter(),
            access: Access::None,
        }
    }

    fn take(running: &Running, _: usize) -> Self {
        Self {
            grid_dim: running.launch.grid.into(),
            block_dim: running.launch.block.into(),
            shared_mem_bytes: running.launch.shared_bytes,
        }
    }
}

impl<T: Pod> Argument<Supplied> for Ptr<'_, T> {
    type During<'k> = Ptr<'k, T>;

    fn describe() -> Description {
        pointer::<Self, T>(Access::Pointer)
    }

    fn take<'k>(running: &'k Running, index: usize) -> Ptr<'k, T> {
        Ptr::new(running, running.address(index))
    }
}

impl<T: AnyBitPattern> Argument<Supplied> for &[T] {
    type During<'k> = &'k [T];

    fn describe() -> Description {
        pointer::<Self, T>(Access::Shared)
    }

    fn take<'k>(running: &'k Running, index: usize) -> &'k [T] {
        // SAFETY: the memory is live and aligned, any bits are a `T`, and no other argument can write
        // it. It is device memory, so no reference of the host's points there. Whoever launched the
        // kernel, which is unsafe, vouched that no other work writes the slice, as `kernel` asks.
        unsafe { &*running.slice(index) }
    }
}

impl<T: Pod> Argument<Supplied> for &mut [T] {
    type During<'k> = &'k mut [T];

    fn describe() -> Description {
        pointer::<Self, T>(Access::Exclusive)
    }

    fn take<'k>(running: &'k Running, index: usize) -> &'k mut [T] {
        // SAFETY: the memory is live and aligned, any bits are a `T`, each argument is taken once, and
        // no other can reach this range. It is device memory, so no reference of the host's points
        // there. Whoever launched the kernel vouched that no other work uses the slice, as `kernel` asks.
        unsafe { &mut *running.slice(index) }
    }
}

/// Implements the trait for this many arguments, and for each smaller number.
macro_rules! kernel_fns {
    () => { kernel_fns!(@one); };
    ($first:ident $form:ident $($rest:ident)*) => {
        kernel_fns!(@one $first $form $($rest)*);
        kernel_fns!($($rest)*);
    };
    (@one $($type:ident $form:ident)*) => {
        // The first bound infers the types. The second keeps a closure from holding on to a slice.
        impl<F, $($type: Argument<$form>, $form),*> KernelFn<($(($type, $form),)*)> for F
        where
            F: Fn($($type),*) + for<'k> Fn($($type::During<'k>),*) + Send + Sync + 'static,
        {
            fn describe<R>(with: impl FnOnce(&[Description]) -> R) -> R {
                with(&[$($type::describe()),*])
            }

            #[allow(unused, non_snake_case, clippy::too_many_arguments)]
            fn call_with(&self, running: &Running) {
                fn call<$($type),*>(closure: impl Fn($($type),*), $($form: $type),*) {
                    closure($($form),*);
                }
                let mut indices = 0..;
                call(self, $($type::take(running, indices.next().expect("endless"))),*);
            }
        }
    };
}

kernel_fns!(
    A1 F1 A2 F2 A3 F3 A4 F4 A5 F5 A6 F6 A7 F7 A8 F8 A9 F9 A10 F10
    A11 F11 A12 F12 A13 F13 A14 F14 A15 F15 A16 F16 A17 F17 A18 F18 A19 F19 A20 F20
);
