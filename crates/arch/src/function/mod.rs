//! What a decoder computes, beyond its shapes. Conversion needs none of it, so it is read apart from
//! the [`Architecture`]: a setting that cannot be run does not stop a conversion.

mod fields;
mod reach;
mod rotary;
mod routing;
mod windows;

pub use reach::Reach;
pub use rotary::Rotary;
pub use routing::Routing;

use self::fields::Fields;
use crate::{Architecture, Config, Error, Family, Norm};

/// The gate of a feed-forward.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Gating {
    /// `silu(gate) * up`.
    Silu,
    /// `gelu(gate) * up`, by the tanh approximation.
    GeluTanh,
    /// gpt-oss's `gate * sigmoid(alpha * gate) * (up + 1)`, with both clamped first.
    Clamped {
        /// The sigmoid's slope.
        alpha: f32,
        /// The clamp.
        limit: f32,
    },
}

/// The settings of the forward pass.
#[derive(Clone, Debug, PartialEq)]
pub struct Function {
    /// Added under the root of each RMS norm.
    pub norm_epsilon: f32,
    norm_offset: f32,
    /// Multiplies the embedding, but not a tied head.
    pub embedding_scale: f32,
    /// Multiplies each branch before it joins the residual stream.
    pub branch_scale: f32,
    /// Multiplies the logits.
    pub logit_scale: f32,
    /// Soft-caps the logits.
    pub logit_cap: Option<f32>,
    /// Multiplies attention scores.
    pub score_scale: f32,
    /// Soft-caps attention scores.
    pub score_cap: Option<f32>,
    /// For each layer, how many positions a token sees, its own included. `None` is all.
    pub windows: Vec<Option<usize>>,
    /// How many keys the sparse-attention indexer keeps.
    pub indexed_keys: Option<usize>,
    /// The rotary embedding of layers without a window.
    pub rotary: Rotary,
    /// That of layers with one.
    pub window_rotary: Rotary,
    /// The gate of every feed-forward.
    pub gating: Gating,
    /// How experts are chosen.
    pub routing: Option<Routing>,
}

impl Function {
    /// Also gives the config's keys that mean nothing to this family, and do not look as if they should.
    pub fn from_config(model: &Architecture, config: Config) -> Result<(Self, Vec<String>), Error> {
        let (family, attention) = (model.family, &model.attention);
        let fields = &Fields::new(config.text_config());
        if !attention.heads.is_multiple_of(attention.kv_heads) {
            return Err(Error::new("num_key_value_heads", "does not divide the number of query heads"));
        }
        if model.delta_net.as_ref().is_some_and(|delta| !delta.value_heads.is_multiple_of(delta.key_heads)) {
            return Err(Error::new("linear_num_key_heads", "does not divide the number of value heads"));
        }
        let default_epsilon = if matches!(family, Family::Mixtral | Family::GptOss) { 1e-5 } else { 1e-6 };
        let rotary::Read { rotary, window_rotary, score_factor } = rotary::read(model, fields)?;
        let key_size =
            attention.latent.as_ref().map_or(attention.head_size, |latent| latent.plain_size + latent.rotary_size);
        let mut function = Self {
            norm_epsilon: fields.positive("rms_norm_eps")?.unwrap_or(default_epsilon) as f32,
            norm_offset: if family.is_gemma() || family == Family::Qwen3Next { 1.0 } else { 0.0 },
            embedding_scale: 1.0,
            branch_scale: 1.0,
            logit_scale: 1.0,
            logit_cap: None,
            score_scale: (score_factor / (key_size as f64).sqrt()) as f32,
            score_cap: None,
            windows: windows::read(model, fields)?,
            indexed_keys: indexed_keys(family, fields)?,
            rotary,
            window_rotary,
            gating: gating(family, fields)?,
            routing: model.experts.as_ref().map(|experts| routing::read(family, experts, fields)).transpose()?,
        };
        if family.is_gemma() {
            function.read_gemma(model, fields)?;
        } else if family == Family::GraniteMoe {
            let multiplier = |key| Ok::<_, Error>(fields.positive(key)?.unwrap_or(1.0));
            function.embedding_scale = multiplier("embedding_multiplier")? as f32;
            function.branch_scale = multiplier("residual_multiplier")? as f32;
            function.score_scale = multiplier("attention_multiplier")? as f32;
            function.logit_scale = multiplier("logits_scaling")?.recip() as f32;
        }
        Ok((function, fields.leftovers()?))
    }

    fn read_gemma(&mut self, model: &Architecture, fields: &Fields) -> Result<(), Error> {
        self.embedding_scale = (model.hidden as f64).sqrt() as f32;
        self.score_scale = fields.positive("query_pre_attn_scalar")?.unwrap_or(256.0).sqrt().recip() as f32;
        let cap = |key, default: f32| {
            let absent = model.family == Family::Gemma2 && !fields.has(key);
            Ok::<_, Error>(fields.positive(key)?.map(|cap| cap as f32).or(absent.then_some(default)))
        };
        // Loaders disagree on Gemma 3's other caps, so those are left unread, which refuses them.
        if model.family == Family::Gemma2 {
            self.score_cap = cap("attn_logit_softcapping", 50.0)?;
        }
        if model.family != Family::Gemma3Multimodal {
            self.logit_cap = cap("final_logit_softcapping", 30.0)?;
        }
        Ok(())
    }

    /// What is added to a norm's stored weight.
    pub fn offset_of(&self, norm: Norm) -> f32 {
        if norm == Norm::Delta { 0.0 } else { self.norm_offset }
    }

    /// What differs from another's settings, in words.
    pub fn differences(&self, other: &Self) -> Vec<&'static str> {
        let scales = |of: &Self| [of.embedding_scale, of.branch_scale, of.logit_scale, of.score_scale];
        let parts = [
            ("the norms' epsilon", self.norm_epsilon != other.norm_epsilon),
            ("a multiplier", scales(self) != scales(other)),
            ("a soft cap", (self.logit_cap, self.score_cap) != (other.logit_cap, other.score_cap)),
            ("the sliding windows", self.windows != other.windows),
            ("the indexer's top-k", self.indexed_keys != other.indexed_keys),
            ("the rotary embedding", self.rotary != other.rotary || self.window_rotary != other.window_rotary),
            ("the activation", self.gating != other.gating),
            ("the routing", self.routing != other.routing),
        ];
        parts.into_iter().filter(|(_, differs)| *differs).map(|(part, _)| part).collect()
    }
}

fn indexed_keys(family: Family, fields: &Fields) -> Result<Option<usize>, Error> {
    (family == Family::DeepSeekV32).then(|| fields.size_or("index_topk", 2048)).transpose()
}

fn gating(family: Family, fields: &Fields) -> Result<Gating, Error> {
    // gpt-oss and Gemma publish a `hidden_act` that their models do not use.
    if family == Family::GptOss {
        fields.word("hidden_act", &["silu", "swiglu", "swish"])?;
        let alpha = fields.positive("swiglu_alpha")?.unwrap_or(1.702) as f32;
        return Ok(Gating::Clamped { alpha, limit: fields.positive("swiglu_limit")?.unwrap_or(7.0) as f32 });
    }
    let (key, default) = match family.is_gemma() {
        true => ("hidden_activation", Gating::GeluTanh),
        false => ("hidden_act", Gating::Silu),
    };
    fields.get("hidden_act");
    Ok(match fields.word(key, &["silu", "swish", "gelu_pytorch_tanh", "gelu_new"])? {
        Some("silu" | "swish") => Gating::Silu,
        Some(_) => Gating::GeluTanh,
        None => default,
    })
}
