//! One commit of a repository.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;

use percent_encoding::{AsciiSet, utf8_percent_encode};
use ureq::http::StatusCode;

use crate::cache::HubCache;
use crate::client::{Client, ESCAPED_IN_SEGMENT, with_retries};
use crate::download::Download;
use crate::listing::RepoListing;
use crate::tree::Tree;
use crate::{Error, HubSettings, RemoteFile, RepoId, UNPOISONED, Verified};

const ESCAPED_IN_PATH: &AsciiSet = &ESCAPED_IN_SEGMENT.remove(b'/');

/// A repository, pinned to the commit that its revision named when it was opened.
pub struct Repo {
    id: RepoId,
    client: Client,
    cache: HubCache,
    damaged: Mutex<BTreeSet<String>>,
    /// The commit.
    pub commit: String,
    /// Its files.
    pub files: BTreeMap<String, RemoteFile>,
}

impl Repo {
    /// Resolves the revision and lists the files.
    pub fn open(settings: &HubSettings, id: RepoId) -> Result<Self, Error> {
        let client = Client::new(settings);
        let RepoListing { commit, tree } = RepoListing::fetch(&client, &id)?;
        let cache = HubCache::new(&settings.cache, &id);
        tree.save(&cache.tree(&commit));
        Ok(Self { id, client, cache, damaged: Mutex::default(), commit, files: tree.files() })
    }

    /// The repository as the cache last saw it, if that kept its listing. A file that the cache lacks is still asked for.
    pub fn last_seen(settings: &HubSettings, id: RepoId) -> Option<Self> {
        let cache = HubCache::new(&settings.cache, &id);
        let commit = cache.commit_of(&id.revision)?;
        let files = Tree::load(&cache.tree(&commit))?.files();
        Some(Self { id, client: Client::new(settings), cache, damaged: Mutex::default(), commit, files })
    }

    /// `org/name@commit`.
    pub fn pinned_name(&self) -> String {
        format!("{}@{}", self.id.name, self.commit)
    }

    /// The file, if the cache has one of its listed size. Its content is not checked.
    pub fn cached(&self, file: &str) -> Option<PathBuf> {
        let listed = &self.files[file];
        let places = [self.cache.snapshot(&self.commit).join(file), self.cache.blob(&listed.hash)];
        places.into_iter().find(|path| path.metadata().is_ok_and(|found| found.len() == listed.size))
    }

    /// The files that were damaged in the cache, and so were downloaded again.
    pub fn damaged(&self) -> BTreeSet<String> {
        self.damaged.lock().expect(UNPOISONED).clone()
    }

    /// Gives the cache's copy of a file if that has the listed hash. Otherwise downloads it: into `private_folder`,
    /// which leaves the cache alone, or else into the cache.
    pub(crate) fn fetch(
        &self,
        file: &str,
        private_folder: Option<&Path>,
        stop: &AtomicBool,
    ) -> Result<Verified, Error> {
        let listed = &self.files[file];
        let blob = self.cache.blob(&listed.hash);
        let verified = match (self.verify_cached(file), private_folder) {
            // The snapshot already shows it, so there is nothing to publish.
            (Some(verified), _) if verified.path != blob => return Ok(verified),
            (Some(verified), _) => verified,
            (None, Some(folder)) => {
                let path = folder.join(&listed.hash);
                return self.download(file, stop).to(&path, &path.with_extension("lock"));
            }
            (None, None) => self.download(file, stop).to(&blob, &self.cache.lock(&listed.hash))?,
        };
        self.cache.publish(&self.id.revision, &self.commit, file, &listed.hash)?;
        Ok(verified)
    }

    /// Hashes the cache's copy of a file, if there is one, and records a mismatch.
    fn verify_cached(&self, file: &str) -> Option<Verified> {
        let path = self.cached(file)?;
        let verified = self.files[file].verify(&path).ok().flatten();
        if verified.is_none() {
            self.damaged.lock().expect(UNPOISONED).insert(file.to_owned());
        }
        verified
    }

    /// Some bytes of a file, or as many of them as it has, without downloading the rest.
    pub fn read_range(&self, file: &str, range: Range<u64>) -> Result<Vec<u8>, Error> {
        let what = self.describe(file);
        let range = range.start..range.end.min(self.files[file].size);
        if range.is_empty() {
            return Ok(Vec::new());
        }
        with_retries(|| {
            let response = self.client.get(&what, &self.url(file), Some(range.clone()))?;
            // A server that ignores the range sends the whole file.
            let unwanted = if response.status() == StatusCode::OK { range.start } else { 0 };
            let mut body = response.into_body().into_reader();
            let mut bytes = vec![0; (range.end - range.start) as usize];
            io::copy(&mut body.by_ref().take(unwanted), &mut io::sink())
                .and_then(|_| body.read_exact(&mut bytes))
                .map_err(|error| Error::transfer(&what, error))?;
            Ok(bytes)
        })
    }

    fn download<'a>(&'a self, file: &str, stop: &'a AtomicBool) -> Download<'a> {
        Download {
            client: &self.client,
            what: self.describe(file),
            url: self.url(file),
            listed: &self.files[file],
            stop,
        }
    }

    fn describe(&self, file: &str) -> String {
        format!("{}/{file}", self.id.name)
    }

    fn url(&self, file: &str) -> String {
        let path = utf8_percent_encode(file, ESCAPED_IN_PATH);
        let prefix = self.id.kind.url_prefix();
        format!("{}/{prefix}{}/resolve/{}/{path}", self.client.endpoint, self.id.name, self.commit)
    }
}
