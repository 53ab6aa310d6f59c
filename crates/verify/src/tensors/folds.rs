//! Allows for channels that calibration has rescaled on purpose.
//!
//! The factors come from the tensor that writes the channels, and count only if undoing them brings
//! its readers nearer to their sources. A tensor that was scaled alone therefore still fails.

use narrowcast_arch::{FoldSite, Norm, Part, Role, Writer};
use rayon::prelude::*;

use super::Pair;
use super::difference::{Difference, Factors, Measure};
use crate::Error;

/// A row that is off by more than this factor is damaged, not rescaled.
const LARGEST_FACTOR: f32 = 1024.0;
/// Factors that are estimated from rounded rows are noisy, so the logarithm of one must be this far from 0.
const CLEAR_CHANGE: f32 = 0.1;

/// A pair's place in the layer, with the factors and the difference that it has under a fold.
type Change = (usize, Factors, Difference);

/// Measures again the pairs of one layer that were rescaled together. Gives how many there are.
pub(super) fn allow(measure: &Measure, layer: usize, pairs: &mut [Pair]) -> Result<usize, Error> {
    let sites = measure.models[0].architecture.fold_sites(layer);
    let row_writers = Vec::from_iter(
        sites.iter().filter_map(|site| if let Writer::Rows(role) = site.writer { Some(role) } else { None }),
    );
    for site in sites {
        let changes = match site.writer {
            Writer::Norm(norm) => through_norm(measure, &site, norm, &row_writers, pairs)?,
            Writer::Rows(role) => {
                let of_writer = |writer| through_rows(measure, &site, writer, pairs);
                let found = places(pairs, &[role], Part::Weight).into_par_iter().map(of_writer);
                found.collect::<Result<Vec<_>, Error>>()?.into_iter().flatten().collect()
            }
        };
        for (place, factors, difference) in changes {
            // A rescaled bias is only as exact as the factors that its matrix gave.
            if pairs[place].weights[0].spec.part == Part::Bias {
                pairs[place].limit = pairs[place].limit.max(pairs[place - 1].limit);
            }
            (pairs[place].factors, pairs[place].difference) = (factors, difference);
        }
    }
    Ok(pairs.iter().filter(|pair| !pair.factors.is_none()).count())
}

fn places(pairs: &[Pair], roles: &[Role], part: Part) -> Vec<usize> {
    let fits = |pair: &Pair| roles.contains(&pair.weights[0].spec.role) && pair.weights[0].spec.part == part;
    (0..pairs.len()).filter(|&place| fits(&pairs[place])).collect()
}

/// Readers under a fold in which the writer's channels grew by `growth`.
fn readers_under(
    measure: &Measure,
    site: &FoldSite,
    growth: &[f32],
    readers: &[usize],
    pairs: &[Pair],
) -> Result<Vec<Change>, Error> {
    let columns: Vec<_> = site.channels.iter().map(|&channel| growth[channel]).collect();
    let change = |&place: &usize| {
        let factors = Factors { columns: columns.clone(), ..pairs[place].factors.clone() };
        measure.difference(pairs[place].weights, &factors).map(|difference| (place, factors, difference))
    };
    readers.par_iter().map(change).collect()
}

fn through_norm(
    measure: &Measure,
    site: &FoldSite,
    norm: Norm,
    row_writers: &[Role],
    pairs: &[Pair],
) -> Result<Vec<Change>, Error> {
    let changed =
        places(pairs, &[Role::Norm], Part::Norm(norm)).pop().filter(|&place| pairs[place].difference.whole > 0.0);
    let Some(writer) = changed else { return Ok(Vec::new()) };
    let (weights, offset, mut growth) = (pairs[writer].weights, measure.models[0].function.offset_of(norm), Vec::new());
    measure.each_row(weights, 0..weights[0].values(), |_, source, candidate| {
        growth.push(if source == candidate { 1.0 } else { (offset + candidate[0]) / (offset + source[0]) });
    })?;
    let mut changes = readers_under(measure, site, &growth, &places(pairs, site.readers, Part::Weight), pairs)?;
    // A reader whose own rows may have been rescaled is far from its source either way, so others decide.
    let (unsure, sure): (Vec<_>, Vec<_>) =
        changes.iter().partition(|(place, ..)| row_writers.contains(&pairs[*place].weights[0].spec.role));
    let gain = |(place, _, folded): &Change| pairs[*place].difference.whole.powi(2) - folded.whole.powi(2);
    if (if sure.is_empty() { unsure } else { sure }).into_iter().map(gain).sum::<f64>() > 0.0 {
        changes.push((
            writer,
            Factors { rows: growth.iter().map(|growth| growth.recip()).collect(), columns: Vec::new() },
            Difference::default(),
        ));
        return Ok(changes);
    }
    Ok(Vec::new())
}

fn through_rows(measure: &Measure, site: &FoldSite, writer: usize, pairs: &[Pair]) -> Result<Vec<Change>, Error> {
    let (matrix, spec) = (&pairs[writer], &pairs[writer].weights[0].spec);
    let readers = Vec::from_iter(
        places(pairs, site.readers, Part::Weight)
            .into_iter()
            .filter(|&place| pairs[place].weights[0].spec.site == spec.site),
    );
    // The inventory lists a bias right after its matrix.
    let bias = places(pairs, &[spec.role], Part::Bias).into_iter().find(|&place| place == writer + 1);
    if readers.is_empty() || readers.iter().chain(&bias).chain([&writer]).all(|&place| pairs[place].fault().is_none()) {
        return Ok(Vec::new());
    }

    let grown = regress(measure, matrix, matrix.weights[0].matrix()[0], |row, _| row)?;
    let shrunk = regress(measure, &pairs[readers[0]], grown.len(), |_, column| site.channels[column])?;
    let is_undone = |(grown, shrunk): (&f32, &f32)| {
        (LARGEST_FACTOR.recip()..=LARGEST_FACTOR).contains(grown)
            && (grown * shrunk).ln().abs() < grown.ln().abs() / 2.0
    };
    let growth =
        Vec::from_iter(grown.iter().zip(&shrunk).map(|factors| if is_undone(factors) { *factors.0 } else { 1.0 }));
    if growth.iter().all(|growth| growth.ln().abs() < CLEAR_CHANGE) {
        return Ok(Vec::new());
    }
    let mut changes = readers_under(measure, site, &growth, &readers, pairs)?;
    for place in bias.into_iter().chain([writer]) {
        let factors =
            Factors { rows: growth.iter().map(|growth| growth.recip()).collect(), ..pairs[place].factors.clone() };
        changes.push((place, factors.clone(), measure.difference(pairs[place].weights, &factors)?));
    }
    Ok(changes)
}

/// For each channel, the factor that takes the source's values nearest to the candidate's.
fn regress(
    measure: &Measure,
    pair: &Pair,
    channels: usize,
    channel_of: impl Fn(usize, usize) -> usize,
) -> Result<Vec<f32>, Error> {
    let mut sums = vec![[0.0; 2]; channels];
    for rows in pair.weights[0].bands(1 << 20) {
        measure.each_row(pair.weights, rows, |row, source, candidate| {
            for (column, (source, candidate)) in source.iter().zip(candidate).enumerate() {
                let [cross, squares] = &mut sums[channel_of(row, column)];
                *cross += source * candidate * pair.factors.columns.get(column).unwrap_or(&1.0);
                *squares += source * source;
            }
        })?;
    }
    Ok(sums.into_iter().map(|[cross, squares]| cross / squares).collect())
}
