//! GPTQ and its sweeps: for each block of inputs, a product for the pull of all others, then the block's kernel.

use narrowcast_codec::{Codec, Format, ScaleRule};
use narrowcast_compute::{GptqProblem, tiles};

use super::formats::is_fp4;
use super::span;
use crate::Gpu;
use crate::blas::{DeviceView, Gemm};
use crate::driver::{Lane, Result};

const BLOCK: usize = 64;

pub(super) fn choose_scales(
    lane: &mut Lane,
    to: DeviceView,
    weight: DeviceView,
    importance: &[f32],
    format: Format,
    rule: ScaleRule,
) -> Result<()> {
    let [outputs, inputs] = format.group_shape(weight.rows);
    let peaks = lane.temporary_matrix(to.rows, to.columns)?;
    lane.launch(c"group_peaks", to.values(), &[&peaks, &weight, &inputs])?;
    match format.codec() {
        Codec::Fp8 => {
            lane.launch(c"fp8_scales", to.values(), &[&to, &peaks, &outputs, &(rule == ScaleRule::PowerOfTwo)])
        }
        Codec::Mxfp4 => {
            let importance = lane.send(importance)?;
            lane.launch(c"mxfp4_scales", to.values(), &[&to, &peaks, &weight, &importance])
        }
    }
}

/// `errors` ends as the rounded weight.
pub(super) fn gptq(lane: &mut Lane, problem: &GptqProblem<Gpu>, errors: DeviceView) -> Result<()> {
    let [target, hessian, factor, scales] = [problem.target, problem.hessian, problem.factor, problem.scales].map(span);
    let room = lane.temporary_matrix(BLOCK, target.columns)?;
    let groups = lane.send_indices(problem.groups.iter().copied())?;
    lane.clear(errors)?;
    for pass in 0..=problem.sweeps {
        for block in Vec::from_iter(tiles(0..target.rows, BLOCK)).into_iter().rev() {
            let (coupling, from) =
                if pass == 0 { (factor.rows(block.clone()), block.start) } else { (hessian.rows(block.clone()), 0) };
            let pulls = room.rows(0..block.len());
            lane.multiply(Gemm::new(
                pulls.plain(),
                coupling.columns(from, target.rows - from).plain(),
                errors.rows(from..target.rows).plain(),
            ))?;
            let [errors, target] = [errors, target].map(|all| all.rows(block.clone()));
            let coupling = coupling.columns(block.start, block.len());
            let groups = groups + 4 * block.start as u64;
            lane.launch(
                c"round_block",
                target.columns,
                &[&errors, &pulls, &target, &coupling, &scales, &groups, &is_fp4(problem.format)],
            )?;
        }
    }
    lane.launch(c"add", target.values(), &[&errors, &target])
}
