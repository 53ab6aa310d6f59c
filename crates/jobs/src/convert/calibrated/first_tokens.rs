//! Sequences of one token, which show GPTQ what a model does at the first position.
//!
//! Many models make an attention sink there, and every later token depends on it. Its activations are unlike all others,
//! and the data has only one example for each sequence.

use std::cmp::Reverse;
use std::collections::BTreeMap;

/// They add at most one token for so many of the data's.
const DATA_TOKENS_FOR_EACH: usize = 32;
/// That is about as many as a small model has channels, and adds nothing to the time of a large run.
const MOST_SEQUENCES: usize = 1024;

/// The data's commonest tokens, each alone. There are none if all its sequences begin alike, as with a start token.
pub(super) fn first_token_sequences(data: &[Vec<u32>]) -> Vec<Vec<u32>> {
    if data.iter().all(|ids| ids.first() == data[0].first()) {
        return Vec::new();
    }
    let mut counts = BTreeMap::new();
    for &id in data.iter().flatten() {
        *counts.entry(id).or_insert(0) += 1;
    }
    let wanted = MOST_SEQUENCES.min(counts.values().sum::<usize>() / DATA_TOKENS_FOR_EACH);
    let mut ids = Vec::from_iter(counts.keys().copied());
    ids.sort_by_key(|id| Reverse(counts[id]));
    ids.into_iter().take(wanted).map(|id| vec![id]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_commonest_tokens_are_taken_unless_there_is_a_start_token() {
        let mut data = [vec![7; 20], vec![9; 40], vec![3; 10]];
        assert_eq!(first_token_sequences(&data), [[9], [7]]);
        for ids in &mut data {
            ids.insert(0, 1);
        }
        assert!(first_token_sequences(&data).is_empty());
    }
}
