//! Runs the binary with a fault at one of its steps. `faults.c` says what a step is.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use super::run::Run;
use super::{Work, repository};

static LIBRARY: LazyLock<PathBuf> =
    LazyLock::new(|| compile("tests/cli/support/faults.c", "faults/faults.so", &["-ldl"]));

/// Builds a shared library under the target folder. Tests in other processes may be doing the same.
pub fn compile(source: &str, library: &str, flags: &[&str]) -> PathBuf {
    let library = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(library);
    let fresh = tempfile::Builder::new().make_in(env!("CARGO_TARGET_TMPDIR"), |_| Ok(())).unwrap().into_temp_path();
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "-o"]).arg(&fresh).arg(repository(source)).args(flags);
    assert!(compiler.status().unwrap().success());
    fs::create_dir_all(library.parent().unwrap()).unwrap();
    fresh.persist(&library).unwrap();
    library
}

impl Work {
    /// Has every later command run on a file system whose locks do nothing.
    pub fn without_locks(&mut self) {
        self.environment.extend([("LD_PRELOAD", LIBRARY.display().to_string()), ("NO_LOCKS", "1".into())]);
    }

    /// `fault` is `kill`, `full` or a shell command. `None` if the run has fewer steps.
    pub fn run_with_fault(&self, folder: &str, arguments: &str, fault: &str, step: usize) -> Option<Run> {
        let mark = self.path("fault-happened");
        let settings = format!("LD_PRELOAD='{}' FAULT_MARK='{}' FAULT_STEP={step}", LIBRARY.display(), mark.display());
        let run = self.script(&format!("cd {folder} && {settings} FAULT='{fault}' narrowcast {arguments}"));
        fs::remove_file(mark).ok().map(|()| run)
    }
}
