//! One commit of a repository.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::cache::Cache;
use crate::client::{Client, with_retries};
use crate::download::Download;
use crate::id::{is_hex, is_relative};
use crate::{Error, RepoId, Settings};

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
    cache: Cache,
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
    pub fn open(settings: &Settings, id: RepoId) -> Result<Self, Error> {
        let (client, what) = (Client::new(settings), format!("{id} (no such folder here, so taken as a Hub id)"));
        let api = format!("{}/api/models/{}", client.endpoint, id.name);
        let revision = utf8_percent_encode(&id.revision, SEGMENT);
        let (Revision { sha: commit }, _) = get_json(&client, &what, &format!("{api}/revision/{revision}"))?;
        let not_the_hub = |name: &str| {
            Error::refused(
                &what,
                format!("the listing holds {name:?}, which the Hub would not send. Check HF_ENDPOINT"),
            )
        };
        if !is_hex(&commit, 40) {
            return Err(not_the_hub(&commit));
        }

        let mut files = BTreeMap::new();
        let mut next = Some(format!("{api}/tree/{commit}?recursive=true&expand=false"));
        for _ in 0..MAX_PAGES {
            let Some(url) = next else {
                return Ok(Self { cache: Cache::new(&settings.cache, &id), id, client, commit, files });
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
                if !is_relative(&entry.path) || !(is_hex(&hash, 40) || is_hex(&hash, 64)) {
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

    /// The file, if the cache has it at its listed size.
    pub fn cached(&self, file: &str) -> Option<PathBuf> {
        let listed = &self.files[file];
        let places = [self.cache.snapshot(&self.commit).join(file), self.cache.blob(&listed.hash)];
        places.into_iter().find(|path| path.metadata().is_ok_and(|found| found.len() == listed.size))
    }

    /// Brings a file into the cache.
    pub fn fetch(&self, file: &str, stop: &AtomicBool) -> Result<PathBuf, Error> {
        let hash = &self.files[file].hash;
        let blob = self.cache.blob(hash);
        match self.cached(file) {
            Some(path) if path != blob => return Ok(path),
            Some(_) => {}
            None => self.download(file, stop).to(&blob, &self.cache.lock(hash))?,
        }
        self.cache.publish(&self.id.revision, &self.commit, file, hash)?;
        Ok(blob)
    }

    /// Brings a file into a folder of the caller's, and leaves the cache alone.
    pub(crate) fn fetch_into(&self, folder: &Path, file: &str, stop: &AtomicBool) -> Result<PathBuf, Error> {
        let path = folder.join(&self.files[file].hash);
        self.download(file, stop).to(&path, &path.with_extension("lock"))?;
        Ok(path)
    }

    /// Up to `len` bytes from the start of a file, without downloading the rest.
    pub fn read_start(&self, file: &str, len: usize) -> Result<Vec<u8>, Error> {
        let (what, len) = (self.describe(file), self.files[file].size.min(len as u64));
        if len == 0 {
            return Ok(Vec::new());
        }
        with_retries(|| {
            let body = self.client.get(&what, &self.url(file), Some(0..len))?.into_body();
            let mut bytes = vec![0; len as usize];
            body.into_reader().read_exact(&mut bytes).map_err(|error| Error::transfer(&what, error))?;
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
