//! The output's `config.json`.

mod targets;

use std::collections::{BTreeSet, HashSet};

use narrowcast_arch::Role;
use narrowcast_codec::Format;
use narrowcast_engines::{Engine, Outline, experts_module, has_nameless_head, keys_to_add, renames_tower};
use narrowcast_weights::conventions::compressed_tensors::{
    CompressedTensorsConfig, ConfigGroup, EVERY_LINEAR, KvCache, PATTERN_MARK,
};
use narrowcast_weights::conventions::deepseek_v4;
use narrowcast_weights::conventions::native_fp8::{Mxfp4ExpertsFlag, NativeFp8Config};
use narrowcast_weights::conventions::native_mxfp4::NativeMxfp4Config;
use narrowcast_weights::{Convention, Model, QuantizationConfig};
use serde_json::{Map, Value};

use self::targets::Selection;
use crate::Notes;

/// The source's config, with its own account of quantization replaced by ours.
pub(crate) fn output_config(outline: &Outline, notes: &mut Notes) -> Map<String, Value> {
    let mut config = outline.model.checkpoint.config.clone();
    QuantizationConfig::remove_from(&mut config);
    add_needed_keys(outline.model, &mut config, notes);
    let declared = match outline.convention {
        Convention::Unquantized => return config,
        Convention::NativeFp8 | Convention::DeepseekV4 { .. } => native_fp8(outline, None),
        Convention::NativeFp8WithMxfp4Experts => native_fp8(outline, Some(Mxfp4ExpertsFlag::RoutedExpertsQuantMethod)),
        Convention::NativeMxfp4 => native_mxfp4(outline),
        Convention::CompressedTensors => compressed_tensors(outline),
    };
    if outline.model.has_deepseek_v4_names() {
        deepseek_v4::declare_experts(&mut config, outline.experts_use(Format::Mxfp4));
    }
    declared.write_to(&mut config);
    config
}

/// Gives a config what a server needs and transformers does not.
pub(crate) fn add_needed_keys(model: &Model, config: &mut Map<String, Value>, notes: &mut Notes) {
    for (key, value, engine) in keys_to_add(model) {
        notes.warnings.push(format!("config.json gains `{key}: {value}`, which {engine} needs"));
        match config.get_mut("text_config").filter(|_| key != "architectures") {
            Some(Value::Object(text_config)) => {
                text_config.insert(key.trim_start_matches("text_config.").into(), value)
            }
            _ => config.insert(key.into(), value),
        };
    }
}

fn native_fp8(outline: &Outline, mxfp4_experts: Option<Mxfp4ExpertsFlag>) -> QuantizationConfig {
    let has_powers_of_two = !outline.has_float_block_scales;
    let mut ignored = unquantized_modules(outline);
    if renames_tower(outline.model.family) {
        ignored.extend(towers_among(&ignored));
    }
    QuantizationConfig::NativeFp8(NativeFp8Config::new(ignored, has_powers_of_two, mxfp4_experts))
}

fn native_mxfp4(outline: &Outline) -> QuantizationConfig {
    let published = outline.model.family.and_then(|family| family.native_mxfp4_ignore_list).unwrap_or_default();
    let kept = outline.routed().filter(|linear| linear.format.is_none() && linear.role == Role::ExpertDown);
    let modules = published.iter().copied().chain(kept.filter_map(|linear| experts_module(linear.module)));
    QuantizationConfig::NativeMxfp4(NativeMxfp4Config { modules_to_not_convert: modules.map(str::to_owned).collect() })
}

fn compressed_tensors(outline: &Outline) -> QuantizationConfig {
    // The last group targets every linear layer, and SGLang reads the block size from that one alone. transformers takes
    // the first group that mentions experts for the routed ones.
    let mut formats = outline.formats_used();
    formats.sort_by_key(|&format| (format == Format::Fp8Block, !outline.experts_use(format)));
    let selections: Vec<_> = formats.into_iter().flat_map(|format| Selection::of(outline, format)).collect();
    let group = |(index, &selection): (usize, &Selection)| {
        let is_last = index + 1 == selections.len();
        let mut targets = if is_last { vec![EVERY_LINEAR.to_owned()] } else { targets::patterns(outline, selection) };
        targets.extend(targets::vocabulary_patterns(outline, selection));
        let group = ConfigGroup::new(index, selection.format, selection.has_experts, targets);
        if outline.has_nvfp4_inputs { group.with_nvfp4_inputs() } else { group }
    };

    let mut ignore = unquantized_modules(outline);
    if !is_checked(outline) || renames_tower(outline.model.family) {
        // Engines rename the modules inside a tower, and its own name is all that can be relied on.
        let towers = towers_among(&ignore);
        ignore.extend(towers.iter().map(|tower| format!(r"{PATTERN_MARK}(.*\.)?{}\..*", regex::escape(tower))));
    }
    if has_nameless_head(outline.model) {
        ignore.push(format!("{PATTERN_MARK}^$"));
    }
    let has_kv_scales = outline.model.weights.iter().any(|weight| weight.spec.role == Role::KvScale);
    QuantizationConfig::CompressedTensors(CompressedTensorsConfig {
        groups: selections.iter().enumerate().map(group).collect(),
        ignore,
        kv_cache: has_kv_scales.then_some(KvCache::Fp8),
    })
}

fn towers_among(modules: &[String]) -> BTreeSet<String> {
    modules.iter().filter_map(|module| narrowcast_arch::tower(module)).map(str::to_owned).collect()
}

/// Whether every engine's names for this model's modules are known.
fn is_checked(outline: &Outline) -> bool {
    Engine::ALL.iter().all(|engine| engine.knows(outline.model))
}

/// Every unquantized linear layer by its full name: vLLM's native path matches nothing less.
fn unquantized_modules(outline: &Outline) -> Vec<String> {
    // Listed even when tied: any list turns off transformers' own exemption of the head.
    let mut modules = Vec::from_iter((!outline.quantizes(Role::Head)).then(|| "lm_head".to_owned()));
    let is_checked = is_checked(outline);
    for (weight, format) in outline.model.weights.iter().zip(&outline.formats) {
        let spec = &weight.spec;
        if format.is_some() || !spec.is_matrix() || spec.role == Role::Embedding {
            continue;
        }
        for name in outline.names_of(spec.module(), spec.role, spec.site) {
            // transformers holds a layer's experts in one module.
            modules.extend(experts_module(&name).filter(|_| spec.site.expert == Some(0)).map(str::to_owned));
            // A class normally finds a fused layer by its parts. Not all draft classes do, and SGLang's classes are not all
            // told of latent attention's.
            if spec.site.draft || spec.role == Role::QueryLatent || !is_checked {
                modules.extend(outline.fused_names_of(&name, spec.role));
            }
            modules.push(name);
        }
    }
    let mut seen = HashSet::new();
    modules.retain(|name| seen.insert(name.clone()));
    modules
}
