//! GPTQ and its sweeps: for each block of inputs, a product propagates the errors so far, and a kernel rounds it. Each
//! launch serves the whole stack.

use narrowcast_codec::{Codec, Rounding, ScaleRule, ScaleSearch};
use narrowcast_compute::{GptqProblem, Precision, tiles};

use super::arguments::device_view;
use super::formats::grid_of;
use crate::Gpu;
use crate::blas::{DeviceView, Gemm};
use crate::driver::{INDEX_BYTES, Queue, Result};

/// GPTQ's block size: the inputs that are rounded between two matrix products.
const BLOCK_SIZE: usize = 64;

pub(super) fn choose_scales(
    queue: &mut Queue,
    to: DeviceView,
    weight: DeviceView,
    inputs: usize,
    importance: &[f32],
    Rounding { format, rule }: Rounding,
) -> Result<()> {
    let [group_outputs, group_inputs] = format.group_shape(inputs);
    let peaks = queue.temporary_matrix(to.rows, to.columns)?;
    queue.launch("group_peaks", to.values(), &[&peaks, &weight, &inputs, &group_inputs])?;
    match format.codec() {
        Codec::Fp8 => {
            let is_power_of_two = rule == ScaleRule::PowerOfTwo;
            queue.launch("fp8_scales", to.values(), &[&to, &peaks, &group_outputs, &is_power_of_two])
        }
        Codec::Mxfp4 => {
            let importance = queue.send(importance)?;
            queue.launch("mxfp4_scales", to.values(), &[&to, &peaks, &weight, &importance])
        }
        Codec::Nvfp4 | Codec::Int4 => {
            let search = ScaleSearch::of(format).expect("these codecs search");
            let importance = queue.send(importance)?;
            let peak_values = queue.send(search.peak_values)?;
            queue.launch(
                "searched_scales",
                to.values(),
                &[
                    &to,
                    &peaks,
                    &weight,
                    &importance,
                    &peak_values,
                    &search.peak_values.len(),
                    &group_inputs,
                    &grid_of(format),
                ],
            )
        }
    }
}

/// `errors` holds each rounded value less its target, and ends as the rounded weight.
pub(super) fn gptq(queue: &mut Queue, problem: &GptqProblem<Gpu>, errors: DeviceView) -> Result<()> {
    let target = device_view(problem.target);
    let scales = device_view(problem.scales);
    let inputs = problem.hessian.columns;
    let count = target.rows / inputs;
    let scratch = queue.temporary_matrix(count * BLOCK_SIZE, target.columns)?;
    let groups = queue.send_indices(problem.groups.iter().copied())?;
    let blocks = Vec::from_iter(tiles(0..inputs, BLOCK_SIZE));
    queue.clear(errors)?;
    for pass in 0..=problem.sweeps {
        // The first pass propagates errors through the Cholesky factor, and the sweeps through the Hessian.
        let coupling = device_view(if pass == 0 { problem.factor } else { problem.hessian });
        for block in blocks.iter().rev() {
            let sources = if pass == 0 { block.start..inputs } else { 0..inputs };
            let block_coupling = coupling.rows(block.clone());
            let weights = block_coupling.columns(sources.start, sources.len());
            let propagated = scratch.rows(0..block.len());
            let product = Gemm::new(
                propagated.plain().every_rows(BLOCK_SIZE),
                weights.plain().every_rows(inputs),
                errors.rows(sources).plain().every_rows(inputs),
            );
            queue.multiply(Gemm { batches: count, ..product }, Precision::F32)?;

            let block_errors = errors.rows(block.clone());
            let block_target = target.rows(block.clone());
            let diagonal_block = block_coupling.columns(block.start, block.len());
            let block_groups = groups + (INDEX_BYTES * block.start) as u64;
            queue.launch(
                "round_block",
                count * target.columns,
                &[
                    &block_errors,
                    &propagated,
                    &block_target,
                    &diagonal_block,
                    &scales,
                    &block_groups,
                    &inputs,
                    &BLOCK_SIZE,
                    &grid_of(problem.format),
                ],
            )?;
        }
    }
    queue.launch("add_scaled", target.values(), &[&errors, &target, &1.0f32])
}
