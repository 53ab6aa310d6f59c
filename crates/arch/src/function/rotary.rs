//! Rotary frequencies. They are formed in f32 as transformers forms them, since the last bit of a
//! frequency shows in the angle after a few thousand positions.

use std::f64::consts::TAU;

use serde_json::{Map, json};

use super::Fields;
use crate::{Architecture, Config, Error, Family};

const KINDS: [&str; 4] = ["default", "linear", "llama3", "yarn"];

/// Pair `j` of a head turns by `position * frequencies[j]`.
#[derive(Clone, Debug, PartialEq)]
pub struct Rotary {
    /// One for each pair.
    pub frequencies: Vec<f32>,
    /// Multiplies the cosine and the sine.
    pub magnitude: f32,
    /// Whether pair `j` is elements `2j` and `2j + 1`, rather than `j` and `j + pairs`.
    pub interleaved: bool,
}

pub(super) struct Read {
    pub rotary: Rotary,
    pub window_rotary: Rotary,
    /// Multiplies latent attention's scores.
    pub score_factor: f64,
}

pub(super) fn read(model: &Architecture, top: &Fields) -> Result<Read, Error> {
    let family = model.family;
    let default_theta = match family {
        Family::Mixtral | Family::Gemma3 | Family::Gemma3Multimodal => 1e6,
        Family::GptOss => 150_000.0,
        _ => 1e4,
    };
    let theta = top.positive("rope_theta")?.unwrap_or(default_theta);
    let (old, new) = (top.section("rope_scaling")?, top.section("rope_parameters")?);
    let unscaled = Map::new();
    let build = |section: Option<Fields>, theta| {
        build(model, top, &section.unwrap_or_else(|| Fields::new(Config(&unscaled))), theta)
    };
    if matches!(family, Family::Gemma3 | Family::Gemma3Multimodal) {
        let [full, sliding] = match &new {
            Some(new) => [new.section("full_attention")?, new.section("sliding_attention")?],
            None => [None, None],
        };
        new.as_ref().map_or(Ok(()), Fields::finish)?;
        let theta = full.as_ref().map_or(Ok(None), |full| full.positive("rope_theta"))?.unwrap_or(theta);
        let window_rotary = build(sliding, top.positive("rope_local_base_freq")?.unwrap_or(1e4))?.rotary;
        return Ok(Read { window_rotary, ..build(old.or(full), theta)? });
    }
    let gpt_oss = json!({"type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096});
    let default = gpt_oss.as_object().filter(|_| family == Family::GptOss).map(|map| Fields::new(Config(map)));
    build(old.or(new).or(default), theta)
}

fn build(model: &Architecture, top: &Fields, own: &Fields, theta: f64) -> Result<Read, Error> {
    let theta = own.positive("rope_theta")?.unwrap_or(theta);
    let width = width(model, top, own)?;
    let unscaled = |pair: usize| (theta as f32).powf((2 * pair) as f32 / width as f32).recip();
    let mut frequencies: Vec<f32> = (0..width / 2).map(unscaled).collect();
    let (mut magnitude, mut score_factor) = (1.0, 1.0);

    let required = |key| own.positive(key)?.ok_or_else(|| Error::new(key, "is missing from the rotary scaling"));
    let trained_length = || {
        let key = "original_max_position_embeddings";
        let length = top.positive(key)?.or(own.positive(key)?).or(top.positive("max_position_embeddings")?);
        length.ok_or_else(|| Error::new(key, "is missing from the rotary scaling"))
    };
    match own.word("rope_type", &KINDS)?.or(own.word("type", &KINDS)?) {
        Some("linear") => stretch(&mut frequencies, required("factor")?, |_, _| 1.0),
        Some("llama3") => {
            let (length, low, high) = (trained_length()?, required("low_freq_factor")?, required("high_freq_factor")?);
            let turns = |frequency: f32| length * f64::from(frequency) / TAU;
            stretch(&mut frequencies, required("factor")?, |_, frequency| (high - turns(frequency)) / (high - low));
        }
        Some("yarn") => {
            let length = trained_length()?;
            let implied = top.positive("max_position_embeddings")?.map(|longest| longest / length);
            let factor = own.positive("factor")?.or(implied).map_or_else(|| required("factor"), Ok)?;
            let [low, high] = yarn_ramp(own, width as f64, theta, length)?;
            stretch(&mut frequencies, factor, |pair, _| (pair as f64 - low) / (high - low));

            let growth = |strength: f64| 1.0 + 0.1 * strength * factor.max(1.0).ln();
            let (partial, whole) = (own.nonzero("mscale")?, own.nonzero("mscale_all_dim")?);
            let derived = partial.zip(whole).map_or(growth(1.0), |(partial, whole)| growth(partial) / growth(whole));
            magnitude = own.positive("attention_factor")?.unwrap_or(derived);
            if model.family.is_deepseek() {
                score_factor = growth(whole.unwrap_or(0.0)).powi(2);
            }
        }
        _ => {}
    }
    own.finish()?;
    let interleaved = match model.family {
        Family::DeepSeekV3 | Family::KimiK2 => top.flag_or("rope_interleave", true)?,
        Family::DeepSeekV32 if !top.flag_or("rope_interleave", true)? => {
            return Err(Error::unsupported("rope_interleave", "is false, and this family always interleaves"));
        }
        family => family == Family::DeepSeekV32,
    };
    let rotary = Rotary { frequencies, magnitude: magnitude as f32, interleaved };
    Ok(Read { window_rotary: rotary.clone(), rotary, score_factor })
}

/// How many elements of a head turn.
fn width(model: &Architecture, top: &Fields, own: &Fields) -> Result<usize, Error> {
    const KEY: &str = "partial_rotary_factor";
    let (attention, partial) = (&model.attention, model.family == Family::Qwen3Next);
    let share = own.positive(KEY)?.or(top.positive(KEY)?).unwrap_or(if partial { 0.25 } else { 1.0 });
    if share > 1.0 || (share < 1.0 && !partial) {
        return Err(Error::unsupported(KEY, format!("is {share}, which this family does not define")));
    }
    let (key, width, room) = match &attention.latent {
        Some(latent) => ("qk_rope_head_dim", latent.rotary_size, latent.indexer.map(|[_, size]| size)),
        None => ("head_dim", (attention.head_size as f64 * share) as usize, None),
    };
    if width == 0 || !width.is_multiple_of(2) || room.is_some_and(|room| room < width) {
        return Err(Error::new(key, format!("leaves {width} elements to rotate, which are not whole pairs of a head")));
    }
    Ok(width)
}

/// Slows each frequency: not at all where `share` is 0 or less, and by `factor` where it is 1 or more.
fn stretch(frequencies: &mut [f32], factor: f64, share: impl Fn(usize, f32) -> f64) {
    for (pair, frequency) in frequencies.iter_mut().enumerate() {
        let share = share(pair, *frequency).clamp(0.0, 1.0) as f32;
        *frequency = *frequency / factor as f32 * share + *frequency * (1.0 - share);
    }
}

/// The pairs between which YaRN goes from unscaled to scaled.
fn yarn_ramp(own: &Fields, width: f64, theta: f64, length: f64) -> Result<[f64; 2], Error> {
    let pair_with = |turns: f64| width * (length / (TAU * turns)).ln() / (2.0 * theta.ln());
    let mut low = pair_with(own.nonzero("beta_fast")?.unwrap_or(32.0));
    let mut high = pair_with(own.nonzero("beta_slow")?.unwrap_or(1.0));
    if own.flag_or("truncate", true)? {
        (low, high) = (low.floor(), high.ceil());
    }
    let (low, high) = (low.max(0.0), high.min(width - 1.0));
    Ok([low, if low == high { high + 0.001 } else { high }])
}
