//! Checks on where the output goes, which need not exist yet.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use bytesize::ByteSize;
use narrowcast_checkpoint::free_bytes;

use crate::Error;

/// The absolute path, with the links in its existing part followed.
pub(crate) fn resolve(path: &Path) -> Result<PathBuf, Error> {
    let mut resolved = PathBuf::new();
    for component in std::path::absolute(path).map_err(Error::writing(path))?.components() {
        if component == Component::ParentDir {
            resolved.pop();
        } else {
            resolved.push(component);
            resolved = resolved.canonicalize().unwrap_or(resolved);
        }
    }
    Ok(resolved)
}

/// Refuses an output folder that lies within any of the source's `paths`, or holds one.
pub fn check_apart(output: &Path, paths: impl IntoIterator<Item = PathBuf>) -> Result<(), Error> {
    Sources::new(paths)?.check_apart(output)
}

/// The paths that a job reads, resolved once, so that any number of outputs can be held against them.
pub struct Sources(BTreeMap<PathBuf, PathBuf>);

impl Sources {
    /// Follows their links.
    pub fn new(paths: impl IntoIterator<Item = PathBuf>) -> Result<Self, Error> {
        paths.into_iter().map(|path| Ok((resolve(&path)?, path))).collect::<Result<_, _>>().map(Self)
    }

    /// See [`check_apart`].
    pub fn check_apart(&self, output: &Path) -> Result<(), Error> {
        let resolved = resolve(output)?;
        let around = resolved.ancestors().find_map(|folder| self.0.get(folder));
        // What lies in a folder sorts right after it.
        let inside = self.0.range(resolved.clone()..).next().filter(|(source, _)| source.starts_with(&resolved));
        let Some(path) = around.or(inside.map(|(_, path)| path)) else { return Ok(()) };
        let problem = format!(
            "overlaps the source ({}), which is never written to. Choose a folder apart from it",
            path.display()
        );
        Err(Error::folder(output, problem))
    }
}

/// What a conversion will write, added up for each file system.
#[derive(Debug, Default)]
pub struct Space {
    by_device: BTreeMap<u64, Demand>,
}

/// What will be written to one file system.
#[derive(Debug)]
struct Demand {
    /// A path on it that exists.
    path: PathBuf,
    bytes: u64,
}

impl Space {
    /// Counts bytes that will be written under `path`.
    pub fn add(&mut self, path: &Path, bytes: u64) -> Result<(), Error> {
        let resolved = resolve(path)?;
        for ancestor in resolved.ancestors() {
            if let Ok(metadata) = ancestor.metadata() {
                let demand =
                    self.by_device.entry(metadata.dev()).or_insert(Demand { path: ancestor.to_owned(), bytes: 0 });
                demand.bytes += bytes;
                break;
            }
        }
        Ok(())
    }

    /// Fails if a file system has too little free space. One that reports no size, as object stores do, passes.
    pub fn check(&self, advice: &str) -> Result<(), Error> {
        for Demand { path, bytes } in self.by_device.values() {
            let Some(free_bytes) = free_bytes(path) else { continue };
            if free_bytes < *bytes {
                let free = ByteSize(free_bytes).display().si();
                let needed = ByteSize(*bytes).display().si();
                let problem = format!("has {free} of free space, and this needs {needed}. {advice}");
                return Err(Error::Full { path: path.clone(), problem });
            }
        }
        Ok(())
    }
}
