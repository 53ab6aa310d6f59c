//! Sequences of tokens, and the limits on how many a run takes.

use std::collections::BTreeSet;
use std::ops::Range;

use crate::record::LISTED_KEYS;
use crate::{Columns, Error};

/// The most tokens in a run.
pub const MAX_TOKENS: usize = 1 << 22;
/// The most sequences in a run.
pub const MAX_SEQUENCES: usize = 1 << 16;

/// How much of the data to take.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    /// So many sequences, or all.
    pub sequences: Option<usize>,
    /// The most tokens in one. Otherwise plain text is cut every 512, and records stay whole.
    pub length: Option<usize>,
    /// Draws the sequences at random. Otherwise they are the first.
    pub seed: Option<u64>,
    /// The columns that hold the records, where they have other names than the usual ones.
    pub columns: Columns,
}

impl Selection {
    /// Refuses numbers past the limits and malformed columns, in the words of the flags.
    pub fn checked(
        sequences: Option<usize>,
        length: Option<usize>,
        seed: Option<u64>,
        columns: &[String],
    ) -> Result<Self, String> {
        for (flag, value, limit) in [("--sequences", sequences, MAX_SEQUENCES), ("--length", length, MAX_TOKENS)] {
            if let Some(value) = value.filter(|value| !(1..=limit).contains(value)) {
                return Err(format!("{flag} {value} is not from 1 to {limit}"));
            }
        }
        Ok(Self { sequences, length, seed, columns: Columns::parse(columns)? })
    }

    /// Refuses a column that none of the samples has, since their records were then read from some other.
    pub fn check_columns(&self, samples: &[Sample]) -> Result<(), Error> {
        let found: BTreeSet<_> = samples.iter().flat_map(|sample| &sample.columns).collect();
        let Some(missing) = self.columns.missing(&found) else { return Ok(()) };
        let names = Vec::from_iter(samples.iter().map(|sample| sample.name.as_str())).join(" and ");
        let listed = Vec::from_iter(found.iter().take(LISTED_KEYS));
        Err(Error::invalid(names, format!("has no column {missing:?}, but {listed:?}. Correct --column")))
    }
}

/// How many tokens some sequences have in all.
pub fn count_tokens(sequences: &[Vec<u32>]) -> u64 {
    sequences.iter().map(|ids| ids.len() as u64).sum()
}

/// What the assistant says in one message of a chat.
#[derive(Clone, Debug)]
pub struct Turn {
    /// The chat's sequence.
    pub sequence: usize,
    /// The positions of its tokens there, the one that ends it included.
    pub positions: Range<usize>,
    /// Whether the length has cut it short.
    pub is_cut: bool,
}

/// Sequences of tokens, none of them empty.
#[derive(Clone, Debug, Default)]
pub struct Sample {
    /// Where they are from, as messages name it.
    pub name: String,
    /// The ids.
    pub sequences: Vec<Vec<u32>>,
    /// The assistant's turns, if the reader was asked for them.
    pub turns: Vec<Turn>,
    /// How many of them could not be found among the tokens.
    pub lost_turns: usize,
    /// How many records were longer than the length.
    pub cut_records: usize,
    /// How many records were empty, and were skipped.
    pub empty_records: usize,
    /// The names of the first record's columns, and those of the user's that any record has.
    pub columns: BTreeSet<String>,
    /// How many built-in chats went in as plain text, for want of a template that takes them.
    pub plain_chats: usize,
    /// What the user should know about the data.
    pub warnings: Vec<String>,
}

impl Sample {
    /// Refuses an id that a vocabulary of this size lacks.
    pub fn check_ids(&self, vocab: usize) -> Result<(), Error> {
        for (number, ids) in self.sequences.iter().enumerate() {
            if let Some(id) = ids.iter().find(|&&id| id as usize >= vocab) {
                let problem = format!(
                    "sequence {number} has the token id {id}, and the model's vocabulary ends at {}. Use this model's \
                     own tokenizer",
                    vocab - 1
                );
                return Err(Error::invalid(&self.name, problem));
            }
        }
        Ok(())
    }

    /// Refuses a sample past the limits of a run. `tokens` is the caller's running count of its tokens.
    pub(crate) fn check_size(&self, tokens: usize) -> Result<(), Error> {
        if tokens > MAX_TOKENS || self.sequences.len() > MAX_SEQUENCES {
            let problem = format!(
                "gives over {MAX_TOKENS} tokens or {MAX_SEQUENCES} sequences, the limits of a run. Pass a lower \
                 --sequences"
            );
            return Err(Error::invalid(&self.name, problem));
        }
        Ok(())
    }
}
