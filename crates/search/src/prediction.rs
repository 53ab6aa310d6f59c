//! What groups lose together, from what each loses alone.
//!
//! Their errors interact, so divergences do not quite add up. Each group has a part, and parts that add up to `x` give a
//! divergence of `x / (1 + k x)`. That is right for one small group, and `k` makes it right for the coarsest uniform model.

use std::collections::BTreeMap;

use crate::{Choice, FormatLoss, Group, Sensitivity};

/// The divergence of any mix of formats.
pub struct Prediction<'a> {
    sensitivity: &'a Sensitivity,
    /// For each format, the sums over all groups.
    totals: BTreeMap<&'a str, FormatLoss>,
    /// The largest of those. Nothing is known of the interaction beyond it.
    coarsest: FormatLoss,
    /// `k`, which is negative where errors make each other worse.
    interaction: f64,
}

impl<'a> Prediction<'a> {
    /// Fits the interaction.
    pub fn new(sensitivity: &'a Sensitivity) -> Self {
        let mut totals: BTreeMap<_, FormatLoss> = BTreeMap::new();
        for (format, loss) in sensitivity.layers.iter().flat_map(BTreeMap::values).flat_map(|group| &group.formats) {
            let total = totals.entry(format.as_str()).or_default();
            total.alone += loss.alone;
            total.share += loss.share;
        }
        let coarsest =
            totals.values().copied().max_by(|left, right| left.share.total_cmp(&right.share)).unwrap_or_default();
        let interaction = Some(coarsest.share.recip() - coarsest.alone.recip()).filter(|fitted| fitted.is_finite());
        Self { sensitivity, totals, coarsest, interaction: interaction.unwrap_or(0.0) }
    }

    /// What a group adds to the divergence of a mix that has `kl` in all.
    pub fn share(&self, group: &Group, choice: Choice, kl: f64) -> f64 {
        self.part(group, choice) * self.divergence_per_part(kl)
    }

    /// A format's parts are scaled so that together they give its uniform model's divergence.
    pub(crate) fn part(&self, group: &Group, choice: Choice) -> f64 {
        let total = choice.format.and_then(|format| self.totals.get(format.to_string().as_str()));
        self.sensitivity.loss(group, choice).share / self.divergence_per_part(total.map_or(0.0, |total| total.share))
    }

    /// The divergence of a mix, from the sum of its parts.
    pub(crate) fn of_parts(&self, sum: f64) -> f64 {
        sum / (1.0 + self.interaction * sum.min(self.coarsest.alone))
    }

    fn divergence_per_part(&self, kl: f64) -> f64 {
        1.0 - self.interaction * kl.min(self.coarsest.share)
    }
}
