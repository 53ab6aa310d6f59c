//! The state between layers: each model's activations, and the findings.

use std::sync::{Arc, Mutex};

use narrowcast_arch::Role;
use narrowcast_codec::{E4M3, Loss};
use narrowcast_compute::{Backend, tiles};
use narrowcast_decoder::{ActivationPool, CachePeaks, Decoder, InputPeaks};
use narrowcast_weights::{StashedWeight, Weight};

use crate::layer::LayerCalibration;
use crate::states::States;
use crate::survey::{digest, survey};
use crate::{CalibrationSetup, Error, Findings, Phase, Treatment, held_out, input_scales};

/// The source, the calibrated model and the plainly rounded one.
const HELD_OUT_STREAMS: usize = 3;

const DRAFT_LAYER: &str = "rounded to nearest: text does not run a multi-token-prediction layer";
const OUTSIDE_LAYERS: &str = "rounded to nearest: the embedding and the head are not calibrated";

/// A calibration in progress.
pub struct Calibration<'a, B: Backend> {
    /// At the setup's precision.
    backend: B,
    setup: &'a CalibrationSetup<'a>,
    pool: Arc<ActivationPool<B>>,
    source: Decoder<'a, B>,
    /// The source, with the stash's weights in place of its own.
    quantized: Decoder<'a, B>,
    /// The source's and the quantized model's. Without GPTQ, the second alone.
    states: States<'a, B>,
    /// Those two on the held-out tokens, and the plainly rounded model's.
    held_out_states: States<'a, B>,
    /// What it has learned.
    pub findings: Findings,
}

impl<'a, B: Backend> Calibration<'a, B> {
    /// With the findings of an earlier run, follow with [`Self::restore`].
    pub fn new(backend: &B, setup: &'a CalibrationSetup<'a>, findings: Findings) -> Result<Self, Error> {
        let stream_count = if setup.gptq { 2 } else { 1 };
        let backend = backend.with_precision(setup.precision);
        let pool = ActivationPool::new(&backend, setup.memory.tiers, setup.scratch);
        // The streams come first and so get the fastest memory, since experts read and change their rows out of order.
        Ok(Self {
            setup,
            states: States::new(&pool, setup, setup.sequences, stream_count)?,
            held_out_states: States::new(&pool, setup, setup.held_out, HELD_OUT_STREAMS)?,
            source: setup.source_decoder(&backend),
            quantized: setup.quantized_decoder(&backend, setup.stash),
            backend,
            pool,
            findings,
        })
    }

    /// Whether every layer is done.
    pub fn is_finished(&self) -> bool {
        self.findings.layers() == self.setup.runnable.architecture.layers.len()
    }

    /// Whether the finished layers still have the weights that they had.
    pub fn source_is_unchanged(setup: &CalibrationSetup, findings: &Findings) -> Result<bool, Error> {
        let mut digests = Vec::new();
        for layer in 0..findings.layers() {
            digests.push(digest(&survey(setup, layer)?));
        }
        Ok(digests == findings.digests)
    }

    /// Gives `write` the activations that the next layer needs, a piece at a time.
    pub fn save<E: From<Error>>(&self, mut write: impl FnMut(&[u8]) -> Result<(), E>) -> Result<(), E> {
        if self.is_finished() {
            return Ok(());
        }
        for stream in self.states.parts.iter().chain(&self.held_out_states.parts).flatten() {
            for rows in tiles(0..stream.rows, self.setup.memory.sizes.chunk_tokens) {
                let values = self.backend.download(stream.read(rows)?.view()).map_err(Error::from)?;
                write(bytemuck::cast_slice(&values))?;
            }
        }
        Ok(())
    }

    /// Has `read` fill the pieces that [`Self::save`] gave.
    pub fn restore<E: From<Error>>(&mut self, mut read: impl FnMut(&mut [u8]) -> Result<(), E>) -> Result<(), E> {
        if self.is_finished() {
            return Ok(());
        }
        for stream in self.states.parts.iter_mut().chain(&mut self.held_out_states.parts).flatten() {
            let hidden = stream.format.columns;
            for rows in tiles(0..stream.rows, self.setup.memory.sizes.chunk_tokens) {
                let mut values = vec![0.0; rows.len() * hidden];
                read(bytemuck::cast_slice_mut(&mut values))?;
                let piece = self.backend.upload(values, hidden).map_err(Error::from)?;
                stream.write(rows.start, piece.view())?;
            }
        }
        Ok(())
    }

