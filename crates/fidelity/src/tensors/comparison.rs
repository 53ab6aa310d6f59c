//! Matches the tensors of two models by name, a layer at a time, and keeps the tally.

use std::collections::{BTreeMap, HashMap};

use narrowcast_arch::Role;
use narrowcast_codec::Kernels;
use narrowcast_decoder::RunnableModel;
use narrowcast_weights::Weight;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::pair::Pair;
use super::read::{Factors, Measure};
use super::resemblance::Resemblance;
use super::{Tolerance, smoothing};
use crate::baseline::BaseWeights;
use crate::{Check, Error, Failure, TensorReport, TensorsReport};

/// How many failing tensors a report names. It counts them all.
const LISTED_FAILURES: usize = 100;
/// How many of the tensors that are nearest to their limits a report names.
const LISTED_WORST: usize = 5;

/// When a tensor is compared. The order is that of the forward pass.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Turn {
    Embedding,
    Layer(usize),
    /// The final norm, the head, a vision tower and whatever else is in no decoder layer.
    Last,
}

impl Turn {
    fn of(weight: &Weight) -> Self {
        match (weight.spec.role, weight.spec.site.layer) {
            (Role::Embedding, None) => Self::Embedding,
            (Role::Vision, _) | (_, None) => Self::Last,
            (_, Some(layer)) => Self::Layer(layer),
        }
    }
}

/// What the comparison of all tensors has found.
#[derive(Serialize, Deserialize)]
pub(crate) struct TensorFindings {
    pub report: TensorsReport,
    pub failures: Vec<Failure>,
    pub warnings: Vec<String>,
    /// How independent the candidate's rounding errors are of plain rounding's, in the groups where the two differ, from
    /// 0 to 1. It is high after a calibration or with another rule for scales, and low if nearly the same weights were
    /// rounded in the same way.
    pub independence: f64,
    /// Whether the candidate loses about as much of each tensor as plain rounding, so that it was not calibrated.
    pub is_plain: bool,
    /// The share of a fine-tune's change that the candidate has, in the median of the tuned tensors.
    pub update_kept: Option<f64>,
}

pub(crate) struct TensorComparison<'a> {
    measure: Measure<'a>,
    base: Option<&'a BaseWeights<'a>>,
    /// The source's tensors that have yet to be compared.
    waiting: BTreeMap<Turn, Vec<&'a Weight>>,
    /// The candidate's tensors that have not been matched.
    unmatched: HashMap<&'a str, &'a Weight>,
    /// The source's tensors that are no part of its model, and that the candidate lacks.
    left_out: Vec<&'a str>,
    report: TensorsReport,
    failures: Vec<Failure>,
    resemblance: Resemblance,
}

impl<'a> TensorComparison<'a> {
    /// `limit` is the user's, on a tensor's relative error.
    pub fn new(
        [source, candidate]: [&'a RunnableModel<'a>; 2],
        base: Option<&'a BaseWeights<'a>>,
        limit: Option<f64>,
        kernels: Kernels,
    ) -> Self {
        let mut waiting = BTreeMap::<_, Vec<_>>::new();
        for weight in &source.model.weights {
            waiting.entry(Turn::of(weight)).or_default().push(weight);
        }
        Self {
            measure: Measure { source, candidate, kernels, limit },
            base,
            waiting,
            unmatched: candidate.model.weights.iter().map(|weight| (weight.spec.name.as_str(), weight)).collect(),
            left_out: Vec::new(),
            report: TensorsReport::default(),
            failures: Vec::new(),
            resemblance: Resemblance::default(),
        }
    }

    /// Whether all that runs of the candidate has been plain rounding so far, value for value.
    pub fn is_baseline_so_far(&self) -> bool {
        !self.resemblance.has_left_baseline
    }

    /// Compares the tensors that are still waiting, up to and including those of `last`.
    pub fn compare_through(&mut self, last: Turn) -> Result<(), Error> {
        while let Some(entry) = self.waiting.first_entry().filter(|entry| *entry.key() <= last) {
            let (turn, sources) = entry.remove_entry();
            self.compare_turn(turn, sources)?;
        }
        Ok(())
    }

    fn compare_turn(&mut self, turn: Turn, sources: Vec<&'a Weight>) -> Result<(), Error> {
        let mut matched = Vec::new();
        for source in sources {
            if let Some(candidate) = self.take_counterpart(source) {
                matched.push([source, candidate]);
            }
        }
        // If only one model ties its head to its embedding, the two heads have different names.
        if let Some((source_head, candidate_head)) =
            self.measure.source.model.head().zip(self.measure.candidate.model.head())
            && turn == Turn::Last
            && source_head.spec.role != candidate_head.spec.role
        {
            matched.push([source_head, candidate_head]);
        }

        let mut pairs: Vec<_> =
            matched.into_par_iter().map(|weights| self.measure_pair(weights)).collect::<Result<_, _>>()?;
        if let Turn::Layer(layer) = turn {
            self.report.rescaled += smoothing::undo(&self.measure, layer, &mut pairs)? as u64;
        }
        for pair in &pairs {
            self.record(pair);
        }
        if let Some(base) = self.base {
            self.resemblance.add_updates(&self.measure, &pairs, base)?;
        }
        Ok(())
    }

