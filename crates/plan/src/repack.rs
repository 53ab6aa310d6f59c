//! The plan of a repack: every value and every scale stays as it is.

use narrowcast_codec::Format;
use narrowcast_engines::{Engine, Outline, RankState, VLLM_VERSION};
use narrowcast_weights::{Convention, Model, Weight};

use crate::choose::stacks_of;
use crate::declare::add_needed_keys;
use crate::layout::sharded::RankFiles;
use crate::plan::Decisions;
use crate::{Action, Error, Layout, Notes, Plan, Recipe, remarks};

impl<'a> Plan<'a> {
    /// Takes the layout, the ranks and the placement from the recipe.
    pub fn repack(model: &'a mut Model<'_>, recipe: &'a Recipe) -> Result<Self, Error> {
        let cluster = recipe.cluster_for(model)?;
        let is_sharded = recipe.layout == Some(Layout::VllmSharded);
        let mut outline = Outline::stored(model);
        check_experts(&outline, recipe)?;
        outline.stacks = stacks_of(&outline, recipe);
        outline.set_rank_files(is_sharded.then_some(cluster.parallel));
        outline.forget_stops();
        // Only stacks and rank files are written for one engine, unless the user names an engine or a GPU.
        let is_for_one_engine = outline.stacks.is_some() || is_sharded || recipe.gpu.is_some();
        let required = recipe.engine.or(is_for_one_engine.then_some(Engine::DEFAULT)).filter(|_| !recipe.is_grouped());
        if let Some(engine) = required.filter(|&engine| !outline.status(engine, cluster).is_usable()) {
            return Err(Error::refused_by(&outline.verdict(engine, cluster)));
        }
        let mut notes = Notes::default();
        remarks::add_for_saving(model, &mut notes);
        let mut config = model.checkpoint.config.clone();
        add_needed_keys(model, &mut config, &mut notes);
        let decisions = Decisions::new(&mut outline, config, recipe)?;
        let state = is_sharded.then(|| rank_state(&outline, recipe, &mut notes)).transpose()?;
        drop(outline);

        let rank_files = state.map(|state| RankFiles::gather(model, state));
        if rank_files.is_none() {
            model.unpair_all_but_experts();
        }
        let actions =
            model.weights.iter().map(|weight| weight.format.map_or(Action::Copy, Action::CopyCodes)).collect();
        Self::assemble(model, recipe, actions, decisions, rank_files, notes)
    }
}

fn rank_state(outline: &Outline, recipe: &Recipe, notes: &mut Notes) -> Result<RankState, Error> {
    if recipe.is_balanced() {
        let problem =
            "vLLM takes no placement, so vllm-sharded has its experts in order. Leave --loads and --redundant out";
        return Err(Error::Recipe(problem.into()));
    }
    let parallel = recipe.parallel()?;
    if parallel.tp > 1 {
        notes.warnings.push(format!(
            "the rank files are for vLLM {VLLM_VERSION} on exactly {} ranks. On fewer it only logs warnings, and answers wrongly",
            parallel.tp
        ));
    }
    Ok(RankState::new(outline, parallel))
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
