//! A verification as a checkpoint's manifest and card record it.

use narrowcast_checkpoint::local_paths;
use narrowcast_fidelity::{JudgedModel, VerifyReport};
use narrowcast_writer::{Recording, Verification};

use super::VerifyOptions;
use crate::Error;
use crate::card::{NEW_STATEMENT, with_fidelity};

/// Locks the candidate, and checks that a verdict could be written into it.
pub(super) fn begin(options: &VerifyOptions) -> Result<Recording, Error> {
    let recording = Recording::begin(&options.candidate)?;
    if options.source.canonicalize().ok() == options.candidate.canonicalize().ok() {
        return Err(Error::options("--record would say that a checkpoint is like itself. Name its source as SOURCE"));
    }
    Ok(recording)
}

pub(super) fn conclude(recording: Recording, options: &VerifyOptions, report: &mut VerifyReport) -> Result<(), Error> {
    let mut verdict = summarize(report, options, &report.judged_candidate.name);
    if recording.conclude(&mut verdict, with_fidelity)? {
        report.warnings.push(NEW_STATEMENT.into());
    }
    report.recorded = true;
    Ok(())
}

/// The figures for the manifest of the checkpoint `name`. That is published, so no local path goes into it.
pub fn summarize(measured: &VerifyReport, options: &VerifyOptions, name: &str) -> Verification {
    let without_paths = |message: &str| without_paths(message, measured, options, name);
    let finite = |figure: f64| figure.is_finite().then_some(figure);
    let mut verdict = Verification::default();
    verdict.passed = measured.passed;
    verdict.failures = measured.failures.iter().map(|failure| without_paths(&failure.message)).collect();
    verdict.text = without_paths(&measured.text.name);
    verdict.loss = Some(without_paths(&measured.loss.summary));
    verdict.baseline_kl = measured.baseline.as_ref().map(|baseline| baseline.mean_kl);
    verdict.update_kept = measured.update_kept;
    verdict.tokens = measured.text.tokens;
    verdict.activations = measured.activations.is_some();
    verdict.mean_kl = finite(measured.mean_kl);
    verdict.kl_standard_error = finite(measured.kl_standard_error);
    verdict.perplexity = finite(measured.perplexity);
    verdict.source_perplexity = finite(measured.source_perplexity);
    verdict.top1 = measured.top1;
    verdict.max_kl = measured.limits.max_kl;
    verdict.min_top1 = measured.limits.min_top1;
    verdict.source = Some(source_name(&measured.judged_source));
    verdict.program = Some(measured.program.clone());
    verdict
}

fn source_name(source: &JudgedModel) -> String {
    let merged: String = source.adapters.iter().map(|adapter| format!(" with {adapter}")).collect();
    format!("{}{merged}", source.name)
}

fn without_paths(message: &str, measured: &VerifyReport, options: &VerifyOptions, name: &str) -> String {
    let mut shortened = message.to_owned();
    // Without a text, the tokens are named after the file that holds them.
    let files = options.text.file.iter().chain(&options.text.more_files);
    for file in files.chain(Some(&options.source).filter(|source| source.is_file())) {
        shortened =
            shortened.replace(&*file.to_string_lossy(), &file.file_name().unwrap_or_default().to_string_lossy());
    }
    let folder = |path: &str| format!("{}/", path.trim_end_matches('/'));
    let shortened =
        shortened.replace(&folder(&measured.candidate), &folder(name)).replace(&folder(&measured.source), "");
    local_paths::remove_from_text(&shortened).into_owned()
}
