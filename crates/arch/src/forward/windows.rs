//! Which layers have a sliding window.

use super::fields::Fields;
use crate::config::Error;

pub(crate) const LAYER_TYPES: &str = "layer_types";
const WINDOW: &str = "sliding_window";

/// For each layer, how many positions a token sees. `None` is all.
pub(crate) type Windows = Vec<Option<usize>>;

/// `sliding_window`. Null means no window, and only its absence means the default.
pub(crate) fn width(fields: &Fields, default: Option<usize>) -> Result<Option<usize>, Error> {
    if fields.has(WINDOW) { fields.reading(WINDOW).optional_size(WINDOW) } else { Ok(default) }
}

/// For a family whose layers all have the same window, or none.
pub(crate) fn in_every_layer(fields: &Fields, layers: usize, width: Option<usize>) -> Result<Windows, Error> {
    if listed(fields, layers)?.is_some_and(|slides| slides.contains(&width.is_none())) {
        return Err(Error::unsupported(LAYER_TYPES, "differs from `sliding_window`, which alone counts here"));
    }
    Ok(vec![width; layers])
}

/// For a family whose `layer_types` says which layers slide. Without that list, `slides` does.
pub(crate) fn in_some_layers(
    fields: &Fields,
    layers: usize,
    width: Option<usize>,
    slides: impl Fn(usize) -> bool,
) -> Result<Windows, Error> {
    let pattern = listed(fields, layers)?.unwrap_or_else(|| (0..layers).map(slides).collect());
    Ok(pattern.into_iter().map(|slides| width.filter(|_| slides)).collect())
}

/// Whether a layer slides, where all but every `period`th do.
pub(crate) fn all_but_every(period: usize) -> impl Fn(usize) -> bool {
    move |layer| !(layer + 1).is_multiple_of(period)
}

fn listed(fields: &Fields, layers: usize) -> Result<Option<Vec<bool>>, Error> {
    fields.reading(LAYER_TYPES).per_layer(LAYER_TYPES, layers, "sliding_attention", "full_attention")
}
