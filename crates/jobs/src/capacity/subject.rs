//! What every split of one model has in common.

use narrowcast_engines::Outline;
use narrowcast_engines::memory::{Cache, PipelineStage, Pool, RankWeights, Retention, context_limit};
use narrowcast_weights::Model;

use super::options::{CapacityOptions, MAX_CONTEXT};

/// For a config that gives no limit.
const DEFAULT_CONTEXT: usize = 8192;

/// The length of a request, and whether the engine accepts it.
pub(super) struct ContextLength {
    pub tokens: usize,
    /// The longest that the engine accepts.
    pub limit: Option<usize>,
    /// Why the engine refuses `tokens`, if that is longer.
    pub refusal: Option<String>,
}

impl ContextLength {
    /// `max_positions` is `max_position_embeddings`, as a known family has it.
    pub fn new(model: &Model, max_positions: Option<usize>, options: &CapacityOptions) -> Self {
        let engine = options.engine_or_default();
        let limit = context_limit(engine, model.config(), max_positions);
        let default_tokens = limit.map_or(DEFAULT_CONTEXT, |allowed| allowed.min(MAX_CONTEXT));
        let tokens = options.context.unwrap_or(default_tokens);
        let refusal = limit.filter(|&allowed| allowed < tokens).map(|allowed| {
            format!("{engine} refuses a context of {tokens} tokens, since this model's config allows {allowed}")
        });
        Self { tokens, limit, refusal }
    }
}

/// A model of a known family, under one scheme.
pub(super) struct Subject<'a> {
    pub outline: &'a Outline<'a>,
    pub options: &'a CapacityOptions,
    pub ranks: RankWeights<'a>,
    pub cache: Cache<'a>,
    pub context: ContextLength,
    /// How many routed experts a token uses in a layer.
    pub experts_per_token: usize,
    /// How many keys sparse attention reads.
    pub indexed_keys: Option<usize>,
    /// What the engine is told to serve.
    pub folder: &'a str,
}

impl Subject<'_> {
    /// How many of `ep` groups have an expert for a token, on average. It goes once to each.
    pub fn ranks_reached(&self, ep: usize) -> f64 {
        let chance_of_missing_a_rank = (1.0 - (ep as f64).recip()).powi(self.experts_per_token as i32);
        ep as f64 * (1.0 - chance_of_missing_a_rank)
    }

    /// One request's cache on a rank. With `indexed_keys`, only what sparse attention reads of that.
    pub fn request_bytes(&self, pool: &Pool, stage: &PipelineStage, indexed_keys: Option<usize>) -> f64 {
        let of_layer = |layer: usize| {
            let retention = self.cache.layers[layer];
            let bytes = pool.token_bytes[layer];
            let kept = retention.tokens(self.context.tokens);
            let read = indexed_keys.filter(|_| bytes.indexer > 0).map_or(kept, |keys| keys.min(kept));
            let state = if retention == Retention::State { pool.state_bytes } else { 0 };
            read as f64 * bytes.attention as f64 + kept as f64 * bytes.indexer as f64 + state as f64
        };
        stage.layers.clone().map(of_layer).sum()
    }
}
