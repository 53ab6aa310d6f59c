//! Allows for channels that calibration has rescaled on purpose.
//!
//! The factors come from the tensor that writes the channels, and count only if undoing them brings
//! its consumers nearer to their sources. A tensor that was scaled alone therefore still fails.

use narrowcast_arch::{Norm, Parameter, Producer, Role, SmoothingSite};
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
    let architecture = measure.models[0].architecture;
    // Draft layers are not calibrated.
    let Some(layer) = architecture.layers.get(layer) else { return Ok(0) };
    let sites = layer.smoothing_sites(architecture.hidden);
    let row_producers = Vec::from_iter(
        sites.iter().filter_map(|site| if let Producer::Rows(role) = site.producer { Some(role) } else { None }),
    );
    for site in sites {
        let changes = match site.producer {
            Producer::Norm(norm) => through_norm(measure, &site, norm, &row_producers, pairs)?,
            Producer::Rows(role) => {
                let of_producer = |producer| through_rows(measure, &site, producer, pairs);
                let found = places(pairs, &[role], Parameter::Weight).into_par_iter().map(of_producer);
                found.collect::<Result<Vec<_>, Error>>()?.into_iter().flatten().collect()
            }
        };
        for (place, factors, difference) in changes {
            // A rescaled bias is only as exact as the factors that its matrix gave.
            if pairs[place].weights[0].spec.parameter == Parameter::Bias {
                pairs[place].limit = pairs[place].limit.max(pairs[place - 1].limit);
            }
            pairs[place].factors = factors;
            pairs[place].difference = difference;
        }
    }
    Ok(pairs.iter().filter(|pair| !pair.factors.is_none()).count())
}

fn places(pairs: &[Pair], roles: &[Role], part: Parameter) -> Vec<usize> {
    let fits = |pair: &Pair| roles.contains(&pair.weights[0].spec.role) && pair.weights[0].spec.parameter == part;
    (0..pairs.len()).filter(|&place| fits(&pairs[place])).collect()
}

/// Readers under a fold in which the producer's channels grew by `growth`.
fn consumers_under(
    measure: &Measure,
    site: &SmoothingSite,
    growth: &[f32],
    consumers: &[usize],
    pairs: &[Pair],
) -> Result<Vec<Change>, Error> {
    let columns: Vec<_> = site.channels.iter().map(|&channel| growth[channel]).collect();
    let change = |&place: &usize| {
        let factors = Factors { columns: columns.clone(), ..pairs[place].factors.clone() };
        measure.difference(pairs[place].weights, &factors).map(|difference| (place, factors, difference))
    };
    consumers.par_iter().map(change).collect()
}

fn through_norm(
    measure: &Measure,
    site: &SmoothingSite,
    norm: Norm,
    row_producers: &[Role],
    pairs: &[Pair],
) -> Result<Vec<Change>, Error> {
    let changed =
        places(pairs, &[Role::Norm], Parameter::Norm(norm)).pop().filter(|&place| pairs[place].difference.whole > 0.0);
    let Some(producer) = changed else { return Ok(Vec::new()) };
    let weights = pairs[producer].weights;
    let offset = measure.models[0].settings.norm_offset(norm);
    let mut growth = Vec::new();
    measure.each_row(weights, 0..weights[0].values(), |_, source, candidate| {
        growth.push(if source == candidate { 1.0 } else { (offset + candidate[0]) / (offset + source[0]) });
    })?;
    let mut changes =
        consumers_under(measure, site, &growth, &places(pairs, &site.consumers, Parameter::Weight), pairs)?;
    // A reader whose own rows may have been rescaled is far from its source either way, so others decide.
    let (unsure, sure): (Vec<_>, Vec<_>) =
        changes.iter().partition(|(place, ..)| row_producers.contains(&pairs[*place].weights[0].spec.role));
    let gain = |(place, _, folded): &Change| pairs[*place].difference.whole.powi(2) - folded.whole.powi(2);
    if (if sure.is_empty() { unsure } else { sure }).into_iter().map(gain).sum::<f64>() > 0.0 {
        changes.push((
            producer,
            Factors { rows: growth.iter().map(|growth| growth.recip()).collect(), columns: Vec::new() },
            Difference::default(),
        ));
        return Ok(changes);
    }
    Ok(Vec::new())
}

fn through_rows(
    measure: &Measure,
    site: &SmoothingSite,
    producer: usize,
    pairs: &[Pair],
) -> Result<Vec<Change>, Error> {
    let matrix = &pairs[producer];
    let spec = &pairs[producer].weights[0].spec;
    let consumers = Vec::from_iter(
        places(pairs, &site.consumers, Parameter::Weight)
            .into_iter()
            .filter(|&place| pairs[place].weights[0].spec.site == spec.site),
    );
    // The inventory lists a bias right after its matrix.
    let bias = places(pairs, &[spec.role], Parameter::Bias).into_iter().find(|&place| place == producer + 1);
    if consumers.is_empty()
        || consumers.iter().chain(&bias).chain([&producer]).all(|&place| pairs[place].fault().is_none())
    {
        return Ok(Vec::new());
    }

    let grown = regress(measure, matrix, matrix.weights[0].matrix()[0], |row, _| row)?;
    let shrunk = regress(measure, &pairs[consumers[0]], grown.len(), |_, column| site.channels[column])?;
    let is_undone = |(grown, shrunk): (&f32, &f32)| {
        (LARGEST_FACTOR.recip()..=LARGEST_FACTOR).contains(grown)
            && (grown * shrunk).ln().abs() < grown.ln().abs() / 2.0
    };
    let growth =
        Vec::from_iter(grown.iter().zip(&shrunk).map(|factors| if is_undone(factors) { *factors.0 } else { 1.0 }));
    if growth.iter().all(|growth| growth.ln().abs() < CLEAR_CHANGE) {
        return Ok(Vec::new());
    }
    let mut changes = consumers_under(measure, site, &growth, &consumers, pairs)?;
    for place in bias.into_iter().chain([producer]) {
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
