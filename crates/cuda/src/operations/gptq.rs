//! GPTQ and its sweeps: for each block of inputs, a product propagates the errors so far, and a kernel rounds it.

use narrowcast_codec::{Codec, Format, ScaleRule};
use narrowcast_compute::{GptqProblem, tiles};

use super::arguments::device_view;
use super::formats::is_fp4;
use crate::Gpu;
use crate::blas::{DeviceView, Gemm};
use crate::driver::{INDEX_BYTES, Lane, Result};

/// GPTQ's block size: the inputs that are rounded between two matrix products.
const BLOCK_SIZE: usize = 64;

pub(super) fn choose_scales(
    lane: &mut Lane,
    to: DeviceView,
    weight: DeviceView,
    importance: &[f32],
    format: Format,
    rule: ScaleRule,
) -> Result<()> {
    let [group_outputs, group_inputs] = format.group_shape(weight.rows);
    let peaks = lane.temporary_matrix(to.rows, to.columns)?;
    lane.launch(c"group_peaks", to.values(), &[&peaks, &weight, &group_inputs])?;
    match format.codec() {
        Codec::Fp8 => {
            let is_power_of_two = rule == ScaleRule::PowerOfTwo;
            lane.launch(c"fp8_scales", to.values(), &[&to, &peaks, &group_outputs, &is_power_of_two])
        }
        Codec::Mxfp4 => {
            let importance = lane.send(importance)?;
            lane.launch(c"mxfp4_scales", to.values(), &[&to, &peaks, &weight, &importance])
        }
    }
}

/// `errors` holds each rounded value less its target, and ends as the rounded weight.
pub(super) fn gptq(lane: &mut Lane, problem: &GptqProblem<Gpu>, errors: DeviceView) -> Result<()> {
    let target = device_view(problem.target);
    let scales = device_view(problem.scales);
    let inputs = target.rows;
    let scratch = lane.temporary_matrix(BLOCK_SIZE, target.columns)?;
    let groups = lane.send_indices(problem.groups.iter().copied())?;
    let blocks = Vec::from_iter(tiles(0..inputs, BLOCK_SIZE));
    lane.clear(errors)?;
    for pass in 0..=problem.sweeps {
        // The first pass propagates errors through the Cholesky factor, and the sweeps through the Hessian.
        let coupling = device_view(if pass == 0 { problem.factor } else { problem.hessian });
        for block in blocks.iter().rev() {
            let sources = if pass == 0 { block.start..inputs } else { 0..inputs };
            let block_coupling = coupling.rows(block.clone());
            let weights = block_coupling.columns(sources.start, sources.len());
            let propagated = scratch.rows(0..block.len());
            lane.multiply(Gemm::new(propagated.plain(), weights.plain(), errors.rows(sources).plain()))?;

            let block_errors = errors.rows(block.clone());
            let block_target = target.rows(block.clone());
            let diagonal_block = block_coupling.columns(block.start, block.len());
            let block_groups = groups + (INDEX_BYTES * block.start) as u64;
            lane.launch(
                c"round_block",
                target.columns,
                &[
                    &block_errors,
                    &propagated,
                    &block_target,
                    &diagonal_block,
                    &scales,
                    &block_groups,
                    &is_fp4(problem.format),
                ],
            )?;
        }
    }
    lane.launch(c"add", target.values(), &[&errors, &target])
}
