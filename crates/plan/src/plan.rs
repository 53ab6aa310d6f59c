//! Puts the steps together, and turns a refusal into advice.

use std::collections::HashSet;

use narrowcast_arch::Config;
use narrowcast_checkpoint::{CONFIG, Companions, FAILED, Grouped, STATISTICS, local_paths};
use narrowcast_codec::Format;
use narrowcast_weights::{Model, Weight};
use serde_json::{Map, Value, json};

use crate::assign::{assign, kept};
use crate::engine::{Case, ENGINES, Stacks, stop};
use crate::layout::Writing;
use crate::profile::Profile;
use crate::repack::check_output;
use crate::{
    Action, Engine, Error, Notes, Outline, OutputShard, Parallel, Placement, Recipe, Scheme, Spelling, Status, Verdict,
    remarks,
};

/// Everything about an output but its values.
pub struct Plan<'a> {
    /// The source.
    pub model: &'a Model<'a>,
    /// What was asked for.
    pub recipe: &'a Recipe,
    /// What becomes of each of the model's weights.
    pub actions: Vec<Action>,
    /// The quantized formats in the output.
    pub formats: Vec<Format>,
    /// How the output is spelled.
    pub spelling: Spelling,
    /// The ranks that the verdicts are for.
    pub parallel: Parallel,
    /// What each engine makes of the output.
    pub verdicts: Vec<Verdict>,
    /// The output's `config.json`.
    pub config: Map<String, Value>,
    /// The other files of the source that it gets, and those that it does not.
    pub companions: Companions,
    /// The output's weights.
    pub shards: Vec<OutputShard>,
    /// The descriptor that stands for the config and the index, in a grouped layout.
    pub grouped: Option<Grouped>,
    /// Which experts each rank holds, if the recipe has a layout or loads.
    pub placement: Option<Placement>,
    /// What the report must mention.
    pub notes: Notes,
}

impl<'a> Plan<'a> {
    /// Plans a conversion, or refuses it and names a way that works. `notes` are those of [`adapt`](crate::adapt).
    pub fn new(model: &'a Model<'a>, recipe: &'a Recipe, mut notes: Notes) -> Result<Self, Error> {
        let parallel = Parallel::of(recipe)?;
        // A grouped layout is no engine's, so its ranks are not held to their rules.
        let judged = if recipe.is_grouped() { Parallel::ONE } else { parallel };
        let (actions, spelling) = decide(model, recipe, judged, &mut notes).map_err(|error| match error {
            Error::Refused(reason) => Error::Refused(format!("{reason}.{}", alternatives(model, recipe, judged))),
            error => error,
        })?;
        check_method(recipe, &actions, spelling)?;
        let mut profile = Profile { stacks: Stacks::asked(model, recipe), ..Profile::new(model, &actions) };
        remarks::add(model, recipe, &actions, &mut notes);
        let mut config = spelling.config(model, &profile, &actions, &mut notes);
        let verdicts = judge_and_stop(&mut config, &mut profile, spelling, recipe, parallel);
        Decided { formats: profile.formats(), stacks: profile.stacks, actions, spelling, verdicts, config, notes }
            .into_plan(model, recipe, parallel)
    }

    /// For each weight, whether the recipe's `keep` or `keep_roles` selects it.
    pub fn kept(&self) -> Result<Vec<bool>, Error> {
        kept(self.model, self.recipe)
    }

    /// What engines judge it by.
    pub fn outline(&self) -> Outline<'a> {
        Outline::new(self.model, self.actions.clone(), self.spelling)
    }

    /// The size of all the output's tensors.
    pub fn weight_bytes(&self) -> u64 {
        self.shards.iter().map(OutputShard::data_bytes).sum()
    }

    /// The weights that a shard is made from.
    pub fn weights_of(&self, shard: &OutputShard) -> impl Iterator<Item = &Weight> {
        shard.items.iter().flat_map(|item| &item.weights).map(|&index| &self.model.weights[index])
    }

    /// The source's shards that a shard reads, in order of first use.
    pub fn sources_of(&self, shard: &OutputShard) -> Vec<usize> {
        let mut seen = HashSet::new();
        self.weights_of(shard)
            .flat_map(Weight::spans)
            .flat_map(|span| self.model.checkpoint.shards_of(span))
            .filter(|&source| seen.insert(source))
            .collect()
    }

    /// The output's `model.safetensors.index.json`.
    pub fn index(&self) -> Value {
        let mut weight_map = Map::new();
        for shard in &self.shards {
            let tensors = shard.items.iter().flat_map(|item| item.tensors());
            weight_map.extend(tensors.map(|tensor| (tensor.name.clone(), shard.file.as_str().into())));
        }
        weight_map.sort_keys();
        json!({"metadata": {"total_size": self.weight_bytes()}, "weight_map": weight_map})
    }
}

