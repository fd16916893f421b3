//! The host functions that stand in for kernels, and whether one suits a kernel's parameters.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use super::kernel::copy_pieces;
use super::module::Parameter;
use crate::abi::{Declared, HostKernel, Sort};
use crate::error::{Error, Result};
use crate::state::{Handle, this_thread};
use crate::sync::Mutex;

pub struct Closure {
    pub(super) kernel: HostKernel,
    pub(super) parameters: Vec<Parameter>,
}

/// By name and the thread that registered it. The latest of each name is also under `None`.
type Closures = BTreeMap<(Arc<str>, Option<Handle>), Arc<Closure>>;

static CLOSURES: LazyLock<Mutex<Closures>> = LazyLock::new(|| {
    let copy_pieces = Closure {
        kernel: HostKernel {
            run: copy_pieces,
            data: 0,
        },
        parameters: vec![Parameter::after(&[], 8, 8, Sort::Integer, "u64")],
    };
    Mutex::new([(("cuheap_copy_pieces".into(), None), copy_pieces.into())].into())
});

pub fn register_kernel(name: &str, declared: &[Declared], kernel: HostKernel) {
    let mut parameters = Vec::new();
    for it in declared.iter().filter(|it| it.sort != Sort::NoParameter) {
        let name = it.type_name.get();
        let parameter = Parameter::after(&parameters, it.size, it.alignment, it.sort, name);
        parameters.push(parameter);
    }
    let (closure, mut closures) = (Arc::new(Closure { kernel, parameters }), CLOSURES.lock());
    for thread in [Some(this_thread()), None] {
        closures.insert((name.into(), thread), closure.clone());
    }
}

/// Tests run side by side in one process, so a thread prefers what it registered itself.
pub(super) fn find(name: &Arc<str>) -> Option<Arc<Closure>> {
    let closures = CLOSURES.lock();
    let of = |thread| closures.get(&(name.clone(), thread));
    of(Some(this_thread())).or_else(|| of(None)).cloned()
}

/// The closure to launch, if there is one and it takes the parameters that the PTX declares.
pub(super) fn for_launch(name: &Arc<str>, in_ptx: Option<&[Parameter]>) -> Result<Arc<Closure>> {
    let Some(closure) = find(name) else {
        eprintln!(
            "simulated driver: the kernel `{name}` has no closure; give it one with \
             `cuheap_test::kernel({name:?}, |...| ...)`"
        );
        return Err(Error::NOT_FOUND);
    };
    let (taken, wanted) = (&closure.parameters, in_ptx.unwrap_or(&closure.parameters));
    let differs = taken.iter().zip(wanted).position(|(a, b)| !a.suits(b));
    let cause = match differs {
        _ if taken.len() != wanted.len() => {
            format!("it takes {}, not {}", taken.len(), wanted.len())
        }
        Some(index) => format!("parameter {} differs", index + 1),
        None => return Ok(closure),
    };
    let list = |parameters: &[Parameter]| {
        Vec::from_iter(parameters.iter().map(|it| &*it.type_name)).join(", ")
    };
    eprintln!(
        "simulated driver: the closure for `{name}` does not take the kernel's parameters: \
         {cause}. The closure has ({}), and the PTX has ({})",
        list(taken),
        list(wanted)
    );
    Err(Error::INVALID_VALUE)
}
