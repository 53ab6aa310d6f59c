//! The KL divergence of every track from the source, token by token.

use std::ops::Range;

use narrowcast_compute::{Backend, LogitSums, tiles};
use narrowcast_decoder::{ActivationStore, Decoder, Error, HEAD_TILE};

use crate::TrialPlan;
use crate::trials::Track;

/// For each row of the final streams. The source's own rows have 0.
pub(crate) fn divergences<B: Backend>(
    backend: &B,
    decoder: &Decoder<B>,
    plan: &TrialPlan,
    stream: &ActivationStore<B>,
    batch_tokens: usize,
) -> Result<Vec<f64>, Error> {
    let [tile_tokens, tile_columns] = HEAD_TILE;
    let mut source_starts = Vec::from_iter(plan.compared().map(|track| track.source_row));
    source_starts.sort_unstable();
    let most_on_a_sequence = source_starts.chunk_by(|left, right| left == right).map(<[_]>::len).max().unwrap_or(0);
    // The source's logits are made once, for all the tracks that have their tokens.
    let source_tokens = (batch_tokens / (1 + most_on_a_sequence)).clamp(1, tile_tokens);

    let mut divergences = vec![0.0; plan.ids.len()];
    for source_rows in tiles(plan.source_rows(), source_tokens) {
        let parts = Vec::from_iter(plan.compared().filter_map(|track| part_within(track, &source_rows)));
        let final_states = |rows: Range<usize>| decoder.finish(stream.read(rows)?.view());
        let source_states = final_states(source_rows.clone())?;
        let states = parts.iter().map(|part| final_states(part.rows.clone())).collect::<Result<Vec<_>, _>>()?;
        let mut sums = vec![Vec::new(); parts.len()];
        for vocabulary in tiles(0..decoder.runnable.classes(), tile_columns) {
            let head = decoder.head_tile(vocabulary.clone())?;
            let source_logits = head.logits(source_states.view())?;
            for ((part, part_states), part_sums) in parts.iter().zip(&states).zip(&mut sums) {
                let first = part.source_row - source_rows.start;
                let expected = source_logits.view().rows(first..first + part.rows.len());
                let logits = head.logits(part_states.view())?;
                let of_tile = backend.compare_logits([expected, logits.view()], &vec![None; part.rows.len()])?;
                LogitSums::extend(part_sums, of_tile, vocabulary.start);
            }
        }
        for (part, part_sums) in parts.iter().zip(sums) {
            for (divergence, token) in divergences[part.rows.clone()].iter_mut().zip(&part_sums) {
                *divergence = token.divergence();
            }
        }
    }
    Ok(divergences)
}

/// The tokens of a track that are among some of the source's rows.
fn part_within(track: &Track, source_rows: &Range<usize>) -> Option<Track> {
    let own = track.source_rows();
    let shared = own.start.max(source_rows.start)..own.end.min(source_rows.end);
    let first = track.rows.start + (shared.start - own.start);
    (!shared.is_empty()).then(|| Track { rows: first..first + shared.len(), source_row: shared.start })
}
