//! Writes either file in any order, and gives it its name only once it is whole.

use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use narrowcast_checkpoint::free_bytes;
use narrowcast_checkpoint::{AtomicFile, Dtype, TensorFile, encode_header_with};

use super::format::{KIND_KEY, VERSION, VERSION_KEY};
use crate::Error;

/// A tensor's entry in the header.
pub(crate) struct TensorHeader {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
}

impl TensorHeader {
    fn bytes(&self) -> u64 {
        let bits = self.shape.iter().product::<usize>() * self.dtype.bitsize();
        (bits / 8) as u64
    }
}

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
        let is_earlier = || TensorFile::open(path).is_ok_and(|file| file.metadata(KIND_KEY) == Some(kind));
        let problem = if !found.is_file() {
            "is not a file. Name a file to write".to_owned()
        } else if overwrite || found.len() == 0 || is_earlier() {
            return Ok(());
        } else {
            format!("exists, and is not a {kind} file of narrowcast's. Name another, or pass --overwrite")
        };
        Err(Error::Output { file: path.display().to_string(), problem })
    }

    /// Writes the header and the ids, and leaves space for `tensors`.
    pub fn create(
        path: &Path,
        kind: &str,
        metadata: &[(&str, String)],
        ids: &[Vec<u32>],
        tensors: &[TensorHeader],
    ) -> Result<Self, Error> {
        let mut id_tensors = Vec::new();
        for (number, sequence) in ids.iter().enumerate() {
            let name = format!("input_ids.{number}");
            id_tensors.push(TensorHeader { name, dtype: Dtype::I64, shape: vec![sequence.len()] });
        }
        let entries =
            id_tensors.iter().chain(tensors).map(|tensor| (tensor.name.as_str(), tensor.dtype, &tensor.shape[..]));
        let mut all_metadata = vec![(KIND_KEY, kind.to_owned()), (VERSION_KEY, VERSION.to_owned())];
        all_metadata.extend_from_slice(metadata);
        let mut header_and_ids = encode_header_with(&all_metadata, entries);
        header_and_ids.extend(ids.iter().flatten().flat_map(|&id| i64::from(id).to_le_bytes()));

        let mut starts = Vec::new();
        let mut bytes = header_and_ids.len() as u64;
        for tensor in tensors {
            starts.push(bytes);
            bytes += tensor.bytes();
        }
        let file = start_file(path, &header_and_ids, bytes).map_err(failed(path))?;
        Ok(Self { path: path.to_owned(), file, starts, bytes })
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

/// Creates the file with its first bytes, if the disk has space for all of it.
fn start_file(path: &Path, first_bytes: &[u8], total_bytes: u64) -> io::Result<AtomicFile> {
    let file = AtomicFile::create_beside(path)?;
    if let Some(free) = free_bytes(file.path()).filter(|&free| free < total_bytes) {
        return Err(io::Error::other(format!("it takes {total_bytes} bytes and {free} are free")));
    }
    file.file().write_all_at(first_bytes, 0)?;
    Ok(file)
}

fn failed(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| Error::Output {
        file: path.display().to_string(),
        problem: format!(
            "cannot be written: {cause}. Check the folder's permissions and free space, or pass fewer --sequences"
        ),
    }
}
