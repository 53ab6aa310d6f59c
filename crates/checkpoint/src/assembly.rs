//! A tensor that no file holds in one piece, put together from tiles as it is read.

use std::ops::Range;

use crate::{Checkpoint, Error, Span};

/// Gives one of a tile's rows, from the whole of its span.
pub(crate) type RowReader = Box<dyn Fn(&[u8], usize) -> Vec<u8> + Send + Sync>;

pub(crate) struct Tile {
    pub span: Span,
    pub rows: Range<usize>,
    /// Within a row.
    pub bytes: Range<usize>,
    /// Without one, the span is those rows as they are.
    pub reader: Option<RowReader>,
    /// Whether an earlier tile has the same place, and must have the same content.
    pub is_copy: bool,
}

/// What a span refers to, if its shard is past the checkpoint's files.
pub struct Assembly {
    pub(crate) row_bytes: usize,
    pub(crate) tiles: Vec<Tile>,
}

impl Assembly {
    pub(crate) fn read(&self, checkpoint: &Checkpoint, wanted: Range<usize>) -> Result<Vec<u8>, Error> {
        let all = wanted.start / self.row_bytes..wanted.end.div_ceil(self.row_bytes);
        let mut bytes = vec![0; all.len() * self.row_bytes];
        for tile in &self.tiles {
            let rows = tile.rows.start.max(all.start)..tile.rows.end.min(all.end);
            let width = tile.bytes.len();
            if rows.is_empty() {
                continue;
            }
            let first = rows.start - tile.rows.start;
            let stored = checkpoint.map(if tile.reader.is_some() {
                tile.span
            } else {
                tile.span.slice(first * width..(first + rows.len()) * width)
            })?;
            for (index, row) in rows.enumerate() {
                let read = tile.reader.as_ref().map(|reader| reader(&stored, first + index));
                let from = read.as_deref().unwrap_or_else(|| &stored[index * width..][..width]);
                let to = &mut bytes[(row - all.start) * self.row_bytes..][tile.bytes.clone()];
                if tile.is_copy && to != from {
                    let problem = "has a copy of an expert's tensor that differs from the first. Repack it again";
                    return Err(Error::invalid(checkpoint.describe(tile.span), problem));
                }
                to.copy_from_slice(from);
            }
        }
        bytes.truncate(wanted.end - all.start * self.row_bytes);
        bytes.drain(..wanted.start - all.start * self.row_bytes);
        Ok(bytes)
    }
}
