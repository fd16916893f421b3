//! Each driver call fails in turn, under each sort of operation.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use cudarc::driver::{CudaSlice, PushKernelArg};
use cuheap::{Device, Error, ErrorKind, Kind, Piece, Pinned, Queue, Rect, Result, stats};
use cuheap_support::{kernels, sim};

use crate::common::*;
use crate::files::file_of;

const SIMULATED: &[(&str, &str)] = &[("CUHEAP_SIM", "1"), ("CUHEAP_BUFFER_SIZE", "256K")];
/// An error that leaves the context alive, and one that does not.
const PASSING: u32 = 999;
const STICKY: u32 = 700;

/// Calls whose failure the caller must hear of.
const ESSENTIAL: [&str; 10] = [
    "cuMemcpyAsync",
    "cuMemcpyHtoDAsync",
    "cuMemcpyDtoHAsync",
    "cuMemcpy2DAsync",
    "cuMemsetD8Async",
    "cuLaunchKernel",
    "cuLaunchHostFunc",
    "cuMemAllocFromPoolAsync",
    "cuModuleLoadData",
    "cuModuleGetFunction",
];
/// Calls whose failure may be made up for, or may fall in a drop or on another thread.
const OTHERS: [&str; 24] = [
    "cuCtxGetCurrent",
    "cuCtxSetCurrent",
    "cuCtxSynchronize",
    "cuCtxGetDevice",
    "cuCtxPushCurrent",
    "cuCtxPopCurrent",
    "cuThreadExchangeStreamCaptureMode",
    "cuStreamIsCapturing",
    "cuStreamCreate",
    "cuStreamDestroy",
    "cuStreamSynchronize",
    "cuStreamQuery",
    "cuStreamWaitEvent",
    "cuEventCreate",
    "cuEventRecord",
    "cuEventQuery",
    "cuEventSynchronize",
    "cuEventDestroy",
    "cuMemFreeAsync",
    "cuMemHostRegister",
    "cuMemHostUnregister",
    "cuMemHostGetDevicePointer",
    "cuPointerGetAttributes",
    "cuMemGetInfo",
];

const SENT: u8 = 1;
const CANARY: u8 = 0xCA;

/// Sources hold `SENT`, and destinations 0.
struct Ends {
    queue: Queue,
    host: Vec<u8>,
    pinned: Pinned<[u8]>,
    boxed: Device<[u8]>,
    /// It belongs to another stream.
    slice: CudaSlice<u8>,
}

/// The end that an operation writes. The others are its sources.
#[derive(Clone, Copy, PartialEq)]
enum Target {
    Host,
    Pinned,
    Boxed,
    Slice,
}

struct Operation {
    len: usize,
    target: Target,
    run: fn(&mut Ends) -> Result<()>,
}

impl Operation {
    fn ends(&self) -> Ends {
        let owner = queue();
        let queue = owner.sibling().unwrap();
        let bytes = |end| vec![if end == self.target { 0 } else { SENT }; self.len];
        let ends = Ends {
            host: bytes(Target::Host),
            pinned: bytes(Target::Pinned)[..].into(),
            boxed: Device::from_slice(&owner, &Pinned::from(&bytes(Target::Boxed)[..])).unwrap(),
            slice: owner.stream().clone_htod(&bytes(Target::Slice)).unwrap(),
            queue,
        };
        stall(&ends.queue, Duration::from_millis(1));
        ends
    }

    /// Makes the `nth` call to `name` fail, and tells whether there was one.
    fn survives(&self, name: &str, nth: u64) -> bool {
        println!("call {nth} to {name}");
        let mut ends = self.ends();
        let fault = sim::fail_nth_call_to(name, nth, PASSING);
        let outcome = (self.run)(&mut ends);
        let fired = fault.fired().is_some();
        match &outcome {
            Ok(()) => assert!(!(fired && ESSENTIAL.contains(&name)), "the error was lost"),
            Err(error) => assert!(
                fired && error.kind() == ErrorKind::Driver(PASSING),
                "{error}"
            ),
        }

        // Work that is still running would carry the canary over, or overwrite it.
        let Ends {
            queue,
            mut host,
            mut pinned,
            boxed,
            slice,
        } = ends;
        assert_eq!(host.len(), self.len, "the buffer came back");
        let arrived = [host.clone(), pinned.to_vec()];
        host.fill(CANARY);
        pinned.fill(CANARY);
        _ = queue.context().check_err();
        queue.context().synchronize().unwrap();
        assert_all(&host, CANARY);
        assert_all(&pinned, CANARY);
        let on_gpu = [
            queue.stream().clone_dtoh(&boxed),
            queue.stream().clone_dtoh(&slice),
        ];
        for bytes in arrived.into_iter().chain(on_gpu.map(Result::unwrap)) {
            match outcome {
                Ok(()) => assert_all(&bytes, SENT),
                // Any other byte would make a `bool` invalid.
                Err(_) => assert!(bytes.iter().all(|&byte| byte <= SENT)),
            }
        }
        fired
    }

