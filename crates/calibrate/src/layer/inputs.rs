//! The channels between a producer and its consumers: their statistics, and their fold.

use narrowcast_arch::{Norm, Parameter, Producer, Role, SmoothingSite};
use narrowcast_compute::{Axis, Backend, Matrix};

use super::LayerCalibration;
use crate::gptq::{FactoredHessian, Hessian, add};
use crate::smoothing::{self, Rescaling};
use crate::survey::LayerWeight;
use crate::{Error, Treatment};

/// Sums over the tokens of a norm's output: `X` in the quantized model, and `R` in the source.
pub(super) struct Moments<B: Backend> {
    hessian: Hessian<B>,
    /// `X^T (R - X)`.
    cross_moments: Matrix<B>,
}

impl<B: Backend> Moments<B> {
    pub fn add(&mut self, backend: &B, [mut source, revised]: [Matrix<B>; 2]) -> Result<(), Error> {
        self.hessian.tokens += revised.rows;
        backend.gram(&mut self.hessian.matrix, revised.view())?;
        add(backend, &mut source, &revised, -1.0)?;
        Ok(backend.cross(&mut self.cross_moments, revised.view(), source.view(), 1.0)?)
    }
}

/// A norm's output, once its fold is settled.
pub(super) struct InputStatistics<B: Backend> {
    pub consumers: Vec<Role>,
    /// After the fold. `None` if no consumer is calibrated.
    pub hessian: Option<Hessian<B>>,
    /// As [`ErrorPropagation::ThroughInputs`](crate::gptq::ErrorPropagation::ThroughInputs) takes it.
    pub drift: Option<Matrix<B>>,
    /// What multiplies the consumers' columns. Empty without a fold.
    pub factors: Vec<f32>,
}

/// A fold into a sublayer's output projection.
#[derive(Default)]
pub(super) struct OutputSmoothing {
    /// The matrix whose rows it multiplies, and by what.
    pub producer: Option<(Role, Vec<f32>)>,
    pub columns: Vec<f32>,
}

impl<'a, 'b, B: Backend> LayerCalibration<'a, 'b, B> {
    fn site_of(&self, norm: Norm) -> Option<(&SmoothingSite, Vec<&'b LayerWeight<'a>>)> {
        let site = self.sites.iter().find(|site| site.producer == Producer::Norm(norm))?;
        let reads = |LayerWeight { weight, .. }: &&LayerWeight| {
            site.consumers.contains(&weight.spec.role) && weight.spec.parameter == Parameter::Weight
        };
        Some((site, self.members.iter().filter(reads).collect()))
    }

    /// Empty sums, if anything that reads the norm is calibrated.
    pub(super) fn moments(&self, norm: Norm) -> Result<Option<Moments<B>>, Error> {
        let Some((site, _)) =
            self.site_of(norm).filter(|(_, consumers)| consumers.iter().any(|consumer| consumer.is_target()))
        else {
            return Ok(None);
        };
        let square = || self.backend.zeros(site.channels.len(), site.channels.len());
        Ok(Some(Moments { hessian: Hessian { matrix: square()?, tokens: 0 }, cross_moments: square()? }))
    }

    /// Folds the norm, and rewrites the consumers that are not quantized.
    pub(super) fn settle(&self, norm: Norm, moments: Option<Moments<B>>) -> Result<InputStatistics<B>, Error> {
        let mut settled = InputStatistics { consumers: Vec::new(), hessian: None, drift: None, factors: Vec::new() };
        let Some((Moments { mut hessian, cross_moments }, (site, consumers))) = moments.zip(self.site_of(norm)) else {
            return Ok(settled);
        };
        let backend = self.backend;
        let size = cross_moments.rows;
        backend.mirror(&mut hessian.matrix)?;
        if let Some(factored) = FactoredHessian::new(backend, &hessian, 1.0)? {
            let mut identity = backend.zeros(size, size)?;
            backend.add_diagonal(&mut identity, &vec![1.0; size])?;
            let inverse = factored.solve(backend, identity)?;
            drop(factored);
            backend.cross(
                settled.drift.insert(backend.zeros(size, size)?),
                cross_moments.view(),
                inverse.view(),
                1.0,
            )?;

            let producer = self.member(None, Role::Norm, Parameter::Norm(norm)).expect("a site's norm exists");
            if self.may_smooth(&[producer], &consumers) {
                // What the other channels do not tell of each.
                let needs = smoothing::reciprocals(&backend.download(inverse.view().diagonal())?);
                settled.factors = smoothing::factors(&needs, &squares_of(&consumers), &site.channels, size);

                smoothing::divide_norm(
                    self.setup,
                    producer.weight,
                    self.setup.runnable.settings.norm_offset(norm),
                    &mut settled.factors,
                )?;
                for consumer in consumers.iter().filter(|consumer| !consumer.is_target()) {
                    smoothing::rescale_floats(
                        self.setup,
                        consumer.weight,
                        Rescaling { rows: &[], columns: &settled.factors },
                    )?;
                }
                for axis in [Axis::Rows, Axis::Columns] {
                    backend.rescale(&mut hessian.matrix, axis, &smoothing::reciprocals(&settled.factors))?;
                }
            }
        }
        Ok(InputStatistics { consumers: site.consumers.clone(), hessian: Some(hessian), ..settled })
    }

