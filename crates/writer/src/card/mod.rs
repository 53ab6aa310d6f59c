//! A model card, which is its publisher's apart from one marked section.
//!
//! [`Card`] takes one apart and puts it together. `edits` finds what the publisher has changed, and carries that over
//! to the card of a new checkpoint. The words of the section are left to the caller.

pub(crate) mod edits;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use sha2::{Digest, Sha256};

const FENCE: &str = "---";
/// Each of these is a whole line.
const SECTION_START: &str = "<!-- narrowcast:begin -->";
const SECTION_END: &str = "<!-- narrowcast:end -->";

/// The parts of a card, with Unix line ends.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Card {
    /// The YAML between the fences.
    front_matter: String,
    before: String,
    /// What is between the two marks, if it has both.
    section: Option<String>,
    after: String,
}

/// A card as it was generated, from which a later run tells what its publisher has changed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct CardRecord {
    /// Its front matter.
    pub metadata: Map<String, Value>,
    /// Tells the text outside its marked section from any other. It is opaque.
    pub text_digest: String,
    /// The same for that section.
    pub section_digest: String,
}

impl Card {
    /// Any bytes are a card.
    pub fn parse(bytes: &[u8]) -> Self {
        let (decoded, ..) = encoding_rs::UTF_8.decode(bytes);
        let text = decoded.replace("\r\n", "\n").replace('\r', "\n");
        let lines: Vec<_> = text.trim_start_matches(['\n', ' ']).lines().collect();
        let (front_matter, body) = match split_at_lines(&lines, FENCE, FENCE) {
            Some([[], front_matter, body]) => (joined(front_matter), body),
            _ => (String::new(), &lines[..]),
        };
        // A mark without its partner would pair up with one of a new section's.
        let without_marks = |lines: &[&str]| {
            let is_text = |line: &&str| ![SECTION_START, SECTION_END].contains(&line.trim_end());
            joined(&Vec::from_iter(lines.iter().copied().filter(is_text)))
        };
        match split_at_lines(body, SECTION_START, SECTION_END) {
            Some([before, section, after]) => Self {
                front_matter,
                before: without_marks(before),
                section: Some(joined(section)),
                after: without_marks(after),
            },
            None => Self { front_matter, before: String::new(), section: None, after: without_marks(body) },
        }
    }

    /// What the Hub reads from it. The error is the YAML parser's.
    pub fn metadata(&self) -> Result<Map<String, Value>, String> {
        // Booleans are strict because the language `no` is Norwegian.
        let options = serde_saphyr::options! {
            strict_booleans: true,
            duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins,
            with_snippet: false
        };
        let parsed = serde_saphyr::from_str_with_options::<Option<Map<String, Value>>>(&self.front_matter, options);
        parsed.map(Option::unwrap_or_default).map_err(|error| error.to_string())
    }

    /// Replaces all of that.
    pub fn set_metadata(&mut self, metadata: &Map<String, Value>) {
        self.front_matter = serde_saphyr::to_string(metadata).expect("JSON is YAML").trim_end().to_owned();
    }

    /// Whether it has a marked section.
    pub fn has_section(&self) -> bool {
        self.section.is_some()
    }

    /// Replaces that. A card without one gets it at the top.
    pub fn set_section(&mut self, section: &str) {
        self.section = Some(section.trim_matches('\n').to_owned());
    }

    /// Rewrites narrowcast's part of its own card. The first release's cards have no marks, and are that as a whole.
    pub(crate) fn revise(&mut self, revise: impl FnOnce(&str) -> String) {
        let own_part = self.section.as_mut().unwrap_or(&mut self.after);
        *own_part = revise(own_part).trim_matches('\n').to_owned();
    }

    pub(crate) fn render(&self) -> String {
        let front_matter = format!("{FENCE}\n{}\n{FENCE}", self.front_matter);
        let section = self.section.as_ref().map(|section| format!("{SECTION_START}\n\n{section}\n\n{SECTION_END}"));
        let parts = [&front_matter, &self.before, &section.unwrap_or_default(), &self.after];
        let written: Vec<_> = parts.into_iter().filter(|part| !part.is_empty()).map(String::as_str).collect();
        written.join("\n\n") + "\n"
    }

    pub(crate) fn record(&self) -> CardRecord {
        CardRecord {
            metadata: self.metadata().unwrap_or_default(),
            text_digest: self.text_digest(),
            section_digest: self.section_digest(),
        }
    }

    fn text_digest(&self) -> String {
        hex::encode(Sha256::digest(format!("{}\0{}", self.before, self.after)))
    }

    pub(crate) fn section_digest(&self) -> String {
        hex::encode(Sha256::digest(self.section.as_deref().unwrap_or_default()))
    }
}

/// The lines before the first `start`, those from there to the next `end`, and the rest.
fn split_at_lines<'a>(lines: &'a [&'a str], start: &str, end: &str) -> Option<[&'a [&'a str]; 3]> {
    let first = lines.iter().position(|line| line.trim_end() == start)?;
    let rest = &lines[first + 1..];
    let length = rest.iter().position(|line| line.trim_end() == end)?;
    Some([&lines[..first], &rest[..length], &rest[length + 1..]])
}

fn joined(lines: &[&str]) -> String {
    lines.join("\n").trim_matches('\n').to_owned()
}
