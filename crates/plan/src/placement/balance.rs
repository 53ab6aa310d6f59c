//! Copies hot experts and packs the copies onto ranks. A copy takes an equal share of its expert's load.

use std::iter::repeat_n;

/// How many of the hottest experts may trade copies, and how many times.
const HOTTEST_TRIED: usize = 6;
/// A busiest rank within this of the mean ends the search.
const GOOD_ENOUGH: f64 = 1.01;

/// For each rank, the expert in each of its slots.
pub(super) type Slots = Vec<Vec<usize>>;

/// `count` things in order, the first ranks taking one more where they do not divide, as in vLLM.
pub(super) fn in_order(count: usize, ranks: usize) -> Slots {
    let start = |rank: usize| rank * (count / ranks) + rank.min(count % ranks);
    (0..ranks).map(|rank| (start(rank)..start(rank + 1)).collect()).collect()
}

/// The load of each expert's copies.
fn shares(loads: &[f64], slots: &Slots) -> Vec<f64> {
    let mut copies = vec![0.0; loads.len()];
    slots.iter().flatten().for_each(|&expert| copies[expert] += 1.0);
    loads.iter().zip(copies).map(|(load, copies)| load / copies).collect()
}

/// The busiest rank's load over the mean.
pub(super) fn imbalance(loads: &[f64], slots: &Slots) -> f64 {
    let total = loads.iter().sum::<f64>();
    if total > 0.0 { busiest(&shares(loads, slots), slots) * slots.len() as f64 / total } else { 1.0 }
}

fn busiest(shares: &[f64], slots: &Slots) -> f64 {
    slots.iter().map(|own| own.iter().map(|&expert| shares[expert]).sum::<f64>()).fold(0.0, f64::max)
}

/// Where `groups` divide among `nodes`, each group stays within one, since a token draws on few groups.
pub(super) fn balance(loads: &[f64], ranks: usize, redundant: usize, [groups, nodes]: [usize; 2]) -> Slots {
    let sizes = Vec::from_iter(in_order(loads.len() + redundant, ranks).iter().map(Vec::len));
    let is_tiered =
        groups.is_multiple_of(nodes) && ranks.is_multiple_of(nodes) && (loads.len() + redundant).is_multiple_of(ranks);
    let (groups, nodes) = if is_tiered { (groups, nodes) } else { (1, 1) };
    let members = in_order(loads.len(), groups);
    let group_loads = Vec::from_iter(members.iter().map(|experts| experts.iter().map(|&expert| loads[expert]).sum()));
    let of_node = |(groups, sizes): (Vec<usize>, &[usize])| {
        spread(loads, groups.iter().flat_map(|&group| members[group].clone()).collect(), sizes)
    };
    let by_node = pack((0..groups).collect(), &group_loads, &vec![groups / nodes; nodes]);
    let packed: Slots = by_node.into_iter().zip(sizes.chunks(ranks / nodes)).flat_map(of_node).collect();

    // Experts in order, with each rank's spare slots repeating its own, lose nothing.
    let fill = |(own, &size): (Vec<usize>, &usize)| Vec::from_iter(own.into_iter().cycle().take(size));
    let plain: Slots = in_order(loads.len(), ranks).into_iter().zip(&sizes).map(fill).collect();
    if imbalance(loads, &packed) < imbalance(loads, &plain) { packed } else { plain }
}

/// Copies the hottest experts. Where the copies then pack badly, moves one at a time to another expert.
fn spread(loads: &[f64], mut experts: Vec<usize>, sizes: &[usize]) -> Slots {
    let mut counts = vec![1; loads.len()];
    for _ in experts.len()..sizes.iter().sum() {
        // More copies than ranks spread nothing further.
        let heat = |expert: usize| {
            if counts[expert] < sizes.len() { loads[expert] / counts[expert] as f64 } else { -(counts[expert] as f64) }
        };
        let hottest = experts.iter().rev().copied().max_by(|&left, &right| heat(left).total_cmp(&heat(right)));
        counts[hottest.expect("a node has experts")] += 1;
    }
    experts.sort_by(|&left, &right| loads[right].total_cmp(&loads[left]));
    let packed = |counts: Vec<usize>| {
        let shares = Vec::from_iter(loads.iter().zip(&counts).map(|(load, &count)| load / count as f64));
        let slots = pack(experts.iter().flat_map(|&expert| repeat_n(expert, counts[expert])).collect(), &shares, sizes);
        (busiest(&shares, &slots), slots, counts)
    };
    let mut best = packed(counts);
    let mean = experts.iter().map(|&expert| loads[expert]).sum::<f64>() / sizes.len() as f64;
    let tried = || experts.iter().copied().take(HOTTEST_TRIED);
    for _ in 0..HOTTEST_TRIED {
        let (peak, _, counts) = &best;
        let givers = tried().chain(experts.iter().copied().rfind(|&expert| counts[expert] > 1));
        let takers = || tried().chain(experts.last().copied()).filter(|&expert| counts[expert] < sizes.len());
        let moves = givers
            .filter(|&from| counts[from] > 1 && *peak > GOOD_ENOUGH * mean)
            .flat_map(|from| takers().map(move |to| (from, to)));
        let moved = moves.map(|(from, to)| {
            let mut counts = counts.clone();
            counts[from] -= 1;
            counts[to] += 1;
            packed(counts)
        });
        let Some(better) = moved.filter(|other| other.0 < *peak).min_by_key(|other| other.0.to_bits()) else { break };
        best = better;
    }
    best.1
}

