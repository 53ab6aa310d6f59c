//! From the divergence of each trial to what each group loses in each format.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::trials::Track;
use crate::{Choice, Group, TrialPlan};

/// What a model's groups lose under plain rounding, as mean KL divergences from the source in nats.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sensitivity {
    /// By layer, and within that by the role that stands for a group.
    pub layers: Vec<BTreeMap<String, GroupSensitivity>>,
}

/// That of one group.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GroupSensitivity {
    /// How many tokens its trials had.
    pub tokens: u64,
    /// By the name of the format.
    pub formats: BTreeMap<String, FormatLoss>,
}

/// What a group loses in one format.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct FormatLoss {
    /// With all other groups exact.
    pub alone: f64,
    /// Its part of what they lose together. Over all groups, these add up to the uniform model's divergence.
    pub share: f64,
}

impl Sensitivity {
    /// `divergences` has an entry for each row of the plan, and `layer_errors` one for each format of each group.
    pub(crate) fn estimate(groups: &[Group], plan: &TrialPlan, divergences: &[f64], layer_errors: &[Vec<f64>]) -> Self {
        let source_rows = plan.source_rows();
        // The coarsest uniform model has the first rows, in the source's order.
        let coarsest = &divergences[..source_rows.len()];
        let coarsest_mean = coarsest.iter().sum::<f64>() / coarsest.len() as f64;
        // Some text loses more than other text, so a figure is taken relative to the coarsest model's on the same tokens.
        let on_whole_text = |tracks: &[Track]| {
            let own: f64 = tracks.iter().flat_map(|track| &divergences[track.rows.clone()]).sum();
            let of_coarsest: f64 =
                tracks.iter().flat_map(Track::source_rows).map(|row| coarsest[row - source_rows.start]).sum();
            coarsest_mean * ratio(own, of_coarsest)
        };

        let mut layers = vec![BTreeMap::new(); groups.last().map_or(0, |last| last.layer + 1)];
        let mut sums_alone = BTreeMap::new();
        for ((group, tracks), errors) in groups.iter().zip(&plan.trials).zip(layer_errors) {
            let mut formats = BTreeMap::new();
            // The later layers magnify a group's error alike in every format.
            for ((format, _), &error) in group.roundings().zip(errors) {
                let alone = on_whole_text(tracks) * ratio(error, errors[0]);
                *sums_alone.entry(format.to_string()).or_insert(0.0) += alone;
                formats.insert(format.to_string(), FormatLoss { alone, share: 0.0 });
            }
            let tokens = tracks.iter().map(|track| track.rows.len() as u64).sum();
            layers[group.layer].insert(group.marker.name().to_owned(), GroupSensitivity { tokens, formats });
        }

        let uniform = BTreeMap::from_iter(
            plan.uniform.iter().map(|(format, tracks)| (format.to_string(), on_whole_text(tracks))),
        );
        for (format, loss) in layers.iter_mut().flat_map(BTreeMap::values_mut).flat_map(|group| &mut group.formats) {
            loss.share = uniform[format] * ratio(loss.alone, sums_alone[format]);
        }
        Self { layers }
    }

    /// Whether it has a figure for everything that these groups may lose.
    pub fn covers(&self, groups: &[Group]) -> bool {
        let is_sound = |loss: &FormatLoss| [loss.alone, loss.share].iter().all(|kl| (0.0..f64::INFINITY).contains(kl));
        groups.iter().all(|group| {
            let found = self.of(group);
            group
                .roundings()
                .all(|(format, _)| found.and_then(|found| found.formats.get(&format.to_string())).is_some_and(is_sound))
        })
    }

    /// `None` for a group that was not there when it was measured.
    pub fn of(&self, group: &Group) -> Option<&GroupSensitivity> {
        self.layers.get(group.layer)?.get(group.marker.name())
    }

    /// What a group loses under one of its choices.
    pub fn loss(&self, group: &Group, choice: Choice) -> FormatLoss {
        let measured = choice.rounding().and_then(|(format, _)| self.of(group)?.formats.get(&format.to_string()));
        measured.copied().unwrap_or_default()
    }
}

/// Weights that are on a format's grid already lose nothing, and leave nothing to divide by.
fn ratio(part: f64, whole: f64) -> f64 {
    if whole > 0.0 { part / whole } else { 0.0 }
}
