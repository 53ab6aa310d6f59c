//! Copies hot experts and packs the copies onto ranks. A copy takes an equal share of its expert's load.

use std::iter::repeat_n;

use super::pack::pack;

/// How many of the hottest experts may trade copies.
const HOTTEST_TRIED: usize = 6;
/// The most trades within one node.
const MOST_TRADES: usize = 6;
/// A busiest rank with no more than this times the mean load ends the search.
const GOOD_ENOUGH: f64 = 1.01;

/// For each rank, the expert in each of its slots.
pub(super) type Slots = Vec<Vec<usize>>;

/// How many groups the router divides the experts into, and how many nodes the ranks are on.
#[derive(Clone, Copy)]
pub(super) struct Topology {
    pub groups: usize,
    pub nodes: usize,
}

impl Topology {
    /// Any expert may go to any rank.
    pub const FLAT: Self = Self { groups: 1, nodes: 1 };
}

/// `count` things in order, the first ranks taking one more where they do not divide, as in vLLM.
pub(super) fn in_order(count: usize, ranks: usize) -> Slots {
    let start = |rank: usize| rank * (count / ranks) + rank.min(count % ranks);
    (0..ranks).map(|rank| (start(rank)..start(rank + 1)).collect()).collect()
}

/// The busiest rank's load over the mean.
pub(super) fn imbalance(loads: &[f64], slots: &Slots) -> f64 {
    let total: f64 = loads.iter().sum();
    let copy_loads = load_per_copy(loads, &count_copies(loads.len(), slots));
    if total > 0.0 { busiest_load(&copy_loads, slots) * slots.len() as f64 / total } else { 1.0 }
}

fn count_copies(experts: usize, slots: &Slots) -> Vec<usize> {
    let mut copies = vec![0; experts];
    for &expert in slots.iter().flatten() {
        copies[expert] += 1;
    }
    copies
}

/// For each expert, the load on one of its copies.
fn load_per_copy(loads: &[f64], copies: &[usize]) -> Vec<f64> {
    loads.iter().zip(copies).map(|(load, &count)| load / count as f64).collect()
}

fn total_load(loads: &[f64], experts: &[usize]) -> f64 {
    experts.iter().map(|&expert| loads[expert]).sum()
}

fn busiest_load(copy_loads: &[f64], slots: &Slots) -> f64 {
    slots.iter().map(|experts| total_load(copy_loads, experts)).fold(0.0, f64::max)
}

/// Places every expert and `redundant` further copies. The result is never worse than experts in order.
///
/// Where the groups divide among the nodes, each stays within one, since a token draws on few groups.
pub(super) fn balance(loads: &[f64], ranks: usize, redundant: usize, topology: Topology) -> Slots {
    let slot_count = loads.len() + redundant;
    let rank_sizes: Vec<_> = in_order(slot_count, ranks).iter().map(Vec::len).collect();
    let divides = topology.groups.is_multiple_of(topology.nodes)
        && ranks.is_multiple_of(topology.nodes)
        && slot_count.is_multiple_of(ranks);
    let packed = place_by_node(loads, &rank_sizes, if divides { topology } else { Topology::FLAT });
    let ordered = in_order_with_copies(loads.len(), &rank_sizes);
    if imbalance(loads, &packed) < imbalance(loads, &ordered) { packed } else { ordered }
}

/// Experts in order, with each rank's spare slots repeating its own, which changes no rank's load.
fn in_order_with_copies(experts: usize, rank_sizes: &[usize]) -> Slots {
    let own_experts = in_order(experts, rank_sizes.len());
    own_experts.into_iter().zip(rank_sizes).map(|(own, &size)| own.into_iter().cycle().take(size).collect()).collect()
}

/// Packs the groups onto the nodes, and then each node's experts onto its ranks.
fn place_by_node(loads: &[f64], rank_sizes: &[usize], Topology { groups, nodes }: Topology) -> Slots {
    let group_experts = in_order(loads.len(), groups);
    let group_loads: Vec<_> = group_experts.iter().map(|experts| total_load(loads, experts)).collect();
    let groups_by_node = pack((0..groups).collect(), &group_loads, &vec![groups / nodes; nodes]);
    let ranks_per_node = rank_sizes.len() / nodes;
    let mut slots = Vec::new();
    for (node_groups, node_rank_sizes) in groups_by_node.iter().zip(rank_sizes.chunks(ranks_per_node)) {
        let experts = node_groups.iter().flat_map(|&group| &group_experts[group]).copied().collect();
        slots.extend(place_in_node(loads, experts, node_rank_sizes));
    }
    slots
}