    #[track_caller]
    fn withstands_faults(&self) {
        alone_with(SIMULATED, || {
            sim::set_jitter(1, Duration::from_micros(100));
            let mut failures = 0;
            for name in ESSENTIAL.into_iter().rev().chain(OTHERS) {
                // Polling makes some calls any number of times.
                let survives = |&nth: &u64| {
                    if name.starts_with("cuMemHost") {
                        cuheap::trim();
                    }
                    self.survives(name, nth)
                };
                failures += (1..=12).take_while(survives).count();
            }
            assert!(failures > 5);
            eventually("nothing is leaked", || {
                stats().kind(Kind::Device).live == 0 && {
                    cuheap::trim();
                    stats().kind(Kind::Pinned).live == 0
                }
            });
        });
    }

    #[track_caller]
    fn withstands_a_dead_context(&self) {
        for nth in [1, 4, 6, 8, 10, 13, 17, 22, 30, 45] {
            alone_with(SIMULATED, || {
                let mut ends = self.ends();
                let fault = sim::fail_nth_call(nth, STICKY);
                let outcome = (self.run)(&mut ends);
                assert_eq!(ends.host.len(), self.len, "the buffer came back");
                if fault.fired().is_some() {
                    assert_error(
                        ends.queue.synchronize(),
                        ErrorKind::Driver(STICKY),
                        &["700"],
                    );
                    assert!(outcome.is_err() || ends.host.iter().all(|&byte| byte == SENT));
                } else {
                    outcome.unwrap();
                }
                drop(ends);
                cuheap::trim();
            });
        }
    }
}

/// Lends the vector to an asynchronous copy, and puts back what comes back.
fn lend(
    host: &mut Vec<u8>,
    copy: impl FnOnce(Vec<u8>) -> Result<Vec<u8>, cuheap::Failed<Vec<u8>>>,
) -> Result<(), Error> {
    let (buffer, outcome) = match copy(std::mem::take(host)) {
        Ok(buffer) => (buffer, Ok(())),
        Err(failed) => (failed.buffer, Err(failed.error)),
    };
    *host = buffer;
    outcome
}

/// All of `len` bytes, in pieces that cannot be joined.
fn reversed(len: usize) -> Vec<Piece> {
    (0..len)
        .step_by(KIB)
        .map(|src| Piece {
            src,
            dst: len - KIB - src,
            len: KIB,
        })
        .collect()
}

macro_rules! operations {
    ($($name:ident: $len:expr, $target:ident, $run:expr;)*) => {$(
        #[test]
        fn $name() {
            let operation = Operation { len: $len, target: Target::$target, run: $run };
            operation.withstands_faults();
            operation.withstands_a_dead_context();
        }
    )*};
}

operations! {
    small_upload: KIB, Slice, |it| it.queue.upload(&it.host).map(|slice| it.slice = slice);
    small_download: KIB, Host, |it| it.queue.copy(&it.boxed, &mut it.host);
    staged_upload: MIB, Boxed, |it| Device::from_slice(&it.queue, &it.host).map(|boxed| it.boxed = boxed);
    staged_download: MIB, Host, |it| it.queue.copy(&it.slice, &mut it.host);
    pinned_upload: KIB, Slice, |it| it.queue.copy(&it.pinned[..], &mut it.slice);
    queued_small_upload: KIB, Slice, |it| lend(&mut it.host, |host| it.queue.upload_async(host, &mut it.slice)?.wait());
    queued_staged_upload: MIB, Boxed, |it| lend(&mut it.host, |host| it.queue.upload_async(host, &mut it.boxed)?.wait());
    awaited_download: MIB, Host, |it| lend(&mut it.host, |host| pollster::block_on(it.queue.download_async(&it.slice, host)?));
    scoped_download: KIB, Host, |it| it.queue.scope(|scope| scope.download(&it.boxed, &mut it.host).map(drop));
    queued_copy_on_the_host: KIB, Host, |it| lend(&mut it.host, |host| it.queue.download_async(&it.pinned, host)?.wait());
    chain_of_queued_copies: KIB, Pinned, |it| {
        let mut between = Device::zeroed(&it.queue, KIB)?;
        it.queue.copy_async(&it.slice, &mut between)?;
        it.queue.copy_async(&between, &mut it.pinned).map(drop)
    };
    pinned_pieces: 16 * KIB, Boxed, |it| it.queue.copy_pieces(&it.pinned, &mut it.boxed, &reversed(16 * KIB));
    staged_pieces: MIB, Host, |it| it.queue.copy_pieces(&it.boxed, &mut it.host, &reversed(MIB));
    blocks: 4 * KIB, Slice, |it| {
        let [left, right] = [0..32, 32..64].map(|columns| Rect::new(0..64, columns, 64));
        it.queue.copy_2d(&it.host, left.clone(), &mut it.slice, right.clone())?;
        it.queue.copy_2d(&it.pinned, right, &mut it.slice, left)
    };
    file: MIB, Slice, |it| {
        let file = file_of(&it.host);
        let mut load = it.queue.load_file(&file);
        load.range(0, &mut it.slice);
        load.run()
    };
}

