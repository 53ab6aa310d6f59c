//! The whole model's cache, by kind of layer.

use narrowcast_arch::Mixer;
use narrowcast_engines::Generation;
use narrowcast_engines::memory::{Cache, KvDtype, Retention, TokenBytes};

use super::CacheSize;

const BF16_BYTES: usize = 2;

/// Those for a request of `context` tokens.
pub(super) fn cache_sizes(cache: &Cache, context: usize, generation: Generation) -> Vec<CacheSize> {
    let bf16 = cache.token_bytes(KvDtype::Bf16, 1, generation).attention;
    let TokenBytes { attention: fp8, indexer: fp8_indexer } = cache.token_bytes(KvDtype::Fp8, 1, generation);
    let indexer = cache.architecture.mixers().find_map(Mixer::indexer);
    let mut sizes = Vec::new();
    for (retention, layers) in cache.kinds() {
        let mut add = |kind: &str, token_bytes: [usize; 2], state_bytes: usize| {
            let bytes_per_token = token_bytes.map(|bytes| (bytes * layers.len()) as u64);
            let states = (state_bytes * layers.len()) as u64;
            let of_request = |bytes: u64| bytes.saturating_mul(retention.tokens(context) as u64).saturating_add(states);
            sizes.push(CacheSize {
                kind: kind.to_owned(),
                layers: layers.len() as u64,
                window: if let Retention::Window(window) = retention { Some(window as u64) } else { None },
                bytes_per_token,
                bytes_per_request: bytes_per_token.map(of_request),
            });
        };
        match retention {
            Retention::State => add("linear", [0; 2], cache.state_bytes(1, BF16_BYTES)),
            Retention::Window(_) => add("sliding", [bf16, fp8], 0),
            Retention::Everything => add(if cache.is_latent() { "latent" } else { "full" }, [bf16, fp8], 0),
            Retention::Nothing => continue,
        }
        if let Some(indexer) = indexer {
            add("indexer", [BF16_BYTES * indexer.head_size, fp8_indexer], 0);
        }
    }
    sizes
}

/// One request's keys and values in BF16, without linear attention's state.
pub(super) fn kv_bytes_per_request(sizes: &[CacheSize]) -> u64 {
    let growing = sizes.iter().filter(|size| size.bytes_per_token[0] > 0);
    growing.fold(0, |sum, size| size.bytes_per_request[0].saturating_add(sum))
}
