//! One commit of a repository.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::cache::HubCache;
use crate::client::{Client, with_retries};
use crate::download::Download;
use crate::hash::SHA1_DIGITS;
use crate::id::{is_file_hash, is_hex, is_relative};
use crate::{Error, HubSettings, RepoId, UNPOISONED, Verified};

const MAX_LISTING_BYTES: u64 = 64 << 20;
const MAX_PAGES: usize = 1000;
const SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
const PATH: &AsciiSet = &SEGMENT.remove(b'/');

/// A file as the Hub lists it.
#[derive(Clone, Debug)]
pub struct RemoteFile {
    /// In bytes.
    pub size: u64,
    /// In hex: the SHA-256 of a large file, or git's SHA-1 of a small one.
    pub hash: String,
}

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

#[derive(Deserialize)]
struct Revision {
    sha: String,
}

#[derive(Deserialize)]
struct Entry {
    r#type: String,
    path: String,
    #[serde(default)]
    size: u64,
    oid: String,
    lfs: Option<Lfs>,
}

#[derive(Deserialize)]
struct Lfs {
    oid: String,
}

impl Repo {
    /// Resolves the revision and lists the files.
    pub fn open(settings: &HubSettings, id: RepoId) -> Result<Self, Error> {
        let client = Client::new(settings);
        let what = format!("{id} (no such folder here, so taken as a Hub id)");
        let api = format!("{}/api/models/{}", client.endpoint, id.name);
        let revision = utf8_percent_encode(&id.revision, SEGMENT);
        let (Revision { sha: commit }, _) = get_json(&client, &what, &format!("{api}/revision/{revision}"))?;
        let not_the_hub = |name: &str| {
            Error::refused(
                &what,
                format!("the listing holds {name:?}, which the Hub would not send. Check HF_ENDPOINT"),
            )
        };
        if !is_hex(&commit, SHA1_DIGITS) {
            return Err(not_the_hub(&commit));
        }

        let mut files = BTreeMap::new();
        let mut next = Some(format!("{api}/tree/{commit}?recursive=true&expand=false"));
        for _ in 0..MAX_PAGES {
            let Some(url) = next else {
                let cache = HubCache::new(&settings.cache, &id);
                return Ok(Self { cache, damaged: Mutex::default(), id, client, commit, files });
            };
            // A mirror passes on the Hub's own links. The token goes to the endpoint alone.
            let path = url.find("/api/models/").ok_or_else(|| not_the_hub(&url))?;
            let entries: Vec<Entry>;
            (entries, next) = get_json(&client, &what, &format!("{}{}", client.endpoint, &url[path..]))?;
            for entry in entries.into_iter().filter(|entry| entry.r#type == "file") {
                let hash = entry.lfs.map_or(entry.oid, |lfs| lfs.oid);
                if hash.starts_with('*') {
                    return Err(Error::refused(&what, "is gated. Accept its terms on the Hub and set HF_TOKEN"));
                }
                if !is_relative(&entry.path) || !is_file_hash(&hash) {
                    return Err(not_the_hub(&entry.path));
                }
                files.insert(entry.path, RemoteFile { size: entry.size, hash });
            }
        }
        Err(Error::refused(&what, format!("the listing is over the limit of {MAX_PAGES} pages")))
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
        let mut sound = None;
        if let Some(path) = self.cached(file) {
            sound = listed.verify(&path).ok().flatten();
            if sound.is_none() {
                self.damaged.lock().expect(UNPOISONED).insert(file.to_owned());
            }
        }
        let verified = match (sound, private_folder) {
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
            let unwanted = if response.status() == 200 { range.start } else { 0 };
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
        format!("{}/{}/resolve/{}/{}", self.client.endpoint, self.id.name, self.commit, utf8_percent_encode(file, PATH))
    }
}

/// A document, and the address of its next page.
fn get_json<T: DeserializeOwned>(client: &Client, what: &str, url: &str) -> Result<(T, Option<String>), Error> {
    with_retries(|| {
        let (head, body) = client.get(what, url, None)?.into_parts();
        let links = head.headers.get("link").and_then(|links| links.to_str().ok()).unwrap_or_default();
        let next = links.split(',').find(|link| link.contains("rel=\"next\""));
        let next = next.and_then(|link| Some(link.split_once('<')?.1.split_once('>')?.0.to_owned()));
        let bytes = body.into_with_config().limit(MAX_LISTING_BYTES).read_to_vec();
        let document = serde_json::from_slice(&bytes.map_err(|error| Error::transfer(what, error))?);
        let unreadable = |error| Error::refused(what, format!("the listing is unreadable: {error}. Check HF_ENDPOINT"));
        Ok((document.map_err(unreadable)?, next))
    })
}
