//! Attention or one feed-forward: the matrices that read its input, then the projection onto the stream.

use narrowcast_arch::{Norm, Part, Role};
use narrowcast_compute::{Axis, Backend, Matrix, View};
use narrowcast_model::{Batch, DENSE, Layer, Spool};
use rayon::prelude::*;

use super::site::{OutputFold, Site};
use super::{Inputs, Pair, Pass};
use crate::Error;
use crate::folds::Rescaling;
use crate::gptq::{Aim, Curvature, Solver, add};
use crate::survey::Member;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Mixer,
    /// With its gate, up and down.
    Network([Role; 3]),
}

pub(super) struct Branch {
    pub kind: Kind,
    pub expert: Option<usize>,
    /// The rows of the streams that visit it.
    pub tokens: Vec<usize>,
    /// What multiplies its output at each.
    pub weights: Vec<f32>,
    /// Ranges of those two lists.
    pub chunks: Vec<Batch>,
}

impl Branch {
    /// What the output projection reads.
    fn activate<B: Backend>(&self, layer: &Layer<B>, input: Matrix<B>, chunk: &Batch) -> Result<Matrix<B>, Error> {
        match self.kind {
            Kind::Mixer => layer.mix(input.view(), &chunk.lengths),
            Kind::Network(roles) => layer.activate(self.expert, roles, input.view()),
        }
    }

    fn has(&self, Member { weight, .. }: &Member) -> bool {
        let (role, is_own) =
            (weight.spec.role, weight.spec.site.expert == self.expert && weight.spec.part == Part::Weight);
        is_own && (self.expert.is_some() || !matches!(self.kind, Kind::Network(roles) if !roles.contains(&role)))
    }

    /// The norm on its output, in the families that have one.
    fn closing_norm(&self) -> Norm {
        if self.kind == Kind::Mixer { Norm::AfterMixer } else { Norm::AfterFeedForward }
    }
}

