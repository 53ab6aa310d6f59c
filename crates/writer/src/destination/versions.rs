//! The files of a candidate, held to the versions that a job wrote or judged.

use std::collections::{BTreeMap, BTreeSet};

use narrowcast_checkpoint::Stamp;
use rayon::prelude::*;

use crate::folder::Folder;
use crate::{Error, FileRecord};

/// Each file's stamp. Locks keep other runs away from a candidate, but not other programs, and not on every file system.
#[derive(Default)]
pub(super) struct Versions(BTreeMap<String, Stamp>);

impl Versions {
    /// Of files that were checked a moment ago.
    pub fn as_they_are<'a>(folder: &Folder, names: impl IntoIterator<Item = &'a str>) -> Result<Self, Error> {
        let stamped = |name: &str| Ok((name.to_owned(), folder.stamp(name).ok_or_else(|| changed(folder, name))?));
        Ok(Self(names.into_iter().map(stamped).collect::<Result<_, Error>>()?))
    }

    /// Hashes files, and holds them from now on.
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

    fn check_by(&self, folder: &Folder, essence: fn(Stamp) -> Stamp) -> Result<(), Error> {
        let differs = |(name, stamp): &(&String, &Stamp)| folder.stamp(name).map(essence) != Some(essence(**stamp));
        let other = folder.loader_files()?.into_iter().find(|name| !self.0.contains_key(name));
        let name = self.0.iter().find(differs).map(|(name, _)| name).or(other.as_ref());
        name.map_or(Ok(()), |name| Err(changed(folder, name)))
    }
}

fn changed(folder: &Folder, name: &str) -> Error {
    let problem = "is not as this job wrote it. Run the command again, with nothing else writing there";
    Error::folder(&folder.path.join(name), problem)
}
