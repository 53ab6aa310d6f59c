//! Holds every tensor of the candidate against its source, whether or not the text reaches it.

mod difference;
mod smoothing;

use std::collections::{BTreeMap, HashMap};

use narrowcast_arch::Role;
use narrowcast_codec::Kernels;
use narrowcast_decoder::RunnableModel;
use narrowcast_weights::Weight;
use rayon::prelude::*;

use self::difference::{Difference, Factors, Measure};
use crate::{Check, Error, Failure, TensorReport, TensorsReport, gate};

const LISTED_FAILURES: usize = 100;
const LISTED_WORST: usize = 5;
/// How much further than the whole tensor one row or block may be off.
const PART_ALLOWANCE: f64 = 2.5;

/// A tensor of both models.
struct Pair<'a> {
    weights: [&'a Weight; 2],
    limit: f64,
    /// What undoes the rescalings that have been accepted.
    factors: Factors,
    difference: Difference,
}

impl Pair<'_> {
    /// What is wrong with it, if anything.
    fn fault(&self) -> Option<String> {
        let Difference { whole, part, judged_part, place } = &self.difference;
        let limit = self.limit;
        let over = |error: f64, limit: f64| {
            format!("differs from the source by {:.1}%, over the limit of {:.1}%", 100.0 * error, 100.0 * limit)
        };
        match () {
            () if !whole.is_finite() => Some("has NaN, infinite or enormous values".to_owned()),
            () if *whole > limit => Some(over(*whole, limit)),
            () if *judged_part > PART_ALLOWANCE * limit => {
                Some(format!("{}, in {place}", over(*part, PART_ALLOWANCE * limit)))
            }
            () => None,
        }
    }
}

pub(crate) struct TensorComparison<'a> {
    measure: Measure<'a>,
    limit: Option<f64>,
    /// The source's tensors that have yet to be compared, by their turn.
    waiting: BTreeMap<Option<usize>, Vec<&'a Weight>>,
    /// The candidate's tensors that have not been matched.
    unmatched: HashMap<&'a str, &'a Weight>,
    report: TensorsReport,
    failures: Vec<Failure>,
}

impl<'a> TensorComparison<'a> {
    pub fn new(models: [&'a RunnableModel<'a>; 2], limit: Option<f64>, kernels: Kernels) -> Self {
        let mut waiting = BTreeMap::<_, Vec<_>>::new();
        for weight in &models[0].model.weights {
            let turn = match (weight.spec.role, weight.spec.site.layer) {
                (Role::Embedding, None) => None,
                (Role::Vision, _) | (_, None) => Some(usize::MAX),
                (_, layer) => layer,
            };
            waiting.entry(turn).or_default().push(weight);
        }
        let unmatched = models[1].model.weights.iter().map(|weight| (weight.spec.name.as_str(), weight)).collect();
        Self {
            measure: Measure { models, kernels },
            limit,
            waiting,
            unmatched,
            report: TensorsReport::default(),
            failures: Vec::new(),
        }
    }

    /// Compares what has not been, up to and with a layer.
    pub fn through(&mut self, layer: usize) -> Result<(), Error> {
        while let Some(entry) = self.waiting.first_entry().filter(|entry| *entry.key() <= Some(layer)) {
            let (turn, sources) = entry.remove_entry();
            let mut matched = Vec::new();
            for source in sources {
                matched.extend(self.partner(source).map(|candidate| [source, candidate]));
            }
            let heads = self.measure.models.map(RunnableModel::head);
            if turn == Some(usize::MAX) && heads[0].spec.role != heads[1].spec.role {
                matched.push(heads);
            }
            let pair = |weights: [&'a Weight; 2]| {
                let limit = self.limit.unwrap_or(gate::defaults_of(weights[1]).max_tensor_error);
                let factors = Factors::default();
                Ok(Pair { weights, limit, difference: self.measure.difference(weights, &factors)?, factors })
            };
            let mut pairs = matched.into_par_iter().map(pair).collect::<Result<Vec<_>, Error>>()?;
            let rescaled = turn
                .filter(|&turn| turn != usize::MAX)
                .map_or(Ok(0), |layer| smoothing::allow(&self.measure, layer, &mut pairs))?;
            self.report.rescaled += rescaled as u64;
            pairs.iter().for_each(|pair| self.record(pair));
        }
        Ok(())
    }

    fn partner(&mut self, source: &Weight) -> Option<&'a Weight> {
        self.report.compared += 1;
        let found = self.unmatched.remove(source.spec.name.as_str());
        let may_go = source.spec.optional || source.spec.role == Role::KvScale;
        match found {
            // A cache's scale belongs to the quantized model, and has no true value.
            _ if source.spec.role == Role::KvScale => {}
            Some(found) if found.spec.shape == source.spec.shape => return Some(found),
            Some(found) => {
                self.fail(source, format!("has shape {:?}, and its source {:?}", found.spec.shape, source.spec.shape))
            }
            None if may_go || source.spec.role == Role::Head => {}
            None => self.fail(source, "is missing".into()),
        }
        None
    }

    fn record(&mut self, pair: &Pair) {
        let candidate = pair.weights[1];
        let error = pair.difference.whole;
        if let Some(fault) = pair.fault() {
            let stored = self.measure.models[1].model.source_name(candidate);
            let within =
                if stored.starts_with(&candidate.spec.name) { String::new() } else { format!(" (stored in {stored})") };
            self.fail(candidate, fault + &within);
        }
        if error == 0.0 {
            self.report.identical += u64::from(pair.factors.is_none());
            return;
        }
        let worst = &mut self.report.worst;
        worst.push(TensorReport {
            name: candidate.spec.name.clone(),
            format: candidate.storage(),
            relative_error: error,
            limit: pair.limit,
        });
        worst
            .sort_by(|left, right| (right.relative_error / right.limit).total_cmp(&(left.relative_error / left.limit)));
        worst.truncate(LISTED_WORST);
    }

    fn fail(&mut self, weight: &Weight, fault: String) {
        self.report.failed += 1;
        if self.failures.len() < LISTED_FAILURES {
            let name = &weight.spec.name;
            let layer = weight.spec.site.layer.filter(|_| weight.spec.role != Role::Vision);
            let message = format!("tensor {name} {fault}");
            self.failures.push(Failure {
                check: Check::Tensor,
                message,
                layer: layer.map(|layer| layer as u64),
                tensor: Some(name.clone()),
            });
        }
    }

    /// The summary, the failures and the warnings.
    pub fn finish(self) -> (Option<TensorsReport>, Vec<Failure>, Vec<String>) {
        let is_stray =
            |weight: &&Weight| !weight.spec.optional && !matches!(weight.spec.role, Role::KvScale | Role::Head);
        let stray: Vec<_> = self.unmatched.into_values().filter(is_stray).map(|weight| &weight.spec.name).collect();
        let warning = stray
            .iter()
            .min()
            .map(|name| format!("the source lacks {} of the candidate's tensors, such as {name}", stray.len()));
        (Some(self.report), self.failures, Vec::from_iter(warning))
    }
}

/// Why a model's own logits are not finite: its first such tensor, if it has one.
pub(crate) fn not_finite(runnable: &RunnableModel, kernels: Kernels) -> Error {
    let measure = Measure { models: [runnable; 2], kernels };
    let fault = runnable
        .model
        .weights
        .par_iter()
        .find_map_first(|weight| measure.difference([weight; 2], &Factors::default()).err());
    let problem = "overflows f32 on this text, though its weights are finite. Check its scales and its config";
    fault.unwrap_or_else(|| Error::input(runnable.model.checkpoint.store.name(), problem))
}
