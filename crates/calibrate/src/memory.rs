//! How much memory and scratch space a calibration takes. The budget decides only where activations wait, and how many
//! experts a CPU has in progress at once.

use std::collections::HashMap;

use narrowcast_arch::{Architecture, Block, Branch, Connection, Mixer, ResidualRule, TensorSpec};
use narrowcast_compute::{MemoryBudget, MinimumMemory, Precision, RowFormat, SpareMemory};
use narrowcast_decoder::{BlockSize, DEVICE_MAPPED_BYTES, HEAD_TILE, LayerCosts, Tiers};

use crate::Error;
use crate::setup::projection_inputs;
use crate::sizes::StepSizes;

const F32_BYTES: usize = size_of::<f32>();
/// A token's id, row numbers, routes and weights, for each expert that it visits and one more.
const TOKEN_BYTES: usize = 48;
/// The source, and the model as quantized so far.
const CALIBRATED_MODELS: usize = 2;
/// Those two, and the plainly rounded one.
const HELD_OUT_MODELS: usize = 3;
/// While moments are gathered, a chunk has both streams, the source's output and the wanted one.
const STREAM_COPIES: usize = 4;
/// It also has what the output projection reads in both models, and a rounded copy of one.
const PROJECTION_INPUT_COPIES: usize = 3;
/// The Hessian, its reordered and damped copy, and the factor of that.
const HESSIAN_COPIES: usize = 3;
/// A band of the weight as decoded, transposed, shifted, reordered and rounded.
const BAND_COPIES: usize = 5;
/// A norm's Hessian and its cross moments stay while its branch runs.
const NORM_STATISTICS: usize = 2;
/// Experts that are treated differently go in different stacks. This many such kinds are allowed for.
const EXPERT_KINDS: usize = 4;

/// What a calibration has to hold.
pub struct CalibrationSize<'a> {
    /// The model's shapes.
    pub architecture: &'a Architecture,
    /// The widths of the matrices that it passes from layer to layer.
    pub state_widths: Vec<usize>,
    /// Its tensors.
    pub tensors: Vec<&'a TensorSpec>,
    /// The routed experts that a token visits.
    pub experts_per_token: usize,
    /// The lengths of the sequences to calibrate on, and of those held out.
    pub lengths: [Vec<usize>; 2],
    /// Whether activations may be narrow.
    pub precision: Precision,
    /// What the caller holds meanwhile.
    pub held_bytes: usize,
}

/// The division of the memory.
#[derive(Clone, Copy, Debug)]
pub struct MemoryPlan {
    /// The most resident memory on the host.
    pub peak_bytes: usize,
    /// The most memory of the device's own.
    pub device_bytes: usize,
    /// Where the activations are.
    pub tiers: Tiers,
    /// The size of the streams that a run must save to be resumed.
    pub state_bytes: usize,
    pub(crate) sizes: StepSizes,
    /// How many stacks of experts are calibrated at once.
    pub(crate) concurrent_stacks: usize,
}

/// What the largest sublayers of one kind take, whatever their tokens.
#[derive(Default)]
struct SublayerCosts {
    /// The widest input of a matrix.
    inputs: usize,
    /// The values of all its matrices.
    weights: usize,
    /// Bytes while one of them is rounded.
    rounding: usize,
}

impl SublayerCosts {
    fn of<'a>(matrices: impl Iterator<Item = &'a TensorSpec>, hidden: usize, band_rows: usize) -> Self {
        let mut costs = Self::default();
        let mut values_by_site = HashMap::new();
        for spec in matrices {
            let [rows, inputs] = spec.shape[..] else { continue };
            let band_values = BAND_COPIES * rows.min(band_rows);
            let rounding = F32_BYTES * inputs * (HESSIAN_COPIES * inputs + hidden + band_values) + rows * inputs;
            let values = values_by_site.entry(spec.site).or_insert(0);
            *values += rows * inputs;
            costs = Self {
                inputs: costs.inputs.max(inputs),
                weights: costs.weights.max(*values),
                rounding: costs.rounding.max(rounding),
            };
        }
        costs
    }

    /// A stack gathers Hessians and cross moments from chunks of `tokens`. Then it factors those, and rounds its weights.
    fn bytes(&self, stacked: usize, tokens: usize, forward_bytes: usize, [hidden, width]: [usize; 2]) -> usize {
        let moment_bytes = F32_BYTES * (STREAM_COPIES * hidden + PROJECTION_INPUT_COPIES * width);
        let token_bytes = moment_bytes.max(forward_bytes + F32_BYTES * hidden);
        let gathering = F32_BYTES * (self.inputs * (self.inputs + hidden) + self.weights);
        (tokens * token_bytes + stacked * gathering).max(stacked * self.rounding)
    }
}

