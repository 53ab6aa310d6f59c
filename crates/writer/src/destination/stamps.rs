//! Notices if a candidate's files change after a job has written or verified them.

use std::collections::{BTreeMap, BTreeSet};

use narrowcast_checkpoint::Stamp;
use rayon::prelude::*;

use crate::folder::Folder;
use crate::{Error, FileRecord};

/// Each file's stamp. Locks keep other runs away from a candidate, but not other programs, and not on every file system.
#[derive(Default)]
pub(super) struct FileStamps(BTreeMap<String, Stamp>);

impl FileStamps {
    /// Stamps files that were checked a moment ago.
    pub fn without_hashing<'a>(folder: &Folder, names: impl IntoIterator<Item = &'a str>) -> Result<Self, Error> {
        let mut stamps = BTreeMap::new();
        for name in names {
            let stamp = folder.stamp(name).ok_or_else(|| changed(folder, name))?;
            stamps.insert(name.to_owned(), stamp);
        }
        Ok(Self(stamps))
    }

    /// Checks files against their hashes, and keeps their stamps.
    pub fn add(&mut self, folder: &Folder, files: &[FileRecord]) -> Result<(), Error> {
        let stamped = |file: &FileRecord| {
            let stamp = folder.stamp_if_sound(file).ok_or_else(|| changed(folder, &file.name))?;
            stamp.wait_until_distinct();
            Ok((file.name.clone(), stamp))
        };
        self.0.extend(files.par_iter().map(stamped).collect::<Result<Vec<_>, Error>>()?);
        Ok(())
    }

    pub fn names(&self) -> BTreeSet<String> {
        self.0.keys().cloned().collect()
    }

    /// Fails if a file has changed, or if a loader would read another.
    pub fn check(&self, folder: &Folder) -> Result<(), Error> {
        self.check_by(folder, |stamp| stamp)
    }

    /// [`Self::check`], in the folder that the files have been moved or linked to.
    pub fn check_moved(&self, folder: &Folder) -> Result<(), Error> {
        self.check_by(folder, Stamp::apart_from_links)
    }

    /// `compared` gives the part of a stamp that counts.
    fn check_by(&self, folder: &Folder, compared: fn(Stamp) -> Stamp) -> Result<(), Error> {
        let loader_files = folder.loader_files()?;
        for (name, &stamp) in &self.0 {
            if folder.stamp(name).map(compared) != Some(compared(stamp)) {
                return Err(changed(folder, name));
            }
        }
        match loader_files.iter().find(|name| !self.0.contains_key(*name)) {
            Some(stray) => Err(changed(folder, stray)),
            None => Ok(()),
        }
    }
}

fn changed(folder: &Folder, name: &str) -> Error {
    let problem = "is not as this job wrote it. Run the command again, with nothing else writing there";
    Error::folder(&folder.path.join(name), problem)
}
