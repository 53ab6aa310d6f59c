//! Chooses how many values share an INT4 scale.

use narrowcast_arch::Split;
use narrowcast_codec::{Codec, Format};
use narrowcast_weights::{Model, QuantizationConfig, Weight};

use crate::{Error, Recipe};

/// Gives every INT4 weight the recipe's group size. Without one, that is the source's own, so that its codes carry over,
/// or else the largest that leaves whole groups on every rank.
pub(crate) fn choose(model: &Model, recipe: &Recipe, formats: &mut [Option<Format>]) -> Result<(), Error> {
    let is_int4 = |format: &Format| format.codec() == Codec::Int4;
    let planned = model.weights.iter().zip(&*formats).filter(|(_, format)| format.as_ref().is_some_and(is_int4));
    let weights = Vec::from_iter(planned.map(|(weight, _)| weight));
    let mut candidates = Format::written().filter(is_int4);
    let chosen = match recipe.group_size {
        Some(size) => candidates.find(|format| format.column_multiple() == size).ok_or_else(|| {
            Error::Recipe(format!("--group-size {size} is not one that engines serve. Use 32, 64 or 128"))
        })?,
        None if weights.is_empty() => return Ok(()),
        None => {
            let parallel = recipe.parallel()?;
            let columns_on_rank = |weight: &Weight| {
                let ways = match weight.spec.role {
                    role if role.split() != Some(Split::Columns) => 1,
                    role if role.is_routed() => parallel.expert_slices(),
                    _ => parallel.tp,
                };
                weight.matrix()[1].div_ceil(ways)
            };
            let fits = |format: &Format| {
                weights.iter().all(|weight| columns_on_rank(weight).is_multiple_of(format.column_multiple()))
            };
            let declared = QuantizationConfig::read(model.config()).ok().flatten().map(|declared| declared.formats());
            let of_source = declared.into_iter().flatten().filter(is_int4).filter_map(Format::written_equivalent);
            // Where none fits, the finest is refused later, with the layer that is in its way.
            of_source.chain(candidates.rev()).find(fits).unwrap_or(Format::Int4Group32)
        }
    };
    for format in formats.iter_mut().flatten().filter(|format| is_int4(format)) {
        *format = chosen;
    }
    Ok(())
}
