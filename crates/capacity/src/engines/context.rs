//! The longest context that each engine accepts for a model.

use narrowcast_arch::Config;
use narrowcast_plan::Engine;
use serde_json::Value;

const POSITIONS: &str = "max_position_embeddings";
const OVERRIDE: &str = "model_max_length";
/// vLLM takes the least of these (`derive_max_model_len_and_key`).
const VLLM_KEYS: [&str; 8] = [
    POSITIONS,
    "n_positions",
    "max_seq_len",
    "seq_length",
    "max_target_positions",
    "max_sequence_length",
    "max_seq_length",
    "seq_len",
];
/// SGLang takes the first of these that is set (`get_context_length`).
const SGLANG_KEYS: [&str; 5] = ["max_sequence_length", "seq_length", "max_seq_len", OVERRIDE, POSITIONS];
/// The rotary scalings whose config already states the scaled length.
const ALREADY_SCALED: [&str; 6] = ["yarn", "llama3", "longrope", "su", "deepseek_yarn", "deepseek_llama_scaling"];

/// `positions` is `max_position_embeddings` as a known family has it. `None` if nothing states a limit.
pub(crate) fn context_limit(engine: Engine, config: Config, positions: Option<usize>) -> Option<usize> {
    let text = config.text_config();
    let length = |key: &str| {
        let stated = text.get(key).and_then(Value::as_f64);
        stated.or(positions.filter(|_| key == POSITIONS).map(|positions| positions as f64))
    };
    let rotary =
        ["rope_scaling", "rope_parameters"].map(|key| text.section(key).filter(|section| !section.0.is_empty()));
    let is_scaled = |section: &Config| {
        let kind = section.text("rope_type").or(section.text("type")).unwrap_or_default();
        let states_trained_length = section.get("original_max_position_embeddings").is_some();
        ALREADY_SCALED.contains(&kind)
            || (engine == Engine::Sglang && states_trained_length)
            || config.text("model_type").is_some_and(|name| name.starts_with("gemma3"))
    };
    let scaling = rotary.into_iter().flatten().next().filter(|section| !is_scaled(section));
    let factor = scaling.and_then(|section| section.get("factor")?.as_f64()).unwrap_or(1.0);
    let limit = if engine == Engine::Sglang {
        factor * SGLANG_KEYS.into_iter().find_map(length)?
    } else {
        let derived = length(OVERRIDE).or(VLLM_KEYS.into_iter().filter_map(length).reduce(f64::min))?;
        (factor * derived).max(config.get(OVERRIDE).and_then(Value::as_f64).unwrap_or(0.0))
    };
    Some(limit as usize).filter(|&limit| limit > 0)
}
