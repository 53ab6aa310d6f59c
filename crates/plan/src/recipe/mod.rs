//! What the user asks for.

pub(crate) mod choices;
pub(crate) mod mix;
pub(crate) mod select;

use std::path::{Path, PathBuf};

use narrowcast_arch::Mixer;
use narrowcast_checkpoint::toml_file;
use narrowcast_engines::memory::GpuModel;
use narrowcast_engines::{Cluster, Engine, ExpertCopies, Launch, Parallel};
use narrowcast_weights::Model;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use self::choices::{Layout, Method, Scales, Scheme};
use self::mix::MixedData;
use crate::Error;

const MAX_RANKS: usize = 4096;

/// Everything that decides a conversion's output. A recipe file has the same keys.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[non_exhaustive]
pub struct Recipe {
    /// The scheme of the tensors that no rule selects. With rules and no scheme, those stay unquantized.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scheme: Option<Scheme>,
    /// PEFT adapters to merge into the source, in order: folders or Hub ids.
    #[serde(alias = "adapter", deserialize_with = "toml_file::paths", skip_serializing_if = "Vec::is_empty")]
    pub adapters: Vec<PathBuf>,
    /// How FP8 scales are chosen. Setting it also requantizes tensors that are already FP8.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scales: Option<Scales>,
    /// How many values share an INT4 scale: 32, 64 or 128. Defaults to the largest that the model and the ranks allow.
    #[serde(alias = "group-size", skip_serializing_if = "Option::is_none")]
    pub group_size: Option<usize>,
    /// How values are rounded. Defaults to `gptq` if `calibration` is set, and otherwise to `rtn`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub method: Option<Method>,
    /// A file, a folder, a pattern or a Hub dataset. Defaults to the built-in text.
    #[serde(deserialize_with = "mix::one_name", skip_serializing_if = "Option::is_none")]
    pub calibration: Option<PathBuf>,
    /// Several of those, mixed by weight. Beside them, `calibration` has the weight 1.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub mix: Vec<MixedData>,
    /// Columns with names of their own, each as `FIELD=COLUMN`, or as a bare column of text or chats.
    #[serde(alias = "column", deserialize_with = "toml_file::one_or_many", skip_serializing_if = "Vec::is_empty")]
    pub columns: Vec<String>,
    /// Draws the sequences at random. By default they are the first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seed: Option<u64>,
    /// How many sequences to calibrate on. Defaults to 128, or as many as there are.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sequences: Option<usize>,
    /// The most tokens in one. By default plain text is cut every 512, and records stay whole.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub length: Option<usize>,
    /// Whether calibration may rescale channels, which rewrites norms and routers. Defaults to true.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fold: Option<bool>,
    /// Whether calibration keeps to f32, without tensor cores or BF16. Defaults to false.
    #[serde(alias = "full-precision", skip_serializing_if = "Option::is_none")]
    pub full_precision: Option<bool>,
    /// Whether to measure scales for an FP8 KV cache. Defaults to false.
    #[serde(alias = "kv-scales", skip_serializing_if = "Option::is_none")]
    pub kv_scales: Option<bool>,
    /// Whether to measure static scales for NVFP4's inputs, and declare those as NVFP4 too. Defaults to false.
    #[serde(alias = "quantize-inputs", skip_serializing_if = "Option::is_none")]
    pub quantize_inputs: Option<bool>,
    /// The engine that must load the result. Without one: vLLM, and as many others as possible.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub engine: Option<Engine>,
    /// The GPU that the result must be served on: a name from `capacity`'s list, or a TOML file. Defaults to an H100.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu: Option<String>,
    /// The number of ranks that the result must load on. Defaults to `ep`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tp: Option<usize>,
    /// How many ways those ranks divide the experts among them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ep: Option<usize>,
    /// How routed experts are stored. Defaults to the form that every engine loads.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub layout: Option<Layout>,
    /// A calibration's statistics, or JSON with `logical_count`, to balance the ranks by.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub loads: Option<PathBuf>,
    /// Further slots in each layer, for copies of hot experts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub redundant: Option<usize>,
    /// The nodes that the ranks are on. Defaults to as few as hold them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nodes: Option<usize>,
    /// The most tensor bytes in a shard, unless one tensor is larger. Defaults to 2 GB.
    #[serde(alias = "shard-size", deserialize_with = "toml_file::byte_size", skip_serializing_if = "Option::is_none")]
    pub shard_size: Option<u64>,
    /// The source's Hub id, for the model card. Defaults to the id that was converted.
    #[serde(alias = "base-model", skip_serializing_if = "Option::is_none")]
    pub base_model: Option<String>,
    /// Whether to hash a local source's files for the manifest. Defaults to false, and to true in a batch.
    #[serde(alias = "hash-source", skip_serializing_if = "Option::is_none")]
    pub hash_source: Option<bool>,
    /// Whether to leave out tensors that are no part of a known family's model, at which servers stop. Defaults to false.
    #[serde(alias = "drop-extra-tensors", skip_serializing_if = "Option::is_none")]
    pub drop_extra_tensors: Option<bool>,
    /// Patterns of tensors or modules to leave unquantized.
    #[serde(deserialize_with = "toml_file::one_or_many")]
    pub keep: Vec<String>,
    /// Roles to leave unquantized.
    #[serde(
        alias = "keep-roles",
        alias = "keep_role",
        alias = "keep-role",
        deserialize_with = "toml_file::one_or_many"
    )]
    pub keep_roles: Vec<String>,
    /// Patterns of further files to copy from the source, beside those that loaders read and the licence.
    #[serde(deserialize_with = "toml_file::one_or_many", skip_serializing_if = "Vec::is_empty")]
    pub include: Vec<String>,
    /// Exceptions to `scheme`. Where several select a tensor, the last one decides.
    #[serde(alias = "rule")]
    pub rules: Vec<Rule>,
}