/// Each engine's verdict, once the config stops any that would misread the output.
pub(crate) fn judge_and_stop(
    config: &mut Map<String, Value>,
    profile: &mut Profile,
    spelling: Spelling,
    recipe: &Recipe,
    parallel: Parallel,
) -> Vec<Verdict> {
    stop::remove(config);
    // No engine loads a grouped layout in the first place.
    for engine in ENGINES.into_iter().filter(|_| !recipe.is_grouped()) {
        // Even beside a rule that it stops at: a loader can skip a tensor before it gets to that.
        let findings = Case { engine, spelling, profile }.findings(parallel);
        if let Some(misreading) = findings.iter().find(|finding| finding.status == Status::Misreads) {
            stop::add(config, engine, spelling, &misreading.reason);
        }
    }
    profile.stops = stop::read(Config(config));
    ENGINES.map(|engine| Case { engine, spelling, profile }.verdict(parallel)).into()
}

/// All of a plan but its files.
pub(crate) struct Decided {
    pub formats: Vec<Format>,
    pub actions: Vec<Action>,
    pub spelling: Spelling,
    pub stacks: Option<Stacks>,
    pub verdicts: Vec<Verdict>,
    pub config: Map<String, Value>,
    pub notes: Notes,
}

impl Decided {
    pub fn into_plan<'a>(
        self,
        model: &'a Model<'a>,
        recipe: &'a Recipe,
        parallel: Parallel,
    ) -> Result<Plan<'a>, Error> {
        let Self { formats, actions, spelling, stacks, mut verdicts, mut config, mut notes } = self;
        check_output(model, recipe)?;
        let is_repack = recipe.scheme.is_none() && recipe.rules.is_empty();
        let mut companions = Companions::choose(&model.checkpoint, &recipe.include)?;
        // A repack leaves the loads as true as they were.
        if is_repack {
            companions.keep(STATISTICS);
        }
        if companions.find(FAILED).is_some() {
            notes.warnings.push(format!("the source FAILED verification, so the output gets its {FAILED}"));
        }
        notes.warnings.extend(companions.outside.iter().map(|file| {
            format!("{file} is a link that leads out of the source, so it is not copied. If the model needs it, pass --include {file}")
        }));
        let keys = local_paths::remove_from_config(&mut config);
        let rewritten = companions.copied.iter().filter(|companion| companion.rewritten.is_some());
        notes.without_local_paths.extend((!keys.is_empty()).then(|| CONFIG.to_owned()));
        notes.without_local_paths.extend(rewritten.map(|companion| companion.name_in_output.clone()));

        let placement = Placement::new(model, recipe, parallel, &mut notes)?;
        let writing = Writing { model, actions: &actions, spelling, stacks, is_repack };
        let (shards, grouped) = writing.lay_out(recipe, placement.as_ref(), parallel)?;
        if grouped.is_some() {
            let judged = verdicts
                .iter()
                .find(|verdict| verdict.engine == recipe.engine.unwrap_or(Engine::Vllm) && !verdict.status.is_usable());
            notes.warnings.extend(judged.map(|verdict| {
                format!("{} would not take this model on these ranks: {}", verdict.engine, verdict.reasons[0])
            }));
            notes.warnings.extend(
                (recipe.layout == Some(crate::Layout::GroupedSm100))
                    .then(|| "grouped-sm100 is experimental: no Blackwell GPU has read it".to_owned()),
            );
            verdicts = ENGINES.map(crate::verdict_on_grouped).into();
        }
        let grouped = grouped.map(|grouped| Grouped { config: config.clone(), ..grouped });
        Ok(Plan {
            model,
            recipe,
            actions,
            formats,
            spelling,
            parallel,
            verdicts,
            config,
            companions,
            shards,
            grouped,
            placement,
            notes,
        })
    }
}