impl MemoryPlan {
    /// Without a limit on the host, it may take a share of the machine's memory.
    pub fn new(size: &CalibrationSize, budget: MemoryBudget) -> Result<Self, Error> {
        let CalibrationSize { architecture, experts_per_token, held_bytes, .. } = *size;
        let profile = budget.profile;
        let hidden = architecture.hidden;
        let costs = LayerCosts::of(architecture);
        let threads = rayon::current_num_threads();
        let [tokens, held_out] = size.token_counts();
        let longest = size.lengths.iter().flatten().copied().max().unwrap_or(1);

        let matrices = |are_routed: bool| {
            let tensors = size.tensors.iter().copied();
            tensors.filter(move |spec| {
                spec.is_quantizable() && spec.site.layer.is_some() && spec.site.expert.is_some() == are_routed
            })
        };
        let dense = SublayerCosts::of(matrices(false), hidden, profile.batch_tokens);
        // Experts that are stored transposed are rounded whole.
        let expert = SublayerCosts::of(matrices(true), hidden, usize::MAX);
        let sizes = StepSizes::new(&costs, expert.rounding, profile);
        let (expert_count, expert_width) =
            architecture.experts().map_or((0, 0), |experts| (experts.count, experts.mlp.width));
        let stacked = sizes.stacked_experts.min(expert_count);

        let chunk_tokens = sizes.chunk_tokens.min(tokens.max(held_out)).max(longest);
        let most_visits = sizes.most_padded_visits(tokens.max(held_out) * experts_per_token, expert_count);
        let chunk_visits = sizes.chunk_visits.min(most_visits);
        let state_values: usize = size.state_widths.iter().sum();
        // A chunk has all its streams while they are mixed, and a grouped projection a Hessian for each group.
        let dense_bytes = dense.bytes(1, chunk_tokens, costs.mixer.max(costs.dense), [hidden, dense.inputs])
            + F32_BYTES * (chunk_tokens * (state_values - hidden) + grouped_hessian_values(architecture));
        let stack_bytes = expert.bytes(stacked, chunk_visits, costs.expert, [hidden, expert_width]);
        // A plain forward pass holds its tokens' states, and beside them one stage's temporaries or a tile of logits.
        let pass_tokens = sizes.pass_tokens.min(tokens.max(held_out)).max(longest);
        let stage_bytes = (chunk_tokens * costs.mixer.max(costs.dense)).max(chunk_visits * costs.expert);
        let pass_bytes =
            F32_BYTES * pass_tokens * (HELD_OUT_MODELS * hidden + state_values + costs.apart + 2 * expert_count)
                + stage_bytes.max(costs.head_bytes(HEAD_TILE[0], HELD_OUT_MODELS));
        let work = dense_bytes.max(stack_bytes).max(pass_bytes);

        // Each token's routes, or the size of its stream, are gathered on the device.
        let token_values = (2 * experts_per_token).max(1) * tokens;
        let chunk_values = (chunk_tokens * costs.widest_input)
            .max(pass_tokens * state_values)
            .max(chunk_visits * hidden.max(expert_width));
        let minimum = MinimumMemory {
            fixed: held_bytes + TOKEN_BYTES * (experts_per_token + 1) * tokens + costs.fixed_bytes(threads, longest),
            matrices: work + F32_BYTES * (NORM_STATISTICS * hidden * hidden + token_values),
            transfers: DEVICE_MAPPED_BYTES + F32_BYTES * (dense.weights.max(stacked * expert.weights) + chunk_values),
            longest,
        };
        let mut spare = budget.spare(&minimum, |needed| MemoryBudget::share_of_machine().max(needed))?;

        // A CPU gives each thread an expert, in up to half of the spare memory. A GPU's stacks keep it busy one by one.
        let most_stacks = if profile.memory.is_some() { 1 } else { threads.min(expert_count).max(1) };
        let concurrent_stacks = ((work + spare.device / 2) / stack_bytes.max(1)).min(most_stacks);
        let further_work = (concurrent_stacks * stack_bytes).saturating_sub(work);
        spare.device -= further_work;

        let tiers = size.divide_activations(&sizes, costs.widest_input, spare);
        let used = SpareMemory { device: tiers.in_memory.device + further_work, ..tiers.in_memory };
        Ok(Self {
            peak_bytes: budget.resident(&minimum, used),
            device_bytes: budget.on_device(&minimum, used),
            tiers,
            state_bytes: F32_BYTES * state_values * (CALIBRATED_MODELS * tokens + HELD_OUT_MODELS * held_out),
            sizes,
            concurrent_stacks,
        })
    }
}

