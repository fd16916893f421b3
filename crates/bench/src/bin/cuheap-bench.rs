//! The benchmark command.

cuheap_support::init!();

fn main() -> std::process::ExitCode {
    cuheap_bench::command::main()
}
