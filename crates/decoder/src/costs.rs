//! The memory that a model's shapes take in the forward pass.

use narrowcast_arch::{Architecture, Block, Branch, Connection, Indexer, Layer, Mixer, ResidualRule};
use narrowcast_compute::Cpu;

pub(crate) const MIB: usize = 1 << 20;
pub(crate) const F32_BYTES: usize = size_of::<f32>();
/// How much of the weights one product maps.
pub(crate) const MAPPED_BYTES: usize = 32 * MIB;
/// The tokens and the part of the vocabulary whose logits exist at once.
pub const HEAD_TILE: [usize; 2] = [1024, 2048];

/// The program, and what the allocator keeps after it is freed.
const BASE_BYTES: usize = 96 * MIB;
/// A worker's stack, faer's packed operands, and a tile of attention scores.
const THREAD_BYTES: usize = 8 * MIB;
/// A worker decodes this many rows of a weight at a time.
const DECODED_ROWS: usize = 256;
/// It ranks every key for this many queries at a time, with a score and a flag for each.
const RANKED_QUERIES: usize = 128;
const RANKED_KEY_BYTES: usize = F32_BYTES + 1;

/// The most that any of a model's layers costs.
pub struct LayerCosts {
    /// Bytes for each token in a mixer, with every temporary that is alive at its fullest.
    pub mixer: usize,
    /// The same in a dense or shared feed-forward.
    pub dense: usize,
    /// The same in a routed expert.
    pub expert: usize,
    /// The most inputs that a matrix has.
    pub widest_input: usize,
    /// The most values for each token that a connection keeps beside the state and a branch's normalized input.
    pub apart: usize,
    pub(crate) hidden: usize,
    pub(crate) experts: usize,
    /// Bytes of a routed expert's matrix, at most.
    pub(crate) expert_matrix: usize,
    has_indexer: bool,
}

impl LayerCosts {
    /// For a run that only compares saved logits. Its sizes are divided by, so none is 0.
    pub(crate) const NO_MODEL: Self = Self {
        mixer: 1,
        dense: 1,
        expert: 1,
        widest_input: 0,
        hidden: 1,
        experts: 0,
        expert_matrix: 0,
        apart: 0,
        has_indexer: false,
    };

    /// Those of a model.
    pub fn of(model: &Architecture) -> Self {
        let hidden = model.hidden;
        let mut mixer_values = 0;
        let mut mixer_width = 0;
        let mut dense_width = 0;
        let mut expert_width = 0;
        let mut grouped_width = 0;
        for block in model.layers.iter().flat_map(Layer::blocks) {
            match block {
                Block::Mixer(mixer) => {
                    mixer_values = mixer_values.max(temporary_values(mixer));
                    mixer_width = mixer_width.max(mixer.output_width());
                    if let Mixer::Compressed(compressed) = mixer {
                        grouped_width = grouped_width.max(compressed.group_width());
                    }
                }
                Block::Mlp(mlp) => dense_width = dense_width.max(mlp.width),
                Block::Experts(experts) => expert_width = expert_width.max(experts.mlp.width),
            }
        }
        // A feed-forward holds its input and its output, and the gate, the up projection and their product.
        let feed_forward = |width: usize| F32_BYTES * (2 * hidden + 3 * width);
        // A hyper-connection holds the streams with an output beside them, and their mixture. A per-layer input holds the
        // embedding, an output and its norm, and a few rows of its own width.
        let of_streams = if model.streams > 1 { (2 * model.streams + 1) * hidden } else { 0 };
        let of_layer_input = model.layers[0].per_layer_input.map_or(0, |width| 3 * hidden + 5 * width);
        let connections = model.layers.iter().flat_map(Layer::connections);
        Self {
            // Beside its own temporaries, a mixer holds its input, its output, and the norm of that.
            mixer: F32_BYTES * (3 * hidden + mixer_values),
            dense: feed_forward(dense_width).max(F32_BYTES * of_streams.max(of_layer_input)),
            expert: feed_forward(expert_width),
            widest_input: [model.streams * hidden, mixer_width, grouped_width, dense_width, expert_width]
                .into_iter()
                .fold(0, usize::max),
            apart: connections.map(|connection| values_apart(connection, hidden)).max().unwrap_or(0),
            hidden,
            experts: model.experts().map_or(0, |experts| experts.count),
            expert_matrix: F32_BYTES * hidden * expert_width,
            has_indexer: model.mixers().any(|mixer| mixer.indexer().is_some()),
        }
    }

