//! What is particular to Gemma 4, Llama 4 and Nemotron-H.

use serde_json::json;

use crate::capacity::sized;
use crate::support::{Model, Work, count, largest_difference, statuses};

#[test]
fn a_kept_key_that_is_also_the_value_is_listed_as_both() {
    let out = Work::with(&Model::of("gemma4")).converted("--scheme fp8-block --keep-role attention");
    let value = "model.language_model.layers.1.self_attn.v_proj";
    assert!(out.ignored().contains(&value) && !out.tensors.contains_key(&format!("{value}.weight")));
    assert!(out.ignored().contains(&"vision_tower"));
}

#[test]
fn keys_that_no_layer_reads_may_be_on_disk_or_not() {
    let saved = Model::lively("gemma4_text");
    let mut published = saved.clone();
    for (name, tensor) in &saved.tensors {
        if name.contains("layers.1.self_attn.k_") || name.contains("layers.1.self_attn.v_") {
            published.add(&name.replace("layers.1.", "layers.3."), &tensor.shape);
        }
    }
    let [without, with] = [saved, published].map(|model| {
        let work = Work::with(&model);
        work.write_ids("ids.jsonl", &[30]);
        work.convert("source out --scheme fp8-block");
        work.verify("source out --text ids.jsonl");
        work.logits("out --text ids.jsonl").remove("logits.0").unwrap()
    });
    assert_eq!(largest_difference(&without, &with), 0.0);
}

#[test]
fn llama4s_queries_and_keys_stay_unquantized_since_engines_reorder_them() {
    let work = Work::with(&Model::of("llama4"));
    let report = work.convert("source out --scheme fp8-channel");
    assert!(report["fallbacks"].to_string().contains("reorder") && statuses(&report).starts_with("loads loads"));
    let out = work.load("out");
    let is_quantized = |module| out.is_quantized(&format!("language_model.model.layers.0.self_attn.{module}"));
    assert_eq!(["q_proj", "k_proj", "o_proj"].map(is_quantized), [false, false, true]);
}

#[test]
fn kimi_converts_under_the_names_that_transformers_saves() {
    let published = Model::of("kimi_k25");
    let mut saved = published.clone();
    saved.rename("model.layers.", "model.blocks.");
    saved.rename("vision_tower.patch_embed.proj", "vision_tower.encoder.patch_embed.proj");
    let out = Work::with(&saved).converted("--scheme bf16");
    assert!(out.tensors == published.tensors);
    let classes = [&out.config, &out.config["text_config"]].map(|config| &config["architectures"][0]);
    assert_eq!(json!(classes), json!(["KimiK25ForConditionalGeneration", "DeepseekV3ForCausalLM"]));
}

#[test]
fn nemotrons_groups_are_stated_under_sglangs_key_too_and_must_divide_among_ranks() {
    let work = Work::with(&Model::of("nemotron_h"));
    assert_eq!(work.converted("--scheme fp8-channel").config["mamba_n_groups"], 2);
    work.write_ids("ids.jsonl", &[30]);
    work.verify("source out --text ids.jsonl");
    work.refuses("--scheme fp8-channel --tp 4", &["2 groups of Mamba heads"]);
}

/// The parameters are those of transformers' own modules.
#[test]
fn published_models_have_their_known_sizes() {
    let gemma_4_31b = json!({
        "model_type": "gemma4_text", "hidden_size": 5376, "num_hidden_layers": 60, "num_attention_heads": 32,
        "num_key_value_heads": 16, "num_global_key_value_heads": 4, "attention_k_eq_v": true, "sliding_window": 1024,
        "intermediate_size": 21_504, "vocab_size": 262_144, "hidden_size_per_layer_input": 0,
    });
    let llama_4_scout = json!({
        "model_type": "llama4_text", "hidden_size": 5120, "num_hidden_layers": 48, "num_attention_heads": 40,
        "num_key_value_heads": 8, "num_local_experts": 16, "intermediate_size": 8192, "vocab_size": 202_048,
    });
    let nemotron_3_nano = json!({
        "model_type": "nemotron_h", "hidden_size": 2688, "num_attention_heads": 32, "num_key_value_heads": 2,
        "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME", "mamba_num_heads": 64,
        "n_routed_experts": 128, "num_experts_per_tok": 6, "moe_intermediate_size": 1856, "vocab_size": 131_072,
        "moe_shared_expert_intermediate_size": 3712,
    });
    for (config, figures) in [
        (gemma_4_31b, [30_697_345_280, 30_697_345_280, 11_576_279_040]),
        (llama_4_scout, [107_769_861_120, 17_172_894_720, 7_650_410_496]),
        (nemotron_3_nano, [31_577_937_344, 3_580_073_408, 805_306_368]),
    ] {
        let report = sized(config, "--context 128K");
        assert_eq!(["total_params", "active_params", "kv_bytes_per_request"].map(|key| count(&report[key])), figures);
    }
}
