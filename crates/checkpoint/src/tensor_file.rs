//! A safetensors file that is no part of a checkpoint.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::{Error, Store, Tensor, header};

/// An open file whose header has been validated.
pub struct TensorFile {
    /// Where it is.
    pub path: PathBuf,
    /// Its tensors, by name.
    pub tensors: BTreeMap<String, Tensor>,
    metadata: Value,
    file: File,
}

impl TensorFile {
    /// Reads the header.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let file = File::open(path).map_err(Error::reading(path))?;
        let name = path.display().to_string();
        let size = file.metadata().map_err(Error::reading(path))?.len();
        let store = SingleFileStore { path, file: &file, files: BTreeMap::from([(name.clone(), size)]) };
        let header = header::read_with_metadata(&store, &name, 0)?;
        let mut tensors = BTreeMap::new();
        for tensor in header.tensors {
            if let Some(repeated) = tensors.insert(tensor.name.clone(), tensor) {
                return Err(Error::invalid(name, format!("repeats tensor {}. Save it again", repeated.name)));
            }
        }
        Ok(Self { path: path.to_owned(), tensors, metadata: header.metadata, file })
    }

    /// An entry of `__metadata__`.
    pub fn metadata(&self, key: &str) -> Option<&str> {
        self.metadata[key].as_str()
    }

    /// `len` bytes of a tensor, from byte `start` on.
    pub fn read(&self, tensor: &Tensor, start: usize, len: usize) -> Result<Vec<u8>, Error> {
        let mut bytes = vec![0; len];
        let offset = tensor.span.slice(start..start + len).offset;
        self.file.read_exact_at(&mut bytes, offset).map_err(Error::reading(&self.path))?;
        Ok(bytes)
    }

    /// A fault in the file's content.
    pub fn fault(&self, problem: impl Into<String>) -> Error {
        Error::invalid(self.path.display().to_string(), problem)
    }
}

/// The store of one file, which goes by its path.
struct SingleFileStore<'a> {
    path: &'a Path,
    file: &'a File,
    files: BTreeMap<String, u64>,
}

impl Store for SingleFileStore<'_> {
    fn name(&self) -> &str {
        ""
    }

    fn files(&self) -> &BTreeMap<String, u64> {
        &self.files
    }

    fn open(&self, _: &str) -> Result<File, Error> {
        self.file.try_clone().map_err(Error::reading(self.path))
    }

    fn describe(&self, file: &str) -> String {
        file.to_owned()
    }
}
