//! Runs the two sides, the baseline and any base on the same tokens, and sums up each token's distributions.

use narrowcast_compute::{Backend, LogitSums};
use narrowcast_decoder::{CachePeaks, Decoder, Readout, RunnableModel};
use narrowcast_weights::Overrides;
use serde::{Deserialize, Serialize};

use crate::baseline::{BaseWeights, PlainRounding, RoundedBase, SimulatedRounding};
use crate::compare::{CANDIDATE, SOURCE};
use crate::run::Run;
use crate::side::{Side, Sides};
use crate::tensors::{TensorComparison, TensorFindings, Turn};
use crate::top_logprobs::Coverage;
use crate::{BaselineKind, Comparison, Error, LayerReport, Session, UnusedTensors, figures};

/// What a run has found. Each list of sums has an entry for each token.
#[derive(Serialize, Deserialize)]
pub(crate) struct Measurements {
    /// Of the source and the candidate.
    pub sums: Vec<LogitSums>,
    /// Of the baseline and what it was made from.
    pub baseline: Option<(BaselineKind, Vec<LogitSums>)>,
    pub base: Option<BaseSums>,
    pub layers: Vec<LayerReport>,
    /// For each layer, the largest key and value that the candidate cached, if it has KV-cache scales.
    pub cache_peaks: Vec<[f32; 2]>,
    pub tensors: Option<TensorFindings>,
    pub unused: Vec<UnusedTensors>,
    /// Of the source and a server.
    #[serde(skip)]
    pub coverage: Coverage,
}

/// Each is named for the two sides of its divergence.
#[derive(Serialize, Deserialize)]
pub(crate) struct BaseSums {
    pub source_base: Vec<LogitSums>,
    pub base_source: Vec<LogitSums>,
    pub base_candidate: Vec<LogitSums>,
    pub source_rounded_base: Vec<LogitSums>,
}

