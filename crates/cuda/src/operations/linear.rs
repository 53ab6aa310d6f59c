//! Weights cross to the device as they are stored, and are decoded there a tile at a time.

use std::ops::Range;

use narrowcast_codec::{Encoding, Stored};
use narrowcast_compute::{Product, WeightOperand, tiles};

use super::arguments::device_view;
use super::formats::StoredKind;
use super::rows::copy_rows;
use crate::Gpu;
use crate::blas::{DeviceView, Gemm};
use crate::driver::{Buffer, Queue, Result};

/// Stored rows on the device, as the kernel `decode` takes them.
pub struct Staged {
    layout: StoredLayout,
    bytes: Buffer,
    scales: Buffer,
}

/// Where the kernel finds a value and its scale.
#[derive(Clone, PartialEq)]
struct StoredLayout {
    rows: Range<usize>,
    kind: StoredKind,
    /// The number of values from one row to the next.
    row_step: usize,
    /// The number of values from one column to the next.
    column_step: usize,
    /// The rows of the first block of scales that lie before the stored ones.
    skipped_rows: usize,
    block_rows: usize,
    block_columns: usize,
}

impl StoredLayout {
    fn of(stored: &Stored) -> Self {
        let row_major = |kind| Self {
            rows: stored.rows.clone(),
            kind,
            row_step: stored.columns,
            column_step: 1,
            skipped_rows: 0,
            block_rows: 1,
            block_columns: 1,
        };
        match stored.encoding {
            Encoding::Plain(element) => row_major(StoredKind::of_floats(element)),
            Encoding::Transposed(element) => {
                Self { row_step: 1, column_step: stored.rows.len(), ..row_major(StoredKind::of_floats(element)) }
            }
            Encoding::Quantized { format, .. } => {
                let [block_rows, block_columns] = format.group_shape(stored.columns);
                let skipped_rows = stored.rows.start % block_rows;
                Self { skipped_rows, block_rows, block_columns, ..row_major(StoredKind::of_codes(format)) }
            }
        }
    }
}

pub(super) fn stage(queue: &mut Queue, stored: &Stored) -> Result<Staged> {
    let scales = match stored.encoding {
        Encoding::Quantized { scales, .. } => bytemuck::cast_slice(scales),
        Encoding::Plain(_) | Encoding::Transposed(_) => &[][..],
    };
    Ok(Staged { layout: StoredLayout::of(stored), bytes: queue.upload(stored.bytes)?, scales: queue.upload(scales)? })
}

/// Fills `to` with the values of the parts, one below another.
pub(super) fn decode(queue: &mut Queue, parts: &[Stored], mut to: DeviceView) -> Result<()> {
    let staged = parts.iter().map(|part| stage(queue, part)).collect::<Result<Vec<_>>>()?;
    for alike in Vec::from_iter(&staged).chunk_by(|left, right| left.layout == right.layout) {
        let rows = alike[0].layout.rows.clone();
        let height = alike.len() * rows.len();
        decode_alike(queue, alike, rows, to.rows(0..height))?;
        to = to.rows(height..to.rows);
    }
    Ok(())
}

/// Fills a stack with the same `rows` of weights of one layout, numbered as in the weights.
fn decode_alike(queue: &mut Queue, weights: &[&Staged], rows: Range<usize>, to: DeviceView) -> Result<()> {
    let layout = &weights[0].layout;
    let StoredLayout { kind, row_step, column_step, skipped_rows, block_rows, block_columns, .. } = *layout;
    let sources =
        queue.send_addresses(weights.iter().flat_map(|weight| [weight.bytes.address, weight.scales.address]))?;
    let first_stored = rows.start - layout.rows.start;
    queue.launch(
        "decode",
        to.values(),
        &[
            &to,
            &sources,
            &first_stored,
            &rows.len(),
            &(kind as usize),
            &row_step,
            &column_step,
            &skipped_rows,
            &block_rows,
            &block_columns,
        ],
    )
}

pub(super) fn linear(
    gpu: &Gpu,
    queue: &mut Queue,
    input: DeviceView,
    products: &[Product<Gpu>],
    output: DeviceView,
) -> Result<()> {
    let mut uploaded = Vec::new();
    for product in products {
        if let WeightOperand::Stored(stored) = &product.weight {
            uploaded.push(stage(queue, stored)?);
        }
    }
    let mut uploaded = uploaded.iter();
    let with_weights = products.iter().map(|product| match product.weight {
        WeightOperand::Stored(_) => (product, uploaded.next().expect("each stored weight was uploaded")),
        WeightOperand::Staged(staged) => (product, staged),
    });
    let kind_of =
        |(product, weight): &(&Product<Gpu>, &Staged)| (product.column, product.bias.is_some(), weight.layout.clone());
    for alike in Vec::from_iter(with_weights).chunk_by(|left, right| kind_of(left) == kind_of(right)) {
        queue.scope(|queue| multiply_alike(gpu, queue, input, alike, output))?;
    }
    Ok(())
}

/// Cutting every product's tokens into pieces of their common divisor makes all of one shape, and so one launch.
fn multiply_alike(
    gpu: &Gpu,
    queue: &mut Queue,
    input: DeviceView,
    products: &[(&Product<Gpu>, &Staged)],
    output: DeviceView,
) -> Result<()> {
    let count = products.len();
    let weights = Vec::from_iter(products.iter().map(|(_, weight)| *weight));
    let weight_rows = weights[0].layout.rows.clone();
    let output = output.columns(products[0].0.column, weight_rows.len());
    let piece_tokens = products.iter().map(|(product, _)| product.tokens.len()).fold(0, greatest_common_divisor);

    // The products are added to the biases, if there are any.
    let mut biases = Vec::new();
    for (product, _) in products {
        if let Some(bias) = product.bias {
            let bias = device_view(bias).columns(weight_rows.start, weight_rows.len());
            biases.extend(product.tokens.clone().map(|token| [output.row_address(token), bias.address]));
        }
    }
    copy_rows(queue, &biases, weight_rows.len())?;
    let beta = if biases.is_empty() { 0.0 } else { 1.0 };

    let tile_rows = (gpu.tile_values / (count * input.columns)).clamp(1, weight_rows.len());
    let buffer = queue.temporary_matrix(count * tile_rows, input.columns)?;
    for rows in tiles(weight_rows.clone(), tile_rows) {
        let decoded = buffer.rows(0..count * rows.len());
        decode_alike(queue, &weights, rows.clone(), decoded)?;
        let to = output.columns(rows.start - weight_rows.start, rows.len());
        let mut gemms = Vec::new();
        for (index, (product, _)) in products.iter().enumerate() {
            let weight = decoded.member(index, count).transposed();
            let gemm_of =
                |tokens: Range<usize>| Gemm::new(to.rows(tokens.clone()).plain(), input.rows(tokens).plain(), weight);
            gemms.extend(tiles(product.tokens.clone(), piece_tokens).map(|tokens| Gemm { beta, ..gemm_of(tokens) }));
        }
        queue.multiply_all(&gemms, gpu.precision)?;
    }
    Ok(())
}

fn greatest_common_divisor(left: usize, right: usize) -> usize {
    if right == 0 { left } else { greatest_common_divisor(right, left % right) }
}
