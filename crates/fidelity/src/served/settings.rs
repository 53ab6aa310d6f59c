//! The configs that a server reads. Tools save them again with other keys, so each setting is compared as it takes effect.

use std::collections::BTreeSet;

use narrowcast_checkpoint::{CONFIG, GENERATION_CONFIG, Store, read_json, read_whole};
use narrowcast_decoder::RunnableModel;
use narrowcast_engines::Engine;
use narrowcast_engines::memory::context_limit;
use serde_json::{Map, Value, json};

use crate::Check;
use crate::gate::Findings;

/// What servers take from `generation_config.json`, each with the value that transformers leaves out when it saves.
const SAMPLING_DEFAULTS: [(&str, Option<f64>); 9] = [
    ("temperature", Some(1.0)),
    ("top_p", Some(1.0)),
    ("top_k", Some(50.0)),
    ("repetition_penalty", Some(1.0)),
    ("min_p", None),
    ("max_new_tokens", None),
    ("stop_strings", None),
    ("suppress_tokens", None),
    ("bad_words_ids", None),
];
/// Where images and audio get their preparation from. transformers moves settings from one of these to another.
const PROCESSOR_FILES: [&str; 3] =
    ["preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"];
const TOKENIZER_SETTINGS: &str = "tokenizer_config.json";

type Pair<'a> = [&'a RunnableModel<'a>; 2];

pub(super) fn compare(models: Pair, findings: &mut Findings) {
    let [source, candidate] = models;
    let differences = candidate.settings.differences(&source.settings);
    if !differences.is_empty() {
        findings.fail(Check::Config, format!("config.json differs from the source's in {}", differences.join(", ")));
    }
    compare_contexts(models, findings);
    compare_generation(models, findings);
    let stores = models.map(|side| side.model.checkpoint.store);
    compare_processors(stores, findings);
    compare_code(stores, findings);

    let dtypes = models.map(|side| ["dtype", "torch_dtype"].into_iter().find_map(|key| side.model.config().text(key)));
    if dtypes == [Some("bfloat16"), Some("float16")] {
        findings.fail(
            Check::Config,
            "config.json has the dtype float16, in which the source's bfloat16 activations may overflow",
        );
    }
}

fn report(findings: &mut Findings, setting: &str, [expected, found]: [Value; 2]) {
    if expected != found {
        findings.fail(Check::Config, format!("{setting} is {found}, and the source's is {expected}"));
    }
}

/// A file's keys, or none if the model lacks it. One that cannot be read differs from any other.
fn settings_in(store: &dyn Store, file: &str) -> Option<Map<String, Value>> {
    store.files().contains_key(file).then(|| read_json(store, file).unwrap_or_default())
}

fn compare_contexts(models: Pair, findings: &mut Findings) {
    let of_engine = |engine| models.map(|side| context_limit(engine, side.model.config(), side.max_positions()));
    let of_tokenizer = models.map(|side| {
        let settings = settings_in(side.model.checkpoint.store, TOKENIZER_SETTINGS).unwrap_or_default();
        let longest =
            settings.get("model_max_length").and_then(Value::as_u64).map_or(usize::MAX, |length| length as usize);
        side.max_positions().map(|positions| positions.min(longest))
    });
    let mut limits = [models.map(RunnableModel::max_positions)].into_iter().chain(Engine::ALL.map(of_engine));
    if let Some(lengths) = limits.find(|[expected, found]| expected != found) {
        report(findings, "the context length in config.json", lengths.map(|length| json!(length)));
    } else if of_tokenizer[1] < of_tokenizer[0] {
        report(findings, "the context length in tokenizer_config.json", of_tokenizer.map(|length| json!(length)));
    }
}

fn compare_generation(models: Pair, findings: &mut Findings) {
    let generation = models.map(|side| settings_in(side.model.checkpoint.store, GENERATION_CONFIG));
    let in_config = |side: usize, key: &str| {
        let config = models[side].model.config();
        config.get(key).or(config.text_config().get(key))
    };
    // transformers writes out a class's default ids, which were in effect all along.
    for (key, token) in [("eos_token_id", "end token"), ("bos_token_id", "start token")] {
        if in_config(0, key).is_some() {
            report(
                findings,
                &format!("the {token} in {CONFIG} ({key})"),
                [0, 1].map(|side| ids_in(in_config(side, key))),
            );
        }
    }
    let stop_tokens = [0, 1].map(|side| {
        let own = generation[side].as_ref().and_then(|settings| settings.get("eos_token_id"));
        ids_in(own.filter(|ids| !ids.is_null()).or(in_config(side, "eos_token_id")))
    });
    if stop_tokens[0] != json!([]) && generation.iter().any(Option::is_some) {
        report(findings, &format!("the end token in {GENERATION_CONFIG} (eos_token_id)"), stop_tokens);
    }
    for (key, default) in SAMPLING_DEFAULTS {
        let values = generation.each_ref().map(|settings| {
            let stated = settings.as_ref().and_then(|settings| settings.get(key)).filter(|value| !value.is_null());
            stated.map_or(json!(default), |value| value.as_f64().map_or(value.clone(), Value::from))
        });
        report(findings, &format!("{key} in {GENERATION_CONFIG}"), values);
    }
}

/// One id or several, as a sorted list.
fn ids_in(setting: Option<&Value>) -> Value {
    let listed = setting.map(|ids| ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice));
    json!(BTreeSet::from_iter(listed.unwrap_or_default().iter().filter_map(Value::as_i64)))
}

fn compare_processors(stores: [&dyn Store; 2], findings: &mut Findings) {
    let [source_file, candidate_file] =
        stores.map(|store| PROCESSOR_FILES.into_iter().find(|file| store.files().contains_key(*file)));
    if let (Some(file), None) = (source_file, candidate_file) {
        findings.fail(Check::Config, format!("the candidate has no {file}, and its source has one"));
    }
    for file in PROCESSOR_FILES {
        let [Some(expected), Some(found)] = stores.map(|store| settings_in(store, file)) else { continue };
        // Text values name classes, versions and paths.
        for (key, value) in expected.into_iter().filter(|(_, value)| !value.is_string() && !value.is_null()) {
            if let Some(other) = found.get(&key) {
                report(findings, &format!("{key} in {file}"), [value, other.clone()]);
            }
        }
    }
}

/// The code that a server runs with `--trust-remote-code`.
fn compare_code([source, candidate]: [&dyn Store; 2], findings: &mut Findings) {
    for file in candidate.files().keys().filter(|file| file.ends_with(".py") && source.files().contains_key(*file)) {
        if read_whole(source, file).ok() != read_whole(candidate, file).ok() {
            findings.fail(Check::Config, format!("{file} is not the source's"));
        }
    }
}
