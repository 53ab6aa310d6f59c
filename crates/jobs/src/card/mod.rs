//! The `README.md` of an output: the source's card, with a section for the recipe, the serve commands and the fidelity.
//!
//! It holds no time and no path, so the same source and recipe give the same card.

mod fidelity;
pub(crate) mod markdown;
mod metadata;

use bytesize::ByteSize;
use narrowcast_checkpoint::{CARD, Companion, Error, MANIFEST, SOURCE_CARD, Store, read_whole};
use narrowcast_engines::{Engine, Status, Verdict};
use narrowcast_plan::Plan;
use narrowcast_writer::{CalibrationRecord, Card, Provenance};

pub(crate) use self::fidelity::with_fidelity;
use self::markdown::{block, text};
use self::metadata::Metadata;

/// The warning that a release's records have changed.
pub(crate) const NEW_STATEMENT: &str =
    "the manifest has changed, and its in-toto statement with it. If that was signed, sign it again";

/// `source` is `org/name@commit` or a folder's name, and `commands` serve the current folder.
pub(crate) fn model_card(
    plan: &Plan,
    source: &str,
    calibration: Option<&CalibrationRecord>,
    provenance: &Provenance,
    commands: &[String],
    warnings: &mut Vec<String>,
) -> Result<Card, Error> {
    let store = plan.model.checkpoint.store;
    let mut card = read_card(store, source_card(plan))?;
    let mut inherited = card.metadata().unwrap_or_else(|problem| {
        warnings.push(format!(
            "{}: its metadata is not valid YAML ({problem}), so the model card has neither its licence nor any gating \
             terms. Correct it",
            store.describe(CARD)
        ));
        Default::default()
    });
    let is_ours = store.files().contains_key(MANIFEST);
    if is_ours && !card.has_section() && inherited.get("tags").is_some_and(|tags| tags[0] == "narrowcast") {
        // The first release wrote a whole card of its own, and kept the publisher's beside it.
        card = read_card(store, plan.companions.find(SOURCE_CARD))?;
        let base_model = inherited.shift_remove("base_model").unwrap_or_default();
        inherited.extend(card.metadata().unwrap_or_default());
        inherited.insert("base_model".into(), base_model);
    }
    let metadata = Metadata::new(plan, source, inherited, is_ours);
    card.set_metadata(&metadata.entries);
    let section = section(plan, source, &metadata, calibration, commands);
    card.set_section(&match &provenance.verification {
        Some(verification) => with_fidelity(&section, verification),
        None => section,
    });
    Ok(card)
}

fn source_card<'a>(plan: &'a Plan) -> Option<&'a Companion> {
    plan.companions.copied.iter().find(|companion| companion.file.eq_ignore_ascii_case(CARD))
}

/// A card without its local paths. It is empty if there is none.
fn read_card(store: &dyn Store, card: Option<&Companion>) -> Result<Card, Error> {
    Ok(match card {
        Some(Companion { rewritten: Some(text), .. }) => Card::parse(text.as_bytes()),
        Some(Companion { file, .. }) => Card::parse(&read_whole(store, file)?),
        None => Card::default(),
    })
}

fn section(
    plan: &Plan,
    source: &str,
    metadata: &Metadata,
    calibration: Option<&CalibrationRecord>,
    commands: &[String],
) -> String {
    let verdicts: Vec<_> = plan.verdicts.iter().map(verdict_line).collect();
    let mut paragraphs = vec![
        title(plan, metadata.base_model.as_deref().unwrap_or(source)),
        origin(plan, source),
        fidelity::unmeasured(),
        "## Serving".into(),
        verdicts.join("\n"),
    ];
    if !commands.is_empty() {
        paragraphs.push(format!("From this folder:\n\n{}", block(&commands.join("\n"))));
    }
    paragraphs.push(format!("## Recipe\n\n{}", block(&recipe_toml(plan))));
    let held_out = calibration.and_then(|record| record.held_out.as_ref());
    if held_out.is_some_and(|comparison| comparison.rejected) {
        let note = "Calibration measured worse than plain rounding, so the weights are rounded to nearest.";
        paragraphs.push(note.into());
    }
    paragraphs.push(format!("## Licence\n\n{}", metadata.licence(&plan.companions)));
    paragraphs.join("\n\n")
}

fn title(plan: &Plan, base_model: &str) -> String {
    let names: Vec<_> = plan.formats.iter().map(ToString::to_string).collect();
    let formats = if names.is_empty() { "unquantized".to_owned() } else { names.join(" and ") };
    format!("# {}, {formats}", text(base_model))
}

/// What the checkpoint was made from, and by what.
fn origin(plan: &Plan, source: &str) -> String {
    let is_repack = plan.recipe.scheme.is_none() && plan.recipe.rules.is_empty();
    let made = if is_repack { "Repacked, with no value changed," } else { "Made" };
    let version = env!("CARGO_PKG_VERSION");
    let size = ByteSize(plan.weight_bytes()).display().si();
    let adapters = plan.model.checkpoint.store.adapters();
    let names: Vec<_> = adapters.iter().map(|adapter| text(&adapter.name)).collect();
    let merged =
        if names.is_empty() { String::new() } else { format!(", with {} merged into it,", names.join(" and ")) };
    let mut paragraph = format!(
        "{made} from {}{merged} by narrowcast {version}: {size} of weights. `{MANIFEST}` has each file's hash and each \
         tensor's error.",
        text(source)
    );
    if let Some(original) = source_card(plan) {
        let file = &original.name_in_output;
        paragraph += &format!(
            " The rest of this card began as the source's, [{file}]({file}), whose figures are not of this checkpoint."
        );
    }
    paragraph
}

/// The recipe, without its local paths and its empty lists.
fn recipe_toml(plan: &Plan) -> String {
    let recipe = toml::to_string(&plan.recipe.portable()).expect("a portable recipe is plain data");
    let lines: Vec<_> = recipe.lines().filter(|line| !line.ends_with(" = []")).collect();
    lines.join("\n")
}

fn verdict_line(Verdict { engine, status, reasons, generation, gpus, .. }: &Verdict) -> String {
    let name = match engine {
        Engine::Vllm => "vLLM",
        Engine::Sglang => "SGLang",
        _ => "transformers",
    };
    let outcome = match status {
        Status::Loads => "loads it",
        Status::Caveat => "loads it, with a caveat",
        Status::Unverified => "has not been checked on it",
        _ => "does not load it",
    };
    let separator = if reasons.is_empty() { "" } else { ": " };
    let generation = generation.filter(|_| status.is_usable());
    let gpu = generation.map(|generation| format!(", on {},", generation.typical_gpu())).unwrap_or_default();
    let mut line = format!("- {name}{gpu} {outcome}{separator}{}.", text(&reasons.join("; ")));
    if let Some(generation) = generation {
        for other in gpus.iter().filter(|other| other.generation != generation && other.status != Status::Loads) {
            let own = other.reasons.iter().filter(|reason| !reasons.contains(reason));
            line.extend(own.map(|reason| format!("\n  - {}", text(reason))));
        }
    }
    line
}
