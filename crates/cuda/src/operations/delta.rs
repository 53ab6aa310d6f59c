//! The gated delta rule.

use narrowcast_compute::{DeltaRuleOperands, tiles};

use super::arguments::device_view;
use crate::Gpu;
use crate::blas::DeviceView;
use crate::driver::{INDEX_BYTES, Queue, Result};

pub(super) fn delta_rule(
    gpu: &Gpu,
    queue: &mut Queue,
    sequences: &[usize],
    rule: &DeltaRuleOperands<Gpu>,
    output: DeviceView,
) -> Result<()> {
    let channels = device_view(rule.channels);
    let gates = device_view(rule.gates);
    let decay = device_view(rule.decay);
    let step_bias = device_view(rule.step_bias);
    let mut boundaries = vec![0];
    let mut end = 0;
    for length in sequences {
        end += length;
        boundaries.push(end);
    }
    let all_starts = queue.send_indices(boundaries)?;
    // As many sequences run together as have states that fit in one tile.
    let at_once = (gpu.tile_values / (rule.key_size * output.columns)).clamp(1, sequences.len());
    let state = queue.temporary_matrix(at_once * rule.key_size, output.columns)?;
    for group in tiles(0..sequences.len(), at_once) {
        queue.clear(state)?;
        let starts = all_starts + (INDEX_BYTES * group.start) as u64;
        queue.launch(
            "delta_rule",
            group.len() * output.columns,
            &[
                &output,
                &channels,
                &gates,
                &decay.address,
                &step_bias.address,
                &state.address,
                &starts,
                &decay.columns,
                &rule.key_heads,
                &rule.key_size,
            ],
        )?;
    }
    Ok(())
}
