//! Configs for models of random weights, on which a device is checked and timed.

use serde_json::{Value, json};

use crate::{Architecture, Config, Family};

/// The vocabulary of each of them.
pub const VOCABULARY: usize = 512;

/// One layer of each of some published models.
pub fn benchmarks() -> [(&'static str, Value); 5] {
    let deepseek = json!({
        "n_routed_experts": 256, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4, "first_k_dense_replace": 0,
        "moe_intermediate_size": 2048, "n_shared_experts": 1, "q_lora_rank": 1536, "kv_lora_rank": 512,
        "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "num_nextn_predict_layers": 0,
    });
    [
        (
            "qwen3-30b-a3b",
            layer(
                "qwen3_moe",
                2048,
                [32, 4, 128],
                json!({"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}),
            ),
        ),
        (
            "qwen3-235b-a22b",
            layer(
                "qwen3_moe",
                4096,
                [64, 4, 128],
                json!({"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1536}),
            ),
        ),
        ("deepseek-v3", layer("deepseek_v3", 7168, [128, 128, 64], deepseek)),
        ("llama-3-8b", layer("llama", 4096, [32, 8, 128], json!({"intermediate_size": 14336}))),
        ("smollm2-135m", layer("llama", 576, [9, 3, 64], json!({"intermediate_size": 1536}))),
    ]
}

/// One layer with a few experts.
pub fn small_mixture() -> Value {
    layer(
        "mixtral",
        256,
        [4, 2, 64],
        json!({"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 128}),
    )
}

/// Between them, every mixer of the decoder but the indexer, whose near ties two devices may break differently.
pub fn small_families() -> [Value; 5] {
    let hybrid = json!({
        "num_hidden_layers": 2, "full_attention_interval": 2, "num_experts": 4, "num_experts_per_tok": 2,
        "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32, "linear_num_key_heads": 1,
        "linear_num_value_heads": 2, "linear_key_head_dim": 32, "linear_value_head_dim": 32,
    });
    let latent = json!({
        "n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 0,
        "moe_intermediate_size": 32, "n_shared_experts": 1, "q_lora_rank": 32, "kv_lora_rank": 32,
        "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 32, "num_nextn_predict_layers": 0,
    });
    let compressed = json!({
        "compress_ratios": [128], "compress_rates": {"heavily_compressed_attention": 4}, "sliding_window": 9, "q_lora_rank": 32,
        "o_groups": 2, "o_lora_rank": 32, "qk_rope_head_dim": 16, "n_routed_experts": 4, "num_experts_per_tok": 2,
        "num_hash_layers": 0, "moe_intermediate_size": 32, "num_nextn_predict_layers": 0,
    });
    let state_space = json!({
        "hybrid_override_pattern": "M-", "mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 16,
    });
    [
        layer("deepseek_v4", 64, [2, 1, 32], compressed),
        layer("nemotron_h", 64, [2, 1, 32], state_space),
        layer("qwen3_next", 64, [2, 1, 32], hybrid),
        layer("deepseek_v3", 64, [2, 2, 16], latent),
        layer("gemma2", 64, [2, 1, 32], json!({"num_hidden_layers": 2, "sliding_window": 9})),
    ]
}

/// The layers of one of these configs.
pub fn architecture(config: &Value) -> Architecture {
    let read = || Family::named(config["model_type"].as_str()?)?.architecture(Config(config.as_object()?)).ok();
    read().expect("our own configs are valid")
}

fn layer(family: &str, hidden: usize, [heads, kv_heads, head_size]: [usize; 3], own: Value) -> Value {
    let mut config = json!({
        "model_type": family, "vocab_size": VOCABULARY, "num_hidden_layers": 1, "hidden_size": hidden,
        "intermediate_size": hidden, "num_attention_heads": heads, "num_key_value_heads": kv_heads,
        "head_dim": head_size, "tie_word_embeddings": false,
    });
    own.as_object().into_iter().flatten().for_each(|(key, value)| config[key] = value.clone());
    config
}