fn grouped_hessian_values(architecture: &Architecture) -> usize {
    let of_mixer = |mixer: &Mixer| match mixer {
        Mixer::Compressed(attention) => attention.groups * attention.group_width().pow(2),
        _ => 0,
    };
    architecture.mixers().map(of_mixer).max().unwrap_or(0)
}

impl CalibrationSize<'_> {
    fn token_counts(&self) -> [usize; 2] {
        self.lengths.each_ref().map(|lengths| lengths.iter().sum())
    }

    /// The activations are the states, what one connection keeps apart, and what the output projections of one branch read.
    fn divide_activations(&self, sizes: &StepSizes, widest: usize, spare: SpareMemory) -> Tiers {
        let [tokens, held_out] = self.token_counts();
        let stream = RowFormat::f32(self.architecture.hidden);
        let mut typical_store = tokens * stream.bytes();
        if let Some(experts) = self.architecture.experts() {
            let stack_visits = tokens * self.experts_per_token / experts.count.div_ceil(sizes.stacked_experts);
            typical_store =
                typical_store.min(stack_visits * projection_inputs(experts.mlp.width, self.precision).bytes());
        }
        let block_size = BlockSize::suiting(typical_store, self.state_widths.iter().copied().fold(widest, usize::max));

        let of_part = |&width: &usize| {
            CALIBRATED_MODELS * block_size.blocks_for(tokens, RowFormat::f32(width))
                + HELD_OUT_MODELS * block_size.blocks_for(held_out, RowFormat::f32(width))
        };
        let state_blocks: usize = self.state_widths.iter().map(of_part).sum();
        let connections = self.architecture.layers.iter().flat_map(|layer| layer.connections());
        let connection_blocks =
            connections.map(|connection| self.connection_blocks(connection, sizes, block_size)).max();
        Tiers::divide(state_blocks + connection_blocks.unwrap_or(0), block_size, spare)
    }

    fn connection_blocks(&self, connection: &Connection, sizes: &StepSizes, block_size: BlockSize) -> usize {
        let [tokens, _] = self.token_counts();
        let stores = |width| CALIBRATED_MODELS * block_size.blocks_for(tokens, RowFormat::f32(width));
        let hidden = self.architecture.hidden;
        let apart = match connection.rule {
            ResidualRule::Add => 0,
            ResidualRule::NormalizedSum(_) => stores(hidden),
            ResidualRule::Hyper(_) => 2 * stores(hidden),
        };
        // Experts that are summed apart have their latent input or their sum, one after the other.
        let of_branch = |branch: &Branch| {
            let of_experts = match branch.blocks() {
                [Block::Experts(experts), ..] if branch.sums_apart(experts) => stores(experts.hidden(hidden)),
                _ => 0,
            };
            of_experts + self.branch_blocks(branch, connection.rule, sizes, block_size)
        };
        apart + connection.branches().iter().map(of_branch).max().unwrap_or(0)
    }

    fn branch_blocks(&self, branch: &Branch, rule: ResidualRule, sizes: &StepSizes, block_size: BlockSize) -> usize {
        let [tokens, _] = self.token_counts();
        let blocks_for = |rows, width| block_size.blocks_for(rows, projection_inputs(width, self.precision));
        // In a branch of one dense block, the quantized model's values take the place of the source's.
        let dense_stores = if branch.blocks().len() == 1 && rule == ResidualRule::Add { 1 } else { CALIBRATED_MODELS };
        let blocks_of = |block: &Block| match block {
            Block::Mixer(mixer) => dense_stores * blocks_for(tokens, mixer.output_width()),
            Block::Mlp(mlp) => dense_stores * blocks_for(tokens, mlp.width),
            Block::Experts(experts) => {
                let visits = sizes.most_padded_visits(tokens * self.experts_per_token, experts.count);
                // Each stack has stores of its own, whose last blocks are not full.
                let stacks = (experts.count.div_ceil(sizes.stacked_experts) + EXPERT_KINDS).min(experts.count);
                CALIBRATED_MODELS * (blocks_for(visits, experts.mlp.width) + stacks)
            }
        };
        branch.blocks().iter().map(blocks_of).sum()
    }
}
