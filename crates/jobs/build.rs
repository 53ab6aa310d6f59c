//! Tells the crate which commit it is built from, for the manifest. `NARROWCAST_COMMIT` does so for a build without git.

use std::path::Path;
use std::process::Command;

const VARIABLE: &str = "NARROWCAST_COMMIT";
const ROOT: &str = "../..";
/// All that goes into the program.
const CODE: [&str; 5] = ["Cargo.toml", "Cargo.lock", "crates", "python/src", "src"];

fn main() {
    println!("cargo::rerun-if-env-changed={VARIABLE}");
    let commit = std::env::var(VARIABLE).ok().or_else(checked_out_commit);
    println!("cargo::rustc-env={VARIABLE}={}", commit.unwrap_or_default());
}

fn checked_out_commit() -> Option<String> {
    // A copy inside another project would get that project's commit.
    if !Path::new(ROOT).join(".git").exists() {
        return None;
    }
    let commit = git(&["rev-parse", "HEAD"])?;
    let moves_of_head = git(&["rev-parse", "--git-path", "logs/HEAD"])?;
    let watched = CODE.into_iter().chain([moves_of_head.as_str()]).map(|path| Path::new(ROOT).join(path));
    for path in watched.filter(|path| path.exists()) {
        println!("cargo::rerun-if-changed={}", path.display());
    }
    let changes = git(&[&["--no-optional-locks", "status", "--porcelain", "--"], &CODE[..]].concat())?;
    Some(if changes.is_empty() { commit } else { format!("{commit}-dirty") })
}

fn git(arguments: &[&str]) -> Option<String> {
    let output = Command::new("git").current_dir(ROOT).args(arguments).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
}
