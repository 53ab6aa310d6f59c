//! The size of the blocks of activations, and how many are where.

use narrowcast_compute::{RowFormat, SpareMemory};

/// A store leaves part of its last block unused, so a typical one has this many.
const BLOCKS_PER_STORE: usize = 16;
/// Pinned memory is allocated and a file is read a block at a time. Larger ones would be no faster.
const LARGEST_BLOCK: usize = 256 << 20;
const PAGE_BYTES: usize = 4096;

/// The size of all blocks of a run.
#[derive(Clone, Copy, Debug, Default)]
pub struct BlockSize(pub(super) usize);

impl BlockSize {
    /// One that suits stores of about `store_bytes`, and holds a row of `widest` values.
    pub fn suiting(store_bytes: usize, widest: usize) -> Self {
        let bytes = (store_bytes / BLOCKS_PER_STORE).min(LARGEST_BLOCK).max(RowFormat::f32(widest).bytes());
        Self(bytes.next_multiple_of(PAGE_BYTES))
    }

    /// How many blocks a store takes.
    pub fn blocks_for(self, rows: usize, format: RowFormat) -> usize {
        rows.div_ceil(self.rows_of(format))
    }

    pub(super) fn rows_of(self, format: RowFormat) -> usize {
        self.0 / format.bytes()
    }
}

/// The most that activations take in each place. Each is a whole number of blocks.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tiers {
    /// In memory.
    pub in_memory: SpareMemory,
    /// In the scratch folder, in bytes.
    pub scratch_bytes: usize,
    pub(super) block_size: BlockSize,
}

impl Tiers {
    /// Puts as many blocks as fit in each place, before it takes the next.
    pub fn divide(blocks: usize, block_size: BlockSize, spare: SpareMemory) -> Self {
        let BlockSize(block_bytes) = block_size;
        let on_device = blocks.min(spare.device / block_bytes);
        let on_host = (blocks - on_device).min(spare.host / block_bytes);
        Self {
            in_memory: SpareMemory { device: on_device * block_bytes, host: on_host * block_bytes },
            scratch_bytes: (blocks - on_device - on_host) * block_bytes,
            block_size,
        }
    }
}
