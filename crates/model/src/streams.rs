//! Where each batch's activations wait between layers.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use narrowcast_compute::{Backend, Matrix};

use crate::{Batch, Error, Schedule};

/// How many rows cross to the disk at once, so that no second copy of a batch is needed.
const ROWS: usize = 256;

/// One matrix for each batch of a schedule.
pub struct Streams<'a, B: Backend> {
    backend: &'a B,
    batches: &'a [Batch],
    columns: usize,
    resident: Vec<Option<Matrix<B>>>,
    /// A file without a name, which no kill can leave behind, and its folder.
    scratch: Option<(File, PathBuf)>,
}

impl<'a, B: Backend> Streams<'a, B> {
    /// Uses `folder` only if the schedule spills.
    pub fn new(backend: &'a B, schedule: &'a Schedule, columns: usize, folder: &Path) -> Result<Self, Error> {
        let create = || fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder));
        let file = schedule.spills.then(create).transpose().map_err(Error::scratch(folder))?;
        let (batches, scratch) = (&schedule.batches, file.map(|file| (file, folder.to_owned())));
        Ok(Self { backend, batches, columns, resident: batches.iter().map(|_| None).collect(), scratch })
    }

    /// Stores a batch's matrix.
    pub fn put(&mut self, batch: usize, matrix: Matrix<B>) -> Result<(), Error> {
        let Some((file, folder)) = &self.scratch else {
            self.resident[batch] = Some(matrix);
            return Ok(());
        };
        for first in (0..matrix.rows).step_by(ROWS) {
            let values = self.backend.download(matrix.view().rows(first..matrix.rows.min(first + ROWS)))?;
            file.write_all_at(bytemuck::cast_slice(&values), self.offset(batch, first))
                .map_err(Error::scratch(folder))?;
        }
        Ok(())
    }

    /// Gives back what was last stored for a batch.
    pub fn take(&mut self, batch: usize) -> Result<Matrix<B>, Error> {
        let Some((file, folder)) = &self.scratch else {
            return Ok(self.resident[batch].take().expect("a batch is put before it is taken"));
        };
        let mut values = vec![0.0; self.batches[batch].tokens.len() * self.columns];
        file.read_exact_at(bytemuck::cast_slice_mut(&mut values), self.offset(batch, 0))
            .map_err(Error::scratch(folder))?;
        Ok(self.backend.upload(values, self.columns)?)
    }

    fn offset(&self, batch: usize, row: usize) -> u64 {
        ((self.batches[batch].tokens.start + row) * self.columns * size_of::<f32>()) as u64
    }
}
