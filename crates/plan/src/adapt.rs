//! The tensors that an output has or lacks for the engines' sake: a copy of a tied head, KV-cache scales, and those that
//! are no part of its model.

use narrowcast_arch::Role;
use narrowcast_engines::{Engine, kv_scale_name, needs_head_on_disk, refuses_head_on_disk};
use narrowcast_weights::{KvScaleName, Model, Weight};

use crate::assign::{assign, kept, requested};
use crate::choose::{choose_convention, outline_of};
use crate::{Notes, Recipe};

/// Gives a model the tensors that its conversion should write, and says what the report must mention. Call
/// [`Model::use_trained_head`] first.
pub fn adapt(model: &mut Model, recipe: &Recipe) -> Notes {
    let mut notes = Notes::default();
    if recipe.drop_extra_tensors == Some(true) && model.family.is_some() {
        model.drop_weights("no part of this family's model", |weight| weight.spec.role == Role::Other);
    }
    untie_if_quantized(model, recipe, &mut notes);
    adapt_head(model, &mut notes);
    adapt_kv_scales(model, recipe, &mut notes);
    notes
}

/// No engine ties a quantized matrix.
fn untie_if_quantized(model: &mut Model, recipe: &Recipe, notes: &mut Notes) {
    if !model.is_tied() || recipe.rules.is_empty() {
        return;
    }
    // A rule can name the head only if there is one.
    let lacks_head = model.outside_layers(Role::Head).is_none();
    if lacks_head {
        model.add_head_copy();
    }
    // A recipe that fails here is refused by the plan, with advice.
    let is_quantized = requested(model, recipe).ok().zip(kept(model, recipe).ok()).is_some_and(|(formats, kept)| {
        let mut planned = model.weights.iter().zip(formats).zip(kept);
        planned.any(|((weight, format), is_kept)| weight.spec.spans_vocabulary() && format.is_some() && !is_kept)
    });
    if is_quantized {
        model.untie();
        notes.fall_back("untied from the embedding: no engine ties a quantized matrix", "lm_head.weight");
    } else if lacks_head {
        model.weights.retain(|weight| weight.spec.role != Role::Head || weight.spec.site.draft);
    }
}

fn adapt_head(model: &mut Model, notes: &mut Notes) {
    if !model.is_tied() {
        return;
    }
    let is_on_disk = model.outside_layers(Role::Head).is_some();
    if !is_on_disk && needs_head_on_disk(model.family) {
        model.add_head_copy();
        notes.fall_back("added as a copy of the embedding: a server ignores the tie in this family", "lm_head.weight");
    } else if is_on_disk && refuses_head_on_disk(model.family) {
        model
            .drop_weights("a copy of the tied embedding, at which vLLM stops", |weight| weight.spec.role == Role::Head);
    }
}

fn adapt_kv_scales(model: &mut Model, recipe: &Recipe, notes: &mut Notes) {
    let is_scale = |weight: &Weight| weight.spec.role == Role::KvScale;
    let are_measured = recipe.kv_scales == Some(true);
    if !are_measured && !model.weights.iter().any(is_scale) {
        return;
    }
    // A recipe that fails here is refused by the plan, with advice.
    let Some(outcome) = name_or_reason_to_drop(model, recipe) else { return };
    if are_measured {
        model.add_kv_scales(outcome.unwrap_or(KvScaleName::Attention));
    }
    match outcome {
        Ok(name) if model.family.is_some() => model.rename_kv_scales(name),
        Ok(_) => {}
        Err(reason) => {
            model.drop_weights(reason, is_scale);
            if are_measured {
                notes.warnings.push(format!("--kv-scales writes nothing here: they would be {reason}"));
            }
        }
    }
}

/// The name under which the output has KV-cache scales, or the reason why it has none.
fn name_or_reason_to_drop(model: &Model, recipe: &Recipe) -> Option<Result<KvScaleName, &'static str>> {
    let are_measured = recipe.kv_scales == Some(true);
    let cluster = recipe.judged_cluster(model).ok()?;
    let mut outline = outline_of(model, recipe, &assign(model, recipe, &mut Notes::default()).ok()?);
    outline.kv_scales = None;
    choose_convention(&mut outline, recipe, cluster);
    let loading_without = Engine::ALL.map(|engine| outline.status(engine, cluster).is_usable());

    let name = kv_scale_name(recipe.engine, model.family);
    outline.kv_scales = Some(name);
    let loads = |engine| outline.status(engine, cluster).is_usable();
    let are_read = match recipe.engine {
        Some(engine) => outline.has_kv_scales_for(engine),
        None => {
            loads(Engine::DEFAULT) && outline.has_kv_scales_for(Engine::Sglang)
                || outline.has_kv_scales_for(Engine::DEFAULT)
        }
    };
    let lose_an_engine = Engine::ALL.into_iter().zip(loading_without).any(|(engine, loaded)| loaded && !loads(engine));
    let is_smoothed = recipe.uses_gptq()
        && recipe.fold != Some(false)
        && outline.formats_used().iter().any(|format| format.spec().gains_from_smoothing);
    Some(match model.kv_scale_defect().filter(|_| !are_measured) {
        _ if !outline.convention.holds_kv_scales() => {
            Err("KV-cache scales, which engines do not read under this quant_method")
        }
        Some(defect) => Err(defect),
        None if !are_read => {
            Err("KV-cache scales that the engine skips in this family. --engine chooses the other server")
        }
        None if are_measured => Ok(name),
        None if is_smoothed => Err("KV-cache scales that calibration makes stale. --kv-scales measures them again"),
        None if lose_an_engine && recipe.engine.is_none() => {
            Err("KV-cache scales that one of the engines would misread. --engine keeps them for one that reads them")
        }
        None => Ok(name),
    })
}
