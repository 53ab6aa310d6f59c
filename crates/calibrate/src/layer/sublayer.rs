//! Attention or one feed-forward: the matrices that read its input, then the projection onto the stream.

use narrowcast_arch::{Mixer, Mlp, Norm, Parameter, Role};
use narrowcast_compute::{Axis, Backend, Matrix, View};
use narrowcast_decoder::{ActivationStore, Batch, LayerRunner};
use rayon::prelude::*;

use super::inputs::{InputStatistics, OutputSmoothing};
use super::{BothModels, BranchInputs, LayerCalibration};
use crate::Error;
use crate::gptq::{ErrorPropagation, Hessian, Solver, add};
use crate::smoothing::Rescaling;
use crate::survey::LayerWeight;

pub(super) enum SublayerKind {
    Mixer(Mixer),
    Mlp(Mlp),
}

/// What is calibrated as one: a mixer, a feed-forward that every token visits, or one routed expert.
pub(super) struct Sublayer {
    pub kind: SublayerKind,
    pub expert: Option<usize>,
    pub output_norm: Option<Norm>,
    /// Whether nothing else adds to the stream beside it.
    pub is_alone: bool,
    /// The rows of the streams that visit it.
    pub tokens: Vec<usize>,
    /// What multiplies its output at each.
    pub weights: Vec<f32>,
    /// Ranges of those two lists.
    pub chunks: Vec<Batch>,
}

impl Sublayer {
    /// What the output projection reads.
    fn activate<B: Backend>(
        &self,
        layer: &LayerRunner<B>,
        input: Matrix<B>,
        chunk: &Batch,
    ) -> Result<Matrix<B>, Error> {
        match &self.kind {
            SublayerKind::Mixer(mixer) => layer.mix(mixer, input.view(), &chunk.lengths),
            SublayerKind::Mlp(mlp) => layer.activate(mlp, self.expert, input.view()),
        }
    }

    /// Whether a matrix that reads its branch's input is its own.
    fn has(&self, LayerWeight { weight, .. }: &LayerWeight) -> bool {
        let has_role = match &self.kind {
            SublayerKind::Mixer(_) => true,
            SublayerKind::Mlp(mlp) => mlp.projections().iter().any(|projection| projection.role == weight.spec.role),
        };
        weight.spec.site.expert == self.expert && weight.spec.parameter == Parameter::Weight && has_role
    }

    fn output_role(&self) -> Role {
        match &self.kind {
            SublayerKind::Mixer(mixer) => mixer.output_role(),
            SublayerKind::Mlp(mlp) => mlp.down().role,
        }
    }
}

