//! The NUMA node that a GPU hangs from, and what of it this process may use. Nothing here allocates.

use std::ffi::{CStr, c_int, c_ulong};
use std::ops::Range;
use std::sync::OnceLock;

use super::context::device;
use super::table::{EntryPoints, check};
use super::{may_call, permit, ready};
use crate::base::file::find_line_at;
use crate::base::process::Affinity;

const SYSFS: &str = "/sys";
const MPOL_F_MEMS_ALLOWED: c_int = 4;
/// Linux has no more.
const NODES_MAX: usize = 1024;
const WORD: usize = c_ulong::BITS as usize;

/// A bit for each node.
type Nodes = [c_ulong; NODES_MAX / WORD];

/// The node of the GPU whose context backs host memory, if the process may run there.
static HOME: OnceLock<Option<usize>> = OnceLock::new();

/// The CPUs of `gpu`'s node that this process may run on, unless there are none or the node is
/// unknown. This calls the driver and reads two files, so keep the answer.
pub(crate) fn cpus_near(gpu: usize) -> Option<Affinity> {
    ready().and_then(|_| may_call()).ok()?;
    let (_permit, table) = (permit()?, EntryPoints::get().ok()?);
    cpus_of(SYSFS, node_of(table, gpu)?, &Affinity::of_process()?)
}

/// Looks up the node for pinned memory, so that [`prefer_home`] needs no driver call. A process
/// that has been bound to other nodes' CPUs was placed on purpose, and keeps its memory there too.
pub(super) fn choose_home(table: &EntryPoints, gpu: usize) {
    let runs_on = |&node: &usize| Affinity::of_process().and_then(|it| cpus_of(SYSFS, node, &it));
    let _ = HOME.set(node_of(table, gpu).filter(|node| runs_on(node).is_some()));
}

/// Asks that the pages which `range` has yet to get come from the GPU's node while that has any.
pub(crate) fn prefer_home(range: Range<usize>) {
    if let Some(&Some(node)) = HOME.get()
        && MemoryPolicy::of_this_thread().is_some_and(|it| it.leaves_choice_of(node))
    {
        prefer(node, range);
    }
}

/// It is only a hint, so a refusal, as from a container's filter of system calls, is of no matter.
fn prefer(node: usize, range: Range<usize>) {
    let mut nodes = Nodes::default();
    nodes[node / WORD] = 1 << (node % WORD);
    let (start, len, mode) = (range.start, range.len(), libc::MPOL_PREFERRED);
    // SAFETY: the kernel reads one bit less than it is told, and with no flags it moves no page.
    unsafe { libc::syscall(libc::SYS_mbind, start, len, mode, &nodes, NODES_MAX + 1, 0) };
}

/// What `numactl` and the cpuset have laid down.
struct MemoryPolicy {
    mode: c_int,
    allowed: Nodes,
}

impl MemoryPolicy {
    fn of_this_thread() -> Option<Self> {
        Some(Self {
            mode: get_mempolicy(0, 0)?.0,
            allowed: get_mempolicy(0, MPOL_F_MEMS_ALLOWED)?.1,
        })
    }

    /// Whether nobody has chosen, and `node` is one of several that are allowed.
    fn leaves_choice_of(&self, node: usize) -> bool {
        let count: u32 = self.allowed.iter().map(|word| word.count_ones()).sum();
        let is_allowed =
            (self.allowed.get(node / WORD)).is_some_and(|it| it >> (node % WORD) & 1 == 1);
        self.mode == libc::MPOL_DEFAULT && is_allowed && count > 1
    }
}

fn get_mempolicy(addr: usize, flags: c_int) -> Option<(c_int, Nodes)> {
    let (mut mode, mut nodes) = (0, Nodes::default());
    let (call, flags) = (libc::SYS_get_mempolicy, flags as c_ulong);
    // SAFETY: both results are valid for writing, and the kernel is told the size of the second.
    let code =
        unsafe { libc::syscall(call, &raw mut mode, &raw mut nodes, NODES_MAX, addr, flags) };
    (code == 0).then_some((mode, nodes))
}

fn node_of(table: &EntryPoints, gpu: usize) -> Option<usize> {
    let (bus_id, device, mut id) = (table.pci_bus_id?, device(table, gpu).ok()?, [0u8; 32]);
    // SAFETY: the driver is told the room in `id`.
    let code = unsafe { bus_id(id.as_mut_ptr().cast(), id.len() as c_int, device) };
    check("cuDeviceGetPCIBusId", code).ok()?;
    node_at(SYSFS, CStr::from_bytes_until_nul(&id).ok()?.to_str().ok()?)
}

