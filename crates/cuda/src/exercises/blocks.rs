//! Rows of activations in blocks, on the device and on the host.

use narrowcast_compute::{Backend, BlockPlace, RowFormat, RowPlace};

use super::bench::{Bench, Match, noise};
use crate::driver::{Result, TRANSFER_SLOTS};

/// So many that the transfers of each direction come back to their first slot.
const BLOCKS: usize = 3 * TRANSFER_SLOTS;
/// Every block but each so manyth is on the host.
const DEVICE_BLOCK_STEP: usize = 4;

impl<B: Backend> Bench<'_, B> {
    pub(super) fn blocks(&mut self) -> Result<()> {
        let backend = self.backend;
        let columns = 11 * self.size;
        let height = self.tokens;
        let wide = self.noise(25, BLOCKS * height, columns + 1)?;
        let values = wide.view().columns(1, columns);
        let exact = RowFormat::f32(columns);
        let place =
            |block: usize| if block.is_multiple_of(DEVICE_BLOCK_STEP) { BlockPlace::Device } else { BlockPlace::Host };
        // Each block's first row stays unused.
        let used = 1..1 + height;
        let allocate = |block| backend.allocate_block(used.end * exact.bytes(), place(block));
        let mut blocks = (0..BLOCKS).map(allocate).collect::<Result<Vec<_>>>()?;
        let write = |blocks: &mut [B::Block], format| {
            backend.write_rows(
                &mut Vec::from_iter(blocks.iter_mut().map(|block| (block, used.clone()))),
                format,
                values,
            )
        };
        let read = |blocks: &[B::Block], format| {
            backend.read_rows(&Vec::from_iter(blocks.iter().map(|block| (block, used.clone()))), format)
        };

        let narrow = RowFormat { is_bf16: true, ..exact };
        write(&mut blocks, narrow)?;
        self.record("write_rows, read_rows", Match::Exact, &read(&blocks, narrow)?)?;

        write(&mut blocks, exact)?;
        let places = Vec::from_iter(
            (0..values.rows).map(|row| RowPlace { block: row * 7 % BLOCKS, row: 1 + row * row % height }),
        );
        self.record("gather_rows", Match::Exact, &backend.gather_rows(&Vec::from_iter(&blocks), &places, columns)?)?;
        backend.add_to_rows(&mut Vec::from_iter(&mut blocks), values, &places, &noise(26, values.rows))?;
        self.record("add_to_rows", Match::Exact, &read(&blocks, exact)?)?;

        let returned = backend.download_block(&backend.upload_block(bytemuck::cast_slice(&noise(27, columns)))?)?;
        self.record_values("upload_block, download_block", Match::Exact, returned.into_iter().map(f32::from).collect());
        // The blocks are freed while this is on its way, as they are when a run fails.
        write(&mut blocks, exact)
    }
}
