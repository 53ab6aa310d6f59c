//! Which share of a conversion a run writes.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use narrowcast_plan::OutputShard;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::folder::names::state_name;

const MAX_PARTS: usize = 100_000;

/// One of several runs that together write a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Part {
    /// Which one, from 0.
    index: usize,
    /// How many there are.
    count: usize,
}

impl Part {
    /// Part `index` of `count`, counting from 0. `None` if there is no such part, or over 100,000.
    pub fn new(index: usize, count: usize) -> Option<Self> {
        (index < count && count <= MAX_PARTS).then_some(Self { index, count })
    }

    /// Which one it is, from 0.
    pub fn index(self) -> usize {
        self.index
    }

    /// How many there are.
    pub fn count(self) -> usize {
        self.count
    }

    /// Its shards: consecutive, so that it needs few of the source's, and about as many bytes as any other part's.
    pub(crate) fn share(self, shards: &[OutputShard]) -> Range<usize> {
        let sizes: Vec<_> = shards.iter().map(OutputShard::data_bytes).collect();
        self.share_of(&sizes)
    }

    /// A shard goes to the part that its middle falls in.
    fn share_of(self, sizes: &[u64]) -> Range<usize> {
        // With one byte more, the total is never zero and every middle lies below it.
        let total = u128::from(sizes.iter().sum::<u64>()) + 1;
        let mut part_of_shard = Vec::new();
        let mut offset = 0;
        for &size in sizes {
            let middle = u128::from(offset + size / 2);
            part_of_shard.push((middle * self.count as u128 / total) as usize);
            offset += size;
        }
        let start = part_of_shard.partition_point(|&part| part < self.index);
        let end = part_of_shard.partition_point(|&part| part <= self.index);
        start..end
    }

    /// Sets its working files apart from those of other parts.
    pub(crate) fn tag(self) -> String {
        format!("part-{}-of-{}", self.index, self.count)
    }

    pub(crate) fn note_name(self) -> String {
        state_name(&format!("{}.json", self.tag()))
    }

    /// The part that left a file of the working state, if that file is a note.
    pub(crate) fn of_note(file_name: &str) -> Option<Self> {
        let numbers = file_name.strip_prefix("part-")?.strip_suffix(".json")?;
        numbers.replace("-of-", "/").parse().ok()
    }
}

impl FromStr for Part {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = |(index, count): (&str, &str)| Self::new(index.trim().parse().ok()?, count.trim().parse().ok()?);
        let advice = || format!("give I/N, with I from 0 to N - 1 and N at most {MAX_PARTS}, such as 0/8");
        text.split_once('/').and_then(parse).ok_or_else(advice)
    }
}

impl fmt::Display for Part {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}/{}", self.index, self.count)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::Part;

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(8), failure_persistence: None, ..Config::default() })]
        #[test]
        fn parts_cover_every_shard_once_and_evenly(sizes in prop::collection::vec(0u64..1 << 40, 0..40), count in 1usize..50) {
            let shares = Vec::from_iter((0..count).map(|index| Part { index, count }.share_of(&sizes)));
            prop_assert!(shares.iter().cloned().flatten().eq(0..sizes.len()));
            let most = sizes.iter().sum::<u64>() / count as u64 + sizes.iter().max().unwrap_or(&0) + 1;
            prop_assert!(shares.into_iter().all(|share| sizes[share].iter().sum::<u64>() <= most));
        }
    }
}
