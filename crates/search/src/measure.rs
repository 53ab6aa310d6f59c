//! Takes the source, the uniform models and the trials through the model together, a layer at a time.

use std::path::Path;

use narrowcast_arch::{Architecture, Attention, Mixer, Sharing};
use narrowcast_codec::{Format, Kernels};
use narrowcast_compute::{Backend, MemoryBudget};
use narrowcast_decoder::{ActivationPool, Batch, Decoder, Error, RunnableModel, Schedule, Workload, pack};
use narrowcast_weights::RoundedWeights;

use crate::divergence::divergences;
use crate::states::States;
use crate::trials::Track;
use crate::{Group, Sensitivity, TrialPlan};

/// A batch is there as a layer's input, as its output, and as the source's output to compare that with.
const BATCH_COPIES: usize = 3;
/// A row's token, its divergence and its sums, and its share of the lists of rows.
const BYTES_PER_ROW: usize = 96;

/// Even a tiny error changes some of the later routers' choices, and in a mix the other groups have changed most of those
/// already. So a trial's error is magnified by this before it meets a router, and its divergence is divided by the square.
/// That brings it near a mix's error, and the divergence is still quadratic in it.
const MAGNIFICATION: f32 = 3.0;

/// What a measurement needs.
pub struct MeasurementSetup<'a> {
    /// The source.
    pub runnable: &'a RunnableModel<'a>,
    /// Its groups.
    pub groups: &'a [Group],
    /// The tokens.
    pub plan: &'a TrialPlan,
    /// The memory that it may take.
    pub budget: MemoryBudget,
    /// What the caller holds of that.
    pub held_bytes: usize,
    /// For rounding on the host.
    pub kernels: Kernels,
    /// For activations, if they spill.
    pub scratch: &'a Path,
    /// Is told each layer as it begins, and at last the number of layers.
    pub progress: &'a (dyn Fn(usize) + Sync),
}

/// Gives the most memory that it was planned to take too.
pub fn measure<B: Backend>(backend: &B, setup: &MeasurementSetup) -> Result<(Sensitivity, usize), Error> {
    let MeasurementSetup { runnable, groups, plan, .. } = *setup;
    let lengths = plan.lengths();
    let widths = runnable.state_widths(lengths.iter().copied().max().unwrap_or(0));
    let workload = Workload {
        architecture: Some(runnable.architecture),
        state_widths: &widths,
        batch_states: BATCH_COPIES,
        stored_states: 1,
        always_stores: true,
        lengths: &lengths,
        threads: rayon::current_num_threads(),
        held_bytes: setup.held_bytes + runnable.table_bytes() + BYTES_PER_ROW * plan.ids.len(),
    };
    let schedule = Schedule::new(&workload, setup.budget)?;
    let pool = ActivationPool::new(backend, schedule.tiers, setup.scratch);
    let source = Decoder::new(runnable, backend, schedule.limits, false);
    let mut run = Run { backend, setup, schedule: &schedule, states: States::new(&pool, plan.ids.len(), &widths)? };

    for track in plan.uniform.iter().flat_map(|(_, tracks)| tracks).chain(&plan.source) {
        run.states.write(track.rows.start, &source.start(&plan.ids[track.rows.clone()], &widths)?)?;
    }
    let layers = runnable.architecture.layers.len();
    let mut layer_errors = vec![Vec::new(); groups.len()];
    for layer in 0..layers {
        (setup.progress)(layer);
        source.ahead(layer, || run.pass_layer(layer, &source, &mut layer_errors))?;
    }
    (setup.progress)(layers);
    let mut of_rows = divergences(backend, &source, plan, run.states.stream(), schedule.batch_tokens)?;
    if !of_rows.iter().all(|divergence| divergence.is_finite()) {
        let problem =
            "gives NaN or infinite logits on this text. `narrowcast verify` of it against itself names the cause";
        return Err(narrowcast_weights::Error::config(&runnable.model.checkpoint, problem).into());
    }
    for (group, tracks) in groups.iter().zip(&plan.trials).filter(|(group, _)| group.is_measured) {
        let growth = f64::from(magnification(runnable.architecture, group.layer)).powi(2);
        for row in tracks.iter().flat_map(|track| track.rows.clone()) {
            of_rows[row] /= growth;
        }
    }
    Ok((Sensitivity::estimate(groups, plan, &of_rows, &layer_errors), schedule.peak_bytes))
}

/// What multiplies the error that a trial has in its stream after its own layer.
fn magnification(architecture: &Architecture, layer: usize) -> f32 {
    let meets_router = architecture.layers[layer + 1..].iter().any(|later| later.experts().is_some());
    // Keys and values that are left to later layers take a part of the error past the stream.
    let leaves_values = matches!(
        architecture.layers[layer].mixer(),
        Some(Mixer::Attention(Attention { sharing: Some(Sharing::Leaves(_)), .. }))
    );
    if meets_router && !leaves_values { MAGNIFICATION } else { 1.0 }
}