    fn measure_pair(&self, weights: [&'a Weight; 2]) -> Result<Pair<'a>, Error> {
        let [_, candidate] = weights;
        let factors = Factors::default();
        let difference = self.measure.difference(weights, &factors)?;
        Ok(Pair { weights, given_limit: self.measure.limit, tolerance: Tolerance::of(candidate), factors, difference })
    }

    /// The candidate's tensor to compare with one of the source's. Records a failure if it is missing or misshapen.
    fn take_counterpart(&mut self, source: &'a Weight) -> Option<&'a Weight> {
        self.report.compared += 1;
        let found = self.unmatched.remove(source.spec.name.as_str());
        // A KV cache's scale belongs to the quantized model, and has no true value.
        if source.spec.role == Role::KvScale {
            return None;
        }
        let Some(candidate) = found else {
            if source.spec.role == Role::Other {
                self.left_out.push(&source.spec.name);
            } else if !may_be_absent(source) {
                self.fail(source, "is missing".into());
            }
            return None;
        };
        if candidate.spec.shape != source.spec.shape {
            self.fail(source, format!("has shape {:?}, and its source {:?}", candidate.spec.shape, source.spec.shape));
            return None;
        }
        Some(candidate)
    }

    fn record(&mut self, pair: &Pair) {
        let candidate = pair.candidate();
        if let Some(mut fault) = pair.fault() {
            let stored_name = self.measure.candidate.model.source_name(candidate);
            if !stored_name.starts_with(&candidate.spec.name) {
                fault += &format!(" (stored in {stored_name})");
            }
            self.fail(candidate, fault);
        }
        self.resemblance.add(pair);
        let relative_error = pair.difference.whole;
        if relative_error == 0.0 {
            self.report.identical += u64::from(pair.factors.is_identity());
            return;
        }
        let share_of_limit = |tensor: &TensorReport| tensor.relative_error / tensor.limit;
        let worst = &mut self.report.worst;
        worst.push(TensorReport {
            name: candidate.spec.name.clone(),
            format: candidate.storage(),
            relative_error,
            baseline_error: pair.baseline_error(),
            limit: pair.limit(),
        });
        worst.sort_by(|left, right| share_of_limit(right).total_cmp(&share_of_limit(left)));
        worst.truncate(LISTED_WORST);
    }

    fn fail(&mut self, weight: &Weight, fault: String) {
        self.report.failed += 1;
        if self.failures.len() < LISTED_FAILURES {
            let name = &weight.spec.name;
            let decoder_layer = weight.spec.site.layer.filter(|_| weight.spec.role != Role::Vision);
            self.failures.push(Failure {
                check: Check::Tensor,
                message: format!("tensor {name} {fault}"),
                layer: decoder_layer.map(|layer| layer as u64),
                tensor: Some(name.clone()),
            });
        }
    }

    /// Call it once everything is compared.
    pub fn finish(self) -> TensorFindings {
        let warnings = [self.extra_tensors_warning(), self.left_out_warning()].into_iter().flatten().collect();
        TensorFindings {
            report: self.report,
            failures: self.failures,
            warnings,
            independence: self.resemblance.independence(),
            is_plain: self.resemblance.is_plain(),
            update_kept: self.resemblance.update_kept(),
        }
    }

    /// A warning of the tensors that only the candidate has.
    fn extra_tensors_warning(&self) -> Option<String> {
        let extra = self.unmatched.values().filter(|weight| !may_be_absent(weight));
        let names: Vec<_> = extra.map(|weight| &weight.spec.name).collect();
        let example = names.iter().min()?;
        Some(format!("the source lacks {} of the candidate's tensors, such as {example}", names.len()))
    }

    /// The same for those that only the source has, and that no prediction depends on.
    fn left_out_warning(&self) -> Option<String> {
        let example = self.left_out.first()?;
        let count = self.left_out.len();
        Some(format!("the candidate lacks {count} tensors that are no part of the family's model, such as {example}"))
    }
}

/// Whether one model may have this tensor when the other does not.
fn may_be_absent(weight: &Weight) -> bool {
    weight.spec.optional || matches!(weight.spec.role, Role::KvScale | Role::Head)
}
