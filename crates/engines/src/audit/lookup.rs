//! How a loader matches a config's lists against the names that it gives a layer.

use std::collections::HashSet;

use fancy_regex::Regex;
use narrowcast_arch::{FusionGroup, Role, renamed};
use narrowcast_weights::{Model, Weight};

use crate::Engine;
use crate::names::experts_module;
use crate::rules::Matching;

/// An ignore list, or a group's targets.
pub(super) struct Entries {
    matching: Matching,
    plain: HashSet<String>,
    patterns: Vec<Regex>,
    /// The experts' modules that some entry lies in.
    experts: HashSet<String>,
}

impl Entries {
    /// `pattern` gives the regular expression that an entry stands for, if any.
    pub fn new(list: &[String], matching: Matching, pattern: impl Fn(&str) -> Option<String>) -> Result<Self, String> {
        let mut entries = Self { matching, plain: HashSet::new(), patterns: Vec::new(), experts: HashSet::new() };
        for entry in list {
            if let Some(pattern) = pattern(entry) {
                let invalid = |_| format!("{entry:?} is not a regular expression. Correct it");
                entries.patterns.push(Regex::new(&format!("^(?:{pattern})")).map_err(invalid)?);
            }
            let bare = entry.strip_prefix("model.").unwrap_or(entry).trim_end_matches('.');
            let names = if matching == Matching::Run {
                vec![bare.to_owned(), format!("model.{bare}")]
            } else {
                vec![entry.clone()]
            };
            for name in names {
                entries.experts.extend(experts_module(&format!("{name}.")).map(str::to_owned));
                entries.plain.insert(name);
            }
        }
        Ok(entries)
    }

    pub fn matches(&self, name: &str) -> bool {
        let dots = || name.match_indices('.').map(|(dot, _)| dot);
        let starts = [0].into_iter().chain(dots().map(|dot| dot + 1).filter(|_| self.matching != Matching::Whole));
        let mut runs = starts.flat_map(|start| {
            let ends = dots().filter(move |&dot| dot > start && self.matching == Matching::Run).chain([name.len()]);
            ends.map(move |end| &name[start..end])
        });
        runs.any(|run| self.plain.contains(run))
            || self.patterns.iter().any(|pattern| pattern.is_match(name).unwrap_or(false))
    }

    /// In native FP8, an entry for any one expert stands for its whole layer.
    pub fn matches_experts(&self, module: &str) -> bool {
        self.experts.contains(module) || self.matches(module)
    }
}

/// What a loader calls a layer.
pub(super) struct LayerNames {
    /// Its name, and those in a config that the loader turns into it.
    pub own: Vec<String>,
    /// The names of the layer that it is fused into.
    fused: Vec<String>,
}

impl LayerNames {
    pub fn of(model: &Model, weight: &Weight, engine: Engine) -> Self {
        let module = weight.spec.module();
        let renamings = engine.class(model.family).names_read;
        let mut own: Vec<_> = renamings.iter().map(|renaming| renamed(module, renaming)).collect();
        if engine.is_server() && model.architecture.as_ref().is_some_and(|known| known.has_bare_names()) {
            own = own.iter().map(|name| format!("model.{name}")).collect();
        }
        own.dedup();

        // A tower's layers all have one role, so only their names tell which are fused.
        let group = match (weight.spec.role, module.rsplit('.').next()) {
            (Role::Vision, Some("q_proj" | "k_proj" | "v_proj")) => Some(&FusionGroup::QKV),
            (Role::Vision, Some("gate_proj" | "up_proj")) => Some(&FusionGroup::GATE_UP),
            (role, _) => model.fusion_group(role),
        };
        let fused = match group {
            Some(group) if engine.is_server() => own.iter().flat_map(|name| group.fused_names(name)).collect(),
            _ => Vec::new(),
        };
        Self { own, fused }
    }

    pub fn all(&self) -> impl Iterator<Item = &str> {
        self.own.iter().chain(&self.fused).map(String::as_str)
    }
}
