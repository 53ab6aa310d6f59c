//! The front matter that the Hub reads.

use narrowcast_checkpoint::{CARD, Companions, Error, MANIFEST, is_legal, local_paths, read_whole};
use narrowcast_plan::Plan;
use serde_json::{Map, Value, json};

use super::markdown::text;

/// Starts of the keys that are as true of the output as of its source. A gated model's terms are part of its licence.
const CARRIED_PREFIXES: [&str; 4] = ["license", "extra_gated", "language", "pipeline_tag"];

pub(super) struct Metadata {
    pub base_model: String,
    entries: Map<String, Value>,
    pub warning: Option<String>,
}

impl Metadata {
    pub fn new(plan: &Plan, source: &str) -> Result<Self, Error> {
        let store = plan.model.checkpoint.store;
        let mut warning = None;
        let mut source_entries = match parse_front_matter(&source_card(plan)?) {
            Ok(entries) => entries,
            Err(problem) => {
                warning = Some(format!(
                    "{}: its metadata is not valid YAML ({problem}), so the model card has neither its licence nor any \
                     gating terms. Correct it",
                    store.describe(CARD)
                ));
                Map::new()
            }
        };
        local_paths::remove_from_config(&mut source_entries);

        let hub_id = source.split_once('@').map(|(id, _)| id).filter(|id| id.contains('/'));
        // Any other card's `base_model` is what the source was trained from.
        let is_our_card = store.files().contains_key(MANIFEST);
        let inherited = source_entries.get("base_model").and_then(Value::as_str).filter(|_| is_our_card);
        let base_model = plan.recipe.base_model.as_deref().or(hub_id).or(inherited).unwrap_or(source).to_owned();

        let mut entries = Map::new();
        entries.insert("base_model".into(), json!(base_model));
        // Unless the recipe names the fine-tune's own id, the base is what was tuned.
        if !store.adapters().is_empty() && plan.recipe.base_model.is_none() {
            entries.insert("base_model_relation".into(), json!("finetune"));
        } else if !plan.formats.is_empty() {
            entries.insert("base_model_relation".into(), json!("quantized"));
        }
        let is_carried = |key: &str| CARRIED_PREFIXES.iter().any(|prefix| key.starts_with(prefix));
        entries.extend(source_entries.into_iter().filter(|(key, _)| is_carried(key)));
        let mut tags = vec!["narrowcast".to_owned()];
        tags.extend(plan.formats.iter().map(ToString::to_string));
        entries.insert("tags".into(), json!(tags));
        Ok(Self { base_model, entries, warning })
    }

    pub fn yaml(&self) -> String {
        serde_saphyr::to_string(&self.entries).expect("JSON is YAML")
    }

    /// A sentence on the licence, among the files that are copied.
    pub fn licence(&self, companions: &Companions) -> String {
        let copied = companions.copied.iter().map(|companion| &companion.file);
        let files: Vec<_> = copied.filter(|file| is_legal(file)).map(|file| text(file)).collect();
        let see = if files.is_empty() { String::new() } else { format!(" See {}.", files.join(", ")) };
        let names = self.licence_names();
        if !names.is_empty() {
            format!("The source's licence applies: {}.{see}", text(&names))
        } else if files.is_empty() {
            "The source's terms apply. See the source for them.".to_owned()
        } else {
            format!("The source's licence applies.{see}")
        }
    }

    /// Empty if the source's card names none.
    fn licence_names(&self) -> String {
        match self.entries.get("license_name").or(self.entries.get("license")) {
            Some(Value::Array(names)) => names.iter().filter_map(Value::as_str).collect::<Vec<_>>().join(", "),
            Some(Value::String(name)) => name.clone(),
            _ => String::new(),
        }
    }
}

/// The source's card with Unix line ends. Empty if it has none.
fn source_card(plan: &Plan) -> Result<String, Error> {
    if plan.companions.find(CARD).is_none() {
        return Ok(String::new());
    }
    let bytes = read_whole(plan.model.checkpoint.store, CARD)?;
    let (card, ..) = encoding_rs::UTF_8.decode(&bytes);
    Ok(card.replace("\r\n", "\n").replace('\r', "\n"))
}

/// Empty if the card has no front matter.
fn parse_front_matter(card: &str) -> Result<Map<String, Value>, String> {
    let mut lines = card.trim_start().lines();
    let is_fence = |line: &str| line.trim_end() == "---";
    if !lines.next().is_some_and(is_fence) {
        return Ok(Map::new());
    }
    let yaml = lines.take_while(|line| !is_fence(line)).collect::<Vec<_>>().join("\n");
    // Booleans are strict because the language `no` is Norwegian.
    let options = serde_saphyr::options! {
        strict_booleans: true,
        duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins,
        with_snippet: false
    };
    let parsed = serde_saphyr::from_str_with_options::<Option<Map<String, Value>>>(&yaml, options);
    parsed.map(Option::unwrap_or_default).map_err(|error| error.to_string())
}
