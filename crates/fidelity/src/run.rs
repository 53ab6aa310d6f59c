//! Takes all tokens through one layer before the next, with several models side by side.

use std::ops::Range;
use std::sync::Arc;

use narrowcast_compute::{Backend, Matrix, Routes, RowFormat};
use narrowcast_decoder::{ActivationPool, ActivationStore, CachePeaks, Decoder};

use crate::session::Session;
use crate::{Error, LayerReport, Stage};

/// A model, and its state for every token.
struct RunningModel<'a, B: Backend> {
    decoder: &'a Decoder<'a, B>,
    /// The residual stream, and then what its layers share.
    state: Vec<Stream<B>>,
}

impl<B: Backend> RunningModel<'_, B> {
    fn put(&mut self, first: usize, batch: Vec<Matrix<B>>) -> Result<(), Error> {
        self.state.iter_mut().zip(batch).try_for_each(|(stream, values)| stream.put(first, values))
    }
}

enum Stream<B: Backend> {
    /// That of a run with one batch, which needs no copy. It is `None` while the batch is at work.
    Whole(Option<Matrix<B>>),
    Stored(ActivationStore<B>),
}

impl<B: Backend> Stream<B> {
    const PRESENT: &'static str = "a batch that was taken is put back before its next use";

    fn copy(&self, backend: &B, tokens: Range<usize>) -> Result<Matrix<B>, narrowcast_decoder::Error> {
        match self {
            Self::Whole(values) => Ok(backend.splice(&[values.as_ref().expect(Self::PRESENT).view()])?),
            Self::Stored(store) => store.read(tokens),
        }
    }

    fn take(&mut self, tokens: Range<usize>) -> Result<Matrix<B>, Error> {
        match self {
            Self::Whole(values) => Ok(values.take().expect(Self::PRESENT)),
            Self::Stored(store) => Ok(store.read(tokens)?),
        }
    }

    fn put(&mut self, first: usize, batch: Matrix<B>) -> Result<(), Error> {
        match self {
            Self::Whole(values) => *values = Some(batch),
            Self::Stored(store) => store.write(first, batch.view())?,
        }
        Ok(())
    }
}

pub(crate) struct Run<'a, B: Backend> {
    backend: &'a B,
    session: &'a Session<'a>,
    pool: Arc<ActivationPool<B>>,
    /// How many there are to pass.
    pub layers: usize,
    /// Each is known by its place here.
    models: Vec<RunningModel<'a, B>>,
    /// The two models whose streams are compared after each layer.
    pub compared: Option<[usize; 2]>,
    steps_done: u64,
}

/// A model, and where to note the largest keys and values that it caches.
pub(crate) type Watched<'a, B> = Option<(usize, &'a CachePeaks<B>)>;

impl<'a, B: Backend> Run<'a, B> {
    pub fn new(backend: &'a B, session: &'a Session, layers: usize) -> Self {
        let pool = ActivationPool::new(backend, session.schedule.tiers, &session.scratch);
        Self { backend, session, pool, layers, models: Vec::new(), compared: None, steps_done: 0 }
    }

    /// Adds a model before the first layer, and gives its place.
    pub fn start(&mut self, decoder: &'a Decoder<'a, B>) -> Result<usize, Error> {
        let session = self.session;
        let model = self.running(decoder, |tokens| decoder.start(&session.ids[tokens], &session.state_widths))?;
        Ok(self.add(model))
    }

    /// Adds a model that has had the same weights as another so far, and gives its place.
    pub fn fork(&mut self, decoder: &'a Decoder<'a, B>, other: usize) -> Result<usize, Error> {
        let streams = &self.models[other].state;
        let model = self.running(decoder, |tokens| {
            streams.iter().map(|stream| stream.copy(self.backend, tokens.clone())).collect()
        })?;
        Ok(self.add(model))
    }

