//! The figures on the held-out tokens.

use narrowcast_compute::{Backend, LogitSums, tiles};
use narrowcast_model::{Decoder, HEAD_TILE, Spool};

use crate::{Error, Proof};

/// Takes the final streams of the source, the calibrated model and the plainly rounded one. All three have one head.
pub(crate) fn judge<B: Backend>(backend: &B, decoder: &Decoder<B>, streams: &[Spool<B>]) -> Result<Proof, Error> {
    let (tokens, vocab) = (streams[0].shape[0], decoder.description.architecture.vocab);
    let mut proof = Proof { mean_kl: [0.0; 2], top1: [0.0; 2] };
    for rows in tiles(0..tokens, HEAD_TILE[0]) {
        let states = streams.iter().map(|stream| decoder.finish(stream.read(rows.clone())?.view()));
        let (states, mut sums) = (states.collect::<Result<Vec<_>, _>>()?, [const { Vec::<LogitSums>::new() }; 2]);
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
        for (side, sums) in sums.iter().enumerate() {
            proof.mean_kl[side] += sums.iter().map(LogitSums::divergence).sum::<f64>() / tokens as f64;
            proof.top1[side] +=
                sums.iter().filter(|token| token.best[0] == token.best[1]).count() as f64 / tokens as f64;
        }
    }
    Ok(proof)
}
