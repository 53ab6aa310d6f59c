//! Puts the questions about context and cache to a server's module.

use std::ops::Range;

use narrowcast_arch::{Config, Family};
use serde_json::Value;

use super::cache::{Cache, KvDtype, TokenBytes};
use super::deployment::{CacheCapacity, Deployment, MemoryOverrides, MemorySplit, Pool};
use crate::Engine;
use crate::rules::{RotaryScaling, Server};

/// The rotary scalings whose config already states the scaled length.
const ALREADY_SCALED: [&str; 6] = ["yarn", "llama3", "longrope", "su", "deepseek_yarn", "deepseek_llama_scaling"];

/// The longest context that a server accepts. `positions` is `max_position_embeddings` as a known family has it. `None`
/// if nothing states a limit.
pub fn context_limit(engine: Engine, config: Config, positions: Option<usize>) -> Option<usize> {
    let length = |key: &str| {
        let default = positions.filter(|_| key == "max_position_embeddings").map(|positions| positions as f64);
        config.text_config().get(key).and_then(Value::as_f64).or(default)
    };
    let limit = engine.server()?.context_limit(config, &length, unstated_scaling(config))?;
    Some(limit as usize).filter(|&limit| limit > 0)
}

/// The rotary scaling, unless the config's lengths include it already.
fn unstated_scaling(config: Config) -> Option<RotaryScaling> {
    let (kind, section) = config.rotary_scaling()?;
    // Both servers make this exception by name.
    let is_gemma3 = config.text("model_type").is_some_and(|name| name.starts_with("gemma3"));
    if is_gemma3 || ALREADY_SCALED.contains(&kind) {
        return None;
    }
    Some(RotaryScaling {
        factor: section.get("factor")?.as_f64()?,
        states_trained_length: section.get("original_max_position_embeddings").is_some(),
    })
}

impl<'a> Deployment<'a> {
    pub(super) fn server(self) -> &'static dyn Server {
        self.engine.server().expect("only a server is deployed")
    }

    /// What the engine sets aside on each GPU.
    pub fn memory_split(self, cache: &Cache, context: usize, overrides: MemoryOverrides) -> MemorySplit {
        self.server().memory_split(self, cache, context, overrides)
    }

    /// The pool of some stages, each with its layers and its bytes for the cache.
    pub fn pool(self, cache: &'a Cache<'a>, dtype: KvDtype, stages: Vec<(Range<usize>, u64)>) -> Pool<'a> {
        let ranks = self.parallel.attention_ranks();
        let mut token_bytes = vec![TokenBytes::default(); cache.layers.len()];
        for (kind, layers) in cache.kinds() {
            let bytes = cache.token_bytes(kind, cache.served_dtype(dtype), ranks, self.gpu.generation());
            layers.into_iter().for_each(|layer| token_bytes[layer] = bytes);
        }
        Pool {
            cache,
            deployment: self,
            token_bytes,
            state_bytes: cache.state_bytes(ranks, self.server().state_value_bytes()),
            stages,
        }
    }
}

impl Pool<'_> {
    /// What it holds of a family's requests of so many tokens.
    pub fn capacity(&self, family: Option<&Family>, context: usize) -> CacheCapacity {
        self.deployment.server().cache_capacity(self, self.deployment.engine.class(family), context)
    }
}
