//! Everything about an output but its values.

use std::collections::HashSet;

use std::collections::BTreeMap;

use narrowcast_arch::ExpertStorage;
use narrowcast_checkpoint::{CONFIG, Companions, FAILED, Grouped, STATISTICS, Sharded, local_paths};
use narrowcast_codec::Format;
use narrowcast_engines::{Cluster, Engine, Launch, Outline, ServeCommand, Stacks, Verdict, stop};
use narrowcast_weights::{Convention, Model, Weight};
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::assign::kept;
use crate::choose::outline_of;
use crate::layout::naming::Naming;
use crate::layout::sharded::RankFiles;
use crate::layout::{lay_out, shard_size};
use crate::{Action, Error, Layout, Notes, OutputShard, Placement, Recipe};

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
    /// How they are named and declared.
    pub convention: Convention,
    /// The size in the source of the weights that are quantized in the output.
    pub quantized_source_bytes: u64,
    /// What each engine makes of the output.
    pub verdicts: Vec<Verdict>,
    /// For each of those, the command that serves the output, if the engine is a server that takes it.
    pub commands: Vec<Option<ServeCommand>>,
    /// The output's `config.json`.
    pub config: Map<String, Value>,
    /// The other files of the source that it gets, and those that it does not.
    pub companions: Companions,
    /// The output's weights.
    pub shards: Vec<OutputShard>,
    /// The descriptor that stands for the config and the index, in a grouped layout.
    pub grouped: Option<Grouped>,
    /// The descriptor of vLLM's rank files, in that layout.
    pub sharded: Option<Sharded>,
    /// Which experts each rank holds, if the recipe has a layout or loads.
    pub placement: Option<Placement>,
    /// What the report must mention.
    pub notes: Notes,
}

/// What a conversion and a repack each settle in their own way.
pub(crate) struct Decisions {
    formats: Vec<Format>,
    convention: Convention,
    stacks: Option<Stacks>,
    cluster: Cluster,
    quantized_source_bytes: u64,
    verdicts: Vec<Verdict>,
    commands: Vec<Option<ServeCommand>>,
    config: Map<String, Value>,
}

impl Decisions {
    /// Judges an outline, once its config stops any engine that would misread it.
    pub fn new(outline: &mut Outline, mut config: Map<String, Value>, recipe: &Recipe) -> Result<Self, Error> {
        let cluster = recipe.cluster_for(outline.model)?;
        let nodes = recipe.node_count()?;
        stop::remove(&mut config);
        // No engine loads a grouped layout in the first place.
        if !recipe.is_grouped() {
            outline.stop_misreaders(&mut config, cluster);
        }
        let verdicts = Vec::from(Engine::ALL.map(|engine| outline.verdict(engine, cluster)));
        let command = |verdict: &Verdict| {
            let engine = verdict.engine;
            let fp8_cache = (recipe.kv_scales == Some(true) && outline.has_kv_scales_for(engine)).then_some(true);
            let launch = Launch { engine, cluster, pp: 1, nodes, fp8_cache, context: None, memory_fraction: None };
            outline.command(&launch, &verdict.flags).filter(|_| verdict.status.is_usable() && !recipe.is_grouped())
        };
        let quantized = outline.model.weights.iter().zip(&outline.formats).filter(|(_, format)| format.is_some());
        Ok(Self {
            quantized_source_bytes: quantized.map(|(weight, _)| weight.bytes()).sum(),
            commands: verdicts.iter().map(command).collect(),
            formats: outline.formats_used(),
            convention: outline.convention,
            stacks: outline.stacks,
            cluster,
            verdicts,
            config,
        })
    }
}

