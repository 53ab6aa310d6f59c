//! What changes a served model's answers, and need not show in the logits of a text.
//!
//! `settings` compares the configs, and `kv_scales` holds the cache's scales against what the candidate caches.

mod kv_scales;
mod settings;

use narrowcast_decoder::RunnableModel;
use narrowcast_text::compare_tokenizers;
use narrowcast_weights::Weight;

pub(crate) use self::kv_scales::check_kv_scales;
use crate::gate::Findings;
use crate::{Check, Error};

/// Compares the files beside the weights, as far as the two sides are checkpoints.
pub(crate) fn compare([source, candidate]: [Option<&RunnableModel>; 2]) -> Result<Findings, Error> {
    let mut findings = Findings::default();
    let Some(candidate) = candidate else { return Ok(findings) };
    if candidate.model.quantization.is_none() && candidate.model.weights.iter().any(Weight::is_quantized) {
        findings.fail(
            Check::Config,
            "config.json has no quantization_config, so an engine would take the codes for weights",
        );
    }
    let Some(source) = source else { return Ok(findings) };
    settings::compare([source, candidate], &mut findings);

    let differences = compare_tokenizers([source, candidate].map(|side| side.model.checkpoint.store))?;
    for message in differences.found {
        findings.fail(Check::Tokenizer, message);
    }
    findings.warnings.extend(differences.warnings);
    Ok(findings)
}