/// Copies the hottest experts. Where the copies then pack badly, trades one at a time to another expert.
fn place_in_node(loads: &[f64], mut experts: Vec<usize>, rank_sizes: &[usize]) -> Slots {
    let copies = copy_hottest(loads, &experts, rank_sizes);
    experts.sort_by(|&left, &right| loads[right].total_cmp(&loads[left]));
    let mean_load = total_load(loads, &experts) / rank_sizes.len() as f64;
    let node = Node { loads, experts, rank_sizes };
    let mut best = node.pack_copies(copies);
    for _ in 0..MOST_TRADES {
        if best.busiest_load <= GOOD_ENOUGH * mean_load {
            break;
        }
        let Some(better) = node.best_trade(&best) else { break };
        best = better;
    }
    best.slots
}

/// How many copies each expert has once every spare slot has gone to the one whose copies are then the hottest.
fn copy_hottest(loads: &[f64], experts: &[usize], rank_sizes: &[usize]) -> Vec<usize> {
    let slot_count = rank_sizes.iter().sum();
    let mut copies = vec![1; loads.len()];
    for _ in experts.len()..slot_count {
        let priority = |expert: usize| {
            let count = copies[expert];
            // More copies than ranks spread nothing further, so such experts come last.
            if count < rank_sizes.len() { loads[expert] / count as f64 } else { -(count as f64) }
        };
        // `max_by` takes the last of equals, and the first is wanted.
        let hottest = experts.iter().rev().copied().max_by(|&left, &right| priority(left).total_cmp(&priority(right)));
        copies[hottest.expect("a node has experts")] += 1;
    }
    copies
}

/// The experts and ranks of one node.
struct Node<'a> {
    /// Those of all the layer's experts.
    loads: &'a [f64],
    /// From the hottest down.
    experts: Vec<usize>,
    rank_sizes: &'a [usize],
}

/// A node's slots for one choice of copies.
struct NodePlacement {
    /// How many each expert has.
    copies: Vec<usize>,
    slots: Slots,
    busiest_load: f64,
}

