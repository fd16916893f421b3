//! Modules. PTX gives the names of kernels and the sizes of their parameters; the code comes from
//! host functions registered under those names.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::sync::LazyLock;

use parking_lot::Mutex;

use super::kernel::copy_pieces;
use crate::abi::HostKernel;
use crate::entry::Out;
use crate::error::{Error, Result, require};
use crate::state::{self, Handle, Handles};

static KERNELS: LazyLock<Mutex<BTreeMap<String, HostKernel>>> =
    LazyLock::new(|| Mutex::new([("cuheap_copy_pieces".into(), copy_pieces as HostKernel)].into()));

pub fn register_kernel(name: &str, kernel: HostKernel) {
    KERNELS.lock().insert(name.into(), kernel);
}

pub struct Module {
    pub context: Handle,
    /// The parameter sizes of each kernel.
    entries: BTreeMap<String, Vec<usize>>,
}

#[derive(Clone)]
pub struct Function {
    pub context: Handle,
    module: Handle,
    pub(super) parameter_sizes: Vec<usize>,
    pub(super) kernel: HostKernel,
}

/// The size of `.param .u64 name` or `.param .align 8 .b8 name[24]`.
fn parameter_size(declaration: &str) -> Option<usize> {
    let bits = declaration.split_whitespace().find_map(|word| {
        word.strip_prefix('.')?
            .strip_prefix(['b', 'u', 's', 'f'])?
            .parse::<usize>()
            .ok()
    })?;
    let count = match declaration.split_once('[') {
        Some((_, rest)) => rest.split_once(']')?.0.parse().ok()?,
        None => 1,
    };
    Some(bits / 8 * count)
}

fn parse_entries(ptx: &str) -> Option<BTreeMap<String, Vec<usize>>> {
    let code: Vec<_> = ptx
        .lines()
        .filter_map(|line| line.split("//").next())
        .collect();
    let code = code.join("\n");
    code.trim_start().starts_with(".version").then_some(())?;
    let entries = code.split(".entry").skip(1).map(|entry| {
        let (name, rest) = entry.split_once('(')?;
        let parameters = rest.split_once(')')?.0.split_terminator(',');
        let sizes = parameters
            .filter(|it| !it.trim().is_empty())
            .map(parameter_size);
        Some((name.trim().to_owned(), sizes.collect::<Option<_>>()?))
    });
    entries.collect()
}

/// # Safety
/// `text` is null or a C string.
unsafe fn read_text(text: *const c_char) -> Result<String> {
    require(!text.is_null(), Error::INVALID_VALUE)?;
    // SAFETY: the caller's promise.
    Ok(unsafe { CStr::from_ptr(text) }
        .to_string_lossy()
        .into_owned())
}

driver_calls! {
    fn cuModuleLoadData(out: Out<Handle>, image: *const c_char) {
        let context = state::lock().current()?.handle;
        // SAFETY: PTX is a C string, and a binary image has a zero in its header.
        let entries = parse_entries(&unsafe { read_text(image) }?).ok_or(Error::INVALID_PTX)?;
        crate::context::drain(context);
        out.set(state::lock().modules.add(Module { context, entries }))
    }

    fn cuModuleUnload(module: Handle) {
        let mut driver = state::lock();
        driver.current()?;
        driver
            .functions
            .retain(|_, function| function.module != module);
        driver.modules.destroy(module)
    }

    fn cuModuleGetFunction(out: Out<Handle>, module: Handle, name: *const c_char) {
        // SAFETY: the name is a C string.
        let name = unsafe { read_text(name) }?;
        let mut driver = state::lock();
        let Module { context, entries } = driver.modules.find(module)?;
        let parameter_sizes = entries.get(&name).ok_or(Error::NOT_FOUND)?.clone();
        let Some(&kernel) = KERNELS.lock().get(&name) else {
            eprintln!("simulated driver: no host function is registered for the kernel {name}");
            return Err(Error::NOT_FOUND);
        };
        let function = Function {
            context: *context,
            module,
            parameter_sizes,
            kernel,
        };
        out.set(driver.functions.add(function))
    }
}