impl Recipe {
    /// The parallel sizes that it asks for.
    pub(crate) fn parallel(&self) -> Result<Parallel, Error> {
        let ep = self.ep.unwrap_or(1);
        let tp = self.tp.unwrap_or(ep);
        if tp > MAX_RANKS {
            return Err(Error::Recipe(format!("{tp} ranks are over the limit of {MAX_RANKS}. Lower --tp or --ep")));
        }
        if tp == 0 || ep == 0 || !tp.is_multiple_of(ep) {
            return Err(Error::Recipe(format!(
                "--tp {tp} is the number of ranks, and must be a positive multiple of --ep {ep}"
            )));
        }
        Ok(Parallel { tp, ep, dp: 1 })
    }

    /// The GPUs that it asks for.
    #[doc(hidden)]
    pub fn cluster(&self) -> Result<Cluster, Error> {
        let copies = match self.redundant {
            Some(copies @ 1..) => ExpertCopies::Mapped(copies),
            _ => ExpertCopies::None,
        };
        Ok(Cluster { generation: self.gpu_model()?.generation(), parallel: self.parallel()?, copies })
    }

    /// The same for one model. A placement may be for more ranks than attention divides among, and then each rank
    /// attends to requests of its own.
    pub(crate) fn cluster_for(&self, model: &Model) -> Result<Cluster, Error> {
        let mut cluster = self.cluster()?;
        let Parallel { tp, ep, .. } = cluster.parallel;
        let mut heads = model.architecture.iter().flat_map(|known| known.mixers()).filter_map(Mixer::attention_heads);
        if self.is_balanced() && ep == tp && heads.any(|[heads, _]| !heads.is_multiple_of(tp)) {
            cluster.parallel.dp = tp;
        }
        Ok(cluster)
    }

    /// The cluster that an engine must load on. A grouped layout is no engine's, so its ranks are not held to their rules.
    pub(crate) fn judged_cluster(&self, model: &Model) -> Result<Cluster, Error> {
        self.cluster_for(model).map(|cluster| if self.is_grouped() { cluster.one_rank() } else { cluster })
    }

    /// How many nodes its ranks are on.
    pub(crate) fn node_count(&self) -> Result<usize, Error> {
        let ranks = self.parallel()?.tp;
        let Some(nodes) = self.nodes else { return Ok(Launch::nodes_for(ranks, self.gpu_model()?.per_node())) };
        if nodes == 0 || !ranks.is_multiple_of(nodes) {
            return Err(Error::Recipe(format!("--nodes {nodes} does not divide the {ranks} ranks. Change it")));
        }
        Ok(nodes)
    }

    fn gpu_model(&self) -> Result<GpuModel, Error> {
        GpuModel::chosen(self.gpu.as_deref(), None).map_err(Error::Recipe)
    }

    /// Whether it places experts by their loads, or with copies.
    pub(crate) fn is_balanced(&self) -> bool {
        self.loads.is_some() || self.redundant.is_some_and(|copies| copies > 0)
    }

    pub(crate) fn required_engine(&self) -> Engine {
        self.engine.unwrap_or(Engine::DEFAULT)
    }

    /// Whether it changes no value.
    pub(crate) fn is_repack(&self) -> bool {
        self.scheme.is_none() && self.rules.is_empty()
    }

    /// All the data that it names.
    pub fn data(&self) -> Vec<MixedData> {
        self.calibration.iter().map(MixedData::new).chain(self.mix.iter().cloned()).collect()
    }

