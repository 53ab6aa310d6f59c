//! The GPU path of the real binary, on libraries that run the kernels' own source on the host. With
//! `NARROWCAST_TEST_GPU=1`, the tests that need none of the emulator's settings run on this machine's GPU.

mod memory;
mod results;
mod starting;
mod trace;

use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::sync::LazyLock;

use serde_json::Value;

use crate::support::faults::compile;
use crate::support::{Work, read_json};

const REPORT: &str = "emulator.json";

static EMULATOR: LazyLock<PathBuf> = LazyLock::new(|| {
    let flags = ["-O3", "-march=native", "-ffp-contract=off", "-fno-strict-aliasing", "-lm"];
    let folder = compile("crates/cuda/emulator/emulator.c", "cuda/libcuda.so.1", &flags).parent().unwrap().to_owned();
    compile("crates/cuda/emulator/stub.c", "cuda/stub.so", &[]);
    // Loading any of the stubs aborts, so every test shows that the versioned names for the driver's CUDA come first.
    let stubs = ["libcuda.so", "libcublas.so", "libcusolver.so", "libcublas.so.13", "libcusolver.so.12"];
    let real = ["libcublas.so.12", "libcusolver.so.11"];
    for (name, target) in stubs.map(|name| (name, "stub.so")).into_iter().chain(real.map(|name| (name, "libcuda.so.1")))
    {
        // An earlier run's link serves.
        symlink(target, folder.join(name)).ok();
    }
    folder
});

fn has_real_gpu() -> bool {
    std::env::var("NARROWCAST_TEST_GPU").is_ok_and(|value| value == "1")
}

fn on_gpu(work: Work) -> Work {
    if has_real_gpu() { work } else { emulated(work) }
}

fn emulated(mut work: Work) -> Work {
    work.environment.push(("LD_LIBRARY_PATH", EMULATOR.display().to_string()));
    work.environment.push(("EMULATED_REPORT", work.path(REPORT).display().to_string()));
    work
}

/// Holds for every later command.
fn set(work: &mut Work, setting: &'static str, value: impl ToString) {
    work.environment.retain(|(name, _)| *name != setting);
    work.environment.push((setting, value.to_string()));
}

/// What the emulator counted in the last command.
fn counts(work: &Work) -> Value {
    read_json(work.path(REPORT))
}
