//! Gives each weight its format in the output.

use std::collections::{HashMap, HashSet};

use narrowcast_arch::Role;
use narrowcast_codec::{Codec, Format, ScaleRule, ScaleSearch};
use narrowcast_engines::reason_to_leave_unquantized;
use narrowcast_weights::{Model, Weight};

use crate::recipe::select::{Pattern, RuleSelection, role_set};
use crate::{Error, Notes, Recipe, Scales, Scheme, group_size};

/// What becomes of one weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// It is unquantized and stays so, byte for byte.
    Copy,
    /// It already has the format: its codes and the values of its scales carry over.
    CopyCodes(Format),
    /// It is rounded to the format, after decoding if the source had quantized it.
    Encode(Format, ScaleRule),
    /// It is decoded or merged, and rounded to its float type: BF16, if it was quantized.
    Decode,
}

impl Action {
    /// The output's format, if it is quantized.
    pub fn format(self) -> Option<Format> {
        match self {
            Self::CopyCodes(format) | Self::Encode(format, _) => Some(format),
            Self::Copy | Self::Decode => None,
        }
    }

    fn new(weight: &Weight, format: Option<Format>, scales: Option<Scales>) -> Self {
        let Some(format) = format else {
            return if weight.is_quantized() || weight.is_merged() { Self::Decode } else { Self::Copy };
        };
        let scales = scales.filter(|_| follows_scales_option(format));
        if weight.format.and_then(Format::written_equivalent) == Some(format) && scales.is_none() {
            return Self::CopyCodes(format);
        }
        let rule = match scales {
            _ if ScaleSearch::of(format).is_some() => ScaleRule::LeastError,
            Some(Scales::Float) => ScaleRule::Float,
            Some(Scales::Pow2) => ScaleRule::PowerOfTwo,
            // No engine rounds per-row scales again, so they need be powers of two only to hold a source's grid.
            None if format == Format::Fp8Channel && !weight.is_quantized() => ScaleRule::Float,
            None => ScaleRule::PowerOfTwo,
        };
        Self::Encode(format, rule)
    }
}

/// Whether `--scales` has a say in a format's scales.
pub(crate) fn follows_scales_option(format: Format) -> bool {
    match format.codec() {
        Codec::Fp8 => true,
        Codec::Mxfp4 | Codec::Nvfp4 | Codec::Int4 => false,
    }
}

/// One action for each of the model's weights.
pub(crate) fn assign(model: &Model, recipe: &Recipe, notes: &mut Notes) -> Result<Vec<Action>, Error> {
    let mut formats = requested(model, recipe)?;
    let asked_for_any = formats.iter().any(Option::is_some);
    formats.iter_mut().zip(kept(model, recipe)?).filter(|(_, kept)| *kept).for_each(|(format, _)| *format = None);
    let needs_compressed_tensors =
        formats.iter().flatten().any(|format| !matches!(format, Format::Fp8Block | Format::Mxfp4));
    for (weight, format) in model.weights.iter().zip(&mut formats) {
        if let Some(reason) = format.and_then(|format| {
            reason_to_leave_unquantized(model.family, weight.spec.role, format, needs_compressed_tensors)
                .or(unmeasurable(recipe, weight, format))
        }) {
            notes.fall_back(reason, &weight.spec.name);
            *format = None;
        }
    }
    unify_fused(model, &mut formats, notes)?;
    group_size::choose(model, recipe, &mut formats)?;

    if formats.iter().all(Option::is_none) {
        if asked_for_any {
            return Err(Error::Recipe(
                "everything is kept, so nothing would be quantized. Keep less, or use --scheme bf16".into(),
            ));
        }
        if recipe.rules.is_empty() && recipe.scheme != Some(Scheme::Bf16) {
            let name = model.checkpoint.store.name();
            return Err(Error::Refused(format!(
                "{name} has no layer that is known to be safe to quantize. `narrowcast inspect` shows what was recognized"
            )));
        }
    }
    if formats.iter().any(Option::is_some) {
        model.weights.iter().try_for_each(check_expert_is_understood)?;
    }
    let planned = model.weights.iter().zip(formats);
    let mut actions: Vec<_> = planned
        .map(|(weight, format)| check_columns(weight, format).map(|()| Action::new(weight, format, recipe.scales)))
        .collect::<Result<_, _>>()?;
    encode_fused_alike(model, &mut actions);
    Ok(actions)
}

/// Fused NVFP4 matrices share a scale, so none keeps its codes if another is rounded, as after a merge into one of them.
fn encode_fused_alike(model: &Model, actions: &mut [Action]) {
    let encoding = Action::Encode(Format::Nvfp4, ScaleRule::LeastError);
    let encoded = model.weights.iter().zip(&*actions).filter(|(_, action)| **action == encoding);
    let keys: HashSet<_> = encoded.map(|(weight, _)| model.tensor_scale_key(weight)).collect();
    for (weight, action) in model.weights.iter().zip(actions) {
        if *action == Action::CopyCodes(Format::Nvfp4) && keys.contains(&model.tensor_scale_key(weight)) {
            *action = encoding;
        }
    }
}

/// Why calibration would see no input of a matrix that needs a static scale for it.
fn unmeasurable(recipe: &Recipe, Weight { spec, .. }: &Weight, format: Format) -> Option<&'static str> {
    let is_never_run = spec.site.draft || matches!(spec.role, Role::IndexerQuery | Role::IndexerKey | Role::Head);
    (recipe.quantizes_inputs() && format == Format::Nvfp4 && is_never_run).then_some(
        "left unquantized: calibration does not run the head, draft layers or every indexer, so their inputs have no scale",
    )
}

