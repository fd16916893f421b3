//! Starts workers, and collects what they send.

use std::ffi::OsString;
use std::fmt::Debug;
use std::fs::File;
use std::io::{self, BufReader, Seek};
use std::mem;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use wait_timeout::ChildExt;

use super::worker::Message;

/// A worker's global allocator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Allocator {
    System,
    /// `Heap::new()`.
    Heap,
    /// `Heap::driver_visible()`.
    Visible,
    Mimalloc,
    Jemalloc,
    Snmalloc,
}

impl Allocator {
    fn program(self) -> String {
        format!("cuheap-bench-{self:?}").to_lowercase()
    }
}

/// What `--only` and `--small` leave to run.
#[derive(Clone, Serialize, Deserialize)]
pub struct Filter {
    texts: Vec<String>,
    /// Whether the sweep stops after its small sizes.
    pub small: bool,
}

impl Filter {
    pub fn new(texts: &[String], small: bool) -> Self {
        let texts = texts.iter().map(|text| text.to_lowercase()).collect();
        Self { texts, small }
    }

    pub fn admits(&self, name: &str) -> bool {
        let name = name.to_lowercase();
        self.texts.is_empty() || self.texts.iter().any(|text| name.contains(text))
    }
}

/// One run of a worker.
pub struct Job<T> {
    allocator: Allocator,
    task: T,
    variables: Vec<(&'static str, OsString)>,
    cores: Option<usize>,
    time_limit: Duration,
}

impl<T> Job<T> {
    /// Under the `nomanaged` policy, on every core.
    pub fn new(allocator: Allocator, task: T) -> Self {
        let variables = vec![
            ("CUHEAP_POLICY", "nomanaged".into()),
            ("CUHEAP_MIN_SIZE", "".into()),
        ];
        Self {
            allocator,
            task,
            variables,
            cores: None,
            time_limit: Duration::from_secs(60),
        }
    }

    pub fn with(mut self, variable: &'static str, value: impl Into<OsString>) -> Self {
        self.variables.push((variable, value.into()));
        self
    }

    pub fn pinned(self) -> Self {
        self.with("CUHEAP_POLICY", "pinned")
    }

    /// Loads neither the driver nor the simulator.
    pub fn without_driver(self) -> Self {
        self.with("CUHEAP_SIM", "none")
    }

    pub fn on_cores(self, count: usize) -> Self {
        Self {
            cores: Some(count),
            ..self
        }
    }

    /// For a task that is meant to take `time`.
    pub fn lasting(self, time: Duration) -> Self {
        Self {
            time_limit: self.time_limit + time,
            ..self
        }
    }
}

pub struct Runner {
    pub filter: Filter,
    managed: bool,
    failures: Vec<String>,
}

impl Runner {
    pub fn new(filter: Filter, managed: bool) -> Self {
        Self {
            filter,
            managed,
            failures: Vec::new(),
        }
    }

    /// What the worker sent. If it failed or hung, that is noted, and what it sent until then counts.
    pub fn run<T: Serialize + Debug, M: DeserializeOwned>(&mut self, job: Job<T>) -> Vec<M> {
        let (results, failure) = self.attempt(job);
        self.failures.extend(failure);
        results
    }

    /// As [`run`](Self::run), with all the workers at once. It is not for jobs that are timed.
    pub fn run_together<T: Serialize + Debug + Send, M: DeserializeOwned + Send>(
        &mut self,
        jobs: impl IntoIterator<Item = Job<T>>,
    ) -> Vec<Vec<M>> {
        let (results, failures): (_, Vec<_>) = thread::scope(|scope| {
            let start = |job| scope.spawn(|| self.attempt(job));
            let started = Vec::from_iter(jobs.into_iter().map(start));
            started
                .into_iter()
                .map(|thread| thread.join().expect("a failure is returned"))
                .unzip()
        });
        self.failures.extend(failures.into_iter().flatten());
        results
    }

    /// What the worker sent, and why it failed if it did.
    fn attempt<T: Serialize + Debug, M: DeserializeOwned>(
        &self,
        job: Job<T>,
    ) -> (Vec<M>, Option<String>) {
        let (mut results, program) = (Vec::new(), job.allocator.program());
        let error = self.collect(&job, &mut results).err();
        let failure = error.map(|error| format!("{:?} in {program}: {error:#}", job.task));
        (results, failure)
    }

    pub fn fail(&mut self, why: String) {
        self.failures.push(why);
    }

    pub fn failures(&self) -> &[String] {
        &self.failures
    }

    fn collect<T: Serialize, M: DeserializeOwned>(
        &self,
        job: &Job<T>,
        results: &mut Vec<M>,
    ) -> Result<()> {
        let mut output = tempfile::tempfile()?;
        let ended = self.start_and_wait(job, output.try_clone()?);
        output.rewind()?;
        let mut last_case = None;
        for message in serde_json::Deserializer::from_reader(BufReader::new(output)).into_iter() {
            match message? {
                Message::Began(name) => last_case = Some(name),
                Message::Result(result) => results.push(result),
            }
        }
        ended.map_err(|error| match last_case {
            Some(name) => anyhow!("{error:#}; its last case was {name:?}"),
            None => error,
        })
    }

    fn start_and_wait<T: Serialize>(&self, job: &Job<T>, output: File) -> Result<()> {
        let program = std::env::current_exe()?.with_file_name(job.allocator.program());
        let mut command = Command::new(program);
        command
            .arg(serde_json::to_string(&(&job.task, &self.filter))?)
            .env("CUHEAP_SIM_QUIET", "1")
            .env("CUHEAP_TEST_MANAGED", if self.managed { "1" } else { "0" })
            .envs(job.variables.clone())
            .stdin(Stdio::null())
            .stdout(output);
        if let Some(count) = job.cores {
            // SAFETY: it makes only system calls.
            unsafe { command.pre_exec(move || keep_cores(count)) };
        }
        let mut worker = command
            .spawn()
            .context("cannot start it; `cargo build` makes the workers")?;
        let Some(status) = worker.wait_timeout(job.time_limit)? else {
            worker.kill()?;
            worker.wait()?;
            bail!("stopped after {:?}", job.time_limit);
        };
        ensure!(status.success(), "{status}");
        Ok(())
    }
}

/// Confines this process to the first `count` of its cores.
fn keep_cores(count: usize) -> io::Result<()> {
    let succeeded = |status| {
        if status == 0 {
            Ok(())
        } else {
            Err(io::Error::last_os_error())
        }
    };
    // SAFETY: zeros are an empty set, its true size is given, and every index lies within it.
    unsafe {
        let (mut allowed, mut kept): (libc::cpu_set_t, libc::cpu_set_t) = mem::zeroed();
        succeeded(libc::sched_getaffinity(
            0,
            size_of_val(&allowed),
            &mut allowed,
        ))?;
        let cores = (0..libc::CPU_SETSIZE as usize).filter(|&core| libc::CPU_ISSET(core, &allowed));
        cores
            .take(count)
            .for_each(|core| libc::CPU_SET(core, &mut kept));
        succeeded(libc::sched_setaffinity(0, size_of_val(&kept), &kept))
    }
}
