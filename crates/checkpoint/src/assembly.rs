//! A tensor that no file holds contiguously, put together from tiles as it is read.

use std::borrow::Cow;
use std::ops::Range;

use crate::{Checkpoint, Error, Span};

/// What a span has for its shard if it refers to the first assembly. Files may be added later, and never reach this.
pub(crate) const FIRST_ASSEMBLY: usize = usize::MAX / 2;

/// Takes the whole of a tile's span and the number of a row within the tile, and returns that row's bytes.
pub type RowDecoder = Box<dyn Fn(&[u8], usize) -> Vec<u8> + Send + Sync>;

/// A rectangle of a matrix, which is stored in one place.
pub struct Tile {
    /// Where it is stored.
    pub span: Span,
    /// The rows of the matrix that it covers.
    pub rows: Range<usize>,
    /// The bytes that it covers within each of those rows.
    pub bytes: Range<usize>,
    /// How far apart the rows start in the span. That is more than their length where they are cut from wider ones.
    pub stride: usize,
    /// Without a decoder, the span holds the tile's rows as they are.
    pub decoder: Option<RowDecoder>,
    /// Whether an earlier tile covers the same rectangle, and so must have the same content.
    pub is_copy: bool,
}

/// What a span refers to, if it is in none of the checkpoint's files.
pub struct Assembly {
    /// The size of a row of the matrix.
    pub row_bytes: usize,
    /// What is stored of it.
    pub tiles: Vec<Tile>,
    /// What it starts with, beneath the tiles. Zeros follow.
    pub constant: Vec<u8>,
}

impl Assembly {
    /// The most of the source that is mapped at once, while so many bytes are put together.
    pub fn mapped_bytes(&self, wanted: usize) -> usize {
        let rows = wanted.div_ceil(self.row_bytes.max(1)) + 1;
        let of_tile =
            |tile: &Tile| if tile.decoder.is_some() { tile.span.len } else { tile.span.len.min(rows * tile.stride) };
        self.tiles.iter().map(of_tile).max().unwrap_or(0)
    }

    /// The bytes `wanted` of the row-major matrix.
    pub(crate) fn read(&self, checkpoint: &Checkpoint, wanted: Range<usize>) -> Result<Vec<u8>, Error> {
        let rows = wanted.start / self.row_bytes..wanted.end.div_ceil(self.row_bytes);
        let mut bytes = vec![0; rows.len() * self.row_bytes];
        let start = rows.start * self.row_bytes;
        bytes.iter_mut().zip(self.constant.iter().skip(start)).for_each(|(byte, constant)| *byte = *constant);
        for tile in &self.tiles {
            self.copy_tile(checkpoint, tile, &rows, &mut bytes)?;
        }
        // Whole rows were read, and the range may start and end within one.
        bytes.truncate(wanted.end - start);
        bytes.drain(..wanted.start - start);
        Ok(bytes)
    }

    /// Fills in what one tile has of `output`, which holds the matrix's rows `output_rows`.
    fn copy_tile(
        &self,
        checkpoint: &Checkpoint,
        tile: &Tile,
        output_rows: &Range<usize>,
        output: &mut [u8],
    ) -> Result<(), Error> {
        let shared_rows = tile.rows.start.max(output_rows.start)..tile.rows.end.min(output_rows.end);
        if shared_rows.is_empty() {
            return Ok(());
        }
        let width = tile.bytes.len();
        let first_in_tile = shared_rows.start - tile.rows.start;
        let span = match tile.decoder {
            Some(_) => tile.span,
            None => tile
                .span
                .slice(first_in_tile * tile.stride..(first_in_tile + shared_rows.len() - 1) * tile.stride + width),
        };
        let stored = checkpoint.map(span)?;

        for (index, row) in shared_rows.enumerate() {
            let source = match &tile.decoder {
                Some(decode) => Cow::Owned(decode(&stored, first_in_tile + index)),
                None => Cow::Borrowed(&stored[index * tile.stride..][..width]),
            };
            let row_start = (row - output_rows.start) * self.row_bytes;
            let target = &mut output[row_start..][tile.bytes.clone()];
            if tile.is_copy && *target != *source {
                let problem = "has a copy of a tensor that differs from the first. Repack it again";
                return Err(Error::invalid(checkpoint.describe(span), problem));
            }
            target.copy_from_slice(&source);
        }
        Ok(())
    }
}
