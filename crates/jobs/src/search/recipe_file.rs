//! Writes the recipe, with comments that say what each rule buys.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use bytesize::ByteSize;
use narrowcast_checkpoint::AtomicFile;
use narrowcast_plan::Rule;
use sha2::{Digest, Sha256};

use super::{SearchGroup, SearchOptions, SearchReport};
use crate::{Error, refuse_url};

/// So many bytes of a hash of the rest are in the first line.
const CHECKSUM_BYTES: usize = 4;
/// No recipe is larger.
const MAX_BYTES: u64 = 1 << 20;

/// Refuses to replace anything but the unedited recipe of an earlier search.
pub(super) fn check_replaceable(options: &SearchOptions) -> Result<(), Error> {
    let path = &options.output;
    check_writable(path)?;
    if options.overwrite || path.symlink_metadata().is_err() {
        return Ok(());
    }
    let mut text = String::new();
    let is_text =
        path.is_file() && File::open(path).and_then(|file| file.take(MAX_BYTES).read_to_string(&mut text)).is_ok();
    if is_text && (text.is_empty() || text.split_once('\n').is_some_and(|(first, rest)| first == first_line(rest))) {
        return Ok(());
    }
    Err(Error::output(format!(
        "{} exists, and is not a recipe as a search left it. Name another file for --out, or pass --overwrite",
        path.display()
    )))
}

/// Finds out before the long work.
pub(super) fn check_writable(path: &Path) -> Result<(), Error> {
    refuse_url(path)?;
    if path.is_dir() {
        return Err(Error::output(format!("{} is a folder. Name a file", path.display())));
    }
    AtomicFile::create_beside(path).map(drop).map_err(unwritable(path))
}

pub(super) fn unwritable(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| Error::output(format!("{}: cannot be written: {cause}. Name another file", path.display()))
}

pub(super) fn write(path: &Path, report: &SearchReport) -> Result<(), Error> {
    let no_toml =
        |problem: toml::ser::Error| Error::options(format!("the recipe cannot be written as TOML: {problem}"));
    let mut settings = toml::Table::try_from(&report.recipe).map_err(no_toml)?;
    settings.retain(|key, value| key != "rules" && value.as_array().is_none_or(|list| !list.is_empty()));
    let mut text = format!("{}\nversion = 1\n{settings}", introduction(report));
    for rule in &report.recipe.rules {
        text += &format!("\n# {}\n[[rule]]\n{}", effect_of(rule, report), toml::to_string(rule).map_err(no_toml)?);
    }
    AtomicFile::write(path, format!("{}\n{text}", first_line(&text)).as_bytes()).map_err(unwritable(path))
}

fn first_line(rest: &str) -> String {
    format!(
        "# Written by `narrowcast search`, with the checksum {}.",
        hex::encode(&Sha256::digest(rest)[..CHECKSUM_BYTES])
    )
}

/// The user's names are quoted, so that none can end a comment.
fn introduction(report: &SearchReport) -> String {
    let SearchReport { source, weight_bytes, predicted_kl, text, .. } = report;
    let mut lines = vec![
        format!("Source: {source:?}"),
        format!("Size: {} ({weight_bytes} bytes of weights)", ByteSize(*weight_bytes).display().si()),
        format!("Predicted mean KL: {predicted_kl:.4}, on {:?}, for the weights alone under plain rounding", text.name),
    ];
    if let Some(setup) = &report.setup {
        lines.push(format!("On {} x {:?}, the cache holds {:.1} requests.", setup.gpus, setup.gpu, setup.requests));
    }
    lines.push("Converting with --method gptq or --calibration loses less at the same size.".to_owned());
    lines.iter().map(|line| format!("# {line}\n")).collect()
}

fn effect_of(rule: &Rule, report: &SearchReport) -> String {
    let is_selected = |group: &&SearchGroup| group.roles == rule.roles && group.chosen.scheme == rule.scheme;
    let groups = || report.groups.iter().filter(is_selected);
    let bytes = ByteSize(groups().map(|group| group.chosen.bytes).sum()).display().si();
    if groups().all(|group| group.tokens == 0) {
        return format!("{bytes}, which were not measured.");
    }
    let kl: f64 = groups().map(|group| group.chosen.kl).sum();
    let least_kl: f64 = groups().map(|group| group.schemes[0].kl).sum();
    if groups().all(|group| group.schemes[0].scheme == rule.scheme) {
        return format!("{bytes}, which add {kl:.4} to the KL.");
    }
    format!("{bytes}, which add {kl:.4} to the KL. In their smallest scheme they would add {least_kl:.4}.")
}
