//! AttentionOperands, as two batched products around a softmax for each tile of queries, and the delta rule.

use narrowcast_compute::{AttentionOperands, DeltaRuleOperands, tiles};

use super::{WARP, address, span};
use crate::Gpu;
use crate::blas::{DeviceView, Gemm};
use crate::driver::{Lane, Result};

/// A tile's queries see all keys up to its last one, so a taller tile wastes more.
const TILE_QUERIES: usize = 256;

pub(super) fn attend(
    gpu: &Gpu,
    lane: &mut Lane,
    sequences: &[usize],
    attention: &AttentionOperands<Gpu>,
    output: DeviceView,
) -> Result<()> {
    let AttentionOperands { heads, kv_heads, scale, cap, window, sinks, ref indexer, .. } = *attention;
    let [queries, keys, values] = [attention.queries, attention.keys, attention.values].map(span);
    let key_size = keys.columns / kv_heads;
    let size = values.columns / kv_heads;
    let served = heads / kv_heads;
    let longest = sequences.iter().copied().max().unwrap_or(1);
    let window = window.unwrap_or(u32::MAX as usize);
    let planes = indexer.as_ref().map_or(heads, |indexer| heads.max(indexer.weights.columns));
    let height = (gpu.tile_values / (planes * longest)).clamp(1, TILE_QUERIES.min(longest));
    let room = lane.temporary(4 * planes * height * longest)?;
    let ranks = lane.temporary(indexer.as_ref().map_or(0, |_| 4 * height * longest))?;
    // A batch is the heads that share a key head, or one head for each key head: whichever makes fewer calls.
    let (calls, batches, spacing, kv_spacing) =
        if served > kv_heads { (kv_heads, served, 1, 0) } else { (served, kv_heads, served, 1) };

    let mut origin = 0;
    for &length in sequences {
        for own in tiles(origin..origin + length, height) {
            let selecting = indexer.as_ref().filter(|indexer| own.end - origin > indexer.kept);
            let first_key =
                if selecting.is_some() { origin } else { (own.start + 1).saturating_sub(window).max(origin) };
            let seen = first_key..own.end;
            let lead = own.start - first_key;
            let plane = |head: usize| {
                DeviceView::dense(room, planes * own.len(), seen.len()).rows(head * own.len()..(head + 1) * own.len())
            };
            if let Some(indexer) = selecting {
                let keys = span(indexer.keys).rows(seen.clone());
                let weights = span(indexer.weights).rows(own.clone());
                let queries =
                    span(indexer.queries).rows(own.clone()).columns(0, keys.columns).plain().every(keys.columns);
                let product = Gemm::new(plane(0).plain().every(plane(0).values()), queries, keys.transposed());
                lane.multiply(Gemm { batches: weights.columns, ..product })?;
                lane.launch(c"rank_keys", plane(0).values(), &[&ranks, &plane(0), &weights])?;
                lane.launch(c"hide_keys", WARP * own.len(), &[&ranks, &seen.len(), &lead, &indexer.kept])?;
            }
            let firsts = (0..calls).map(|call| if kv_spacing == 0 { call * served } else { call });
            let scores = |head| plane(head).plain().every(spacing * plane(0).values());
            for head in firsts.clone() {
                let queries =
                    queries.rows(own.clone()).columns(head * key_size, key_size).plain().every(spacing * key_size);
                let keys = keys.rows(seen.clone()).columns(head / served * key_size, key_size).transposed();
                lane.multiply(Gemm {
                    alpha: scale,
                    batches,
                    ..Gemm::new(scores(head), queries, keys.every(kv_spacing * key_size))
                })?;
            }
            let hidden = if selecting.is_some() { ranks } else { 0 };
            lane.launch(
                c"softmax",
                WARP * heads * own.len(),
                &[&plane(0), &own.len(), &lead, &window, &address(sinks), &hidden, &cap.unwrap_or(0.0)],
            )?;
            for head in firsts {
                let to = output.rows(own.clone()).columns(head * size, size).plain().every(spacing * size);
                let values =
                    values.rows(seen.clone()).columns(head / served * size, size).plain().every(kv_spacing * size);
                lane.multiply(Gemm { batches, ..Gemm::new(to, scores(head), values) })?;
            }
        }
        origin += length;
    }
    Ok(())
}

pub(super) fn delta_rule(
    gpu: &Gpu,
    lane: &mut Lane,
    sequences: &[usize],
    rule: &DeltaRuleOperands<Gpu>,
    output: DeviceView,
) -> Result<()> {
    let [channels, gates, decay, step_bias] = [rule.channels, rule.gates, rule.decay, rule.step_bias].map(span);
    let ends = sequences.iter().scan(0, |end, length| {
        *end += length;
        Some(*end)
    });
    let starts = lane.send_indices([0].into_iter().chain(ends))?;
    let at_once = (gpu.tile_values / (rule.key_size * output.columns)).clamp(1, sequences.len());
    let state = lane.temporary_matrix(at_once * rule.key_size, output.columns)?;
    for group in tiles(0..sequences.len(), at_once) {
        lane.clear(state)?;
        let starts = starts + 4 * group.start as u64;
        lane.launch(
            c"delta_rule",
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
