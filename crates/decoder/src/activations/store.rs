//! A matrix in blocks. Rows that are in the scratch file pass through a temporary block on the device.

use std::ops::Range;
use std::sync::Arc;

use narrowcast_compute::{Backend, BlockPlace, Matrix, RowFormat, RowPlace, View};

use super::ActivationPool;
use super::pool::Block;
use crate::Error;

/// A matrix that may be larger than memory.
pub struct ActivationStore<B: Backend> {
    pool: Arc<ActivationPool<B>>,
    /// Its height.
    pub rows: usize,
    /// Its width, and the type of its values.
    pub format: RowFormat,
    blocks: Vec<Block<B>>,
}

/// Some rows in any order. Their blocks are the store's that are in memory, and then one for all rows from the file.
struct ListedRows {
    places: Vec<RowPlace>,
    /// Where the content of that last block is in the file.
    file_spans: Vec<Range<usize>>,
}

impl<B: Backend> ActivationStore<B> {
    /// Its values are undefined until they are written.
    pub fn new(pool: &Arc<ActivationPool<B>>, rows: usize, format: RowFormat) -> Result<Self, Error> {
        let blocks = (0..pool.block_size.blocks_for(rows, format)).map(|_| pool.take()).collect::<Result<_, _>>()?;
        Ok(Self { pool: pool.clone(), rows, format, blocks })
    }

    /// Copies consecutive rows.
    pub fn read(&self, rows: Range<usize>) -> Result<Matrix<B>, Error> {
        let (blocks, runs) = self.runs(rows);
        let mut loaded = Vec::new();
        for (block, run) in self.blocks[blocks.clone()].iter().zip(&runs) {
            if let Block::InFile(offset) = block {
                loaded.extend(self.load(&[file_span(*offset, run, self.format)])?);
            }
        }
        let mut loaded = loaded.iter();
        let sources = self.blocks[blocks].iter().zip(runs).map(|(block, run)| match block {
            Block::InMemory(block, _) => (block, run),
            Block::InFile(_) => (loaded.next().expect("each run in the file was loaded"), 0..run.len()),
        });
        Ok(self.pool.backend.read_rows(&Vec::from_iter(sources), self.format)?)
    }

    /// Replaces rows from `first` on.
    pub fn write(&mut self, first: usize, from: View<B>) -> Result<(), Error> {
        let backend = &self.pool.backend;
        let (blocks, runs) = self.runs(first..first + from.rows);
        let mut for_file = Vec::new();
        for (block, run) in self.blocks[blocks.clone()].iter().zip(&runs) {
            if let Block::InFile(offset) = block {
                let span = file_span(*offset, run, self.format);
                for_file.push((backend.allocate_block(span.len(), BlockPlace::Device)?, span));
            }
        }
        let mut temporaries = for_file.iter_mut().map(|(block, _)| block);
        let targets = self.blocks[blocks].iter_mut().zip(runs).map(|(block, run)| match block {
            Block::InMemory(block, _) => (block, run),
            Block::InFile(_) => (temporaries.next().expect("each run in the file has a block"), 0..run.len()),
        });
        backend.write_rows(&mut Vec::from_iter(targets), self.format, from)?;
        for (block, span) in for_file {
            self.pool.file().write(&[span], &backend.download_block(&block)?)?;
        }
        Ok(())
    }

    /// Copies the listed rows of a store of f32.
    pub fn gather(&self, rows: &[usize]) -> Result<Matrix<B>, Error> {
        let ListedRows { places, file_spans } = self.locate(rows);
        let loaded = self.load(&file_spans)?;
        let in_memory = self.blocks.iter().filter_map(|block| match block {
            Block::InMemory(block, _) => Some(block),
            Block::InFile(_) => None,
        });
        Ok(self.pool.backend.gather_rows(&Vec::from_iter(in_memory.chain(&loaded)), &places, self.format.columns)?)
    }

    /// In a store of f32, adds `factors[i]` times row `i` of `from` to row `rows[i]`, in the order of `i`.
    pub fn scatter_add(&mut self, from: View<B>, rows: &[usize], factors: &[f32]) -> Result<(), Error> {
        let backend = &self.pool.backend;
        let ListedRows { places, file_spans } = self.locate(rows);
        let mut loaded = self.load(&file_spans)?;
        let in_memory = self.blocks.iter_mut().filter_map(|block| match block {
            Block::InMemory(block, _) => Some(block),
            Block::InFile(_) => None,
        });
        backend.add_to_rows(&mut Vec::from_iter(in_memory.chain(&mut loaded)), from, &places, factors)?;
        match loaded {
            Some(block) => self.pool.file().write(&file_spans, &backend.download_block(&block)?),
            None => Ok(()),
        }
    }

    /// The blocks that hold some rows, and the rows in each.
    fn runs(&self, rows: Range<usize>) -> (Range<usize>, Vec<Range<usize>>) {
        assert!(rows.end <= self.rows);
        let height = self.pool.block_size.rows_of(self.format);
        let blocks = rows.start / height..rows.end.div_ceil(height);
        let run_in = |block: usize| rows.start.saturating_sub(block * height)..height.min(rows.end - block * height);
        (blocks.clone(), blocks.map(run_in).collect())
    }

    fn locate(&self, rows: &[usize]) -> ListedRows {
        assert!(!self.format.is_bf16);
        let height = self.pool.block_size.rows_of(self.format);
        let mut indices_in_memory = Vec::new();
        let mut blocks_in_memory = 0;
        for block in &self.blocks {
            indices_in_memory.push(blocks_in_memory);
            blocks_in_memory += usize::from(matches!(block, Block::InMemory(..)));
        }
        let offset_in_file = |row: usize| match self.blocks[row / height] {
            Block::InMemory(..) => None,
            Block::InFile(offset) => Some(offset + row % height * self.format.bytes()),
        };
        let mut offsets = Vec::from_iter(rows.iter().copied().filter_map(offset_in_file));
        offsets.sort_unstable();
        offsets.dedup();

        let place_of = |&row: &usize| match offset_in_file(row) {
            Some(offset) => RowPlace { block: blocks_in_memory, row: offsets.partition_point(|&other| other < offset) },
            None => RowPlace { block: indices_in_memory[row / height], row: row % height },
        };
        let runs = offsets.chunk_by(|offset, next| offset + self.format.bytes() == *next);
        ListedRows {
            places: rows.iter().map(place_of).collect(),
            file_spans: runs.map(|run| file_span(run[0], &(0..run.len()), self.format)).collect(),
        }
    }

    /// A temporary block with spans of the file, unless there are none.
    fn load(&self, spans: &[Range<usize>]) -> Result<Option<B::Block>, Error> {
        if spans.is_empty() {
            return Ok(None);
        }
        Ok(Some(self.pool.backend.upload_block(&self.pool.file().read(spans)?)?))
    }
}

impl<B: Backend> Drop for ActivationStore<B> {
    fn drop(&mut self) {
        self.pool.give_back(self.blocks.drain(..));
    }
}

/// Where some rows of the block at `offset` are.
fn file_span(offset: usize, rows: &Range<usize>, format: RowFormat) -> Range<usize> {
    let in_block = format.byte_range(rows);
    offset + in_block.start..offset + in_block.end
}
