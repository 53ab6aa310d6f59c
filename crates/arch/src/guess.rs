//! Roles for the tensors of an unknown architecture, from the names that transformers' models share.
//!
//! A guess errs toward [`Role::Other`], which is never quantized.

use crate::{Role, Site};

const TOWERS: [&str; 9] = ["vision", "visual", "vit", "image", "audio", "speech", "projector", "encoder", "resampler"];

/// The part of a name that marks it as belonging to a vision or audio tower, or to its projector.
pub fn tower(name: &str) -> Option<&str> {
    name.split('.').find(|part| part.split('_').any(|word| TOWERS.contains(&word)))
}

/// The role and site that a name suggests, in a model with `layers` decoder layers.
pub fn guess_role(name: &str, layers: Option<usize>) -> (Role, Site) {
    let parts: Vec<&str> = name.split('.').collect();
    if tower(name).is_some() {
        return (Role::Vision, Site::default());
    }
    let number_after =
        |words: &[&str]| parts.windows(2).find_map(|pair| words.contains(&pair[0]).then(|| pair[1].parse().ok())?);
    let own_prefix = parts.contains(&"mtp");
    let layer = number_after(&["layers", "h", "blocks"]).map(|layer: usize| match layers {
        Some(layers) if own_prefix => layer.saturating_add(layers),
        _ => layer,
    });
    let draft = own_prefix || layer.zip(layers).is_some_and(|(layer, layers)| layer >= layers);
    let site = Site { layer, expert: number_after(&["experts"]), draft };

    let (leaf, parents) = match parts.as_slice() {
        [parents @ .., module, "weight" | "bias"] => (*module, parents),
        [parents @ .., leaf] => (*leaf, parents),
        [] => return (Role::Other, site),
    };
    let role = match leaf {
        "k_scale" | "v_scale" => Role::KvScale,
        "embed_tokens" | "embed_in" | "wte" | "word_embeddings" | "tok_embeddings" => Role::Embedding,
        "lm_head" | "embed_out" => Role::Head,
        _ if leaf.contains("norm") || leaf.starts_with("ln_") => Role::Norm,
        "gate" | "router" => Role::Router,
        "eh_proj" => Role::MtpProjection,
        _ if layer.is_some() => linear_role(leaf, parents, site).unwrap_or(Role::Other),
        _ => Role::Other,
    };
    (role, site)
}

fn linear_role(leaf: &str, parents: &[&str], site: Site) -> Option<Role> {
    let parent = *parents.last()?;
    if matches!(parent, "self_attn" | "attention" | "attn" | "self_attention") {
        return Some(match leaf {
            "q_proj" | "q_b_proj" | "qkv_proj" | "query_key_value" | "wqkv" => Role::Query,
            "k_proj" => Role::Key,
            "v_proj" => Role::Value,
            "o_proj" | "out_proj" | "dense" | "wo" => Role::AttentionOutput,
            "q_a_proj" => Role::QueryLatent,
            "kv_a_proj_with_mqa" => Role::KvLatent,
            "kv_b_proj" => Role::KvExpand,
            _ => return None,
        });
    }
    let [gate, up, down] = match parent {
        _ if site.expert.is_some() => [Role::ExpertGate, Role::ExpertUp, Role::ExpertDown],
        "shared_expert" | "shared_experts" => [Role::SharedGate, Role::SharedUp, Role::SharedDown],
        "mlp" | "feed_forward" => [Role::MlpGate, Role::MlpUp, Role::MlpDown],
        _ => return None,
    };
    match leaf {
        "gate_proj" | "w1" => Some(gate),
        "up_proj" | "w3" | "gate_up_proj" | "fc1" | "dense_h_to_4h" => Some(up),
        "down_proj" | "w2" | "fc2" | "dense_4h_to_h" => Some(down),
        _ => None,
    }
}