struct Run<'a, B: Backend> {
    backend: &'a B,
    setup: &'a MeasurementSetup<'a>,
    schedule: &'a Schedule,
    states: States<B>,
}

impl<'a, B: Backend> Run<'a, B> {
    /// For each of the layer's groups, it fills in the squared error that each format leaves in the layer's output.
    fn pass_layer(&mut self, layer: usize, source: &Decoder<B>, layer_errors: &mut [Vec<f64>]) -> Result<(), Error> {
        let MeasurementSetup { groups, plan, .. } = *self.setup;
        let first_own = groups.partition_point(|group| group.layer < layer);
        let own = first_own..groups.partition_point(|group| group.layer <= layer);
        for track in plan.trials[own.clone()].iter().flatten() {
            let input = self.states.read(track.source_rows())?;
            self.states.write(track.rows.start, &input)?;
        }

        let exact = Vec::from_iter(plan.source.iter().chain(plan.trials[..first_own].iter().flatten()).cloned());
        self.advance(source, layer, &exact)?;
        for (format, tracks) in &plan.uniform {
            let rounded = self.rounded(&groups[own.clone()], *format);
            self.advance(&self.decoder_with(&rounded), layer, tracks)?;
        }
        for index in own {
            layer_errors[index] = self.begin_trials(&groups[index], &plan.trials[index])?;
        }
        Ok(())
    }

    fn advance(&mut self, decoder: &Decoder<B>, layer: usize, tracks: &[Track]) -> Result<(), Error> {
        for Batch { tokens, lengths } in self.batches(tracks) {
            let mut state = self.states.read(tokens.clone())?;
            decoder.layer(layer).advance(&mut state, &self.setup.plan.ids[tokens.clone()], &lengths)?;
            self.states.write(tokens.start, &state)?;
        }
        Ok(())
    }

    /// Runs the group's layer in each format. Only the coarsest goes on through the later layers, so it comes last.
    fn begin_trials(&mut self, group: &Group, tracks: &[Track]) -> Result<Vec<f64>, Error> {
        let source_rows = Vec::from_iter(tracks.iter().flat_map(Track::source_rows));
        let formats = Vec::from_iter(group.roundings().map(|(format, _)| format));
        let magnification = magnification(self.setup.runnable.architecture, group.layer);
        let mut errors = vec![0.0; formats.len()];
        for (place, &format) in formats.iter().enumerate().rev() {
            let rounded = self.rounded(std::slice::from_ref(group), format);
            let decoder = self.decoder_with(&rounded);
            for Batch { tokens, lengths } in self.batches(tracks) {
                let mut state = self.states.read(tokens.clone())?;
                decoder.layer(group.layer).advance(&mut state, &self.setup.plan.ids[tokens.clone()], &lengths)?;
                let exact =
                    self.states.stream().gather(&source_rows[tokens.start - tracks[0].rows.start..][..tokens.len()])?;
                let distances = self.backend.distances(exact.view(), state[0].view())?;
                // A row of zeros has no relative error.
                let finite = distances.into_iter().filter(|distance| distance.is_finite());
                errors[place] += finite.map(|distance| f64::from(distance).powi(2)).sum::<f64>();
                if place == 0 {
                    let mut negated_error = exact;
                    self.backend.add_scaled(&mut negated_error, state[0].view(), -1.0)?;
                    self.backend.add_scaled(&mut state[0], negated_error.view(), 1.0 - magnification)?;
                    self.states.write(tokens.start, &state)?;
                }
            }
        }
        Ok(errors)
    }

    /// The tracks follow one another in the states.
    fn batches(&self, tracks: &[Track]) -> Vec<Batch> {
        let lengths = Vec::from_iter(tracks.iter().map(|track| track.rows.len()));
        let mut batches = pack(&lengths, self.schedule.batch_tokens);
        for Batch { tokens, .. } in &mut batches {
            *tokens = tracks[0].rows.start + tokens.start..tracks[0].rows.start + tokens.end;
        }
        batches
    }

    /// Those of some groups that can have a format, in that.
    fn rounded(&self, groups: &[Group], format: Format) -> RoundedWeights<'a> {
        let model = self.setup.runnable.model;
        let mut roundings = Vec::new();
        for group in groups {
            if let Some(rounding) = group.roundings().find(|(own, _)| *own == format) {
                roundings.extend(group.weights.iter().map(|&index| (&model.weights[index], rounding)));
            }
        }
        RoundedWeights::new(model, roundings, self.setup.kernels)
    }

    fn decoder_with<'b>(&self, rounded: &'b RoundedWeights) -> Decoder<'b, B>
    where
        'a: 'b,
    {
        Decoder::new(self.setup.runnable, self.backend, self.schedule.limits, false).with_overrides(rounded)
    }
}
