//! The `cuheap` command: what cuheap would do on this machine, and whether it works here.

mod allocator;
mod doctor;
mod selftest;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};

#[global_allocator]
static HEAP: allocator::ChosenHeap = allocator::ChosenHeap;

#[derive(Parser)]
#[command(
    name = "cuheap",
    version,
    about = "Shows and checks what the cuheap allocator does on this machine",
    after_help = "Exit status: 0 all is well, 1 a check failed, 2 bad usage, 3 no usable GPU."
)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Print JSON instead of text
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Show the driver, the GPUs, the policies, the settings and measured copy speeds
    Doctor,
    /// Check the allocator and every copy path on this machine's GPU
    Selftest {
        /// Check managed memory and the managed policy too; without this, none is allocated
        #[arg(long)]
        managed: bool,
    },
}

/// What a command found, as its exit status.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Verdict {
    Good = 0,
    Failed = 1,
    NoGpu = 3,
}

/// A command's findings, in both forms.
struct Report {
    verdict: Verdict,
    lines: Vec<String>,
    json: serde_json::Value,
}

fn main() -> ExitCode {
    if let Some(status) = selftest::run_if_asked() {
        return status;
    }
    let arguments = Arguments::parse();
    let report = match arguments.command {
        Command::Doctor => doctor::run(),
        Command::Selftest { managed } => selftest::run(managed),
    };
    let text = match arguments.json {
        true => format!("{:#}", report.json),
        false => report.lines.join("\n"),
    };
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            eprintln!("cuheap: cannot write the report: {error}");
            ExitCode::FAILURE
        }
        _ => ExitCode::from(report.verdict as u8),
    }
}

/// A queue on the GPU that `CUHEAP_DEVICE` names.
fn open_queue() -> cuheap::Result<cuheap::Queue> {
    cuheap::Queue::open(cuheap::settings().device().unwrap_or(0))
}

/// Bytes in which no stretch repeats, so that a misplaced piece shows.
fn pattern(len: usize) -> Vec<u8> {
    let word = |index: usize| (index as u64 + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    let words: Vec<u64> = (0..len.div_ceil(8)).map(word).collect();
    cuheap::bytemuck::cast_slice(&words)[..len].to_vec()
}
