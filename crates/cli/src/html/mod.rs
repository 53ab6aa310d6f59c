//! Reports as self-contained pages. Templates escape every value, and a page can load and run nothing.

mod capacity;
mod plot;
mod verify;

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{anyhow, bail};
pub use capacity::capacity;
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment};
pub use verify::verify;

const DOCTYPE: &[u8] = b"<!doctype html";

/// Where a page will go, checked before the long work.
pub struct HtmlFile(PathBuf);

impl HtmlFile {
    /// Replaces only a page, or an empty file.
    pub fn new(path: PathBuf) -> anyhow::Result<Self> {
        narrowcast_jobs::check_local(&path)?;
        let folder = path.parent().filter(|folder| *folder != "").unwrap_or(Path::new("."));
        let mut start = Vec::new();
        let writable = fs::create_dir_all(folder).and_then(|()| match path.is_file() || path.is_dir() {
            true => File::options()
                .read(true)
                .write(true)
                .open(&path)?
                .take(DOCTYPE.len() as u64)
                .read_to_end(&mut start)
                .map(drop),
            false if path.exists() => Ok(()),
            false => tempfile::tempfile_in(folder).map(drop),
        });
        writable.map_err(|cause| unwritable(&path, cause))?;
        let is_page = path.extension().is_some_and(|ending| ending == "html") || start.eq_ignore_ascii_case(DOCTYPE);
        if !start.is_empty() && !is_page {
            bail!("{}: exists, and is not an HTML page. Name another file for --html", path.display());
        }
        Ok(Self(path))
    }

    pub fn write(&self, page: &str) -> anyhow::Result<()> {
        fs::write(&self.0, page).map_err(|cause| unwritable(&self.0, cause))
    }
}

fn unwritable(path: &Path, cause: std::io::Error) -> anyhow::Error {
    anyhow!("{}: cannot be written: {cause}. Name another file for --html", path.display())
}

fn render(template: &'static str, context: serde_json::Value) -> String {
    let mut environment = Environment::new();
    environment.set_auto_escape_callback(|_| AutoEscape::Html);
    environment.add_template("page", include_str!("page.html")).expect("a valid template");
    environment.render_str(template, Serde(context)).expect("the template fits its context")
}
