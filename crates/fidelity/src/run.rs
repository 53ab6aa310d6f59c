//! Takes all tokens through one layer before the next, with several models side by side.

use std::ops::Range;

use narrowcast_compute::{Backend, Matrix, Routes, tiles};
use narrowcast_decoder::{ActivationStore, CachePeaks, Decoder, HEAD_TILE};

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
    /// How many there are to pass.
    pub layers: usize,
    /// Each is known by its place here.
    models: Vec<RunningModel<'a, B>>,
    /// The two models whose streams are compared after each layer.
    pub compared: Option<[usize; 2]>,
    steps_done: u64,
}

/// A model, and where to note the largest keys and values that it caches.
pub(crate) type Watched<'a> = Option<(usize, &'a CachePeaks)>;

impl<'a, B: Backend> Run<'a, B> {
    pub fn new(backend: &'a B, session: &'a Session, layers: usize) -> Self {
        Self { backend, session, layers, models: Vec::new(), compared: None, steps_done: 0 }
    }

    /// Adds a model before the first layer, and gives its place.
    pub fn start(&mut self, decoder: &'a Decoder<'a, B>) -> Result<usize, Error> {
        self.add(decoder, |run, tokens| decoder.embed(&run.session.ids[tokens]))
    }

    /// Adds a model that has had the same weights as another so far, and gives its place.
    pub fn fork(&mut self, decoder: &'a Decoder<'a, B>, other: usize) -> Result<usize, Error> {
        self.add(decoder, |run, tokens| run.models[other].stream.read(tokens))
    }

    fn add(
        &mut self,
        decoder: &'a Decoder<'a, B>,
        values_of: impl Fn(&Self, Range<usize>) -> Result<Matrix<B>, narrowcast_decoder::Error>,
    ) -> Result<usize, Error> {
        let scratch = self.session.schedule.spills.then_some(self.session.scratch.as_path());
        let shape = [self.session.ids.len(), decoder.runnable.architecture.hidden];
        let mut stream = ActivationStore::new(self.backend, shape, scratch)?;
        for batch in &self.session.schedule.batches {
            stream.put(batch.tokens.start, values_of(self, batch.tokens.clone())?)?;
        }
        self.models.push(RunningModel { decoder, stream });
        Ok(self.models.len() - 1)
    }

    /// Takes every token through a layer. Gives how far apart the compared models are afterwards.
    pub fn layer(&mut self, layer: usize, watched: Watched) -> Result<Option<LayerReport>, Error> {
        self.stage_and_pass(0, layer, watched)
    }

    /// Passes a layer while the models from `first` on send their next one to the device.
    fn stage_and_pass(&mut self, first: usize, layer: usize, watched: Watched) -> Result<Option<LayerReport>, Error> {
        match self.models.get(first).map(|model| model.decoder) {
            Some(decoder) => decoder.ahead(layer, || self.stage_and_pass(first + 1, layer, watched)),
            None => self.pass(layer, watched),
        }
    }

    fn pass(&mut self, layer: usize, watched: Watched) -> Result<Option<LayerReport>, Error> {
        let mut total_distance = 0.0;
        let mut rerouted = None;
        for batch in &self.session.schedule.batches {
            self.report_step(format!("layer {layer}"));
            let mut outputs = Vec::new();
            let mut routes = Vec::new();
            for (place, model) in self.models.iter_mut().enumerate() {
                let runner = match watched {
                    Some((watched_place, peaks)) if watched_place == place => model.decoder.layer(layer).watched(peaks),
                    _ => model.decoder.layer(layer),
                };
                let mut values = model.stream.take(batch.tokens.clone())?;
                routes.push(runner.advance(&mut values, &batch.lengths)?);
                outputs.push(values);
            }
            if let Some([source, candidate]) = self.compared {
                let distances = self.backend.distances(outputs[source].view(), outputs[candidate].view())?;
                total_distance += distances.into_iter().map(f64::from).sum::<f64>();
                if let [Some(source_routes), Some(candidate_routes)] = [&routes[source], &routes[candidate]] {
                    *rerouted.get_or_insert(0) += rerouted_tokens(source_routes, candidate_routes);
                }
            }
            for (model, values) in self.models.iter_mut().zip(outputs) {
                model.stream.put(batch.tokens.start, values)?;
            }
        }
        let tokens = self.session.ids.len() as f64;
        let routing_changed = rerouted.map(|count| count as f64 / tokens);
        Ok(self.compared.map(|_| LayerReport { layer: layer as u64, error: total_distance / tokens, routing_changed }))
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
        let total = (self.layers + 1) * self.session.schedule.batches.len();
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
