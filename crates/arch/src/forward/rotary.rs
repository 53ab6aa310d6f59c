//! Rotary frequencies. They are formed in f32 as transformers forms them, since the last bit of a frequency shows in
//! the angle after a few thousand positions.

use std::f64::consts::TAU;

use serde_json::{Map, Value};

use super::fields::Fields;
use super::long_rope;
use crate::config::{Config, Error};
use crate::layer::compressed::CompressedAttention;
use crate::layer::mixer::LatentAttention;

const PARTIAL_FACTOR: &str = "partial_rotary_factor";
const TRAINED_LENGTH: &str = "original_max_position_embeddings";
const MISSING: &str = "is missing from the rotary scaling";

/// Pair `j` of a head turns by `position * frequencies[j]`.
#[derive(Clone, Debug, PartialEq)]
pub struct Rotary {
    /// One for each pair. There are none where nothing turns.
    pub frequencies: Vec<f32>,
    /// Multiplies the cosine and the sine.
    pub magnitude: f32,
    /// Whether pair `j` is elements `2j` and `2j + 1`, rather than `j` and `j + pairs`.
    pub interleaved: bool,
    /// Set if a sequence of more than so many tokens has other frequencies, at all its positions.
    pub long: Option<(usize, Vec<f32>)>,
    /// Set if queries grow with their position.
    pub query_growth: Option<QueryGrowth>,
}

/// Llama 4's temperature of attention, which Ministral 3 has too.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct QueryGrowth {
    /// What multiplies the logarithm.
    pub strength: f64,
    /// It takes a step after so many positions.
    pub period: usize,
    /// The number from which it counts positions.
    pub first_position: usize,
}

impl QueryGrowth {
    /// What multiplies the query at a position.
    pub fn at(self, position: usize) -> f32 {
        1.0 + self.strength as f32 * (((self.first_position + position) / self.period) as f32).ln_1p()
    }
}

impl Rotary {
    /// Those of a sequence of so many tokens.
    pub fn frequencies_for(&self, tokens: usize) -> &[f32] {
        let long = self.long.as_ref().filter(|(trained_length, _)| tokens > *trained_length);
        long.map_or(&self.frequencies, |(_, frequencies)| frequencies)
    }
}

/// A family's defaults.
pub(crate) struct RotaryRules {
    pub theta: f64,
    /// Set if sliding layers have a rotary embedding of their own: its default base.
    pub sliding_theta: Option<f64>,
    /// Set if only a share of each head may turn: the default share.
    pub partial_factor: Option<f64>,
    /// Set if the config may instead give the number of elements that turn: its key.
    pub width_key: Option<&'static str>,
    /// The scaling of a config that gives none.
    pub default_scaling: fn() -> Value,
    pub interleaved: fn(&Fields) -> Result<bool, Error>,
    /// Whether its pairs are shared out among time, height and width. For text those three positions are equal.
    pub has_position_axes: bool,
    /// The scalings that its config may name.
    pub kinds: &'static [&'static str],
    /// Whether it reads `llama_4_scaling_beta`.
    pub has_query_growth: bool,
}

/// The part of a head that turns.
#[derive(Clone, Copy)]
pub(super) enum RotatedPart {
    /// All of a head of this size, or the share that the config gives.
    ShareOf(usize),
    /// Latent attention's rotary part.
    Latent(LatentAttention),
    /// Compressed attention's.
    Compressed(CompressedAttention),
}

impl RotaryRules {
    pub const USUAL: Self = Self {
        theta: 1e4,
        sliding_theta: None,
        partial_factor: None,
        width_key: None,
        default_scaling: || Value::Null,
        interleaved: |_| Ok(false),
        has_position_axes: false,
        kinds: &["default", "linear", "llama3", "yarn"],
        has_query_growth: false,
    };

