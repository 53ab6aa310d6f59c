//! Reads a job file, and multiplies its sources by its recipes. `docs/releasing.md` has the keys.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use crate::refuse_url;
use narrowcast_checkpoint::toml_file;
use narrowcast_plan::{Recipe, anchor_recipe, read_recipe};
use serde::{Deserialize, Serialize};
use toml::{Table, Value};

const MAX_JOBS: usize = 10_000;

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

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SourceEntry {
    source: String,
    name: Option<String>,
    #[serde(alias = "base-model")]
    base_model: Option<String>,
}

/// The text that a job is verified on, and its limits.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct JobGate {
    /// Its content counts, and its place does not.
    #[serde(skip_serializing)]
    pub text: Option<PathBuf>,
    pub sequences: Option<usize>,
    pub length: Option<usize>,
    pub activations: Option<bool>,
    #[serde(alias = "max-kl")]
    pub max_kl: Option<f64>,
    #[serde(alias = "min-top1")]
    pub min_top1: Option<f64>,
    #[serde(alias = "max-tensor-error")]
    pub max_tensor_error: Option<f64>,
}

/// What a `[recipes.NAME]` table has beside a recipe's own keys.
#[derive(Deserialize)]
struct Choices {
    file: Option<PathBuf>,
    #[serde(default, deserialize_with = "toml_file::at_least_one")]
    sources: Vec<String>,
    #[serde(default)]
    verify: JobGate,
}

pub(crate) struct BatchJob {
    pub name: String,
    pub source_name: String,
    pub recipe_name: String,
    pub source: PathBuf,
    pub recipe: Recipe,
    pub gate: JobGate,
}

/// The output folder, and the jobs source by source.
pub(crate) fn read(path: &Path) -> Result<(PathBuf, Vec<BatchJob>), String> {
    let file: JobFile =
        toml_file::read(path, "job file (docs/releasing.md has the keys)").map_err(|error| error.to_string())?;
    refuse_url(&file.output).map_err(|error| format!("{}: {error}", path.display()))?;
    let jobs = multiply(&file, path)
        .map_err(|problem| format!("{}: {}", path.display(), problem.trim_end().replace('\n', " ")))?;
    Ok((toml_file::anchor(path, &file.output), jobs))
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
    let sources = listed.iter().map(source).collect::<Result<Vec<_>, _>>()?;
    let names = Vec::from_iter(sources.iter().map(|(name, _)| name.as_str()));
    let recipes = tables.iter().map(|(name, table)| match recipe(table, path, &names) {
        Ok((recipe, choices)) => Ok((name, recipe, choices)),
        Err(problem) => Err(format!("[recipes.{name}]: {problem}")),
    });
    let recipes = recipes.collect::<Result<Vec<_>, _>>()?;
    let mut jobs = Vec::new();
    let mut taken = HashSet::new();
    for (source_name, entry) in &sources {
        let before = jobs.len();
        for (recipe_name, recipe, choices) in &recipes {
            if !choices.sources.is_empty() && !choices.sources.contains(source_name) {
                continue;
            }
            let name = format!("{source_name}-{recipe_name}");
            let is_plain = |name: &&str| {
                !name.is_empty()
                    && !name.starts_with('.')
                    && !name.contains(".failed")
                    && !name.contains(|char: char| char == '/' || char.is_control())
            };
            if let Some(bad) = [source_name.as_str(), recipe_name].into_iter().find(|name| !is_plain(name)) {
                return Err(format!(
                    "{bad:?} cannot be part of a folder's name. Give that source or recipe another name"
                ));
            } else if !taken.insert(name.to_lowercase()) {
                return Err(format!(
                    "two jobs would write {name}. Give a source another name: {{ source = ..., name = ... }}"
                ));
            }
            let mut recipe = recipe.clone();
            let local = toml_file::anchor(path, entry.source.as_ref());
            recipe.base_model = entry.base_model.clone().or(recipe.base_model);
            let is_folder = local.symlink_metadata().is_ok()
                || entry.source.starts_with(['.', '~'])
                || entry.source.matches('/').count() == 0;
            let source = if is_folder { local } else { entry.source.clone().into() };
            let gate = choices.verify.over(&file.verify, path);
            jobs.push(BatchJob {
                name,
                source_name: source_name.clone(),
                recipe_name: (*recipe_name).clone(),
                source,
                recipe,
                gate,
            });
        }
        if jobs.len() == before {
            return Err(format!("no recipe applies to {source_name}. Add it to one's sources, or remove it"));
        }
    }
    Ok(jobs)
}

/// An entry of `sources`, with its name.
fn source(entry: &Value) -> Result<(String, SourceEntry), String> {
    let entry = match entry {
        Value::String(source) => SourceEntry { source: source.clone(), name: None, base_model: None },
        table => table
            .clone()
            .try_into()
            .map_err(|error| format!("sources: {error}. Give a string, or a table with `source`"))?,
    };
    let last = entry.source.split('@').next().and_then(|source| Path::new(source).file_name()).unwrap_or_default();
    Ok((entry.name.clone().unwrap_or_else(|| last.display().to_string()), entry))
}

fn recipe(table: &Table, path: &Path, sources: &[&str]) -> Result<(Recipe, Choices), String> {
    let (choices, own): (Table, Table) =
        table.clone().into_iter().partition(|(key, _)| ["file", "sources", "verify"].contains(&key.as_str()));
    let choices: Choices = choices.try_into().map_err(|error| error.to_string())?;
    if let Some(unknown) = choices.sources.iter().find(|name| !sources.contains(&name.as_str())) {
        return Err(format!("no source is named {unknown}. Choose from {}", sources.join(", ")));
    }
    let is_limit = |key: &&String| {
        ["max_kl", "min_top1", "max_tensor_error", "activations"].contains(&key.replace('-', "_").as_str())
    };
    if let Some(limit) = own.keys().find(is_limit) {
        return Err(format!("{limit} is a setting of its gate. Write verify.{limit}"));
    }
    let recipe = match (&choices.file, own.keys().next()) {
        (Some(_), Some(key)) => return Err(format!("has both a file and `{key}`. Move that into the file")),
        (Some(file), None) => read_recipe(&toml_file::anchor(path, file)).map_err(|error| error.to_string())?,
        (None, _) => anchor_recipe(own.try_into().map_err(|error| error.to_string())?, path),
    };
    Ok((recipe, choices))
}

impl JobGate {
    /// With what it leaves unset taken from `common`, and its text's path starting beside `file`.
    fn over(&self, common: &Self, file: &Path) -> Self {
        Self {
            text: self.text.as_ref().or(common.text.as_ref()).map(|text| toml_file::anchor(file, text)),
            sequences: self.sequences.or(common.sequences),
            length: self.length.or(common.length),
            activations: self.activations.or(common.activations),
            max_kl: self.max_kl.or(common.max_kl),
            min_top1: self.min_top1.or(common.min_top1),
            max_tensor_error: self.max_tensor_error.or(common.max_tensor_error),
        }
    }
}
