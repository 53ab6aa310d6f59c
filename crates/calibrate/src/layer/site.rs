//! The channels between a writer and its readers: their statistics, and their fold.

use narrowcast_arch::{FoldSite, Norm, Part, Role, Writer};
use narrowcast_codec::Format;
use narrowcast_compute::{Axis, Backend, Matrix};

use super::Pass;
use crate::folds::{self, Rescaling};
use crate::gptq::{Curvature, System, add};
use crate::survey::Member;
use crate::{Error, Treatment};

/// Sums over the tokens of a norm's output: `X` in the quantized model, and `R` in the source.
pub(super) struct Moments<B: Backend> {
    curvature: Curvature<B>,
    /// `X^T (R - X)`.
    lag: Matrix<B>,
}

impl<B: Backend> Moments<B> {
    pub fn add(&mut self, backend: &B, [mut source, revised]: [Matrix<B>; 2]) -> Result<(), Error> {
        self.curvature.tokens += revised.rows;
        backend.gram(&mut self.curvature.hessian, revised.view())?;
        add(backend, &mut source, &revised, -1.0)?;
        Ok(backend.cross(&mut self.lag, revised.view(), source.view(), 1.0)?)
    }
}

/// A norm's output, once its fold is settled.
pub(super) struct Site<B: Backend> {
    pub readers: &'static [Role],
    /// After the fold. `None` if no reader is calibrated.
    pub curvature: Option<Curvature<B>>,
    /// As [`Aim::Drift`](crate::gptq::Aim::Drift) takes it.
    pub drift: Option<Matrix<B>>,
    /// What multiplies the readers' columns. Empty without a fold.
    pub factors: Vec<f32>,
}

/// A fold into a branch's output projection.
#[derive(Default)]
pub(super) struct OutputFold {
    /// The matrix whose rows it multiplies, and by what.
    pub writer: Option<(Role, Vec<f32>)>,
    pub columns: Vec<f32>,
}

impl<'a, 'b, B: Backend> Pass<'a, 'b, B> {
    fn site_of(&self, norm: Norm) -> Option<(&FoldSite, Vec<&'b Member<'a>>)> {
        let site = self.sites.iter().find(|site| site.writer == Writer::Norm(norm))?;
        let reads = |Member { weight, .. }: &&Member| {
            site.readers.contains(&weight.spec.role) && weight.spec.part == Part::Weight
        };
        Some((site, self.members.iter().filter(reads).collect()))
    }

    /// Empty sums, if anything that reads the norm is calibrated.
    pub(super) fn moments(&self, norm: Norm) -> Result<Option<Moments<B>>, Error> {
        let Some((site, _)) = self.site_of(norm).filter(|(_, readers)| readers.iter().any(|reader| reader.is_target()))
        else {
            return Ok(None);
        };
        let square = || self.backend.zeros(site.channels.len(), site.channels.len());
        Ok(Some(Moments { curvature: Curvature { hessian: square()?, tokens: 0 }, lag: square()? }))
    }

