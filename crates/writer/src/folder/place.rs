//! Checks on where the output goes, which need not exist yet.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use bytesize::ByteSize;

use crate::Error;

/// The absolute path, with the links in its existing part followed.
pub(crate) fn resolve(path: &Path) -> Result<PathBuf, Error> {
    let mut resolved = PathBuf::new();
    for part in std::path::absolute(path).map_err(Error::writing(path))?.components() {
        if part == Component::ParentDir {
            resolved.pop();
        } else {
            resolved.push(part);
            resolved = resolved.canonicalize().unwrap_or(resolved);
        }
    }
    Ok(resolved)
}

/// Refuses an output folder that lies within any of the source's `paths`, or holds one.
pub fn check_apart(output: &Path, paths: impl IntoIterator<Item = PathBuf>) -> Result<(), Error> {
    let resolved = resolve(output)?;
    for path in paths {
        let source = resolve(&path)?;
        if source.starts_with(&resolved) || resolved.starts_with(&source) {
            let problem = format!(
                "overlaps the source ({}), which is never written to. Choose a folder apart from it",
                path.display()
            );
            return Err(Error::folder(output, problem));
        }
    }
    Ok(())
}

/// What a conversion will write, added up for each file system.
#[derive(Debug, Default)]
pub struct Space(BTreeMap<u64, (PathBuf, u64)>);

impl Space {
    /// Counts bytes that will be written under `path`.
    pub fn add(&mut self, path: &Path, bytes: u64) -> Result<(), Error> {
        let resolved = resolve(path)?;
        if let Some((existing, found)) = resolved.ancestors().find_map(|path| Some((path, path.metadata().ok()?))) {
            self.0.entry(found.dev()).or_insert((existing.to_owned(), 0)).1 += bytes;
        }
        Ok(())
    }

    /// Fails if a file system has too little room. One that reports no size, as object stores do, passes.
    pub fn check(&self, advice: &str) -> Result<(), Error> {
        for (path, needed) in self.0.values() {
            let sized = rustix::fs::statvfs(path).ok().filter(|disk| disk.f_blocks > 0);
            let free = sized.map_or(u64::MAX, |disk| disk.f_bavail.saturating_mul(disk.f_frsize));
            if free < *needed {
                let [free, needed] = [free, *needed].map(|bytes| ByteSize(bytes).display().si());
                return Err(Error::folder(
                    path,
                    format!("has {free} of free space, and this needs {needed}. {advice}"),
                ));
            }
        }
        Ok(())
    }
}