/// What the scheme and the rules say of each weight.
pub(crate) fn requested(model: &Model, recipe: &Recipe) -> Result<Vec<Option<Format>>, Error> {
    let format =
        |scheme: Scheme, weight: &Weight| scheme.format(weight.spec.role).filter(|_| weight.spec.is_quantizable());
    let scheme = match recipe.scheme {
        None if recipe.rules.is_empty() => {
            return Err(Error::Recipe("no scheme was given. Pass --scheme, or set `scheme` in the recipe".into()));
        }
        scheme => scheme.unwrap_or(Scheme::Bf16),
    };
    let mut formats: Vec<_> = model.weights.iter().map(|weight| format(scheme, weight)).collect();
    for (index, rule) in recipe.rules.iter().enumerate() {
        let in_rule = |error| Error::Recipe(format!("rule {} of the recipe: {error}", index + 1));
        let selection = RuleSelection::of_rule(rule, model).map_err(in_rule)?;
        let mut applied = false;
        for (weight, slot) in model.weights.iter().zip(&mut formats).filter(|(weight, _)| selection.contains(weight)) {
            *slot = if weight.spec.spans_vocabulary() {
                rule.scheme.format(weight.spec.role)
            } else {
                format(rule.scheme, weight)
            };
            applied |= slot.is_some() || rule.scheme == Scheme::Bf16;
        }
        if !applied {
            let problem = "it selects nothing that can be quantized. `narrowcast inspect` lists this model's roles";
            return Err(in_rule(Error::Recipe(problem.into())));
        }
    }
    Ok(formats)
}

/// For each weight, whether `--keep` or `--keep-role` selects it.
pub(crate) fn kept(model: &Model, recipe: &Recipe) -> Result<Vec<bool>, Error> {
    let mut kept = vec![false; model.weights.len()];
    let mut keep_where = |flag: &str, value: &str, selects: &dyn Fn(&Weight) -> bool| {
        let selected = model.weights.iter().zip(&mut kept).filter(|(weight, _)| selects(weight));
        match selected.map(|(_, kept)| *kept = true).count() {
            0 => Err(Error::Recipe(format!(
                "{flag} {value:?} matches no tensor. `narrowcast inspect` shows the names and roles"
            ))),
            _ => Ok(()),
        }
    };
    for text in &recipe.keep {
        let pattern = Pattern::new("--keep", text)?;
        keep_where("--keep", text, &|weight| pattern.matches(model, weight))?;
    }
    for word in recipe.keep_roles.iter().flat_map(|words| words.split(',')) {
        let roles = role_set(word)?;
        keep_where("--keep-role", word, &|weight| roles.contains(weight.spec.role, weight.spec.site.draft))?;
    }
    Ok(kept)
}

/// Engines hold q, k and v as one parameter, as they do gate and up, and all of a layer's experts.
fn unify_fused(model: &Model, formats: &mut [Option<Format>], notes: &mut Notes) -> Result<(), Error> {
    let group = |weight: &Weight| model.fusion_key(weight);
    let linears = || model.weights.iter().enumerate().filter(|(_, weight)| weight.spec.is_quantizable());
    let mut agreed = HashMap::new();
    for (index, weight) in linears() {
        let (first, format) = agreed.entry(group(weight)).or_insert((weight, formats[index]));
        match (*format, formats[index]) {
            (Some(one), Some(other)) if one != other => {
                return Err(Error::Recipe(format!(
                    "{} would be {one} and {} would be {other}, but engines fuse them into one parameter. Give both one scheme",
                    first.spec.name, weight.spec.name,
                )));
            }
            (_, None) => *format = None,
            _ => {}
        }
    }
    for (index, weight) in linears() {
        if agreed[&group(weight)].1.is_none() && formats[index].take().is_some() {
            notes.fall_back("left unquantized: engines fuse it with a tensor that is kept", &weight.spec.name);
        }
    }
    Ok(())
}

fn check_columns(weight: &Weight, format: Option<Format>) -> Result<(), Error> {
    let [_, columns] = weight.matrix();
    match format {
        Some(format) if !columns.is_multiple_of(format.column_multiple()) => Err(Error::Refused(format!(
            "{} has {columns} columns, and {} needs a multiple of {}",
            weight.spec.name,
            format.to_string().to_uppercase(),
            format.column_multiple()
        ))),
        _ => Ok(()),
    }
}

/// An engine quantizes a layer's experts as a whole, so none of their matrices can be left behind on a guess.
fn check_expert_is_understood(weight: &Weight) -> Result<(), Error> {
    let spec = &weight.spec;
    let matrix_of_one = spec.site.expert.is_some() && spec.shape.len() == 2;
    let stack =
        spec.shape.len() > 2 && spec.name.split('.').any(|part| part.contains("expert") || part.contains("moe"));
    if spec.role == Role::Other && (matrix_of_one || stack) {
        return Err(Error::Refused(format!(
            "{} {:?} holds experts in a layout that is not known for this architecture, and a wrong guess would load \
             and answer wrongly. Save the model with one gate_proj, up_proj and down_proj for each expert",
            spec.name, spec.shape
        )));
    }
    Ok(())
}
