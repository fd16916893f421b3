//! Kernel launches, and the checks on what a kernel touches.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use super::closure;
use super::module::Parameter;
use super::op::Op;
use crate::abi::{Found, HostKernel, Launch, Memory, Place, Text};
use crate::context::Context;
use crate::entry::IN_CALLBACK;
use crate::error::{Error, Result, code_of, require};
use crate::memory::{Region, populate, wait_for_releases};
use crate::settings::PLATFORM;
use crate::state::{self, Handle, Handles};

/// What stands behind [`Launch::private`].
struct Running<'a> {
    context: &'a Context,
    /// What the kernel has been given, kept alive until it returns.
    touched: RefCell<BTreeMap<*const Region, Arc<Region>>>,
}

extern "C" fn resolve(launch: &Launch, address: u64, len: usize, write: bool) -> *mut u8 {
    // SAFETY: `run` made the launch, and its `Running` outlives the kernel.
    let running = unsafe { &*launch.private.cast::<Running>() };
    let (address, driver) = (address as usize, state::lock());
    let Some(region) = driver.memory.find(address).cloned() else {
        let is_reached = PLATFORM.shares_page_tables && populate(address, len, write);
        return if is_reached { address } else { 0 } as *mut u8;
    };
    let is_reachable = driver.is_reachable(&region, running.context);
    drop(driver);
    let bytes = (region.resolve(address, len, write))
        .filter(|_| is_reachable && region.check_mapped().is_ok());
    if bytes.is_some() {
        region.note_access(address, len, Place::Gpu(running.context.gpu), write);
        let mut touched = running.touched.borrow_mut();
        touched.entry(Arc::as_ptr(&region)).or_insert(region);
    }
    bytes.unwrap_or(0) as *mut u8
}

extern "C" fn find(address: u64) -> Found {
    let (address, memory) = (address as usize, &state::lock().memory);
    // An empty view may point just past the end of its allocation.
    let before = || memory.find(address.checked_sub(1)?);
    match memory.find(address).or_else(before) {
        None => Found::Nothing,
        Some(it) if it.memory == Memory::Device => Found::Device(it.start + it.len - address),
        Some(_) => Found::HostVisible,
    }
}

#[derive(Clone, Copy)]
struct Shape {
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
}

fn run(
    name: &str,
    kernel: HostKernel,
    context: &Context,
    shape: Shape,
    arguments: &[u8],
) -> Result {
    let running = Running {
        context,
        touched: RefCell::default(),
    };
    let launch = Launch {
        name: Text::new(name),
        grid: shape.grid,
        block: shape.block,
        shared_bytes: shape.shared_bytes,
        arguments: arguments.as_ptr(),
        argument_bytes: arguments.len(),
        resolve,
        find,
        private: (&raw const running).cast(),
    };
    // A driver call could wait for this very kernel, so it is refused as in a stream callback.
    IN_CALLBACK.set(true);
    // SAFETY: the data was registered with the function, and the arguments are those declared.
    let code = unsafe { (kernel.run)(kernel.data, &launch) };
    IN_CALLBACK.set(false);
    Error::check(code)
}

/// cuheap's own kernel: block `i` copies the piece that entry `i` of a table describes.
pub(super) extern "C" fn copy_pieces(_: usize, launch: &Launch) -> u32 {
    let find = |address, len, write| {
        let bytes = resolve(launch, address, len, write);
        require(!bytes.is_null(), Error::ILLEGAL_ADDRESS).map(|()| bytes)
    };
    let copy_all = || {
        // SAFETY: a launch has the parameters that its closure declares.
        let table = unsafe { launch.arguments.cast::<u64>().read_unaligned() };
        require(table.is_multiple_of(8), Error::MISALIGNED_ADDRESS)?;
        let blocks: usize = launch.grid.iter().map(|&size| size as usize).product();
        let table = find(table, blocks * size_of::<[u64; 3]>(), false)?.cast::<[u64; 3]>();
        // Blocks run in no promised order, so take the one least expected.
        for block in (0..blocks).rev() {
            // SAFETY: the table has an entry for each block.
            let [from, to, len] = unsafe { table.add(block).read() };
            let len = len as usize;
            if len > 0 {
                let (from, to) = (find(from, len, false)?, find(to, len, true)?);
                // SAFETY: both ranges were just checked.
                unsafe { to.copy_from(from, len) };
            }
        }
        Ok(())
    };
    code_of(copy_all())
}

fn check_shape(Shape { grid, block, .. }: Shape) -> Result {
    let within = |sizes: [u32; 3], limits: [u32; 3]| {
        sizes
            .iter()
            .zip(limits)
            .all(|(size, most)| (1..=most).contains(size))
    };
    let fits = within(grid, [i32::MAX as u32, 65535, 65535]) && within(block, [1024, 1024, 64]);
    require(
        fits && block.iter().product::<u32>() <= 1024,
        Error::INVALID_VALUE,
    )
}

driver_calls! {
    fn cuLaunchKernel(
        function: Handle,
        grid_x: u32,
        grid_y: u32,
        grid_z: u32,
        block_x: u32,
        block_y: u32,
        block_z: u32,
        shared_bytes: u32,
        stream: Handle,
        parameters: *const *const u8,
        extra: usize,
    ) {
        wait_for_releases();
        let mut driver = state::lock();
        let key = driver.stream_for_work(stream)?;
        let function = driver.functions.find(function)?.clone();
        let context = driver.streams[&key].context.clone();
        require(function.context == context.handle, Error::INVALID_HANDLE)?;
        let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
        let shape = Shape { grid, block, shared_bytes };
        check_shape(shape)?;
        let closure = closure::for_launch(&function.name, function.parameters.as_deref())?;
        require(extra == 0, Error::NOT_SUPPORTED)?;
        require(
            closure.parameters.is_empty() || !parameters.is_null(),
            Error::INVALID_VALUE,
        )?;

        let (mut arguments, mut regions) = (Vec::new(), Vec::new());
        for (index, &Parameter { size, .. }) in closure.parameters.iter().enumerate() {
            // SAFETY: the caller gives a pointer to a value for each of the kernel's parameters.
            let value = unsafe { std::slice::from_raw_parts(*parameters.add(index), size) };
            arguments.extend_from_slice(value);
            if let Ok(word) = value.try_into() {
                regions.extend(driver.memory.find(usize::from_ne_bytes(word)).cloned());
            }
        }
        let op = Op::new(regions, move || {
            run(&function.name, closure.kernel, &context, shape, &arguments)
        });
        driver.submit(key, op.into_kernel()).map(drop)
    }
}
