//! What the user should be told about the source and the recipe.

use std::collections::BTreeSet;

use narrowcast_arch::Role;
use narrowcast_codec::{Codec, Format};
use narrowcast_weights::{Model, Weight};

use crate::assign::follows_scales_option;
use crate::{Action, Notes, Recipe};

pub(crate) fn add(model: &Model, recipe: &Recipe, actions: &[Action], notes: &mut Notes) {
    let planned = || model.weights.iter().zip(actions.iter().copied());
    add_for_saving(model, notes);
    for dropped in &model.dropped {
        notes.fall_back(&format!("not written: {}", dropped.reason), &dropped.name);
    }
    for weight in model.weights.iter().filter(|weight| weight.spec.role == Role::Other) {
        if model.architecture.is_some() {
            notes.fall_back("copied, though this family has no such tensor", &weight.spec.name);
        } else if weight.spec.shape.len() > 1 {
            notes.fall_back("left unquantized: its name does not show it to be a linear layer", &weight.spec.name);
        }
    }

    let mut warn_if = |condition: bool, warning: &str| notes.warnings.extend(condition.then(|| warning.to_owned()));
    warn_if(
        planned().any(|(weight, action)| weight.is_quantized() && matches!(action, Action::Encode(..))),
        "the source is already quantized: errors are measured from its values, not from the model before that",
    );
    if let Some(scheme) = recipe.scheme.filter(|scheme| scheme.is_mixed()) {
        warn_if(
            !planned().any(|(weight, _)| weight.spec.role.is_routed()),
            &format!("this model has no routed experts, so {scheme} is the same as fp8-block"),
        );
    }
    warn_if(
        recipe.group_size.is_some()
            && !actions.iter().any(|action| action.format().map(Format::codec) == Some(Codec::Int4)),
        "--group-size has no effect, since nothing becomes INT4",
    );
    warn_if(
        recipe.scales.is_some() && !actions.iter().filter_map(|action| action.format()).any(follows_scales_option),
        "--scales has no effect, since nothing becomes FP8",
    );
    let declares_drafts = model.family.is_some_and(|family| (family.declares_draft_layers)(model.config()))
        && model.architecture.as_ref().is_some_and(|known| known.has_draft_layers());
    warn_if(
        declares_drafts && !planned().any(|(weight, _)| weight.spec.site.draft),
        "config.json declares a multi-token-prediction layer that the source lacks: do not serve it with MTP speculative decoding",
    );

    if model.architecture.is_none() {
        let kind = model.config().text("model_type").unwrap_or("with no model_type");
        let quantized = planned().filter(|(_, action)| action.format().is_some());
        let names: BTreeSet<_> = quantized.filter_map(|(weight, _)| weight.spec.module().rsplit('.').next()).collect();
        notes.warnings.extend(unrecognized_share(model, actions).map(|share| {
            format!(
                "{:.0}% of the weights STAY UNQUANTIZED, since their names do not show them to be linear layers. \
                 `narrowcast inspect` lists them under the role `other`",
                100.0 * share
            )
        }));
        notes.assumptions.push(format!("the architecture ({kind}) is not a known one: roles come from names, and shapes were not checked against the config"));
        if !names.is_empty() {
            notes.assumptions.extend([
                format!("these modules are linear layers stored as [out, in]: {}", Vec::from_iter(names).join(", ")),
                "the engine fuses only q/k/v, gate/up and a layer's experts, and finds kept modules under their names here".into(),
            ]);
        }
    }
}

/// The share of the values that no role was guessed for, if that is large and anything is quantized at all.
fn unrecognized_share(model: &Model, actions: &[Action]) -> Option<f64> {
    const LARGE_SHARE: f64 = 0.1;
    let values = |weight: &Weight| weight.values() as f64;
    let unrecognized: f64 = model.weights.iter().filter(|weight| weight.spec.role == Role::Other).map(values).sum();
    let share = unrecognized / model.weights.iter().map(values).sum::<f64>();
    (share > LARGE_SHARE && actions.iter().any(|action| action.format().is_some())).then_some(share)
}

/// What a trainer left in the source, and the output does not have.
pub(crate) fn add_for_saving(model: &Model, notes: &mut Notes) {
    for tensor in model.as_saved.wrapped(&model.checkpoint) {
        notes.fall_back("renamed without the wrapper that a trainer left in the name", &tensor.name);
    }
    if model.as_saved.had_stale_quantization {
        let warning =
            "config.json has a left-over quantization_config that does not describe its tensors, so it is ignored";
        notes.warnings.push(warning.into());
    }
    if model.as_saved.is_bare_backbone && model.outside_layers(Role::Score).is_some() {
        notes.warnings.push("the names of the source's backbone gain the prefix `model.`, which its class has".into());
    } else if model.as_saved.is_bare_backbone {
        let warning = "the source is a backbone without a head, so its tensors gain the prefix `model.`. Serve it for \
                       embeddings: add --runner pooling in vLLM, or --is-embedding in SGLang";
        notes.warnings.push(warning.into());
    }
}
