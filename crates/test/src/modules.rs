//! The kernels behind stalls and gates, loaded once for each context.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use cudarc::driver::{CudaContext, CudaFunction};
use cudarc::nvrtc::Ptx;

const STALLS: &str = include_str!("../kernels/stalls.ptx");

static OTHERS: OnceLock<&[&str]> = OnceLock::new();

#[derive(Default)]
struct Loaded {
    files: usize,
    functions: BTreeMap<&'static str, CudaFunction>,
}

/// Has these PTX files loaded whenever the stalls are, since loading one during a stall would wait.
pub fn load_with_stalls(files: &'static [&'static str]) {
    OTHERS.get_or_init(|| files);
}

/// The kernel with this name. The first call for a context loads all kernels, and keeps the context
/// alive for good.
#[track_caller]
pub fn function(context: &Arc<CudaContext>, name: &str) -> CudaFunction {
    static LOADED: Mutex<BTreeMap<usize, Loaded>> = Mutex::new(BTreeMap::new());
    let mut all = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
    let loaded = all.entry(context.cu_ctx().addr()).or_default();
    let others = OTHERS.get().copied().unwrap_or_default();
    for ptx in [STALLS].iter().chain(others).skip(loaded.files) {
        let module = context.load_module(Ptx::from_src(*ptx));
        let module = module.expect("the PTX loads");
        for entry in ptx.split(".entry ").skip(1) {
            let (name, _) = entry.split_once('(').expect("parameters follow the name");
            let function = module.load_function(name).expect("the kernel loads");
            loaded.functions.insert(name, function);
        }
        loaded.files += 1;
    }
    match loaded.functions.get(name) {
        Some(function) => function.clone(),
        None => panic!("there is no kernel named {name}"),
    }
}
