//! The report from end to end.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use narrowcast_arch::{Architecture, Sparsity};
use narrowcast_checkpoint::{CONFIG, Store};
use narrowcast_engines::memory::{Cache, GpuModel, RankWeights};
use narrowcast_engines::{Cluster, Outline, Parallel};
use narrowcast_plan::{Plan, Recipe, Scheme, adapt, planned_outline};
use narrowcast_weights::conventions::compressed_tensors::PATTERN_MARK;
use narrowcast_weights::{Model, QuantizationConfig};
use rayon::prelude::*;
use regex::Regex;

use super::caches::{cache_sizes, kv_bytes_per_request};
use super::options::GpuSplit;
use super::sizes::{ExpertUse, ModelSizes, model_sizes};
use super::subject::{ContextLength, Subject};
use super::{CapacityOptions, CapacityReport, Setup};
use crate::{Error, Source};

/// Stands in a launch command for a checkpoint that has yet to be converted.
const PLACEHOLDER_FOLDER: &str = "MODEL";
/// About the most that operators give SGLang, whose own default is often near 0.8.
const HIGH_MEMORY_FRACTION: f64 = 0.93;
/// Less than this is within the error of the estimated overhead.
const NOTABLE_GAIN: f64 = 1.3;

/// Reads no weights. A setup that does not fit is a report whose `fits` is false, not an error.
pub(crate) fn capacity(options: &CapacityOptions) -> Result<CapacityReport, Error> {
    let options = &options.over_recipe();
    options.check()?;
    let gpu = GpuModel::chosen(options.gpu.as_deref(), options.gpu_memory).map_err(Error::options)?;
    let source = open_source(&options.model)?;
    let has_weights = source.files().keys().any(|file| file.ends_with(".safetensors"));
    let is_config_only = source.files().contains_key(CONFIG) && !has_weights;
    let mut model = if is_config_only { Model::from_config(&source)? } else { Model::open(&source)? };

    let mut recipe = options.recipe.clone().unwrap_or_default();
    recipe.engine = options.engine;
    recipe.scheme = match options.scheme {
        None if is_config_only && options.recipe.is_none() => Some(declared_scheme(&model)?),
        given => given,
    };
    if is_config_only && options.scheme.is_none() && options.recipe.is_none() {
        recipe.keep_roles = ignored_roles(&model);
    }
    if recipe.scheme.is_none() && options.recipe.is_none() {
        let folder = options.model.display().to_string();
        let mut report = describe(&Outline::audited(&model), options, &gpu, &folder)?;
        report.weight_bytes = model.checkpoint.tensor_bytes();
        return Ok(report);
    }

    adapt(&mut model, &recipe);
    let outline = outline_on(&model, &recipe, options, &gpu)?;
    let mut report = describe(&outline, options, &gpu, PLACEHOLDER_FOLDER)?;
    report.scheme = recipe.scheme;
    if is_config_only {
        let assumption = "tensors follow from the config: BF16 unless quantized, with its MTP layers, and a copy of a \
                          tied head only where a server needs one";
        report.assumptions.push(assumption.into());
    }
    Ok(report)
}

/// How a model of a known family fits, under a recipe, on the hardware that some options name.
pub(crate) fn setup_of_recipe(model: &Model, recipe: &Recipe, options: &CapacityOptions) -> Result<Setup, Error> {
    let gpu = GpuModel::chosen(options.gpu.as_deref(), options.gpu_memory).map_err(Error::options)?;
    let outline = outline_on(model, recipe, options, &gpu)?;
    let (architecture, sparsity) = model.architecture.as_ref().zip(sparsity(model)?).expect("its family is known");
    let context = ContextLength::new(model, max_positions(model)?, options);
    choose_setup(&subject_of(&outline, options, architecture, &sparsity, context, PLACEHOLDER_FOLDER), &gpu)
}

fn outline_on<'a>(
    model: &'a Model,
    recipe: &Recipe,
    options: &CapacityOptions,
    gpu: &GpuModel,
) -> Result<Outline<'a>, Error> {
    let parallel = options.split()?.map_or(Parallel::ONE, |split| split.parallel);
    let cluster = Cluster { generation: gpu.generation(), parallel, copies: options.copies() };
    Ok(planned_outline(model, recipe, cluster)?)
}

fn subject_of<'a>(
    outline: &'a Outline<'a>,
    options: &'a CapacityOptions,
    architecture: &'a Architecture,
    sparsity: &Sparsity,
    context: ContextLength,
    folder: &'a str,
) -> Subject<'a> {
    Subject {
        outline,
        options,
        ranks: RankWeights::new(outline, architecture),
        cache: Cache::new(architecture, sparsity),
        context,
        experts_per_token: expert_use(outline.model, Some(sparsity)).per_token,
        indexed_keys: sparsity.indexed_keys,
        folder,
    }
}

/// The report that a conversion leaves in its output, where the model is `.`.
pub(crate) fn of_conversion(plan: &Plan) -> Option<CapacityReport> {
    let mut options = CapacityOptions::new(".");
    options.engine = plan.recipe.engine.filter(|engine| engine.is_server());
    describe(&plan.outline(), &options, &GpuModel::chosen(None, None).ok()?, ".").ok()
}

