//! The whole model's cache, by kind of layer.

use narrowcast_engines::Generation;
use narrowcast_engines::memory::{Cache, KvDtype, Retention};

use super::CacheSize;

const BF16_BYTES: usize = 2;

/// Those for a request of `context` tokens.
pub(super) fn cache_sizes(cache: &Cache, context: usize, generation: Generation) -> Vec<CacheSize> {
    let size = |kind: &str, retention: Retention, layers: usize, entry_bytes: [usize; 2], entries: usize| {
        let of_all_layers = entry_bytes.map(|bytes| (bytes * layers) as u64);
        CacheSize {
            kind: kind.to_owned(),
            layers: layers as u64,
            window: if let Retention::Window(window) = retention { Some(window as u64) } else { None },
            bytes_per_token: of_all_layers.map(|bytes| bytes / retention.tokens_per_entry() as u64),
            bytes_per_request: of_all_layers.map(|bytes| bytes.saturating_mul(entries as u64)),
        }
    };
    let mut sizes = Vec::new();
    let mut indexers = Vec::new();
    for (retention, layers) in cache.kinds() {
        let kind = match retention {
            Retention::State => "linear",
            Retention::Window(_) => "sliding",
            Retention::Pooled { .. } => "compressed",
            Retention::Everything if cache.is_latent() => "latent",
            Retention::Everything => "full",
            Retention::Nothing => continue,
        };
        let entry_bytes =
            [KvDtype::Bf16, KvDtype::Fp8].map(|dtype| cache.token_bytes(retention, dtype, 1, generation).attention);
        let mut own = size(kind, retention, layers.len(), entry_bytes, retention.tokens(context));
        if retention == Retention::State {
            own.bytes_per_request = [(cache.state_bytes(1, BF16_BYTES) * layers.len()) as u64; 2];
        }
        sizes.push(own);
        let keys = context / retention.tokens_per_entry();
        indexers.extend(
            cache.indexer_keys(retention).map(|(layers, bytes)| size("indexer", retention, layers, bytes, keys)),
        );
    }
    sizes.append(&mut indexers);
    sizes
}

/// One request's keys and values in BF16, without linear attention's state.
pub(super) fn kv_bytes_per_request(sizes: &[CacheSize]) -> u64 {
    let growing = sizes.iter().filter(|size| size.bytes_per_token[0] > 0);
    growing.fold(0, |sum, size| size.bytes_per_request[0].saturating_add(sum))
}
