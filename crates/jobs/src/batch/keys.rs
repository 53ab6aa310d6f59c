//! The steps of a job word their errors for the command line. A batch has the same settings as keys of its file.

use narrowcast_plan::Recipe;
use regex::{Captures, Regex};

use super::job_file::GATE_KEYS;
use crate::Error;

/// The flags whose keys are named otherwise.
const RENAMED: [(&str, &str); 5] = [
    ("no_fold", "fold = false"),
    ("keep_role", "keep_roles"),
    ("adapter", "adapters"),
    ("column", "columns"),
    ("base", "base"),
];
/// The settings of a gate's text, most of which a recipe has too.
const TEXT_KEYS: [&str; 5] = ["text", "sequences", "length", "seed", "columns"];

/// For an error of the conversion.
pub(super) fn of_recipe(error: Error) -> Error {
    reword(error, false)
}

/// For an error of the verification.
pub(super) fn of_gate(error: Error) -> Error {
    reword(error, true)
}

/// The batch's own flags, such as `--overwrite`, stay.
fn reword(error: Error, is_of_gate: bool) -> Error {
    let recipe = schemars::schema_for!(Recipe);
    let flag = Regex::new(r"(?:\b([Pp])ass |(^|[ (`]))--([a-z][a-z0-9-]*)").expect("a valid pattern");
    let as_key = |found: &Captures| {
        let name = found[3].replace('-', "_");
        let renamed = RENAMED.into_iter().find(|(flag, _)| *flag == name).map(|(_, key)| key);
        let key = renamed.unwrap_or(&name);
        let before = match found.get(1).map(|letter| letter.as_str()) {
            Some("P") => "Set ",
            Some(_) => "set ",
            None => &found[2],
        };
        if GATE_KEYS.contains(&key) || (is_of_gate && TEXT_KEYS.contains(&key)) {
            format!("{before}verify.{key}")
        } else if renamed.is_some() || recipe.as_value()["properties"].get(key).is_some() {
            format!("{before}{key}")
        } else {
            found[0].to_owned()
        }
    };
    error.reworded(flag.replace_all(&error.to_string(), as_key))
}