impl Node<'_> {
    fn pack_copies(&self, copies: Vec<usize>) -> NodePlacement {
        let copy_loads = load_per_copy(self.loads, &copies);
        let items = self.experts.iter().flat_map(|&expert| repeat_n(expert, copies[expert])).collect();
        let slots = pack(items, &copy_loads, self.rank_sizes);
        NodePlacement { busiest_load: busiest_load(&copy_loads, &slots), copies, slots }
    }

    /// The best packing that one traded copy gives, if any lightens the busiest rank. Beside the hottest experts, the
    /// coldest one with a spare copy may give, and the coldest of all may take.
    fn best_trade(&self, current: &NodePlacement) -> Option<NodePlacement> {
        let hottest = || self.experts.iter().take(HOTTEST_TRIED);
        let can_give = |expert: &&usize| current.copies[**expert] > 1;
        let can_take = |expert: &&usize| current.copies[**expert] < self.rank_sizes.len();
        let givers = hottest().filter(can_give).chain(self.experts.iter().rfind(can_give));
        let mut best: Option<NodePlacement> = None;
        for &giver in givers {
            for &taker in hottest().chain(self.experts.last()).filter(can_take) {
                let mut copies = current.copies.clone();
                copies[giver] -= 1;
                copies[taker] += 1;
                let traded = self.pack_copies(copies);
                if traded.busiest_load < best.as_ref().unwrap_or(current).busiest_load {
                    best = Some(traded);
                }
            }
        }
        best
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Runs [`balance`], and checks what must hold of every placement. An expert that was left out would otherwise
    /// take its load with it, and make the placement look better.
    fn checked_balance(loads: &[f64], ranks: usize, redundant: usize, topology: Topology) -> Slots {
        let slots = balance(loads, ranks, redundant, topology);
        let slot_count = loads.len() + redundant;
        let expected_sizes = (0..ranks).map(|rank| slot_count / ranks + usize::from(rank < slot_count % ranks));
        assert_eq!(Vec::from_iter(slots.iter().map(Vec::len)), Vec::from_iter(expected_sizes));
        assert_eq!(BTreeSet::from_iter(slots.concat()), BTreeSet::from_iter(0..loads.len()));
        slots
    }

    #[test]
    fn the_first_ranks_take_the_experts_that_do_not_divide() {
        assert_eq!(in_order(7, 3), [vec![0, 1, 2], vec![3, 4], vec![5, 6]]);
    }

    #[test]
    fn copies_share_their_experts_load() {
        // The ranks have 3 + 1 and 3 + 3, and the mean is 5.
        assert_eq!(imbalance(&[6.0, 1.0, 3.0], &vec![vec![0, 1], vec![0, 2]]), 1.2);
    }

    /// Three experts with all the load, on four ranks: with seven copies, some rank holds a half and a third at least.
    #[test]
    fn where_the_bound_is_out_of_reach_the_best_placement_is_found() {
        let loads = Vec::from_iter((0..64).map(|expert| f64::from(expert < 3)));
        let slots = checked_balance(&loads, 4, 4, Topology::FLAT);

        let mut hot_copies = count_copies(loads.len(), &slots)[..3].to_vec();
        hot_copies.sort_unstable();
        assert_eq!(hot_copies, [2, 2, 3]);
        let best_possible = (1.0 / 2.0 + 1.0 / 3.0) / 0.75;
        assert!((imbalance(&loads, &slots) - best_possible).abs() < 1e-9);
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

    /// A placement with equal slots on every rank. Loads are in units of the mean rank's.
    struct Placed {
        ranks: usize,
        redundant: usize,
        busiest: f64,
        /// The load of each copy, from the heaviest down.
        copy_loads: Vec<f64>,
    }

    impl Placed {
        fn new(loads: &[f64], ranks: usize, spare_per_rank: usize) -> Self {
            let redundant = loads.len().next_multiple_of(ranks) - loads.len() + spare_per_rank * ranks;
            let slots = checked_balance(loads, ranks, redundant, Topology::FLAT);
            let per_copy = load_per_copy(loads, &count_copies(loads.len(), &slots));
            let mean = loads.iter().sum::<f64>() / ranks as f64;
            let mut copy_loads = Vec::from_iter(slots.iter().flatten().map(|&expert| per_copy[expert] / mean));
            copy_loads.sort_by(|left, right| right.total_cmp(left));
            Self { ranks, redundant, busiest: imbalance(loads, &slots), copy_loads }
        }

        fn slots_per_rank(&self) -> usize {
            self.copy_loads.len() / self.ranks
        }

        /// No packing of these copies beats the mean, or the heaviest copy with the lightest that fill its rank.
        /// This judges the packing alone: a poor choice of copies raises it too.
        fn lower_bound(&self) -> f64 {
            let lightest: f64 = self.copy_loads.iter().rev().take(self.slots_per_rank() - 1).sum();
            (self.copy_loads[0] + lightest).max(1.0)
        }
    }

    /// The lightest that any choice of copies can make the heaviest one, in units of the mean rank's load.
    fn lightest_heaviest_copy(loads: &[f64], ranks: usize, redundant: usize) -> f64 {
        // To get below `load / k` takes an expert's k-th spare slot, so the spare slots remove the largest of these.
        let mut steps = Vec::from_iter(loads.iter().flat_map(|load| (1..=ranks).map(move |k| load / k as f64)));
        steps.sort_by(|left, right| right.total_cmp(left));
        let hottest_on_every_rank = steps[0] / ranks as f64;
        let mean = loads.iter().sum::<f64>() / ranks as f64;
        steps[redundant].max(hottest_on_every_rank) / mean
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn zipf_loads_come_within_five_percent_of_the_bound(loads in zipf(64), ranks in 2..=8usize, spare in 0..3usize) {
            let placed = Placed::new(&loads, ranks, spare);
            prop_assert!(placed.busiest <= 1.05 * placed.lower_bound());
        }

        /// Of the `k * ranks + 1` heaviest copies, some rank holds `k + 1`.
        #[test]
        fn extreme_loads_come_within_five_percent_of_what_their_copies_allow(loads in skewed(64), ranks in 2..=8usize, spare in 0..3usize) {
            let placed = Placed::new(&loads, ranks, spare);
            let crowded_rank = |k: usize| placed.copy_loads[k * ranks - k..=k * ranks].iter().sum::<f64>();
            let lower_bound = (1..placed.slots_per_rank()).map(crowded_rank).fold(placed.lower_bound(), f64::max);
            prop_assert!(placed.busiest <= 1.05 * lower_bound);
        }

        /// Dealing the best copies in turn, heaviest first, leaves no rank more than one copy above the mean.
        /// This limit follows from the loads alone, so it fails if the wrong experts are copied.
        #[test]
        fn no_rank_is_more_than_one_well_chosen_copy_above_the_mean(loads in zipf(64), ranks in 2..=8usize, spare in 0..3usize) {
            let placed = Placed::new(&loads, ranks, spare);
            prop_assert!(placed.busiest <= 1.0 + lightest_heaviest_copy(&loads, ranks, placed.redundant));
        }

        #[test]
        fn any_shape_keeps_every_expert_and_is_no_worse(loads in skewed(24), ranks in 1..=13usize, redundant in 0..30usize, nodes in 1..=4usize) {
            let slots = checked_balance(&loads, ranks, redundant, Topology { groups: 4, nodes });
            prop_assert!(imbalance(&loads, &slots) <= imbalance(&loads, &in_order(24, ranks)) + 1e-9);
        }

        #[test]
        fn a_group_stays_on_its_node(loads in skewed(32)) {
            let slots = checked_balance(&loads, 8, 8, Topology { groups: 4, nodes: 2 });
            let groups = |node: &[Vec<usize>]| BTreeSet::from_iter(node.iter().flatten().map(|expert| expert / 8));
            let first_node = groups(&slots[..4]);
            let second_node = groups(&slots[4..]);
            prop_assert!(first_node.is_disjoint(&second_node));
            prop_assert_eq!(first_node.len(), 2);
        }
    }
}
