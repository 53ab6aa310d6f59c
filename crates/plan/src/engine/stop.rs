//! Config keys that make one loader stop, where it would otherwise start and answer wrongly.
//!
//! Each is a key that this loader reads and the other two do not. Its value is a sentence that gives the cause, and
//! that the loader cannot parse.

use narrowcast_arch::{Config, STOP_MARK};
use serde_json::{Map, Value, json};

use super::Engine;
use crate::Spelling;

/// transformers takes it for the name of the weights' file.
const TRANSFORMERS_KEY: &str = "transformers_weights";
/// vLLM takes it for the name of a dtype.
const VLLM_KEY: &str = "head_dtype";
/// SGLang takes it for an FP8 config within a compressed-tensors one.
const SGLANG_SECTION: &str = "linear_fp8_config";
/// SGLang takes it for a number, in any spelling. Its error does not quote the sentence, so this is the second choice.
const SGLANG_KEY: &str = "hc_mult";
const QUANTIZATION: &str = "quantization_config";

/// Makes `engine` stop on a config.
pub(crate) fn add(config: &mut Map<String, Value>, engine: Engine, spelling: Spelling, reason: &str) {
    let sentence = |key: &str| format!("{STOP_MARK}{reason}. Once that is mended, delete {key} from config.json");
    let (section, key) = match engine {
        Engine::Transformers => (None, TRANSFORMERS_KEY),
        Engine::Vllm => (None, VLLM_KEY),
        Engine::Sglang if spelling == Spelling::CompressedTensors => (Some(QUANTIZATION), SGLANG_SECTION),
        Engine::Sglang => (Some("text_config"), SGLANG_KEY),
    };
    let value = match key {
        SGLANG_SECTION => json!({"quant_method": "fp8", "activation_scheme": sentence(key)}),
        _ => sentence(key).into(),
    };
    match section.and_then(|section| config.get_mut(section)).and_then(Value::as_object_mut) {
        Some(section) => section.insert(key.into(), value),
        None => config.insert(key.into(), value),
    };
}

/// The engines that a config stops, each with its key.
pub(crate) fn read(config: Config) -> Vec<(Engine, &'static str)> {
    let places = [
        (Engine::Transformers, Some(config), TRANSFORMERS_KEY),
        (Engine::Vllm, Some(config), VLLM_KEY),
        (Engine::Sglang, config.section(QUANTIZATION), SGLANG_SECTION),
        (Engine::Sglang, Some(config.text_config()), SGLANG_KEY),
    ];
    let is_set = |section: Option<Config>, key| section.and_then(|section| section.get(key)).is_some_and(is_stop);
    places.into_iter().filter(|&(_, section, key)| is_set(section, key)).map(|(engine, _, key)| (engine, key)).collect()
}

/// Takes out a source's, which were about other tensors.
pub(crate) fn remove(config: &mut Map<String, Value>) {
    // Even where it names a real file, that is not the output's.
    config.shift_remove(TRANSFORMERS_KEY);
    config.retain(|_, value| !is_stop(value));
    for section in config.values_mut().filter_map(Value::as_object_mut) {
        section.retain(|_, value| !is_stop(value));
    }
}

fn is_stop(value: &Value) -> bool {
    value.get("activation_scheme").unwrap_or(value).as_str().is_some_and(|text| text.starts_with(STOP_MARK))
}
