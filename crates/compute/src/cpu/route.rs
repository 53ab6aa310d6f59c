//! One token's experts.

use super::{Cpu, math};
use crate::RouterOperands;

/// Keeps the divisor above zero when all chosen scores are zero.
const RENORMALIZE_EPSILON: f32 = 1e-20;
/// A group of experts is ranked by the sum of this many of its best.
const RANKED_PER_GROUP: usize = 2;

/// The chosen experts in ascending order, each with its weight.
pub(super) fn route(logits: &[f32], router: &RouterOperands<Cpu>) -> Vec<(u32, f32)> {
    let peak = math::peak(logits);
    let score = |&logit: &f32| if router.sigmoid { math::sigmoid(logit) } else { math::exp(logit - peak) };
    let scores: Vec<f32> = logits.iter().map(score).collect();

    let mut choice_scores = if router.sigmoid { scores.clone() } else { logits.to_vec() };
    if let Some(bias) = router.bias {
        math::add_scaled(&mut choice_scores, bias.row(0), 1.0);
    }
    let [groups, kept_groups] = router.groups;
    if kept_groups < groups {
        mask_worst_groups(&mut choice_scores, groups, kept_groups);
    }
    let chosen = top_k(&choice_scores, router.chosen);

    let divisor = if router.renormalize {
        chosen.iter().map(|&expert| scores[expert]).sum::<f32>() + RENORMALIZE_EPSILON
    } else if router.sigmoid {
        1.0
    } else {
        math::total(&scores)
    };
    chosen.into_iter().map(|expert| (expert as u32, scores[expert] / divisor * router.scale)).collect()
}

/// Rules out the experts of all but the best `kept_groups` groups.
fn mask_worst_groups(scores: &mut [f32], groups: usize, kept_groups: usize) {
    let group_size = scores.len() / groups;
    let group_score = |group: &[f32]| {
        let best = top_k(group, group_size.min(RANKED_PER_GROUP));
        best.into_iter().map(|expert| group[expert]).sum()
    };
    let group_scores: Vec<f32> = scores.chunks(group_size).map(group_score).collect();
    let kept = top_k(&group_scores, kept_groups);
    for (index, group) in scores.chunks_mut(group_size).enumerate() {
        if !kept.contains(&index) {
            group.fill(f32::NEG_INFINITY);
        }
    }
}

/// The indices of the `count` largest scores, in ascending order. Ties go to the lower index.
fn top_k(scores: &[f32], count: usize) -> Vec<usize> {
    let mut indices = Vec::from_iter(0..scores.len());
    indices.select_nth_unstable_by(count - 1, |&left, &right| {
        scores[right].total_cmp(&scores[left]).then(left.cmp(&right))
    });
    let mut best = indices[..count].to_vec();
    best.sort_unstable();
    best
}
