//! Which split is best, where the flags leave it open.

use narrowcast_engines::memory::GpuModel;
use narrowcast_engines::{Parallel, Status};

use super::Setup;
use super::options::GpuSplit;
use super::service::is_fast;
use super::subject::Subject;

/// The search gives up beyond so many GPUs.
const MAX_SEARCHED_GPUS: usize = 256;
/// Over PCIe, tensor parallelism stops paying beyond the cards of one CPU socket.
const PCIE_STAGE_RANKS: usize = 4;

impl Subject<'_> {
    /// The usual ways to use so many GPUs, the simplest first.
    pub fn splits(&self, gpu: &GpuModel, gpus: usize) -> Vec<Setup> {
        let mut splits = Vec::new();
        for replicas in divisors(gpus) {
            let each = gpus / replicas;
            let is_within_nodes = each.is_multiple_of(gpu.per_node()) || gpu.per_node().is_multiple_of(each);
            if replicas == 1 || is_within_nodes {
                splits.extend(self.splits_of_a_server(each).into_iter().map(|split| GpuSplit { replicas, ..split }));
            }
        }
        splits.retain(|&split| !self.repeats_another(gpu, split));
        splits.into_iter().map(|split| self.setup(gpu, split)).collect()
    }

    fn splits_of_a_server(&self, gpus: usize) -> Vec<GpuSplit> {
        let architecture = self.cache.architecture;
        let mut splits = Vec::new();
        for pp in divisors(gpus).filter(|&pp| pp <= architecture.layers.len()) {
            let tp = gpus / pp;
            // A pipeline of data-parallel groups gains nothing over either alone.
            for dp in divisors(tp).filter(|&dp| dp == 1 || pp == 1) {
                let with_ep = |ep| GpuSplit { parallel: Parallel { tp, ep, dp }, pp, replicas: 1 };
                splits.push(with_ep(1));
                if architecture.experts().is_some() && tp > 1 {
                    splits.push(with_ep(tp));
                }
            }
        }
        splits
    }

    /// A dense model's data-parallel groups are replicas. One command starts those of a node, so there they count as
    /// groups, and beyond a node as replicas.
    fn repeats_another(&self, gpu: &GpuModel, GpuSplit { parallel, pp, replicas }: GpuSplit) -> bool {
        let spans_nodes = parallel.tp > gpu.per_node();
        let leaves_room_for_groups = replicas > 1 && pp == 1 && parallel.tp < gpu.per_node();
        self.cache.architecture.experts().is_none() && ((spans_nodes && parallel.dp > 1) || leaves_room_for_groups)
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
        if self.refusal_on(gpu).is_some() {
            return None;
        }
        let filled_by_weights = self.ranks.min_total_bytes(gpu, self.options.engine_or_default()) / gpu.memory();
        counts
            .filter(|&gpus| gpus as u64 > filled_by_weights)
            .map(|gpus| self.best_split(gpu, gpus))
            .find(|setup| setup.fits)
    }

    /// Why no number of a GPU serves the model, whatever the split.
    pub fn refusal_on(&self, gpu: &GpuModel) -> Option<String> {
        let missing_kernel = || self.outline.missing_kernel(self.options.engine_or_default(), gpu.generation());
        self.context.refusal.clone().or_else(missing_kernel)
    }
}

/// A request passes through a pipeline's stages one by one, so each answer is as slow as on one stage's GPUs alone.
/// Operators therefore give a stage as many as its links allow.
fn has_wide_stages(setup: &Setup, gpu: &GpuModel) -> bool {
    let widest = if gpu.link.is_some_and(is_fast) { gpu.per_node() } else { gpu.per_node().min(PCIE_STAGE_RANKS) };
    setup.pp == 1 || setup.tp >= widest as u64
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
    is_verified: bool,
    /// Whether only expert parallelism and the pipeline cross nodes.
    tp_stays_in_node: bool,
    has_whole_blocks: bool,
    has_wide_stages: bool,
    /// Zero if the GPU's bandwidth is not known.
    requests_in_an_hour: u64,
}

impl SetupMerit {
    fn of(setup: &Setup, gpu: &GpuModel) -> Self {
        const SECONDS_IN_AN_HOUR: f64 = 3600.0;
        let node = gpu.per_node() as u64;
        let attention_ranks = setup.tp / setup.dp;
        let fit = FitMerit {
            is_verified: setup.status != Status::Unverified,
            tp_stays_in_node: attention_ranks <= node && (setup.tp <= node || setup.ep > 1),
            has_whole_blocks: !setup.cuts_blocks,
            has_wide_stages: has_wide_stages(setup, gpu),
            requests_in_an_hour: (SECONDS_IN_AN_HOUR * setup.requests_per_second.unwrap_or(0.0)) as u64,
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
