//! Tokens that occur again with the same context, as a shared system prompt's do. A model treats them alike each time,
//! so they are no new evidence of how it does.

use std::collections::{HashMap, HashSet};

/// A token and those before it. Two unrelated texts seldom share so long a run.
const CONTEXT_TOKENS: usize = 8;

/// For each token of all sequences, the number of the first that has its context. That is its own, unless it repeats.
pub fn first_occurrences(sequences: &[Vec<u32>]) -> Vec<usize> {
    let mut first_with_context = HashMap::new();
    contexts(sequences)
        .enumerate()
        .map(|(token, context)| *first_with_context.entry(context).or_insert(token))
        .collect()
}

/// For each token of `sequences`, whether `others` have it in the same context.
pub fn occurs_in(sequences: &[Vec<u32>], others: &[Vec<u32>]) -> Vec<bool> {
    let mut unseen: HashSet<_> = contexts(sequences).collect();
    for context in contexts(others) {
        unseen.remove(context);
    }
    contexts(sequences).map(|context| !unseen.contains(context)).collect()
}

fn contexts(sequences: &[Vec<u32>]) -> impl Iterator<Item = &[u32]> {
    sequences.iter().flat_map(|ids| (1..=ids.len()).map(move |end| &ids[end.saturating_sub(CONTEXT_TOKENS)..end]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_repeats_only_with_its_context() {
        let run = Vec::from_iter(10..20);
        let sequences = [vec![1, 2, 3], vec![1, 2, 4, 3], [&[5], &run[..]].concat(), [&[6], &run[..]].concat()];
        let firsts = first_occurrences(&sequences);
        assert_eq!(firsts[..7], [0, 1, 2, 0, 1, 5, 6]);
        // The second run has forgotten how it began by its eighth token.
        assert_eq!(firsts[24..], [24, 25, 15, 16, 17]);
        assert_eq!(occurs_in(&sequences[1..2], &sequences[..1]), [true, true, false, false]);
    }
}
