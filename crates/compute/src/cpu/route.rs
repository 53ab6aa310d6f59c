//! One token's experts.

use super::{Cpu, math};
use crate::{RouterOperands, Score};

/// Keeps the divisor above zero when all chosen scores are zero.
const RENORMALIZE_EPSILON: f32 = 1e-20;
/// A group of experts is ranked by the sum of this many of its best.
const RANKED_PER_GROUP: usize = 2;

/// The chosen experts in ascending order, each with its weight.
pub(super) fn route(token: usize, logits: &[f32], router: &RouterOperands<Cpu>) -> Vec<(u32, f32)> {
    let peak = math::peak(logits);
    let score = |&logit: &f32| match router.score {
        Score::Softmax => math::exp(logit - peak),
        Score::Sigmoid => math::sigmoid(logit),
        Score::SqrtSoftplus => math::softplus(logit).sqrt(),
    };
    let scores: Vec<f32> = logits.iter().map(score).collect();
    let chosen = match router.listed {
        Some(listed) => listed.row(token).iter().map(|&expert| expert as usize).collect(),
        None => choose(logits, &scores, router),
    };

    let divisor = if router.renormalize {
        chosen.iter().map(|&expert| scores[expert]).sum::<f32>() + RENORMALIZE_EPSILON
    } else if router.score == Score::Softmax {
        math::total(&scores)
    } else {
        1.0
    };
    chosen.into_iter().map(|expert| (expert as u32, scores[expert] / divisor * router.scale)).collect()
}

fn choose(logits: &[f32], scores: &[f32], router: &RouterOperands<Cpu>) -> Vec<usize> {
    // Without a bias, the logits rank as their scores do, and do not saturate.
    let mut ranks = match router.bias {
        Some(bias) => scores.iter().zip(bias.row(0)).map(|(score, bias)| score + bias).collect(),
        None => logits.to_vec(),
    };
    let [groups, kept_groups] = router.groups;
    if kept_groups < groups {
        mask_worst_groups(&mut ranks, groups, kept_groups);
    }
    top_k(&ranks, router.chosen)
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
