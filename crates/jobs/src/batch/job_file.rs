//! Reads a job file, and multiplies its sources by its recipes. `docs/releasing.md` has the keys.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use narrowcast_checkpoint::toml_file;
use narrowcast_plan::{Recipe, anchor_recipe, read_recipe};
use serde::{Deserialize, Serialize};
use toml::{Table, Value};

use crate::refuse_url;

const MAX_JOBS: usize = 10_000;
/// The keys of [`RecipeExtras`].
const EXTRA_KEYS: [&str; 3] = ["file", "sources", "verify"];
/// The keys that a gate has and a recipe does not.
pub(super) const GATE_KEYS: [&str; 9] = [
    "max_kl",
    "min_top1",
    "max_tensor_error",
    "max_p99_kl",
    "max_perplexity_ratio",
    "max_assistant_kl",
    "min_reproduced",
    "previous",
    "activations",
];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct JobFile {
    #[serde(alias = "out")]
    output: PathBuf,
    #[serde(alias = "source")]
    sources: Value,
    #[serde(default)]
    verify: JobGate,
    #[serde(alias = "recipe")]
    recipes: Value,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct SourceEntry {
    source: String,
    name: Option<String>,
    #[serde(alias = "base-model")]
    base_model: Option<String>,
    #[serde(default, alias = "adapter", deserialize_with = "toml_file::paths")]
    adapters: Vec<PathBuf>,
    base: Option<PathBuf>,
}

/// The text that a job is verified on, and its limits.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct JobGate {
    /// Their content counts, and their place does not.
    #[serde(default, skip_serializing, deserialize_with = "toml_file::paths")]
    pub text: Vec<PathBuf>,
    /// A report, or a folder that has one for each job. Its content counts too.
    #[serde(skip_serializing)]
    pub previous: Option<PathBuf>,
    pub sequences: Option<usize>,
    pub length: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seed: Option<u64>,
    #[serde(
        default,
        alias = "column",
        deserialize_with = "toml_file::one_or_many",
        skip_serializing_if = "Vec::is_empty"
    )]
    pub columns: Vec<String>,
    pub activations: Option<bool>,
    #[serde(alias = "max-kl")]
    pub max_kl: Option<f64>,
    #[serde(alias = "min-top1")]
    pub min_top1: Option<f64>,
    #[serde(alias = "max-tensor-error")]
    pub max_tensor_error: Option<f64>,
    #[serde(alias = "max-p99-kl")]
    pub max_p99_kl: Option<f64>,
    #[serde(alias = "max-perplexity-ratio")]
    pub max_perplexity_ratio: Option<f64>,
    #[serde(alias = "max-assistant-kl")]
    pub max_assistant_kl: Option<f64>,
    #[serde(alias = "min-reproduced")]
    pub min_reproduced: Option<f64>,
}

/// What a `[recipes.NAME]` table has beside a recipe's own keys.
#[derive(Deserialize)]
struct RecipeExtras {
    file: Option<PathBuf>,
    #[serde(default, deserialize_with = "toml_file::at_least_one")]
    sources: Vec<String>,
    #[serde(default)]
    verify: JobGate,
}

struct NamedSource {
    name: String,
    entry: SourceEntry,
}

struct NamedRecipe {
    name: String,
    recipe: Recipe,
    extras: RecipeExtras,
}

/// One source under one recipe.
pub(super) struct BatchJob {
    pub name: String,
    pub source_name: String,
    pub recipe_name: String,
    pub source: PathBuf,
    /// The model that the source was tuned from.
    pub base: Option<PathBuf>,
    pub recipe: Recipe,
    pub gate: JobGate,
}

/// The output folder, and the jobs source by source.
pub(super) fn read(path: &Path) -> Result<(PathBuf, Vec<BatchJob>), String> {
    let file: JobFile =
        toml_file::read(path, "job file (docs/releasing.md has the keys)").map_err(|error| error.to_string())?;
    refuse_url(&file.output).map_err(|error| format!("{}: {error}", path.display()))?;
    let jobs = multiply(&file, path)
        .map_err(|problem| format!("{}: {}", path.display(), problem.trim_end().replace('\n', " ")))?;
    Ok((toml_file::resolve_path(path, &file.output), jobs))
}

fn multiply(file: &JobFile, path: &Path) -> Result<Vec<BatchJob>, String> {
    let tables: BTreeMap<String, Table> = file
        .recipes
        .clone()
        .try_into()
        .map_err(|_| "each recipe is a table of its own. Start it with [recipes.NAME]")?;
    let listed = file.sources.as_array().map_or(std::slice::from_ref(&file.sources), Vec::as_slice);
    if !(1..=MAX_JOBS).contains(&(listed.len() * tables.len())) {
        return Err(format!(
            "has {} sources and {} recipes. A batch has from 1 to {MAX_JOBS} jobs",
            listed.len(),
            tables.len()
        ));
    }
    let sources = listed.iter().map(parse_source).collect::<Result<Vec<_>, _>>()?;
    let source_names: Vec<_> = sources.iter().map(|source| source.name.as_str()).collect();
    let mut recipes = Vec::new();
    for (name, table) in &tables {
        let recipe = parse_recipe(name, table, path, &source_names);
        recipes.push(recipe.map_err(|problem| format!("[recipes.{name}]: {problem}"))?);
    }

    let mut jobs = Vec::new();
    let mut taken = HashSet::new();
    for source in &sources {
        let applicable: Vec<_> = recipes.iter().filter(|recipe| recipe.applies_to(source)).collect();
        if applicable.is_empty() {
            return Err(format!("no recipe applies to {}. Add it to one's sources, or remove it", source.name));
        }
        for recipe in applicable {
            let job = BatchJob::new(source, recipe, &file.verify, path)?;
            // Some file systems ignore case.
            if !taken.insert(job.name.to_lowercase()) {
                return Err(format!(
                    "two jobs would write {}. Give a source another name: {{ source = ..., name = ... }}",
                    job.name
                ));
            }
            jobs.push(job);
        }
    }
    Ok(jobs)
}

