//! The search from end to end.

use std::time::Instant;

use narrowcast_codec::Kernels;
use narrowcast_compute::DeviceReport;
use narrowcast_decoder::RunnableModel;
use narrowcast_fidelity::{Stage, TextReport};
use narrowcast_plan::{Notes, Plan, Recipe, Scheme, adapt};
use narrowcast_search::{
    Choice, Choices, Group, MeasurementSetup, Point, Prediction, Proposal, Sensitivity, TrialPlan, measure,
};
use narrowcast_text::{Reader, Sample, Selection};
use narrowcast_weights::Model;
use narrowcast_writer::source_fingerprint;

use super::budget::Budget;
use super::measurements::MeasurementFile;
use super::{CurvePoint, SchemeLoss, SearchGroup, SearchOptions, SearchReport, recipe_file};
use crate::data::{DEFAULT_SEQUENCES, calibration_sample, token_fingerprint};
use crate::device::{Compute, on_backend};
use crate::verify::shards_in_order;
use crate::{Error, Source};

/// The version of the report's JSON format.
const REPORT_VERSION: u32 = 1;
/// With fewer tokens, a group's figure is often off by a factor of two.
const FEW_GROUP_TOKENS: u64 = 128;

pub(crate) fn search(options: &SearchOptions, progress: &(dyn Fn(Stage) + Sync)) -> Result<SearchReport, Error> {
    let started = Instant::now();
    options.check()?;
    let (workers, kernels) = options.resources.resolve()?;
    let source = Source::with_adapters(&options.source, &options.adapters, &options.resources)?;
    let search = Search { options, source: &source, kernels, progress };
    let mut report = workers.install(|| source.vouch_for(search.find_recipe()))?;
    recipe_file::write(&options.output, &report)?;
    report.warnings.extend(source.warnings());
    report.seconds = started.elapsed().as_secs_f64();
    Ok(report)
}

struct Search<'a> {
    options: &'a SearchOptions,
    source: &'a Source,
    kernels: Kernels,
    progress: &'a (dyn Fn(Stage) + Sync),
}

/// How a measurement ran.
struct Ran {
    device: DeviceReport,
    warning: Option<String>,
    memory_bytes: usize,
}

