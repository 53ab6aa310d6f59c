//! What `check` finds in a candidate, as failures of its verification.

use narrowcast_checkpoint::{CONFIG, GENERATION_CONFIG, is_read_by_loaders};
use narrowcast_fidelity::{Check, Failure, VerifyReport};
use narrowcast_text::{is_template_file, is_tokenizer_file};
use narrowcast_weights::Model;

use super::VerifyOptions;
use crate::check::{check_opened, engine_problems};
use crate::{CheckOptions, Error, Problem, ProblemKind, Source};

/// A problem that the source has too is none of the conversion's making, and becomes a warning.
pub(super) fn add_findings(
    options: &VerifyOptions,
    source: Option<&Model>,
    candidate: &Source,
    report: &mut VerifyReport,
) -> Result<(), Error> {
    let mut check = CheckOptions::new(&options.candidate);
    check.engine = options.engine;
    check.gpu = options.gpu.clone();
    let found = check_opened(candidate, &check)?;
    check.engine = found.engine;
    let inherited = source.map(|model| engine_problems(model, &check)).transpose()?.unwrap_or_default();
    for Problem { kind, file, message } in found.problems {
        let is_failure = match kind {
            // Another verdict has no bearing on this one, and whatever stops the tensors from being read has done so.
            ProblemKind::Gate | ProblemKind::Tensor => continue,
            ProblemKind::File => file.is_some_and(|file| changes_what_is_served(&file, source.is_some())),
            ProblemKind::Engine => inherited.iter().all(|problem| problem.message != message),
        };
        if is_failure {
            report.failures.push(Failure::new(Check::Serving, message));
        } else {
            report.warnings.push(message);
        }
    }
    Ok(())
}

/// Whether it matters that a file is not as the manifest has it. Some have been compared with the source's own.
fn changes_what_is_served(file: &str, has_source: bool) -> bool {
    let was_compared = [CONFIG, GENERATION_CONFIG].contains(&file) || is_tokenizer_file(file) || is_template_file(file);
    (is_read_by_loaders(file) || file.ends_with(".safetensors") || file.ends_with(".py"))
        && !(has_source && was_compared)
}
