//! Modules. PTX gives the names of kernels and the layout of their parameters; the code comes from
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
    /// The parameters of each kernel.
    entries: BTreeMap<String, Vec<Parameter>>,
}

#[derive(Clone)]
pub struct Function {
    pub context: Handle,
    module: Handle,
    pub(super) parameters: Vec<Parameter>,
    pub(super) kernel: HostKernel,
}

/// Where a parameter lies among a kernel's arguments.
#[derive(Clone, Copy)]
pub(super) struct Parameter {
    offset: usize,
    pub(super) size: usize,
}

/// Reads `.param .u64 name` or `.param .align 8 .b8 name[24]`, which comes after `used` bytes.
fn parse_parameter(declaration: &str, used: usize) -> Option<Parameter> {
    let words: Vec<_> = declaration.split_whitespace().collect();
    // An alignment after the type is that of what a pointer points to.
    let (alignment, element) = match words[..] {
        [".param", ".align", alignment, element, ..] => (Some(alignment.parse().ok()?), element),
        [".param", element, ..] => (None, element),
        _ => return None,
    };
    let bits = (element.strip_prefix('.')?).strip_prefix(['b', 'u', 's', 'f'])?;
    let element_size = bits.parse::<usize>().ok()? / 8;
    let count = match declaration.split_once('[') {
        Some((_, rest)) => rest.split_once(']')?.0.parse().ok()?,
        None => 1,
    };
    Some(Parameter {
        offset: used.checked_next_multiple_of(alignment.unwrap_or(element_size))?,
        size: element_size * count,
    })
}

fn parse_entries(ptx: &str) -> Option<BTreeMap<String, Vec<Parameter>>> {
    let code: Vec<_> = ptx
        .lines()
        .filter_map(|line| line.split("//").next())
        .collect();
    let code = code.join("\n");
    code.trim_start().starts_with(".version").then_some(())?;
    let entries = code.split(".entry").skip(1).map(|entry| {
        let (name, rest) = entry.split_once('(')?;
        let declarations = rest.split_once(')')?.0.split(',');
        let mut parameters = Vec::<Parameter>::new();
        for declaration in declarations.filter(|it| !it.trim().is_empty()) {
            let used = parameters.last().map_or(0, |last| last.offset + last.size);
            parameters.push(parse_parameter(declaration, used)?);
        }
        Some((name.trim().to_owned(), parameters))
    });
    entries.collect()
}

/// # Safety
/// `text` is null or a C string.
unsafe fn read_text(text: *const c_char) -> Result<String> {
    require(!text.is_null(), Error::INVALID_VALUE)?;
    // SAFETY: it is not null, so the caller has given a C string.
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
        let parameters = entries.get(&name).ok_or(Error::NOT_FOUND)?.clone();
        let Some(&kernel) = KERNELS.lock().get(&name) else {
            eprintln!("simulated driver: no host function is registered for the kernel {name}");
            return Err(Error::NOT_FOUND);
        };
        let function = Function {
            context: *context,
            module,
            parameters,
            kernel,
        };
        out.set(driver.functions.add(function))
    }

    fn cuFuncGetParamInfo(function: Handle, index: usize, offset: Out<usize>, size: Out<usize>) {
        let mut driver = state::lock();
        let parameters = &driver.functions.find(function)?.parameters;
        let parameter = parameters.get(index).ok_or(Error::INVALID_VALUE)?;
        // The size is optional.
        _ = size.set(parameter.size);
        offset.set(parameter.offset)
    }
}
