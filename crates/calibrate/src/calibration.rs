//! The state between layers: each model's streams, and the findings.

use std::sync::Mutex;

use narrowcast_arch::Role;
use narrowcast_codec::{E4M3, Loss};
use narrowcast_compute::{Backend, tiles};
use narrowcast_decoder::{ActivationStore, Batch, CachePeaks, Decoder, LayerRunner};
use narrowcast_weights::StashedWeight;

use crate::layer::LayerCalibration;
use crate::rounded::PlainRounding;
use crate::setup::chunks;
use crate::survey::{digest, survey};
use crate::{CalibrationSetup, Error, Findings, Treatment, held_out};

const SAVED_ROWS: usize = 256;

/// A calibration in progress.
pub struct Calibration<'a, B: Backend> {
    backend: &'a B,
    setup: &'a CalibrationSetup<'a>,
    source: Decoder<'a, B>,
    revised: Decoder<'a, B>,
    /// The source's and the quantized model's. Without GPTQ, the second alone.
    streams: Vec<ActivationStore<'a, B>>,
    /// Those two on the held-out tokens, and the plainly rounded model's.
    held_out: Vec<ActivationStore<'a, B>>,
    /// What it has learned.
    pub findings: Findings,
}

impl<'a, B: Backend> Calibration<'a, B> {
    /// With the findings of an earlier run, follow with [`Self::restore`].
    pub fn new(backend: &'a B, setup: &'a CalibrationSetup<'a>, findings: Findings) -> Result<Self, Error> {
        let spools = |sequences: &[Vec<u32>], count: usize| {
            let shape = [sequences.iter().map(Vec::len).sum(), setup.runnable.architecture.hidden];
            (0..count.min(count * shape[0]))
                .map(|_| setup.activation_store(backend, shape))
                .collect::<Result<Vec<_>, _>>()
        };
        let streams = spools(setup.sequences, 1 + usize::from(setup.gptq))?;
        let held_out = spools(setup.held_out, 3)?;
        let source = setup.decoder(backend);
        let revised = setup.decoder(backend).with_overrides(setup.stash);
        Ok(Self { backend, setup, source, revised, streams, held_out, findings })
    }

    /// Whether every layer is done.
    pub fn is_finished(&self) -> bool {
        self.findings.layers() == self.setup.runnable.architecture.layers.len()
    }

    /// Whether the finished layers still have the weights that they had.
    pub fn source_is_unchanged(setup: &CalibrationSetup, findings: &Findings) -> Result<bool, Error> {
        let digests = (0..findings.layers()).map(|layer| survey(setup, layer).map(|members| digest(&members)));
        Ok(digests.collect::<Result<Vec<_>, _>>()? == findings.digests)
    }

    /// Gives `write` the activations that the next layer needs, a piece at a time.
    pub fn save<E: From<Error>>(&self, mut write: impl FnMut(&[u8]) -> Result<(), E>) -> Result<(), E> {
        for stream in self.streams.iter().chain(&self.held_out).filter(|_| !self.is_finished()) {
            for rows in tiles(0..stream.shape[0], SAVED_ROWS) {
                write(bytemuck::cast_slice(&self.backend.download(stream.read(rows)?.view()).map_err(Error::from)?))?;
            }
        }
        Ok(())
    }

    /// Has `read` fill the pieces that [`Self::save`] gave.
    pub fn restore<E: From<Error>>(&mut self, mut read: impl FnMut(&mut [u8]) -> Result<(), E>) -> Result<(), E> {
        let is_finished = self.is_finished();
        for stream in self.streams.iter_mut().chain(&mut self.held_out).filter(|_| !is_finished) {
            for rows in tiles(0..stream.shape[0], SAVED_ROWS) {
                let mut values = vec![0.0; rows.len() * stream.shape[1]];
                read(bytemuck::cast_slice_mut(&mut values))?;
                stream.write(rows.start, self.backend.upload(values, stream.shape[1]).map_err(Error::from)?.view())?;
            }
        }
        Ok(())
    }

