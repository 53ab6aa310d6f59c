//! How one family's config gives the settings of the forward pass.

use super::fields::Fields;
use super::rotary::{RotaryRules, RotatedPart};
use super::routing::{self, Routing};
use super::settings::{Activation, AttentionSettings, ForwardSettings};
use super::windows::{self, Windows};
use crate::architecture::Architecture;
use crate::config::{Config, Error};
use crate::layer::mixer::Mixer;

/// The keys that sparse attention keeps for each query, where the config has no `index_topk`.
pub const DEFAULT_INDEXED_KEYS: usize = 2048;

/// transformers fixes this in most families, whatever the config says.
const INNER_NORM_EPSILON: f32 = 1e-6;

/// The defaults of a family's config class in transformers, and readers for the settings in which families differ.
pub(crate) struct ForwardRules {
    /// The key of the norms' epsilon, and its default.
    pub norm_epsilon: (&'static str, f64),
    /// What is added to a norm's stored weight.
    pub norm_offset: f32,
    pub rotary: RotaryRules,
    /// Is given the number of layers.
    pub windows: fn(&Fields, usize) -> Result<Windows, Error>,
    pub activation: fn(&Fields) -> Result<Activation, Error>,
    /// The default of `index_topk`.
    pub indexed_keys: usize,
    pub experts_per_token: fn(&Fields) -> Result<usize, Error>,
    /// Is given the experts for each token.
    pub routing: fn(&Fields, usize) -> Result<Routing, Error>,
    /// The bytes of a value of linear attention's state, where the config has a say in that.
    pub state_value_bytes: fn(&Fields) -> Result<Option<usize>, Error>,
    /// Reads whatever else the family has, such as multipliers and soft caps.
    pub adjust: fn(&mut ForwardSettings, &Architecture, &Fields) -> Result<(), Error>,
}

/// How much of the context and of the experts a token reads. That decides the cache and the active parameters.
#[derive(Clone, Debug)]
pub struct Sparsity {
    /// For each layer, how many positions a token sees, its own included. `None` is all.
    pub windows: Vec<Option<usize>>,
    /// How many keys the sparse-attention indexer keeps.
    pub indexed_keys: Option<usize>,
    /// How many routed experts a token visits in a layer.
    pub experts_per_token: usize,
    /// The bytes of a value of linear attention's state, if the config sets that.
    pub state_value_bytes: Option<usize>,
}

impl ForwardRules {
    pub const USUAL: Self = Self {
        norm_epsilon: ("rms_norm_eps", 1e-6),
        norm_offset: 0.0,
        rotary: RotaryRules::USUAL,
        windows: |fields, layers| windows::in_every_layer(fields, layers, None),
        activation: |fields| read_activation(fields, "hidden_act", Activation::Silu),
        indexed_keys: DEFAULT_INDEXED_KEYS,
        experts_per_token: |fields| routing::experts_per_token(fields, 8),
        routing: routing::always_renormalized,
        state_value_bytes: |_| Ok(None),
        adjust: |_, _, _| Ok(()),
    };

    pub fn sparsity(&self, model: &Architecture, config: Config) -> Result<Sparsity, Error> {
        self.read_sparsity(model, &Fields::new(config.text_config()))
    }

    fn read_sparsity(&self, model: &Architecture, fields: &Fields) -> Result<Sparsity, Error> {
        let has_indexer = model.mixers().any(|mixer| mixer.indexer().is_some());
        Ok(Sparsity {
            windows: (self.windows)(fields, model.layers.len())?,
            indexed_keys: has_indexer.then(|| fields.size_or("index_topk", self.indexed_keys)).transpose()?,
            experts_per_token: if model.experts().is_some() { (self.experts_per_token)(fields)? } else { 0 },
            state_value_bytes: (self.state_value_bytes)(fields)?,
        })
    }

