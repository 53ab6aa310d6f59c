//! Rows of activations that wait in a backend's blocks of memory.

use std::ops::Range;

/// Where a block is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BlockPlace {
    /// With the backend's matrices.
    Device,
    /// In the host's page-locked memory, which a device with memory of its own can reach.
    Host,
}

/// How rows are kept. They follow one another without gaps, from the start of a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RowFormat {
    /// The values in a row.
    pub columns: usize,
    /// Whether they are rounded to BF16, rather than kept as f32.
    pub is_bf16: bool,
}

impl RowFormat {
    /// Rows that are kept exactly.
    pub fn f32(columns: usize) -> Self {
        Self { columns, is_bf16: false }
    }

    /// The size of a row.
    pub fn bytes(self) -> usize {
        self.columns * if self.is_bf16 { size_of::<u16>() } else { size_of::<f32>() }
    }

    /// Where some rows are in their block.
    pub fn byte_range(self, rows: &Range<usize>) -> Range<usize> {
        rows.start * self.bytes()..rows.end * self.bytes()
    }
}

/// One row in a list of blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RowPlace {
    /// Its block's index in the list.
    pub block: usize,
    /// Its row in that block.
    pub row: usize,
}
