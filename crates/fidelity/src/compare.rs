//! A comparison from its inputs to its report.

use narrowcast_compute::Backend;
use narrowcast_decoder::RunnableModel;
use narrowcast_text::Reader;

use crate::figures::{self, Figures};
use crate::gate::{self, Judge, Previous, Thresholds};
use crate::measure::{Measurements, measure};
use crate::tensors::{self, Tolerance};
use crate::{
    BaselineKind, Error, JudgedModel, Limits, MeasurementCache, Saved, ServerReport, Session, TopLogprobs,
    VerifyReport, served,
};

/// The version of the report's JSON format.
const REPORT_VERSION: u32 = 1;

/// The source's index in each pair, and the candidate's.
pub(crate) const SOURCE: usize = 0;
pub(crate) const CANDIDATE: usize = 1;

/// What is compared. Each pair is of the source, then of the candidate.
pub struct Comparison<'a> {
    /// As the user named them.
    pub names: [String; 2],
    /// The checkpoints, even where a saved reference gives the source's logits.
    pub models: [Option<&'a RunnableModel<'a>>; 2],
    /// The files that give a side's logits.
    pub stand_ins: [Option<&'a Saved>; 2],
    /// A server's predictions after each token, if that is the candidate.
    pub server: Option<&'a [TopLogprobs]>,
    /// Where the measurements are kept for a later run.
    pub cache: Option<&'a MeasurementCache>,
    /// The model that the source was tuned from.
    pub base: Option<&'a RunnableModel<'a>>,
    /// The size of their vocabulary.
    pub vocab: usize,
    /// The user's limits.
    pub thresholds: Thresholds,
    /// The report of the last release.
    pub previous: Option<&'a Previous>,
    /// Whether the candidate's side rounds its inputs.
    pub rounds_inputs: bool,
    /// Turns ids into text.
    pub reader: &'a Reader<'a>,
}

impl<'a> Comparison<'a> {
    /// The most models that run side by side in a comparison of two checkpoints: those, the baseline, and any base as
    /// it is and rounded.
    pub fn most_running(has_base: bool) -> usize {
        if has_base { 5 } else { 3 }
    }

    /// The same for this one.
    pub fn running(&self) -> usize {
        let stand_ins = self.stand_ins.iter().flatten().count() + usize::from(self.server.is_some());
        Self::most_running(self.base.is_some()) - stand_ins - usize::from(self.baseline_kind().is_none())
    }

    pub(crate) fn running_sides(&self) -> [Option<&'a RunnableModel<'a>>; 2] {
        [SOURCE, CANDIDATE].map(|side| self.models[side].filter(|_| self.stand_ins[side].is_none()))
    }

    pub(crate) fn baseline_kind(&self) -> Option<BaselineKind> {
        match self.models {
            [Some(_), Some(_)] => Some(BaselineKind::PlainRounding),
            [Some(_), None] => Some(BaselineKind::PlainMxfp4),
            [None, Some(_)] => Some(BaselineKind::SimulatedRounding),
            [None, None] => None,
        }
    }
}

/// A report with every failure that the two sides show. [`gate::decide`] gives it its verdict.
pub fn compare<B: Backend>(comparison: &Comparison, backend: &B, session: &Session) -> Result<VerifyReport, Error> {
    let Comparison { ref names, models, rounds_inputs, reader, .. } = *comparison;
    let previous = comparison.previous.map(|previous| previous.for_texts(session)).transpose()?;
    let mut findings = served::compare(models)?;
    let (measurements, reused_measurements) = match comparison.cache {
        Some(cache) => cache.recall_or_measure(comparison, backend, session)?,
        None => (measure(comparison, backend, session)?, false),
    };
    let Measurements { sums, baseline, base, layers, cache_peaks, tensors, unused, coverage } = measurements;
    if sums.iter().any(|token| !token.mass[SOURCE].is_finite()) {
        return Err(match comparison.running_sides()[SOURCE] {
            Some(source) => tensors::not_finite(source, session.kernels),
            None => Error::input(&names[SOURCE], "gives NaN or infinite logits. Save it again"),
        });
    }
    if let Some(candidate) = models[CANDIDATE] {
        findings.failures.extend(served::check_kv_scales(candidate.model, &cache_peaks, session.kernels)?);
    }
    if let Some(tensors) = &tensors {
        findings.failures.extend_from_slice(&tensors.failures);
        findings.warnings.extend_from_slice(&tensors.warnings);
    }

    let figures = Figures::new(session, sums, baseline);
    let judge = Judge::new(&figures, comparison.thresholds, tensors.as_ref().map(|found| found.independence));
    let texts: Vec<_> = session.texts.iter().map(|text| judge.text_figures(text)).collect();
    let worst_layer = figures::worst_layer(&layers);
    judge.check(&texts, worst_layer, &mut findings);
    if let Some(previous) = previous {
        gate::check_previous(&texts, &previous, &mut findings);
    }
    let update = comparison.base.zip(base).map(|(model, sums)| {
        let weights_kept = tensors.as_ref().and_then(|found| found.update_kept);
        gate::judge_update(&figures, &sums, model.model.checkpoint.store.name(), weights_kept, &mut findings)
    });
    let is_plain = tensors.as_ref().is_some_and(|found| found.is_plain);
    let loss = gate::describe_loss(&texts, models[CANDIDATE], is_plain, worst_layer);

    let whole = judge.text_figures(&session.whole_text());
    let ran = comparison.running_sides().map(|model| model.is_some());
    Ok(VerifyReport {
        version: REPORT_VERSION,
        source: names[SOURCE].clone(),
        candidate: names[CANDIDATE].clone(),
        judged_source: JudgedModel::default(),
        judged_candidate: JudgedModel::default(),
        program: String::new(),
        passed: false,
        failures: findings.failures,
        loss,
        limits: Limits {
            max_kl: whole.max_kl,
            min_top1: whole.min_top1,
            defaults: Tolerance::coarsest(models[CANDIDATE]).name.to_owned(),
            source_confidence: figures.source_confidence(),
            widened: figures.baseline_kind().is_none(),
        },
        text: whole.text,
        texts,
        mean_kl: whole.mean_kl,
        kl_standard_error: whole.kl_standard_error,
        kl_percentiles: figures.percentiles(0..session.ids.len()),
        kl_histogram: figures.histogram(),
        top1: whole.top1,
        perplexity: whole.perplexity,
        source_perplexity: whole.source_perplexity,
        assistant: whole.assistant,
        baseline: judge.baseline_report(),
        update_kept: update.as_ref().and_then(|update| update.kept),
        base_kl: update.as_ref().map(|update| update.base_kl),
        base: update.map(|update| update.base),
        routing_changed: figures::routing_changed(&layers),
        layers,
        worst_tokens: figures.worst_tokens(reader),
        unavailable: figures::unavailable(tensors.is_some(), ran),
        tensors: tensors.map(|found| found.report),
        unused_tensors: unused,
        activations: models[CANDIDATE].filter(|_| rounds_inputs).map(figures::rounded_inputs),
        served_as: None,
        server: comparison.server.map(|predictions| ServerReport {
            top_logprobs: predictions[0].top.len() as u64,
            covered_mass: coverage.mass / predictions.len() as f64,
            least_kl: coverage.least_kl / predictions.len() as f64,
        }),
        recorded: false,
        reused_measurements,
        warnings: [session.warnings.clone(), findings.warnings].concat(),
        device: session.device.clone(),
        memory_bytes: session.schedule.peak_bytes as u64,
        spilled: session.schedule.spills(),
        seconds: 0.0,
    })
}
