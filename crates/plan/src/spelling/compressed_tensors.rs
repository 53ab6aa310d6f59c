//! The `quantization_config` of the compressed-tensors spelling.

use std::collections::{BTreeMap, BTreeSet};

use narrowcast_codec::{FP8_BLOCK, Format, MX_GROUP};
use serde_json::{Map, Value, json};

use super::aliases;
use super::config::experts_module;
use crate::profile::{Linear, Profile};

pub(super) fn section(profile: &Profile, mut ignore: Vec<String>, kv_scales: bool) -> Value {
    // One group targets the class `Linear`, and goes last. SGLang reads the block size from it alone.
    let mut formats = profile.formats();
    // transformers takes the first group that mentions experts for the routed ones.
    formats.sort_by_key(|&format| (format == Format::Fp8Block, !profile.experts_use(format)));

    let mut groups = Map::new();
    for (index, &format) in formats.iter().enumerate() {
        let targets = if index + 1 == formats.len() { vec!["Linear".to_owned()] } else { patterns(profile, format) };
        groups.insert(format!("group_{index}"), group(format, targets));
    }
    if profile.architecture.is_none() {
        // Engines rename the modules inside a tower, and its own name is all that can be relied on.
        let towers: BTreeSet<_> =
            ignore.iter().filter_map(|module| narrowcast_arch::tower(module)).map(regex::escape).collect();
        ignore.extend(towers.into_iter().map(|tower| format!(r"re:(.*\.)?{tower}\..*")));
    }
    json!({
        "quant_method": "compressed-tensors",
        "format": if let [only] = formats[..] { packing(only) } else { "mixed-precision" },
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": ignore,
        "kv_cache_scheme": kv_scales.then(|| arguments(8, false, json!({"strategy": "tensor"}))),
    })
}

fn packing(format: Format) -> &'static str {
    if format == Format::Mxfp4 { "mxfp4-pack-quantized" } else { "float-quantized" }
}

fn arguments(bits: u8, dynamic: bool, mut strategy: Value) -> Value {
    let mut all = json!({"num_bits": bits, "type": "float", "symmetric": true, "dynamic": dynamic});
    if let (Some(all), Some(strategy)) = (all.as_object_mut(), strategy.as_object_mut()) {
        all.append(strategy);
    }
    all
}

fn group(format: Format, targets: Vec<String>) -> Value {
    let (weights, activations) = match format {
        Format::Fp8Block => (
            arguments(8, false, json!({"strategy": "block", "block_structure": [FP8_BLOCK, FP8_BLOCK]})),
            arguments(8, true, json!({"strategy": "group", "group_size": FP8_BLOCK})),
        ),
        Format::Fp8Channel => {
            (arguments(8, false, json!({"strategy": "channel"})), arguments(8, true, json!({"strategy": "token"})))
        }
        Format::Mxfp4 => (
            arguments(4, false, json!({"strategy": "group", "group_size": MX_GROUP, "scale_dtype": "torch.uint8"})),
            Value::Null,
        ),
    };
    json!({"targets": targets, "format": packing(format), "weights": weights, "input_activations": activations})
}

/// Regular expressions for the layers of one format, under the names of every loader.
fn patterns(profile: &Profile, format: Format) -> Vec<String> {
    // For each module within a layer: the layers where it has this format, and whether it has another anywhere.
    let mut modules: BTreeMap<String, (BTreeSet<String>, bool)> = BTreeMap::new();
    for linear in profile.linears.iter().filter(|linear| linear.format.is_some()) {
        for name in aliases::names(profile, linear.module, linear.role, linear.site) {
            let (layer, module) = split_at_layer(&name);
            for pattern in module_patterns(linear, module) {
                let (layers, contested) = modules.entry(pattern).or_default();
                if linear.format == Some(format) {
                    layers.insert(regex::escape(layer));
                } else {
                    *contested = true;
                }
            }
        }
    }
    let used = modules.into_iter().filter(|(_, (layers, _))| !layers.is_empty());
    let patterns = used.map(|(module, (layers, contested))| match contested {
        true => format!("re:.*({}){module}", Vec::from_iter(layers).join("|")),
        false => format!("re:.*{module}"),
    });
    patterns.collect()
}

/// Cuts a name after its layer: `model.layers.3` and `.mlp.up_proj`.
fn split_at_layer(name: &str) -> (&str, &str) {
    let mut ends = name.match_indices('.').map(|(dot, _)| dot);
    let end = ends.find(|&dot| {
        name[..dot].rsplit('.').next().is_some_and(|part| part == "decoder" || part.parse::<usize>().is_ok())
    });
    name.split_at(end.unwrap_or(0))
}

fn module_patterns(linear: &Linear, module: &str) -> Vec<String> {
    if let Some(experts) = experts_module(module) {
        return vec![format!(r"{}\..*", regex::escape(experts))];
    }
    // SGLang tries a fused layer's own name, then `Linear`, and only then its parts.
    let names = [module.to_owned()].into_iter().chain(aliases::fused_names(module, linear.role));
    names.map(|name| format!("{}$", regex::escape(&name))).collect()
}