    /// What a run takes however few its tokens are.
    pub fn fixed_bytes(&self, threads: usize, longest: usize) -> usize {
        let decoded_rows = DECODED_ROWS * F32_BYTES * self.widest_input;
        let ranked_keys = if self.has_indexer { RANKED_QUERIES * RANKED_KEY_BYTES * longest } else { 0 };
        let head_band = F32_BYTES * HEAD_TILE[1] * self.hidden;
        let mapped = MAPPED_BYTES.max(head_band).max(self.expert_matrix);
        BASE_BYTES + Cpu::RECYCLED_BYTES + threads * (THREAD_BYTES + decoded_rows + ranked_keys) + mapped
    }

    /// What a tile of logits takes, where the final states of `models` models are compared on so many tokens.
    pub fn head_bytes(&self, tokens: usize, models: usize) -> usize {
        // Each side's logits, and one more while the next tile is made. A file stands in for a side that does not run.
        let tiles_of_logits = models.max(2) + 1;
        let tiles_of_heads = models.max(2) * HEAD_TILE[1] * self.hidden;
        F32_BYTES
            * (tokens.min(HEAD_TILE[0]) * (tiles_of_logits * HEAD_TILE[1] + models * self.hidden) + tiles_of_heads)
    }
}

fn values_apart(connection: &Connection, hidden: usize) -> usize {
    // The sum of its outputs, and what it reads or that sum's norm.
    let of_rule = if connection.rule == ResidualRule::Add { 0 } else { 2 * hidden };
    // The experts' latent input, their sum, and what follows it.
    let of_branch = |branch: &Branch| match branch.blocks() {
        [Block::Experts(experts), ..] if branch.sums_apart(experts) => 2 * experts.hidden(hidden) + hidden,
        _ => 0,
    };
    of_rule + connection.branches().iter().map(of_branch).max().unwrap_or(0)
}

/// The values for each token that a mixer holds at its fullest.
fn temporary_values(mixer: &Mixer) -> usize {
    let outputs = mixer.output_width();
    match mixer {
        // The queries, their gates, the heads' outputs and those once gated, and the keys and the values.
        // A fused projection is held whole while its parts are copied out, and shared keys are copied too.
        Mixer::Attention(attention) => {
            let copies = if attention.is_fused || attention.normalizes_values { 2 } else { 1 };
            4 * outputs + copies * 2 * attention.kv_heads * attention.head_size
        }
        Mixer::Latent(latent) => {
            let queries_and_keys = 2 * latent.heads * latent.key_size();
            let values_and_outputs = 2 * outputs;
            // The indexer's inputs, before and after they are put side by side.
            let index = latent.indexer.map_or(0, |indexer| 2 * indexer.widths().iter().sum::<usize>());
            let latents_and_norms = 2 * (latent.query_rank.unwrap_or(0) + latent.kv_rank);
            queries_and_keys + values_and_outputs + index + latents_and_norms
        }
        Mixer::Compressed(compressed) => {
            // The key, and a compressor's values and logits at twice its size, with their entries and the norm of those.
            const ROWS_PER_KEY: usize = 7;
            let of_indexer =
                |indexer: Indexer| indexer.widths().iter().sum::<usize>() + ROWS_PER_KEY * indexer.head_size;
            let queries_and_outputs = 2 * (compressed.heads * compressed.head_size + compressed.query_rank + outputs);
            queries_and_outputs + ROWS_PER_KEY * compressed.head_size + compressed.indexer.map_or(0, of_indexer)
        }
        // Its projection, the convolution's output, and the heads' outputs once gated and once normalized.
        Mixer::Mamba(mamba) => mamba.input_rows().iter().sum::<usize>() + mamba.convolved_channels() + 2 * outputs,
        // Queries, keys and values before and after the convolution, and the gates, the outputs and their norm.
        Mixer::DeltaNet(delta) => 2 * delta.convolved_channels() + 3 * outputs,
    }
}
