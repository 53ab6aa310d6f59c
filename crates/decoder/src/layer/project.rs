//! Linear layers, alone or for a batch of experts.

use std::ops::Range;
use std::sync::Arc;

use narrowcast_arch::{Parameter, Role, Site};
use narrowcast_codec::{Rounding, STRIP_ROWS, ScaleRule};
use narrowcast_compute::{Axis, Backend, Matrix, Product, View, WeightOperand};
use narrowcast_weights::Weight;
use rayon::prelude::*;

use super::runner::LayerRunner;
use crate::Error;
use crate::runnable::InputRounding;
use crate::staging::StagedBands;

/// The rows of an input that go to one matrix.
pub struct TokenGroup {
    /// Those rows.
    pub tokens: Range<usize>,
    /// The routed expert whose matrix it is, if any.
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
        self.project_groups(role, input, &TokenGroup::whole(input.rows))
    }

    /// Applies each group's matrix and its bias. The groups cover the input.
    pub fn project_groups(&self, role: Role, input: View<B>, groups: &[TokenGroup]) -> Result<Matrix<B>, Error> {
        let weight_of = |group: &TokenGroup| {
            self.decoder.tensors.get(Site { expert: group.expert, ..self.site }, role, Parameter::Weight)
        };
        let weights: Vec<_> = groups.iter().map(weight_of).collect();
        let rounded = self.rounded_input(weights[0], input)?;
        let input = rounded.as_ref().map_or(input, Matrix::view);

        let bias_of = |group: &TokenGroup| match (self.find(role, Parameter::Bias), group.expert) {
            (Some(stack), Some(expert)) => self.flat(stack, expert..expert + 1).map(Some),
            _ => self.optional_vector(role, Parameter::Bias),
        };
        let biases = groups.iter().map(bias_of).collect::<Result<Vec<_>, _>>()?;
        let mut output = self.backend.allocate(input.rows, weights[0].matrix()[0])?;
        let mut multiply = |column: usize, factors: Vec<WeightOperand<B>>| {
            let products = groups.iter().zip(factors).zip(&biases).map(|((group, weight), bias)| Product {
                tokens: group.tokens.clone(),
                weight,
                column,
                bias: bias.as_ref().map(Matrix::view),
            });
            self.backend.linear(input, &Vec::from_iter(products), &mut output)
        };
        if let Some(staged) = self.staged_alike(&weights) {
            for (band, (first_row, _)) in staged[0].iter().enumerate() {
                multiply(*first_row, staged.iter().map(|bands| WeightOperand::Staged(&bands[band].1)).collect())?;
            }
            return Ok(output);
        }
        // The same band of every group's matrix is mapped at once.
        for rows in weights[0].bands(self.decoder.limits.mapped_bytes / groups.len()) {
            let bands = weights
                .par_iter()
                .map(|weight| self.decoder.band(weight, rows.clone()))
                .collect::<Result<Vec<_>, _>>()?;
            multiply(rows.start, bands.iter().map(|band| WeightOperand::Stored(band.stored())).collect())?;
        }
        Ok(output)
    }

    /// Applies only some rows of a matrix that has no bias.
    pub(super) fn project_rows(&self, weight: &Weight, rows: Range<usize>, input: View<B>) -> Result<Matrix<B>, Error> {
        let rounded = self.rounded_input(weight, input)?;
        let input = rounded.as_ref().map_or(input, Matrix::view);
        // Weights are read in whole strips, which hold whole blocks of scales.
        let first = rows.start / STRIP_ROWS * STRIP_ROWS;
        let strips = first..rows.end.next_multiple_of(STRIP_ROWS).min(weight.matrix()[0]);
        let band = self.decoder.band(weight, strips.clone())?;
        let product =
            Product { tokens: 0..input.rows, weight: WeightOperand::Stored(band.stored()), column: 0, bias: None };
        let mut output = self.backend.allocate(input.rows, strips.len())?;
        self.backend.linear(input, &[product], &mut output)?;
        if strips == rows {
            return Ok(output);
        }
        Ok(self.backend.splice(&[output.view().columns(rows.start - first, rows.len())])?)
    }

    /// The input as an engine rounds it for a matrix, if this run follows that.
    pub fn rounded_input(&self, weight: &Weight, input: View<B>) -> Result<Option<Matrix<B>>, Error> {
        let known = self.decoder.runnable.input_rounding(weight).filter(|_| self.decoder.rounds_inputs);
        let Some(InputRounding { rounding, divisor }) = known else { return Ok(None) };
        if let Some(peaks) = self.input_peaks {
            peaks.note(weight.spec.role, input)?;
        }
        let Some(divisor) = divisor else { return Ok(Some(self.backend.round(input, rounding)?)) };
        let mut scaled = self.backend.splice(&[input])?;
        self.backend.rescale(&mut scaled, Axis::Rows, &vec![divisor; input.rows])?;
        let mut rounded = self.backend.round(scaled.view(), Rounding { rule: ScaleRule::Static, ..rounding })?;
        self.backend.rescale(&mut rounded, Axis::Rows, &vec![divisor.recip(); input.rows])?;
        Ok(Some(rounded))
    }

    /// The staged bands of some weights, if all are staged and are cut at the same rows.
    fn staged_alike(&self, weights: &[&Weight]) -> Option<Vec<Arc<StagedBands<B>>>> {
        let staged = weights.iter().map(|weight| self.decoder.staged.get(weight)).collect::<Option<Vec<_>>>()?;
        let cuts = |bands: &StagedBands<B>| Vec::from_iter(bands.iter().map(|(first_row, _)| *first_row));
        staged.iter().all(|bands| cuts(bands) == cuts(&staged[0])).then_some(staged)
    }
}
