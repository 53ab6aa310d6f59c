//! The plan of a conversion, or a refusal with advice.

use narrowcast_codec::Format;
use narrowcast_engines::{Cluster, Engine, Outline, Status};
use narrowcast_weights::{Convention, Model};

use crate::assign::assign;
use crate::choose::{choose_convention, outline_of};
use crate::declare::output_config;
use crate::plan::Decisions;
use crate::{Action, Error, Layout, Notes, Plan, Recipe, Scheme, remarks};

impl<'a> Plan<'a> {
    /// Plans a conversion, or refuses it and names a way that works. `notes` are those of [`adapt`](crate::adapt).
    pub fn new(model: &'a Model<'a>, recipe: &'a Recipe, mut notes: Notes) -> Result<Self, Error> {
        if recipe.layout == Some(Layout::VllmSharded) {
            return Err(Error::Recipe(
                "only `repack` writes vllm-sharded. Convert without --layout, and repack that".into(),
            ));
        }
        let cluster = recipe.judged_cluster(model)?;
        let (actions, mut outline) = decide(model, recipe, cluster, &mut notes).map_err(|error| match error {
            Error::Refused(reason) => Error::Refused(format!("{reason}.{}", alternatives(model, recipe, cluster))),
            error => error,
        })?;
        check_method(recipe, &actions, outline.convention)?;
        remarks::add(model, recipe, &actions, &mut notes);
        let config = output_config(&outline, &mut notes);
        let decisions = Decisions::new(&mut outline, config, recipe)?;
        drop(outline);
        Self::assemble(model, recipe, actions, decisions, None, notes)
    }
}

/// What a conversion would do to each weight, and the status that the recipe's engine gives the result. It refuses what
/// [`Plan::new`] would refuse for the engine's sake, and lays out no files.
pub fn planned_actions(model: &Model, recipe: &Recipe) -> Result<(Vec<Action>, Status), Error> {
    let cluster = recipe.judged_cluster(model)?;
    let (actions, outline) = decide(model, recipe, cluster, &mut Notes::default())?;
    Ok((actions, outline.status(recipe.required_engine(), cluster)))
}

/// Each weight's action, and an outline that the recipe's engine loads.
fn decide<'a>(
    model: &'a Model,
    recipe: &Recipe,
    cluster: Cluster,
    notes: &mut Notes,
) -> Result<(Vec<Action>, Outline<'a>), Error> {
    let actions = assign(model, recipe, notes)?;
    let mut outline = outline_of(model, recipe, &actions);
    if cluster.parallel.ep > 1 && outline.experts == 0 {
        return Err(Error::Recipe(format!(
            "--ep {} divides experts, and this model has none. Use --tp",
            cluster.parallel.ep
        )));
    }
    choose_convention(&mut outline, recipe, cluster);
    if !outline.status(recipe.required_engine(), cluster).is_usable() {
        return Err(Error::refused_by(&outline.verdict(recipe.required_engine(), cluster)));
    }
    Ok((actions, outline))
}

fn check_method(recipe: &Recipe, actions: &[Action], convention: Convention) -> Result<(), Error> {
    let selects_data =
        recipe.sequences.or(recipe.length).is_some() || recipe.seed.is_some() || !recipe.columns.is_empty();
    let names_data = selects_data || !recipe.data().is_empty();
    let problem = if recipe.mix.iter().any(|source| !(source.weight.is_normal() && source.weight > 0.0)) {
        "a weight in the mix of data is not a positive number. Correct it, or leave that data out"
    } else if names_data && !recipe.needs_data() {
        "--method rtn reads no data. Pass --method gptq or --kv-scales, or leave --calibration, --sequences, --length, --seed and --column out"
    } else if recipe.uses_gptq() && !actions.iter().any(|action| matches!(action, Action::Encode(..))) {
        "no tensor is rounded, so there is nothing to calibrate. Use --method rtn, or another scheme"
    } else if recipe.quantizes_inputs() && !actions.iter().any(|action| action.format() == Some(Format::Nvfp4)) {
        "--quantize-inputs is for NVFP4, and nothing becomes that. Use --scheme nvfp4 or nvfp4-fp8, or leave it out"
    } else if recipe.kv_scales == Some(true) && !convention.holds_kv_scales() {
        "engines read no KV-cache scales from an unquantized checkpoint, or under `quant_method: mxfp4`. Leave --kv-scales out"
    } else {
        return Ok(());
    };
    Err(Error::Recipe(problem.into()))
}

/// A sentence that names the plain schemes that pass where the recipe did not, or else the other engines that take it.
fn alternatives(model: &Model, recipe: &Recipe, cluster: Cluster) -> String {
    let passes = |recipe: &Recipe| decide(model, recipe, cluster, &mut Notes::default()).is_ok();
    let works = |&scheme: &Scheme| {
        let plain = Recipe { scheme: Some(scheme), engine: recipe.engine, layout: recipe.layout, ..Recipe::default() };
        scheme != Scheme::Bf16 && passes(&plain)
    };
    let has_experts = model.weights.iter().any(|weight| weight.spec.role.is_routed());
    let schemes: Vec<_> =
        Scheme::by_size(has_experts).into_iter().filter(works).map(|scheme| format!("--scheme {scheme}")).collect();
    if !schemes.is_empty() {
        let proviso = if recipe.rules.is_empty() { "" } else { ", without the recipe's rules" };
        return format!(" What works here{proviso}: {}", schemes.join(", or "));
    }
    let takes_it = |&engine: &Engine| passes(&Recipe { engine: Some(engine), ..recipe.clone() });
    let engines: Vec<_> = Engine::ALL.into_iter().filter(takes_it).map(|engine| format!("--engine {engine}")).collect();
    if engines.is_empty() { String::new() } else { format!(" What works here: {}", engines.join(", or ")) }
}
