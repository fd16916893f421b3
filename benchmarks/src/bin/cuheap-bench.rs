//! The benchmark command.

cuheap_support::init!();

fn main() -> anyhow::Result<std::process::ExitCode> {
    cuheap_bench::command::main()
}
