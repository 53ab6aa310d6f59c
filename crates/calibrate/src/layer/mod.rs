//! One layer: attention, then the feed-forward, each calibrated on what the quantized model before it gives.

mod branch;
mod experts;
mod site;

use std::sync::{Mutex, MutexGuard};

use narrowcast_arch::{FoldSite, Norm, Part, Role};
use narrowcast_compute::{Axis, Backend, Gate, Matrix};
use narrowcast_model::{Batch, DENSE, Layer, SHARED, Spool};

use self::branch::{Branch, Kind};
use self::site::Site;
use crate::folds::Rescaling;
use crate::gptq::{Aim, Solver, Task};
use crate::survey::Member;
use crate::{Error, Findings, Setup, Treatment};

/// The source's activations, then the quantized model's.
pub(crate) type Pair<'a, B> = [Spool<'a, B>; 2];

pub(crate) struct Pass<'a, 'b, B: Backend> {
    pub backend: &'a B,
    pub setup: &'a Setup<'a>,
    pub index: usize,
    pub members: &'b [Member<'a>],
    pub sites: Vec<FoldSite>,
    pub chunks: &'b [Batch],
    pub source: Layer<'b, B>,
    /// The layer as far as it has been calibrated.
    pub revised: Layer<'b, B>,
    pub findings: Mutex<&'b mut Findings>,
}

/// A norm's output in both models, before any fold, and what is known of it.
struct Inputs<'a, B: Backend> {
    values: Pair<'a, B>,
    site: Site<B>,
    /// How much an error in each token's stream counts: the next norm divides it by the stream's size.
    emphasis: Vec<f32>,
}

impl<'a, 'b, B: Backend> Pass<'a, 'b, B> {
    /// Calibrates the layer, and takes the streams through it. Gives each expert's load.
    pub fn run(&self, streams: &mut Pair<'a, B>) -> Result<Vec<u64>, Error> {
        let mut nearest = Solver::new(self.backend, self.setup, None);
        for member in self.members.iter().filter(|member| member.is_on_grid) {
            self.quantize(&mut nearest, member, Rescaling::default(), Aim::Weights)?;
            self.findings()
                .fall_back("rounded to nearest: the source is on the format's grid, or nearly so", member.weight);
        }
        let tokens = streams[0].shape[0];
        let whole = |kind, weights| Branch {
            kind,
            expert: None,
            tokens: Vec::from_iter(0..tokens),
            weights,
            chunks: self.chunks.to_vec(),
        };
        let inputs = self.normalize(Norm::BeforeMixer, streams)?;
        self.add_branches(&[whole(Kind::Mixer, vec![1.0; tokens])], &inputs, streams)?;
        drop(inputs);

        let inputs = self.normalize(Norm::BeforeFeedForward, streams)?;
        let Some(experts) = self.setup.description.architecture.experts_at(self.index) else {
            self.add_branches(&[whole(Kind::Network(DENSE), vec![1.0; tokens])], &inputs, streams)?;
            return Ok(Vec::new());
        };
        let loads = self.add_experts(experts.count, &inputs, streams)?;
        if experts.shared_width.is_some() {
            self.add_branches(&[whole(Kind::Network(SHARED), self.shared_weights(&inputs)?)], &inputs, streams)?;
        }
        Ok(loads)
    }

    fn normalize(&self, norm: Norm, streams: &Pair<'a, B>) -> Result<Inputs<'a, B>, Error> {
        let spool = || self.setup.spool(self.backend, streams[0].shape);
        let (mut values, mut sizes, mut moments) = ([spool()?, spool()?], Vec::new(), self.moments(norm)?);
        for Batch { tokens, .. } in self.chunks {
            let mut normalize = |side: usize| {
                let stream = streams[side].read(tokens.clone())?;
                if side == 0 {
                    sizes.extend(self.backend.squares(stream.view(), Axis::Rows)?);
                }
                let normed = self.source.norm(norm, stream.view())?;
                values[side].write(tokens.start, normed.view()).map(|()| normed)
            };
            let normed = [normalize(0)?, normalize(1)?];
            moments.as_mut().map_or(Ok(()), |moments| moments.add(self.backend, normed))?;
        }
        if !sizes.iter().all(|size| size.is_finite()) {
            return Err(self.setup.overflow());
        }
        let mut sorted = sizes.clone();
        let median = *sorted.select_nth_unstable_by(sizes.len() / 2, f32::total_cmp).1;

        let emphasis = sizes.iter().map(|size| (median / size).sqrt().min(2.0)).collect();
        Ok(Inputs { values, site: self.settle(norm, moments)?, emphasis })
    }

    /// The weight that the source gives the shared expert at each token.
    fn shared_weights(&self, inputs: &Inputs<B>) -> Result<Vec<f32>, Error> {
        let mut weights = Vec::new();
        for Batch { tokens, .. } in self.chunks {
            let ones = self.backend.upload(vec![1.0; tokens.len()], 1)?;
            let logits = self.source.shared_logits(inputs.values[0].read(tokens.clone())?.view())?;
            let gated =
                logits.map(|logits| self.backend.gate(Gate::Sigmoid, logits.view(), ones.view())).transpose()?;
            weights.extend(self.backend.download(gated.as_ref().unwrap_or(&ones).view())?);
        }
        Ok(weights)
    }

    fn member(&self, expert: Option<usize>, role: Role, part: Part) -> Option<&'b Member<'a>> {
        self.members.iter().find(|Member { weight, .. }| {
            (weight.spec.site.expert, weight.spec.role, weight.spec.part) == (expert, role, part)
        })
    }

    fn quantize(
        &self,
        solver: &mut Solver<B>,
        member: &Member,
        rescaling: Rescaling,
        aim: Aim<B>,
    ) -> Result<(), Error> {
        let Member { weight, treatment: Treatment::Quantize(format, rule), .. } = *member else { return Ok(()) };
        if let Some(reason) = solver.quantize(&Task { weight, format, rule, rescaling, aim })? {
            self.findings().fall_back(reason, weight);
        }
        (self.setup.progress)(weight.bytes());
        Ok(())
    }

    /// Some tokens' input to a branch of the quantized model.
    fn folded_input(&self, inputs: &Inputs<B>, tokens: &[usize]) -> Result<Matrix<B>, Error> {
        let mut input = inputs.values[1].gather(tokens)?;
        if !inputs.site.factors.is_empty() {
            self.backend.rescale(&mut input, Axis::Columns, &crate::folds::reciprocals(&inputs.site.factors))?;
        }
        Ok(input)
    }

    fn findings(&self) -> MutexGuard<'_, &'b mut Findings> {
        self.findings.lock().expect("nothing panics under this lock")
    }
}
