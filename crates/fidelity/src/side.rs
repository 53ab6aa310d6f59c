//! What gives logits: a model that has run, or a file or a server that stands in for one.

use std::ops::Range;

use narrowcast_compute::{Backend, LogitSums, Matrix, View, tiles};
use narrowcast_decoder::{Decoder, HEAD_TILE, HeadTile};

use crate::files::LogitsFile;
use crate::top_logprobs::Coverage;
use crate::{Error, Saved, Session, TopLogprobs};

pub(crate) enum Side<'a, B: Backend> {
    /// With its place in the run.
    Model(&'a Decoder<'a, B>, usize),
    File(&'a Saved),
    /// With its predictions after each token. It is only ever the second of a pair.
    Server(&'a [TopLogprobs]),
}

/// What gives a side's logits for one tile of the vocabulary.
enum TileSource<'a, B: Backend> {
    /// With the final hidden states that it reads.
    Head(HeadTile<'a, B>, View<'a, B>),
    File(&'a LogitsFile),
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

    /// For each pair of sides, some tokens' sums over the whole vocabulary, which passes a tile at a time, so that
    /// each head is read once. `states` has the final hidden states of each model of the run. A pair with a server adds to its coverage.
    pub fn compare(
        &self,
        pairs: &[[usize; 2]],
        tokens: Range<usize>,
        states: &[Matrix<B>],
        coverages: &mut [Coverage],
    ) -> Result<Vec<Vec<LogitSums>>, Error> {
        let saved_states = self.sides.iter().map(|side| self.saved_states(side, tokens.clone()));
        let saved_states = saved_states.collect::<Result<Vec<_>, _>>()?;
        let [tile_tokens, tile_columns] = HEAD_TILE;
        let row_tiles = Vec::from_iter(tiles(0..tokens.len(), tile_tokens));
        let mut sums = vec![vec![Vec::new(); row_tiles.len()]; pairs.len()];
        let mut picked = vec![vec![Vec::new(); tokens.len()]; pairs.len()];
        for vocabulary in tiles(0..self.vocab, tile_columns) {
            let source_of = |(side, saved)| self.tile_source(side, vocabulary.clone(), states, Option::as_ref(saved));
            let sources = self.sides.iter().zip(&saved_states).map(source_of).collect::<Result<Vec<_>, _>>()?;
            for (index, rows) in row_tiles.iter().enumerate() {
                let tile = tokens.start + rows.start..tokens.start + rows.end;
                let logits_of = |source| self.logits(source, rows.clone(), tile.clone(), vocabulary.clone());
                let logits = sources.iter().map(|source| source.as_ref().map(logits_of).transpose());
                let logits = logits.collect::<Result<Vec<_>, _>>()?;
                let column_of_next_id = |token| (self.session.next_id(token)? as usize).checked_sub(vocabulary.start);
                let targets: Vec<_> = tile.clone().map(column_of_next_id).collect();
                for ((&[first, second], pair_sums), picked) in pairs.iter().zip(&mut sums).zip(&mut picked) {
                    let own = logits[first].as_ref().expect("a server is never the first of a pair");
                    if let Side::Server(predictions) = self.sides[second] {
                        let values = self.backend.download(own.view())?;
                        let rows_of_tile = predictions[tile.clone()].iter().zip(values.chunks(vocabulary.len()));
                        for ((prediction, row), picked) in rows_of_tile.zip(&mut picked[rows.clone()]) {
                            prediction.pick(row, &vocabulary, picked);
                        }
                    }
                    let other = logits[second].as_ref().unwrap_or(own);
                    let tile_sums = self.backend.compare_logits([own.view(), other.view()], &targets)?;
                    LogitSums::extend(&mut pair_sums[index], tile_sums, vocabulary.start);
                }
            }
        }
        let mut sums: Vec<_> = sums.into_iter().map(|pair_sums| pair_sums.concat()).collect();
        for (pair, &[_, second]) in pairs.iter().enumerate() {
            let Side::Server(predictions) = self.sides[second] else { continue };
            for (row, prediction) in predictions[tokens.clone()].iter().enumerate() {
                prediction.complete(&mut sums[pair][row], &picked[pair][row], &mut coverages[pair]);
            }
        }
        Ok(sums)
    }

    /// A reference's final hidden states, or the scores or embeddings that a logits file holds.
    fn saved_states(&self, side: &Side<B>, tokens: Range<usize>) -> Result<Option<Matrix<B>>, Error> {
        let Session { places, kernels, readout, .. } = self.session;
        let (values, width) = match side {
            Side::File(Saved::Reference(reference)) => (reference.states(&places[tokens], *kernels)?, reference.hidden),
            Side::File(Saved::Logits(file)) if readout.is_some() => {
                (file.tile(&places[tokens], 0..file.vocab, *kernels)?, file.vocab)
            }
            _ => return Ok(None),
        };
        Ok(Some(self.backend.upload(values, width)?))
    }

    /// A reference without a head borrows the candidate's. A server has no logits.
    fn tile_source<'b>(
        &'b self,
        side: &'b Side<B>,
        vocabulary: Range<usize>,
        states: &'b [Matrix<B>],
        saved_states: Option<&'b Matrix<B>>,
    ) -> Result<Option<TileSource<'b, B>>, Error> {
        Ok(Some(match side {
            Side::Server(_) => return Ok(None),
            Side::Model(decoder, place) => TileSource::Head(decoder.head_tile(vocabulary)?, states[*place].view()),
            Side::File(Saved::Logits(file)) => match self.session.readout.zip(saved_states) {
                Some((readout, outputs)) => TileSource::Head(readout.tile(self.backend, vocabulary)?, outputs.view()),
                None => TileSource::File(file),
            },
            Side::File(Saved::Reference(reference)) => {
                let mut head = match (reference.head_tile(self.backend, vocabulary.clone())?, &self.sides[1]) {
                    (Some(head), _) => head,
                    (None, Side::Model(candidate, _)) => candidate.head_tile(vocabulary)?,
                    (None, Side::File(_) | Side::Server(_)) => unreachable!("the head was checked"),
                };
                head.scale = reference.logit_scale;
                head.cap = reference.logit_cap;
                TileSource::Head(head, saved_states.expect("a reference has its states").view())
            }
        }))
    }

    /// The logits of some tokens, which are those `rows` of the hidden states.
    fn logits(
        &self,
        source: &TileSource<B>,
        rows: Range<usize>,
        tokens: Range<usize>,
        vocabulary: Range<usize>,
    ) -> Result<Matrix<B>, Error> {
        match source {
            TileSource::Head(head, states) => Ok(head.logits(states.rows(rows))?),
            TileSource::File(file) => {
                let values = file.tile(&self.session.places[tokens], vocabulary.clone(), self.session.kernels)?;
                Ok(self.backend.upload(values, vocabulary.len())?)
            }
        }
    }
}
