//! The report from end to end.

use std::path::Path;

use crate::Source;
use narrowcast_checkpoint::{CONFIG, Store};
use narrowcast_engines::memory::{Cache, GpuModel, RankWeights, context_limit};
use narrowcast_engines::{Engine, Outline, Parallel};
use narrowcast_plan::{Plan, Scheme, adapt, planned_outline};
use narrowcast_weights::{Model, QuantizationConfig};

use super::caches::{cache_sizes, kv_bytes_per_request};
use rayon::prelude::*;

use crate::Error;
use crate::capacity::search::{best, counts};
use crate::capacity::setup::{LONGEST_CONTEXT, Subject};
use crate::capacity::sizes::{recipe_of, sizes};
use crate::capacity::{CapacityOptions, CapacityReport};

/// For a config that gives no limit.
const DEFAULT_CONTEXT: usize = 8192;

/// Reads no weights. A setup that does not fit is a report whose `fits` is false, not an error.
pub fn capacity(options: &CapacityOptions) -> Result<CapacityReport, Error> {
    options.check()?;
    let path = options.model.as_path();
    let parallel = options.split()?.map_or(Parallel::ONE, |(parallel, _)| parallel);
    let is_config = path.is_file() && path.extension().is_none_or(|ending| ending != "safetensors" && ending != "gguf");
    let source = if is_config { Source::config(path)? } else { Source::open(path)? };

    let is_bare =
        source.files().contains_key(CONFIG) && !source.files().keys().any(|file| file.ends_with(".safetensors"));
    let mut model = if is_bare { Model::from_config(&source)? } else { Model::open(&source)? };

    let scheme = match options.scheme {
        None if is_bare => Some(declared_scheme(&model)?),
        given => given,
    };
    if let Some(scheme) = scheme {
        adapt(&mut model, &recipe_of(scheme, options.engine));
    }
    let outline = match scheme {
        Some(scheme) => planned_outline(&model, &recipe_of(scheme, options.engine), parallel)?,
        None => Outline::stored(&model),
    };
    let name = path.display().to_string();
    let mut report = describe(&outline, options, &name, if scheme.is_some() { "MODEL" } else { &name })?;
    report.scheme = scheme;
    if is_bare {
        report.assumptions.push(
            "tensors follow from the config: BF16 unless quantized, with its MTP layers, and a copy of a tied head only where a server needs one"
                .into(),
        );
    } else if scheme.is_none() {
        report.weight_bytes = model.checkpoint.tensors.iter().map(|tensor| tensor.span.len as u64).sum();
    }
    Ok(report)
}

/// The report that a conversion leaves in its output, where the model is `.`.
pub fn of_conversion(plan: &Plan) -> Option<CapacityReport> {
    let mut options = CapacityOptions::new(Path::new("."));
    options.engine = plan.recipe.engine.filter(|engine| engine.is_server());
    describe(&plan.outline(), &options, ".", ".").ok()
}

/// The scheme that a config without its weights declares.
fn declared_scheme(model: &Model) -> Result<Scheme, Error> {
    let declared = QuantizationConfig::read(model.config())
        .map_err(|problem| narrowcast_weights::Error::config(&model.checkpoint, problem))?;
    Ok(Scheme::nearest_to(&declared.map(|declared| declared.formats()).unwrap_or_default()))
}

