//! How much a calibration takes in one step. These sizes decide the order of its sums, so they follow only from the
//! model's shapes and the kind of device. No limit, thread count or free memory changes them.

use narrowcast_compute::DeviceProfile;
use narrowcast_decoder::{LayerCosts, StageLimits};

/// With fewer tokens, a product spends more time on its weights than on them.
const FEWEST_TOKENS: usize = 2048;
/// More would save no launches worth counting.
const MOST_TOKENS: usize = 1 << 17;
/// A plain forward pass stages no weights, so it takes this many chunks for each time that it reads the experts.
const CHUNKS_PER_PASS: usize = 2;
/// The Hessians and weights of a stack of experts may take this many times what a step's tokens do.
const STEPS_PER_STACK: usize = 2;

#[derive(Clone, Copy, Debug)]
pub(crate) struct StepSizes {
    /// The tokens of a chunk, unless one sequence is longer.
    pub chunk_tokens: usize,
    /// The most experts in a stack.
    pub stacked_experts: usize,
    /// The visits that the experts of a stack take together in one chunk.
    pub chunk_visits: usize,
    /// Each expert's share of those is a multiple of this.
    pub group_multiple: usize,
    /// The rows of a weight that GPTQ rounds at once.
    pub band_rows: usize,
    /// The tokens that a plain forward pass takes together.
    pub pass_tokens: usize,
    /// How that cuts them further.
    pub limits: StageLimits,
}

impl StepSizes {
    /// `expert_bytes` is what rounding one routed expert takes.
    pub fn new(costs: &LayerCosts, expert_bytes: usize, profile: DeviceProfile) -> Self {
        let tokens_within =
            |token_bytes: usize| 1 << (profile.step_bytes / token_bytes).clamp(FEWEST_TOKENS, MOST_TOKENS).ilog2();
        let token_bytes = costs.mixer.max(costs.dense);
        let chunk_tokens = tokens_within(token_bytes);
        let chunk_visits = tokens_within(costs.expert);
        let work_bytes = (chunk_tokens * token_bytes).max(chunk_visits * costs.expert);
        Self {
            chunk_tokens,
            stacked_experts: (STEPS_PER_STACK * profile.step_bytes / expert_bytes.max(1))
                .clamp(1, profile.stacked_experts),
            chunk_visits,
            pass_tokens: CHUNKS_PER_PASS * chunk_tokens,
            group_multiple: profile.group_multiple,
            band_rows: profile.batch_tokens,
            limits: StageLimits::within(work_bytes, costs, profile),
        }
    }

    /// Cuts the visits of a stack of experts, whose `loads` descend, into chunks. Gives for each how many experts take
    /// part, which are the first ones, and how many rows each of those has. An expert's last chunk is padded.
    pub fn expert_chunks(&self, loads: &[usize]) -> Vec<[usize; 2]> {
        let mut chunks = Vec::new();
        let mut done = 0;
        loop {
            let active = loads.partition_point(|&load| load > done);
            if active == 0 {
                return chunks;
            }
            // Even steps to the end of the median expert leave at most half of a chunk to padding.
            let remaining = loads[(active - 1) / 2] - done;
            let tallest = (self.chunk_visits / active / self.group_multiple).max(1) * self.group_multiple;
            let height = remaining.div_ceil(remaining.div_ceil(tallest)).next_multiple_of(self.group_multiple);
            chunks.push([active, height]);
            done += height;
        }
    }

    /// The most rows that [`Self::expert_chunks`] gives for all stacks together.
    pub fn most_padded_visits(&self, visits: usize, experts: usize) -> usize {
        // The expert that finishes as the nth last of its stack is padded by less than an nth of a chunk.
        let in_one_stack: usize = (2..=self.stacked_experts).map(|active| self.chunk_visits / active).sum();
        let padding = (experts.div_ceil(self.stacked_experts) * in_one_stack).min(visits);
        visits + padding + 2 * experts * (self.group_multiple - 1)
    }
}

#[cfg(test)]
mod tests {
    use narrowcast_arch::samples;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn sizes(stacked_experts: usize, group_multiple: usize) -> StepSizes {
        let costs = LayerCosts::of(&samples::architecture(&samples::small_mixture()));
        let profile = DeviceProfile { batch_tokens: 1, step_bytes: 0, stacked_experts, group_multiple, memory: None };
        StepSizes { stacked_experts, ..StepSizes::new(&costs, 0, profile) }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn chunks_cover_every_visit_within_the_planned_padding(
            roots in prop::collection::vec(1..300usize, 1..32),
            multiple in prop::sample::select(vec![1, 64]),
        ) {
            let mut loads = Vec::from_iter(roots.iter().map(|root| root * root));
            loads.sort_by(|left, right| right.cmp(left));
            let sizes = sizes(loads.len(), multiple);
            let chunks = sizes.expert_chunks(&loads);
            for (expert, &load) in loads.iter().enumerate() {
                let rows: usize = chunks.iter().filter(|[active, _]| expert < *active).map(|[_, height]| height).sum();
                prop_assert!(rows >= load);
            }
            let rows = Vec::from_iter(chunks.iter().map(|[active, height]| active * height));
            prop_assert!(rows.iter().all(|&rows| rows <= sizes.chunk_visits));
            prop_assert!(rows.iter().sum::<usize>() <= sizes.most_padded_visits(loads.iter().sum(), loads.len()));
        }
    }

    #[test]
    fn a_single_expert_gets_even_chunks_and_no_padding() {
        assert_eq!(sizes(1, 1).expert_chunks(&[4097]), [[1, 1366], [1, 1366], [1, 1365]]);
    }
}
