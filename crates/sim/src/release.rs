//! The driver releases that the simulator can play. The loader has this file too, and hides
//! the calls that a release lacks.

/// A branch of NVIDIA's driver.
#[derive(Clone, Copy)]
pub struct Release {
    /// What `cuDriverGetVersion` gives: 12040 for CUDA 12.4.
    pub cuda_version: i32,
}

const BRANCHES: [(&str, i32); 7] = [
    ("470", 11040),
    ("525", 12000),
    ("535", 12020),
    ("550", 12040),
    ("570", 12080),
    ("580", 13000),
    ("595", 13020),
];

/// Every simulated call that came after CUDA 11.4, with the version that brought it.
const LATER_CALLS: [(&str, i32); 6] = [
    ("cuCtxSetFlags", 12010),
    ("cuMemAdvise_v2", 12020),
    ("cuMemPrefetchAsync_v2", 12020),
    ("cuFuncGetParamInfo", 12040),
    ("cuCtxCreate_v4", 12050),
    ("cuEventElapsedTime_v2", 12080),
];

impl Release {
    pub const DEFAULT: Self = Self {
        cuda_version: 13000,
    };

    /// From a branch such as `550`, or a whole version such as `550.54.15`.
    pub fn named(name: &str) -> Option<Self> {
        let branch = name.split('.').next()?;
        let &(_, cuda_version) = BRANCHES.iter().find(|known| known.0 == branch)?;
        Some(Self { cuda_version })
    }

    #[allow(dead_code, reason = "only the loader hides calls")]
    pub fn lacks(self, call: &[u8]) -> bool {
        let mut later = LATER_CALLS.iter();
        later.any(|&(name, since)| name.as_bytes() == call && since > self.cuda_version)
    }
}
