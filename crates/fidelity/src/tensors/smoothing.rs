//! Allows for the per-channel smoothing scales that calibration has merged into the weights.
//!
//! The scales are recovered from the producer, the tensor that writes the channels. They count only if undoing them
//! brings its consumers nearer to their sources. A tensor that was scaled alone therefore still fails.

use narrowcast_arch::{Norm, Parameter, Producer, Role, SmoothingSite};
use rayon::prelude::*;

use super::difference::Difference;
use super::pair::Pair;
use super::read::{Factors, Measure, bands};
use crate::Error;

/// A row that is off by more than this factor is damaged, not smoothed.
const LARGEST_SCALE: f32 = 1024.0;
/// Scales that are estimated from rounded rows are noisy, so the logarithm of one must be this far from 0.
const CLEAR_CHANGE: f32 = 0.1;
/// A column with less than this share of its neighbours' norm is rounded mostly to zeros, so its scale cannot be read.
const FAINT_COLUMN: f32 = 0.25;

/// A pair, measured again with some smoothing undone.
struct Remeasured {
    /// Its position among the layer's pairs.
    index: usize,
    factors: Factors,
    difference: Difference,
}

/// Measures again the pairs of one layer that were smoothed together. Gives how many there are.
pub(super) fn undo(measure: &Measure, layer: usize, pairs: &mut [Pair]) -> Result<usize, Error> {
    let architecture = measure.source.architecture;
    // Draft layers are not calibrated.
    let Some(layer) = architecture.layers.get(layer) else { return Ok(0) };
    let sites = layer.smoothing_sites(architecture.hidden);
    for site in &sites {
        let changes = match site.producer {
            Producer::Norm(norm) => undo_in_norm(measure, site, norm, &sites, pairs)?,
            Producer::Rows(role) => {
                // Each expert has a producer of its own.
                let by_producer: Vec<_> = find(pairs, &[role], Parameter::Weight)
                    .into_par_iter()
                    .map(|producer| undo_in_rows(measure, site, producer, pairs))
                    .collect::<Result<_, _>>()?;
                by_producer.into_iter().flatten().collect()
            }
        };
        for Remeasured { index, factors, difference } in changes {
            // A bias is only as exact as the scales that were estimated from its matrix, the pair before it.
            if pairs[index].source().spec.parameter == Parameter::Bias {
                pairs[index].tolerance = pairs[index - 1].tolerance;
            }
            pairs[index].factors = factors;
            pairs[index].difference = difference;
        }
    }
    Ok(pairs.iter().filter(|pair| !pair.factors.is_identity()).count())
}

/// The positions of the pairs that are this parameter of one of these roles.
fn find(pairs: &[Pair], roles: &[Role], parameter: Parameter) -> Vec<usize> {
    let fits = |pair: &Pair| roles.contains(&pair.source().spec.role) && pair.source().spec.parameter == parameter;
    (0..pairs.len()).filter(|&index| fits(&pairs[index])).collect()
}

fn reciprocals(values: &[f32]) -> Vec<f32> {
    values.iter().map(|value| value.recip()).collect()
}

fn remeasure(measure: &Measure, pairs: &[Pair], index: usize, factors: Factors) -> Result<Remeasured, Error> {
    let difference = measure.difference(pairs[index].weights, &factors)?;
    Ok(Remeasured { index, factors, difference })
}

/// Measures consumers again, supposing that their columns were divided by what multiplied the producer's channels.
fn remeasure_consumers(
    measure: &Measure,
    site: &SmoothingSite,
    producer_scales: &[f32],
    consumers: &[usize],
    pairs: &[Pair],
) -> Result<Vec<Remeasured>, Error> {
    let columns: Vec<_> = site.channels.iter().map(|&channel| producer_scales[channel]).collect();
    let remeasure_one = |&index: &usize| {
        let factors = Factors { rows: pairs[index].factors.rows.clone(), columns: columns.clone() };
        remeasure(measure, pairs, index, factors)
    };
    consumers.par_iter().map(remeasure_one).collect()
}

/// A norm is not quantized, so the ratios of its weights are the scales.
fn undo_in_norm(
    measure: &Measure,
    site: &SmoothingSite,
    norm: Norm,
    all_sites: &[SmoothingSite],
    pairs: &[Pair],
) -> Result<Vec<Remeasured>, Error> {
    let producer = find(pairs, &[Role::Norm], Parameter::Norm(norm)).pop();
    let Some(producer) = producer.filter(|&index| pairs[index].difference.whole > 0.0) else { return Ok(Vec::new()) };
    let offset = measure.source.settings.norm_offset(norm);
    let channels = 0..pairs[producer].source().values();
    let mut scales = Vec::new();
    measure.each_row(pairs[producer].weights, channels, &Factors::default(), |run| {
        let ratio =
            |(source, candidate)| if source == candidate { 1.0 } else { (offset + candidate) / (offset + source) };
        scales.extend(run.source.iter().zip(run.candidate).map(ratio));
    })?;
    let consumers = find(pairs, &site.consumers, Parameter::Weight);
    let mut changes = remeasure_consumers(measure, site, &scales, &consumers, pairs)?;

    // A consumer whose own rows may have been smoothed is far from its source either way, so the others decide. Where
    // there are none, as behind a fused projection, the directions of its rows do.
    let is_producer = |change: &&Remeasured| {
        let role = pairs[change.index].source().spec.role;
        all_sites.iter().any(|other| other.producer == Producer::Rows(role))
    };
    let (producing, others): (Vec<_>, Vec<_>) = changes.iter().partition(is_producer);
    let mut gain = 0.0;
    for change in &others {
        gain += pairs[change.index].difference.whole.powi(2) - change.difference.whole.powi(2);
    }
    for change in producing.iter().filter(|_| others.is_empty()) {
        let pair = &pairs[change.index];
        gain += alignment(measure, pair, &change.factors)? - alignment(measure, pair, &pair.factors)?;
    }
    let is_nearer = gain > 0.0;
    if !is_nearer {
        return Ok(Vec::new());
    }
    let factors = Factors { rows: reciprocals(&scales), columns: Vec::new() };
    changes.push(Remeasured { index: producer, factors, difference: Difference::default() });
    Ok(changes)
}

