//! Checks a launch's arguments against the number and sizes of its kernel's parameters.
//!
//! The driver tells one parameter at a time, so each thread remembers the kernels that it has checked.
//! A kernel's handle may be used again once its module is unloaded, and holding the module would keep
//! it loaded. So an entry has a weak reference to the module, and counts only for that one.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ptr;
use std::sync::{Arc, OnceLock, Weak};

use cudarc::driver::sys::CUresult;
use cudarc::driver::{CudaFunction, CudaModule};

use crate::offload::Site;
use crate::{Error, ErrorKind, Result, driver};

/// A kernel whose parameters have these sizes.
struct Checked {
    module: Weak<CudaModule>,
    sizes: Box<[usize]>,
}

thread_local! {
    /// By the kernel's handle.
    static CHECKED: RefCell<BTreeMap<usize, Checked>> = const { RefCell::new(BTreeMap::new()) };
}

/// Fails if the driver can tell that `function` does not take parameters of `sizes`.
#[inline]
pub(super) fn check(site: Site, function: &CudaFunction, sizes: &[usize]) -> Result<()> {
    let is_checked = |checked: &RefCell<BTreeMap<usize, Checked>>| {
        let checked = checked.borrow();
        // While its module is loaded, a handle means the same kernel.
        (checked.get(&function.cu_function().addr()))
            .is_some_and(|known| known.module.strong_count() > 0 && *known.sizes == *sizes)
    };
    match CHECKED.try_with(is_checked) {
        Ok(true) => Ok(()),
        _ => check_anew(site, function, sizes),
    }
}

#[cold]
fn check_anew(site: Site, function: &CudaFunction, sizes: &[usize]) -> Result<()> {
    if let Some(wanted) = parameter_sizes(function, sizes.len())?.filter(|wanted| wanted != sizes) {
        return Err(mismatch(site, sizes, &wanted));
    }
    if let Some(module) = module_of(function) {
        let (module, sizes) = (Arc::downgrade(module), sizes.into());
        // A thread that is exiting has no list left, and asks each time.
        let _ = CHECKED.try_with(|checked| {
            let mut checked = checked.borrow_mut();
            checked.retain(|_, known| known.module.strong_count() > 0);
            checked.insert(function.cu_function().addr(), Checked { module, sizes });
        });
    }
    Ok(())
}

/// None if the driver cannot tell. The launch has `given` arguments.
fn parameter_sizes(function: &CudaFunction, given: usize) -> Result<Option<Vec<usize>>> {
    const PAST_THE_LAST: u32 = CUresult::CUDA_ERROR_INVALID_VALUE as u32;
    const NOT_SUPPORTED: u32 = CUresult::CUDA_ERROR_NOT_SUPPORTED as u32;
    /// From a compatibility library on an older kernel driver. Older cudarc bindings lack the name.
    const REQUIRES_NEWER_DRIVER: u32 = 36;

    let Some(describe) = driver::parameter_info() else {
        return Ok(None);
    };
    let (handle, mut sizes) = (function.cu_function().cast(), Vec::new());
    // Only a failed call shows where the list ends, and compute-sanitizer reports every failed call.
    let is_sanitized = std::env::var_os("NV_SANITIZER_INJECTION_PORT_BASE").is_some();
    while !(is_sanitized && sizes.len() == given) {
        let (mut offset, mut size) = (0, 0);
        // SAFETY: `function` keeps the handle alive, and the driver checks the index.
        match unsafe { describe(handle, sizes.len(), &mut offset, &mut size) } {
            0 => sizes.push(size),
            PAST_THE_LAST => break,
            NOT_SUPPORTED | REQUIRES_NEWER_DRIVER => return Ok(None),
            code => return Err(Error::driver("cuFuncGetParamInfo", code)),
        }
    }
    Ok(Some(sizes))
}

/// The module that `function` keeps loaded, in a field that cudarc does not show. None if cudarc's type
/// is no longer a handle and that field, in which case every launch asks the driver.
fn module_of(function: &CudaFunction) -> Option<&Arc<CudaModule>> {
    static IS_AS_KNOWN: OnceLock<bool> = OnceLock::new();

    let handle = function.cu_function();
    let is_as_known = || {
        let known = format!("CudaFunction {{ cu_function: {handle:?}, module: CudaModule {{");
        size_of::<CudaFunction>() == size_of::<[usize; 2]>()
            && format!("{function:?}").starts_with(&known)
    };
    if !*IS_AS_KNOWN.get_or_init(is_as_known) {
        return None;
    }
    let words = ptr::from_ref(function).cast::<*const ()>();
    // SAFETY: the struct is two pointers, in an order of the compiler's choosing. The one that is not
    // the handle shares the module, which `CudaModule::load_function` has only as an `Arc`.
    unsafe {
        let index = usize::from(words.read().addr() == handle.addr());
        Some(&*words.add(index).cast::<Arc<CudaModule>>())
    }
}

#[cold]
fn mismatch(site: Site, given: &[usize], wanted: &[usize]) -> Error {
    let differs = given.iter().zip(wanted).position(|(a, b)| a != b);
    let cause = match differs.filter(|_| given.len() == wanted.len()) {
        Some(index) => format!(
            "argument {} has {} bytes, and the kernel's parameter has {}; give a number its type, \
             as in `2.0f32` or `n as u64`",
            index + 1,
            given[index],
            wanted[index]
        ),
        None => format!(
            "the number of arguments is {}, and the kernel takes {}",
            given.len(),
            wanted.len()
        ),
    };
    let message = format!("{site}: {cause} (sizes given: {given:?}, expected: {wanted:?})");
    Error::new(ErrorKind::InvalidArgument, message)
}
