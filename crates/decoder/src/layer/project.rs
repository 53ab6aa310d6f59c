//! Linear layers, alone or for a batch of experts.

use std::ops::Range;

use narrowcast_arch::{Parameter, Role, Site};
use narrowcast_compute::{Backend, Matrix, Product, View, WeightOperand};
use rayon::prelude::*;

use super::runner::LayerRunner;
use crate::Error;
use crate::costs::MAPPED_BYTES;

/// The rows of an input that go to one matrix.
pub(super) struct TokenGroup {
    pub tokens: Range<usize>,
    pub expert: Option<usize>,
}

impl TokenGroup {
    /// Every row, for a matrix that is no routed expert's.
    pub fn whole(rows: usize) -> [Self; 1] {
        [Self { tokens: 0..rows, expert: None }]
    }
}

impl<B: Backend> LayerRunner<'_, B> {
    pub(super) fn project(&self, role: Role, input: View<B>) -> Result<Matrix<B>, Error> {
        self.project_in(None, role, input)
    }

    /// Applies one matrix and its bias: a routed expert's, or the layer's own.
    pub fn project_in(&self, expert: Option<usize>, role: Role, input: View<B>) -> Result<Matrix<B>, Error> {
        self.project_groups(role, input, &[TokenGroup { tokens: 0..input.rows, expert }])
    }

    /// Maps the same band of every group's matrix at once.
    pub(super) fn project_groups(&self, role: Role, input: View<B>, groups: &[TokenGroup]) -> Result<Matrix<B>, Error> {
        let weight_of = |group: &TokenGroup| {
            self.decoder.tensors.get(Site { expert: group.expert, ..self.site }, role, Parameter::Weight)
        };
        let weights: Vec<_> = groups.iter().map(weight_of).collect();
        let rounding = self.decoder.runnable.input_rounding(weights[0]).filter(|_| self.decoder.rounds_inputs);
        let rounded = rounding.map(|rounding| self.backend.round(input, rounding)).transpose()?;
        let input = rounded.as_ref().map_or(input, Matrix::view);

        let bias_of = |group: &TokenGroup| match (self.find(role, Parameter::Bias), group.expert) {
            (Some(stack), Some(expert)) => self.flat(stack, expert..expert + 1).map(Some),
            _ => self.optional_vector(role, Parameter::Bias),
        };
        let biases = groups.iter().map(bias_of).collect::<Result<Vec<_>, _>>()?;
        let mut output = self.backend.zeros(input.rows, weights[0].matrix()[0])?;
        let mut multiply = |column: usize, factors: Vec<WeightOperand<B>>| {
            let products = groups.iter().zip(factors).zip(&biases).map(|((group, weight), bias)| Product {
                tokens: group.tokens.clone(),
                weight,
                column,
                bias: bias.as_ref().map(Matrix::view),
            });
            self.backend.linear(input, &Vec::from_iter(products), &mut output)
        };
        if let Some(staged) = weights.iter().map(|weight| self.decoder.staged(weight)).collect::<Option<Vec<_>>>() {
            multiply(
                0,
                staged.iter().map(|staged| WeightOperand::Staged(&**staged, 0..weights[0].matrix()[0])).collect(),
            )?;
            return Ok(output);
        }
        for rows in weights[0].bands(MAPPED_BYTES / groups.len()) {
            let bands = weights
                .par_iter()
                .map(|weight| self.decoder.band(weight, rows.clone()))
                .collect::<Result<Vec<_>, _>>()?;
            multiply(rows.start, bands.iter().map(|band| WeightOperand::Stored(band.stored())).collect())?;
        }
        Ok(output)
    }
}