/// The node of the PCI device `domain:bus:device.function`. The driver and the kernel differ in
/// the case of the digits. The kernel gives -1 where the firmware names no node.
fn node_at(sysfs: &str, bus_id: &str) -> Option<usize> {
    let mut parts = bus_id.split([':', '.']);
    let mut next = || u32::from_str_radix(parts.next()?, 16).ok();
    let (domain, bus, device, function) = (next()?, next()?, next()?, next()?);
    find_line_at(
        format_args!(
            "{sysfs}/bus/pci/devices/{domain:04x}:{bus:02x}:{device:02x}.{function:x}/numa_node"
        ),
        |line| line.parse().ok(),
    )
}

/// The kernel lists a node's CPUs like `0-15,32-47`.
fn cpus_of(sysfs: &str, node: usize, allowed: &Affinity) -> Option<Affinity> {
    let parse = |list: &str| {
        let runs = list.split(',').filter_map(|run| {
            let (first, last) = run.split_once('-').unwrap_or((run, run));
            Some(first.parse().ok()?..=last.parse().ok()?)
        });
        let set = Affinity::of(|cpu| allowed.has(cpu) && runs.clone().any(|it| it.contains(&cpu)));
        (set.count() > 0).then_some(set)
    };
    find_line_at(
        format_args!("{sysfs}/devices/system/node/node{node}/cpulist"),
        parse,
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A folder that stands for `/sys`.
    fn sysfs(files: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, format!("{text}\n")).unwrap();
        }
        root
    }

    #[test]
    fn a_node_is_found_however_the_driver_writes_the_bus_id() {
        let root = sysfs(&[
            ("bus/pci/devices/0000:cb:00.0/numa_node", "1"),
            ("bus/pci/devices/0009:01:00.0/numa_node", "-1"),
        ]);
        let ids = [
            "0000:CB:00.0",
            "00000000:cb:00.0",
            "0009:01:00.0",
            "0000:02:00.0",
            "",
        ];
        let nodes = ids.map(|id| node_at(root.path().to_str().unwrap(), id));
        assert_eq!(nodes, [Some(1), Some(1), None, None, None]);
    }

    #[test]
    fn only_cpus_that_the_process_may_use_are_near() {
        let allowed = Affinity::of_process().unwrap();
        let ours = (0..).find(|&cpu| allowed.has(cpu)).unwrap();
        let root = sysfs(&[
            (
                "devices/system/node/node0/cpulist",
                &format!("{ours},2000-2100"),
            ),
            ("devices/system/node/node1/cpulist", "0-2100"),
            ("devices/system/node/node2/cpulist", "2000-2100"),
            ("devices/system/node/node3/cpulist", ""),
        ]);
        let counts = [0, 1, 2, 3, 4].map(|node| {
            cpus_of(root.path().to_str().unwrap(), node, &allowed).map(|set| set.count())
        });
        assert_eq!(counts, [Some(1), Some(allowed.count()), None, None, None]);
    }

    #[test]
    fn a_node_is_preferred_only_within_the_process_s_own_policy() {
        let is_preferred = |mode, first_nodes, node| {
            let mut allowed = Nodes::default();
            allowed[0] = first_nodes;
            MemoryPolicy { mode, allowed }.leaves_choice_of(node)
        };
        assert!(is_preferred(libc::MPOL_DEFAULT, 0b11, 1));
        for (allowed, node) in [(0b101, 1), (0b10, 1), (0b11, 64), (0b11, NODES_MAX)] {
            assert!(!is_preferred(libc::MPOL_DEFAULT, allowed, node));
        }
        use libc::{MPOL_BIND, MPOL_INTERLEAVE, MPOL_LOCAL, MPOL_PREFERRED};
        for mode in [MPOL_PREFERRED, MPOL_BIND, MPOL_INTERLEAVE, MPOL_LOCAL] {
            assert!(!is_preferred(mode, 0b11, 1));
        }
    }

    #[test]
    fn the_kernel_takes_the_preference() {
        const MPOL_F_ADDR: c_int = 2;
        let Some(policy) = MemoryPolicy::of_this_thread() else {
            return cuheap_support::skip("the system has no memory policies");
        };
        let node = policy.allowed[0].trailing_zeros() as usize;
        let pages = memmap2::MmapMut::map_anon(1 << 16).unwrap();
        let start = pages.as_ptr().addr();
        prefer(node, start..start + pages.len());
        let (mode, nodes) = get_mempolicy(start, MPOL_F_ADDR).unwrap();
        assert_eq!((mode, nodes[0]), (libc::MPOL_PREFERRED, 1 << node));
    }
}