/// An entry of `sources`. Its name defaults to the last component of its path or Hub id.
fn parse_source(value: &Value) -> Result<NamedSource, String> {
    let entry = match value {
        Value::String(source) => SourceEntry { source: source.clone(), ..SourceEntry::default() },
        table => table
            .clone()
            .try_into()
            .map_err(|error| format!("sources: {error}. Give a string, or a table with `source`"))?,
    };
    let without_revision = entry.source.split('@').next().unwrap_or_default();
    let last_component = Path::new(without_revision).file_name().unwrap_or_default();
    let name = entry.name.clone().unwrap_or_else(|| last_component.display().to_string());
    Ok(NamedSource { name, entry })
}

/// A `[recipes.NAME]` table of the job file at `path`.
fn parse_recipe(name: &str, table: &Table, path: &Path, sources: &[&str]) -> Result<NamedRecipe, String> {
    let (extra_keys, recipe_keys): (Table, Table) =
        table.clone().into_iter().partition(|(key, _)| EXTRA_KEYS.contains(&key.as_str()));
    let extras: RecipeExtras = extra_keys.try_into().map_err(|error| error.to_string())?;
    if let Some(unknown) = extras.sources.iter().find(|source| !sources.contains(&source.as_str())) {
        return Err(format!("no source is named {unknown}. Choose from {}", sources.join(", ")));
    }
    if let Some(misplaced) = recipe_keys.keys().find(|key| GATE_KEYS.contains(&key.replace('-', "_").as_str())) {
        return Err(format!("{misplaced} is a setting of its gate. Write verify.{misplaced}"));
    }
    let recipe = match (&extras.file, recipe_keys.keys().next()) {
        (Some(_), Some(key)) => return Err(format!("has both a file and `{key}`. Move that into the file")),
        (Some(file), None) => read_recipe(&toml_file::resolve_path(path, file)).map_err(|error| error.to_string())?,
        (None, _) => anchor_recipe(recipe_keys.try_into().map_err(|error| error.to_string())?, path),
    };
    Ok(NamedRecipe { name: name.to_owned(), recipe, extras })
}

impl NamedRecipe {
    fn applies_to(&self, source: &NamedSource) -> bool {
        self.extras.sources.is_empty() || self.extras.sources.contains(&source.name)
    }
}

impl BatchJob {
    /// The folders and Hub ids that it reads.
    pub fn models(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        [&mut self.source].into_iter().chain(&mut self.recipe.adapters).chain(&mut self.base)
    }

    fn new(source: &NamedSource, named: &NamedRecipe, common_gate: &JobGate, path: &Path) -> Result<Self, String> {
        check_name(&source.name)?;
        check_name(&named.name)?;
        let mut recipe = named.recipe.clone();
        recipe.base_model = source.entry.base_model.clone().or(recipe.base_model);
        let locate = |model: &PathBuf| toml_file::resolve_model(path, model);
        recipe.adapters.splice(0..0, source.entry.adapters.iter().map(locate));
        let name = format!("{}-{}", source.name, named.name);
        let mut gate = named.extras.verify.over(common_gate, path);
        if let Some(folder) = gate.previous.as_mut().filter(|previous| previous.is_dir()) {
            folder.push(format!("{name}.json"));
        }
        Ok(Self {
            name,
            source_name: source.name.clone(),
            recipe_name: named.name.clone(),
            source: locate(&source.entry.source.clone().into()),
            base: source.entry.base.as_ref().map(locate),
            recipe,
            gate,
        })
    }
}

/// `.failed` is reserved for the folder of a checkpoint that missed its gate.
fn check_name(name: &str) -> Result<(), String> {
    let has_bad_character = name.contains(|symbol: char| symbol == '/' || symbol.is_control());
    if name.is_empty() || name.starts_with('.') || name.contains(".failed") || has_bad_character {
        return Err(format!("{name:?} cannot be part of a folder's name. Give that source or recipe another name"));
    }
    Ok(())
}

impl JobGate {
    /// With what it leaves unset taken from `common`, and its paths starting beside `file`.
    fn over(&self, common: &Self, file: &Path) -> Self {
        let resolve = |path: &PathBuf| toml_file::resolve_path(file, path);
        let texts = if self.text.is_empty() { &common.text } else { &self.text };
        Self {
            text: texts.iter().map(|data| toml_file::resolve_data(file, data)).collect(),
            seed: self.seed.or(common.seed),
            columns: if self.columns.is_empty() { &common.columns } else { &self.columns }.clone(),
            previous: self.previous.as_ref().or(common.previous.as_ref()).map(resolve),
            sequences: self.sequences.or(common.sequences),
            length: self.length.or(common.length),
            activations: self.activations.or(common.activations),
            max_kl: self.max_kl.or(common.max_kl),
            min_top1: self.min_top1.or(common.min_top1),
            max_tensor_error: self.max_tensor_error.or(common.max_tensor_error),
            max_p99_kl: self.max_p99_kl.or(common.max_p99_kl),
            max_perplexity_ratio: self.max_perplexity_ratio.or(common.max_perplexity_ratio),
            max_assistant_kl: self.max_assistant_kl.or(common.max_assistant_kl),
            min_reproduced: self.min_reproduced.or(common.min_reproduced),
        }
    }
}
