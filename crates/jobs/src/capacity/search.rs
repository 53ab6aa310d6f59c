//! Which split is best, where the flags leave it open.

use std::cmp::Reverse;

use narrowcast_engines::memory::GpuModel;
use narrowcast_engines::{Parallel, Status};

use super::Setup;
use super::options::GpuSplit;
use super::subject::Subject;

/// The search gives up beyond so many GPUs.
const MAX_SEARCHED_GPUS: usize = 256;

impl Subject<'_> {
    /// The usual ways to use so many GPUs, the simplest first.
    pub fn splits(&self, gpu: &GpuModel, gpus: usize) -> Vec<Setup> {
        let architecture = self.cache.architecture;
        let mut setups = Vec::new();
        for pp in divisors(gpus).filter(|&pp| pp <= architecture.layers.len()) {
            let tp = gpus / pp;
            // A pipeline of data-parallel groups gains nothing over either alone.
            for dp in divisors(tp).filter(|&dp| dp == 1 || pp == 1) {
                let with_ep = |ep| GpuSplit { parallel: Parallel { tp, ep, dp }, pp };
                setups.push(self.setup(gpu, with_ep(1)));
                if architecture.experts().is_some() && tp > 1 {
                    setups.push(self.setup(gpu, with_ep(tp)));
                }
            }
        }
        setups
    }

    /// The best split of so many GPUs, whether or not it fits.
    pub fn best_split(&self, gpu: &GpuModel, gpus: usize) -> Setup {
        // `max_by_key` takes the last of equals, and the simplest split is to win a tie.
        let simplest_last = self.splits(gpu, gpus).into_iter().rev();
        simplest_last.max_by_key(|setup| SetupMerit::of(setup, gpu)).expect("every count has a split")
    }

    /// The best split of the fewest GPUs that hold the model.
    pub fn on_fewest(&self, gpu: &GpuModel) -> Option<Setup> {
        self.first_fit(gpu, usual_counts(gpu))
    }

    /// A split that fits: on the same number of GPUs if possible, then on more, then on fewer.
    pub fn nearest(&self, gpu: &GpuModel, gpus: usize) -> Option<Setup> {
        let (more, fewer): (Vec<_>, Vec<_>) = usual_counts(gpu).partition(|&count| count > gpus);
        self.first_fit(gpu, [gpus].into_iter().chain(more).chain(fewer.into_iter().rev()))
    }

    /// The best split of the first count that has one that fits.
    fn first_fit(&self, gpu: &GpuModel, counts: impl Iterator<Item = usize>) -> Option<Setup> {
        if self.context.refusal.is_some() {
            return None;
        }
        let filled_by_weights = self.ranks.min_total_bytes(gpu, self.options.engine_or_default()) / gpu.memory();
        counts
            .filter(|&gpus| gpus as u64 > filled_by_weights)
            .map(|gpus| self.best_split(gpu, gpus))
            .find(|setup| setup.fits)
    }
}

fn divisors(whole: usize) -> impl Iterator<Item = usize> {
    (1..=whole).filter(move |&part| whole.is_multiple_of(part))
}

/// Powers of two within a node, then whole nodes.
fn usual_counts(gpu: &GpuModel) -> impl Iterator<Item = usize> {
    let node = gpu.per_node();
    (1..=MAX_SEARCHED_GPUS)
        .filter(move |&count| count.is_multiple_of(node) || (count < node && count.is_power_of_two()))
}

/// How good a setup is. The fields are compared in order, and the greater wins.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct SetupMerit {
    loads: bool,
    /// `None` if it does not fit, which ranks below any that does.
    fit: Option<FitMerit>,
    whole_requests: u64,
    is_dp_attention_with_ep: bool,
    /// Among setups that do not fit, the one that comes closest wins.
    longest_context: u64,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct FitMerit {
    has_no_caveat: bool,
    /// Whether only expert parallelism and the pipeline cross nodes.
    tp_stays_in_node: bool,
    pipeline_stages: Reverse<u64>,
}

impl SetupMerit {
    fn of(setup: &Setup, gpu: &GpuModel) -> Self {
        let node = gpu.per_node() as u64;
        let attention_ranks = setup.tp / setup.dp;
        let fit = FitMerit {
            has_no_caveat: setup.status == Status::Loads,
            tp_stays_in_node: attention_ranks <= node && (setup.tp <= node || setup.ep > 1),
            pipeline_stages: Reverse(setup.pp),
        };
        Self {
            loads: setup.status.is_usable(),
            fit: setup.fits.then_some(fit),
            whole_requests: setup.requests as u64,
            is_dp_attention_with_ep: setup.ep == setup.tp && setup.dp > 1,
            longest_context: if setup.fits { 0 } else { setup.longest_context },
        }
    }
}
