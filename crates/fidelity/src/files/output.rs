//! Writes either file in any order, and gives it its name only once it is whole.

use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use narrowcast_checkpoint::{AtomicFile, Dtype, TensorFile, encode_header_with};

use super::{KIND, VERSION};
use crate::Error;

/// A tensor's name, type and shape.
pub(crate) type Shaped = (String, Dtype, Vec<usize>);

pub(crate) struct Output {
    path: PathBuf,
    file: AtomicFile,
    /// Where each tensor after the ids starts.
    starts: Vec<u64>,
    bytes: u64,
}

impl Output {
    /// Refuses to replace anything but an empty file or an earlier one of this kind.
    pub fn check(path: &Path, kind: &str, overwrite: bool) -> Result<(), Error> {
        let Ok(found) = path.metadata() else { return Ok(()) };
        let is_earlier = || TensorFile::open(path).is_ok_and(|file| file.metadata(KIND) == Some(kind));
        let problem = match found.is_file() {
            false => "is not a file. Name a file to write".to_owned(),
            true if overwrite || found.len() == 0 || is_earlier() => return Ok(()),
            true => format!("exists, and is not a {kind} file of narrowcast's. Name another, or pass --overwrite"),
        };
        Err(Error::Output { file: path.display().to_string(), problem })
    }

    /// Writes the header and the ids, and leaves room for `tensors`.
    pub fn create(
        path: &Path,
        kind: &str,
        metadata: &[(&str, String)],
        ids: &[Vec<u32>],
        tensors: &[Shaped],
    ) -> Result<Self, Error> {
        let id_tensors = Vec::from_iter(
            ids.iter().enumerate().map(|(number, ids)| (format!("input_ids.{number}"), Dtype::I64, vec![ids.len()])),
        );
        let entries =
            id_tensors.iter().chain(tensors).map(|(name, dtype, shape)| (name.as_str(), *dtype, shape.as_slice()));
        let mut start = encode_header_with(
            &[&[(KIND, kind.to_owned()), ("version", VERSION.to_owned())], metadata].concat(),
            entries,
        );
        start.extend(ids.iter().flatten().flat_map(|&id| i64::from(id).to_le_bytes()));
        let mut starts = Vec::new();
        let mut bytes = start.len() as u64;
        for (_, dtype, shape) in tensors {
            starts.push(bytes);
            bytes += (shape.iter().product::<usize>() * dtype.bitsize() / 8) as u64;
        }

        let open = || {
            let file = AtomicFile::create_beside(path)?;
            let disk = rustix::fs::fstatvfs(file.file())?;
            let free = disk.f_bavail.saturating_mul(disk.f_frsize);
            if free < bytes {
                return Err(io::Error::other(format!("it takes {bytes} bytes and {free} are free")));
            }
            file.file().write_all_at(&start, 0).map(|()| file)
        };
        Ok(Self { path: path.to_owned(), file: open().map_err(failed(path))?, starts, bytes })
    }

    /// Writes into one of the tensors, from its byte `at` on.
    pub fn write(&self, tensor: usize, at: usize, bytes: &[u8]) -> Result<(), Error> {
        self.file.file().write_all_at(bytes, self.starts[tensor] + at as u64).map_err(failed(&self.path))
    }

    /// Gives the file's size.
    pub fn finish(self) -> Result<u64, Error> {
        self.file.commit(&self.path).map_err(failed(&self.path))?;
        Ok(self.bytes)
    }
}

fn failed(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| Error::Output {
        file: path.display().to_string(),
        problem: format!(
            "cannot be written: {cause}. Check the folder's permissions and free space, or pass fewer --sequences"
        ),
    }
}