/// The heaviest first, each to the lightest bin with room. Then exchanges that lighten the heaviest bin.
fn pack(mut items: Vec<usize>, weights: &[f64], sizes: &[usize]) -> Slots {
    items.sort_by(|&left, &right| weights[right].total_cmp(&weights[left]));
    let mut bins = vec![Vec::new(); sizes.len()];
    let mut totals = vec![0.0f64; sizes.len()];
    for &item in &items {
        let open = (0..bins.len()).filter(|&bin| bins[bin].len() < sizes[bin]);
        let bin = open.min_by_key(|&bin| (bins[bin].contains(&item), totals[bin].to_bits())).expect("the sizes add up");
        bins[bin].push(item);
        totals[bin] += weights[item];
    }
    for _ in 0..4 * items.len() {
        let heavy = (0..bins.len()).max_by_key(|&bin| totals[bin].to_bits()).expect("there is a bin");
        let mut best = (totals[heavy] * (1.0 - 1e-9), None);
        for (other, (slot, &out)) in
            (0..bins.len()).flat_map(|other| bins[heavy].iter().enumerate().map(move |own| (other, own)))
        {
            for (place, &back) in bins[other].iter().enumerate() {
                let moved = weights[out] - weights[back];
                let peak = (totals[heavy] - moved).max(totals[other] + moved);
                if peak < best.0 {
                    best = (peak, Some((other, slot, place, moved)));
                }
            }
        }
        let Some((other, slot, place, moved)) = best.1 else { break };
        (bins[heavy][slot], bins[other][place]) = (bins[other][place], bins[heavy][slot]);
        totals[heavy] = totals[heavy] - moved;
        totals[other] = totals[other] + moved;
    }
    bins.iter_mut().for_each(|bin| bin.sort_unstable());
    bins
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Three experts with all the load, on four ranks: with seven copies, some rank holds a half and a third at least.
    #[test]
    fn where_the_bound_is_out_of_reach_the_best_placement_is_found() {
        let loads = Vec::from_iter((0..64).map(|expert| f64::from(expert < 3)));
        assert!((imbalance(&loads, &balance(&loads, 4, 4, [1, 1])) - (1.0 / 2.0 + 1.0 / 3.0) / 0.75).abs() < 1e-9);
    }

    fn skewed(experts: usize) -> impl Strategy<Value = Vec<f64>> {
        (0.2..3.0, prop::collection::vec(0.002..1.0f64, experts))
            .prop_map(|(skew, draws): (f64, _)| draws.iter().map(|draw| draw.powf(-skew)).collect())
    }

    fn zipf(experts: u32) -> impl Strategy<Value = Vec<f64>> {
        (0.2..3.0)
            .prop_map(move |skew: f64| Vec::from_iter((1..=experts).map(|place| f64::from(place).powf(-skew))))
            .prop_shuffle()
    }

    /// The busiest rank's load, and each copy's from the heaviest down, with the mean rank's as 1.
    fn placed(loads: &[f64], ranks: usize, copies: usize) -> (f64, Vec<f64>) {
        let slots = balance(loads, ranks, loads.len().next_multiple_of(ranks) - loads.len() + copies * ranks, [1, 1]);
        let shares = shares(loads, &slots);
        let mean = loads.iter().sum::<f64>() / ranks as f64;
        assert!(shares.iter().all(|share| share.is_finite()));
        let mut placed = Vec::from_iter(slots.iter().flatten().map(|&expert| shares[expert] / mean));
        placed.sort_by(|left, right| right.total_cmp(left));
        (imbalance(loads, &slots), placed)
    }

    /// The mean or, if larger, the heaviest copy with the lightest that fill its rank.
    fn bound(shares: &[f64], ranks: usize) -> f64 {
        (shares[0] + shares.iter().rev().take(shares.len() / ranks - 1).sum::<f64>()).max(1.0)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn zipf_loads_come_within_five_percent_of_the_bound(loads in zipf(64), ranks in 2..=8usize, copies in 0..3usize) {
            let (found, shares) = placed(&loads, ranks, copies);
            prop_assert!(found <= 1.05 * bound(&shares, ranks));
        }

        /// Of the `k * ranks + 1` heaviest copies, some rank holds `k + 1`.
        #[test]
        fn extreme_loads_come_within_five_percent_of_what_their_copies_allow(loads in skewed(64), ranks in 2..=8usize, copies in 0..3usize) {
            let (found, shares) = placed(&loads, ranks, copies);
            let crowded = (1..shares.len() / ranks).map(|k| shares[k * ranks - k..=k * ranks].iter().sum::<f64>());
            prop_assert!(found <= 1.05 * crowded.fold(bound(&shares, ranks), f64::max));
        }

        #[test]
        fn any_shape_keeps_every_expert_and_is_no_worse(loads in skewed(24), ranks in 1..=13usize, redundant in 0..30usize, nodes in 1..=4usize) {
            let slots = balance(&loads, ranks, redundant, [4, nodes]);
            prop_assert!(slots.iter().map(Vec::len).eq(in_order(24 + redundant, ranks).iter().map(Vec::len)));
            prop_assert!((0..24).all(|expert| slots.concat().contains(&expert)));
            prop_assert!(imbalance(&loads, &slots) <= imbalance(&loads, &in_order(24, ranks)) + 1e-9);
        }

        #[test]
        fn a_group_stays_on_its_node(loads in skewed(32)) {
            let slots = balance(&loads, 8, 8, [4, 2]);
            let groups = |node: &[Vec<usize>]| Vec::from_iter(node.concat().iter().map(|expert| expert / 8));
            prop_assert!(groups(&slots[..4]).iter().all(|group| !groups(&slots[4..]).contains(group)));
        }
    }
}