/// The sum over a pair's rows of the cosine between the source's and the candidate's, which no scale of a row changes.
fn alignment(measure: &Measure, pair: &Pair, factors: &Factors) -> Result<f64, Error> {
    let dot =
        |left: &[f32], right: &[f32]| left.iter().zip(right).map(|(&x, &y)| f64::from(x) * f64::from(y)).sum::<f64>();
    let mut total = 0.0;
    for rows in bands(pair.weights) {
        measure.each_row(pair.weights, rows, factors, |row| {
            let lengths = (dot(row.source, row.source) * dot(row.candidate, row.candidate)).sqrt();
            total += dot(row.source, row.candidate) / lengths.max(f64::MIN_POSITIVE);
        })?;
    }
    Ok(total)
}

/// A matrix's rows were rounded after they were smoothed, so the scales are estimated by least squares.
fn undo_in_rows(
    measure: &Measure,
    site: &SmoothingSite,
    producer: usize,
    pairs: &[Pair],
) -> Result<Vec<Remeasured>, Error> {
    let producer_weight = pairs[producer].source();
    let spec = &producer_weight.spec;
    let mut consumers = find(pairs, &site.consumers, Parameter::Weight);
    consumers.retain(|&index| pairs[index].source().spec.site == spec.site);
    // The inventory lists a bias right after its matrix.
    let bias = find(pairs, &[spec.role], Parameter::Bias).into_iter().find(|&index| index == producer + 1);
    let passes = |&index: &usize| pairs[index].fault().is_none();
    if consumers.is_empty() || consumers.iter().chain(&bias).chain([&producer]).all(passes) {
        return Ok(Vec::new());
    }

    let [channel_count, _] = producer_weight.matrix();
    let row_scales = estimate_scales(measure, &pairs[producer], channel_count, |row, _| row)?;
    let column_scales =
        estimate_scales(measure, &pairs[consumers[0]], channel_count, |_, column| site.channels[column])?;
    let scales: Vec<f32> = row_scales
        .iter()
        .zip(&column_scales)
        .map(|(row, column)| if is_compensated(row.scale, column) { row.scale } else { 1.0 })
        .collect();
    if scales.iter().all(|scale| scale.ln().abs() < CLEAR_CHANGE) {
        return Ok(Vec::new());
    }

    let mut changes = remeasure_consumers(measure, site, &scales, &consumers, pairs)?;
    for index in bias.into_iter().chain([producer]) {
        let factors = Factors { rows: reciprocals(&scales), columns: pairs[index].factors.columns.clone() };
        changes.push(remeasure(measure, pairs, index, factors)?);
    }
    Ok(changes)
}

/// What a channel's values in one tensor say of its scale.
struct ScaleEstimate {
    /// The factor that takes the source's values nearest to the candidate's.
    scale: f32,
    /// Their norm in the source, over that of the median channel.
    strength: f32,
}

/// Whether a producer's row has a plausible scale, and the consumer's column cancels more than half of its logarithm.
/// A column that is too faint to say so counts if it has changed at all.
fn is_compensated(row_scale: f32, column: &ScaleEstimate) -> bool {
    let is_plausible = (LARGEST_SCALE.recip()..=LARGEST_SCALE).contains(&row_scale);
    let cancels = (row_scale * column.scale).ln().abs() < row_scale.ln().abs() / 2.0;
    let is_faint = column.strength * row_scale.recip().min(1.0) < FAINT_COLUMN;
    let is_unchanged = column.scale.ln().abs() < CLEAR_CHANGE;
    is_plausible && (cancels || (is_faint && !is_unchanged))
}

/// An estimate for each channel. `channel_of` takes a value's row and column.
fn estimate_scales(
    measure: &Measure,
    pair: &Pair,
    channel_count: usize,
    channel_of: impl Fn(usize, usize) -> usize,
) -> Result<Vec<ScaleEstimate>, Error> {
    let factors = Factors { rows: Vec::new(), columns: pair.factors.columns.clone() };
    let mut sums = vec![[0.0f32; 2]; channel_count];
    for rows in bands(pair.weights) {
        measure.each_row(pair.weights, rows, &factors, |row| {
            for (column, (source, candidate)) in row.source.iter().zip(row.candidate).enumerate() {
                let [products, squares] = &mut sums[channel_of(row.first, column)];
                *products += source * candidate;
                *squares += source * source;
            }
        })?;
    }
    let mut live: Vec<_> = sums.iter().map(|[_, squares]| *squares).filter(|&squares| squares > 0.0).collect();
    live.sort_by(f32::total_cmp);
    let median_squares = live.get(live.len() / 2).copied().unwrap_or(1.0);
    let estimate = |[products, squares]: [f32; 2]| ScaleEstimate {
        scale: products / squares,
        strength: (squares / median_squares).sqrt(),
    };
    Ok(sums.into_iter().map(estimate).collect())
}
