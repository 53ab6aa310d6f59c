//! One token's experts.

use super::{Cpu, math};
use crate::RouterOperands;

pub(super) fn route(logits: &[f32], router: &RouterOperands<Cpu>) -> Vec<(u32, f32)> {
    let peak = math::peak(logits);
    let score = |&logit: &f32| if router.sigmoid { math::sigmoid(logit) } else { math::exp(logit - peak) };
    let scores: Vec<f32> = logits.iter().map(score).collect();
    let mut merits = if router.sigmoid { scores.clone() } else { logits.to_vec() };
    if let Some(bias) = router.bias {
        math::add_scaled(&mut merits, bias.row(0), 1.0);
    }

    let [groups, kept] = router.groups;
    if kept < groups {
        let size = logits.len() / groups;
        let two_best = |group: &[f32]| best(group, size.min(2)).into_iter().map(|expert| group[expert]).sum();
        let kept = best(&merits.chunks(size).map(two_best).collect::<Vec<f32>>(), kept);
        let dropped = merits.chunks_mut(size).enumerate().filter(|(group, _)| !kept.contains(group));
        dropped.for_each(|(_, merits)| merits.fill(f32::NEG_INFINITY));
    }

    let chosen = best(&merits, router.chosen);
    let divisor = match (router.renormalize, router.sigmoid) {
        (true, _) => chosen.iter().map(|&expert| scores[expert]).sum::<f32>() + 1e-20,
        (false, false) => math::total(&scores),
        (false, true) => 1.0,
    };
    chosen.into_iter().map(|expert| (expert as u32, scores[expert] / divisor * router.scale)).collect()
}

/// The places of the `count` largest, in ascending order.
fn best(merits: &[f32], count: usize) -> Vec<usize> {
    let mut places = Vec::from_iter(0..merits.len());
    places.select_nth_unstable_by(count - 1, |&left, &right| {
        merits[right].total_cmp(&merits[left]).then(left.cmp(&right))
    });
    let mut best = places[..count].to_vec();
    best.sort_unstable();
    best
}
