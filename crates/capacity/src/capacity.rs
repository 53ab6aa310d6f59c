//! The report from end to end.

use std::path::Path;

use narrowcast_arch::{Config, Reach};
use narrowcast_checkpoint::{CONFIG, Store};
use narrowcast_job::Source;
use narrowcast_plan::{Engine, Outline, Parallel, Plan, Scheme, adapt};
use narrowcast_weights::Model;
use rayon::prelude::*;

use crate::cache::Cache;
use crate::engines::context_limit;
use crate::gpu::{Gpu, KNOWN};
use crate::ranks::Ranks;
use crate::search::{best, counts};
use crate::setup::{LONGEST_CONTEXT, Subject};
use crate::sizes::{recipe_of, sizes};
use crate::{CapacityOptions, CapacityReport, Error};

/// For a config that gives no limit.
const DEFAULT_CONTEXT: usize = 8192;

/// Reads no weights. A setup that does not fit is a report whose `fits` is false, not an error.
pub fn capacity(options: &CapacityOptions) -> Result<CapacityReport, Error> {
    options.check()?;
    let (path, parallel) = (options.model.as_path(), options.split()?.map_or(Parallel::ONE, |(parallel, _)| parallel));
    let is_config = path.is_file() && path.extension().is_none_or(|ending| ending != "safetensors" && ending != "gguf");
    let source = if is_config { Source::config(path)? } else { Source::open(path)? };

    let is_bare =
        source.files().contains_key(CONFIG) && !source.files().keys().any(|file| file.ends_with(".safetensors"));
    let mut model = if is_bare { Model::from_config(&source)? } else { Model::open(&source)? };

    let scheme = options.scheme.or(is_bare.then(|| declared_scheme(model.config())));
    if let Some(scheme) = scheme {
        adapt(&mut model, &recipe_of(scheme, options.engine));
    }
    let outline = match scheme {
        Some(scheme) => Outline::planned(&model, &recipe_of(scheme, options.engine), parallel)?,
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
    options.engine = plan.recipe.engine.filter(|&engine| engine == Engine::Sglang);
    describe(&plan.outline(), &options, ".", ".").ok()
}

fn declared_scheme(config: Config) -> Scheme {
    let section = config.section("quantization_config").or(config.text_config().section("quantization_config"));
    let Some(section) = section else { return Scheme::Bf16 };
    let groups = section.section("config_groups").into_iter().flat_map(|groups| groups.0.values());
    let has = |strategy: &str| groups.clone().any(|group| group["weights"]["strategy"] == strategy);
    let blocks = has("block") || section.get("weight_block_size").is_some();
    match (
        has("group")
            || [section.text("quant_method"), section.text("routed_experts_quant_method")].contains(&Some("mxfp4")),
        blocks,
    ) {
        (true, true) => Scheme::Mxfp4Fp8,
        (true, false) => Scheme::Mxfp4,
        (false, true) => Scheme::Fp8Block,
        (false, false) => Scheme::Fp8Channel,
    }
}

fn describe(outline: &Outline, options: &CapacityOptions, name: &str, folder: &str) -> Result<CapacityReport, Error> {
    let model = outline.model;
    let fault = |problem: String| narrowcast_weights::Error::config(&model.checkpoint, problem);
    let reach = model
        .architecture
        .as_ref()
        .map(|known| Reach::from_config(known, model.config()))
        .transpose()
        .map_err(|error| fault(error.to_string()))?;
    let setting = |key| model.config().text_config().optional_size(key).ok().flatten();
    let experts = model.weights.iter().filter_map(|weight| weight.spec.site.expert).max().map_or(1, |last| last + 1);
    let visited =
        reach.as_ref().map(|reach| reach.visited).or(setting("num_experts_per_tok")).unwrap_or(experts).min(experts);
    let (schemes, groups) = sizes(model, options.engine, [visited, experts]);
    let engine = options.engine.unwrap_or(Engine::Vllm);
    let limit = context_limit(engine, model.config(), reach.as_ref().map(|reach| reach.positions));
    let context = options.context.or(limit.map(|limit| limit.min(LONGEST_CONTEXT))).unwrap_or(DEFAULT_CONTEXT);
    let refusal = limit.filter(|&limit| limit < context).map(|limit| {
        format!("{engine} refuses a context of {context} tokens, since this model's config allows {limit}")
    });
    let mut report = CapacityReport {
        version: 1,
        model: name.to_owned(),
        family: model.family().map(|family| family.name().to_owned()),
        scheme: None,
        total_params: groups.iter().filter(|group| group.counted).map(|group| group.params).sum(),
        active_params: groups.iter().map(|group| group.active_params).sum(),
        weight_bytes: model.weights.iter().zip(&outline.actions).map(|(weight, action)| action.bytes(weight)).sum(),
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
    let Some((architecture, reach)) = model.architecture.as_ref().zip(reach) else {
        let problem = "is of no known family, so its cache and its splits are not known";
        report.warnings.push(format!("the model {problem}"));
        return if names_hardware {
            Err(fault(format!("{problem}. Leave the GPU and the split out for its sizes alone")).into())
        } else {
            Ok(report)
        };
    };
    let (ranks, cache) = (Ranks::new(outline, architecture), Cache::new(architecture, &reach.windows));
    report.caches = cache.sizes(context);
    report.kv_bytes_per_request = Some(
        report
            .caches
            .iter()
            .filter(|cache| cache.kind != "linear")
            .fold(0, |sum, cache| cache.bytes_per_request[0].saturating_add(sum)),
    );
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
        indexed_keys: reach.indexed_keys,
        folder,
    };
    if names_hardware {
        place(&subject, &Gpu::chosen(options)?, &mut report)?;
    } else {
        report.fewest = KNOWN.par_iter().filter_map(|gpu| subject.first_fit(gpu, counts(gpu))).collect();
    }
    Ok(report)
}

fn place(subject: &Subject, gpu: &Gpu, report: &mut CapacityReport) -> Result<(), Error> {
    let (options, architecture) = (subject.options, subject.cache.architecture);
    let setup = match (options.split()?, options.gpus) {
        (Some((_, pp)), _) if pp > architecture.layers => {
            return Err(Error::options(format!(
                "--pp {pp} is more than the model's {} layers. Lower it",
                architecture.layers
            )));
        }
        (Some((Parallel { ep: ep @ 2.., .. }, _)), _) if architecture.experts.is_none() => {
            return Err(Error::options(format!("--ep {ep} divides experts, and this model has none. Use --tp")));
        }
        (Some((parallel, pp)), _) => Some(subject.setup(gpu, parallel, pp)),
        (None, Some(gpus)) => best(gpu, &subject.splits(gpu, gpus)),
        (None, None) => subject.first_fit(gpu, counts(gpu)).or_else(|| best(gpu, &subject.splits(gpu, gpu.per_node()))),
    };
    let setup = setup.expect("every count has a split");
    report.nearest = (!setup.fits).then(|| subject.nearest(gpu, setup.gpus as usize)).flatten();
    (report.fits, report.splits) = (Some(setup.fits), subject.splits(gpu, setup.gpus as usize));
    report.setup = Some(setup);
    if gpu.amd {
        report
            .warnings
            .push("verdicts are those of the engines' CUDA loaders; their ROCm paths have not been checked".into());
    }
    Ok(())
}
