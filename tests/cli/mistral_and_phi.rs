//! What is particular to Mistral 3's wrapper and settings, and to Phi's fused projections.

use serde_json::json;

use crate::capacity::sized;
use crate::support::{Model, Work, count, statuses};

#[test]
fn each_server_gets_the_growth_of_queries_in_its_own_spelling() {
    let work = Work::with(&Model::of("mistral3"));
    assert_eq!(statuses(&work.convert("source out --scheme fp8-block")), "loads loads loads");
    let config = &work.load("out").config["text_config"];
    assert_eq!(config["llama_4_scaling"], json!({"beta": 0.3, "original_max_position_embeddings": 16}));
    assert_eq!(config["original_max_position_embeddings"], 16);
    work.write_ids("ids.jsonl", &[40]);
    assert_eq!(work.verify("source out --text ids.jsonl")["passed"], true);
}

#[test]
fn a_kept_layer_is_listed_under_each_loaders_name() {
    let out = Work::with(&Model::of("mistral3")).converted("--scheme fp8-channel --keep '*.down_proj'");
    for root in ["language_model.model", "model.language_model", "model"] {
        assert!(out.ignored().contains(&format!("{root}.layers.1.mlp.down_proj").as_str()), "{root}");
    }
}

#[test]
fn the_wrapper_of_another_text_model_is_of_no_known_family() {
    let mut model = Model::of("mistral3");
    model.config["text_config"]["model_type"] = "novel".into();
    let report = Work::with(&model).convert("source out --scheme fp8-channel");
    assert_eq!(statuses(&report), "unverified unverified unverified");
}

#[test]
fn a_missing_window_is_mistrals_default_and_a_null_one_is_none() {
    let mut config = Model::of("mistral").config;
    config["max_position_embeddings"] = 8192.into();
    let cached = |config: &serde_json::Value| count(&sized(config.clone(), "--context 8K")["kv_bytes_per_request"]);
    let without_window = cached(&config);
    config.as_object_mut().unwrap().remove("sliding_window");
    assert_eq!(2 * cached(&config), without_window);
}

#[test]
fn sglang_is_judged_on_the_window_that_the_model_has() {
    let mut config = Model::of("mistral").config;
    config["max_position_embeddings"] = 8192.into();
    let status =
        |config: &serde_json::Value| sized(config.clone(), "--engine sglang --tp 1")["setup"]["status"].clone();
    assert_eq!(status(&config), "loads");
    config["sliding_window"] = 4096.into();
    assert_eq!(status(&config), "misreads");
    config.as_object_mut().unwrap().remove("sliding_window");
    assert_eq!(status(&config), "misreads");
}

#[test]
fn the_unused_keys_of_phi_4_mini_do_not_stop_it() {
    let mut model = Model::of("phi3");
    model.config["full_attn_mod"] = 1.into();
    model.config["interpolate_factor"] = 1.into();
    assert_eq!(statuses(&Work::with(&model).convert("source out --scheme fp8-channel")), "loads loads loads");
}

/// The large scales of the up projection's rows must not hide the small ones of the norm before it.
#[test]
fn smoothing_on_both_sides_of_a_fused_matrix_verifies() {
    let mut model = Model::lively("phi3");
    let work = Work::with(&model);
    let of_input = |channel: usize| [1.0, 1.125][channel % 2];
    let of_row = |row: usize| if row < 256 { 1.0 } else { 0.125 };
    model.tensor("model.layers.0.post_attention_layernorm.weight").map(|at, value| value / of_input(at));
    model.tensor("model.layers.0.mlp.gate_up_proj.weight").map(|at, value| value * of_input(at) * of_row(at / 256));
    model.tensor("model.layers.0.mlp.down_proj.weight").map(|_, value| value * 8.0);
    model.save(&work.path("smoothed"));
    work.convert("smoothed out --scheme fp8-channel");
    work.write_ids("ids.jsonl", &[40]);
    let report = work.verify("source out --text ids.jsonl");
    assert_eq!(report["tensors"]["rescaled"], 3, "{:#}", report["failures"]);
}

#[test]
fn the_name_of_a_part_selects_a_fused_matrix() {
    let out = Work::with(&Model::of("phi3")).converted("--scheme fp8-channel --keep-role key,mlp-up");
    let quantized = ["self_attn.qkv_proj", "self_attn.o_proj", "mlp.gate_up_proj", "mlp.down_proj"]
        .map(|module| out.is_quantized(&format!("model.layers.0.{module}")));
    assert_eq!(quantized, [false, true, false, true]);
}

#[test]
fn each_part_of_a_fused_matrix_must_be_whole_blocks() {
    let mut config = Model::of("phi3").config;
    // Queries, keys and values come to 384 rows, but the keys end within a block.
    config["num_attention_heads"] = 4.into();
    let setup = &sized(config, "--scheme fp8-block --gpu h100 --tp 1")["setup"];
    assert!(setup["reason"].as_str().unwrap().contains("qkv_proj puts 64 rows"), "{setup}");
}

#[test]
fn a_list_of_factors_must_have_one_for_each_pair() {
    let mut model = Model::lively("phi3");
    model.config["rope_parameters"]["long_factor"] = json!([1.0, 2.0]);
    let work = Work::with(&model);
    work.write_ids("ids.jsonl", &[8]);
    work.run("logits source --text ids.jsonl --out logits.safetensors").fails_with(&["long_factor", "48 positive"]);
}

/// The parameters are those of transformers' own modules.
#[test]
fn published_models_have_their_known_sizes() {
    let phi4 = json!({
        "model_type": "phi3", "hidden_size": 5120, "num_hidden_layers": 40, "num_attention_heads": 40,
        "num_key_value_heads": 10, "intermediate_size": 17_920, "vocab_size": 100_352,
    });
    let devstral = json!({"model_type": "mistral3", "tie_word_embeddings": false, "vision_config": {"patch_size": 14}, "text_config": {
        "model_type": "ministral3", "hidden_size": 5120, "num_hidden_layers": 40, "num_attention_heads": 32,
        "num_key_value_heads": 8, "intermediate_size": 32_768, "vocab_size": 131_072,
    }});
    for (config, [text, tower, cache]) in
        [(phi4, [14_659_507_200, 0, 26_843_545_600]), (devstral, [23_572_403_200, 438_958_080, 21_474_836_480])]
    {
        let report = sized(config, "--context 128K");
        let found = ["total_params", "weight_bytes", "kv_bytes_per_request"].map(|key| count(&report[key]));
        assert_eq!(found, [text, 2 * (text + tower), cache]);
    }
}