impl Search<'_> {
    fn find_recipe(&self) -> Result<SearchReport, Error> {
        let options = self.options;
        let mut unquantized = options.constraints();
        unquantized.scheme = Some(Scheme::Bf16);
        let mut model = self.source.model()?;
        let mut warnings = Vec::from_iter(model.use_trained_head()?);
        adapt(&mut model, &unquantized);
        let runnable = RunnableModel::new(&model, "Write its recipe by hand")?;
        let choices = Choices::new(&model, &options.constraints(), &options.schemes)?;
        let budget = Budget::new(options, &model, &choices)?;
        recipe_file::check_replaceable(options)?;

        let reader = Reader::new(Some(self.source)).undated();
        let mut sample = self.read_text(&reader, runnable.architecture.vocab)?;
        warnings.append(&mut sample.warnings);
        warnings.extend(runnable.warning());
        let file =
            MeasurementFile::new(options, [&fingerprint(&model, &unquantized)?, &token_fingerprint(&sample.sequences)]);
        let (sensitivity, ran) = match file.read(&choices.groups)? {
            Some(saved) => (saved, None),
            None => {
                let (measured, ran) = self.measure(&runnable, &choices.groups, &sample, reader.resident_bytes())?;
                file.write(self.source.vouch_for(Ok::<_, Error>(&measured))?)?;
                (measured, Some(ran))
            }
        };

        let (proposal, setup) = budget.spend(&sensitivity)?;
        let groups = describe(&choices.groups, &proposal, &sensitivity);
        warnings.extend(ran.as_ref().and_then(|ran| ran.warning.clone()));
        warnings.extend(few_tokens_warning(&groups));
        if proposal.is_restricted {
            warnings
                .push("a mix that would lose less was passed over, since the engine is not known to serve it".into());
        }
        let too_small = proposal.curve.partition_point(|point| point.bytes < budget.least_bytes);
        let curve = &proposal.curve[too_small.min(proposal.curve.len() - 1)..];
        let point_of = |point: &Point| CurvePoint { weight_bytes: point.bytes, predicted_kl: point.kl };
        Ok(SearchReport {
            version: REPORT_VERSION,
            source: options.source.display().to_string(),
            output: options.output.display().to_string(),
            weight_bytes: proposal.point.bytes,
            budget_bytes: options.size,
            predicted_kl: proposal.point.kl,
            curve: curve.iter().map(point_of).collect(),
            recipe: proposal.recipe,
            setup,
            groups,
            text: TextReport::of(&sample),
            measurements: file.path.display().to_string(),
            reused_measurements: ran.is_none(),
            memory_bytes: ran.as_ref().map(|ran| ran.memory_bytes as u64),
            device: ran.map(|ran| ran.device),
            warnings,
            seconds: 0.0,
        })
    }

    fn read_text(&self, reader: &Reader, vocab: usize) -> Result<Sample, Error> {
        let SearchOptions { text, resources, .. } = self.options;
        let selection = Selection { sequences: text.sequences.or(Some(DEFAULT_SEQUENCES)), ..text.selection()? };
        let sources = Vec::from_iter(text.open(resources)?.into_iter().map(|data| (data, 1.0)));
        calibration_sample(reader, &sources, &selection, vocab)
    }

    fn measure(
        &self,
        runnable: &RunnableModel,
        groups: &[Group],
        sample: &Sample,
        held_bytes: usize,
    ) -> Result<(Sensitivity, Ran), Error> {
        let resources = &self.options.resources;
        let compute = Compute::choose(resources, self.kernels)?;
        let layers = runnable.architecture.layers.len();
        let report_layer = |layer: usize| {
            let name = if layer < layers { format!("layer {layer}") } else { "logits".to_owned() };
            (self.progress)(Stage::new(&name, work_before(layer, layers), work_before(layers + 1, layers)));
        };
        let setup = MeasurementSetup {
            runnable,
            groups,
            plan: &TrialPlan::new(&sample.sequences, groups, |prefix, whole| runnable.runs_prefix_alike(prefix, whole)),
            budget: compute.budget,
            held_bytes,
            kernels: self.kernels,
            scratch: &resources.scratch.clone().unwrap_or_else(std::env::temp_dir),
            progress: &report_layer,
        };
        let run = || on_backend!(compute, |backend| measure(backend, &setup));
        let (sensitivity, memory_bytes) = self.source.fetching(shards_in_order(runnable), None, run)?;
        Ok((sensitivity, Ran { device: compute.report, warning: compute.warning, memory_bytes }))
    }
}

/// Each layer adds its trials to those that are running, so it takes longer than the one before.
fn work_before(layer: usize, layers: usize) -> u64 {
    (0..layer).map(|earlier| (layers / 4 + earlier + 1) as u64).sum()
}

fn fingerprint(model: &Model, unquantized: &Recipe) -> Result<String, Error> {
    Ok(source_fingerprint(&Plan::new(model, unquantized, Notes::default())?)?)
}

fn describe(groups: &[Group], proposal: &Proposal, sensitivity: &Sensitivity) -> Vec<SearchGroup> {
    let prediction = Prediction::new(sensitivity);
    let in_scheme = |group: &Group, choice: Choice| SchemeLoss {
        scheme: choice.scheme(),
        bytes: choice.bytes,
        kl: prediction.share(group, choice, proposal.point.kl),
        kl_alone: sensitivity.loss(group, choice).alone,
    };
    let described = groups.iter().zip(&proposal.taken).map(|(group, &chosen)| SearchGroup {
        layer: group.layer as u64,
        roles: group.role_names().into_iter().map(str::to_owned).collect(),
        tokens: sensitivity.of(group).map_or(0, |measured| measured.tokens),
        chosen: in_scheme(group, chosen),
        schemes: group.choices.iter().map(|&choice| in_scheme(group, choice)).collect(),
    });
    described.collect()
}

fn few_tokens_warning(groups: &[SearchGroup]) -> Option<String> {
    let fewest = groups.iter().map(|group| group.tokens).filter(|&tokens| tokens > 0).min()?;
    (fewest < FEW_GROUP_TOKENS).then(|| {
        format!("each group was measured on only {fewest} tokens, so the choice is rough. Give more text, or raise --sequences")
    })
}
