//! What is particular to GLM-5's shared indexers, and to MiniMax-M2's settings.

use serde_json::{Value, json};

use crate::capacity::sized;
use crate::support::{Model, Work, count, forward_fixture, largest_difference};

const SHARING: &str = "glm_moe_dsa_shared";

/// Its second layer has no indexer, and only these settings say so.
fn sharing(settings: Value) -> Model {
    let mut model = Model::lively(SHARING);
    let config = model.config.as_object_mut().unwrap();
    config.retain(|key, _| key != "indexer_types" && key != "index_topk_pattern");
    config.extend(settings.as_object().unwrap().clone());
    model
}

#[test]
fn each_way_to_share_an_indexer_gives_transformers_logits() {
    for settings in [
        json!({"indexer_types": ["full", "shared"]}),
        json!({"index_topk_pattern": "FS"}),
        json!({"index_topk_freq": 2, "index_skip_topk_offset": 1}),
    ] {
        let report = Work::with(&sharing(settings)).verify(&format!("source '{}'", forward_fixture(SHARING)));
        assert!(report["mean_kl"].as_f64().unwrap() < 1e-6, "{}", report["mean_kl"]);
    }
}

#[test]
fn a_shared_indexers_inputs_wait_between_layers_as_the_stream_does() {
    let work = Work::with(&Model::lively(SHARING));
    work.write_ids("ids.jsonl", &[[60, 5, 40]; 12].concat());
    let roomy = work.logits("source --text ids.jsonl");
    let least = work.least_memory("logits source --text ids.jsonl --out tight.safetensors");
    let tight = work.logits(&format!("source --text ids.jsonl --memory {least}MiB"));
    for name in roomy.keys().filter(|name| name.starts_with("logits")) {
        assert!(largest_difference(&roomy[name], &tight[name]) < 1e-4, "{name}");
    }
}

#[test]
fn a_shared_indexer_is_calibrated_past_the_keys_that_it_keeps() {
    let work = Work::with(&Model::lively(SHARING));
    work.write_ids("ids.jsonl", &[40; 32]);
    let report = work.convert("source out --scheme mxfp4 --calibration ids.jsonl");
    let held_out = &report["calibration"]["held_out"];
    assert!(held_out["mean_kl"].as_f64().unwrap() < held_out["rtn_mean_kl"].as_f64().unwrap(), "{held_out}");
}

#[test]
fn minimax_gets_the_keys_that_transformers_takes_for_granted() {
    let mut source = Model::of("minimax_m2");
    source.config.as_object_mut().unwrap().remove("rotary_dim");
    let config = Work::with(&source).converted("--scheme fp8-block").config;
    let found = ["rotary_dim", "scoring_func", "use_routing_bias", "use_qk_norm"].map(|key| &config[key]);
    assert_eq!(json!(found), json!([64, "sigmoid", true, true]));

    source.config["rotary_dim"] = 32.into();
    Work::with(&source).refuses("--scheme fp8-block", &["rotary_dim", "partial_rotary_factor"]);
}

/// The parameters are those of transformers' own modules.
#[test]
fn published_models_have_their_known_sizes() {
    let glm_5_2 = json!({
        "model_type": "glm_moe_dsa", "hidden_size": 6144, "num_hidden_layers": 78, "num_attention_heads": 64,
        "n_routed_experts": 256, "intermediate_size": 12_288, "moe_intermediate_size": 2048, "vocab_size": 154_880,
        "index_topk_freq": 4, "index_skip_topk_offset": 3,
    });
    let minimax_m2 = json!({
        "model_type": "minimax_m2", "hidden_size": 3072, "num_hidden_layers": 62, "num_attention_heads": 48,
        "num_key_value_heads": 8, "num_local_experts": 256, "intermediate_size": 1536, "vocab_size": 200_064,
    });
    for (config, figures) in [
        (glm_5_2, [743_377_000_704, 41_250_511_104, 12_482_248_704]),
        (minimax_m2, [228_689_748_992, 11_030_537_216, 33_285_996_544]),
    ] {
        let report = sized(config, "--context 128K");
        assert_eq!(["total_params", "active_params", "kv_bytes_per_request"].map(|key| count(&report[key])), figures);
    }
}