impl<'a> Plan<'a> {
    /// Adds the files to what has been decided.
    pub(crate) fn assemble(
        model: &'a Model<'a>,
        recipe: &'a Recipe,
        actions: Vec<Action>,
        decisions: Decisions,
        rank_files: Option<RankFiles>,
        mut notes: Notes,
    ) -> Result<Self, Error> {
        let Decisions {
            formats,
            convention,
            stacks,
            cluster,
            quantized_source_bytes,
            mut verdicts,
            commands,
            mut config,
        } = decisions;
        let parallel = cluster.parallel;
        check_output(model, recipe)?;
        if let Some(name) = recipe.base_model.as_ref().filter(|name| !name.contains('/')) {
            notes.warnings.push(format!("the card does not name {name} as its base model. Give that as org/name"));
        }
        if !local_paths::remove_from_config(&mut config).is_empty() {
            notes.without_local_paths.push(CONFIG.to_owned());
        }
        let companions = choose_companions(model, recipe, &mut notes)?;
        let placement = Placement::new(model, recipe, parallel, &mut notes)?;
        let naming = Naming {
            model,
            actions: &actions,
            convention,
            stacks,
            is_repack: recipe.is_repack(),
            has_nvfp4_inputs: recipe.quantizes_inputs(),
        };
        let (shards, mut grouped, sharded) = match rank_files {
            Some(files) => {
                let (shards, descriptor) = files.lay_out(&naming, shard_size(recipe))?;
                (shards, None, Some(descriptor))
            }
            None => {
                let (shards, descriptor) = lay_out(&naming, recipe, placement.as_ref(), parallel)?;
                (shards, descriptor, None)
            }
        };
        if let Some(grouped) = &mut grouped {
            grouped.config = config.clone();
            warn_of_grouped_layout(&verdicts, recipe, &mut notes);
            verdicts = Engine::ALL.map(Verdict::on_grouped_layout).into();
        }
        Ok(Self {
            model,
            recipe,
            actions,
            formats,
            convention,
            quantized_source_bytes,
            verdicts,
            commands,
            sharded,
            config,
            companions,
            shards,
            grouped,
            placement,
            notes,
        })
    }

    /// For each weight, whether the recipe's `keep` or `keep_roles` selects it.
    pub fn kept(&self) -> Result<Vec<bool>, Error> {
        kept(self.model, self.recipe)
    }

    /// What engines judge a conversion by.
    pub fn outline(&self) -> Outline<'a> {
        let mut outline = outline_of(self.model, self.recipe, &self.actions);
        outline.convention = self.convention;
        outline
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
    pub fn index(&self) -> impl Serialize {
        #[derive(Serialize)]
        #[serde(untagged)]
        enum Index<'a> {
            OfRanks(Value),
            Ordinary { metadata: Value, weight_map: BTreeMap<&'a str, &'a str> },
        }
        if self.sharded.is_some() {
            return Index::OfRanks(Sharded::index());
        }
        let mut weight_map = BTreeMap::new();
        for shard in &self.shards {
            let tensors = shard.items.iter().flat_map(|item| item.tensors());
            weight_map.extend(tensors.map(|tensor| (tensor.name.as_str(), shard.file.as_str())));
        }
        Index::Ordinary { metadata: json!({"total_size": self.weight_bytes()}), weight_map }
    }
}

fn check_output(model: &Model, recipe: &Recipe) -> Result<(), Error> {
    let always_stacked = model.family.filter(|family| family.expert_storage == ExpertStorage::StackedAndTransposed);
    if let Some(family) = always_stacked.filter(|_| recipe.layout == Some(Layout::PerExpert)) {
        return Err(Error::Refused(format!(
            "no loader takes {}'s experts one by one. Use --layout stacked, which is how it is published",
            family.model_type
        )));
    }
    if recipe.base_model.as_ref().is_some_and(|id| id.is_empty() || id.contains([' ', ':']) || local_paths::is_path(id))
    {
        return Err(Error::Recipe("the base model is not a Hub id. Give it as org/name".into()));
    }
    if recipe.shard_size == Some(0) {
        return Err(Error::Recipe("the shard size is 0. Give a size such as 2GB".into()));
    }
    Ok(())
}

fn choose_companions(model: &Model, recipe: &Recipe, notes: &mut Notes) -> Result<Companions, Error> {
    let mut companions = Companions::choose(&model.checkpoint, &recipe.include)?;
    // A repack leaves the loads as true as they were.
    if recipe.is_repack() {
        companions.keep(STATISTICS);
    }
    if companions.find(FAILED).is_some() {
        notes.warnings.push(format!("the source FAILED verification, so the output gets its {FAILED}"));
    }
    for file in &companions.outside {
        notes.warnings.push(format!(
            "{file} is a link that leads out of the source, so it is not copied. If the model needs it, pass --include {file}"
        ));
    }
    let rewritten = companions.copied.iter().filter(|companion| companion.rewritten.is_some());
    notes.without_local_paths.extend(rewritten.map(|companion| companion.name_in_output.clone()));
    Ok(companions)
}

fn warn_of_grouped_layout(verdicts: &[Verdict], recipe: &Recipe, notes: &mut Notes) {
    let engine = recipe.required_engine();
    if let Some(verdict) = verdicts.iter().find(|verdict| verdict.engine == engine && !verdict.status.is_usable()) {
        notes.warnings.push(format!("{engine} would not take this model on these ranks: {}", verdict.reasons[0]));
    }
    if recipe.layout.is_some_and(Layout::has_blackwell_scales) {
        notes.warnings.push("grouped-sm100 is experimental: no Blackwell GPU has read it".to_owned());
    }
}
