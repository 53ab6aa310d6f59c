//! The front matter that the Hub reads.

use narrowcast_checkpoint::{CARD, Companions, Error, MANIFEST, is_legal, local_paths, read_whole};
use narrowcast_plan::Plan;
use serde_json::{Map, Value, json};

use crate::card::markdown::text;

/// Starts of the keys that are as true of the output as of its source. A gated model's terms are part of its licence.
const CARRIED: [&str; 4] = ["license", "extra_gated", "language", "pipeline_tag"];

pub(crate) struct Metadata {
    pub base_model: String,
    entries: Map<String, Value>,
    pub warning: Option<String>,
}

impl Metadata {
    pub fn new(plan: &Plan, source: &str) -> Result<Self, Error> {
        let store = plan.model.checkpoint.store;
        let (mut theirs, warning) = match front_matter(plan)? {
            Ok(theirs) => (theirs, None),
            Err(problem) => {
                let file = store.describe(CARD);
                (
                    Map::new(),
                    Some(format!(
                        "{file}: its metadata is not valid YAML ({problem}), so the model card has neither its licence nor any gating terms. Correct it"
                    )),
                )
            }
        };
        local_paths::remove_from_config(&mut theirs);
        let hub_id = source.split_once('@').map(|(id, _)| id).filter(|id| id.contains('/'));
        // Any other card's `base_model` is what the source was trained from.
        let inherited =
            theirs.get("base_model").and_then(Value::as_str).filter(|_| store.files().contains_key(MANIFEST));
        let base_model = plan.recipe.base_model.as_deref().or(hub_id).or(inherited).unwrap_or(source).to_owned();

        let formats = Vec::from_iter(plan.formats.iter().map(|format| format.to_string()));
        let mut entries = Map::from_iter([("base_model".to_owned(), json!(base_model))]);
        entries.extend((!formats.is_empty()).then(|| ("base_model_relation".to_owned(), json!("quantized"))));
        entries.extend(theirs.into_iter().filter(|(key, _)| CARRIED.iter().any(|start| key.starts_with(start))));
        entries.insert("tags".into(), json!([vec!["narrowcast".to_owned()], formats].concat()));
        Ok(Self { base_model, entries, warning })
    }

    pub fn yaml(&self) -> String {
        serde_saphyr::to_string(&self.entries).expect("JSON is YAML")
    }

    /// A sentence on the licence, among the files that are copied.
    pub fn licence(&self, companions: &Companions) -> String {
        let names =
            ["license_name", "license"].into_iter().find_map(|key| self.entries.get(key)).map(|value| match value {
                Value::Array(names) => Vec::from_iter(names.iter().filter_map(Value::as_str)).join(", "),
                name => name.as_str().unwrap_or_default().to_owned(),
            });
        let files = companions.copied.iter().map(|companion| &companion.file);
        let files = Vec::from_iter(files.filter(|file| is_legal(file)).map(|file| text(file)));
        let see = if files.is_empty() { String::new() } else { format!(" See {}.", files.join(", ")) };
        match names.filter(|names| !names.is_empty()) {
            Some(names) => format!("The source's licence applies: {}.{see}", text(&names)),
            None if files.is_empty() => "The source's terms apply. See the source for them.".to_owned(),
            None => format!("The source's licence applies.{see}"),
        }
    }
}

/// Empty if the source has no card, or that has none.
fn front_matter(plan: &Plan) -> Result<Result<Map<String, Value>, String>, Error> {
    let bytes =
        if plan.companions.find(CARD).is_some() { read_whole(plan.model.checkpoint.store, CARD)? } else { Vec::new() };
    let card = encoding_rs::UTF_8.decode(&bytes).0.replace("\r\n", "\n").replace('\r', "\n");
    let mut lines = card.trim_start().lines();
    let is_fence = |line: &str| line.trim_end() == "---";
    if !lines.next().is_some_and(is_fence) {
        return Ok(Ok(Map::new()));
    }
    let yaml = Vec::from_iter(lines.take_while(|line| !is_fence(line))).join("\n");
    // `no` is Norwegian.
    let options = serde_saphyr::options! { strict_booleans: true, duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins, with_snippet: false };
    let parsed = serde_saphyr::from_str_with_options::<Option<Map<String, Value>>>(&yaml, options);
    Ok(parsed.map(Option::unwrap_or_default).map_err(|error| error.to_string()))
}
