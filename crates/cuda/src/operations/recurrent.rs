//! The gated delta rule and the selective state space. Each has a thread for each output column of each sequence.

use narrowcast_compute::{DeltaRuleOperands, StateSpaceOperands, tiles};

use super::arguments::device_view;
use crate::Gpu;
use crate::blas::DeviceView;
use crate::driver::{INDEX_BYTES, Queue, Result};

/// Sequences that run together.
struct Group {
    threads: usize,
    /// The address of their states, which are zero.
    state: u64,
    /// That of each one's first row, and of the last one's end.
    starts: u64,
}

pub(super) fn delta_rule(
    gpu: &Gpu,
    queue: &mut Queue,
    sequences: &[usize],
    rule: &DeltaRuleOperands<Gpu>,
    output: DeviceView,
) -> Result<()> {
    let DeltaRuleOperands { key_heads, key_size, .. } = *rule;
    let [channels, gates] = [rule.channels, rule.gates].map(device_view);
    let [decay, step_bias] = [rule.decay, rule.step_bias].map(|row| device_view(row).address);
    let heads = rule.decay.columns;
    in_groups(gpu, queue, sequences, [key_size, output.columns], |queue, Group { threads, state, starts }| {
        queue.launch(
            "delta_rule",
            threads,
            &[&output, &channels, &gates, &decay, &step_bias, &state, &starts, &heads, &key_heads, &key_size],
        )
    })
}

pub(super) fn state_space(
    gpu: &Gpu,
    queue: &mut Queue,
    sequences: &[usize],
    space: &StateSpaceOperands<Gpu>,
    output: DeviceView,
) -> Result<()> {
    let StateSpaceOperands { groups, state_size: size, least_step, .. } = *space;
    let [channels, steps] = [space.channels, space.steps].map(device_view);
    let [decay, step_bias, skip] = [space.decay, space.step_bias, space.skip].map(|row| device_view(row).address);
    in_groups(gpu, queue, sequences, [size, output.columns], |queue, Group { threads, state, starts }| {
        queue.launch(
            "state_space",
            threads,
            &[&output, &channels, &steps, &decay, &step_bias, &skip, &state, &starts, &groups, &size, &least_step],
        )
    })
}

/// As many sequences run together as have states of this shape that fit in one tile.
fn in_groups(
    gpu: &Gpu,
    queue: &mut Queue,
    sequences: &[usize],
    [rows, columns]: [usize; 2],
    launch: impl Fn(&mut Queue, Group) -> Result<()>,
) -> Result<()> {
    let mut boundaries = vec![0];
    let mut end = 0;
    for length in sequences {
        end += length;
        boundaries.push(end);
    }
    let all_starts = queue.send_indices(boundaries)?;
    let at_once = (gpu.tile_values / (rows * columns)).clamp(1, sequences.len());
    let state = queue.temporary_matrix(at_once * rows, columns)?;
    for group in tiles(0..sequences.len(), at_once) {
        queue.clear(state)?;
        let starts = all_starts + (INDEX_BYTES * group.start) as u64;
        launch(queue, Group { threads: group.len() * columns, state: state.address, starts })?;
    }
    Ok(())
}
