//! The plan of a repack: every value and every scale stays as it is.

use narrowcast_codec::Format;
use narrowcast_engines::{Engine, Outline};
use narrowcast_weights::{Convention, Model, Weight};

use crate::choose::stacks_of;
use crate::plan::Decisions;
use crate::{Action, Error, Layout, Notes, Plan, Recipe};

impl<'a> Plan<'a> {
    /// Takes the layout, the ranks and the placement from the recipe.
    pub fn repack(model: &'a mut Model<'_>, recipe: &'a Recipe) -> Result<Self, Error> {
        let parallel = recipe.parallel()?;
        let mut outline = Outline::stored(model);
        check_experts(&outline, recipe)?;
        outline.stacks = stacks_of(model, recipe);
        outline.forget_stops();
        // Only a stack is written for one engine, unless the user names one.
        let required = recipe.engine.or(outline.stacks.map(|_| Engine::DEFAULT)).filter(|_| !recipe.is_grouped());
        if let Some(engine) = required.filter(|&engine| !outline.status(engine, parallel).is_usable()) {
            return Err(Error::refused_by(&outline.verdict(engine, parallel)));
        }
        let decisions = Decisions::new(&mut outline, model.checkpoint.config.clone(), recipe)?;
        drop(outline);

        model.unpair_all_but_experts();
        let actions =
            model.weights.iter().map(|weight| weight.format.map_or(Action::Copy, Action::CopyCodes)).collect();
        Self::assemble(model, recipe, actions, decisions, Notes::default())
    }
}

fn check_experts(outline: &Outline, recipe: &Recipe) -> Result<(), Error> {
    let model = outline.model;
    let name = model.checkpoint.store.name();
    let can_be_written = |weight: &Weight| {
        weight.format.is_some_and(Format::is_written) && outline.convention != Convention::Unquantized
    };
    let mut quantized = model.weights.iter().filter(|weight| weight.spec.role.is_routed() && weight.is_quantized());
    if let Some(odd) = quantized.find(|weight| !can_be_written(weight)) {
        return Err(Error::Refused(format!(
            "{name} has experts in {}, or does not declare their format, and no layout holds those. Convert it first",
            odd.storage()
        )));
    }
    if recipe.layout != Some(Layout::PerExpert)
        && model.dropped.iter().any(|dropped| dropped.name.contains(".experts."))
    {
        return Err(Error::Refused(format!(
            "{name} has static activation scales for its experts, which a stack would lose. Convert it first"
        )));
    }
    Ok(())
}
