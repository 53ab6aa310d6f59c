//! The whole model's cache, by kind of layer.

use narrowcast_engines::Generation;
use narrowcast_engines::memory::{Cache, KvDtype, Retention};

use super::CacheSize;

const BF16_BYTES: usize = 2;

/// Those for a request of `context` tokens.
pub(super) fn cache_sizes(cache: &Cache, context: usize, generation: Generation) -> Vec<CacheSize> {
    let token_bytes = [KvDtype::Bf16, KvDtype::Fp8].map(|dtype| cache.token_bytes(dtype, 1, generation).attention);
    let size = |kind: &str, retention: Retention, layers: usize, token_bytes: [usize; 2], state_bytes: usize| {
        let bytes_per_token = token_bytes.map(|bytes| (bytes * layers) as u64);
        let states = (state_bytes * layers) as u64;
        let of_request = |bytes: u64| bytes.saturating_mul(retention.tokens(context) as u64).saturating_add(states);
        CacheSize {
            kind: kind.to_owned(),
            layers: layers as u64,
            window: if let Retention::Window(window) = retention { Some(window as u64) } else { None },
            bytes_per_token,
            bytes_per_request: bytes_per_token.map(of_request),
        }
    };
    let mut sizes = Vec::new();
    for (retention, layers) in cache.kinds() {
        let (kind, token_bytes, state_bytes) = match retention {
            Retention::State => ("linear", [0; 2], cache.state_bytes(1, BF16_BYTES)),
            Retention::Window(_) => ("sliding", token_bytes, 0),
            Retention::Everything => (if cache.is_latent() { "latent" } else { "full" }, token_bytes, 0),
            Retention::Nothing => continue,
        };
        sizes.push(size(kind, retention, layers.len(), token_bytes, state_bytes));
    }
    sizes.extend(cache.indexer_keys().map(|(layers, bytes)| size("indexer", Retention::Everything, layers, bytes, 0)));
    sizes
}

/// One request's keys and values in BF16, without linear attention's state.
pub(super) fn kv_bytes_per_request(sizes: &[CacheSize]) -> u64 {
    let growing = sizes.iter().filter(|size| size.bytes_per_token[0] > 0);
    growing.fold(0, |sum, size| size.bytes_per_request[0].saturating_add(sum))
}
