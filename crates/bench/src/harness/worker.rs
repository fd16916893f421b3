//! A worker's side: it gets a task as its argument, and sends lines of JSON on stdout.

use std::cell::Cell;
use std::panic;
use std::process::{self, ExitCode};

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Allocator, Filter};

#[derive(Serialize, Deserialize)]
pub(super) enum Message<T> {
    /// A case's name, so that a crash or a hang can be placed.
    Began(String),
    Result(T),
}

impl<T: Serialize> Message<T> {
    fn print(self) {
        println!(
            "{}",
            serde_json::to_string(&self).expect("it is plain data")
        );
    }
}

pub struct Worker {
    pub allocator: Allocator,
    /// Asks the allocator to give back all the memory that it can.
    pub trim: fn(),
    pub filter: Filter,
    failed: Cell<bool>,
}

impl Worker {
    pub fn serve<T: DeserializeOwned>(
        allocator: Allocator,
        trim: fn(),
        perform: fn(T, &Self) -> Result<()>,
    ) -> ExitCode {
        // Otherwise the other threads would wait at a barrier for the one that panicked.
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            report(panic);
            process::abort()
        }));
        let serve = || -> Result<bool> {
            let order = std::env::args().nth(1).unwrap_or_default();
            let (task, filter) = serde_json::from_str(&order)
                .ok()
                .context("this is a worker; run cuheap-bench")?;
            let worker = Self {
                allocator,
                trim,
                filter,
                failed: Cell::new(false),
            };
            perform(task, &worker)?;
            Ok(!worker.failed.get())
        };
        match serve().inspect_err(|error| eprintln!("error: {error:#}")) {
            Ok(true) => ExitCode::SUCCESS,
            _ => ExitCode::FAILURE,
        }
    }

    pub fn send(&self, result: &impl Serialize) {
        Message::Result(result).print();
    }

    /// Measures one case, if `--only` admits it. After an error, the other cases still run.
    pub fn case<M: IntoIterator<Item: Serialize>>(
        &self,
        name: &str,
        measure: impl FnOnce(&str) -> Result<M>,
    ) {
        if !self.filter.admits(name) {
            return;
        }
        Message::<()>::Began(name.into()).print();
        match measure(name) {
            Ok(results) => results.into_iter().for_each(|result| self.send(&result)),
            Err(error) => {
                eprintln!("error: {name}: {error:#}");
                self.failed.set(true);
            }
        }
    }
}
