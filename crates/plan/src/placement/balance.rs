//! Copies hot experts and packs the copies onto ranks. A copy takes an equal share of its expert's load.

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
    let (shares, total) = (shares(loads, slots), loads.iter().sum::<f64>());
    let busiest = slots.iter().map(|own| own.iter().map(|&expert| shares[expert]).sum::<f64>()).fold(0.0, f64::max);
    if total > 0.0 { busiest * slots.len() as f64 / total } else { 1.0 }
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

fn spread(loads: &[f64], experts: Vec<usize>, sizes: &[usize]) -> Slots {
    let (mut copies, mut counts) = (experts.clone(), vec![1; loads.len()]);
    while copies.len() < sizes.iter().sum() {
        // More copies than ranks spread nothing further.
        let heat = |expert: usize| {
            if counts[expert] < sizes.len() { loads[expert] / counts[expert] as f64 } else { -(counts[expert] as f64) }
        };
        let hottest = experts
            .iter()
            .rev()
            .copied()
            .max_by(|&left, &right| heat(left).total_cmp(&heat(right)))
            .expect("a node has experts");
        counts[hottest] += 1;
        copies.push(hottest);
    }
    pack(copies, &Vec::from_iter(loads.iter().zip(counts).map(|(load, count)| load / count as f64)), sizes)
}

/// The heaviest first, each to the lightest bin with room. Then exchanges that lighten the heaviest bin.
fn pack(mut items: Vec<usize>, weights: &[f64], sizes: &[usize]) -> Slots {
    items.sort_by(|&left, &right| weights[right].total_cmp(&weights[left]));
    let (mut bins, mut totals) = (vec![Vec::new(); sizes.len()], vec![0.0f64; sizes.len()]);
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
        (totals[heavy], totals[other]) = (totals[heavy] - moved, totals[other] + moved);
    }
    bins.iter_mut().for_each(|bin| bin.sort_unstable());
    bins
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn skewed(experts: usize) -> impl Strategy<Value = Vec<f64>> {
        (0.2..3.0, prop::collection::vec(0.002..1.0f64, experts))
            .prop_map(|(skew, draws): (f64, _)| draws.iter().map(|draw| draw.powf(-skew)).collect())
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn one_node_comes_within_five_percent_of_the_bound(loads in skewed(64), ranks in 2..=8usize, copies in 0..3usize) {
            let redundant = 64usize.next_multiple_of(ranks) - 64 + copies * ranks;
            let slots = balance(&loads, ranks, redundant, [1, 1]);
            let shares = shares(&loads, &slots);
            let mut placed = Vec::from_iter(slots.iter().flatten().map(|&expert| shares[expert]));
            placed.sort_by(f64::total_cmp);
            let fullest = placed[placed.len() - 1] + placed[..slots[0].len() - 1].iter().sum::<f64>();
            let bound = (fullest * ranks as f64 / loads.iter().sum::<f64>()).max(1.0);
            prop_assert!(shares.iter().all(|share| share.is_finite()) && imbalance(&loads, &slots) <= 1.05 * bound);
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
