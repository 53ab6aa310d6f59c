//! `adapter_config.json`. A setting that is not known to leave the merge alone is refused.

use std::collections::BTreeMap;

use fancy_regex::Regex;
use narrowcast_checkpoint::{Error, Store, read_json};
use serde::Deserialize;
use serde_json::{Map, Value};

const MERGE_ELSEWHERE: &str = "Merge it with PEFT's merge_and_unload, and convert the result";

/// Settings that matter only to training, or that the saved tensors make plain.
const WITHOUT_EFFECT: [&str; 21] = [
    "auto_mapping",
    "base_model_name_or_path",
    "bias",
    "ensure_weight_tying",
    "eva_config",
    "exclude_modules",
    "inference_mode",
    "layers_pattern",
    "layers_to_transform",
    "loftq_config",
    "lora_bias",
    "lora_dropout",
    "megatron_core",
    "modules_to_tie",
    "qalora_group_size",
    "revision",
    "runtime_config",
    "target_modules",
    "target_modules_to_tie",
    "task_type",
    "velora_config",
];
/// The initializations that leave the base's weights alone. PiSSA, OLoRA, LoftQ and others rewrite them.
const PLAIN_INITIALIZATIONS: [&str; 3] = ["gaussian", "eva", "orthogonal"];
/// From this version on, PEFT is known to lay out the factors of a stack of experts as they are read here.
const STACK_LAYOUT_VERSION: [u32; 2] = [0, 20];

#[derive(Deserialize)]
pub(super) struct AdapterConfig {
    r: usize,
    lora_alpha: f64,
    #[serde(default)]
    use_rslora: bool,
    #[serde(default)]
    pub use_dora: bool,
    #[serde(default)]
    rank_pattern: Map<String, Value>,
    #[serde(default)]
    alpha_pattern: Map<String, Value>,
    #[serde(default)]
    modules_to_save: Vec<String>,
    #[serde(default)]
    target_parameters: Vec<String>,
    trainable_token_indices: Option<TokenIndices>,
    init_lora_weights: Option<Value>,
    peft_version: Option<String>,
    #[serde(flatten)]
    others: Map<String, Value>,
    #[serde(skip)]
    rank_rules: Vec<(Regex, f64)>,
    #[serde(skip)]
    alpha_rules: Vec<(Regex, f64)>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected trainable_token_indices to be a list of ids, or such a list for each module")]
enum TokenIndices {
    OfEmbedding(Vec<usize>),
    ByModule(BTreeMap<String, Vec<usize>>),
}

impl AdapterConfig {
    pub fn read(store: &dyn Store, file: &str) -> Result<Self, Error> {
        Self::parse(read_json(store, file)?).map_err(|problem| Error::invalid(store.describe(file), problem))
    }

    fn parse(mut settings: Map<String, Value>) -> Result<Self, String> {
        let kind = settings.shift_remove("peft_type").unwrap_or_default();
        if kind != "LORA" {
            return Err(format!("has peft_type {kind}, and only LORA is merged here. {MERGE_ELSEWHERE}"));
        }
        settings.retain(|key, value| !value.is_null() && !WITHOUT_EFFECT.contains(&key.as_str()));
        let mut config: Self = serde_json::from_value(settings.into())
            .map_err(|error| format!("is not valid: {error}. Restore the original"))?;
        if let Some((key, value)) = config.others.iter().find(|(_, value)| is_set(value)) {
            return Err(format!("sets {key} to {value}, which is not merged here. {MERGE_ELSEWHERE}"));
        }
        if let Some(Value::String(method)) = &config.init_lora_weights
            && !PLAIN_INITIALIZATIONS.contains(&method.as_str())
        {
            return Err(format!(
                "has init_lora_weights {method:?}, so it may have been trained on rewritten base weights. {MERGE_ELSEWHERE}"
            ));
        }
        config.rank_rules = rules("rank_pattern", &config.rank_pattern)?;
        config.alpha_rules = rules("alpha_pattern", &config.alpha_pattern)?;
        Ok(config)
    }

    /// The rank of a module's or a parameter's factors, and what multiplies their product.
    pub fn rank_and_scale(&self, target: &str) -> (usize, f32) {
        let first_match = |rules: &[(Regex, f64)]| {
            rules.iter().find(|(pattern, _)| pattern.is_match(target).unwrap_or(false)).map(|(_, number)| *number)
        };
        let rank = first_match(&self.rank_rules).unwrap_or(self.r as f64);
        let alpha = first_match(&self.alpha_rules).unwrap_or(self.lora_alpha);
        let divisor = if self.use_rslora { rank.sqrt() } else { rank };
        (rank as usize, (alpha / divisor) as f32)
    }

    /// Whether a parameter was targeted by its own name, which is then what the patterns are held against.
    pub fn targets_parameter(&self, name: &str) -> bool {
        self.target_parameters.iter().any(|target| name == target || name.ends_with(&format!(".{target}")))
    }

    /// Whether a module was trained as a copy, apart from whatever its weight was tied to.
    pub fn trains_copy_of(&self, module: &str) -> bool {
        self.modules_to_save.iter().any(|ending| module.ends_with(ending))
    }

    /// The rows of a module that were trained one by one.
    pub fn trained_tokens(&self, module: &str) -> Option<&[usize]> {
        match self.trainable_token_indices.as_ref()? {
            TokenIndices::OfEmbedding(ids) => Some(ids),
            TokenIndices::ByModule(lists) => {
                lists.iter().find(|(ending, _)| module.ends_with(*ending)).map(|(_, ids)| ids.as_slice())
            }
        }
    }

    /// Earlier versions exchanged the two factors of a stack, which no shape shows if its matrices are square.
    pub fn has_known_stack_layout(&self) -> bool {
        let mut numbers =
            self.peft_version.as_deref().unwrap_or_default().split('.').map(|part| part.parse().unwrap_or(0));
        [numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)] >= STACK_LAYOUT_VERSION
    }
}

fn is_set(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(flag) => *flag,
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => !fields.is_empty(),
        Value::Number(_) | Value::String(_) => true,
    }
}

/// PEFT takes each key as a regular expression for the last components of a name.
fn rules(setting: &str, patterns: &Map<String, Value>) -> Result<Vec<(Regex, f64)>, String> {
    let rule = |(key, number): (&String, &Value)| {
        let pattern = Regex::new(&format!(r"^(.*\.)?({key})$")).ok();
        pattern.zip(number.as_f64()).ok_or_else(|| {
            format!("has {key:?}: {number} in {setting}, which is not a regular expression and a number. Correct it")
        })
    };
    patterns.iter().map(rule).collect()
}
