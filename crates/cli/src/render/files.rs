//! The lists of files in a summary.

use std::collections::BTreeMap;

use narrowcast_jobs::SkippedFile;

use super::{count, section};

/// `--json` has the rest.
const MOST_LISTED: usize = 40;
const LINE_WIDTH: usize = 100;

pub(super) fn copied(files: &[String]) -> Option<String> {
    section("Copied", wrap(by_folder(files)))
}

pub(super) fn skipped(files: &[SkippedFile]) -> Option<String> {
    let mut by_reason: BTreeMap<&str, Vec<String>> = BTreeMap::new();
    files.iter().for_each(|skipped| by_reason.entry(&skipped.reason).or_default().push(skipped.file.clone()));
    let lines = by_reason.into_iter().flat_map(|(reason, files)| {
        let mut names = by_folder(&files);
        if names.len() > MOST_LISTED {
            let more = names.split_off(MOST_LISTED).len();
            names.push(format!("and {more} more"));
        }
        names[0] = format!("{reason}: {}", names[0]);
        wrap(names)
    });
    section("Not copied (--include GLOB adds files)", lines)
}

/// What a replacement did, or would do, to a folder. Every file is named.
pub(super) fn replaced(
    folder: &str,
    is_done: bool,
    removed: &[String],
    renamed: &BTreeMap<String, String>,
) -> [Option<String>; 2] {
    let [removal, renaming] =
        if is_done { ["Removed from", "Renamed in"] } else { ["Would remove from", "Would rename in"] };
    [
        section(&format!("{removal} {folder}"), wrap(removed.to_vec())),
        section(&format!("{renaming} {folder}"), renamed.iter().map(|(old, new)| format!("{old} to {new}"))),
    ]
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