fn describe(outline: &Outline, options: &CapacityOptions, name: &str, folder: &str) -> Result<CapacityReport, Error> {
    let model = outline.model;
    let fault = |problem: String| narrowcast_weights::Error::config(&model.checkpoint, problem);
    let known = model.family.zip(model.architecture.as_ref());
    let unusable = |error: narrowcast_arch::Error| fault(error.to_string());
    let sparsity = known.map(|(family, known)| family.sparsity(known, model.config())).transpose().map_err(unusable)?;
    let positions = model.family.map(|family| family.max_positions(model.config())).transpose().map_err(unusable)?;
    let setting = |key| model.config().text_config().optional_size(key).ok().flatten();
    let experts = model.expert_count().max(1);
    let visited = sparsity
        .as_ref()
        .map(|sparsity| sparsity.experts_per_token)
        .or(setting("num_experts_per_tok"))
        .unwrap_or(experts)
        .min(experts);
    let (schemes, groups) = sizes(model, options.engine, [visited, experts]);
    let engine = options.engine.unwrap_or(Engine::DEFAULT);
    let limit = context_limit(engine, model.config(), positions);
    let context = options.context.or(limit.map(|limit| limit.min(LONGEST_CONTEXT))).unwrap_or(DEFAULT_CONTEXT);
    let refusal = limit.filter(|&limit| limit < context).map(|limit| {
        format!("{engine} refuses a context of {context} tokens, since this model's config allows {limit}")
    });
    let mut report = CapacityReport {
        version: 1,
        model: name.to_owned(),
        family: model.family.map(|family| family.model_type.to_owned()),
        scheme: None,
        total_params: groups.iter().filter(|group| group.counted).map(|group| group.params).sum(),
        active_params: groups.iter().map(|group| group.active_params).sum(),
        weight_bytes: model.weights.iter().zip(&outline.formats).map(|(weight, &format)| weight.bytes_as(format)).sum(),
        schemes,
        groups,
        context: context as u64,
        context_limit: limit.map(|limit| limit as u64),
        context_refusal: refusal.clone(),
        kv_bytes_per_request: None,
        caches: Vec::new(),
        engine,
        kv_dtype: options.kv_dtype,
        fits: refusal.as_ref().map(|_| false),
        setup: None,
        nearest: None,
        splits: Vec::new(),
        fewest: Vec::new(),
        assumptions: Vec::new(),
        warnings: Vec::new(),
    };
    let names_hardware =
        options.gpu.is_some() || options.gpu_memory.is_some() || options.gpus.is_some() || options.split()?.is_some();
    let Some((architecture, sparsity)) = model.architecture.as_ref().zip(sparsity) else {
        let problem = "is of no known family, so its cache and its splits are not known";
        report.warnings.push(format!("the model {problem}"));
        return if names_hardware {
            Err(fault(format!("{problem}. Leave the GPU and the split out for its sizes alone")).into())
        } else {
            Ok(report)
        };
    };
    let ranks = RankWeights::new(outline, architecture);
    let cache = Cache::new(architecture, &sparsity.windows);
    report.caches = cache_sizes(&cache, context);
    report.kv_bytes_per_request = Some(kv_bytes_per_request(&report.caches));
    report.assumptions.push(
        "engines measure their overhead when they start, so cache sizes are estimates; --overhead sets it".into(),
    );

    let subject = Subject {
        outline,
        options,
        ranks,
        cache,
        context,
        context_limit: limit,
        context_refusal: refusal,
        visited,
        indexed_keys: sparsity.indexed_keys,
        folder,
    };
    if names_hardware {
        place(
            &subject,
            &GpuModel::chosen(options.gpu.as_deref(), options.gpu_memory).map_err(Error::options)?,
            &mut report,
        )?;
    } else {
        report.fewest = GpuModel::known().par_iter().filter_map(|gpu| subject.first_fit(gpu, counts(gpu))).collect();
    }
    Ok(report)
}

fn place(subject: &Subject, gpu: &GpuModel, report: &mut CapacityReport) -> Result<(), Error> {
    let options = subject.options;
    let architecture = subject.cache.architecture;
    let setup = match (options.split()?, options.gpus) {
        (Some((_, pp)), _) if pp > architecture.layers.len() => {
            return Err(Error::options(format!(
                "--pp {pp} is more than the model's {} layers. Lower it",
                architecture.layers.len()
            )));
        }
        (Some((Parallel { ep: ep @ 2.., .. }, _)), _) if architecture.experts().is_none() => {
            return Err(Error::options(format!("--ep {ep} divides experts, and this model has none. Use --tp")));
        }
        (Some((parallel, pp)), _) => Some(subject.setup(gpu, parallel, pp)),
        (None, Some(gpus)) => best(gpu, &subject.splits(gpu, gpus)),
        (None, None) => subject.first_fit(gpu, counts(gpu)).or_else(|| best(gpu, &subject.splits(gpu, gpu.per_node()))),
    };
    let setup = setup.expect("every count has a split");
    report.nearest = (!setup.fits).then(|| subject.nearest(gpu, setup.gpus as usize)).flatten();
    report.fits = Some(setup.fits);
    report.splits = subject.splits(gpu, setup.gpus as usize);
    report.setup = Some(setup);
    if gpu.amd {
        report
            .warnings
            .push("verdicts are those of the engines' CUDA loaders; their ROCm paths have not been checked".into());
    }
    Ok(())
}
