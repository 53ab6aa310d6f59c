//! The state between layers: each model's residual stream, and the findings.

use std::sync::Mutex;

use narrowcast_arch::Role;
use narrowcast_codec::{E4M3, Loss};
use narrowcast_compute::{Backend, tiles};
use narrowcast_decoder::{ActivationStore, Batch, CachePeaks, Decoder, LayerRunner};
use narrowcast_weights::StashedWeight;

use crate::layer::{BothModels, LayerCalibration};
use crate::plain_rounding::PlainRounding;
use crate::setup::chunks;
use crate::survey::{digest, survey};
use crate::{CalibrationSetup, Error, Findings, Treatment, held_out};

/// How many rows of a stream are saved or restored at once, so that no second copy of the whole is needed.
const SAVED_ROWS: usize = 256;
/// The source, the calibrated model and the plainly rounded one.
const HELD_OUT_STREAMS: usize = 3;

const DRAFT_LAYER: &str = "rounded to nearest: text does not run a multi-token-prediction layer";

/// A calibration in progress.
pub struct Calibration<'a, B: Backend> {
    backend: &'a B,
    setup: &'a CalibrationSetup<'a>,
    source: Decoder<'a, B>,
    /// The source, with the stash's weights in place of its own.
    quantized: Decoder<'a, B>,
    /// The source's and the quantized model's. Without GPTQ, the second alone.
    streams: Vec<ActivationStore<'a, B>>,
    /// Those two on the held-out tokens, and the plainly rounded model's. Empty if no tokens are held out.
    held_out_streams: Vec<ActivationStore<'a, B>>,
    /// What it has learned.
    pub findings: Findings,
}

impl<'a, B: Backend> Calibration<'a, B> {
    /// With the findings of an earlier run, follow with [`Self::restore`].
    pub fn new(backend: &'a B, setup: &'a CalibrationSetup<'a>, findings: Findings) -> Result<Self, Error> {
        let stream_count = if setup.gptq { 2 } else { 1 };
        Ok(Self {
            backend,
            setup,
            streams: new_streams(backend, setup, setup.sequences, stream_count)?,
            held_out_streams: new_streams(backend, setup, setup.held_out, HELD_OUT_STREAMS)?,
            source: setup.decoder(backend),
            quantized: setup.decoder(backend).with_overrides(setup.stash),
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
        for stream in self.streams.iter().chain(&self.held_out_streams) {
            let [tokens, _] = stream.shape;
            for rows in tiles(0..tokens, SAVED_ROWS) {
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
        for stream in self.streams.iter_mut().chain(&mut self.held_out_streams) {
            let [tokens, hidden] = stream.shape;
            for rows in tiles(0..tokens, SAVED_ROWS) {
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
        let weights = survey(setup, index)?;
        if index == 0 {
            self.embed()?;
        }
        let plain_rounding = PlainRounding::new(setup, index);
        let peaks = CachePeaks::default();
        let plainly_rounded = setup.decoder(self.backend).with_overrides(&plain_rounding);

        let calibration_chunks = chunks::<B>(setup.sequences);
        let loads = if setup.gptq {
            let streams: &mut BothModels<B> =
                self.streams.as_mut_slice().try_into().expect("GPTQ keeps a stream for each of its two models");
            let layer = LayerCalibration {
                backend: self.backend,
                setup,
                index,
                weights: &weights,
                sites: setup.layer(index).smoothing_sites(setup.runnable.architecture.hidden),
                chunks: &calibration_chunks,
                source: self.source.layer(index),
                quantized: self.quantized.layer(index).watched(&peaks),
                findings: Mutex::new(&mut self.findings),
            };
            self.source.ahead(index, || layer.run(streams))?
        } else {
            let layer = plainly_rounded.layer(index).watched(&peaks);
            advance(setup, index, &layer, &calibration_chunks, &mut self.streams[0])?
        };

        let decoders = [&self.source, &self.quantized, &plainly_rounded];
        for (decoder, stream) in decoders.into_iter().zip(&mut self.held_out_streams) {
            advance(setup, index, &decoder.layer(index), &chunks::<B>(setup.held_out), stream)?;
        }
        self.stash_kv_scales(index, &peaks)?;
        self.findings.digests.push(digest(&weights));
        self.findings.loads.push(loads);
        if self.is_finished() {
            self.finish()?;
        }
        Ok(())
    }

    /// Starts every stream from the source's embedding.
    fn embed(&mut self) -> Result<(), Error> {
        for stream in &mut self.streams {
            self.setup.embed(&self.source, self.setup.sequences, stream)?;
        }
        for stream in &mut self.held_out_streams {
            self.setup.embed(&self.source, self.setup.held_out, stream)?;
        }
        Ok(())
    }

    /// Each scale maps the largest magnitude that the layer cached to FP8's largest value.
    fn stash_kv_scales(&self, layer: usize, peaks: &CachePeaks) -> Result<(), Error> {
        let scale_tensors = self.setup.runnable.model.weights.iter().filter(|weight| {
            weight.spec.role == Role::KvScale && weight.is_measured() && weight.spec.site.layer == Some(layer)
        });
        for (weight, peak) in scale_tensors.zip(peaks.get()) {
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
            if self.setup.gptq && weight.spec.site.draft && matches!(treatment, Treatment::Quantize(..)) {
                self.findings.record_fallback(DRAFT_LAYER, weight);
            }
        }
        if !self.held_out_streams.is_empty() {
            let counted = self.setup.counted_held_out;
            self.findings.held_out = held_out::evaluate(self.backend, &self.source, &self.held_out_streams, counted)?;
        }
        self.streams.clear();
        self.held_out_streams.clear();
        Ok(())
    }
}

/// `count` streams of zeros for some sequences, or none if those have no tokens.
fn new_streams<'a, B: Backend>(
    backend: &'a B,
    setup: &CalibrationSetup<'a>,
    sequences: &[Vec<u32>],
    count: usize,
) -> Result<Vec<ActivationStore<'a, B>>, Error> {
    let tokens: usize = sequences.iter().map(Vec::len).sum();
    if tokens == 0 {
        return Ok(Vec::new());
    }
    (0..count).map(|_| setup.activation_store(backend, [tokens, setup.runnable.architecture.hidden])).collect()
}

/// Takes a stream through a layer as it stands. Gives each expert's load.
fn advance<B: Backend>(
    setup: &CalibrationSetup,
    index: usize,
    layer: &LayerRunner<B>,
    chunks: &[Batch],
    stream: &mut ActivationStore<B>,
) -> Result<Vec<u64>, Error> {
    let expert_count = setup.layer(index).experts().map_or(0, |experts| experts.count);
    let mut loads = vec![0; expert_count];
    for Batch { tokens, lengths } in chunks {
        let mut values = stream.read(tokens.clone())?;
        if let Some(routes) = layer.advance(&mut values, lengths)? {
            for expert in routes.experts {
                loads[expert as usize] += 1;
            }
        }
        stream.write(tokens.start, values.view())?;
    }
    Ok(loads)
}