    /// Counts the rotary settings as read, for a model in which nothing turns.
    pub(super) fn ignore(fields: &Fields) {
        fields.ignore(&["rope_theta", "rope_scaling", "rope_parameters", PARTIAL_FACTOR]);
    }

    /// One layer's rotary embedding, and the factor that its scaling puts on the attention scores.
    pub(super) fn read(&self, top: &Fields, part: RotatedPart, is_sliding: bool) -> Result<(Rotary, f64), Error> {
        let theta = top.positive("rope_theta")?.unwrap_or(self.theta);
        let old = top.section("rope_scaling")?;
        let new = top.section("rope_parameters")?;
        if let RotatedPart::Compressed(attention) = part {
            return self.read_compressed(top, old.or(new), theta, attention);
        }
        let default = (self.default_scaling)();
        let default = default.as_object().map(|section| Fields::new(Config(section)));
        let Some(sliding_theta) = self.sliding_theta else {
            return self.read_section(top, old.or(new).or(default), theta, part);
        };

        // `rope_parameters` has a section for each kind of layer, and the older keys are about full attention.
        let section = |key| new.as_ref().map_or(Ok(None), |new| new.section(key));
        let full = section("full_attention")?;
        let sliding = section("sliding_attention")?;
        new.as_ref().map_or(Ok(()), Fields::finish)?;
        let theta = full.as_ref().map_or(Ok(None), |full| full.positive("rope_theta"))?.unwrap_or(theta);
        let sliding_theta = top.positive("rope_local_base_freq")?.unwrap_or(sliding_theta);
        let of_sliding = self.read_section(top, sliding, sliding_theta, part)?;
        let of_full = self.read_section(top, old.or(full).or(default), theta, part)?;
        Ok(if is_sliding { of_sliding } else { of_full })
    }

    /// Layers with a compressor have a base of their own, and they alone are scaled. A config that transformers has saved
    /// has a section for each kind.
    fn read_compressed(
        &self,
        top: &Fields,
        section: Option<Fields>,
        theta: f64,
        attention: CompressedAttention,
    ) -> Result<(Rotary, f64), Error> {
        const DEFAULT_COMPRESSED_THETA: f64 = 160_000.0;

        let part = RotatedPart::Compressed(attention);
        let compressed_theta = top.positive("compress_rope_theta")?.unwrap_or(DEFAULT_COMPRESSED_THETA);
        let mut flat = Map::new();
        let (plain, compressed) = match &section {
            Some(both) if both.has("main") && both.has("compress") => {
                (both.section("main")?, both.section("compress")?)
            }
            Some(scaling) => {
                flat.extend(scaling.reading("rope_theta").0.clone());
                flat.remove("rope_theta");
                if [flat.get("rope_type"), flat.get("type")].contains(&Some(&"yarn".into())) {
                    flat.entry("attention_factor").or_insert(1.into());
                }
                (None, Some(Fields::new(Config(&flat))))
            }
            None => (None, None),
        };
        let of_plain = self.read_section(top, plain, theta, part)?;
        let of_compressed = self.read_section(top, compressed, compressed_theta, part)?;
        Ok(if attention.compressor.is_some() { of_compressed } else { of_plain })
    }

