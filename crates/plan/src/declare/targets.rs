//! The targets of a compressed-tensors group.

use std::collections::{BTreeMap, BTreeSet};

use narrowcast_arch::Role;
use narrowcast_codec::Format;
use narrowcast_engines::{Linear, Outline, experts_module};
use narrowcast_weights::conventions::compressed_tensors::{ConfigGroup, PATTERN_MARK};

/// The layers that one group is for: those of a format that are routed experts, or that are not, or both.
#[derive(Clone, Copy)]
pub(super) struct Selection {
    pub format: Format,
    pub has_experts: bool,
    has_others: bool,
}

impl Selection {
    /// The groups of a format. Its experts have one of their own if they declare other inputs than the rest do.
    pub fn of(outline: &Outline, format: Format) -> Vec<Self> {
        let whole = Self { format, has_experts: true, has_others: true };
        let inputs = |is_for_experts| ConfigGroup::new(0, format, is_for_experts, Vec::new()).inputs;
        if inputs(true) == inputs(false) {
            return vec![whole];
        }
        let halves = [Self { has_others: false, ..whole }, Self { has_experts: false, ..whole }];
        halves.into_iter().filter(|half| outline.linears.iter().any(|linear| half.contains(linear))).collect()
    }

    fn contains(self, linear: &Linear) -> bool {
        linear.format == Some(self.format) && if linear.role.is_routed() { self.has_experts } else { self.has_others }
    }
}

/// Where one module within a layer has the format.
#[derive(Default)]
struct Occurrences {
    layers: BTreeSet<String>,
    has_another_format_elsewhere: bool,
}

/// Regular expressions for the layers of one group, under the names of every loader.
pub(super) fn patterns(outline: &Outline, selection: Selection) -> Vec<String> {
    let mut modules: BTreeMap<String, Occurrences> = BTreeMap::new();
    for linear in outline.linears.iter().filter(|linear| linear.format.is_some() && !linear.role.spans_vocabulary()) {
        for name in outline.names_of(linear.module, linear.role, linear.site) {
            let (layer, module) = split_at_layer(&name);
            for pattern in module_patterns(outline, module, linear.role) {
                let occurrences = modules.entry(pattern).or_default();
                if selection.contains(linear) {
                    occurrences.layers.insert(regex::escape(layer));
                } else {
                    occurrences.has_another_format_elsewhere = true;
                }
            }
        }
    }
    modules.retain(|_, occurrences| !occurrences.layers.is_empty());
    let pattern = |(module, occurrences): (String, Occurrences)| {
        if occurrences.has_another_format_elsewhere {
            format!("{PATTERN_MARK}.*({}){module}", Vec::from_iter(occurrences.layers).join("|"))
        } else {
            format!("{PATTERN_MARK}.*{module}")
        }
    };
    modules.into_iter().map(pattern).collect()
}

/// Those for the embedding and the head, which engines quantize only where a target names them.
pub(super) fn vocabulary_patterns(outline: &Outline, selection: Selection) -> impl Iterator<Item = String> {
    let selected =
        outline.linears.iter().filter(move |linear| linear.role.spans_vocabulary() && selection.contains(linear));
    selected.map(|linear| {
        // Loaders move both about, and some give them the usual names.
        let usual = if linear.role == Role::Head { "lm_head" } else { "embed_tokens" };
        let names = BTreeSet::from([usual, linear.module.rsplit('.').next().unwrap_or(usual)]);
        format!(r"{PATTERN_MARK}(.*\.)?({})$", Vec::from_iter(names).join("|"))
    })
}

/// Cuts a name after its layer: `model.layers.3` and `.mlp.up_proj`.
fn split_at_layer(name: &str) -> (&str, &str) {
    let names_a_layer = |part: &str| part == "decoder" || part.parse::<usize>().is_ok();
    let mut dots = name.match_indices('.').map(|(dot, _)| dot);
    let end = dots.find(|&dot| name[..dot].rsplit('.').next().is_some_and(names_a_layer));
    name.split_at(end.unwrap_or(0))
}

fn module_patterns(outline: &Outline, module: &str, role: Role) -> Vec<String> {
    if let Some(experts) = experts_module(module) {
        return vec![format!(r"{}\..*", regex::escape(experts))];
    }
    // SGLang tries a fused layer's own name, then `Linear`, and only then its parts.
    let names = [module.to_owned()].into_iter().chain(outline.fused_names_of(module, role));
    names.map(|name| format!("{}$", regex::escape(&name))).collect()
}