/// The models that may run.
struct Decoders<'a, B: Backend> {
    /// `None` for a side that a file stands in for.
    sides: [Option<Decoder<'a, B>>; 2],
    baseline: Option<Decoder<'a, B>>,
    /// The base, and its own conversion.
    base: Option<[Decoder<'a, B>; 2]>,
}

pub(crate) fn measure<B: Backend>(
    comparison: &Comparison,
    backend: &B,
    session: &Session,
) -> Result<Measurements, Error> {
    let [source, candidate] = comparison.models;
    let kernels = session.kernels;
    let rounding = source.map(|source| PlainRounding::new(source.model, candidate.map(|side| side.model), kernels));
    let simulated = candidate.map(|candidate| SimulatedRounding { candidate: candidate.model, kernels });
    let base = source.zip(comparison.base).map(|(source, base)| BaseWeights::new(source.model, base.model, kernels));
    let rounded_base = base.as_ref().zip(rounding.as_ref()).map(|(base, rounding)| RoundedBase { base, rounding });
    // Whatever is rounded as the candidate is, is also served as it is.
    let as_served = source.map(|source| source.with_input_roundings_of(candidate.unwrap_or(source)));

    let decoder = |model, rounds_inputs| Decoder::new(model, backend, session.schedule.limits, rounds_inputs);
    let quantized = |model, weights| decoder(model, comparison.rounds_inputs).with_overrides(weights);
    let running = comparison.running_sides();
    let decoders = Decoders {
        sides: [SOURCE, CANDIDATE]
            .map(|side| Some(decoder(running[side]?, side == CANDIDATE && comparison.rounds_inputs))),
        baseline: match as_served.as_ref().zip(rounding.as_ref()) {
            Some((model, rounding)) => Some(quantized(model, rounding as &dyn Overrides)),
            None => candidate.zip(simulated.as_ref()).map(|(model, noise)| quantized(model, noise)),
        },
        base: as_served
            .as_ref()
            .zip(rounded_base.as_ref())
            .map(|(model, rounded)| [decoder(model, false).with_overrides(rounded.base), quantized(model, rounded)]),
    };
    let tensors = source.zip(candidate).map(|(source, candidate)| {
        TensorComparison::new([source, candidate], base.as_ref(), comparison.thresholds.max_tensor_error, kernels)
    });
    let layers = source.or(candidate).map_or(0, |model| model.architecture.layers.len());
    let measuring = Measuring {
        comparison,
        decoders: &decoders,
        run: Run::new(backend, session, layers),
        sides: Sides {
            backend,
            session,
            vocab: session.readout.map_or(comparison.vocab, Readout::classes),
            sides: Vec::new(),
        },
        tensors,
        baseline_side: None,
    };
    measuring.run_to_end()
}

/// Compares the tensors of two checkpoints, and runs neither.
pub(crate) fn measure_tensors(comparison: &Comparison, session: &Session) -> Result<Option<TensorFindings>, Error> {
    let [Some(source), Some(candidate)] = comparison.models else { return Ok(None) };
    let base = comparison.base.map(|base| BaseWeights::new(source.model, base.model, session.kernels));
    let limit = comparison.thresholds.max_tensor_error;
    let mut tensors = TensorComparison::new([source, candidate], base.as_ref(), limit, session.kernels);
    tensors.compare_through(Turn::Last)?;
    Ok(Some(tensors.finish()))
}

struct Measuring<'a, 'b, B: Backend> {
    comparison: &'a Comparison<'a>,
    decoders: &'a Decoders<'a, B>,
    run: Run<'a, B>,
    sides: Sides<'a, B>,
    tensors: Option<TensorComparison<'b>>,
    /// `None` for as long as the candidate is the baseline, bit for bit. That then needs no pass of its own.
    baseline_side: Option<usize>,
}

impl<'a, B: Backend> Measuring<'a, '_, B> {
    fn run_to_end(mut self) -> Result<Measurements, Error> {
        self.start_sides()?;
        let base_sides = match &self.decoders.base {
            Some([base, rounded]) => Some([self.start(base)?, self.start(rounded)?]),
            None => None,
        };
        let has_kv_scales = |model: &RunnableModel| model.model.kv_scale_name().is_some();
        let watched = self.place_of(CANDIDATE).filter(|_| self.comparison.models[CANDIDATE].is_some_and(has_kv_scales));
        let mut layers = Vec::new();
        let mut cache_peaks = Vec::new();
        // A layer's weights are compared just before it runs, while they are in the page cache for the decoder anyway.
        for layer in 0..self.run.layers {
            self.compare_tensors(Turn::Layer(layer))?;
            let peaks = watched.map(|_| CachePeaks::new(self.sides.backend)).transpose()?;
            layers.extend(self.run.layer(layer, watched.zip(peaks.as_ref()))?);
            cache_peaks.push(peaks.map_or(Ok([0.0; 2]), |peaks| peaks.get())?);
        }
        self.compare_tensors(Turn::Last)?;

        let kind = self.comparison.baseline_kind();
        let made_from = if kind == Some(BaselineKind::SimulatedRounding) { CANDIDATE } else { SOURCE };
        let mut pairs = vec![[SOURCE, CANDIDATE]];
        pairs.extend(self.baseline_side.map(|baseline| [made_from, baseline]));
        if let Some([base, rounded]) = base_sides {
            pairs.extend([[SOURCE, base], [base, SOURCE], [base, CANDIDATE], [SOURCE, rounded]]);
        }
        let mut all_sums = vec![Vec::new(); pairs.len()];
        let mut coverages = vec![Coverage::default(); pairs.len()];
        self.run.finish(|tokens, states| {
            for (sums, more) in all_sums.iter_mut().zip(self.sides.compare(&pairs, tokens, &states, &mut coverages)?) {
                sums.extend(more);
            }
            Ok(())
        })?;

        let mut all_sums = all_sums.into_iter();
        let mut next = || all_sums.next().expect("each pair has its sums");
        let sums = next();
        let baseline = kind.map(|kind| (kind, if self.baseline_side.is_some() { next() } else { sums.clone() }));
        let base = base_sides.map(|_| BaseSums {
            source_base: next(),
            base_source: next(),
            base_candidate: next(),
            source_rounded_base: next(),
        });
        let unused = self.decoders.sides[CANDIDATE].as_ref().map(figures::unused).unwrap_or_default();
        let tensors = self.tensors.map(TensorComparison::finish);
        Ok(Measurements { sums, baseline, base, layers, cache_peaks, tensors, unused, coverage: coverages[0] })
    }

    /// Starts the source, the candidate and, unless it may turn out to be the candidate, the baseline.
    fn start_sides(&mut self) -> Result<(), Error> {
        for (decoder, file) in self.decoders.sides.iter().zip(self.comparison.stand_ins) {
            match (decoder, file) {
                (Some(decoder), _) => self.start(decoder)?,
                (None, Some(file)) => self.sides.add(Side::File(file)),
                (None, None) => self.sides.add(Side::Server(self.comparison.server.expect("nothing else is left"))),
            };
        }
        self.run.compared = self.place_of(SOURCE).zip(self.place_of(CANDIDATE)).map(Into::into);
        let mut is_candidate =
            matches!(self.comparison.models, [Some(source), Some(candidate)] if source.settings == candidate.settings);
        if let Some(tensors) = &mut self.tensors {
            tensors.compare_through(Turn::Embedding)?;
            is_candidate &= tensors.is_baseline_so_far();
        }
        if let Some(baseline) = self.decoders.baseline.as_ref().filter(|_| !is_candidate) {
            self.baseline_side = Some(self.start(baseline)?);
        }
        Ok(())
    }

    /// Gives its number among the sides.
    fn start(&mut self, decoder: &'a Decoder<'a, B>) -> Result<usize, Error> {
        Ok(self.sides.add(Side::Model(decoder, self.run.start(decoder)?)))
    }

    /// A side's place in the run, unless it is a file.
    fn place_of(&self, side: usize) -> Option<usize> {
        if let Side::Model(_, place) = self.sides.sides[side] { Some(place) } else { None }
    }

    /// The baseline parts from the candidate where their weights first differ.
    fn compare_tensors(&mut self, last: Turn) -> Result<(), Error> {
        let Some(tensors) = &mut self.tensors else { return Ok(()) };
        tensors.compare_through(last)?;
        if self.baseline_side.is_none()
            && !tensors.is_baseline_so_far()
            && let Some((baseline, candidate)) = self.decoders.baseline.as_ref().zip(self.place_of(CANDIDATE))
        {
            let place = self.run.fork(baseline, candidate)?;
            self.baseline_side = Some(self.sides.add(Side::Model(baseline, place)));
        }
        Ok(())
    }
}
