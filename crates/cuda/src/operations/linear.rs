//! Weights cross to the device as they are stored, and are decoded there a tile at a time.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use narrowcast_codec::{Encoding, Stored};
use narrowcast_compute::{Product, WeightOperand, tiles};

use super::arguments::device_view;
use super::formats::StoredKind;
use crate::Gpu;
use crate::blas::{DeviceView, Gemm};
use crate::driver::{Buffer, Lane, Result};

/// Stored rows on the device, as the kernel `decode` takes them.
#[derive(Clone)]
pub(super) struct Encoded {
    rows: Range<usize>,
    bytes_address: u64,
    scales_address: u64,
    layout: StoredLayout,
}

/// Where the kernel finds a value and its scale.
#[derive(Clone, Copy)]
struct StoredLayout {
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

/// A weight that stays on the device.
pub struct Staged {
    encoded: Encoded,
    buffers: [Buffer; 2],
    /// The GPU's count of bytes that may still be staged, which gets these back.
    staging_budget: Arc<AtomicUsize>,
}

impl Drop for Staged {
    fn drop(&mut self) {
        let bytes = self.buffers.iter().map(|buffer| buffer.bytes).sum();
        self.staging_budget.fetch_add(bytes, Relaxed);
    }
}

fn scales_of<'a>(stored: &Stored<'a>) -> &'a [u8] {
    match stored.encoding {
        Encoding::Quantized { scales, .. } => bytemuck::cast_slice(scales),
        Encoding::Plain(_) | Encoding::Transposed(_) => &[],
    }
}

impl Encoded {
    /// Also gives the buffers of the values and of the scales, which must outlive its use.
    fn upload(lane: &mut Lane, stored: &Stored) -> Result<(Self, [Buffer; 2])> {
        let bytes = lane.upload(stored.bytes)?;
        let scales = lane.upload(scales_of(stored))?;
        let encoded = Self {
            rows: stored.rows.clone(),
            bytes_address: bytes.address,
            scales_address: scales.address,
            layout: StoredLayout::of(stored),
        };
        Ok((encoded, [bytes, scales]))
    }

    /// Uploads the rows for this operation alone.
    pub fn send(lane: &mut Lane, stored: &Stored) -> Result<Self> {
        let (encoded, buffers) = Self::upload(lane, stored)?;
        for buffer in buffers {
            lane.keep(buffer);
        }
        Ok(encoded)
    }

    /// Fills `to` with the rows from `first` on, numbered as in the weight.
    pub fn decode(&self, lane: &mut Lane, to: DeviceView, first: usize) -> Result<()> {
        let StoredLayout { kind, row_step, column_step, skipped_rows, block_rows, block_columns } = self.layout;
        let first_stored = first - self.rows.start;
        lane.launch(
            c"decode",
            to.values(),
            &[
                &to,
                &first_stored,
                &self.bytes_address,
                &self.scales_address,
                &(kind as usize),
                &row_step,
                &column_step,
                &skipped_rows,
                &block_rows,
                &block_columns,
            ],
        )
    }
}

pub(super) fn stage(gpu: &Gpu, stored: &Stored) -> Result<Option<Staged>> {
    let bytes = stored.bytes.len() + scales_of(stored).len();
    if gpu.staging_budget.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(bytes)).is_err() {
        return Ok(None);
    }
    let (encoded, buffers) = gpu.run(|lane| Encoded::upload(lane, stored)).inspect_err(|_| {
        gpu.staging_budget.fetch_add(bytes, Relaxed);
    })?;
    Ok(Some(Staged { encoded, buffers, staging_budget: gpu.staging_budget.clone() }))
}

pub(super) fn linear(
    gpu: &Gpu,
    lane: &mut Lane,
    input: DeviceView,
    products: &[Product<Gpu>],
    output: DeviceView,
) -> Result<()> {
    let rows_of = |product: &Product<Gpu>| match &product.weight {
        WeightOperand::Stored(stored) => stored.rows.clone(),
        WeightOperand::Staged(_, rows) => rows.clone(),
    };
    let tallest = products.iter().map(|product| rows_of(product).len()).max().unwrap_or(0);
    let tile_rows = tallest.min(gpu.tile_values / input.columns).max(1);
    let decoded = lane.temporary_matrix(tile_rows, input.columns)?;
    for product in products {
        let encoded = match &product.weight {
            WeightOperand::Stored(stored) => Encoded::send(lane, stored)?,
            WeightOperand::Staged(staged, _) => staged.encoded.clone(),
        };
        let weight_rows = rows_of(product);
        for rows in tiles(weight_rows.clone(), tile_rows) {
            let first_column = product.column + rows.start - weight_rows.start;
            let to = output.rows(product.tokens.clone()).columns(first_column, rows.len());
            let weight = decoded.rows(0..rows.len());
            encoded.decode(lane, weight, rows.start)?;
            let mut gemm = Gemm::new(to.plain(), input.rows(product.tokens.clone()).plain(), weight.transposed());
            if let Some(bias) = product.bias {
                // A stride of zero repeats the bias for each token, and the product is added to that.
                let repeated =
                    DeviceView { rows: to.rows, stride: 0, ..device_view(bias).columns(rows.start, rows.len()) };
                lane.launch(c"copy", to.values(), &[&to, &repeated])?;
                gemm.beta = 1.0;
            }
            lane.multiply(gemm)?;
        }
    }
    Ok(())
}
