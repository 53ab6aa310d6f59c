//! Packs weighted items into bins of fixed sizes, so that the heaviest bin is light.

/// The search for exchanges ends after this many for each item.
const EXCHANGES_PER_ITEM: usize = 4;
/// An exchange must lighten the heaviest bin by this share, so that rounding alone causes none.
const SMALLEST_GAIN: f64 = 1e-9;

/// Gives each bin's items in ascending order. An item is an index into `weights`, and may be listed several times.
///
/// The heaviest go first, each to the lightest bin that is not full. Exchanges then lighten the heaviest bin.
pub(super) fn pack(mut items: Vec<usize>, weights: &[f64], sizes: &[usize]) -> Vec<Vec<usize>> {
    items.sort_by(|&left, &right| weights[right].total_cmp(&weights[left]));
    let mut bins = vec![Vec::new(); sizes.len()];
    // No total is negative, so their bits are in the same order as their values.
    let mut totals = vec![0.0f64; sizes.len()];
    for &item in &items {
        let open_bins = (0..bins.len()).filter(|&bin| bins[bin].len() < sizes[bin]);
        // A second copy in one bin spreads nothing, so bins without the item come first.
        let lightest = open_bins.min_by_key(|&bin| (bins[bin].contains(&item), totals[bin].to_bits()));
        let bin = lightest.expect("the sizes add up");
        bins[bin].push(item);
        totals[bin] += weights[item];
    }
    for _ in 0..EXCHANGES_PER_ITEM * items.len() {
        let heaviest = (0..bins.len()).max_by_key(|&bin| totals[bin].to_bits()).expect("there is a bin");
        let Some(exchange) = best_exchange(heaviest, &bins, &totals, weights) else { break };
        let outgoing = bins[heaviest][exchange.slot];
        bins[heaviest][exchange.slot] = bins[exchange.other_bin][exchange.other_slot];
        bins[exchange.other_bin][exchange.other_slot] = outgoing;
        totals[heaviest] -= exchange.moved_weight;
        totals[exchange.other_bin] += exchange.moved_weight;
    }
    for bin in &mut bins {
        bin.sort_unstable();
    }
    bins
}

/// A swap of the item in one slot of the heaviest bin with an item of another bin.
struct Exchange {
    slot: usize,
    other_bin: usize,
    other_slot: usize,
    /// What the heaviest bin loses and the other gains.
    moved_weight: f64,
}

/// The exchange that leaves the heavier of its two bins lightest, if any gains.
fn best_exchange(heaviest: usize, bins: &[Vec<usize>], totals: &[f64], weights: &[f64]) -> Option<Exchange> {
    let mut best = None;
    let mut lowest_peak = totals[heaviest] * (1.0 - SMALLEST_GAIN);
    for (other_bin, other_items) in bins.iter().enumerate() {
        for (slot, &outgoing) in bins[heaviest].iter().enumerate() {
            for (other_slot, &incoming) in other_items.iter().enumerate() {
                let moved_weight = weights[outgoing] - weights[incoming];
                let peak = (totals[heaviest] - moved_weight).max(totals[other_bin] + moved_weight);
                if peak < lowest_peak {
                    lowest_peak = peak;
                    best = Some(Exchange { slot, other_bin, other_slot, moved_weight });
                }
            }
        }
    }
    best
}
