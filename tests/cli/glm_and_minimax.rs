//! What is particular to GLM-5's shared indexers, and to MiniMax-M2's settings.

use serde_json::{Value, json};

use crate::capacity::sized;
use crate::support::{Model, Work, count, largest_difference};

/// Its second layer has no indexer, and these settings say so.
fn sharing(settings: Value) -> Model {
    let mut model = Model::lively("glm_moe_dsa");
    model.tensors.retain(|name, _| !name.contains("layers.1.self_attn.indexer."));
    let config = model.config.as_object_mut().unwrap();
    config.remove("indexer_types");
    config.extend(settings.as_object().unwrap().clone());
    model
}

#[test]
fn a_shared_indexer_runs_while_it_keeps_every_key_and_is_refused_beyond() {
    let own = Work::with(&Model::lively("glm_moe_dsa"));
    own.write_ids("ids.jsonl", &[13]);
    let expected = own.logits("source --text ids.jsonl");
    for settings in [
        json!({"indexer_types": ["full", "shared"]}),
        json!({"index_topk_pattern": "FS"}),
        json!({"index_topk_freq": 2, "index_skip_topk_offset": 1}),
    ] {
        let work = Work::with(&sharing(settings));
        work.write_ids("ids.jsonl", &[13]);
        assert_eq!(largest_difference(&work.logits("source --text ids.jsonl")["logits.0"], &expected["logits.0"]), 0.0);
        assert_eq!(work.converted("--scheme fp8-block").config["indexer_rope_interleave"], true);
        work.write_ids("long.jsonl", &[14]);
        work.run("logits source --text long.jsonl --out long.safetensors")
            .fails_with(&["shares an indexer", "--length 13"]);
    }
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
