//! Draws records at random. The draw depends only on the seed and on how many records there are, so every form of the
//! same data gives the same sample, and a larger sample starts with a smaller one.

use std::collections::HashMap;
use std::path::Path;

use twox_hash::XxHash3_64;

use super::builder::{SampleBuilder, Sequence};
use crate::formats::{Format, Records};
use crate::{Data, Error, MAX_SEQUENCES};

/// A repository's files are downloaded whole, so only this many of them are drawn from.
const MAX_DOWNLOADS: usize = 4;

/// A file to draw from.
pub(super) struct Candidate<'a> {
    pub name: String,
    pub is_plain: bool,
    pub open: Box<dyn Fn() -> Result<Box<dyn Records>, Error> + 'a>,
}

/// The numbers below a count in a random order: a Fisher-Yates shuffle that stores only the places that it has changed.
struct Shuffle {
    seed: u64,
    count: u64,
    drawn: u64,
    moved: HashMap<u64, u64>,
}

impl Shuffle {
    fn new(seed: u64, count: u64) -> Self {
        Self { seed, count, drawn: 0, moved: HashMap::new() }
    }
}

impl Iterator for Shuffle {
    type Item = u64;

    fn next(&mut self) -> Option<u64> {
        // A hash, unlike a library's generator, gives the same numbers in every release.
        let random = XxHash3_64::oneshot_with_seed(self.seed, &self.drawn.to_le_bytes());
        let place = self.drawn + random.checked_rem(self.count - self.drawn)?;
        let first = self.moved.remove(&self.drawn).unwrap_or(self.drawn);
        let number = if place == self.drawn { first } else { self.moved.insert(place, first).unwrap_or(place) };
        self.drawn += 1;
        Some(number)
    }
}

pub(super) fn from_data(builder: &mut SampleBuilder, data: &Data, seed: u64) -> Result<(), Error> {
    let mut files: Vec<&Path> = data.files.iter().map(AsRef::as_ref).collect();
    if data.store.is_some() && files.len() > MAX_DOWNLOADS {
        let total = files.len();
        let warning = format!("the records of {} are drawn from {MAX_DOWNLOADS} of its {total} files", data.name);
        builder.sample.warnings.push(warning);
        files = Shuffle::new(seed, total as u64).take(MAX_DOWNLOADS).map(|number| files[number as usize]).collect();
    }
    let columns = &builder.selection.columns;
    let length = builder.plain_length();
    let mut candidates = Vec::new();
    for file in files {
        let format = Format::of(file)?;
        let open = move || format.records(data.open(file)?, &data.describe(file), columns, length);
        candidates.push(Candidate { name: data.describe(file), is_plain: format.is_plain(), open: Box::new(open) });
    }
    from_files(builder, &candidates, seed)
}

/// Counts the records, and then reads the drawn ones. Empty ones are made up for in further rounds.
pub(super) fn from_files(builder: &mut SampleBuilder, files: &[Candidate], seed: u64) -> Result<(), Error> {
    let counts = files.iter().map(|file| (file.open)()?.skip(u64::MAX)).collect::<Result<Vec<_>, _>>()?;
    let mut shuffle = Shuffle::new(seed, counts.iter().copied().fold(0, u64::saturating_add));
    while builder.missing() > 0 && shuffle.drawn < shuffle.count {
        let draws_per_sequence = (shuffle.drawn as usize + 1).div_ceil(builder.sample.sequences.len() + 1);
        let draws = (builder.missing() * draws_per_sequence).min(MAX_SEQUENCES);
        let mut drawn: Vec<_> = shuffle.by_ref().take(draws).zip(0..).collect();
        drawn.sort_unstable();
        let mut sequences = read_drawn(builder, files, &counts, &drawn)?;
        sequences.sort_by_key(|&(turn, _)| turn);
        for (_, sequence) in sequences {
            if builder.missing() > 0 {
                builder.add(sequence)?;
            }
        }
    }
    Ok(())
}

/// `drawn` has each record's number among all files and its turn in the draw, in the order of the files.
fn read_drawn(
    builder: &mut SampleBuilder,
    files: &[Candidate],
    counts: &[u64],
    mut drawn: &[(u64, usize)],
) -> Result<Vec<(usize, Sequence)>, Error> {
    let mut sequences = Vec::new();
    let mut tokens = builder.tokens;
    let mut first = 0;
    for (file, &count) in files.iter().zip(counts) {
        let in_file;
        (in_file, drawn) = drawn.split_at(drawn.partition_point(|&(number, _)| number - first < count));
        if !in_file.is_empty() {
            let mut records = (file.open)()?;
            let mut next = first;
            for &(number, turn) in in_file {
                records.skip(number - next)?;
                next = number + 1;
                let record = records.next()?.ok_or_else(|| Error::Changed { file: file.name.clone() })?;
                let mut sequence = builder.encode(record, &file.name, next - first)?;
                if file.is_plain {
                    sequence.ids.truncate(builder.plain_length());
                    sequence.is_cut = false;
                }
                tokens += sequence.ids.len();
                builder.sample.check_size(tokens)?;
                sequences.push((turn, sequence));
            }
        }
        first = first.saturating_add(count);
    }
    Ok(sequences)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shuffle_has_each_number_once_and_favours_none() {
        let mut firsts = [0; 10];
        for seed in 0..2000 {
            let mut numbers = Vec::from_iter(Shuffle::new(seed, 10));
            firsts[numbers[0] as usize] += 1;
            numbers.sort_unstable();
            assert!(numbers.into_iter().eq(0..10));
        }
        assert!(firsts.iter().all(|count| (150..250).contains(count)), "{firsts:?}");
    }
}