    /// Does the next layer, and after the last one the evaluation on the held-out tokens.
    pub fn step(&mut self) -> Result<(), Error> {
        let setup = self.setup;
        let index = self.findings.layers();
        (setup.begin_phase)(Phase::Reading);
        let weights = survey(setup, index)?;
        if index == 0 {
            self.states.start(&self.source)?;
            self.held_out_states.start(&self.source)?;
        }
        let plain_rounding = setup.plain_rounding(index);
        let plainly_rounded = setup.quantized_decoder(&self.backend, &plain_rounding);
        let input_peaks = InputPeaks::new(&self.backend);
        let peaks = self.kv_scales(index).next().map(|_| CachePeaks::new(&self.backend)).transpose()?;

        let loads = if setup.gptq {
            let (streams, shared) = self.states.parts.split_first_mut().expect("a state starts with its stream");
            let layer = LayerCalibration {
                backend: &self.backend,
                setup,
                pool: &self.pool,
                index,
                weights: &weights,
                sites: setup.layer(index).smoothing_sites(setup.runnable.architecture.hidden),
                chunks: &setup.chunks(setup.sequences),
                ids: &self.states.ids,
                shared: Mutex::new(shared),
                decoders: [&self.source, &self.quantized],
                layers: [
                    self.source.layer(index),
                    self.quantized.layer(index).watched(peaks.as_ref()).with_input_peaks(&input_peaks),
                ],
                findings: Mutex::new(&mut self.findings),
            };
            layer.run(streams.as_mut_slice().try_into().expect("GPTQ keeps a stream for each of its two models"))?
        } else {
            let layer = plainly_rounded.layer(index).watched(peaks.as_ref()).with_input_peaks(&input_peaks);
            self.states.advance(0, index, &layer)?
        };

        (setup.begin_phase)(Phase::HeldOut);
        let decoders = [&self.source, &self.quantized, &plainly_rounded];
        for (model, decoder) in decoders.into_iter().enumerate() {
            self.held_out_states.advance(model, index, &decoder.layer(index))?;
        }
        if let Some(peaks) = peaks {
            self.stash_kv_scales(index, peaks.get()?)?;
        }
        input_scales::stash(setup, index, &input_peaks.get()?, &loads, &mut self.findings)?;
        self.findings.digests.push(digest(&weights));
        self.findings.loads.push(loads);
        if self.is_finished() {
            self.finish()?;
        }
        Ok(())
    }

    /// The tensors for a layer's KV-cache scales, if those are to be measured.
    fn kv_scales(&self, layer: usize) -> impl Iterator<Item = &'a Weight> + use<'a, B> {
        self.setup.runnable.model.weights.iter().filter(move |weight| {
            weight.spec.role == Role::KvScale && weight.is_measured() && weight.spec.site.layer == Some(layer)
        })
    }

    /// Each scale maps the largest magnitude that the layer cached to FP8's largest value.
    fn stash_kv_scales(&self, layer: usize, peaks: [f32; 2]) -> Result<(), Error> {
        for (weight, peak) in self.kv_scales(layer).zip(peaks) {
            if !peak.is_finite() {
                return Err(self.setup.overflow());
            }
            let measured = peak / E4M3.largest();
            let scale = if measured.is_normal() { measured } else { 1.0 };
            let data = scale.to_le_bytes().to_vec();
            let stashed = StashedWeight { format: None, data, scales: Vec::new(), loss: Loss::default() };
            self.setup.stash.put(weight, &stashed)?;
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<(), Error> {
        for (weight, treatment) in self.setup.weights() {
            let is_rounded = self.setup.gptq && matches!(treatment, Treatment::Quantize(..));
            if is_rounded && weight.spec.site.draft {
                self.findings.record_fallback(DRAFT_LAYER, weight);
            } else if is_rounded && weight.spec.spans_vocabulary() {
                self.findings.record_fallback(OUTSIDE_LAYERS, weight);
            }
        }
        if let Some(streams) = self.held_out_states.parts.first() {
            let counted = self.setup.counted_held_out;
            let pass_tokens = self.setup.memory.sizes.pass_tokens;
            self.findings.held_out = held_out::evaluate(&self.backend, &self.source, streams, counted, pass_tokens)?;
        }
        self.states.parts.clear();
        self.held_out_states.parts.clear();
        Ok(())
    }
}
