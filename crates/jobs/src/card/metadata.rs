//! The front matter that the Hub reads.

use narrowcast_checkpoint::{Companions, is_legal, local_paths};
use narrowcast_codec::Format;
use narrowcast_hub::RepoId;
use narrowcast_plan::Plan;
use serde_json::{Map, Value, json};

use super::markdown::text;

/// The keys that are about the source's own weights or repository, and would be false of the output.
const DROPPED_KEYS: [&str; 7] =
    ["base_model", "base_model_relation", "model-index", "eval_results", "new_version", "quantized_by", "doi"];
/// The tags of files that an output never has.
const DROPPED_TAGS: [&str; 12] = [
    "onnx",
    "transformers.js",
    "gguf",
    "mlx",
    "openvino",
    "coreml",
    "tf",
    "jax",
    "tflite",
    "bitsandbytes",
    "fp8",
    "bf16",
];
/// The Hub shows its buttons for vLLM and SGLang only with this library.
const DEFAULT_LIBRARY: &str = "transformers";
const OWN_TAG: &str = "narrowcast";

pub(super) struct Metadata {
    /// A Hub id.
    pub base_model: Option<String>,
    pub entries: Map<String, Value>,
}

impl Metadata {
    /// `inherited` is the source's own. `is_ours` says that narrowcast wrote that source.
    pub fn new(plan: &Plan, source: &str, mut inherited: Map<String, Value>, is_ours: bool) -> Self {
        local_paths::remove_from_config(&mut inherited);
        // Any other card's `base_model` is what the source was trained from.
        let earlier_base = inherited.get("base_model").and_then(Value::as_str).filter(|_| is_ours);
        let names = [plan.recipe.base_model.as_deref(), Some(source), earlier_base];
        let base_model = names.into_iter().flatten().find_map(RepoId::parse).map(|id| id.name);

        let mut entries = Map::new();
        if let Some(id) = &base_model {
            entries.insert("base_model".into(), json!(id));
            // Unless the recipe names the fine-tune's own id, the base is what was tuned.
            if !plan.model.checkpoint.store.adapters().is_empty() && plan.recipe.base_model.is_none() {
                entries.insert("base_model_relation".into(), json!("finetune"));
            } else if !plan.formats.is_empty() {
                entries.insert("base_model_relation".into(), json!("quantized"));
            }
        }
        let tags = tags(plan, inherited.get("tags"));
        entries.extend(inherited.into_iter().filter(|(key, _)| !DROPPED_KEYS.contains(&key.as_str())));
        entries.insert("tags".into(), json!(tags));
        // A trainer leaves the card of its adapter beside a merged model.
        let has_library = entries.get("library_name").is_some_and(|name| name.is_string() && name != "peft");
        if plan.grouped.is_some() {
            entries.shift_remove("library_name");
        } else if !has_library {
            entries.insert("library_name".into(), json!(DEFAULT_LIBRARY));
        }
        Self { base_model, entries }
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

/// The source's tags that are still true, and then ours.
fn tags(plan: &Plan, inherited: Option<&Value>) -> Vec<Value> {
    let mut tags = match inherited {
        Some(Value::Array(tags)) => tags.clone(),
        Some(tag @ Value::String(_)) => vec![tag.clone()],
        _ => Vec::new(),
    };
    let is_stale = |tag: &str| {
        let is_format = Format::ALL.iter().any(|format| format.to_string() == tag);
        is_format || tag == OWN_TAG || tag.starts_with("base_model:") || DROPPED_TAGS.contains(&tag)
    };
    tags.retain(|tag| !tag.as_str().is_some_and(is_stale));
    tags.push(json!(OWN_TAG));
    tags.extend(plan.formats.iter().map(|format| json!(format.to_string())));
    tags
}
