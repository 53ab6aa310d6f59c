//! How much memory and scratch space a calibration takes. The budget decides only where activations wait and how many
//! experts are in progress at once.

use narrowcast_compute::{MemoryBudget, MinimumMemory};
use narrowcast_decoder::{HEAD_TILE, LayerCosts, RunnableModel, STAGED_BYTES};

use crate::Error;

const DEFAULT_MEMORY: usize = 1536 << 20;
const F32_BYTES: usize = size_of::<f32>();
/// A token's id, row numbers, routes and weights, for each expert that it visits and one more.
const TOKEN_BYTES: usize = 48;
/// The source, and the model as quantized so far.
const CALIBRATED_MODELS: usize = 2;
/// Those two, and the plainly rounded one.
const HELD_OUT_MODELS: usize = 3;
/// Each calibrated model keeps a residual stream, a branch's input and its output.
const BUFFERS_PER_MODEL: usize = 3;
/// A chunk of both streams and of both outputs is in memory while moments are gathered.
const GATHERED_BUFFERS: usize = 4;
/// The Hessian, its reordered and damped copy, the factor of that, and a temporary for the reordering.
const HESSIAN_COPIES: usize = 4;
/// A band of the weight as decoded, transposed, shifted, reordered and rounded.
const BAND_COPIES: usize = 5;
/// A norm's Hessian and its cross moments stay while its branch runs.
const NORM_STATISTICS: usize = 2;
/// So that a thread has the next expert at hand while its last one waits.
const EXPERTS_PER_THREAD: usize = 2;
/// An expert's tallest matrix can hold its gate and its up projection.
const PARTS_PER_EXPERT_MATRIX: usize = 2;

/// The division of a memory bound.
#[derive(Clone, Copy, Debug)]
pub struct MemoryPlan {
    /// The most resident memory.
    pub peak_bytes: usize,
    /// The most in the scratch folder.
    pub scratch_bytes: usize,
    /// The size of the streams that a run must save to be resumed.
    pub state_bytes: usize,
    pub(crate) spills: bool,
    pub(crate) experts: usize,
}

impl MemoryPlan {
    /// `sequences` are those to calibrate on and those held out. The caller holds `held_bytes` meanwhile.
    pub fn new(
        runnable: &RunnableModel,
        sequences: [&[Vec<u32>]; 2],
        held_bytes: usize,
        budget: MemoryBudget,
    ) -> Result<Self, Error> {
        let architecture = runnable.architecture;
        let hidden = architecture.hidden;
        let costs = LayerCosts::of(architecture);
        let threads = rayon::current_num_threads();
        let [tokens, held_out] = sequences.map(|sequences| sequences.iter().map(Vec::len).sum::<usize>());
        let longest = sequences.into_iter().flatten().map(Vec::len).max().unwrap_or(1);
        let chunk = budget.batch_tokens.min(tokens + held_out).max(longest);
        let matrices = || runnable.model.weights.iter().filter(|weight| weight.spec.is_quantizable());
        let band_rows = matrices().map(|weight| weight.matrix()[0]).max().unwrap_or(0).min(budget.batch_tokens);
        let largest_matrix = matrices().map(|weight| weight.values()).max().unwrap_or(0);

        // A sublayer gathers its Hessian and cross moments from chunks. Then it factors that, and rounds bands into codes.
        let sublayer_bytes = |token_bytes: usize, inputs: usize, code_bytes: usize| {
            let chunks = chunk * (token_bytes + F32_BYTES * GATHERED_BUFFERS * hidden);
            let gathering = chunks + F32_BYTES * inputs * (inputs + hidden);
            let rounding =
                F32_BYTES * inputs * (HESSIAN_COPIES * inputs + hidden + BAND_COPIES * band_rows) + code_bytes;
            gathering.max(rounding)
        };
        let expert_width = architecture.experts().map_or(0, |experts| experts.mlp.width);
        let expert_matrix = PARTS_PER_EXPERT_MATRIX * expert_width * hidden;
        let expert_bytes = sublayer_bytes(costs.expert, expert_width.max(hidden), expert_matrix);
        let dense_bytes = sublayer_bytes(costs.mixer.max(costs.dense), costs.widest_input, largest_matrix);
        let work = dense_bytes.max(expert_bytes).max(costs.head_bytes(HEAD_TILE[0], HELD_OUT_MODELS));

        let most_experts = architecture.experts().map_or(1, |experts| experts.count.min(EXPERTS_PER_THREAD * threads));
        let visits = runnable.settings.routing.map_or(0, |routing| routing.chosen) + 1;
        let tables = runnable.table_bytes() + TOKEN_BYTES * visits * tokens;
        // The experts of a batch have no more visits than there are tokens.
        let expert_activations = tokens.min(most_experts * chunk) * hidden.max(expert_width);
        let moved_activations = expert_activations.max(chunk * costs.widest_input);
        let minimum = MinimumMemory {
            fixed: held_bytes + tables + costs.fixed_bytes(threads, longest),
            matrices: work + F32_BYTES * NORM_STATISTICS * hidden * hidden,
            transfers: STAGED_BYTES + F32_BYTES * (largest_matrix + most_experts * expert_matrix + moved_activations),
            longest,
        };
        let spare = budget.spare(&minimum, |needed| DEFAULT_MEMORY.max(needed))?;

        // Beside those buffers, a token has what the output projection reads.
        let values_per_token = CALIBRATED_MODELS * BUFFERS_PER_MODEL * hidden + costs.widest_input;
        let activation_bytes = F32_BYTES * (tokens * values_per_token + HELD_OUT_MODELS * held_out * hidden);
        let resident = if activation_bytes <= spare { activation_bytes } else { 0 };
        let experts = ((work + spare - resident) / expert_bytes).min(most_experts);
        Ok(Self {
            peak_bytes: budget.resident(&minimum, resident + (experts * expert_bytes).saturating_sub(work)),
            scratch_bytes: activation_bytes - resident,
            state_bytes: F32_BYTES * hidden * (CALIBRATED_MODELS * tokens + HELD_OUT_MODELS * held_out),
            spills: resident == 0,
            experts,
        })
    }
}
