//! Which layers have a sliding window.

use super::Fields;
use crate::{Architecture, Error, Family};

const TYPES: &str = "layer_types";
const WINDOW: &str = "sliding_window";

pub(super) fn read(model: &Architecture, fields: &Fields) -> Result<Vec<Option<usize>>, Error> {
    let (family, layers) = (model.family, model.layers);
    let width = |default: Option<usize>| match fields.has(WINDOW) {
        true => fields.reading(WINDOW).optional_size(WINDOW),
        false => Ok(default),
    };
    let qwen_width = || {
        let (width, enabled) = (width(Some(4096))?, fields.flag_or("use_sliding_window", false)?);
        Ok::<_, Error>(width.filter(|_| enabled))
    };
    let all_but_every = |period: usize| (0..layers).map(|layer| (layer + 1) % period != 0).collect::<Vec<_>>();
    let listed = || fields.reading(TYPES).per_layer(TYPES, layers, "sliding_attention", "full_attention");

    let (width, pattern) = match family {
        Family::Qwen2 | Family::Qwen3 => {
            let first = fields.reading("max_window_layers").count("max_window_layers")?.unwrap_or(28);
            (qwen_width()?, (0..layers).map(|layer| layer >= first).collect())
        }
        Family::Gemma2 => (width(Some(4096))?, all_but_every(2)),
        Family::Gemma3 | Family::Gemma3Multimodal => {
            (width(Some(4096))?, all_but_every(fields.size_or("sliding_window_pattern", 6)?))
        }
        Family::GptOss => (width(Some(128))?, all_but_every(2)),
        Family::Qwen3Next => {
            // Its list tells linear attention from full, and the architecture has read it.
            fields.get(TYPES);
            return match qwen_width()? {
                Some(_) => Err(Error::unsupported("use_sliding_window", "is true, and this family has no window")),
                None => Ok(vec![None; layers]),
            };
        }
        Family::DeepSeekV32 => {
            fields.reading(TYPES).per_layer(TYPES, layers, "indexed_attention", "deepseek_sparse_attention")?;
            return Ok(vec![None; layers]);
        }
        _ => {
            let width = match family {
                Family::Qwen3Moe => qwen_width()?,
                Family::Mixtral => width(None)?,
                _ => None,
            };
            if listed()?.is_some_and(|slides| slides.contains(&width.is_none())) {
                return Err(Error::unsupported(TYPES, "differs from `sliding_window`, which alone counts here"));
            }
            return Ok(vec![width; layers]);
        }
    };
    Ok(listed()?.unwrap_or(pattern).into_iter().map(|slides| width.filter(|_| slides)).collect())
}
