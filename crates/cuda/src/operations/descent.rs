//! GPTQ and its sweeps: for each block of inputs, a product for the pull of all others, then the block's kernel.

use narrowcast_codec::{Format, ScaleRule};
use narrowcast_compute::{Descent, tiles};

use super::span;
use crate::Gpu;
use crate::blas::{Gemm, Span};
use crate::driver::{Lane, Result};

const BLOCK: usize = 64;

pub(super) fn choose_scales(
    lane: &mut Lane,
    to: Span,
    weight: Span,
    importance: &[f32],
    format: Format,
    rule: ScaleRule,
) -> Result<()> {
    let ([outputs, inputs], peaks) = (format.block(weight.rows), lane.temporary_matrix(to.rows, to.columns)?);
    lane.launch(c"group_peaks", to.values(), &[&peaks, &weight, &inputs])?;
    if format != Format::Mxfp4 {
        return lane.launch(c"fp8_scales", to.values(), &[&to, &peaks, &outputs, &(rule == ScaleRule::PowerOfTwo)]);
    }
    let importance = lane.send(importance)?;
    lane.launch(c"mxfp4_scales", to.values(), &[&to, &peaks, &weight, &importance])
}

/// `errors` ends as the rounded weight.
pub(super) fn descend(lane: &mut Lane, descent: &Descent<Gpu>, errors: Span) -> Result<()> {
    let [target, hessian, factor, scales] = [descent.target, descent.hessian, descent.factor, descent.scales].map(span);
    let (room, groups) =
        (lane.temporary_matrix(BLOCK, target.columns)?, lane.send_indices(descent.groups.iter().copied())?);
    lane.clear(errors)?;
    for pass in 0..=descent.sweeps {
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
            let (coupling, groups) = (coupling.columns(block.start, block.len()), groups + 4 * block.start as u64);
            lane.launch(
                c"round_block",
                target.columns,
                &[&errors, &pulls, &target, &coupling, &scales, &groups, &(descent.format == Format::Mxfp4)],
            )?;
        }
    }
    lane.launch(c"add", target.values(), &[&errors, &target])
}
