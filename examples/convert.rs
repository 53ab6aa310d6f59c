//! Converts to FP8 from Rust, with blocks where the model's shapes allow them:
//!
//!     cargo run --release --example convert -- HuggingFaceTB/SmolLM2-135M-Instruct smollm-fp8

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use narrowcast::{ConvertOptions, ConvertReport, Error, ErrorKind, Recipe, Scheme};

/// A refusal comes from the headers and writes nothing, so trying costs little.
pub fn convert_to_fp8(source: &Path, output: &Path) -> Result<ConvertReport, Error> {
    let mut options = ConvertOptions::new(source, output, Recipe::default());
    options.recipe.scheme = Some(Scheme::Fp8Block);
    match narrowcast::convert(&options) {
        Err(error) if error.kind() == ErrorKind::Refused => {
            options.recipe.scheme = Some(Scheme::Fp8Channel);
            narrowcast::convert(&options)
        }
        result => result,
    }
}

fn main() -> ExitCode {
    let paths: Vec<PathBuf> = std::env::args_os().skip(1).map(PathBuf::from).collect();
    let [source, output] = &paths[..] else {
        eprintln!("usage: convert SOURCE OUT");
        return ExitCode::from(2);
    };
    match convert_to_fp8(source, output) {
        Ok(report) => {
            for engine in report.engines {
                println!("{}: {}", engine.verdict.engine, engine.verdict.status);
            }
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("{error}");
            ExitCode::from(2)
        }
    }
}