fn check_method(recipe: &Recipe, actions: &[Action], spelling: Spelling) -> Result<(), Error> {
    let names_data = recipe.calibration.is_some() || recipe.sequences.is_some() || recipe.length.is_some();
    let problem = if names_data && !recipe.needs_data() {
        "--method rtn reads no data. Pass --method gptq or --kv-scales, or leave --calibration, --sequences and --length out"
    } else if recipe.uses_gptq() && !actions.iter().any(|action| matches!(action, Action::Encode(..))) {
        "no tensor is rounded, so there is nothing to calibrate. Use --method rtn, or another scheme"
    } else if recipe.kv_scales == Some(true) && !spelling.holds_kv_scales() {
        "engines read no KV-cache scales from an unquantized checkpoint or from gpt-oss. Leave --kv-scales out"
    } else {
        return Ok(());
    };
    Err(Error::Recipe(problem.into()))
}

/// One that the recipe's engine loads, and as many others as possible.
pub(crate) fn best_spelling(profile: &Profile, recipe: &Recipe, parallel: Parallel) -> Spelling {
    let required = recipe.engine.unwrap_or(Engine::Vllm);
    let case = |engine, spelling| Case { engine, spelling, profile };
    let merit = |&spelling: &Spelling| {
        let own = case(required, spelling).status(parallel);
        let takers = ENGINES.map(|engine| case(engine, spelling).loads_without_flags(parallel));
        let named_engine_is_content = recipe.engine.is_some() && own == Status::Loads;
        // Where no spelling passes, the refusal should be about the one that comes closest.
        let has_a_route = case(required, spelling).status(Parallel::ONE).is_usable();
        (own.is_usable(), has_a_route, named_engine_is_content, takers.iter().filter(|&&takes| takes).count(), takers)
    };
    // `max_by_key` takes the last of equals.
    Spelling::candidates(profile).into_iter().rev().max_by_key(merit).expect("there is always a candidate")
}

fn decide(
    model: &Model,
    recipe: &Recipe,
    parallel: Parallel,
    notes: &mut Notes,
) -> Result<(Vec<Action>, Spelling), Error> {
    let actions = assign(model, recipe, notes)?;
    let profile = Profile { stacks: Stacks::asked(model, recipe), ..Profile::new(model, &actions) };
    if parallel.ep > 1 && profile.experts == 0 {
        return Err(Error::Recipe(format!("--ep {} divides experts, and this model has none. Use --tp", parallel.ep)));
    }
    let (required, spelling) = (recipe.engine.unwrap_or(Engine::Vllm), best_spelling(&profile, recipe, parallel));
    let verdict = Case { engine: required, spelling, profile: &profile }.verdict(parallel);
    if verdict.status.is_usable() { Ok((actions, spelling)) } else { Err(refusal(&verdict)) }
}

pub(crate) fn refusal(verdict: &Verdict) -> Error {
    let sizes = |flag: &str, sizes: &[usize]| match sizes {
        [] => String::new(),
        _ => {
            format!(". It would load with {flag} {}", sizes.iter().map(usize::to_string).collect::<Vec<_>>().join(", "))
        }
    };
    let outcome =
        if verdict.status == Status::Misreads { "would load this and answer wrongly" } else { "would not load this" };
    let (reason, tp, ep) = (&verdict.reasons[0], sizes("--tp", &verdict.tp), sizes("--ep", &verdict.ep));
    Error::Refused(format!("{} {outcome}: {reason}{tp}{ep}", verdict.engine))
}

/// A sentence that names the plain schemes that pass where the recipe did not.
fn alternatives(model: &Model, recipe: &Recipe, parallel: Parallel) -> String {
    let has_experts = model.weights.iter().any(|weight| weight.spec.role.is_routed());
    let works = |&scheme: &Scheme| {
        let plain = Recipe { scheme: Some(scheme), engine: recipe.engine, layout: recipe.layout, ..Recipe::default() };
        (has_experts || scheme != Scheme::Mxfp4Fp8) && decide(model, &plain, parallel, &mut Notes::default()).is_ok()
    };
    let schemes = [Scheme::Fp8Block, Scheme::Fp8Channel, Scheme::Mxfp4Fp8, Scheme::Mxfp4];
    let flags: Vec<_> = schemes.into_iter().filter(works).map(|scheme| format!("--scheme {scheme}")).collect();
    if flags.is_empty() {
        String::new()
    } else {
        format!(
            " What works here{}: {}",
            if recipe.rules.is_empty() { "" } else { ", without the recipe's rules" },
            flags.join(", or ")
        )
    }
}
