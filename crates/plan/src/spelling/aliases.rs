//! The other names under which loaders look a module up in a config. A missing name makes a loader
//! take a BF16 layer for a quantized one, without an error; a spare name does no harm.

use narrowcast_arch::{Family, Role, Site};

use crate::profile::Profile;

/// A module's name in the checkpoint, then its names in the loaders.
pub(super) fn names(profile: &Profile, module: &str, role: Role, site: Site) -> Vec<String> {
    let mut names = vec![module.to_owned()];
    let mut also = |renames: &[(&str, &str)]| {
        let renamed =
            names.iter().map(|name| renames.iter().fold(name.clone(), |name, (from, to)| name.replacen(from, to, 1)));
        let new: Vec<_> = renamed.filter(|name| !names.contains(name)).collect();
        names.extend(new);
    };
    match profile.family() {
        Some(Family::Mixtral) if site.expert.unwrap_or(0) == 0 => {
            // SGLang probes the first expert under these names, whatever the family.
            also(&[(".w1", ".gate_proj"), (".w3", ".up_proj"), (".w2", ".down_proj")]);
            // SGLang's Mixtral also leaves the root out of every name, and transformers renames the block.
            also(&[("model.layers.", "layers.")]);
            also(&[(".block_sparse_moe.", ".mlp.")]);
        }
        None if module.starts_with("model.layers.") => also(&[("model.layers.", "layers.")]),
        Some(Family::Gemma3Multimodal) => {
            // SGLang's name, then transformers'.
            also(&[(".self_attn.out_proj", ".self_attn.proj")]);
            also(&[
                ("language_model.model.", "model.language_model."),
                ("vision_tower.vision_model.", "model.vision_tower."),
            ]);
        }
        // SGLang builds a draft layer under a name of its own.
        Some(family) if family.is_deepseek() && site.draft => {
            also(&[(&format!("model.layers.{}.", site.layer.unwrap_or_default()), "model.decoder.")]);
        }
        Some(Family::Qwen3Next)
            if site.draft && module.contains(".self_attn.") && profile.find(Some(0), role).is_none() =>
        {
            also(&[("mtp.layers.0.", "model.layers.0.")]);
        }
        _ => {}
    }
    names
}

/// The engines' names for the layer that a module is fused into, if it leads one.
pub(crate) fn fused_names(module: &str, role: Role) -> impl Iterator<Item = String> {
    let leaves: &[&str] = match role {
        Role::Key => &["qkv_proj"],
        Role::MlpGate | Role::SharedGate => &["gate_up_proj"],
        Role::QueryLatent => &["fused_qkv_a_proj", "fused_qkv_a_proj_with_mqa"],
        _ => &[],
    };
    let parent = module.rsplit_once('.').map_or("", |(parent, _)| parent);
    leaves.iter().map(move |leaf| format!("{parent}.{leaf}"))
}
