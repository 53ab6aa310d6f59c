//! The figures on the held-out tokens.

use narrowcast_compute::{Backend, LogitSums, mean_and_standard_error, tiles};
use narrowcast_decoder::{ActivationStore, Decoder, HEAD_TILE};

use crate::{Error, HeldOutResult};

/// Takes the final streams of the source, the calibrated model and the plainly rounded one. All three have one head.
pub(crate) fn judge<B: Backend>(
    backend: &B,
    decoder: &Decoder<B>,
    streams: &[ActivationStore<B>],
) -> Result<HeldOutResult, Error> {
    let tokens = streams[0].shape[0];
    let vocab = decoder.runnable.architecture.vocab;
    let mut proof = HeldOutResult { mean_kl: [0.0; 2], top1: [0.0; 2], gap_standard_error: 0.0 };
    let mut gaps = Vec::with_capacity(tokens);
    for rows in tiles(0..tokens, HEAD_TILE[0]) {
        let states = streams.iter().map(|stream| decoder.finish(stream.read(rows.clone())?.view()));
        let states = states.collect::<Result<Vec<_>, _>>()?;
        let mut sums = [const { Vec::<LogitSums>::new() }; 2];
        for tile in tiles(0..vocab, HEAD_TILE[1]) {
            let source = decoder.logits(states[0].view(), tile.clone())?;
            for (sums, states) in sums.iter_mut().zip(&states[1..]) {
                let candidate = decoder.logits(states.view(), tile.clone())?;
                LogitSums::extend(
                    sums,
                    backend.compare_logits([source.view(), candidate.view()], &vec![None; rows.len()])?,
                    tile.start,
                );
            }
        }
        gaps.extend(
            sums[0].iter().zip(&sums[1]).map(|(calibrated, plain)| calibrated.divergence() - plain.divergence()),
        );
        for (side, sums) in sums.iter().enumerate() {
            proof.mean_kl[side] += sums.iter().map(LogitSums::divergence).sum::<f64>() / tokens as f64;
            proof.top1[side] +=
                sums.iter().filter(|token| token.best[0] == token.best[1]).count() as f64 / tokens as f64;
        }
    }
    // One token has no spread, and a model that overflows has no figure. Saved findings hold only finite numbers.
    let [_, error] = mean_and_standard_error(&gaps);
    proof.gap_standard_error = if error.is_finite() { error } else { 0.0 };
    proof.mean_kl = proof.mean_kl.map(|kl| kl.min(f64::MAX));
    Ok(proof)
}
