//! A release gate in Rust: `cargo run --release --example gate -- SOURCE CANDIDATE`.

use std::path::Path;
use std::process::ExitCode;

use narrowcast::{CheckOptions, Error, VerifyOptions};

/// Every reason not to release `candidate`. The headers take seconds, so they go first.
pub fn objections(source: &Path, candidate: &Path, text: Option<&Path>) -> Result<Vec<String>, Error> {
    let checked = narrowcast::check(&CheckOptions::new(candidate))?;
    if !checked.passed {
        return Ok(checked.problems.into_iter().map(|problem| problem.message).collect());
    }
    let mut options = VerifyOptions::new(source, candidate);
    options.text.file = text.map(Path::to_owned);
    Ok(narrowcast::verify(&options)?.failures.into_iter().map(|failure| failure.message).collect())
}

fn main() -> ExitCode {
    let arguments = Vec::from_iter(std::env::args_os().skip(1));
    let [source, candidate, text @ ..] = &arguments[..] else {
        eprintln!("usage: gate SOURCE CANDIDATE [TEXT]");
        return ExitCode::from(2);
    };
    match objections(source.as_ref(), candidate.as_ref(), text.first().map(Path::new)) {
        Ok(objections) => {
            objections.iter().for_each(|objection| println!("{objection}"));
            ExitCode::from(u8::from(!objections.is_empty()))
        }
        Err(error) => {
            eprintln!("{error}");
            ExitCode::from(2)
        }
    }
}
