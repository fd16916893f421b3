//! Modules. PTX gives the names of kernels and the layout of their parameters; the code comes from
//! host functions registered under those names.

use std::collections::BTreeMap;
use std::ffi::{CStr, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use super::closure;
use crate::abi::{Sort, UNCOMPILED};
use crate::entry::Out;
use crate::error::{Error, Result, require};
use crate::state::{self, Handle, Handles};

/// How a cubin and a fat binary begin.
const BINARY_MARKS: [[u8; 4]; 2] = [*b"\x7fELF", 0xBA55_ED50u32.to_le_bytes()];

/// The parameters of each kernel.
type Entries = BTreeMap<String, Arc<[Parameter]>>;

pub struct Module {
    pub context: Handle,
    /// `None` where there is no PTX to read. Any name is then a kernel, with its closure's parameters.
    entries: Option<Entries>,
}

#[derive(Clone)]
pub struct Function {
    pub context: Handle,
    module: Handle,
    pub(super) name: Arc<str>,
    pub(super) parameters: Option<Arc<[Parameter]>>,
}

/// A parameter's type, and where it lies among a kernel's arguments.
pub(super) struct Parameter {
    offset: usize,
    pub(super) size: usize,
    sort: Sort,
    pub(super) type_name: String,
}

impl Parameter {
    pub(super) fn after(
        earlier: &[Self],
        size: usize,
        alignment: usize,
        sort: Sort,
        type_name: &str,
    ) -> Self {
        let used = earlier.last().map_or(0, |last| last.offset + last.size);
        Self {
            offset: used.next_multiple_of(alignment.max(1)),
            size,
            sort,
            type_name: type_name.into(),
        }
    }

    pub(super) fn suits(&self, other: &Self) -> bool {
        let sorts = [self.sort, other.sort];
        self.size == other.size && (self.sort == other.sort || sorts.contains(&Sort::Bytes))
    }
}

/// Reads `.param .u64 name` or `.param .align 8 .b8 name[24]`, which comes after `earlier`.
fn parse_parameter(declaration: &str, earlier: &[Parameter]) -> Option<Parameter> {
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
    let (sort, type_name) = match element.as_bytes()[1] {
        _ if count != 1 => (Sort::Bytes, format!("{element}[{count}]")),
        b'b' => (Sort::Bytes, element.into()),
        b'f' => (Sort::Float, element.into()),
        _ => (Sort::Integer, element.into()),
    };
    let (size, alignment) = (element_size * count, alignment.unwrap_or(element_size));
    Some(Parameter::after(earlier, size, alignment, sort, &type_name))
}

fn parse_entries(ptx: &str) -> Option<Entries> {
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
            parameters.push(parse_parameter(declaration, &parameters)?);
        }
        Some((name.trim().to_owned(), parameters.into()))
    });
    entries.collect()
}

/// # Safety
/// `text` is null or a C string.
unsafe fn read_text<'a>(text: *const c_char) -> Result<&'a [u8]> {
    require(!text.is_null(), Error::INVALID_VALUE)?;
    // SAFETY: it is not null, so the caller has given a C string.
    Ok(unsafe { CStr::from_ptr(text) }.to_bytes())
}

fn load(image: &[u8]) -> Result<Handle> {
    let context = state::lock().current()?.handle;
    let is_binary = BINARY_MARKS.iter().any(|mark| image.starts_with(mark));
    let entries = match is_binary || image == UNCOMPILED.to_bytes() {
        true => None,
        false => Some(parse_entries(&String::from_utf8_lossy(image)).ok_or(Error::INVALID_PTX)?),
    };
    crate::context::drain(context);
    Ok(state::lock().modules.add(Module { context, entries }))
}

driver_calls! {
    fn cuModuleLoadData(out: Out<Handle>, image: *const c_char) {
        // SAFETY: PTX is a C string, and a binary image has a zero in its header.
        out.set(load(unsafe { read_text(image) }?)?)
    }

    fn cuModuleLoad(out: Out<Handle>, path: *const c_char) {
        // SAFETY: the path is a C string.
        let path = OsStr::from_bytes(unsafe { read_text(path) }?);
        out.set(load(&std::fs::read(path).or(Err(Error::FILE_NOT_FOUND))?)?)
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
        let name = String::from_utf8_lossy(unsafe { read_text(name) }?);
        let mut driver = state::lock();
        let Module { context, entries } = driver.modules.find(module)?;
        let find = |entries: &Entries| entries.get(&*name).cloned().ok_or(Error::NOT_FOUND);
        let function = Function {
            context: *context,
            module,
            parameters: entries.as_ref().map(find).transpose()?,
            name: name.into(),
        };
        out.set(driver.functions.add(function))
    }

    // These two tune a kernel, and change no result.
    fn cuFuncSetAttribute(function: Handle, _attribute: u32, _value: i32) {
        state::lock().functions.find(function).map(drop)
    }

    fn cuFuncSetCacheConfig(function: Handle, _preference: u32) {
        state::lock().functions.find(function).map(drop)
    }

    fn cuFuncGetParamInfo(function: Handle, index: usize, offset: Out<usize>, size: Out<usize>) {
        let function = state::lock().functions.find(function)?.clone();
        let closure = closure::find(&function.name);
        let of_closure = closure.as_ref().map(|closure| &closure.parameters[..]);
        let parameters = function.parameters.as_deref().or(of_closure);
        let parameters = parameters.ok_or(Error::NOT_SUPPORTED)?;
        let parameter = parameters.get(index).ok_or(Error::INVALID_VALUE)?;
        // The size is optional.
        _ = size.set(parameter.size);
        offset.set(parameter.offset)
    }
}
