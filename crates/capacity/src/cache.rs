//! What each layer keeps for a request.

use narrowcast_arch::{Architecture, DeltaNet};

use crate::{CacheSize, KvDtype};

/// FP8 values of the indexer, and of the latent beside it, have an F32 scale for each run of this many.
const SCALED_RUN: usize = 128;

/// How much of a request a layer keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Keeps {
    Everything,
    Window(usize),
    /// Linear attention's state.
    State,
}

impl Keeps {
    pub fn tokens(self, context: usize) -> usize {
        match self {
            Self::Everything => context,
            Self::Window(window) => window.min(context),
            Self::State => 0,
        }
    }
}

pub(crate) struct Cache<'a> {
    pub architecture: &'a Architecture,
    pub layers: Vec<Keeps>,
}

impl<'a> Cache<'a> {
    pub fn new(architecture: &'a Architecture, windows: &[Option<usize>]) -> Self {
        let keeps = |(layer, window): (usize, &Option<usize>)| match architecture.delta_net_at(layer) {
            Some(_) => Keeps::State,
            None => window.map_or(Keeps::Everything, Keeps::Window),
        };
        Self { architecture, layers: windows.iter().enumerate().map(keeps).collect() }
    }

    /// The bytes of a token in one layer on one of `ranks`, as engines store them: attention's, then the indexer's.
    pub fn token_bytes(&self, dtype: KvDtype, ranks: usize) -> [usize; 2] {
        let (attention, size) = (&self.architecture.attention, if dtype == KvDtype::Fp8 { 1 } else { 2 });
        let scaled = |values: usize| values + 4 * values.div_ceil(SCALED_RUN);
        match &attention.latent {
            None => [2 * (attention.kv_heads / ranks).max(1) * attention.head_size * size, 0],
            Some(latent) => match latent.indexer {
                Some([_, keys]) if dtype == KvDtype::Fp8 => {
                    [scaled(latent.kv_rank) + 2 * latent.rotary_size, scaled(keys)]
                }
                indexer => [(latent.kv_rank + latent.rotary_size) * size, indexer.map_or(0, |[_, keys]| scaled(keys))],
            },
        }
    }

    /// A request's convolution and state in one linear layer on one of `ranks`, with `size` bytes a value of the state.
    pub fn state_bytes(&self, ranks: usize, size: usize) -> usize {
        self.architecture.delta_net.as_ref().map_or(
            0,
            |&DeltaNet { key_heads, key_size, value_heads, value_size, taps, .. }| {
                (2 * (2 * key_heads * key_size + value_heads * value_size) * (taps - 1)
                    + size * value_heads * value_size * key_size)
                    / ranks
            },
        )
    }

    /// The whole model's, by kind.
    pub fn sizes(&self, context: usize) -> Vec<CacheSize> {
        let latent = self.architecture.attention.latent.as_ref();
        let [[wide, _], [narrow, index]] = [KvDtype::Bf16, KvDtype::Fp8].map(|dtype| self.token_bytes(dtype, 1));
        let mut sizes = Vec::new();
        for (keeps, layers) in self.kinds() {
            let mut add = |kind: &str, each: [usize; 2], state: usize| {
                let bytes_per_token = each.map(|bytes| (bytes * layers.len()) as u64);
                let window = if let Keeps::Window(window) = keeps { Some(window as u64) } else { None };
                let bytes_per_request = bytes_per_token.map(|bytes| {
                    bytes.saturating_mul(keeps.tokens(context) as u64).saturating_add((state * layers.len()) as u64)
                });
                sizes.push(CacheSize {
                    kind: kind.to_owned(),
                    layers: layers.len() as u64,
                    window,
                    bytes_per_token,
                    bytes_per_request,
                });
            };
            match keeps {
                Keeps::State => add("linear", [0; 2], self.state_bytes(1, 2)),
                Keeps::Window(_) => add("sliding", [wide, narrow], 0),
                Keeps::Everything => add(if latent.is_some() { "latent" } else { "full" }, [wide, narrow], 0),
            }
            if let Some([_, keys]) = latent.and_then(|latent| latent.indexer) {
                add("indexer", [2 * keys, index], 0);
            }
        }
        sizes
    }

    /// Each kind with its layers, in order of first appearance.
    pub fn kinds(&self) -> Vec<(Keeps, Vec<usize>)> {
        let mut kinds: Vec<(Keeps, Vec<usize>)> = Vec::new();
        for (layer, &keeps) in self.layers.iter().enumerate() {
            match kinds.iter_mut().find(|(known, _)| *known == keeps) {
                Some((_, layers)) => layers.push(layer),
                None => kinds.push((keeps, vec![layer])),
            }
        }
        kinds
    }
}