impl<'a, B: Backend> LayerCalibration<'a, '_, B> {
    /// Calibrates sublayers side by side, and adds them to the streams in order.
    pub(super) fn add_sublayers(
        &self,
        sublayers: &[Sublayer],
        inputs: &BranchInputs<B>,
        streams: &mut BothModels<B>,
    ) -> Result<(), Error> {
        let outputs: Vec<_> =
            sublayers.par_iter().with_max_len(1).map(|sublayer| self.calibrate(sublayer, inputs, streams)).collect();
        for (sublayer, outputs) in sublayers.iter().zip(outputs) {
            let scale = self.setup.runnable.settings.branch_scale;
            for (stream, outputs) in streams.iter_mut().zip(outputs?) {
                for Batch { tokens, .. } in &sublayer.chunks {
                    let mut output = outputs.read(tokens.clone())?;
                    if let Some(norm) = sublayer.output_norm {
                        output = self.source.norm(norm, output.view())?;
                    }
                    let factors = Vec::from_iter(sublayer.weights[tokens.clone()].iter().map(|weight| weight * scale));
                    stream.scatter_add(output.view(), &sublayer.tokens[tokens.clone()], &factors)?;
                }
            }
        }
        Ok(())
    }

    /// Gives the sublayer's output in both models.
    fn calibrate(
        &self,
        sublayer: &Sublayer,
        inputs: &BranchInputs<B>,
        streams: &BothModels<B>,
    ) -> Result<BothModels<'a, B>, Error> {
        let role = sublayer.output_role();
        let projection =
            self.member(sublayer.expert, role, Parameter::Weight).expect("every sublayer has a projection");
        let backend = self.backend;
        let [hidden, width] = projection.weight.matrix();
        let activation_store = |columns| self.setup.activation_store(backend, [sublayer.tokens.len(), columns]);
        let token_weights = Vec::from_iter(
            sublayer.tokens.iter().zip(&sublayer.weights).map(|(&token, weight)| weight * inputs.token_weights[token]),
        );

        let mut wanted = activation_store(hidden)?;
        let mut needs = vec![0.0; width];
        for chunk @ Batch { tokens, .. } in &sublayer.chunks {
            let mut activated =
                sublayer.activate(&self.source, inputs.values[0].gather(&sublayer.tokens[tokens.clone()])?, chunk)?;
            wanted.write(tokens.start, self.source.project_in(sublayer.expert, role, activated.view())?.view())?;
            backend.rescale(&mut activated, Axis::Rows, &token_weights[tokens.clone()])?;
            needs
                .iter_mut()
                .zip(backend.squares(activated.view(), Axis::Columns)?)
                .for_each(|(need, more)| *need += more);
        }
        let fold =
            if sublayer.tokens.is_empty() { OutputSmoothing::default() } else { self.smooth_into(projection, &needs)? };
        self.calibrate_inputs(sublayer, inputs, &fold)?;

        let mut activated = activation_store(width)?;
        for chunk @ Batch { tokens, .. } in &sublayer.chunks {
            let input = self.smoothed_input(inputs, &sublayer.tokens[tokens.clone()])?;
            activated.write(tokens.start, sublayer.activate(&self.revised, input, chunk)?.view())?;
        }
        if projection.is_target() {
            let (hessian, moments) =
                self.output_moments(sublayer, projection, [&activated, &wanted], &token_weights, streams)?;
            let mut solver = Solver::new(backend, self.setup, Some(&hessian).filter(|hessian| hessian.tokens > 0));
            self.quantize(
                &mut solver,
                projection,
                Rescaling { rows: &[], columns: &fold.columns },
                ErrorPropagation::ThroughOutputs(&moments),
            )?;
        }
        let mut given = activation_store(hidden)?;
        for Batch { tokens, .. } in &sublayer.chunks {
            given.write(
                tokens.start,
                self.revised.project_in(sublayer.expert, role, activated.read(tokens.clone())?.view())?.view(),
            )?;
        }
        Ok([wanted, given])
    }

    /// Everything before the output projection.
    fn calibrate_inputs(
        &self,
        sublayer: &Sublayer,
        inputs: &BranchInputs<B>,
        fold: &OutputSmoothing,
    ) -> Result<(), Error> {
        let own = sublayer.expert.map(|_| self.expert_hessian(sublayer, inputs)).transpose()?;
        let hessian = own.as_ref().map_or(inputs.site.hessian.as_ref(), Option::as_ref);
        self.calibrate_consumers(sublayer, &inputs.site, hessian, fold)?;
        for norm in [Norm::QueryLatent, Norm::KvLatent]
            .into_iter()
            .filter(|_| matches!(sublayer.kind, SublayerKind::Mixer(Mixer::Latent(_))))
        {
            let Some(mut moments) = self.moments(norm)? else { continue };
            for Batch { tokens, .. } in &sublayer.chunks {
                let source = self.source.latent(norm, inputs.values[0].read(tokens.clone())?.view())?;
                let revised =
                    self.revised.latent(norm, self.smoothed_input(inputs, &sublayer.tokens[tokens.clone()])?.view())?;
                moments.add(self.backend, [source, revised])?;
            }
            let site = self.settle(norm, Some(moments))?;
            self.calibrate_consumers(sublayer, &site, site.hessian.as_ref(), fold)?;
        }
        Ok(())
    }

    fn calibrate_consumers(
        &self,
        sublayer: &Sublayer,
        site: &InputStatistics<B>,
        hessian: Option<&Hessian<B>>,
        fold: &OutputSmoothing,
    ) -> Result<(), Error> {
        let mut solver = Solver::new(self.backend, self.setup, hessian);
        let reads = |member: &&LayerWeight| {
            sublayer.has(member) && site.consumers.contains(&member.weight.spec.role) && member.is_target()
        };
        for consumer in self.members.iter().filter(reads) {
            let rows = fold
                .producer
                .as_ref()
                .filter(|(role, _)| *role == consumer.weight.spec.role)
                .map_or(&[][..], |(_, rows)| rows);
            let propagation = site.drift.as_ref().map_or(ErrorPropagation::None, ErrorPropagation::ThroughInputs);
            self.quantize(&mut solver, consumer, Rescaling { rows, columns: &site.factors }, propagation)?;
        }
        Ok(())
    }

    /// The projection's Hessian, and the products of its inputs with the outputs that it should give.
    fn output_moments(
        &self,
        sublayer: &Sublayer,
        projection: &LayerWeight,
        [activated, wanted]: [&ActivationStore<B>; 2],
        token_weights: &[f32],
        streams: &BothModels<B>,
    ) -> Result<(Hessian<B>, Matrix<B>), Error> {
        let backend = self.backend;
        let [hidden, width] = projection.weight.matrix();
        let mut hessian = backend.zeros(width, width)?;
        let mut moments = backend.zeros(width, hidden)?;
        let bias =
            self.source.project_in(sublayer.expert, projection.weight.spec.role, backend.zeros(1, width)?.view())?;
        // A sublayer that alone adds straight to the stream can also make up for the stream's own error.
        let corrects_stream = sublayer.is_alone && sublayer.output_norm.is_none();
        let share = self.setup.runnable.settings.branch_scale.recip();
        for Batch { tokens, .. } in &sublayer.chunks {
            let mut inputs = activated.read(tokens.clone())?;
            let mut outputs = wanted.read(tokens.clone())?;
            let each_row = View { rows: outputs.rows, stride: 0, ..bias.view() };
            backend.scatter_add(&mut outputs, each_row, &Vec::from_iter(0..tokens.len()), &vec![-1.0; tokens.len()])?;
            for (stream, share) in streams.iter().zip([share, -share]).filter(|_| corrects_stream) {
                add(backend, &mut outputs, &stream.read(tokens.clone())?, share)?;
            }
            for values in [&mut inputs, &mut outputs] {
                backend.rescale(values, Axis::Rows, &token_weights[tokens.clone()])?;
            }
            backend.gram(&mut hessian, inputs.view())?;
            backend.cross(&mut moments, inputs.view(), outputs.view(), 1.0)?;
        }
        backend.mirror(&mut hessian)?;
        Ok((Hessian { matrix: hessian, tokens: sublayer.tokens.len() }, moments))
    }
}
