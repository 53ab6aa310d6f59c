//! The plan of a conversion, or a refusal with advice.

use narrowcast_engines::{Outline, Parallel};
use narrowcast_weights::{Convention, Model};

use crate::assign::assign;
use crate::choose::{choose_convention, outline_of};
use crate::declare::output_config;
use crate::plan::Decisions;
use crate::{Action, Error, Notes, Plan, Recipe, Scheme, remarks};

impl<'a> Plan<'a> {
    /// Plans a conversion, or refuses it and names a way that works. `notes` are those of [`adapt`](crate::adapt).
    pub fn new(model: &'a Model<'a>, recipe: &'a Recipe, mut notes: Notes) -> Result<Self, Error> {
        let parallel = recipe.judged_parallel()?;
        let (actions, mut outline) = decide(model, recipe, parallel, &mut notes).map_err(|error| match error {
            Error::Refused(reason) => Error::Refused(format!("{reason}.{}", alternatives(model, recipe, parallel))),
            error => error,
        })?;
        check_method(recipe, &actions, outline.convention)?;
        remarks::add(model, recipe, &actions, &mut notes);
        let config = output_config(&outline, &actions, &mut notes);
        let decisions = Decisions::new(&mut outline, config, recipe)?;
        drop(outline);
        Self::assemble(model, recipe, actions, decisions, notes)
    }
}

/// Each weight's action, and an outline that the recipe's engine loads.
fn decide<'a>(
    model: &'a Model,
    recipe: &Recipe,
    parallel: Parallel,
    notes: &mut Notes,
) -> Result<(Vec<Action>, Outline<'a>), Error> {
    let actions = assign(model, recipe, notes)?;
    let mut outline = outline_of(model, recipe, &actions);
    if parallel.ep > 1 && outline.experts == 0 {
        return Err(Error::Recipe(format!("--ep {} divides experts, and this model has none. Use --tp", parallel.ep)));
    }
    choose_convention(&mut outline, recipe, parallel);
    if !outline.status(recipe.required_engine(), parallel).is_usable() {
        return Err(Error::refused_by(&outline.verdict(recipe.required_engine(), parallel)));
    }
    Ok((actions, outline))
}

fn check_method(recipe: &Recipe, actions: &[Action], convention: Convention) -> Result<(), Error> {
    let names_data = recipe.calibration.is_some() || recipe.sequences.is_some() || recipe.length.is_some();
    let problem = if names_data && !recipe.needs_data() {
        "--method rtn reads no data. Pass --method gptq or --kv-scales, or leave --calibration, --sequences and --length out"
    } else if recipe.uses_gptq() && !actions.iter().any(|action| matches!(action, Action::Encode(..))) {
        "no tensor is rounded, so there is nothing to calibrate. Use --method rtn, or another scheme"
    } else if recipe.kv_scales == Some(true) && !convention.holds_kv_scales() {
        "engines read no KV-cache scales from an unquantized checkpoint, or under `quant_method: mxfp4`. Leave --kv-scales out"
    } else {
        return Ok(());
    };
    Err(Error::Recipe(problem.into()))
}

/// A sentence that names the plain schemes that pass where the recipe did not.
fn alternatives(model: &Model, recipe: &Recipe, parallel: Parallel) -> String {
    let works = |&scheme: &Scheme| {
        let plain = Recipe { scheme: Some(scheme), engine: recipe.engine, layout: recipe.layout, ..Recipe::default() };
        scheme != Scheme::Bf16 && decide(model, &plain, parallel, &mut Notes::default()).is_ok()
    };
    let has_experts = model.weights.iter().any(|weight| weight.spec.role.is_routed());
    let flags: Vec<_> =
        Scheme::by_size(has_experts).into_iter().filter(works).map(|scheme| format!("--scheme {scheme}")).collect();
    if flags.is_empty() {
        return String::new();
    }
    let proviso = if recipe.rules.is_empty() { "" } else { ", without the recipe's rules" };
    format!(" What works here{proviso}: {}", flags.join(", or "))
}
