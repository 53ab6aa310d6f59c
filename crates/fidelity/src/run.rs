//! Takes all tokens through one layer before the next, with one model or two side by side.

use std::ops::Range;

use narrowcast_compute::{Backend, Matrix, Routes, tiles};
use narrowcast_decoder::{ActivationStore, Decoder, HEAD_TILE};

use crate::session::Session;
use crate::{Error, LayerReport, Stage};

pub(crate) struct Run<'a, B: Backend> {
    backend: &'a B,
    session: &'a Session<'a>,
    models: Vec<(&'a Decoder<'a, B>, ActivationStore<'a, B>)>,
    steps: u64,
}

impl<'a, B: Backend> Run<'a, B> {
    /// Embeds the tokens.
    pub fn start(backend: &'a B, session: &'a Session, decoders: &[&'a Decoder<'a, B>]) -> Result<Self, Error> {
        let mut models = Vec::new();
        for &decoder in decoders {
            let shape = [session.ids.len(), decoder.runnable.architecture.hidden];
            let scratch = session.schedule.spills.then_some(session.scratch.as_path());
            let mut streams = ActivationStore::new(backend, shape, scratch)?;
            for batch in &session.schedule.batches {
                streams.put(batch.tokens.start, decoder.embed(&session.ids[batch.tokens.clone()])?)?;
            }
            models.push((decoder, streams));
        }
        Ok(Self { backend, session, models, steps: 0 })
    }

    /// How many layers there are to pass.
    pub fn layers(&self) -> usize {
        self.models.iter().map(|(decoder, _)| decoder.runnable.architecture.layers.len()).max().unwrap_or(0)
    }

    /// With two models, gives how far apart they are afterwards.
    pub fn layer(&mut self, layer: usize) -> Result<Option<LayerReport>, Error> {
        match Vec::from_iter(self.models.iter().map(|(decoder, _)| *decoder))[..] {
            [source, candidate] => source.ahead(layer, || candidate.ahead(layer, || self.pass(layer))),
            [only] => only.ahead(layer, || self.pass(layer)),
            _ => Ok(None),
        }
    }

    fn pass(&mut self, layer: usize) -> Result<Option<LayerReport>, Error> {
        let mut distance = 0.0;
        let mut rerouted = None;
        for batch in &self.session.schedule.batches {
            self.step(format!("layer {layer}"));
            let mut results = Vec::new();
            for (decoder, streams) in &mut self.models {
                let mut stream = streams.take(batch.tokens.clone())?;
                let routes = decoder.layer(layer).advance(&mut stream, &batch.lengths)?;
                results.push((stream, routes));
            }
            if let [(source, source_routes), (candidate, routes)] = &results[..] {
                distance +=
                    self.backend.distances(source.view(), candidate.view())?.into_iter().map(f64::from).sum::<f64>();
                if let Some((source_routes, routes)) = source_routes.as_ref().zip(routes.as_ref()) {
                    *rerouted.get_or_insert(0) += changed(source_routes, routes);
                }
            }
            for ((_, streams), (stream, _)) in self.models.iter_mut().zip(results) {
                streams.put(batch.tokens.start, stream)?;
            }
        }
        let tokens = self.session.ids.len() as f64;
        let routing_changed = rerouted.map(|count| count as f64 / tokens);
        Ok((self.models.len() == 2).then_some(LayerReport {
            layer: layer as u64,
            error: distance / tokens,
            routing_changed,
        }))
    }

    /// Gives `read` a few tokens at a time, in order, with each model's final hidden states.
    pub fn finish(
        mut self,
        mut read: impl FnMut(Range<usize>, Vec<Matrix<B>>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        for batch in &self.session.schedule.batches {
            self.step("logits".into());
            let streams = self
                .models
                .iter_mut()
                .map(|(_, streams)| streams.take(batch.tokens.clone()))
                .collect::<Result<Vec<_>, _>>()?;
            for rows in tiles(0..batch.tokens.len(), HEAD_TILE[0]) {
                let states = self
                    .models
                    .iter()
                    .zip(&streams)
                    .map(|((decoder, _), stream)| decoder.finish(stream.view().rows(rows.clone())));
                read(
                    batch.tokens.start + rows.start..batch.tokens.start + rows.end,
                    states.collect::<Result<_, _>>()?,
                )?;
            }
        }
        Ok(())
    }

    fn step(&mut self, name: String) {
        let total = (self.layers() + 1) * self.session.schedule.batches.len();
        (self.session.progress)(Stage { name, done: self.steps, total: total as u64 });
        self.steps += 1;
    }
}

fn changed(source: &Routes, candidate: &Routes) -> usize {
    source
        .experts
        .chunks(source.chosen)
        .zip(candidate.experts.chunks(candidate.chosen))
        .filter(|(left, right)| left != right)
        .count()
}
