//! Spends a budget of bytes where each saves the most divergence.

/// A size, and the mean KL divergence that is predicted at it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Point {
    /// The size.
    pub bytes: u64,
    /// The divergence.
    pub kl: f64,
}

/// A move of one item from one of its options to a larger one.
struct Upgrade {
    item: usize,
    from: usize,
    to: usize,
    saved_per_byte: f64,
}

/// Some items, each of which takes one of its options. Those ascend by size.
pub(crate) struct Allocation<'a> {
    items: &'a [Vec<Point>],
    /// Each item's option.
    pub taken: Vec<usize>,
    /// The sum of those.
    pub total: Point,
}

impl<'a> Allocation<'a> {
    /// `None` if the smallest options are over the budget. It is the best there is at each point of the [`curve`], and
    /// between two points it fills the rest greedily.
    pub fn within(items: &'a [Vec<Point>], budget: u64) -> Option<Self> {
        let mut allocation = Some(Self::smallest(items)).filter(|smallest| smallest.total.bytes <= budget)?;
        for upgrade in upgrades(items) {
            if allocation.taken[upgrade.item] == upgrade.from && allocation.fits(upgrade.item, upgrade.to, budget) {
                allocation.take(upgrade.item, upgrade.to);
            }
        }
        // An option that is poor value may still be the only one that there is room for.
        while let Some((item, option)) = allocation.best_that_fits(budget) {
            allocation.take(item, option);
        }
        Some(allocation)
    }

    fn smallest(items: &'a [Vec<Point>]) -> Self {
        let total = Point {
            bytes: items.iter().map(|options| options[0].bytes).sum(),
            kl: items.iter().map(|options| options[0].kl).sum(),
        };
        Self { items, taken: vec![0; items.len()], total }
    }

    fn current(&self, item: usize) -> Point {
        self.items[item][self.taken[item]]
    }

    fn fits(&self, item: usize, option: usize, budget: u64) -> bool {
        self.total.bytes - self.current(item).bytes + self.items[item][option].bytes <= budget
    }

    fn take(&mut self, item: usize, option: usize) {
        self.total.bytes += self.items[item][option].bytes - self.current(item).bytes;
        self.taken[item] = option;
        self.total.kl = (0..self.items.len()).map(|item| self.current(item).kl).sum();
    }

    fn best_that_fits(&self, budget: u64) -> Option<(usize, usize)> {
        let larger = |item: usize| (self.taken[item] + 1..self.items[item].len()).map(move |option| (item, option));
        let saved = |&(item, option): &(usize, usize)| self.current(item).kl - self.items[item][option].kl;
        let fitting = (0..self.items.len()).flat_map(larger).filter(|&(item, option)| self.fits(item, option, budget));
        fitting.filter(|upgrade| saved(upgrade) > 0.0).max_by(|left, right| saved(left).total_cmp(&saved(right)))
    }
}

/// The totals from the smallest options on, after each upgrade.
pub(crate) fn curve(items: &[Vec<Point>]) -> Vec<Point> {
    let mut allocation = Allocation::smallest(items);
    let mut points = vec![allocation.total];
    for upgrade in upgrades(items) {
        allocation.take(upgrade.item, upgrade.to);
        points.push(allocation.total);
    }
    points
}

/// The steps along each item's lower convex hull, the best value first. An item's own steps then come in their order.
fn upgrades(items: &[Vec<Point>]) -> Vec<Upgrade> {
    let mut upgrades = Vec::new();
    for (item, options) in items.iter().enumerate() {
        let best_from = |from: usize| {
            let steps = (from + 1..options.len()).map(|to| {
                let added_bytes = (options[to].bytes - options[from].bytes).max(1);
                Upgrade { item, from, to, saved_per_byte: (options[from].kl - options[to].kl) / added_bytes as f64 }
            });
            steps
                .filter(|step| step.saved_per_byte > 0.0)
                .max_by(|left, right| left.saved_per_byte.total_cmp(&right.saved_per_byte))
        };
        upgrades.extend(std::iter::successors(best_from(0), |last| best_from(last.to)));
    }
    upgrades.sort_by(|left, right| right.saved_per_byte.total_cmp(&left.saved_per_byte));
    upgrades
}

#[cfg(test)]
mod tests {
    use proptest::collection::{btree_map, vec};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Over every combination.
    fn least_kl(items: &[Vec<Point>], budget: u64) -> f64 {
        let Some((first, rest)) = items.split_first() else { return 0.0 };
        let fitting = first.iter().filter(|option| option.bytes <= budget);
        fitting.map(|option| option.kl + least_kl(rest, budget - option.bytes)).fold(f64::INFINITY, f64::min)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn it_stays_within_the_budget_and_is_the_best_on_the_curve(sizes in vec(btree_map(1..60u64, 0.0..1.0, 1..4), 1..6), budget in 0..200u64) {
            let items: Vec<Vec<_>> = sizes.iter().map(|options| options.iter().map(|(&bytes, &kl)| Point { bytes, kl }).collect()).collect();
            let points = curve(&items);
            for point in &points {
                prop_assert!((point.kl - least_kl(&items, point.bytes)).abs() < 1e-9);
            }
            match (Allocation::within(&items, budget), points.iter().rfind(|point| point.bytes <= budget)) {
                (Some(found), Some(point)) => {
                    let bytes: u64 = items.iter().zip(&found.taken).map(|(options, &taken)| options[taken].bytes).sum();
                    prop_assert!(bytes == found.total.bytes && bytes <= budget && found.total.kl <= point.kl + 1e-9);
                }
                (found, point) => prop_assert!(found.is_none() && point.is_none()),
            }
        }
    }
}
