use std::fmt;

use crate::hash::{SHA1_DIGITS, SHA256_DIGITS};

/// `org/name[@revision]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RepoId {
    /// `org/name`.
    pub name: String,
    /// A branch, tag or commit.
    pub revision: String,
}

impl RepoId {
    /// `None` if the text cannot name a repository.
    pub fn parse(text: &str) -> Option<Self> {
        let (name, revision) = text.split_once('@').unwrap_or((text, "main"));
        let (owner, model) = name.split_once('/')?;
        let is_word = |word: &str| {
            word.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
                && word.chars().all(|char| char.is_ascii_alphanumeric() || "-_.".contains(char))
        };
        (is_word(owner) && is_word(model) && is_relative(revision))
            .then(|| Self { name: name.to_owned(), revision: revision.to_owned() })
    }
}

impl fmt::Display for RepoId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}@{}", self.name, self.revision)
    }
}

/// Whether a name stays inside the folder that it is joined to.
pub(crate) fn is_relative(path: &str) -> bool {
    path.split('/').all(|part| !matches!(part, "" | "." | ".."))
}

pub(crate) fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|digit| digit.is_ascii_hexdigit())
}

pub(crate) fn is_file_hash(text: &str) -> bool {
    is_hex(text, SHA1_DIGITS) || is_hex(text, SHA256_DIGITS)
}
