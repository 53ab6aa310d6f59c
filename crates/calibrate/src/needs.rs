//! How much memory and scratch space a calibration takes. The bound decides only where activations wait and how many
//! experts are in progress at once.

use narrowcast_compute::{Bound, Least};
use narrowcast_model::{Description, HEAD_TILE, STAGED_BYTES, Widths};

use crate::Error;

const DEFAULT_MEMORY: usize = 1536 << 20;
/// A token's id, row numbers, routes and weights, for each expert that it visits and one more.
const TOKEN_BYTES: usize = 48;

/// The division of a memory bound.
#[derive(Clone, Copy, Debug)]
pub struct Needs {
    /// The most resident memory.
    pub peak_bytes: usize,
    /// The most in the scratch folder.
    pub scratch_bytes: usize,
    /// The size of the streams that a run must save to be resumed.
    pub state_bytes: usize,
    pub(crate) spills: bool,
    pub(crate) experts: usize,
}

impl Needs {
    /// `sequences` are those to calibrate on and those held out. The caller holds `held_bytes` meanwhile.
    pub fn new(
        description: &Description,
        sequences: [&[Vec<u32>]; 2],
        held_bytes: usize,
        bound: Bound,
    ) -> Result<Self, Error> {
        let (architecture, threads) = (description.architecture, rayon::current_num_threads());
        let (widths, hidden) = (Widths::of(architecture), architecture.hidden);
        let [tokens, held_out] = sequences.map(|sequences| sequences.iter().map(Vec::len).sum::<usize>());
        let longest = sequences.into_iter().flatten().map(Vec::len).max().unwrap_or(1);
        let chunk = bound.appetite.min(tokens + held_out).max(longest);
        let largest = description.model.weights.iter().filter(|weight| weight.spec.is_quantizable());
        let [tallest, codes] =
            largest.fold([0; 2], |[rows, values], weight| [rows.max(weight.matrix()[0]), values.max(weight.values())]);
        // A branch gathers its Hessian and cross moments from chunks. Then it factors that, and rounds bands.
        let branch = |token_bytes: usize, inputs: usize, codes: usize| {
            let gathering = chunk * (token_bytes + 4 * 4 * hidden) + 4 * inputs * (inputs + hidden);
            gathering.max(4 * inputs * (4 * inputs + hidden + 5 * tallest.min(bound.appetite)) + codes)
        };
        let width = architecture.experts.as_ref().map_or(0, |experts| experts.width);
        let expert = branch(widths.expert, width.max(hidden), 2 * width * hidden);
        let head = 4 * HEAD_TILE[0] * (3 * HEAD_TILE[1] + 3 * hidden);
        let work = branch(widths.mixer.max(widths.dense), widths.widest_input, codes).max(expert).max(head);
        let visits = description.function.routing.map_or(0, |routing| routing.chosen) + 1;
        let tables = description.table_bytes() + TOKEN_BYTES * visits * tokens;
        let most_experts = if width == 0 {
            1
        } else {
            (2 * threads).min(architecture.experts.as_ref().map_or(1, |experts| experts.count))
        };
        let least = Least {
            fixed: held_bytes + tables + widths.fixed_bytes(threads, longest),
            // A norm's Hessian and drift stay while its branches run.
            matrices: work + 2 * 4 * hidden * hidden,
            // The experts of a batch have no more visits than there are tokens.
            transfers: STAGED_BYTES
                + 4 * codes
                + most_experts * 8 * width * hidden
                + 4 * (chunk * widths.widest_input).max(tokens.min(most_experts * chunk) * hidden.max(width)),
            longest,
        };
        let spare = bound.spare(&least, |needed| DEFAULT_MEMORY.max(needed))?;

        // Both models' streams, inputs and outputs, and what the output projection reads.
        let spools = 4 * (tokens * (6 * hidden + widths.widest_input) + 3 * held_out * hidden);
        let resident = if spools <= spare { spools } else { 0 };
        let experts = ((work + spare - resident) / expert).min(most_experts);
        Ok(Self {
            peak_bytes: bound.resident(&least, resident + (experts * expert).saturating_sub(work)),
            scratch_bytes: spools - resident,
            state_bytes: 4 * hidden * (2 * tokens + 3 * held_out),
            spills: resident == 0,
            experts,
        })
    }
}
