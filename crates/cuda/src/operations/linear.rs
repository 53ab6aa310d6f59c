//! Weights cross to the device as they are stored, and are decoded there a tile at a time.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use narrowcast_codec::{Encoding, Stored};
use narrowcast_compute::{Product, WeightOperand, tiles};

use super::formats::StoredKind;
use super::span;
use crate::Gpu;
use crate::blas::{DeviceView, Gemm};
use crate::driver::{Buffer, Lane, Result};

/// Stored rows on the device, as the kernel `decode` takes them.
#[derive(Clone)]
pub(super) struct Encoded {
    pub rows: Range<usize>,
    addresses: [u64; 2],
    /// The kind, the steps of a row and a column, the rows skipped in the first block, and the block.
    layout: [usize; 6],
}

/// A weight that stays on the device.
pub struct Staged {
    encoded: Encoded,
    buffers: [Buffer; 2],
    allowance: Arc<AtomicUsize>,
}

impl Drop for Staged {
    fn drop(&mut self) {
        self.allowance.fetch_add(self.buffers.iter().map(|buffer| buffer.bytes).sum(), Relaxed);
    }
}

fn scales_of<'a>(stored: &Stored<'a>) -> &'a [u8] {
    match stored.encoding {
        Encoding::Quantized { scales, .. } => bytemuck::cast_slice(scales),
        Encoding::Plain(_) | Encoding::Transposed(_) => &[],
    }
}

impl Encoded {
    fn upload(lane: &mut Lane, stored: &Stored) -> Result<(Self, [Buffer; 2])> {
        let Stored { encoding, ref rows, columns, bytes } = *stored;
        let layout = match encoding {
            Encoding::Plain(element) => [StoredKind::of_floats(element) as usize, columns, 1, 0, 1, 1],
            Encoding::Transposed(element) => [StoredKind::of_floats(element) as usize, 1, rows.len(), 0, 1, 1],
            Encoding::Quantized { format, .. } => {
                let [height, width] = format.group_shape(columns);
                [StoredKind::of_codes(format) as usize, columns, 1, rows.start % height, height, width]
            }
        };
        let buffers = [lane.upload(bytes)?, lane.upload(scales_of(stored))?];
        Ok((Self { rows: rows.clone(), addresses: buffers.each_ref().map(|buffer| buffer.address), layout }, buffers))
    }

    /// For this operation alone.
    pub fn send(lane: &mut Lane, stored: &Stored) -> Result<Self> {
        let (encoded, buffers) = Self::upload(lane, stored)?;
        buffers.into_iter().for_each(|buffer| _ = lane.keep(buffer));
        Ok(encoded)
    }

    /// Fills `to` with the rows from `first` on, numbered as in the weight.
    pub fn decode(&self, lane: &mut Lane, to: DeviceView, first: usize) -> Result<()> {
        let [bytes, scales] = &self.addresses;
        let [kind, row_step, column_step, skipped, height, width] = &self.layout;
        lane.launch(
            c"decode",
            to.values(),
            &[&to, &(first - self.rows.start), bytes, scales, kind, row_step, column_step, skipped, height, width],
        )
    }
}

pub(super) fn stage(gpu: &Gpu, stored: &Stored) -> Result<Option<Staged>> {
    let bytes = stored.bytes.len() + scales_of(stored).len();
    if gpu.staging.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(bytes)).is_err() {
        return Ok(None);
    }
    let (encoded, buffers) = gpu.run(|lane| Encoded::upload(lane, stored))?;
    Ok(Some(Staged { encoded, buffers, allowance: gpu.staging.clone() }))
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
    let height = products
        .iter()
        .map(|product| rows_of(product).len())
        .max()
        .unwrap_or(0)
        .min(gpu.tile_values / input.columns)
        .max(1);
    let room = lane.temporary_matrix(height, input.columns)?;
    for product in products {
        let encoded = match &product.weight {
            WeightOperand::Stored(stored) => Encoded::send(lane, stored)?,
            WeightOperand::Staged(staged, _) => staged.encoded.clone(),
        };
        let all = rows_of(product);
        for rows in tiles(all.clone(), height) {
            let to = output.rows(product.tokens.clone()).columns(product.column + rows.start - all.start, rows.len());
            let weight = room.rows(0..rows.len());
            encoded.decode(lane, weight, rows.start)?;
            if let Some(bias) = product.bias {
                let each_row = DeviceView { rows: to.rows, stride: 0, ..span(bias).columns(rows.start, rows.len()) };
                lane.launch(c"copy", to.values(), &[&to, &each_row])?;
            }
            let beta = if product.bias.is_some() { 1.0 } else { 0.0 };
            lane.multiply(Gemm {
                beta,
                ..Gemm::new(to.plain(), input.rows(product.tokens.clone()).plain(), weight.transposed())
            })?;
        }
    }
    Ok(())
}
