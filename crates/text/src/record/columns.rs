//! The names of a record's fields, and the user's own names for them.

use std::collections::BTreeSet;

use serde_json::{Map, Value};

pub(super) const CHAT_KEYS: [&str; 3] = ["messages", "conversations", "conversation"];
pub(super) const OUTPUT_KEYS: [&str; 2] = ["output", "response"];
pub(super) const INPUT_KEYS: [&str; 2] = ["input", "context"];
/// The fields that make a record by themselves, or with one other.
const MAIN_FIELDS: [&str; 7] = ["text", "messages", "input_ids", "instruction", "output", "prompt", "completion"];
/// The fields that go with those.
const FURTHER_FIELDS: [&str; 6] = ["input", "system", "history", "tools", "documents", "attention_mask"];
/// The two sides of a chat of one exchange, and the fields that they are.
const ALIASES: [(&str, &str); 2] = [("user", "instruction"), ("assistant", "output")];

/// Which columns of the data stand for which fields of a record.
#[derive(Clone, Debug, Default)]
pub struct Columns(Vec<Mapping>);

#[derive(Clone, Debug)]
struct Mapping {
    field: &'static str,
    column: String,
}

impl Columns {
    /// Each is `FIELD=COLUMN`, or a bare column of text or chats.
    pub fn parse(mappings: &[String]) -> Result<Self, String> {
        let mut columns = Self::default();
        for mapping in mappings {
            let (name, column) = mapping.split_once('=').unwrap_or(("text", mapping));
            let name = ALIASES.into_iter().find(|(alias, _)| *alias == name.trim()).map_or(name.trim(), |(_, own)| own);
            let fields = || MAIN_FIELDS.into_iter().chain(FURTHER_FIELDS);
            let Some(field) = fields().find(|field| *field == name) else {
                let known = Vec::from_iter(fields().chain(ALIASES.map(|(alias, _)| alias))).join(", ");
                return Err(format!("--column {mapping} is not FIELD=COLUMN. Choose its field from {known}"));
            };
            if columns.0.iter().any(|earlier| earlier.field == field) {
                return Err(format!("--column names two columns for {field}. Leave one out"));
            }
            columns.0.push(Mapping { field, column: column.trim().to_owned() });
        }
        Ok(columns)
    }

    /// The first of the user's columns that is not among those that were found.
    pub(crate) fn missing(&self, found: &BTreeSet<&String>) -> Option<&str> {
        self.0.iter().find(|mapping| !found.contains(&mapping.column)).map(|mapping| mapping.column.as_str())
    }

    /// Whether a table with these columns needs no others than those that it [`Self::reads`].
    pub(crate) fn are_enough(&self, present: &[&str]) -> bool {
        let is_whole_record = |name: &&str| ["text", "input_ids"].contains(name) || CHAT_KEYS.contains(name);
        if self.0.is_empty() {
            return present.iter().any(is_whole_record);
        }
        self.0.iter().all(|mapping| present.contains(&mapping.column.as_str()))
    }

    pub(crate) fn reads(&self, column: &str) -> bool {
        is_main_key(column) || FURTHER_FIELDS.contains(&column) || INPUT_KEYS.contains(&column) || self.names(column)
    }

    /// Whether a column of this name holds a record's main part.
    pub(crate) fn is_main(&self, column: &str) -> bool {
        is_main_key(column) || self.names(column)
    }

    pub(crate) fn names(&self, column: &str) -> bool {
        self.0.iter().any(|mapping| mapping.column == column)
    }

    /// Gives the user's columns their fields' names. They displace whatever else could make the record.
    pub(super) fn rename(&self, record: &mut Map<String, Value>) {
        let mapped = self.0.iter().filter_map(|mapping| Some((mapping.field, record.shift_remove(&mapping.column)?)));
        let mapped: Vec<_> = mapped.collect();
        let has = |fields: &[&str]| mapped.iter().any(|(field, _)| fields.contains(field));
        if has(&MAIN_FIELDS) {
            // One half of a pair may be mapped, and the other have its usual name.
            let is_partner = |key: &str| match key {
                "prompt" | "completion" => has(&["prompt", "completion"]),
                "instruction" | "output" | "response" => has(&["instruction", "output"]),
                _ => false,
            };
            record.retain(|key, _| !is_main_key(key) || is_partner(key));
        }
        record.extend(mapped.into_iter().map(|(field, value)| (field.to_owned(), value)));
    }
}

fn is_main_key(key: &str) -> bool {
    MAIN_FIELDS.contains(&key) || CHAT_KEYS.contains(&key) || OUTPUT_KEYS.contains(&key)
}
