//! Takes all tokens through one layer before the next, with one model or two side by side.

use std::ops::Range;

use narrowcast_compute::{Backend, Matrix, Routes, tiles};
use narrowcast_decoder::{ActivationStore, Decoder, HEAD_TILE};

use crate::session::Session;
use crate::{Error, LayerReport, Stage};

/// A model, and its residual stream for every token.
struct RunningModel<'a, B: Backend> {
    decoder: &'a Decoder<'a, B>,
    stream: ActivationStore<'a, B>,
}

pub(crate) struct Run<'a, B: Backend> {
    backend: &'a B,
    session: &'a Session<'a>,
    /// With two, the source is the first.
    models: Vec<RunningModel<'a, B>>,
    steps_done: u64,
}

impl<'a, B: Backend> Run<'a, B> {
    /// Embeds the tokens.
    pub fn start(backend: &'a B, session: &'a Session, decoders: &[&'a Decoder<'a, B>]) -> Result<Self, Error> {
        let scratch = session.schedule.spills.then_some(session.scratch.as_path());
        let mut models = Vec::new();
        for &decoder in decoders {
            let shape = [session.ids.len(), decoder.runnable.architecture.hidden];
            let mut stream = ActivationStore::new(backend, shape, scratch)?;
            for batch in &session.schedule.batches {
                stream.put(batch.tokens.start, decoder.embed(&session.ids[batch.tokens.clone()])?)?;
            }
            models.push(RunningModel { decoder, stream });
        }
        Ok(Self { backend, session, models, steps_done: 0 })
    }

    /// How many layers there are to pass.
    pub fn layers(&self) -> usize {
        self.models.iter().map(|model| model.decoder.runnable.architecture.layers.len()).max().unwrap_or(0)
    }

    /// Takes every token through a layer. With two models, gives how far apart they are afterwards.
    pub fn layer(&mut self, layer: usize) -> Result<Option<LayerReport>, Error> {
        let decoders: Vec<_> = self.models.iter().map(|model| model.decoder).collect();
        match decoders[..] {
            [source, candidate] => source.ahead(layer, || candidate.ahead(layer, || self.pass(layer))),
            [only] => only.ahead(layer, || self.pass(layer)),
            _ => Ok(None),
        }
    }

    fn pass(&mut self, layer: usize) -> Result<Option<LayerReport>, Error> {
        let mut total_distance = 0.0;
        let mut rerouted = None;
        for batch in &self.session.schedule.batches {
            self.report_step(format!("layer {layer}"));
            let mut outputs = Vec::new();
            let mut routes = Vec::new();
            for model in &mut self.models {
                let mut values = model.stream.take(batch.tokens.clone())?;
                routes.push(model.decoder.layer(layer).advance(&mut values, &batch.lengths)?);
                outputs.push(values);
            }
            if let [source, candidate] = &outputs[..] {
                let distances = self.backend.distances(source.view(), candidate.view())?;
                total_distance += distances.into_iter().map(f64::from).sum::<f64>();
            }
            if let [Some(source), Some(candidate)] = &routes[..] {
                *rerouted.get_or_insert(0) += rerouted_tokens(source, candidate);
            }
            for (model, values) in self.models.iter_mut().zip(outputs) {
                model.stream.put(batch.tokens.start, values)?;
            }
        }
        if self.models.len() != 2 {
            return Ok(None);
        }
        let tokens = self.session.ids.len() as f64;
        let routing_changed = rerouted.map(|count| count as f64 / tokens);
        Ok(Some(LayerReport { layer: layer as u64, error: total_distance / tokens, routing_changed }))
    }

    /// Gives `read` a few tokens at a time, in order, with each model's final hidden states.
    pub fn finish(
        mut self,
        mut read: impl FnMut(Range<usize>, Vec<Matrix<B>>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let [tile_tokens, _] = HEAD_TILE;
        for batch in &self.session.schedule.batches {
            self.report_step("logits".into());
            let mut outputs = Vec::new();
            for model in &mut self.models {
                outputs.push(model.stream.take(batch.tokens.clone())?);
            }
            let first = batch.tokens.start;
            for rows in tiles(0..batch.tokens.len(), tile_tokens) {
                let mut states = Vec::new();
                for (model, values) in self.models.iter().zip(&outputs) {
                    states.push(model.decoder.finish(values.view().rows(rows.clone()))?);
                }
                read(first + rows.start..first + rows.end, states)?;
            }
        }
        Ok(())
    }

    fn report_step(&mut self, name: String) {
        // Each batch passes every layer, and then the head.
        let total = (self.layers() + 1) * self.session.schedule.batches.len();
        (self.session.progress)(Stage { name, done: self.steps_done, total: total as u64 });
        self.steps_done += 1;
    }
}

/// How many tokens have another set of experts in the candidate.
fn rerouted_tokens(source: &Routes, candidate: &Routes) -> usize {
    let source_choices = source.experts.chunks(source.chosen);
    let candidate_choices = candidate.experts.chunks(candidate.chosen);
    source_choices.zip(candidate_choices).filter(|(left, right)| left != right).count()
}
