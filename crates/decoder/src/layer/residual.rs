//! Connections that do more than add to the stream. Their branches' outputs are summed apart, and then join it.

use narrowcast_arch::{Connection, HyperPart, HyperSettings, Norm, Parameter, ResidualRule, Role};
use narrowcast_compute::{Backend, HyperOperands, Matrix, View, tiles};

use super::runner::LayerRunner;
use crate::Error;

impl<B: Backend> LayerRunner<'_, B> {
    /// What a connection's branches read, unless that is the stream itself.
    pub fn read(&self, connection: &Connection, stream: View<B>) -> Result<Option<Matrix<B>>, Error> {
        match connection.rule {
            ResidualRule::Add | ResidualRule::NormalizedSum(_) => Ok(None),
            ResidualRule::Hyper(_) => self.collapse(connection.index, stream).map(Some),
        }
    }

    /// Takes the sum of a connection's outputs into the stream that its branches have read.
    pub fn join(&self, connection: &Connection, stream: &mut Matrix<B>, sum: View<B>) -> Result<(), Error> {
        let backend = self.backend;
        match connection.rule {
            ResidualRule::Add => backend.add_scaled(stream, sum, 1.0)?,
            ResidualRule::NormalizedSum(_) => {
                backend.add_scaled(stream, self.norm(Norm::Sum(connection.index), sum)?.view(), 1.0)?;
            }
            ResidualRule::Hyper(_) => {
                let count = self.decoder.runnable.architecture.streams;
                for tokens in tiles(0..sum.rows, self.decoder.limits.dense_tokens) {
                    let streams = stream.view().rows(tokens.clone());
                    let weights = self.hyper_weights(connection.index, streams)?;
                    let with_output = backend.splice(&[streams, sum.rows(tokens.clone())])?;
                    let for_writing = weights.view().columns(count, weights.columns - count);
                    let mixed = backend.mix_streams(with_output.view(), count + 1, for_writing)?;
                    backend.place(stream, tokens.start, mixed.view())?;
                }
            }
        }
        Ok(())
    }

    /// The weighted sum of the streams that a hyper-connection reads.
    pub(super) fn collapse(&self, index: u8, stream: View<B>) -> Result<Matrix<B>, Error> {
        let architecture = self.decoder.runnable.architecture;
        let mut collapsed = self.backend.allocate(stream.rows, architecture.hidden)?;
        for tokens in tiles(0..stream.rows, self.decoder.limits.dense_tokens) {
            let streams = stream.rows(tokens.clone());
            let weights = self.hyper_weights(index, streams)?;
            let for_reading = weights.view().columns(0, architecture.streams);
            let sums = self.backend.mix_streams(streams, architecture.streams, for_reading)?;
            self.backend.place(&mut collapsed, tokens.start, sums.view())?;
        }
        Ok(collapsed)
    }

    fn hyper_weights(&self, index: u8, streams: View<B>) -> Result<Matrix<B>, Error> {
        let HyperSettings { epsilon, iterations } = self.settings.hyper.expect("several streams have their settings");
        let vector = |part| self.vector(Role::HyperConnection, Parameter::Hyper(index, part));
        let projection =
            self.decoder.tensors.get(self.site, Role::HyperConnection, Parameter::Hyper(index, HyperPart::Projection));
        let normed = self.weightless_norm(streams, streams.columns)?;
        let logits = self.project_rows(projection, 0..projection.matrix()[0], normed.view())?;
        let scales = vector(HyperPart::Scale)?;
        let base = vector(HyperPart::Base)?;
        let count = self.decoder.runnable.architecture.streams;
        let hyper = HyperOperands { streams: count, scales: scales.view(), base: base.view(), epsilon, iterations };
        Ok(self.backend.hyper_weights(logits.view(), &hyper)?)
    }
}
