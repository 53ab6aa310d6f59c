//! Decides which sites of a layer are smoothed, and merges their scales into the tensors that are not quantized.

use narrowcast_arch::{Norm, Parameter, Producer, Role, SmoothingSite};
use narrowcast_compute::{Backend, Matrix};

use super::context::LayerCalibration;
use crate::smoothing::{self, Rescaling};
use crate::survey::LayerWeight;
use crate::{Error, Treatment};

const SITE_IS_FIXED: &str = "calibrated without smoothing: a tensor with the same channels keeps its values";

/// The smoothing of the channels that a sublayer's output projection reads. The default is none.
#[derive(Default)]
pub(super) struct OutputSmoothing {
    /// The matrix that produces those channels, unless a norm does.
    producer: Option<Role>,
    /// What multiplies that matrix's rows.
    producer_rows: Vec<f32>,
    /// What multiplies the output projection's columns.
    pub columns: Vec<f32>,
}

impl OutputSmoothing {
    /// What multiplies the rows of one of the sublayer's matrices. Empty means ones.
    pub fn rows_of(&self, role: Role) -> &[f32] {
        if self.producer == Some(role) { &self.producer_rows } else { &[] }
    }
}

impl<B: Backend> LayerCalibration<'_, '_, B> {
    /// Smooths a norm's output: rewrites the norm, and the consumers that GPTQ does not round.
    /// Gives what multiplies the consumers' columns, or nothing if the site is not smoothed.
    pub(super) fn smooth_norm_output(
        &self,
        norm: Norm,
        site: &SmoothingSite,
        consumers: &[&LayerWeight],
        inverse_hessian: &Matrix<B>,
    ) -> Result<Vec<f32>, Error> {
        let producer = self.find_weight(None, Role::Norm, Parameter::Norm(norm)).expect("a site's norm exists");
        if !self.decide_smoothing(&[producer], consumers) {
            return Ok(Vec::new());
        }
        // This is the variance of each channel that the other channels do not explain.
        let variances =
            smoothing::reciprocals(&self.backend.download(self.backend.diagonals(inverse_hessian.view())?.view())?);
        let column_squares = total_column_squares(consumers);
        let mut scales = smoothing::choose_scales(&variances, &column_squares, &site.channels, inverse_hessian.rows);
        self.merge_into_norm(norm, producer, &mut scales)?;
        for consumer in consumers.iter().filter(|consumer| !consumer.uses_gptq()) {
            smoothing::rescale_floats(self.setup, consumer.weight, Rescaling { rows: &[], columns: &scales })?;
        }
        Ok(scales)
    }

    /// Smooths the input of an output projection, given the sum of squares of each of its channels.
    /// A norm or a bias that produces them is rewritten here, and a matrix when it is quantized.
    pub(super) fn smooth_projection_input(
        &self,
        projection: &LayerWeight,
        input_squares: &[f32],
    ) -> Result<OutputSmoothing, Error> {
        let spec = &projection.weight.spec;
        let Some(site) = self.sites.iter().find(|site| site.consumers == [spec.role]) else {
            return Ok(OutputSmoothing::default());
        };
        let find = |role, parameter| self.find_weight(spec.site.expert, role, parameter);
        let producer = match site.producer {
            Producer::Norm(norm) => find(Role::Norm, Parameter::Norm(norm)),
            Producer::Rows(role) => find(role, Parameter::Weight),
        };
        let producer = producer.expect("a site's producer exists");
        let bias = match site.producer {
            Producer::Norm(_) => None,
            Producer::Rows(role) => find(role, Parameter::Bias),
        };
        let producers: Vec<_> = bias.into_iter().chain([producer]).collect();
        if !self.decide_smoothing(&producers, &[projection]) {
            return Ok(OutputSmoothing::default());
        }

        let [channel_count, _] = producer.weight.matrix();
        let mut scales =
            smoothing::choose_scales(input_squares, &projection.column_squares, &site.channels, channel_count);
        let mut result = OutputSmoothing::default();
        match site.producer {
            Producer::Norm(norm) => self.merge_into_norm(norm, producer, &mut scales)?,
            Producer::Rows(role) => {
                for scale in &mut scales {
                    *scale = smoothing::coarsen(*scale);
                }
                result.producer = Some(role);
                result.producer_rows = smoothing::reciprocals(&scales);
                if let Some(bias) = bias {
                    let rescaling = Rescaling { rows: &result.producer_rows, columns: &[] };
                    smoothing::rescale_floats(self.setup, bias.weight, rescaling)?;
                }
            }
        }
        result.columns = site.channels.iter().map(|&channel| scales[channel]).collect();
        Ok(result)
    }

    fn merge_into_norm(&self, norm: Norm, producer: &LayerWeight, scales: &mut [f32]) -> Result<(), Error> {
        let offset = self.setup.runnable.settings.norm_offset(norm);
        Ok(smoothing::merge_into_norm(self.setup, producer.weight, offset, scales)?)
    }

    /// A site is smoothed if a consumer's format gains from that, and every tensor of the site may change.
    /// The outcome goes into the findings.
    fn decide_smoothing(&self, producers: &[&LayerWeight], consumers: &[&LayerWeight]) -> bool {
        if !self.setup.smooth || !consumers.iter().any(|consumer| gains_from_smoothing(consumer)) {
            return false;
        }
        let mut tensors = producers.iter().chain(consumers);
        let all_may_change = tensors.all(|tensor| tensor.uses_gptq() || tensor.treatment == Treatment::Rescalable);
        let mut findings = self.findings();
        if all_may_change {
            findings.smoothed_sites += 1;
        } else {
            for consumer in consumers.iter().filter(|consumer| gains_from_smoothing(consumer)) {
                findings.record_fallback(SITE_IS_FIXED, consumer.weight);
            }
        }
        all_may_change
    }
}

/// Near the grid, rounding would undo a small scale, and leave the producer scaled alone.
fn gains_from_smoothing(consumer: &LayerWeight) -> bool {
    consumer.uses_gptq()
        && !consumer.is_near_grid
        && matches!(consumer.treatment, Treatment::Quantize(format, _) if format.spec().gains_from_smoothing)
}

/// Each column's sum of squares over the consumers that GPTQ rounds.
fn total_column_squares(consumers: &[&LayerWeight]) -> Vec<f32> {
    let mut totals = vec![0.0; consumers[0].column_squares.len()];
    for consumer in consumers.iter().filter(|consumer| consumer.uses_gptq()) {
        for (total, squares) in totals.iter_mut().zip(&consumer.column_squares) {
            *total += squares;
        }
    }
    totals
}
