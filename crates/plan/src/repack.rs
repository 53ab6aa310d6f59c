//! The plan of a repack: every value and every scale stays as it is.

use narrowcast_arch::Family;
use narrowcast_checkpoint::local_paths::is_path;
use narrowcast_weights::Model;

use crate::engine::{ENGINES, Stacks};
use crate::plan::{Decided, judge_and_stop, refusal};
use crate::{Action, Engine, Error, Layout, Notes, Outline, Parallel, Plan, Recipe, Spelling};

impl<'a> Plan<'a> {
    /// Takes the layout, the ranks and the placement from the recipe.
    pub fn repack(model: &'a mut Model<'_>, recipe: &'a Recipe) -> Result<Self, Error> {
        let (parallel, mut outline, name) =
            (Parallel::of(recipe)?, Outline::stored(model), model.checkpoint.store.name());
        let refuse = |problem: String| Err(Error::Refused(format!("{name} {problem}")));
        let mut experts =
            model.weights.iter().filter(|weight| weight.spec.role.is_routed() && weight.quantized.is_some());
        if let Some(odd) = experts.find(|weight| weight.format().is_none() || outline.spelling == Spelling::Plain) {
            return refuse(format!(
                "has experts in {}, or does not declare their format, and no layout holds those. Convert it first",
                odd.storage()
            ));
        }
        if recipe.layout != Some(Layout::PerExpert)
            && model.dropped.iter().any(|dropped| dropped.name.contains(".experts."))
        {
            return refuse(
                "has static activation scales for its experts, which a stack would lose. Convert it first".into(),
            );
        }
        outline.profile.stacks = Stacks::asked(model, recipe);
        outline.profile.stops.clear();
        let verdicts = ENGINES.map(|engine| outline.verdict(engine, parallel));
        // Only a stack is written for one engine, unless the user names one.
        let required = recipe.engine.or(outline.profile.stacks.map(|_| Engine::Vllm)).filter(|_| !recipe.is_grouped());
        if let Some(verdict) =
            verdicts.iter().find(|verdict| Some(verdict.engine) == required && !verdict.status.is_usable())
        {
            return Err(refusal(verdict));
        }
        let spelling = outline.spelling;
        let stacks = outline.profile.stacks;
        let mut config = model.checkpoint.config.clone();
        let verdicts = judge_and_stop(&mut config, &mut outline.profile, spelling, recipe, parallel);
        let formats = outline.profile.formats();
        model.unpair_all_but_experts();
        let actions =
            model.weights.iter().map(|weight| weight.format().map_or(Action::Copy, Action::CopyCodes)).collect();
        Decided { formats, actions, spelling, stacks, verdicts, config, notes: Notes::default() }
            .into_plan(model, recipe, parallel)
    }
}

pub(crate) fn check_output(model: &Model, recipe: &Recipe) -> Result<(), Error> {
    match (recipe.layout, model.family()) {
        (Some(Layout::PerExpert), Some(Family::GptOss)) => Err(Error::Refused(
            "no loader takes gpt-oss's experts one by one. Use --layout stacked, which is how it is published".into(),
        )),
        _ if recipe.base_model.as_ref().is_some_and(|id| id.is_empty() || id.contains([' ', ':']) || is_path(id)) => {
            Err(Error::Recipe("the base model is not a Hub id. Give it as org/name".into()))
        }
        _ if recipe.shard_size == Some(0) => Err(Error::Recipe("the shard size is 0. Give a size such as 2GB".into())),
        _ => Ok(()),
    }
}
