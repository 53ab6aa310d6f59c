//! Compares the calibrated model and plain rounding with the source, on the held-out tokens.

use narrowcast_compute::{Backend, LogitSums, mean_and_standard_error, tiles};
use narrowcast_decoder::{ActivationStore, Decoder, HEAD_TILE};

use crate::{Error, HeldOutResult};

/// Takes the final streams of the source, the calibrated model and the plainly rounded one. All three have one head.
/// Only the tokens that are `counted` are judged. Gives `None` if there is nothing to compare with, since no token
/// counts or plain rounding overflows.
pub(crate) fn evaluate<B: Backend>(
    backend: &B,
    decoder: &Decoder<B>,
    streams: &[ActivationStore<B>],
    counted: &[usize],
    pass_tokens: usize,
) -> Result<Option<HeldOutResult>, Error> {
    if counted.is_empty() {
        return Ok(None);
    }
    let mut mean_kl = [0.0; 2];
    let mut top1 = [0.0; 2];
    let mut kl_gaps = Vec::with_capacity(counted.len());
    for tokens in counted.chunks(pass_tokens) {
        let sums = compare_with_source(backend, decoder, streams, tokens)?;
        let [calibrated_sums, plain_sums] = &sums;
        for ((&token, calibrated), plain) in tokens.iter().zip(calibrated_sums).zip(plain_sums) {
            kl_gaps.push((token, calibrated.divergence() - plain.divergence()));
        }
        for (model, model_sums) in sums.iter().enumerate() {
            let total_kl: f64 = model_sums.iter().map(LogitSums::divergence).sum();
            let agreements = model_sums.iter().filter(|token| token.best[0] == token.best[1]).count();
            mean_kl[model] += total_kl / counted.len() as f64;
            top1[model] += agreements as f64 / counted.len() as f64;
        }
    }

    // Saved findings hold only finite numbers. One token has no spread, and a model that overflows has no mean.
    let [_, standard_error] = mean_and_standard_error(&kl_gaps);
    let gap_standard_error = if standard_error.is_finite() { standard_error } else { 0.0 };
    let mean_kl = mean_kl.map(|kl: f64| kl.min(f64::MAX));
    let [_, plain_kl] = mean_kl;
    Ok((plain_kl < f64::MAX).then_some(HeldOutResult { mean_kl, top1, gap_standard_error }))
}

/// Each token's sums over the whole vocabulary: for the calibrated model, then for plain rounding.
fn compare_with_source<B: Backend>(
    backend: &B,
    decoder: &Decoder<B>,
    streams: &[ActivationStore<B>],
    tokens: &[usize],
) -> Result<[Vec<LogitSums>; 2], Error> {
    let mut states = Vec::new();
    for stream in streams {
        states.push(decoder.finish(stream.gather(tokens)?.view())?);
    }
    let (source_states, quantized_states) = states.split_first().expect("the source has a stream");
    let [tile_tokens, tile_columns] = HEAD_TILE;
    let row_tiles = Vec::from_iter(tiles(0..tokens.len(), tile_tokens));
    let mut sums = [(); 2].map(|()| vec![Vec::new(); row_tiles.len()]);
    for vocabulary in tiles(0..decoder.runnable.classes(), tile_columns) {
        let head = decoder.head_tile(vocabulary.clone())?;
        for (index, rows) in row_tiles.iter().enumerate() {
            let source_logits = head.logits(source_states.view().rows(rows.clone()))?;
            for (model_sums, model_states) in sums.iter_mut().zip(quantized_states) {
                let logits = head.logits(model_states.view().rows(rows.clone()))?;
                let tile_sums =
                    backend.compare_logits([source_logits.view(), logits.view()], &vec![None; rows.len()])?;
                LogitSums::extend(&mut model_sums[index], tile_sums, vocabulary.start);
            }
        }
    }
    Ok(sums.map(|model_sums| model_sums.concat()))
}
