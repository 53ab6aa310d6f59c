//! The `README.md` of an output: the Hub's metadata, the recipe, the serve commands and the fidelity figures.
//!
//! It holds no time and no path, so the same source and recipe give the same card.

mod fidelity;
pub mod markdown;
mod metadata;

use bytesize::ByteSize;
pub use fidelity::with_fidelity;
use narrowcast_checkpoint::{CARD, Error, MANIFEST};
use narrowcast_engines::{Engine, Status, Verdict};
use narrowcast_plan::Plan;
use narrowcast_writer::CalibrationRecord;

use crate::card::markdown::{block, text};
use crate::card::metadata::Metadata;

/// A card, and what its writer should be told.
pub struct ModelCard {
    /// Its Markdown.
    pub text: String,
    /// What could not be carried over from the source's card.
    pub warning: Option<String>,
}

/// `source` is `org/name@commit` or a folder's name, and `commands` serve the current folder.
pub fn card(
    plan: &Plan,
    source: &str,
    calibration: Option<&CalibrationRecord>,
    commands: &[String],
) -> Result<ModelCard, Error> {
    let metadata = Metadata::new(plan, source)?;
    let formats = Vec::from_iter(plan.formats.iter().map(|format| format.to_string()));
    let formats = if formats.is_empty() { "unquantized".to_owned() } else { formats.join(" and ") };
    let recipe = toml::to_string(&plan.recipe.portable()).expect("a portable recipe is plain data");
    let recipe = Vec::from_iter(recipe.lines().filter(|line| !line.ends_with(" = []"))).join("\n");
    let original = plan.companions.find(CARD).map(|card| &card.name_in_output);
    let paragraphs = [
        Some(format!("---\n{}---", metadata.yaml())),
        Some(format!("# {}, {formats}", text(&metadata.base_model))),
        Some(format!(
            "{} from {} by narrowcast {}: {} of weights. `{MANIFEST}` has each file's hash and each tensor's error.{}",
            if plan.recipe.scheme.is_none() && plan.recipe.rules.is_empty() {
                "Repacked, with no value changed,"
            } else {
                "Made"
            },
            text(source),
            env!("CARGO_PKG_VERSION"),
            ByteSize(plan.weight_bytes()).display().si(),
            original.map(|file| format!(" The source's own card is [{file}]({file}).")).unwrap_or_default()
        )),
        Some(fidelity::unmeasured()),
        Some("## Serving".into()),
        Some(Vec::from_iter(plan.verdicts.iter().map(verdict)).join("\n")),
        (!commands.is_empty()).then(|| format!("From this folder:\n\n{}", block(&commands.join("\n")))),
        Some(format!("## Recipe\n\n{}", block(&recipe))),
        calibration.and_then(|record| record.held_out.as_ref()).filter(|proof| proof.rejected).map(|_| {
            "Calibration measured worse than plain rounding, so the weights are rounded to nearest.".to_owned()
        }),
        Some(format!("## Licence\n\n{}", metadata.licence(&plan.companions))),
    ];
    let text = Vec::from_iter(paragraphs.into_iter().flatten()).join("\n\n") + "\n";
    Ok(ModelCard { text, warning: metadata.warning })
}

fn verdict(Verdict { engine, status, reasons, .. }: &Verdict) -> String {
    let name = match engine {
        Engine::Vllm => "vLLM",
        Engine::Sglang => "SGLang",
        _ => "transformers",
    };
    let status = match status {
        Status::Loads => "loads it",
        Status::Caveat => "loads it, with a caveat",
        Status::Unverified => "has not been checked on it",
        _ => "does not load it",
    };
    format!("- {name} {status}{}{}.", if reasons.is_empty() { "" } else { ": " }, text(&reasons.join("; ")))
}
