//! The other names under which loaders look a module up in a config. A missing name makes a loader take a BF16 layer
//! for a quantized one, without an error. A spare name does no harm.

use narrowcast_arch::{Architecture, Role, Site, renamed};

use crate::Engine;
use crate::outline::Outline;
use crate::rules::DraftName;

impl Outline<'_> {
    /// A module's name in the checkpoint, then its names in the loaders.
    pub fn names_of(&self, module: &str, role: Role, site: Site) -> Vec<String> {
        let mut names = vec![module.to_owned()];
        let mut also = |replacements: &[(&str, &str)]| {
            let new: Vec<_> =
                names.iter().map(|name| renamed(name, replacements)).filter(|name| !names.contains(name)).collect();
            names.extend(new);
        };
        // Some of SGLang's classes leave the root out of every name, and some rename the entries that have it.
        if !Engine::Sglang.knows(self.model)
            && ["model.layers.", "model.language_model."].iter().any(|root| module.starts_with(root))
        {
            also(&[("model.", "")]);
        }
        if self.model.architecture.as_ref().is_some_and(Architecture::has_bare_names) {
            also(&[("layers.", "model.layers.")]);
        }
        // Engines look up all three parts of the fused layer, even those that are not stored.
        match (role, self.attention(site.layer)) {
            (Role::Key, Some(attention)) if attention.keys_are_values => also(&[(".k_proj", ".v_proj")]),
            (Role::Query, Some(attention)) if attention.takes_keys() => {
                also(&[(".q_proj", ".k_proj")]);
                also(&[(".q_proj", ".v_proj")]);
            }
            _ => {}
        }
        for class in Engine::ALL.map(|engine| engine.class(self.model.family)) {
            // Loaders ask about a layer's first expert alone.
            if site.expert.unwrap_or(0) == 0 {
                class.names_written.iter().for_each(|renaming| also(renaming));
            }
            match class.draft_name {
                DraftName::Decoder if site.draft => {
                    also(&[(&format!("model.layers.{}.", site.layer.unwrap_or_default()), "model.decoder.")]);
                }
                DraftName::AfterLastLayer if site.draft => {
                    also(&[("mtp.0.", &format!("model.layers.{}.", site.layer.unwrap_or_default()))]);
                }
                DraftName::FirstLayer
                    if site.draft && module.contains(".self_attn.") && self.find(Some(0), role).is_none() =>
                {
                    also(&[("mtp.layers.0.", "model.layers.0.")]);
                }
                _ => {}
            }
        }
        names
    }

    /// The engines' names for the layer that a module is fused into. Only one part of that layer gives them.
    pub fn fused_names_of(&self, module: &str, role: Role) -> Vec<String> {
        let group = self.model.fusion_group(role).filter(|group| group.marker == role || module.ends_with(".k_proj"));
        group.into_iter().flat_map(|group| group.fused_names(module)).collect()
    }
}

/// `model.layers.3.mlp.experts`, for any module of those experts.
pub fn experts_module(module: &str) -> Option<&str> {
    module.find(".experts.").map(|start| &module[..start + ".experts".len()])
}