/// Any file but one of weights is taken for a config.
fn open_source(path: &Path) -> Result<Source, Error> {
    let is_weights = path.extension().is_some_and(|ending| ending == "safetensors" || ending == "gguf");
    if path.is_file() && !is_weights { Source::config(path) } else { Source::open(path, &crate::Resources::default()) }
}

/// The scheme that a config without its weights declares.
fn declared_scheme(model: &Model) -> Result<Scheme, Error> {
    let quantization = QuantizationConfig::read(model.config()).map_err(|problem| config_error(model, problem))?;
    let formats = quantization.map(|declared| declared.formats()).unwrap_or_default();
    Ok(Scheme::nearest_to(&formats))
}

/// The roles that the ignore list of a compressed-tensors config leaves unquantized in every decoder layer.
fn ignored_roles(model: &Model) -> Vec<String> {
    let Ok(Some(QuantizationConfig::CompressedTensors(declared))) = QuantizationConfig::read(model.config()) else {
        return Vec::new();
    };
    let expressions = declared.ignore.iter().filter_map(|entry| entry.strip_prefix(PATTERN_MARK));
    let patterns = Vec::from_iter(expressions.filter_map(|pattern| Regex::new(&format!("^(?:{pattern})")).ok()));
    let mut is_ignored = BTreeMap::new();
    for spec in model.weights.iter().map(|weight| &weight.spec).filter(|spec| spec.is_quantizable() && !spec.site.draft)
    {
        let module = spec.module();
        let is_listed = || {
            declared.ignore.iter().any(|entry| entry == module)
                || patterns.iter().any(|pattern| pattern.is_match(module))
        };
        let so_far = is_ignored.entry(spec.role.name()).or_insert(true);
        *so_far = *so_far && is_listed();
    }
    is_ignored.into_iter().filter(|(_, is_ignored)| *is_ignored).map(|(role, _)| role.to_owned()).collect()
}

fn config_error(model: &Model, problem: impl ToString) -> Error {
    narrowcast_weights::Error::config(&model.checkpoint, problem.to_string()).into()
}

/// `gpu` is the one that was named, or the default. `folder` is what the launch commands serve.
fn describe(
    outline: &Outline,
    options: &CapacityOptions,
    gpu: &GpuModel,
    folder: &str,
) -> Result<CapacityReport, Error> {
    let model = outline.model;
    let sparsity = sparsity(model)?;
    let context = ContextLength::new(model, max_positions(model)?, options);
    let experts = expert_use(model, sparsity.as_ref());
    let mut report = report_of_sizes(outline, options, gpu, experts, &context);

    let Some((architecture, sparsity)) = model.architecture.as_ref().zip(sparsity) else {
        let problem = "is of no known family, so its cache and its splits are not known";
        if options.names_hardware() {
            return Err(config_error(model, format!("{problem}. Leave the GPU and the split out for its sizes alone")));
        }
        report.warnings.push(format!("the model {problem}"));
        return Ok(report);
    };
    let subject = subject_of(outline, options, architecture, &sparsity, context, folder);
    report.caches = cache_sizes(&subject.cache, subject.context.tokens, gpu.generation());
    report.kv_bytes_per_request = Some(kv_bytes_per_request(&report.caches));
    report.assumptions.push(
        "engines measure their overhead when they start, so cache sizes are estimates; --overhead sets it".into(),
    );

    if options.names_hardware() {
        add_setups(&mut report, &subject, gpu)?;
    } else {
        report.fewest = GpuModel::known().par_iter().filter_map(|gpu| subject.on_fewest(gpu)).collect();
        let refusals = GpuModel::known()
            .iter()
            .filter(|_| report.context_refusal.is_none())
            .filter_map(|gpu| subject.refusal_on(gpu));
        report.gpu_refusals = Vec::from_iter(BTreeSet::from_iter(refusals));
    }
    Ok(report)
}

/// `None` for an unknown architecture.
fn sparsity(model: &Model) -> Result<Option<Sparsity>, Error> {
    let Some((family, architecture)) = model.family.zip(model.architecture.as_ref()) else { return Ok(None) };
    family.sparsity(architecture, model.config()).map(Some).map_err(|error| config_error(model, error))
}

/// `None` for an unknown family.
fn max_positions(model: &Model) -> Result<Option<usize>, Error> {
    let Some(family) = model.family else { return Ok(None) };
    family.max_positions(model.config()).map(Some).map_err(|error| config_error(model, error))
}

/// An unknown architecture is read by the usual key, and without that a token is taken to use every expert.
fn expert_use(model: &Model, sparsity: Option<&Sparsity>) -> ExpertUse {
    let total = model.expert_count().max(1);
    let declared = match sparsity {
        Some(known) => Some(known.experts_per_token),
        None => model.config().text_config().optional_size("num_experts_per_tok").ok().flatten(),
    };
    ExpertUse { per_token: declared.unwrap_or(total).min(total), total }
}

