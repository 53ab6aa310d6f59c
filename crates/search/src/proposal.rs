//! The best mix within a budget that the engine serves.
//!
//! An engine may serve each of two formats and not both together, or experts only if every layer's are alike. So the
//! budget is spent under each such restriction, and the results go before the engine's rules from the best one down.

use std::collections::BTreeSet;

use narrowcast_codec::Format;
use narrowcast_plan::Recipe;

use crate::allocate::{Allocation, curve};
use crate::{Choice, Choices, Point, Prediction, Sensitivity, rules};

/// A format for every group.
pub struct Proposal {
    /// What gives them.
    pub recipe: Recipe,
    /// For each group.
    pub taken: Vec<Choice>,
    /// The size of all weights, and the predicted divergence.
    pub point: Point,
    /// The best at other sizes under the same restrictions, from the smallest on.
    pub curve: Vec<Point>,
    /// Whether a mix that would lose less was passed over, since the engine does not serve it.
    pub is_restricted: bool,
}

/// Some groups that take one format together.
struct Item {
    groups: Vec<usize>,
    /// From the smallest on. Their divergences are parts, which add up.
    options: Vec<(Option<Format>, Point)>,
}

impl Choices<'_> {
    /// `None` if no mix within the budget is served.
    pub fn best_within(&self, budget: u64, sensitivity: &Sensitivity) -> Option<Proposal> {
        let mut proposals = self.under_each_restriction(budget, sensitivity);
        proposals.sort_by(|left, right| left.point.kl.total_cmp(&right.point.kl));
        self.first_served(proposals)
    }

    /// `None` if no mix is served at all. It needs no measurements.
    pub fn smallest_served(&self) -> Option<Proposal> {
        // Where nothing is lost, no group has a reason to grow.
        let mut proposals = self.under_each_restriction(u64::MAX, &Sensitivity { layers: Vec::new() });
        proposals.sort_by_key(|proposal| proposal.point.bytes);
        self.first_served(proposals)
    }

    /// The least restricted comes first.
    fn under_each_restriction(&self, budget: u64, sensitivity: &Sensitivity) -> Vec<Proposal> {
        let formats =
            BTreeSet::from_iter(self.groups.iter().flat_map(|group| &group.choices).filter_map(|choice| choice.format));
        let prediction = Prediction::new(sensitivity);
        let mut proposals = Vec::new();
        // Each bit rules one format out.
        for excluded in 0..1u32 << formats.len() {
            let is_allowed = |format: Format| (excluded >> formats.range(..format).count()) & 1 == 0;
            for are_experts_alike in [false, true] {
                let items = self.items(is_allowed, are_experts_alike, &prediction);
                proposals.extend(items.and_then(|items| self.propose(&items, budget, &prediction)));
            }
        }
        proposals
    }

    fn first_served(&self, mut proposals: Vec<Proposal>) -> Option<Proposal> {
        proposals.dedup_by(|next, earlier| next.taken == earlier.taken);
        let place = proposals.iter().position(|proposal| self.is_served(proposal))?;
        Some(Proposal { is_restricted: place > 0, ..proposals.swap_remove(place) })
    }

    /// Whether the engine takes the recipe, and a conversion would give each group just the format that it says.
    fn is_served(&self, proposal: &Proposal) -> bool {
        self.served_actions(&proposal.recipe).is_ok_and(|actions| {
            self.groups
                .iter()
                .zip(&proposal.taken)
                .all(|(group, choice)| actions[group.weights[0]].format() == choice.format)
        })
    }

    /// `None` if the restrictions leave some item no option.
    fn items(
        &self,
        is_allowed: impl Fn(Format) -> bool,
        are_experts_alike: bool,
        prediction: &Prediction,
    ) -> Option<Vec<Item>> {
        let is_joined = |&index: &usize| {
            are_experts_alike && self.groups[index].marker.is_routed() && self.groups[index].is_measured
        };
        let (joined, apart): (Vec<_>, Vec<_>) = (0..self.groups.len()).partition(is_joined);
        let item_of = |groups: Vec<usize>| {
            let point_in = |format: Option<Format>| {
                let mut sum = Point::default();
                for group in groups.iter().map(|&index| &self.groups[index]) {
                    let choice = *group.choices.iter().find(|choice| choice.format == format)?;
                    sum.bytes += choice.bytes;
                    sum.kl += prediction.part(group, choice);
                }
                Some((format, sum))
            };
            let formats = self.groups[groups[0]].choices.iter().map(|choice| choice.format);
            let mut options =
                Vec::from_iter(formats.filter(|format| format.is_none_or(&is_allowed)).filter_map(point_in));
            // A group that cannot be measured has one format, and stays unquantized where that is ruled out.
            let first = &self.groups[groups[0]];
            if options.is_empty() && !first.is_measured {
                options.push((None, Point { bytes: self.unquantized(first).bytes, kl: 0.0 }));
            }
            (!options.is_empty()).then_some(Item { groups, options })
        };
        apart.into_iter().map(|index| vec![index]).chain((!joined.is_empty()).then_some(joined)).map(item_of).collect()
    }

    fn propose(&self, items: &[Item], budget: u64, prediction: &Prediction) -> Option<Proposal> {
        let points: Vec<Vec<_>> =
            items.iter().map(|item| item.options.iter().map(|(_, point)| *point).collect()).collect();
        let allocation = Allocation::within(&points, budget.checked_sub(self.fixed_bytes)?)?;
        let mut taken = Vec::from_iter(self.groups.iter().map(|group| self.unquantized(group)));
        for (item, &option) in items.iter().zip(&allocation.taken) {
            for &index in &item.groups {
                let found = self.groups[index].choices.iter().find(|choice| choice.format == item.options[option].0);
                taken[index] = *found.unwrap_or(&taken[index]);
            }
        }
        let of_model =
            |point: Point| Point { bytes: self.fixed_bytes + point.bytes, kl: prediction.of_parts(point.kl) };
        Some(Proposal {
            recipe: rules::recipe_of(&self.constraints, &self.groups, &taken),
            point: of_model(allocation.total),
            curve: curve(&points).into_iter().map(of_model).collect(),
            is_restricted: false,
            taken,
        })
    }
}
