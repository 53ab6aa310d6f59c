//! The file that `--html` names.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use narrowcast_jobs::{Error, ErrorKind};

const DOCTYPE: &[u8] = b"<!doctype html";

/// Where a page will go, checked before the long work.
pub struct HtmlFile(PathBuf);

impl HtmlFile {
    /// Replaces only a page, or an empty file.
    pub fn new(path: PathBuf) -> Result<Self, Error> {
        narrowcast_jobs::check_local(&path)?;
        let start = probe(&path).map_err(|cause| unwritable(&path, cause))?;
        let is_page = path.extension().is_some_and(|ending| ending == "html") || start.eq_ignore_ascii_case(DOCTYPE);
        if !start.is_empty() && !is_page {
            return Err(refusal(&path, "exists, and is not an HTML page"));
        }
        Ok(Self(path))
    }

    pub fn write(&self, page: &str) -> Result<(), Error> {
        fs::write(&self.0, page).map_err(|cause| unwritable(&self.0, cause))
    }
}

/// Fails unless `path` can be written. Gives the first bytes of any file that is there, as many as a doctype has.
fn probe(path: &Path) -> io::Result<Vec<u8>> {
    let folder = path.parent().filter(|folder| *folder != "").unwrap_or(Path::new("."));
    fs::create_dir_all(folder)?;
    let mut start = Vec::new();
    // A folder is opened for its error. A device or a pipe is not opened at all.
    if path.is_file() || path.is_dir() {
        let file = File::options().read(true).write(true).open(path)?;
        file.take(DOCTYPE.len() as u64).read_to_end(&mut start)?;
    } else if !path.exists() {
        tempfile::tempfile_in(folder)?;
    }
    Ok(start)
}

fn unwritable(path: &Path, cause: io::Error) -> Error {
    refusal(path, &format!("cannot be written: {cause}"))
}

fn refusal(path: &Path, problem: &str) -> Error {
    Error::new(ErrorKind::Output, format!("{}: {problem}. Name another file for --html", path.display()))
}
