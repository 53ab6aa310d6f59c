//! LongRoPE (Ding et al., 2024): each pair is slowed by a factor of its own, from one list for sequences within the
//! trained length and from another for longer ones.

use serde_json::Value;

use super::fields::Fields;
use super::rotary::{Rotary, trained_length};
use crate::config::Error;

/// `period` gives a pair's unscaled positions for each radian.
pub(super) fn scale(
    rotary: &mut Rotary,
    top: &Fields,
    own: &Fields,
    period: impl Fn(usize) -> f32,
) -> Result<(), Error> {
    let pairs = rotary.frequencies.len();
    let frequencies = |key: &'static str| {
        let positive = |value: &Value| {
            value.as_f64().map(|factor| factor as f32).filter(|factor| factor.is_normal() && *factor > 0.0)
        };
        let listed = own.get(key).and_then(Value::as_array).filter(|list| list.len() == pairs);
        let factors: Option<Vec<_>> = listed.and_then(|list| list.iter().map(positive).collect());
        let factors = factors
            .ok_or_else(|| Error::new(key, format!("is not a list of {pairs} positive numbers, one for each pair")))?;
        Ok(factors.into_iter().enumerate().map(|(pair, factor)| (factor * period(pair)).recip()).collect())
    };
    let length = trained_length(top, own)?;
    rotary.frequencies = frequencies("short_factor")?;
    rotary.long = Some((length as usize, frequencies("long_factor")?));

    let implied = top.positive("max_position_embeddings")?.map(|longest| longest / length);
    let stretch = own.positive("factor")?.or(implied).unwrap_or(1.0);
    let derived = if stretch > 1.0 { (1.0 + stretch.ln() / length.ln()).sqrt() } else { 1.0 };
    rotary.magnitude = own.positive("attention_factor")?.unwrap_or(derived) as f32;
    Ok(())
}