/// The part of the report that any architecture has, with no cache and no setup.
fn report_of_sizes(
    outline: &Outline,
    options: &CapacityOptions,
    gpu: &GpuModel,
    experts: ExpertUse,
    context: &ContextLength,
) -> CapacityReport {
    let model = outline.model;
    let ModelSizes { schemes, groups } =
        model_sizes(model, options.engine, Cluster { generation: gpu.generation(), ..Cluster::ONE }, experts);
    CapacityReport {
        version: 1,
        model: options.model.display().to_string(),
        family: model.family.map(|family| family.model_type.to_owned()),
        scheme: None,
        has_recipe: options.recipe.is_some(),
        total_params: groups.iter().filter(|group| group.counted).map(|group| group.params).sum(),
        active_params: groups.iter().map(|group| group.active_params).sum(),
        weight_bytes: model.weights.iter().zip(&outline.formats).map(|(weight, &format)| weight.bytes_as(format)).sum(),
        schemes,
        groups,
        context: context.tokens as u64,
        context_limit: context.limit.map(|limit| limit as u64),
        context_refusal: context.refusal.clone(),
        kv_bytes_per_request: None,
        caches: Vec::new(),
        engine: options.engine_or_default(),
        kv_dtype: options.kv_dtype,
        fits: context.refusal.is_some().then_some(false),
        setup: None,
        nearest: None,
        splits: Vec::new(),
        fewest: Vec::new(),
        gpu_refusals: Vec::new(),
        advice: Vec::new(),
        assumptions: Vec::new(),
        warnings: Vec::new(),
    }
}

/// Adds the verdict on the hardware that was named, and the alternatives.
fn add_setups(report: &mut CapacityReport, subject: &Subject, gpu: &GpuModel) -> Result<(), Error> {
    let setup = choose_setup(subject, gpu)?;
    let gpus = setup.gpus as usize;
    if !setup.fits {
        report.nearest = subject.nearest(gpu, gpus);
    }
    report.advice.extend(fraction_advice(subject, gpu, &setup));
    report.fits = Some(setup.fits);
    report.splits = subject.splits(gpu, gpus);
    report.advice.extend(pipeline_advice(&setup, &report.splits));
    report.setup = Some(setup);
    Ok(())
}

/// Says so if a longer pipeline would serve many more requests, since the search passes such ones over.
fn pipeline_advice(setup: &Setup, splits: &[Setup]) -> Option<String> {
    let longer = splits.iter().filter(|other| other.fits && other.pp > setup.pp && other.replicas == setup.replicas);
    let rates = longer.filter_map(|other| Some((other, other.requests_per_second?)));
    let (best, rate) = rates.max_by(|(_, left), (_, right)| left.total_cmp(right))?;
    let gain = rate / setup.requests_per_second?;
    (gain > NOTABLE_GAIN).then(|| {
        format!("for batch work, {} may serve {gain:.1} times as many requests, but each more slowly", best.split_flags)
    })
}

/// Says so if a higher memory fraction would hold many more requests.
fn fraction_advice(subject: &Subject, gpu: &GpuModel, setup: &Setup) -> Option<String> {
    let parallel = Parallel { tp: setup.tp as usize, ep: setup.ep as usize, dp: setup.dp as usize };
    let split = GpuSplit { parallel, pp: setup.pp as usize, replicas: setup.replicas as usize };
    let higher = subject.setup_at(gpu, split, Some(HIGH_MEMORY_FRACTION));
    (higher.fits && higher.requests > NOTABLE_GAIN * setup.requests).then(|| {
        format!(
            "with --memory-fraction {HIGH_MEMORY_FRACTION}, the cache holds {:.1} requests rather than {:.1}. That leaves less for activations, so try it under load",
            higher.requests, setup.requests
        )
    })
}

/// The split that was asked for, or else the best on the GPUs that were, or else the best on the fewest. If no number
/// of GPUs holds the model, it is the best on one node.
fn choose_setup(subject: &Subject, gpu: &GpuModel) -> Result<Setup, Error> {
    if let Some(split) = subject.options.split()? {
        check_split(subject, split)?;
        return Ok(subject.setup(gpu, split));
    }
    Ok(match subject.options.gpus {
        Some(gpus) => subject.best_split(gpu, gpus),
        None => subject.on_fewest(gpu).unwrap_or_else(|| subject.best_split(gpu, gpu.per_node())),
    })
}

fn check_split(subject: &Subject, split: GpuSplit) -> Result<(), Error> {
    let GpuSplit { parallel: Parallel { ep, .. }, pp, .. } = split;
    let architecture = subject.cache.architecture;
    let layers = architecture.layers.len();
    if pp > layers {
        return Err(Error::options(format!("--pp {pp} is more than the model's {layers} layers. Lower it")));
    }
    if ep > 1 && architecture.experts().is_none() {
        return Err(Error::options(format!("--ep {ep} divides experts, and this model has none. Use --tp")));
    }
    Ok(())
}