    /// `needs` has the sum of squares of each input of the projection.
    pub(super) fn smooth_into(&self, projection: &LayerWeight, needs: &[f32]) -> Result<OutputSmoothing, Error> {
        let spec = &projection.weight.spec;
        let Some(site) = self.sites.iter().find(|site| site.consumers == [spec.role]) else {
            return Ok(OutputSmoothing::default());
        };

        let (role, part) = match site.producer {
            Producer::Norm(norm) => (Role::Norm, Parameter::Norm(norm)),
            Producer::Rows(role) => (role, Parameter::Weight),
        };
        let producer = self.member(spec.site.expert, role, part).expect("a site's producer exists");
        let bias = self.member(spec.site.expert, role, Parameter::Bias).filter(|_| role != Role::Norm);
        if !self.may_smooth(&Vec::from_iter(bias.into_iter().chain([producer])), &[projection]) {
            return Ok(OutputSmoothing::default());
        }
        let mut factors = smoothing::factors(needs, &projection.squares, &site.channels, producer.weight.matrix()[0]);
        let mut fold = OutputSmoothing::default();
        if let Producer::Norm(norm) = site.producer {
            smoothing::divide_norm(
                self.setup,
                producer.weight,
                self.setup.runnable.settings.norm_offset(norm),
                &mut factors,
            )?;
        } else {
            factors.iter_mut().for_each(|factor| *factor = smoothing::coarse(*factor));
            let (_, rows) = fold.producer.insert((role, smoothing::reciprocals(&factors)));
            bias.map_or(Ok(()), |bias| {
                smoothing::rescale_floats(self.setup, bias.weight, Rescaling { rows, columns: &[] })
            })?;
        }
        Ok(OutputSmoothing { columns: site.channels.iter().map(|&channel| factors[channel]).collect(), ..fold })
    }

    /// Only MXFP4 gains from a fold, and only a site whose every tensor may change has one. Counts the outcome.
    fn may_smooth(&self, producers: &[&LayerWeight], consumers: &[&LayerWeight]) -> bool {
        let gains = |consumer: &&&LayerWeight| {
            consumer.is_target()
                && matches!(consumer.treatment, Treatment::Quantize(format, _) if format.spec().gains_from_smoothing)
        };
        if !self.setup.fold || !consumers.iter().any(|consumer| gains(&consumer)) {
            return false;
        }
        let is_free = producers
            .iter()
            .chain(consumers)
            .all(|member| member.is_target() || member.treatment == Treatment::Rescalable);
        let mut findings = self.findings();
        findings.folds += u64::from(is_free);
        for consumer in consumers.iter().filter(gains).filter(|_| !is_free) {
            findings.fall_back(
                "calibrated without smoothing: a tensor with the same channels keeps its values",
                consumer.weight,
            );
        }
        is_free
    }
}

/// Each column's sum of squares over the calibrated consumers.
fn squares_of(consumers: &[&LayerWeight]) -> Vec<f32> {
    let mut sums = vec![0.0; consumers[0].squares.len()];
    for consumer in consumers.iter().filter(|consumer| consumer.is_target()) {
        sums.iter_mut().zip(&consumer.squares).for_each(|(sum, squares)| *sum += squares);
    }
    sums
}