    /// The settings, and the keys that mean nothing to the family.
    pub fn settings(&self, model: &Architecture, config: Config) -> Result<(ForwardSettings, Vec<String>), Error> {
        let fields = &Fields::new(config.text_config());
        model.mixers().try_for_each(check_heads)?;
        let sparsity = self.read_sparsity(model, fields)?;
        let mut attention = Vec::new();
        for (layer, &window) in model.layers.iter().zip(&sparsity.windows) {
            attention.push(layer.mixer().map_or(Ok(None), |mixer| self.attention(mixer, window, fields))?);
        }
        let (epsilon_key, default_epsilon) = self.norm_epsilon;
        let mut settings = ForwardSettings {
            norm_epsilon: fields.positive(epsilon_key)?.unwrap_or(default_epsilon) as f32,
            inner_norm_epsilon: INNER_NORM_EPSILON,
            norm_offset: self.norm_offset,
            embedding_scale: 1.0,
            branch_scale: 1.0,
            logit_scale: 1.0,
            logit_cap: None,
            attention,
            indexed_keys: sparsity.indexed_keys,
            is_indexer_interleaved: false,
            activation: (self.activation)(fields)?,
            routing: self.read_routing(model, fields)?,
            hyper: None,
            least_time_step: 0.0,
        };
        if settings.each_attention().next().is_none() {
            RotaryRules::ignore(fields);
        }
        (self.adjust)(&mut settings, model, fields)?;
        Ok((settings, fields.leftovers()?))
    }

    fn read_routing(&self, model: &Architecture, fields: &Fields) -> Result<Option<Routing>, Error> {
        // A config may describe a router, and yet make every layer dense.
        if model.experts().is_none() && !fields.has("moe_intermediate_size") {
            return Ok(None);
        }
        let routing = (self.routing)(fields, (self.experts_per_token)(fields)?)?;
        model.experts().map(|experts| routing.checked_against(experts.count)).transpose()
    }

    fn attention(
        &self,
        mixer: &Mixer,
        window: Option<usize>,
        fields: &Fields,
    ) -> Result<Option<AttentionSettings>, Error> {
        let (key_size, part) = match mixer {
            Mixer::Attention(attention) => (attention.head_size, RotatedPart::ShareOf(attention.head_size)),
            Mixer::Latent(latent) => (latent.key_size(), RotatedPart::Latent(*latent)),
            Mixer::Compressed(compressed) => (compressed.head_size, RotatedPart::Compressed(*compressed)),
            Mixer::DeltaNet(_) | Mixer::Mamba(_) => return Ok(None),
        };
        let (rotary, score_factor) = self.rotary.read(fields, part, window.is_some())?;
        let score_scale = (score_factor / (key_size as f64).sqrt()) as f32;
        Ok(Some(AttentionSettings {
            window,
            is_chunked: false,
            rotary,
            normalizes_heads: false,
            score_scale,
            score_cap: None,
        }))
    }
}

fn check_heads(mixer: &Mixer) -> Result<(), Error> {
    match mixer {
        Mixer::Attention(attention) if !attention.heads.is_multiple_of(attention.kv_heads) => {
            Err(Error::new("num_key_value_heads", "does not divide the number of query heads"))
        }
        Mixer::DeltaNet(delta) if !delta.value_heads.is_multiple_of(delta.key_heads) => {
            Err(Error::new("linear_num_key_heads", "does not divide the number of value heads"))
        }
        Mixer::Mamba(mamba) if !mamba.heads.is_multiple_of(mamba.groups) => {
            Err(Error::new("n_groups", "does not divide the number of Mamba's heads"))
        }
        _ => Ok(()),
    }
}

pub(crate) fn read_activation(fields: &Fields, key: &'static str, default: Activation) -> Result<Activation, Error> {
    Ok(match fields.word(key, &["silu", "swish", "gelu_pytorch_tanh", "gelu_new"])? {
        Some("silu" | "swish") => Activation::Silu,
        Some(_) => Activation::GeluTanh,
        None => default,
    })
}
