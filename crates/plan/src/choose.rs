//! Chooses the convention in which an output names and declares its tensors.

use narrowcast_arch::ExpertStorage;
use narrowcast_codec::{Format, ScaleRule};
use narrowcast_engines::{Cluster, Engine, Linear, Outline, Stacks};
use narrowcast_weights::{Convention, Model, QuantizationConfig};

use crate::assign::assign;
use crate::{Action, Error, Layout, Notes, Recipe};

/// What a conversion would write, even if the engine would refuse it.
pub fn planned_outline<'a>(model: &'a Model<'a>, recipe: &Recipe, cluster: Cluster) -> Result<Outline<'a>, Error> {
    let mut outline = outline_of(model, recipe, &assign(model, recipe, &mut Notes::default())?);
    choose_convention(&mut outline, recipe, cluster);
    Ok(outline)
}

/// An outline whose convention has yet to be chosen.
pub(crate) fn outline_of<'a>(model: &'a Model<'a>, recipe: &Recipe, actions: &[Action]) -> Outline<'a> {
    let mut outline =
        Outline::new(model, actions.iter().map(|action| action.format()).collect(), Convention::Unquantized);
    outline.stacks = stacks_of(&outline, recipe);
    outline.has_nvfp4_inputs = recipe.quantizes_inputs();
    let source_has_powers_of_two = model.quantization.as_ref().is_some_and(QuantizationConfig::has_power_of_two_scales);
    outline.has_float_block_scales = actions.iter().any(|action| match action {
        Action::Encode(Format::Fp8Block, rule) => *rule == ScaleRule::Float,
        Action::CopyCodes(Format::Fp8Block) => !source_has_powers_of_two,
        _ => false,
    });
    outline
}

/// As the recipe's engine wants them, if the recipe asks for stacks or leaves the experts as they are published in them.
pub(crate) fn stacks_of(outline: &Outline, recipe: &Recipe) -> Option<Stacks> {
    let storage = outline.model.family?.expert_storage;
    let are_stacked = match recipe.layout {
        Some(layout) => layout == Layout::Stacked,
        None => {
            matches!(storage, ExpertStorage::StackedUnlessAnyIsQuantized { .. })
                && outline.experts > 0
                && outline.has_unquantized_experts()
        }
    };
    Stacks::for_engine(recipe.required_engine(), outline).filter(|_| are_stacked)
}

/// How well a convention serves. Each field counts for more than all that follow it.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Merit {
    required_engine_loads: bool,
    /// Where no convention passes, the refusal should be about the one that comes closest.
    loads_on_one_rank: bool,
    named_engine_has_no_caveat: bool,
    loading_engines: usize,
    /// Among as many, the earlier engines count for more.
    loads_in: [bool; Engine::ALL.len()],
}

/// Gives it one that the recipe's engine loads, and as many others as possible.
pub(crate) fn choose_convention(outline: &mut Outline, recipe: &Recipe, cluster: Cluster) {
    let required = recipe.required_engine();
    // `max_by_key` takes the last of equals.
    let best = candidates(outline).into_iter().rev().max_by_key(|&convention| {
        outline.convention = convention;
        let status = outline.status(required, cluster);
        let loads_in = Engine::ALL.map(|engine| outline.loads_without_flags(engine, cluster));
        Merit {
            required_engine_loads: status.is_usable(),
            loads_on_one_rank: outline.status(required, cluster.one_rank()).is_usable(),
            named_engine_has_no_caveat: recipe.engine.is_some() && outline.loads_without_caveat(required, cluster),
            loading_engines: loads_in.iter().filter(|&&loads| loads).count(),
            loads_in,
        }
    });
    outline.convention = best.expect("there is always a candidate");
}

/// The conventions that can express an outline, the most established first.
fn candidates(outline: &Outline) -> Vec<Convention> {
    let formats = outline.formats_used();
    let family = outline.model.family;
    // Only compressed-tensors can list a head that has no name.
    let is_checked = Engine::Sglang.knows(outline.model) && !outline.model.has_other_head();
    let has_deepseek_v4_names = outline.model.has_deepseek_v4_names();
    let has_native_mxfp4 = family.is_some_and(|family| family.native_mxfp4_ignore_list.is_some());
    let fits_native_mix = |linear: &Linear| {
        let native = if linear.role.is_routed() { Format::Mxfp4 } else { Format::Fp8Block };
        linear.format.is_none_or(|format| format == native)
    };
    match formats[..] {
        [] => vec![Convention::Unquantized],
        [Format::Mxfp4] if has_native_mxfp4 => vec![Convention::NativeMxfp4],
        [Format::Fp8Block] if has_deepseek_v4_names => vec![Convention::DeepseekV4 { has_mxfp4_experts: false }],
        [Format::Fp8Block] if is_checked => vec![Convention::NativeFp8, Convention::CompressedTensors],
        // SGLang derives many classes from one that drops native scales.
        [Format::Fp8Block] => vec![Convention::CompressedTensors, Convention::NativeFp8],
        // Its scales are exponents.
        _ if has_deepseek_v4_names
            && outline.linears.iter().all(fits_native_mix)
            && !outline.has_float_block_scales =>
        {
            vec![Convention::DeepseekV4 { has_mxfp4_experts: true }, Convention::CompressedTensors]
        }
        _ if is_checked && !has_deepseek_v4_names && outline.linears.iter().all(fits_native_mix) => {
            vec![Convention::CompressedTensors, Convention::NativeFp8WithMxfp4Experts]
        }
        // It can declare every format.
        _ => vec![Convention::CompressedTensors],
    }
}
