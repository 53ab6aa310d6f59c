//! The lists of files in a summary.

use std::collections::BTreeMap;
use std::path::Path;

use narrowcast_jobs::SkippedFile;

use super::text::{count, section};

/// The most skipped files that are named for one reason. `--json` has them all.
const MOST_LISTED: usize = 40;
/// The width at which a list of names wraps.
const LINE_WIDTH: usize = 100;

pub(super) fn copied(files: &[String]) -> Option<String> {
    section("Copied", wrap(by_folder(files)))
}

pub(super) fn skipped(files: &[SkippedFile]) -> Option<String> {
    let mut by_reason: BTreeMap<&str, Vec<String>> = BTreeMap::new();
    for skipped in files {
        by_reason.entry(&skipped.reason).or_default().push(skipped.file.clone());
    }
    let mut lines = Vec::new();
    for (reason, files) in by_reason {
        let mut names = by_folder(&files);
        if names.len() > MOST_LISTED {
            let more = names.split_off(MOST_LISTED).len();
            names.push(format!("and {more} more"));
        }
        names[0] = format!("{reason}: {}", names[0]);
        lines.extend(wrap(names));
    }
    section("Not copied (--include GLOB adds files)", lines)
}

/// The files that replacing a checkpoint removed, or in a dry run would remove. Every one is named.
pub(super) fn removed(folder: &str, is_done: bool, files: &[String]) -> Option<String> {
    let action = if is_done { "Removed from" } else { "Would remove from" };
    section(&format!("{action} {folder}"), wrap(files.to_vec()))
}

/// The same for the files that it renamed.
pub(super) fn renamed(folder: &str, is_done: bool, new_names: &BTreeMap<String, String>) -> Option<String> {
    let action = if is_done { "Renamed in" } else { "Would rename in" };
    section(&format!("{action} {folder}"), new_names.iter().map(|(old, new)| format!("{old} to {new}")))
}

/// A folder with several of the files stands for them.
fn by_folder(files: &[String]) -> Vec<String> {
    let mut groups: BTreeMap<&str, Vec<&String>> = BTreeMap::new();
    for file in files {
        groups.entry(file.split('/').next().unwrap_or(file)).or_default().push(file);
    }
    let name = |(folder, files): (&str, Vec<&String>)| match files[..] {
        [only] => only.clone(),
        _ => format!("{folder}/ ({})", count(files.len() as u64, "file")),
    };
    groups.into_iter().map(name).collect()
}

fn wrap(names: Vec<String>) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for name in names {
        match lines.last_mut() {
            Some(line) if line.len() + name.len() < LINE_WIDTH => *line += &format!(", {name}"),
            Some(line) => {
                line.push(',');
                lines.push(format!("  {name}"));
            }
            None => lines.push(name),
        }
    }
    lines
}

/// The commands that put some folders on the Hub, each in a private repository of its name.
pub fn upload<'a>(folders: impl IntoIterator<Item = &'a String>) -> Option<String> {
    let command = |folder: &String| {
        let name = Path::new(folder).file_name().unwrap_or_default().to_string_lossy();
        let words = name.split(|symbol: char| !symbol.is_ascii_alphanumeric() && !"._".contains(symbol));
        let repository = Vec::from_iter(words.filter(|word| !word.is_empty())).join("-");
        let repository = Some(repository.trim_matches('.')).filter(|name| !name.is_empty()).unwrap_or("model");
        // The leading dot keeps a name from being read as a flag.
        let path = if folder.starts_with('-') { format!("./{folder}") } else { folder.clone() };
        Some(format!("hf upload {repository} {} --private", shlex::try_quote(&path).ok()?))
    };
    section("Upload it", folders.into_iter().filter_map(command))
}