#[test]
fn a_huge_download_reports_a_failure_on_its_own_thread() {
    alone_with(&[("CUHEAP_SIM", "1")], || {
        let (queue, len) = (queue(), 128 * MIB);
        let on_gpu = Device::<[u8]>::unwritten(&queue, len).unwrap();
        let mut host = vec![0; len];
        for (name, nth) in [
            ("cuMemcpyAsync", 1),
            ("cuMemcpyAsync", 3),
            ("cuStreamCreate", 1),
            ("cuEventRecord", 2),
        ] {
            let _fault = sim::fail_nth_call_to(name, nth, PASSING);
            let outcome = lend(&mut host, |host| {
                queue.download_async(&on_gpu, host)?.wait()
            });
            assert_error(outcome, ErrorKind::Driver(PASSING), &[]);
            assert_eq!((host.len(), stats().kind(Kind::Device).live), (len, len));
        }
    });
}

#[test]
fn a_failure_during_first_use_is_not_for_good() {
    let first_use = || {
        let queue = Queue::open(0)?;
        let mut on_gpu = Device::zeroed(&queue, 16 * KIB)?;
        queue.copy_pieces(&vec![SENT; 16 * KIB], &mut on_gpu, &reversed(16 * KIB))?;
        queue.download(&on_gpu)
    };
    // The first two calls start the driver, which is tried once.
    for nth in 3..110 {
        alone_with(SIMULATED, || {
            let fault = sim::fail_nth_call(nth, PASSING);
            let outcome = first_use();
            println!("{:?} failed", fault.fired());
            // cudarc keeps the error of a drop for the next call.
            let bytes = outcome.or_else(|_| first_use()).or_else(|_| first_use());
            assert_all(&bytes.unwrap(), SENT);
        });
    }
}

#[test]
fn a_kernel_that_crashes_fails_every_waiter() {
    alone_with(&[], || {
        let queue = queue();
        let on_gpu = Device::<[u8]>::zeroed(&queue, 5 * MIB).unwrap();
        let mut pinned = Pinned::<[u8]>::zeroed(5 * MIB);
        let kernel = kernels::load(queue.context(), "slow_add_u32");
        let nanoseconds = LONG.as_nanos() as u64;
        let mut launch = queue.stream().launch_builder(&kernel);
        launch.arg(&nanoseconds).arg(&1u64).arg(&1u32).arg(&0u64);
        // SAFETY: the null pointer ends this process's context, and harms no memory.
        unsafe { launch.launch(ONE_BLOCK) }.unwrap();
        let [waited, awaited] =
            [(); 2].map(|()| queue.download_async(&on_gpu, vec![7; 5 * MIB]).unwrap());
        queue.copy_async(&on_gpu, &mut pinned).unwrap();

        for failed in [pollster::block_on(awaited), waited.wait()].map(Result::unwrap_err) {
            assert_eq!(
                (failed.error.kind(), failed.buffer.len()),
                (ErrorKind::Driver(STICKY), 5 * MIB)
            );
        }
        assert_error(
            pinned.wait(),
            ErrorKind::Driver(STICKY),
            &["ILLEGAL_ADDRESS"],
        );
        assert!(catch_unwind(AssertUnwindSafe(|| pinned[0])).is_err());
        assert_error(queue.download(&on_gpu), ErrorKind::Driver(STICKY), &[]);
    });
}