    /// Folds the norm, and rewrites the readers that are not quantized.
    pub(super) fn settle(&self, norm: Norm, moments: Option<Moments<B>>) -> Result<Site<B>, Error> {
        let mut settled = Site { readers: &[], curvature: None, drift: None, factors: Vec::new() };
        let Some((Moments { mut curvature, lag }, (site, readers))) = moments.zip(self.site_of(norm)) else {
            return Ok(settled);
        };
        let (backend, size) = (self.backend, lag.rows);
        backend.mirror(&mut curvature.hessian)?;
        if let Some(system) = System::new(backend, &curvature, 1.0)? {
            let mut identity = backend.zeros(size, size)?;
            backend.add_diagonal(&mut identity, &vec![1.0; size])?;
            let inverse = system.solve(backend, identity)?;
            drop(system);
            backend.cross(settled.drift.insert(backend.zeros(size, size)?), lag.view(), inverse.view(), 1.0)?;

            let writer = self.member(None, Role::Norm, Part::Norm(norm)).expect("a site's norm exists");
            if self.may_fold(&[writer], &readers) {
                // What the other channels do not tell of each.
                let needs = folds::reciprocals(&backend.download(inverse.view().diagonal())?);
                settled.factors = folds::factors(&needs, &squares_of(&readers), &site.channels, size);

                folds::divide_norm(
                    self.setup,
                    writer.weight,
                    self.setup.description.function.offset_of(norm),
                    &mut settled.factors,
                )?;
                for reader in readers.iter().filter(|reader| !reader.is_target()) {
                    folds::rescale_floats(
                        self.setup,
                        reader.weight,
                        Rescaling { rows: &[], columns: &settled.factors },
                    )?;
                }
                for axis in [Axis::Rows, Axis::Columns] {
                    backend.rescale(&mut curvature.hessian, axis, &folds::reciprocals(&settled.factors))?;
                }
            }
        }
        Ok(Site { readers: site.readers, curvature: Some(curvature), ..settled })
    }

    /// `needs` has the sum of squares of each input of the projection.
    pub(super) fn fold_into(&self, projection: &Member, needs: &[f32]) -> Result<OutputFold, Error> {
        let spec = &projection.weight.spec;
        let Some(site) = self.sites.iter().find(|site| site.readers == [spec.role]) else {
            return Ok(OutputFold::default());
        };

        let (role, part) = match site.writer {
            Writer::Norm(norm) => (Role::Norm, Part::Norm(norm)),
            Writer::Rows(role) => (role, Part::Weight),
        };
        let writer = self.member(spec.site.expert, role, part).expect("a site's writer exists");
        let bias = self.member(spec.site.expert, role, Part::Bias).filter(|_| role != Role::Norm);
        if !self.may_fold(&Vec::from_iter(bias.into_iter().chain([writer])), &[projection]) {
            return Ok(OutputFold::default());
        }
        let mut factors = folds::factors(needs, &projection.squares, &site.channels, writer.weight.matrix()[0]);
        let mut fold = OutputFold::default();
        if let Writer::Norm(norm) = site.writer {
            folds::divide_norm(
                self.setup,
                writer.weight,
                self.setup.description.function.offset_of(norm),
                &mut factors,
            )?;
        } else {
            factors.iter_mut().for_each(|factor| *factor = folds::coarse(*factor));
            let (_, rows) = fold.writer.insert((role, folds::reciprocals(&factors)));
            bias.map_or(Ok(()), |bias| {
                folds::rescale_floats(self.setup, bias.weight, Rescaling { rows, columns: &[] })
            })?;
        }
        Ok(OutputFold { columns: site.channels.iter().map(|&channel| factors[channel]).collect(), ..fold })
    }

    /// Only MXFP4 gains from a fold, and only a site whose every tensor may change has one. Counts the outcome.
    fn may_fold(&self, writers: &[&Member], readers: &[&Member]) -> bool {
        let gains =
            |reader: &&&Member| reader.is_target() && matches!(reader.treatment, Treatment::Quantize(Format::Mxfp4, _));
        if !self.setup.fold || !readers.iter().any(|reader| gains(&reader)) {
            return false;
        }
        let is_free =
            writers.iter().chain(readers).all(|member| member.is_target() || member.treatment == Treatment::Foldable);
        let mut findings = self.findings();
        findings.folds += u64::from(is_free);
        for reader in readers.iter().filter(gains).filter(|_| !is_free) {
            findings.fall_back(
                "calibrated without a fold: a tensor with the same channels keeps its values",
                reader.weight,
            );
        }
        is_free
    }
}

/// Each column's sum of squares over the calibrated readers.
fn squares_of(readers: &[&Member]) -> Vec<f32> {
    let mut sums = vec![0.0; readers[0].squares.len()];
    for reader in readers.iter().filter(|reader| reader.is_target()) {
        sums.iter_mut().zip(&reader.squares).for_each(|(sum, squares)| *sum += squares);
    }
    sums
}