    /// Does the next layer, and after the last one the proof.
    pub fn step(&mut self) -> Result<(), Error> {
        let backend = self.backend;
        let setup = self.setup;
        let index = self.findings.layers();
        let members = survey(setup, index)?;
        for (streams, sequences) in [(&mut self.streams, setup.sequences), (&mut self.held_out, setup.held_out)] {
            streams
                .iter_mut()
                .filter(|_| index == 0)
                .try_for_each(|stream| setup.embed(&self.source, sequences, stream))?;
        }
        let rounding = PlainRounding::new(setup, index);
        let peaks = CachePeaks::default();
        let rounded = setup.decoder(backend).with_overrides(&rounding);
        let batches = chunks::<B>(setup.sequences);
        let loads = match <&mut [ActivationStore<B>; 2]>::try_from(self.streams.as_mut_slice()) {
            Ok(streams) => {
                let source = self.source.layer(index);
                let revised = self.revised.layer(index).watched(&peaks);
                let sites = setup.layer(index).smoothing_sites(setup.runnable.architecture.hidden);
                let findings = Mutex::new(&mut self.findings);
                let pass = LayerCalibration {
                    backend,
                    setup,
                    index,
                    members: &members,
                    sites,
                    chunks: &batches,
                    source,
                    revised,
                    findings,
                };
                self.source.ahead(index, || pass.run(streams))?
            }
            Err(_) => advance(setup, index, &rounded.layer(index).watched(&peaks), &batches, &mut self.streams[0])?,
        };
        for (decoder, stream) in [&self.source, &self.revised, &rounded].into_iter().zip(&mut self.held_out) {
            advance(setup, index, &decoder.layer(index), &chunks::<B>(setup.held_out), stream)?;
        }
        self.stash_kv_scales(index, &peaks)?;
        self.findings.digests.push(digest(&members));
        self.findings.loads.push(loads);
        if self.is_finished() { self.finish() } else { Ok(()) }
    }

    fn stash_kv_scales(&self, layer: usize, peaks: &CachePeaks) -> Result<(), Error> {
        let scales = self.setup.weights().map(|(weight, _)| weight);
        let scales = scales.filter(|weight| {
            weight.spec.role == Role::KvScale && weight.is_measured() && weight.spec.site.layer == Some(layer)
        });
        for (weight, peak) in scales.zip(peaks.get()) {
            if !peak.is_finite() {
                return Err(self.setup.overflow());
            }
            let scale = Some(peak / E4M3.largest()).filter(|scale| scale.is_normal()).unwrap_or(1.0);
            let data = scale.to_le_bytes().to_vec();
            self.setup
                .stash
                .put(weight, &StashedWeight { format: None, data, scales: Vec::new(), loss: Loss::default() })?;
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<(), Error> {
        for (weight, treatment) in self.setup.weights().filter(|(weight, _)| weight.spec.site.draft) {
            if self.setup.gptq && matches!(treatment, Treatment::Quantize(..)) {
                self.findings.fall_back("rounded to nearest: text does not run a multi-token-prediction layer", weight);
            }
        }
        if !self.held_out.is_empty() {
            let proof = held_out::judge(self.backend, &self.source, &self.held_out)?;
            self.findings.proof = Some(proof).filter(|proof| proof.mean_kl[1] < f64::MAX);
        }
        (self.streams, self.held_out) = Default::default();
        Ok(())
    }
}

/// Takes a stream through a layer as it stands. Gives each expert's load.
fn advance<B: Backend>(
    setup: &CalibrationSetup,
    index: usize,
    layer: &LayerRunner<B>,
    chunks: &[Batch],
    stream: &mut ActivationStore<B>,
) -> Result<Vec<u64>, Error> {
    let mut loads = vec![0; setup.layer(index).experts().map_or(0, |experts| experts.count)];
    for Batch { tokens, lengths } in chunks {
        let mut values = stream.read(tokens.clone())?;
        let routes = layer.advance(&mut values, lengths)?.unwrap_or_default();
        routes.experts.iter().for_each(|&expert| loads[expert as usize] += 1);
        stream.write(tokens.start, values.view())?;
    }
    Ok(loads)
}
