//! The `narrowcast` binary.

fn main() -> std::process::ExitCode {
    narrowcast_cli::main(std::env::args_os().collect()).into()
}