    fn add(&mut self, model: RunningModel<'a, B>) -> usize {
        self.models.push(model);
        self.models.len() - 1
    }

    fn running(
        &self,
        decoder: &'a Decoder<'a, B>,
        state_of: impl Fn(Range<usize>) -> Result<Vec<Matrix<B>>, narrowcast_decoder::Error>,
    ) -> Result<RunningModel<'a, B>, Error> {
        let Session { ids, schedule, state_widths, .. } = self.session;
        let new_stream = |&width: &usize| match schedule.batches.len() {
            1 => Ok(Stream::Whole(None)),
            _ => ActivationStore::new(&self.pool, ids.len(), RowFormat::f32(width)).map(Stream::Stored),
        };
        let mut model = RunningModel { decoder, state: state_widths.iter().map(new_stream).collect::<Result<_, _>>()? };
        for batch in &schedule.batches {
            model.put(batch.tokens.start, state_of(batch.tokens.clone())?)?;
        }
        Ok(model)
    }

    /// Takes every token through a layer. Gives how far apart the compared models are afterwards.
    pub fn layer(&mut self, layer: usize, watched: Watched<B>) -> Result<Option<LayerReport>, Error> {
        self.stage_and_pass(0, layer, watched)
    }

    /// Passes a layer while the models from `first` on send their next one to the device.
    fn stage_and_pass(
        &mut self,
        first: usize,
        layer: usize,
        watched: Watched<B>,
    ) -> Result<Option<LayerReport>, Error> {
        match self.models.get(first).map(|model| model.decoder) {
            Some(decoder) => decoder.ahead(layer, || self.stage_and_pass(first + 1, layer, watched)),
            None => self.pass(layer, watched),
        }
    }

    fn pass(&mut self, layer: usize, watched: Watched<B>) -> Result<Option<LayerReport>, Error> {
        let mut total_distance = 0.0;
        let mut rerouted = None;
        for batch in &self.session.schedule.batches {
            self.report_step(format!("layer {layer}"));
            let mut outputs = Vec::new();
            let mut routes = Vec::new();
            for (place, model) in self.models.iter_mut().enumerate() {
                let peaks = watched.and_then(|(watched_place, peaks)| (watched_place == place).then_some(peaks));
                let runner = model.decoder.layer(layer).watched(peaks);
                let taken = model.state.iter_mut().map(|stream| stream.take(batch.tokens.clone()));
                let mut values = taken.collect::<Result<Vec<_>, _>>()?;
                routes.push(runner.advance(&mut values, &self.session.ids[batch.tokens.clone()], &batch.lengths)?);
                outputs.push(values);
            }
            if let Some([source, candidate]) = self.compared {
                let distances = self.backend.distances(outputs[source][0].view(), outputs[candidate][0].view())?;
                total_distance += distances.into_iter().map(f64::from).sum::<f64>();
                if let [Some(source_routes), Some(candidate_routes)] = [&routes[source], &routes[candidate]] {
                    *rerouted.get_or_insert(0) += rerouted_tokens(source_routes, candidate_routes);
                }
            }
            for (model, values) in self.models.iter_mut().zip(outputs) {
                model.put(batch.tokens.start, values)?;
            }
        }
        let tokens = self.session.ids.len() as f64;
        let routing_changed = rerouted.map(|count| count as f64 / tokens);
        Ok(self.compared.map(|_| LayerReport { layer: layer as u64, error: total_distance / tokens, routing_changed }))
    }

    /// Gives `read` the tokens of each batch, in order, with each model's final hidden states.
    pub fn finish(
        mut self,
        mut read: impl FnMut(Range<usize>, Vec<Matrix<B>>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        for batch in &self.session.schedule.batches {
            self.report_step("logits".into());
            let mut states = Vec::new();
            for model in &mut self.models {
                states.push(model.decoder.finish(model.state[0].take(batch.tokens.clone())?.view())?);
            }
            read(batch.tokens.clone(), states)?;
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
