//! How each loader matches a config's lists against the names that it gives a layer.

use std::collections::HashSet;

use fancy_regex::Regex;
use narrowcast_arch::{Family, Role};
use narrowcast_weights::{Model, Weight};
use serde_json::Value;

use crate::Engine;
use crate::spelling::{experts_module, fused_names};

/// What a plain entry must be, of a layer's name.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Match {
    Whole,
    /// Its last dotted components.
    Suffix,
    /// Any run of its dotted components, with or without `model.`.
    Run,
}

/// An ignore list, or a group's targets.
pub(super) struct Entries {
    rule: Match,
    plain: HashSet<String>,
    patterns: Vec<Regex>,
    /// The experts' modules that some entry lies in.
    experts: HashSet<String>,
}

impl Entries {
    /// `pattern` gives the regular expression that an entry stands for, if any.
    pub fn new(list: Option<&Value>, rule: Match, pattern: impl Fn(&str) -> Option<String>) -> Result<Self, String> {
        let mut entries = Self { rule, plain: HashSet::new(), patterns: Vec::new(), experts: HashSet::new() };
        for entry in list.and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str) {
            if let Some(pattern) = pattern(entry) {
                let invalid = |_| format!("{entry:?} is not a regular expression. Correct it");
                entries.patterns.push(Regex::new(&format!("^(?:{pattern})")).map_err(invalid)?);
            }
            let bare = entry.strip_prefix("model.").unwrap_or(entry).trim_end_matches('.');
            for name in
                if rule == Match::Run { vec![bare.to_owned(), format!("model.{bare}")] } else { vec![entry.to_owned()] }
            {
                entries.experts.extend(experts_module(&format!("{name}.")).map(str::to_owned));
                entries.plain.insert(name);
            }
        }
        Ok(entries)
    }

    pub fn matches(&self, name: &str) -> bool {
        let dots = || name.match_indices('.').map(|(dot, _)| dot);
        let starts = [0].into_iter().chain(dots().map(|dot| dot + 1).filter(|_| self.rule != Match::Whole));
        let mut runs = starts.flat_map(|start| {
            let ends = dots().filter(move |&dot| dot > start && self.rule == Match::Run).chain([name.len()]);
            ends.map(move |end| &name[start..end])
        });
        runs.any(|run| self.plain.contains(run))
            || self.patterns.iter().any(|pattern| pattern.is_match(name).unwrap_or(false))
    }

    /// In the native spelling, an entry for any one expert stands for its whole layer.
    pub fn matches_experts(&self, module: &str) -> bool {
        self.experts.contains(module) || self.matches(module)
    }
}

/// What a loader calls a layer.
pub(super) struct Names {
    /// Its name, and those in a config that the loader turns into it.
    pub own: Vec<String>,
    /// The names of the layer that it is fused into.
    pub fused: Vec<String>,
}

impl Names {
    pub fn of(model: &Model, weight: &Weight, engine: Engine) -> Self {
        let (module, role) = (weight.spec.module(), weight.spec.role);
        let renamed = |renames: &[(&str, &str)]| {
            renames.iter().fold(module.to_owned(), |name, (from, to)| name.replacen(from, to, 1))
        };
        let mut own = match (model.family(), engine) {
            (Some(Family::Mixtral), Engine::Sglang) => {
                vec![renamed(&[
                    ("model.layers.", "layers."),
                    (".w1", ".gate_proj"),
                    (".w3", ".up_proj"),
                    (".w2", ".down_proj"),
                ])]
            }
            (Some(Family::Mixtral), Engine::Transformers) => {
                vec![module.to_owned(), renamed(&[(".block_sparse_moe.", ".mlp.")])]
            }
            (Some(Family::Gemma3Multimodal), Engine::Sglang) => {
                vec![renamed(&[(".self_attn.out_proj", ".self_attn.proj")])]
            }
            (Some(Family::Gemma3Multimodal), _) => vec![
                module.to_owned(),
                renamed(&[
                    ("language_model.model.", "model.language_model."),
                    ("vision_tower.", "model.vision_tower."),
                ]),
                renamed(&[("vision_tower.vision_model.", "model.vision_tower.")]),
                renamed(&[("vision_tower.vision_model.", "vision_tower.")]),
            ],
            _ => vec![module.to_owned()],
        };
        own.dedup();
        let is_attention = ["q_proj", "k_proj", "v_proj"].iter().any(|leaf| module.ends_with(leaf));
        let leader = if is_attention && !is_latent_query(model, role) { Role::Key } else { role.fusion_leader() };
        let fused =
            own.iter().flat_map(|name| fused_names(name, leader)).filter(|_| engine != Engine::Transformers).collect();
        Self { own, fused }
    }

    pub fn all(&self) -> impl Iterator<Item = &str> {
        self.own.iter().chain(&self.fused).map(String::as_str)
    }
}

/// Latent attention has no key or value projection that its query could be fused with.
pub(super) fn is_latent_query(model: &Model, role: Role) -> bool {
    role == Role::Query && model.family().is_some_and(Family::is_deepseek)
}
