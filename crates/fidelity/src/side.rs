//! What gives logits: a model that has run, or a file that stands in for one.

use std::ops::Range;

use narrowcast_compute::{Backend, LogitSums, Matrix, tiles};
use narrowcast_decoder::{Decoder, HEAD_TILE};

use crate::{Error, Saved, Session};

pub(crate) enum Side<'a, B: Backend> {
    /// With its place in the run.
    Model(&'a Decoder<'a, B>, usize),
    File(&'a Saved),
}

/// The sides of a comparison. The source is the first, and the candidate the second.
pub(crate) struct Sides<'a, B: Backend> {
    pub backend: &'a B,
    pub session: &'a Session<'a>,
    pub vocab: usize,
    pub sides: Vec<Side<'a, B>>,
}

impl<'a, B: Backend> Sides<'a, B> {
    /// Gives the new side's number.
    pub fn add(&mut self, side: Side<'a, B>) -> usize {
        self.sides.push(side);
        self.sides.len() - 1
    }

    /// For each pair of sides, some tokens' sums over the whole vocabulary, which passes a tile at a time.
    /// `states` has the final hidden states of each model of the run.
    pub fn compare(
        &self,
        pairs: &[[usize; 2]],
        tokens: Range<usize>,
        states: &[Matrix<B>],
    ) -> Result<Vec<Vec<LogitSums>>, Error> {
        let saved_states = self.saved_states(tokens.clone())?;
        let [_, tile_columns] = HEAD_TILE;
        let mut sums = vec![Vec::new(); pairs.len()];
        for tile in tiles(0..self.vocab, tile_columns) {
            let logits_of = |side| self.logits(side, tokens.clone(), tile.clone(), states, saved_states.as_ref());
            let logits = self.sides.iter().map(logits_of).collect::<Result<Vec<_>, _>>()?;
            let column_of_next_id = |token| (self.session.next_id(token)? as usize).checked_sub(tile.start);
            let targets: Vec<_> = tokens.clone().map(column_of_next_id).collect();
            for (pair, pair_sums) in pairs.iter().zip(&mut sums) {
                let tile_sums = self.backend.compare_logits(pair.map(|side| logits[side].view()), &targets)?;
                LogitSums::extend(pair_sums, tile_sums, tile.start);
            }
        }
        Ok(sums)
    }

    /// The source's final hidden states, if it is a reference.
    fn saved_states(&self, tokens: Range<usize>) -> Result<Option<Matrix<B>>, Error> {
        let Side::File(Saved::Reference(reference)) = self.sides[0] else { return Ok(None) };
        let values = reference.states(&self.session.places[tokens], self.session.kernels)?;
        Ok(Some(self.backend.upload(values, reference.hidden)?))
    }

    /// One tile of logits. A reference without a head borrows the candidate's.
    fn logits(
        &self,
        side: &Side<B>,
        tokens: Range<usize>,
        vocabulary: Range<usize>,
        states: &[Matrix<B>],
        saved_states: Option<&Matrix<B>>,
    ) -> Result<Matrix<B>, Error> {
        let Self { backend, session, .. } = *self;
        match side {
            Side::Model(decoder, place) => Ok(decoder.logits(states[*place].view(), vocabulary)?),
            Side::File(Saved::Logits(file)) => {
                let values = file.tile(&session.places[tokens], vocabulary.clone(), session.kernels)?;
                Ok(backend.upload(values, vocabulary.len())?)
            }
            Side::File(Saved::Reference(reference)) => {
                let hidden = saved_states.expect("only the source can be a reference").view();
                let mut logits = match (reference.unscaled_logits(backend, hidden, vocabulary.clone())?, &self.sides[1])
                {
                    (Some(logits), _) => logits,
                    (None, Side::Model(candidate, _)) => candidate.unscaled_logits(hidden, vocabulary)?,
                    (None, Side::File(_)) => unreachable!("the head was checked"),
                };
                backend.scale(&mut logits, reference.logit_scale, reference.logit_cap)?;
                Ok(logits)
            }
        }
    }
}
