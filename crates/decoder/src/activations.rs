//! A row for each token, on the device or in a scratch file.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use narrowcast_compute::{Backend, Matrix, View, tiles};

use crate::Error;

/// How many rows cross to the disk at once, so that no second copy of a batch is needed.
const WRITTEN_ROWS: usize = 256;
const PRESENT: &str = "rows that were taken are put back before the next use";

/// A matrix that may be larger than memory. Where it is kept changes no bit.
pub struct ActivationStore<'a, B: Backend> {
    backend: &'a B,
    /// Its height and width.
    pub shape: [usize; 2],
    backing: Backing<'a, B>,
}

enum Backing<'a, B: Backend> {
    /// It is `None` between [`ActivationStore::take`] and [`ActivationStore::put`] of all its rows.
    Device(Option<Matrix<B>>),
    /// A file without a name, which no kill can leave behind, and its folder.
    Scratch(File, &'a Path),
}

impl<'a, B: Backend> ActivationStore<'a, B> {
    /// Zeros, in a file if a folder is given.
    pub fn new(backend: &'a B, shape: [usize; 2], scratch: Option<&'a Path>) -> Result<Self, Error> {
        let create = |folder| {
            let file = fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder))?;
            file.set_len((shape[0] * shape[1] * size_of::<f32>()) as u64).map(|()| file)
        };
        let backing = match scratch {
            Some(folder) => Backing::Scratch(create(folder).map_err(Error::scratch(folder))?, folder),
            None => Backing::Device(Some(backend.zeros(shape[0], shape[1])?)),
        };
        Ok(Self { backend, shape, backing })
    }

    /// Copies consecutive rows.
    pub fn read(&self, rows: Range<usize>) -> Result<Matrix<B>, Error> {
        self.gather(&Vec::from_iter(rows))
    }

    /// [`Self::read`], for rows that are not read again until they are [`put`](Self::put) back. If they are all its rows,
    /// that saves the copy.
    pub fn take(&mut self, rows: Range<usize>) -> Result<Matrix<B>, Error> {
        match &mut self.backing {
            Backing::Device(matrix) if rows.len() == self.shape[0] => Ok(matrix.take().expect(PRESENT)),
            _ => self.read(rows),
        }
    }

    /// [`Self::write`], for a matrix that the caller no longer needs.
    pub fn put(&mut self, first: usize, from: Matrix<B>) -> Result<(), Error> {
        match &mut self.backing {
            Backing::Device(matrix) if from.rows == self.shape[0] => *matrix = Some(from),
            _ => self.write(first, from.view())?,
        }
        Ok(())
    }

    /// Copies the listed rows.
    pub fn gather(&self, rows: &[usize]) -> Result<Matrix<B>, Error> {
        match &self.backing {
            Backing::Device(matrix) => Ok(self.backend.gather(matrix.as_ref().expect(PRESENT).view(), rows)?),
            Backing::Scratch(file, folder) => {
                let mut values = vec![0.0; rows.len() * self.shape[1]];
                self.each_run(rows, |run, offset| {
                    file.read_exact_at(bytemuck::cast_slice_mut(&mut values[run]), offset)
                })
                .map_err(Error::scratch(folder))?;
                Ok(self.backend.upload(values, self.shape[1])?)
            }
        }
    }

    /// Replaces rows from `first` on.
    pub fn write(&mut self, first: usize, from: View<B>) -> Result<(), Error> {
        match &mut self.backing {
            Backing::Device(matrix) => Ok(self.backend.place(matrix.as_mut().expect(PRESENT), first, from)?),
            Backing::Scratch(..) => tiles(0..from.rows, WRITTEN_ROWS).try_for_each(|rows| {
                self.store(&Vec::from_iter(first + rows.start..first + rows.end), from.rows(rows))
            }),
        }
    }

    /// Adds `factors[i]` times row `i` of `from` to row `rows[i]`. No row is listed twice.
    pub fn scatter_add(&mut self, from: View<B>, rows: &[usize], factors: &[f32]) -> Result<(), Error> {
        if let Backing::Device(matrix) = &mut self.backing {
            return Ok(self.backend.scatter_add(matrix.as_mut().expect(PRESENT), from, rows, factors)?);
        }
        let mut sums = self.gather(rows)?;
        self.backend.scatter_add(&mut sums, from, &Vec::from_iter(0..rows.len()), factors)?;
        self.store(rows, sums.view())
    }

    fn store(&self, rows: &[usize], from: View<B>) -> Result<(), Error> {
        let Backing::Scratch(file, folder) = &self.backing else { unreachable!("only a file is stored to") };
        let values = self.backend.download(from)?;
        self.each_run(rows, |run, offset| file.write_all_at(bytemuck::cast_slice(&values[run]), offset))
            .map_err(Error::scratch(folder))
    }

    /// For each run of consecutive rows: its values among those of `rows`, and its offset in the file.
    fn each_run(&self, rows: &[usize], mut visit: impl FnMut(Range<usize>, u64) -> io::Result<()>) -> io::Result<()> {
        let columns = self.shape[1];
        let mut done = 0;
        for run in rows.chunk_by(|row, next| row + 1 == *next) {
            visit(done * columns..(done + run.len()) * columns, (run[0] * columns * size_of::<f32>()) as u64)?;
            done += run.len();
        }
        Ok(())
    }
}