impl<'a, B: Backend> Pass<'a, '_, B> {
    /// Calibrates branches side by side, and adds them to the streams in order.
    pub(super) fn add_branches(
        &self,
        branches: &[Branch],
        inputs: &Inputs<B>,
        streams: &mut Pair<B>,
    ) -> Result<(), Error> {
        let outputs: Vec<_> =
            branches.par_iter().with_max_len(1).map(|branch| self.calibrate(branch, inputs, streams)).collect();
        for (branch, outputs) in branches.iter().zip(outputs) {
            let (norm, scale) = (branch.closing_norm(), self.setup.description.function.branch_scale);
            for (stream, outputs) in streams.iter_mut().zip(outputs?) {
                for Batch { tokens, .. } in &branch.chunks {
                    let output = outputs.read(tokens.clone())?;
                    let output = if self.source.has(norm) { self.source.norm(norm, output.view())? } else { output };
                    let factors = Vec::from_iter(branch.weights[tokens.clone()].iter().map(|weight| weight * scale));
                    stream.scatter_add(output.view(), &branch.tokens[tokens.clone()], &factors)?;
                }
            }
        }
        Ok(())
    }

    /// Gives the branch's output in both models.
    fn calibrate(&self, branch: &Branch, inputs: &Inputs<B>, streams: &Pair<B>) -> Result<Pair<'a, B>, Error> {
        let role = if let Kind::Network([.., down]) = branch.kind { down } else { self.source.mixer_output() };
        let projection = self.member(branch.expert, role, Part::Weight).expect("every branch has a projection");
        let (backend, [hidden, width]) = (self.backend, projection.weight.matrix());
        let spool = |columns| self.setup.spool(backend, [branch.tokens.len(), columns]);
        let emphasis = Vec::from_iter(
            branch.tokens.iter().zip(&branch.weights).map(|(&token, weight)| weight * inputs.emphasis[token]),
        );

        let (mut wanted, mut needs) = (spool(hidden)?, vec![0.0; width]);
        for chunk @ Batch { tokens, .. } in &branch.chunks {
            let mut activated =
                branch.activate(&self.source, inputs.values[0].gather(&branch.tokens[tokens.clone()])?, chunk)?;
            wanted.write(tokens.start, self.source.project_in(branch.expert, role, activated.view())?.view())?;
            backend.rescale(&mut activated, Axis::Rows, &emphasis[tokens.clone()])?;
            needs
                .iter_mut()
                .zip(backend.squares(activated.view(), Axis::Columns)?)
                .for_each(|(need, more)| *need += more);
        }
        let fold = if branch.tokens.is_empty() { OutputFold::default() } else { self.fold_into(projection, &needs)? };
        self.calibrate_inputs(branch, inputs, &fold)?;

        let mut activated = spool(width)?;
        for chunk @ Batch { tokens, .. } in &branch.chunks {
            let input = self.folded_input(inputs, &branch.tokens[tokens.clone()])?;
            activated.write(tokens.start, branch.activate(&self.revised, input, chunk)?.view())?;
        }
        if projection.is_target() {
            let (curvature, moments) =
                self.output_moments(branch, projection, [&activated, &wanted], &emphasis, streams)?;
            let mut solver =
                Solver::new(backend, self.setup, Some(&curvature).filter(|curvature| curvature.tokens > 0));
            self.quantize(
                &mut solver,
                projection,
                Rescaling { rows: &[], columns: &fold.columns },
                Aim::Outputs(&moments),
            )?;
        }
        let mut given = spool(hidden)?;
        for Batch { tokens, .. } in &branch.chunks {
            given.write(
                tokens.start,
                self.revised.project_in(branch.expert, role, activated.read(tokens.clone())?.view())?.view(),
            )?;
        }
        Ok([wanted, given])
    }

    /// Everything before the output projection.
    fn calibrate_inputs(&self, branch: &Branch, inputs: &Inputs<B>, fold: &OutputFold) -> Result<(), Error> {
        let own = branch.expert.map(|_| self.expert_curvature(branch, inputs)).transpose()?;
        let curvature = own.as_ref().map_or(inputs.site.curvature.as_ref(), Option::as_ref);
        self.calibrate_readers(branch, &inputs.site, curvature, fold)?;
        for norm in [Norm::QueryLatent, Norm::KvLatent].into_iter().filter(|_| branch.kind == Kind::Mixer) {
            let Some(mut moments) = self.moments(norm)? else { continue };
            for Batch { tokens, .. } in &branch.chunks {
                let source = self.source.latent(norm, inputs.values[0].read(tokens.clone())?.view())?;
                let revised =
                    self.revised.latent(norm, self.folded_input(inputs, &branch.tokens[tokens.clone()])?.view())?;
                moments.add(self.backend, [source, revised])?;
            }
            let site = self.settle(norm, Some(moments))?;
            self.calibrate_readers(branch, &site, site.curvature.as_ref(), fold)?;
        }
        Ok(())
    }

    fn calibrate_readers(
        &self,
        branch: &Branch,
        site: &Site<B>,
        curvature: Option<&Curvature<B>>,
        fold: &OutputFold,
    ) -> Result<(), Error> {
        let mut solver = Solver::new(self.backend, self.setup, curvature);
        let reads = |member: &&Member| {
            branch.has(member) && site.readers.contains(&member.weight.spec.role) && member.is_target()
        };
        for reader in self.members.iter().filter(reads) {
            let rows = fold
                .writer
                .as_ref()
                .filter(|(role, _)| *role == reader.weight.spec.role)
                .map_or(&[][..], |(_, rows)| rows);
            let aim = site.drift.as_ref().map_or(Aim::Weights, Aim::Drift);
            self.quantize(&mut solver, reader, Rescaling { rows, columns: &site.factors }, aim)?;
        }
        Ok(())
    }

    /// The projection's Hessian, and the products of its inputs with the outputs that it should give.
    fn output_moments(
        &self,
        branch: &Branch,
        projection: &Member,
        [activated, wanted]: [&Spool<B>; 2],
        emphasis: &[f32],
        streams: &Pair<B>,
    ) -> Result<(Curvature<B>, Matrix<B>), Error> {
        let (backend, [hidden, width]) = (self.backend, projection.weight.matrix());
        let (mut hessian, mut moments) = (backend.zeros(width, width)?, backend.zeros(width, hidden)?);
        let bias =
            self.source.project_in(branch.expert, projection.weight.spec.role, backend.zeros(1, width)?.view())?;
        // A branch that alone adds straight to the stream can also make up for the stream's own error.
        let corrects_stream = (branch.kind == Kind::Mixer || branch.kind == Kind::Network(DENSE))
            && !self.source.has(branch.closing_norm());
        let share = self.setup.description.function.branch_scale.recip();
        for Batch { tokens, .. } in &branch.chunks {
            let (mut inputs, mut outputs) = (activated.read(tokens.clone())?, wanted.read(tokens.clone())?);
            let each_row = View { rows: outputs.rows, stride: 0, ..bias.view() };
            backend.scatter_add(&mut outputs, each_row, &Vec::from_iter(0..tokens.len()), &vec![-1.0; tokens.len()])?;
            for (stream, share) in streams.iter().zip([share, -share]).filter(|_| corrects_stream) {
                add(backend, &mut outputs, &stream.read(tokens.clone())?, share)?;
            }
            for values in [&mut inputs, &mut outputs] {
                backend.rescale(values, Axis::Rows, &emphasis[tokens.clone()])?;
            }
            backend.gram(&mut hessian, inputs.view())?;
            backend.cross(&mut moments, inputs.view(), outputs.view(), 1.0)?;
        }
        backend.mirror(&mut hessian)?;
        Ok((Curvature { hessian, tokens: branch.tokens.len() }, moments))
    }
}