    /// Whether weights are calibrated.
    pub fn uses_gptq(&self) -> bool {
        self.method.map_or(!self.data().is_empty(), |method| method == Method::Gptq)
    }

    /// Whether its layout is one for kernel authors, which no engine loads.
    pub fn is_grouped(&self) -> bool {
        self.layout.is_some_and(Layout::is_grouped)
    }

    /// Whether the conversion runs the model on data.
    pub fn needs_data(&self) -> bool {
        self.uses_gptq() || self.kv_scales == Some(true) || self.quantizes_inputs()
    }

    /// Whether NVFP4 layers get inputs in NVFP4.
    pub fn quantizes_inputs(&self) -> bool {
        self.quantize_inputs == Some(true)
    }

    /// As a manifest records it: without a local path, and with one way to write each default.
    pub fn portable(&self) -> Self {
        let file_name = |path: &Path| path.file_name().unwrap_or_default().display().to_string();
        let name = |path: &PathBuf| file_name(path).into();
        Self {
            // The manifest's record of the source names them.
            adapters: Vec::new(),
            // It changes no byte of the checkpoint.
            hash_source: None,
            gpu: self.gpu.as_ref().map(|gpu| file_name(Path::new(gpu))),
            loads: self.loads.as_ref().map(name),
            method: self.needs_data().then(|| if self.uses_gptq() { Method::Gptq } else { Method::Rtn }),
            calibration: self.calibration.as_deref().map(mix::portable_name),
            mix: self
                .mix
                .iter()
                .map(|source| MixedData { data: mix::portable_name(&source.data), ..*source })
                .collect(),
            fold: self.fold.filter(|&fold| !fold && self.uses_gptq()),
            full_precision: self.full_precision.filter(|&wanted| wanted && self.needs_data()),
            kv_scales: self.kv_scales.filter(|&wanted| wanted),
            quantize_inputs: self.quantize_inputs.filter(|&wanted| wanted),
            drop_extra_tensors: self.drop_extra_tensors.filter(|&wanted| wanted),
            ..self.clone()
        }
    }
}

/// A scheme for some tensors, by their roles, layers and names.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Rule {
    /// The scheme of the selected tensors.
    pub scheme: Scheme,
    /// The roles that it selects; all if empty.
    #[serde(
        default,
        alias = "role",
        deserialize_with = "toml_file::at_least_one",
        skip_serializing_if = "Vec::is_empty"
    )]
    pub roles: Vec<String>,
    /// The layers that it selects, each as `3`, `0-2` (inclusive), `58-` or `-1` (the last); all if empty.
    #[serde(
        default,
        alias = "layer",
        deserialize_with = "toml_file::at_least_one",
        skip_serializing_if = "Vec::is_empty"
    )]
    pub layers: Vec<String>,
    /// Patterns of the tensors or modules that it selects, as for `keep`; all if empty.
    #[serde(
        default,
        alias = "name",
        deserialize_with = "toml_file::at_least_one",
        skip_serializing_if = "Vec::is_empty"
    )]
    pub names: Vec<String>,
}

impl Rule {
    /// A rule that selects everything, until `roles`, `layers` or `names` narrow it.
    pub fn new(scheme: Scheme) -> Self {
        Self { scheme, roles: Vec::new(), layers: Vec::new(), names: Vec::new() }
    }
}

/// Reads a recipe file. A relative path in it starts at its folder.
pub fn read_recipe(path: &Path) -> Result<Recipe, Error> {
    let recipe: Recipe = toml_file::read(path, "recipe (docs/recipes.md has the keys)").map_err(Error::Recipe)?;
    Ok(anchor_recipe(recipe, path))
}

/// Makes a recipe's relative paths start at the folder of the file that it is in.
pub fn anchor_recipe(recipe: Recipe, file: &Path) -> Recipe {
    let loads = recipe.loads.as_ref().map(|path| toml_file::resolve_path(file, path));
    let calibration = recipe.calibration.as_ref().map(|data| toml_file::resolve_data(file, data));
    let anchor = |source: &MixedData| MixedData { data: toml_file::resolve_data(file, &source.data), ..*source };
    let mix = recipe.mix.iter().map(anchor).collect();
    let gpu = recipe.gpu.map(|gpu| {
        if gpu.ends_with(".toml") { toml_file::resolve_path(file, Path::new(&gpu)).display().to_string() } else { gpu }
    });
    let adapters = recipe.adapters.iter().map(|adapter| toml_file::resolve_model(file, adapter)).collect();
    Recipe { adapters, calibration, mix, loads, gpu, ..recipe }
}
