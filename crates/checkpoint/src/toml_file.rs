//! The TOML files that users write.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use bytesize::ByteSize;
use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer};

const VERSION: i64 = 1;
const MAX_BYTES: u64 = 1 << 20;

/// Reads a file that may have a `version`. `kind` says in a message what it should be.
pub fn read<T: DeserializeOwned>(path: &Path, kind: &str) -> Result<T, String> {
    let fault = |problem: String| format!("{}: {problem}", path.display());
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|cause| fault(format!("cannot be read: {cause}. Check the path")))?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(fault(format!("is over the limit of {MAX_BYTES} bytes. Pass a TOML {kind}")));
    }
    let (text, _, _) = encoding_rs::UTF_8.decode(&bytes);
    parse(&text, kind).map_err(fault)
}

/// [`read`], for text.
pub fn parse<T: DeserializeOwned>(text: &str, kind: &str) -> Result<T, String> {
    let invalid = |mut error: toml::de::Error| {
        error.set_input(Some(text));
        format!("is not a valid {kind}. {}", error.to_string().trim_end())
    };
    let mut table = toml::de::DeTable::parse(text).map_err(invalid)?;
    if let Some(version) = table.get_mut().remove("version") {
        let written = &text[version.span()];
        if written.trim_matches(['"', '\'']).parse() != Ok(VERSION as f64) {
            return Err(format!("has version {written}, and this release reads version {VERSION}. Upgrade narrowcast"));
        }
    }
    T::deserialize(toml::de::Deserializer::from(table)).map_err(invalid)
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a whole number")]
enum TextOrNumber {
    Text(String),
    Number(i64),
}

impl TextOrNumber {
    fn into_text(self) -> String {
        match self {
            Self::Text(text) => text,
            Self::Number(number) => number.to_string(),
        }
    }
}

/// A list of strings, for which one value may stand.
pub fn one_or_many<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a string, a whole number, or a list of them")]
    enum OneOrMany {
        One(TextOrNumber),
        Many(Vec<TextOrNumber>),
    }
    Ok(match OneOrMany::deserialize(deserializer)? {
        OneOrMany::One(one) => vec![one.into_text()],
        OneOrMany::Many(many) => many.into_iter().map(TextOrNumber::into_text).collect(),
    })
}

/// [`one_or_many`], for paths.
pub fn paths<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<PathBuf>, D::Error> {
    Ok(one_or_many(deserializer)?.into_iter().map(PathBuf::from).collect())
}

/// [`one_or_many`], where an absent list means all, so that an empty one would be misread.
pub fn at_least_one<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    let list = one_or_many(deserializer)?;
    if list.is_empty() {
        Err(D::Error::custom("an empty list selects nothing. Leave the key out to select all"))
    } else {
        Ok(list)
    }
}

/// Resolves a path that is written in `file`: relative to that file's folder, or with `~` to the user's home.
pub fn resolve_path(file: &Path, path: &Path) -> PathBuf {
    let resolved = match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => file.with_file_name("").join(path),
    };
    // Collecting the components drops any inner `.` and a trailing slash.
    resolved.components().collect()
}

/// [`resolve_path`] for a model, which stays as it is if it may be a Hub id and no such folder exists.
pub fn resolve_model(file: &Path, model: &Path) -> PathBuf {
    let local = resolve_path(file, model);
    let could_be_hub_id = model.to_str().is_some_and(|text| text.contains('/') && !text.starts_with(['.', '~']));
    if could_be_hub_id && local.symlink_metadata().is_err() { model.to_owned() } else { local }
}

/// [`resolve_model`] for data, which may also be a pattern. That and a missing file start at a folder that exists.
pub fn resolve_data(file: &Path, data: &Path) -> PathBuf {
    let first_folder = data.iter().next().map(|folder| resolve_path(file, Path::new(folder)));
    if first_folder.is_some_and(|folder| folder.is_dir()) {
        resolve_path(file, data)
    } else {
        resolve_model(file, data)
    }
}

/// A number of bytes, with or without a unit.
pub fn byte_size<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u64>, D::Error> {
    let text = TextOrNumber::deserialize(deserializer)?.into_text();
    let size = text
        .trim()
        .trim_end_matches("/s")
        .parse::<ByteSize>()
        .map_err(|_| D::Error::custom("expected a size such as \"2GB\" or \"512MiB\""))?;
    Ok(Some(size.as_u64()))
}
