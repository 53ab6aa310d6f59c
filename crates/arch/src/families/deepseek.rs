//! DeepSeek-V3, R1, V3.2 and Kimi K2.

use super::{layer_count, skeleton, with_experts};
use crate::{Architecture, Config, Error, Experts, Family, Latent};

pub(super) fn parse(family: Family, config: Config) -> Result<Architecture, Error> {
    let mut base = skeleton(family, config, None)?;
    // A re-saved config's `head_dim` is the rotary width.
    base.attention.head_size = config.size_or("v_head_dim", 128)?;
    base.attention.kv_heads = base.attention.heads;
    let indexer = [config.size_or("index_n_heads", 64)?, config.size_or("index_head_dim", 128)?];
    base.attention.latent = Some(Latent {
        // Null means no query latent, and only absence means the default.
        query_rank: if config.0.contains_key("q_lora_rank") {
            config.optional_size("q_lora_rank")?
        } else {
            Some(1536)
        },
        kv_rank: config.size_or("kv_lora_rank", 512)?,
        plain_size: config.size_or("qk_nope_head_dim", 128)?,
        rotary_size: config.size_or("qk_rope_head_dim", 64)?,
        indexer: (family == Family::DeepSeekV32).then_some(indexer),
    });
    let drafts = config.count("num_nextn_predict_layers")?.unwrap_or(0);
    base.draft_layers = layer_count("num_nextn_predict_layers", drafts)?;

    let (first, step) = (config.count("first_k_dense_replace")?.unwrap_or(3), config.size_or("moe_layer_freq", 1)?);
    let listed = config.per_layer("mlp_layer_types", base.layers, "sparse", "dense")?;
    let width = config.size("moe_intermediate_size")?;
    let shared = config.count("n_shared_experts")?.unwrap_or(usize::from(!config.0.contains_key("n_shared_experts")));
    let experts = Experts {
        layers: listed.unwrap_or_else(|| (0..base.layers).map(|layer| layer >= first && layer % step == 0).collect()),
        count: config.size_among(&["n_routed_experts", "num_local_experts", "num_experts"])?,
        width,
        shared_width: (shared > 0).then_some(shared * width),
    };
    with_experts(base, config, experts)
}
