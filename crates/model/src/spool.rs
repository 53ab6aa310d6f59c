//! A row for each token, on the device or in a scratch file.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use narrowcast_compute::{Backend, Matrix, View};

use crate::Error;

/// A matrix that may be larger than memory. Where it is kept changes no bit.
pub struct Spool<'a, B: Backend> {
    backend: &'a B,
    /// Its height and width.
    pub shape: [usize; 2],
    place: Place<'a, B>,
}

enum Place<'a, B: Backend> {
    Device(Matrix<B>),
    /// A file without a name, which no kill can leave behind, and its folder.
    Scratch(File, &'a Path),
}

impl<'a, B: Backend> Spool<'a, B> {
    /// Zeros, in a file if a folder is given.
    pub fn new(backend: &'a B, shape: [usize; 2], scratch: Option<&'a Path>) -> Result<Self, Error> {
        let create = |folder| {
            let file = fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder))?;
            file.set_len((shape[0] * shape[1] * size_of::<f32>()) as u64).map(|()| file)
        };
        let place = match scratch {
            Some(folder) => Place::Scratch(create(folder).map_err(Error::scratch(folder))?, folder),
            None => Place::Device(backend.zeros(shape[0], shape[1])?),
        };
        Ok(Self { backend, shape, place })
    }

    /// Copies consecutive rows.
    pub fn read(&self, rows: Range<usize>) -> Result<Matrix<B>, Error> {
        self.gather(&Vec::from_iter(rows))
    }

    /// Copies the listed rows.
    pub fn gather(&self, rows: &[usize]) -> Result<Matrix<B>, Error> {
        match &self.place {
            Place::Device(matrix) => Ok(self.backend.gather(matrix.view(), rows)?),
            Place::Scratch(file, folder) => {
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
        match &mut self.place {
            Place::Device(matrix) => Ok(self.backend.place(matrix, first, from)?),
            Place::Scratch(..) => self.store(&Vec::from_iter(first..first + from.rows), from),
        }
    }

    /// Adds `factors[i]` times row `i` of `from` to row `rows[i]`. No row is listed twice.
    pub fn scatter_add(&mut self, from: View<B>, rows: &[usize], factors: &[f32]) -> Result<(), Error> {
        if let Place::Device(matrix) = &mut self.place {
            return Ok(self.backend.scatter_add(matrix, from, rows, factors)?);
        }
        let mut sums = self.gather(rows)?;
        self.backend.scatter_add(&mut sums, from, &Vec::from_iter(0..rows.len()), factors)?;
        self.store(rows, sums.view())
    }

    fn store(&self, rows: &[usize], from: View<B>) -> Result<(), Error> {
        let Place::Scratch(file, folder) = &self.place else { unreachable!("only a file is stored to") };
        let values = self.backend.download(from)?;
        self.each_run(rows, |run, offset| file.write_all_at(bytemuck::cast_slice(&values[run]), offset))
            .map_err(Error::scratch(folder))
    }

    /// For each run of consecutive rows: its values among those of `rows`, and its offset in the file.
    fn each_run(&self, rows: &[usize], mut visit: impl FnMut(Range<usize>, u64) -> io::Result<()>) -> io::Result<()> {
        let (columns, mut done) = (self.shape[1], 0);
        for run in rows.chunk_by(|row, next| row + 1 == *next) {
            visit(done * columns..(done + run.len()) * columns, (run[0] * columns * size_of::<f32>()) as u64)?;
            done += run.len();
        }
        Ok(())
    }
}