    fn read_section(
        &self,
        top: &Fields,
        section: Option<Fields>,
        theta: f64,
        part: RotatedPart,
    ) -> Result<(Rotary, f64), Error> {
        let unscaled = Map::new();
        let own = &section.unwrap_or_else(|| Fields::new(Config(&unscaled)));
        let theta = own.positive("rope_theta")?.unwrap_or(theta);
        let kind = own.word("rope_type", self.kinds)?.or(own.word("type", self.kinds)?);
        let width = match (kind, part) {
            (Some("proportional"), RotatedPart::ShareOf(head_size)) if head_size.is_multiple_of(2) => head_size,
            _ => self.width(top, own, part)?,
        };
        let period = |pair: usize| (theta as f32).powf((2 * pair) as f32 / width as f32);
        let mut rotary = Rotary {
            frequencies: (0..width / 2).map(|pair| period(pair).recip()).collect(),
            magnitude: 1.0,
            interleaved: (self.interleaved)(top)?,
            long: None,
            query_growth: if self.has_query_growth { read_query_growth(top, own)? } else { None },
        };
        let mut score_factor = 1.0;
        match kind {
            Some("proportional") => keep_fastest_pairs(&mut rotary, own)?,
            Some("longrope" | "su") => long_rope::scale(&mut rotary, top, own, period)?,
            Some("linear") => stretch(&mut rotary, required(own, "factor")?, |_, _| 1.0),
            Some("llama3") => scale_by_wavelength(&mut rotary, top, own)?,
            Some("yarn") => {
                let growth = scale_by_yarn(&mut rotary, top, own, theta)?;
                if matches!(part, RotatedPart::Latent(_)) {
                    score_factor = growth.powi(2);
                }
            }
            _ => {}
        }
        if self.has_position_axes {
            own.ignore(&["mrope_section", "mrope_interleaved"]);
        }
        own.finish()?;
        Ok((rotary, score_factor))
    }

    /// How many elements of a head turn.
    fn width(&self, top: &Fields, own: &Fields, part: RotatedPart) -> Result<usize, Error> {
        let stated = own.positive(PARTIAL_FACTOR)?.or(top.positive(PARTIAL_FACTOR)?);
        let share = stated.or(self.partial_factor).unwrap_or(1.0);
        if share > 1.0 || (share < 1.0 && self.partial_factor.is_none()) {
            return Err(Error::unsupported(PARTIAL_FACTOR, format!("is {share}, which this family does not define")));
        }
        let (key, width, indexer) = match part {
            RotatedPart::ShareOf(head_size) => {
                let of_share = (head_size as f64 * share) as usize;
                let key = self.width_key.filter(|&key| top.get(key).is_some());
                let width = key.map_or(Ok(of_share), |key| top.size_or(key, of_share))?;
                if let Some(key) = key.filter(|_| width > head_size || (stated.is_some() && width != of_share)) {
                    return Err(Error::new(
                        key,
                        format!("is {width}, which does not fit `head_dim` and `{PARTIAL_FACTOR}`"),
                    ));
                }
                (key.unwrap_or("head_dim"), width, None)
            }
            RotatedPart::Latent(latent) => ("qk_rope_head_dim", latent.rotary_size, latent.indexer),
            RotatedPart::Compressed(attention) => ("qk_rope_head_dim", attention.rotary_size, attention.indexer),
        };
        if width == 0 || !width.is_multiple_of(2) || indexer.is_some_and(|indexer| indexer.head_size < width) {
            let problem = format!("leaves {width} elements to rotate, which are not whole pairs of a head");
            return Err(Error::new(key, problem));
        }
        Ok(width)
    }
}

fn required(section: &Fields, key: &'static str) -> Result<f64, Error> {
    section.positive(key)?.ok_or_else(|| Error::new(key, MISSING))
}

fn read_query_growth(top: &Fields, own: &Fields) -> Result<Option<QueryGrowth>, Error> {
    // transformers' default section repeats the first. The second is vLLM's spelling of this setting.
    own.ignore(&["max_position_embeddings"]);
    top.ignore(&["llama_4_scaling"]);
    let Some(strength) = own.nonzero("llama_4_scaling_beta")? else { return Ok(None) };
    Ok(Some(QueryGrowth { strength, period: (trained_length(top, own)? as usize).max(1), first_position: 0 }))
}

pub(super) fn trained_length(top: &Fields, own: &Fields) -> Result<f64, Error> {
    let stated = top.positive(TRAINED_LENGTH)?.or(own.positive(TRAINED_LENGTH)?);
    stated.or(top.positive("max_position_embeddings")?).ok_or_else(|| Error::new(TRAINED_LENGTH, MISSING))
}

