//! Asks the Hub's API which commit a revision names, and which files that commit has.

use std::collections::BTreeMap;

use percent_encoding::utf8_percent_encode;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use ureq::http::HeaderMap;

use crate::client::{Client, ESCAPED_IN_SEGMENT, with_retries};
use crate::hash::is_commit_hash;
use crate::tree::{Tree, TreeEntry};
use crate::{Error, RepoId, RepoKind};

// These two limits keep a faulty server from sending without end.
const MAX_PAGE_BYTES: u64 = 64 << 20;
const MAX_PAGES: usize = 1000;

/// A commit and its files. Every name and hash has been checked, since they become paths in the cache.
pub(crate) struct RepoListing {
    pub commit: String,
    pub tree: Tree,
}

/// One answer of the API.
struct Page<T> {
    document: T,
    next_url: Option<String>,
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
    #[serde(rename = "xetHash")]
    xet_hash: Option<String>,
}

#[derive(Deserialize)]
struct Lfs {
    oid: String,
}

impl RepoListing {
    pub fn fetch(client: &Client, id: &RepoId) -> Result<Self, Error> {
        let what = match id.kind {
            RepoKind::Model => format!("{id} (no such folder here, so taken as a Hub id)"),
            RepoKind::Dataset => format!("{id} (no such file here, so taken as a dataset on the Hub)"),
        };
        let api = format!("{}/api/{}/{}", client.endpoint, id.kind.plural(), id.name);
        let revision = utf8_percent_encode(&id.revision, ESCAPED_IN_SEGMENT);
        let page: Page<Revision> = get_page(client, &what, &format!("{api}/revision/{revision}"))?;
        let commit = page.document.sha;
        if !is_commit_hash(&commit) {
            return Err(not_the_hub(&what, &commit));
        }
        let tree = list_files(client, &what, format!("{api}/tree/{commit}?recursive=true&expand=false"))?;
        Ok(Self { commit, tree })
    }
}

fn list_files(client: &Client, what: &str, first_url: String) -> Result<Tree, Error> {
    let mut files = BTreeMap::new();
    let mut next_url = Some(first_url);
    for _ in 0..MAX_PAGES {
        let Some(url) = next_url else { return Ok(Tree::new(files)) };
        // A mirror passes on the Hub's own links. The token goes to the endpoint alone.
        let path_start = ["/api/models/", "/api/datasets/"].into_iter().find_map(|start| url.find(start));
        let path_start = path_start.ok_or_else(|| not_the_hub(what, &url))?;
        let page: Page<Vec<Entry>> = get_page(client, what, &format!("{}{}", client.endpoint, &url[path_start..]))?;
        next_url = page.next_url;
        for entry in page.document.into_iter().filter(|entry| entry.r#type == "file") {
            let file = TreeEntry {
                size: entry.size,
                blob_id: entry.oid,
                lfs_size: entry.lfs.as_ref().map(|_| entry.size),
                lfs_sha256: entry.lfs.map(|lfs| lfs.oid),
                xet_hash: entry.xet_hash,
            };
            if file.hash().starts_with('*') {
                return Err(Error::refused(what, "is gated. Accept its terms on the Hub and set HF_TOKEN"));
            }
            if !file.is_safe(&entry.path) {
                return Err(not_the_hub(what, &entry.path));
            }
            files.insert(entry.path, file);
        }
    }
    Err(Error::refused(what, format!("the listing is over the limit of {MAX_PAGES} pages")))
}

fn not_the_hub(what: &str, found: &str) -> Error {
    Error::refused(what, format!("the listing holds {found:?}, which the Hub would not send. Check HF_ENDPOINT"))
}

fn get_page<T: DeserializeOwned>(client: &Client, what: &str, url: &str) -> Result<Page<T>, Error> {
    let unreadable = |error| Error::refused(what, format!("the listing is unreadable: {error}. Check HF_ENDPOINT"));
    with_retries(|| {
        let (head, body) = client.get(what, url, None)?.into_parts();
        let limited_body = body.into_with_config().limit(MAX_PAGE_BYTES);
        let bytes = limited_body.read_to_vec().map_err(|error| Error::transfer(what, error))?;
        let document = serde_json::from_slice(&bytes).map_err(unreadable)?;
        Ok(Page { document, next_url: next_page_url(&head.headers) })
    })
}

/// Reads a header such as `Link: <url>; rel="next"`.
fn next_page_url(headers: &HeaderMap) -> Option<String> {
    let links = headers.get("link")?.to_str().ok()?;
    let next = links.split(',').find(|link| link.contains("rel=\"next\""))?;
    let (_, rest) = next.split_once('<')?;
    let (url, _) = rest.split_once('>')?;
    Some(url.to_owned())
}
