//! An estimate of the requests that a server completes, by which splits are ranked.
//!
//! It counts reading weights and caches, and the traffic between GPUs. It leaves out arithmetic, which is the same for
//! every split of the same GPUs.

use narrowcast_engines::memory::Deployment;

use super::subject::Subject;
use super::throughput::ROUND_TRIP_BYTES_PER_VALUE;

/// A request is taken to end in an answer of so many tokens, or of half its context if that is less.
const ANSWER_TOKENS: usize = 1024;
/// Neither server runs more requests at once in a group by default.
const MAX_BATCH: u64 = 1024;
const BF16_BYTES: f64 = 2.0;
/// For a GPU that states no link: PCIe 4.
const USUAL_LINK: u64 = 32_000_000_000;
/// Links below this are PCIe or a network, and those above it NVLink or Infinity Fabric.
const FAST_LINK: u64 = 100_000_000_000;
/// What a collective takes however little it carries, in seconds. These are assumptions, of the order that NCCL shows.
const FAST_LATENCY: f64 = 10e-6;
const SLOW_LATENCY: f64 = 40e-6;

pub(super) fn is_fast(link: u64) -> bool {
    link > FAST_LINK
}

/// The time that a rank spends on collectives in one pass through all layers.
#[derive(Clone, Copy, Default)]
struct Traffic {
    seconds_per_pass: f64,
    /// For each token of one attention group.
    seconds_per_token: f64,
}

impl Traffic {
    /// Adds collectives among so many neighbouring ranks, in each of which a rank sends `token_bytes` for a token.
    fn add(&mut self, deployment: Deployment, ranks: usize, collectives: usize, token_bytes: f64) {
        let gpu = deployment.gpu;
        let link = if ranks > gpu.per_node() { gpu.network() } else { gpu.link.unwrap_or(USUAL_LINK) };
        let collectives = if ranks > 1 { collectives as f64 } else { 0.0 };
        self.seconds_per_pass += collectives * if is_fast(link) { FAST_LATENCY } else { SLOW_LATENCY };
        self.seconds_per_token += collectives * token_bytes / link as f64;
    }

    fn of(subject: &Subject, deployment: Deployment) -> Self {
        let architecture = subject.cache.architecture;
        let parallel = deployment.parallel;
        let hidden = architecture.hidden as f64;
        let all_reduce = |ranks: usize| 2.0 * (ranks - 1) as f64 / ranks as f64 * BF16_BYTES * hidden;
        let count =
            |has: fn(&narrowcast_arch::Layer) -> bool| architecture.layers.iter().filter(|layer| has(layer)).count();
        let expert_layers = count(|layer| layer.experts().is_some());
        let other_sums = count(|layer| layer.mixer().is_some()) + count(|layer| layer.experts().is_none());

        let mut traffic = Self::default();
        let attention_ranks = parallel.attention_ranks();
        traffic.add(deployment, attention_ranks, other_sums, all_reduce(attention_ranks));
        // Every group's tokens pass through all ranks, unless each goes only to the ranks of its experts.
        let gathered = parallel.dp as f64 * all_reduce(parallel.tp);
        let dispatched =
            ROUND_TRIP_BYTES_PER_VALUE * hidden * subject.ranks_reached(parallel.ep) / attention_ranks as f64;
        let token_bytes = if parallel.ep > 1 && parallel.dp > 1 { gathered.min(dispatched) } else { gathered };
        traffic.add(deployment, parallel.tp, expert_layers, token_bytes);
        traffic
    }
}

/// For one server whose groups each hold `group_requests`. `read_seconds` gives what its slowest stage takes to read
/// memory in a step of decoding, for a batch in each group.
pub(super) fn requests_per_second(
    subject: &Subject,
    deployment: Deployment,
    group_requests: u64,
    read_seconds: impl Fn(f64) -> f64,
) -> f64 {
    let stages = deployment.pp as f64;
    let answer = ANSWER_TOKENS.min(subject.context.tokens.div_ceil(2)) as f64;
    let prompt = subject.context.tokens as f64 - answer;
    let traffic = Traffic::of(subject, deployment);

    // A pipeline has a batch in each stage, as far as its requests reach.
    let requests = group_requests.min(MAX_BATCH) as f64;
    let batches = requests.min(stages);
    let batch = requests / batches;
    let step = read_seconds(batch) + (traffic.seconds_per_pass + batch * traffic.seconds_per_token) / stages;
    let per_request = answer * step / batch + prompt * traffic.seconds_per_token / stages;
    // Its stages wait while it fills and drains.
    let busy_share = batches / (batches + stages - 1.0);
    deployment.parallel.dp as f64 * busy_share / per_request
}
