//! Holds a config's settings and a checkpoint's spare tensors against an engine's class.
//!
//! A class lists the keys that it reads. Any other key that changes the model in transformers makes it misread.

use narrowcast_arch::{Config, Role};
use narrowcast_weights::Model;
use serde_json::Value;

use crate::Engine;
use crate::Status::{Caveat, Misreads, Refused, Unverified};
use crate::rules::{ModelClass, NeededKey};
use crate::verdict::Finding;

const ARCHITECTURES: &str = "architectures";
/// Every class reads these, where its family has them.
const ALWAYS_READ: &[&str] = &[
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "moe_intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "num_experts",
    "num_local_experts",
    "n_routed_experts",
    "num_experts_per_tok",
    "max_position_embeddings",
    "original_max_position_embeddings",
    "rope_theta",
    ARCHITECTURES,
    "id2label",
    "num_labels",
    // These two have rules of their own.
    "tie_word_embeddings",
    "rope_scaling",
    "rope_parameters",
];
/// transformers, which every engine parses configs with, wants one entry of these for each layer.
const PER_LAYER_LISTS: [&str; 2] = ["layer_types", "mlp_layer_types"];
const DTYPES: [&str; 4] = ["bfloat16", "float16", "float32", "float"];

/// What holds whatever the formats, the ranks and the GPU.
pub(crate) fn findings(model: &Model, engine: Engine) -> Vec<Finding> {
    let class = engine.class(model.family);
    let mut findings = Vec::from_iter(invalid_setting(model).map(|reason| Finding::new(Refused, reason)));
    findings.extend(spare_tensor(model, engine));
    if engine.is_server() {
        findings.extend(missing_class(model));
        findings.extend((class.config_finding)(model));
    }
    if engine.is_server() && engine.knows(model) {
        findings.extend(unread_setting(model, class));
        findings.extend(unread_rotary_scaling(model.config(), class));
        findings.extend(unknown_setting(model));
    }
    findings
}

/// The keys that an engine needs, and that transformers does not save or does not need.
pub(crate) fn needed_keys(model: &Model, engine: Engine) -> Vec<NeededKey> {
    let mut keys = (engine.class(model.family).needed_keys)(model);
    let class = model.config().class();
    if let Some(family) =
        model.family.filter(|family| engine.is_server() && (class.is_none() || class == family.saved_class))
    {
        keys.push(NeededKey { key: ARCHITECTURES, value: [family.class].into(), without_it: Refused });
    }
    keys
}

/// `dtype`, under either of its names.
pub(crate) fn dtype(config: Config<'_>) -> Option<&str> {
    [config, config.text_config()].into_iter().find_map(|part| part.text("dtype").or(part.text("torch_dtype")))
}

/// A known family's class is added as a needed key.
fn missing_class(model: &Model) -> Option<Finding> {
    let reason = "config.json has no `architectures`, by which it chooses a class. Add the model's";
    (model.family.is_none() && model.config().class().is_none()).then(|| Finding::new(Refused, reason))
}

/// What no engine can build or run.
fn invalid_setting(model: &Model) -> Option<String> {
    let config = model.config().text_config();
    let size = |key| config.optional_size(key).ok().flatten();
    if let Some(name) = dtype(model.config()).filter(|name| !DTYPES.contains(name)) {
        return Some(format!("config.json's dtype is {name:?}, in which no model is built. Set it to \"bfloat16\""));
    }
    for key in PER_LAYER_LISTS {
        let entries = config.get(key).and_then(Value::as_array).map(Vec::len);
        if let Some((entries, layers)) =
            entries.zip(size("num_hidden_layers")).filter(|(entries, layers)| entries != layers)
        {
            return Some(format!(
                "config.json's `{key}` has {entries} entries for {layers} layers. Give it one for each"
            ));
        }
    }
    let Some((family, architecture)) = model.family.zip(model.architecture.as_ref()) else {
        let experts = model.expert_count();
        let chosen = size("num_experts_per_tok").filter(|&chosen| experts > 0 && chosen > experts)?;
        return Some(format!("config.json's `num_experts_per_tok` is {chosen}, of {experts} experts. Lower it"));
    };
    let error = family.forward_settings(architecture, model.config()).err()?;
    (!error.is_unsupported()).then(|| format!("in config.json, {error}"))
}

fn spare_tensor(model: &Model, engine: Engine) -> Option<Finding> {
    let mut spare = model.weights.iter().filter(|weight| weight.spec.role == Role::Other && model.family.is_some());
    let first = &spare.next()?.spec.name;
    let others = match spare.count() {
        0 => String::new(),
        count => format!(" (like {count} more)"),
    };
    let reason =
        format!("{first}{others} is no part of this family's model. `convert --drop-extra-tensors` leaves it out");
    Some(Finding::new(if engine.is_server() { Refused } else { Caveat }, reason))
}

fn unread_setting(model: &Model, class: &ModelClass) -> Option<Finding> {
    let is_read = |key: &str| ALWAYS_READ.contains(&key) || class.reads_settings.iter().any(|keys| keys.contains(&key));
    let unread = model.family?.settings_in_effect(model.config(), |key| !is_read(key));
    let keys = unread.join("` and `");
    (!unread.is_empty()).then(|| Finding::new(Misreads, format!("its class does not follow config.json's `{keys}`")))
}

fn unread_rotary_scaling(config: Config, class: &ModelClass) -> Option<Finding> {
    let (kind, _) = config.rotary_scaling().filter(|_| !class.applies_rotary_scaling)?;
    Some(Finding::new(Misreads, format!("its class does not apply config.json's {kind} rotary scaling")))
}

/// A setting that the decoder here cannot run has not been tried on any class either.
fn unknown_setting(model: &Model) -> Option<Finding> {
    let error = model.family?.forward_settings(model.architecture.as_ref()?, model.config()).err()?;
    let reason = format!("whether its class follows config.json's `{}` has not been checked", error.key());
    error.is_unsupported().then(|| Finding::new(Unverified, reason))
}