/// Slows each frequency: not at all where `share` is 0 or less, and by `factor` where it is 1 or more.
fn stretch(rotary: &mut Rotary, factor: f64, share: impl Fn(usize, f32) -> f64) {
    for (pair, frequency) in rotary.frequencies.iter_mut().enumerate() {
        let share = share(pair, *frequency).clamp(0.0, 1.0) as f32;
        *frequency = *frequency / factor as f32 * share + *frequency * (1.0 - share);
    }
}

/// Under the `proportional` scaling, pairs span the whole head, and only a share of them turns.
fn keep_fastest_pairs(rotary: &mut Rotary, own: &Fields) -> Result<(), Error> {
    let pairs = rotary.frequencies.len();
    let turning = (own.positive(PARTIAL_FACTOR)?.unwrap_or(1.0) * pairs as f64) as usize;
    if turning > pairs {
        return Err(Error::new(PARTIAL_FACTOR, "is over 1"));
    }
    rotary.frequencies[turning..].fill(0.0);
    stretch(rotary, own.positive("factor")?.unwrap_or(1.0), |_, _| 1.0);
    Ok(())
}

/// The `llama3` scaling slows the pairs that turn only a few times within the trained length.
fn scale_by_wavelength(rotary: &mut Rotary, top: &Fields, own: &Fields) -> Result<(), Error> {
    let length = trained_length(top, own)?;
    let low = required(own, "low_freq_factor")?;
    let high = required(own, "high_freq_factor")?;
    let turns = |frequency: f32| length * f64::from(frequency) / TAU;
    stretch(rotary, required(own, "factor")?, |_, frequency| (high - turns(frequency)) / (high - low));
    Ok(())
}

/// YaRN (Peng et al., 2023). Gives the growth of queries and keys that `mscale_all_dim` asks for.
fn scale_by_yarn(rotary: &mut Rotary, top: &Fields, own: &Fields, theta: f64) -> Result<f64, Error> {
    let length = trained_length(top, own)?;
    let implied = top.positive("max_position_embeddings")?.map(|longest| longest / length);
    let factor = own.positive("factor")?.or(implied).ok_or_else(|| Error::new("factor", MISSING))?;
    let [low, high] = yarn_ramp(own, 2.0 * rotary.frequencies.len() as f64, theta, length)?;
    stretch(rotary, factor, |pair, _| (pair as f64 - low) / (high - low));

    // The paper's fit for the temperature of attention.
    let growth = |strength: f64| 1.0 + 0.1 * strength * factor.max(1.0).ln();
    let rotary_strength = own.nonzero("mscale")?;
    let overall_strength = own.nonzero("mscale_all_dim")?;
    let derived = match rotary_strength.zip(overall_strength) {
        Some((rotary_strength, overall_strength)) => growth(rotary_strength) / growth(overall_strength),
        None => growth(1.0),
    };
    rotary.magnitude = own.positive("attention_factor")?.unwrap_or(derived) as f32;
    Ok(growth(overall_strength.unwrap_or(0.0)))
}

/// The pairs between which YaRN goes from unscaled to scaled.
fn yarn_ramp(own: &Fields, width: f64, theta: f64, length: f64) -> Result<[f64; 2], Error> {
    // transformers adds this to a ramp of no length, so as not to divide by zero.
    const SHORTEST_RAMP: f64 = 0.001;

    let pair_with = |turns: f64| width * (length / (TAU * turns)).ln() / (2.0 * theta.ln());
    let mut low = pair_with(own.nonzero("beta_fast")?.unwrap_or(32.0));
    let mut high = pair_with(own.nonzero("beta_slow")?.unwrap_or(1.0));
    if own.flag_or("truncate", true)? {
        low = low.floor();
        high = high.ceil();
    }
    let low = low.max(0.0);
    let high = high.min(width - 1.0);
    Ok([low, if low == high { high + SHORTEST_RAMP } else { high }])
}
