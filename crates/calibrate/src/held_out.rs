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
) -> Result<Option<HeldOutResult>, Error> {
    if counted.is_empty() {
        return Ok(None);
    }
    let [tile_tokens, _] = HEAD_TILE;
    let mut mean_kl = [0.0; 2];
    let mut top1 = [0.0; 2];
    let mut kl_gaps = Vec::with_capacity(counted.len());
    for tokens in counted.chunks(tile_tokens) {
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
    let no_targets = vec![None; tokens.len()];
    let [_, tile_columns] = HEAD_TILE;
    let mut sums = [Vec::new(), Vec::new()];
    for tile in tiles(0..decoder.runnable.architecture.vocab, tile_columns) {
        let source_logits = decoder.logits(source_states.view(), tile.clone())?;
        for (model_sums, model_states) in sums.iter_mut().zip(quantized_states) {
            let logits = decoder.logits(model_states.view(), tile.clone())?;
            let tile_sums = backend.compare_logits([source_logits.view(), logits.view()], &no_targets)?;
            LogitSums::extend(model_sums, tile_sums, tile.start);
        }
    }
    Ok(sums)
}
