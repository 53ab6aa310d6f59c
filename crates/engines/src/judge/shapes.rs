//! Whether heads, widths and groups divide as a server needs, on a number of ranks.

use narrowcast_arch::{Mixer, Parameter, Role, RowSegment, Split};
use narrowcast_codec::{FP8_BLOCK, Format};
use narrowcast_weights::Convention;

use crate::Status::{Caveat, Misreads, Refused};
use crate::kernels::entry::{FINEST_BLOCK, LayerKind, SliceRule};
use crate::outline::{Linear, Outline};
use crate::rules::{Case, ExpertDivision, Server};
use crate::verdict::Finding;
use crate::{Engine, VOCAB_PADDING};

/// The first rule that is broken, or else the fallback that is needed.
pub(super) fn finding(engine: Engine, case: Case) -> Option<Finding> {
    let server = engine.server()?;
    if let Err(reason) = check_heads(server, case).and_then(|()| check_experts(server, case)) {
        return Some(Finding::new(Refused, reason));
    }
    let routes_shared_expert = server.routes_shared_expert(case);
    let mut misreading = None;
    let mut fallback = None;
    for linear in case.outline.linears.iter().filter(|linear| !linear.site.draft) {
        let is_expert = linear.role.is_routed() || (linear.role.is_shared() && routes_shared_expert);
        match linear_finding(server, case, linear, is_expert) {
            Some(finding) if finding.status == Refused => return Some(finding),
            Some(finding) if finding.status == Misreads => misreading = misreading.or(Some(finding)),
            finding => fallback = fallback.or(finding),
        }
    }
    misreading.or(fallback)
}

fn divides(ranks: usize, count: usize, what: &str) -> Result<(), String> {
    if count.is_multiple_of(ranks) { Ok(()) } else { Err(format!("{count} {what} do not divide among {ranks} ranks")) }
}

fn check_heads(server: &dyn Server, Case { outline, class, parallel, .. }: Case) -> Result<(), String> {
    let ranks = parallel.attention_ranks();
    let check_attention = |[heads, kv_heads]: [usize; 2]| {
        divides(ranks, heads, "attention heads")?;
        let is_copied = class.copies_kv_heads && ranks.is_multiple_of(kv_heads);
        if is_copied { Ok(()) } else { divides(ranks, kv_heads, "KV heads") }
    };
    let Some(known) = &outline.model.architecture else {
        return outline.attention_heads(None).map_or(Ok(()), check_attention);
    };
    known.mixers().filter_map(Mixer::attention_heads).try_for_each(check_attention)?;
    for ranks in [ranks, server.ranks_dividing(Role::Head, parallel, outline.experts > 0)] {
        divides(ranks, known.vocab.next_multiple_of(VOCAB_PADDING), "rows of the padded vocabulary")?;
    }
    if let Some(tower) = known.vision_tower {
        divides(ranks, tower.heads, "heads of the vision tower")?;
        divides(ranks, tower.mlp_width, "rows of the vision tower's feed-forward")?;
    }
    for mixer in known.mixers() {
        match mixer {
            // The loaders accept fewer key heads than ranks, but the forward pass then has none to work on.
            Mixer::DeltaNet(delta) => {
                divides(ranks, delta.key_heads, "linear-attention key heads")?;
                divides(ranks, delta.value_heads, "linear-attention value heads")?;
            }
            Mixer::Mamba(mamba) => {
                divides(ranks, mamba.heads, "Mamba heads")?;
                if mamba.groups > 1 {
                    divides(ranks, mamba.groups, "groups of Mamba heads")?;
                }
            }
            Mixer::Compressed(attention) => divides(ranks, attention.groups, "groups of attention heads")?,
            Mixer::Attention(_) | Mixer::Latent(_) => {}
        }
    }
    Ok(())
}

fn check_experts(
    server: &dyn Server,
    Case { outline, class, parallel, copies, balances_itself, .. }: Case,
) -> Result<(), String> {
    if class.needs_an_expert_per_rank && (1..server.tensor_parallel_size(parallel)).contains(&outline.experts) {
        return Err(format!("it takes no more ranks than the {} experts of a layer", outline.experts));
    } else if balances_itself && !class.holds_expert_copies {
        return Err("its class for this family holds no copies of experts".to_owned());
    } else if balances_itself && parallel.ep == 1 {
        return Err("copies of experts need expert parallelism".to_owned());
    } else if parallel.ep == 1 {
        return Ok(());
    } else if outline.experts == 0 {
        return Err("the model has no experts to divide".to_owned());
    }
    server.check_expert_groups(parallel)?;
    match class.expert_division.unwrap_or(server.default_expert_division()) {
        _ if copies > 0 => divides(parallel.ep, outline.experts + copies, "experts and copies"),
        ExpertDivision::Uneven if parallel.ep <= outline.experts => Ok(()),
        ExpertDivision::EvenIfQuantized(reason) if outline.convention == Convention::Unquantized => {
            Err(reason.to_owned())
        }
        _ => divides(parallel.ep, outline.experts, "experts"),
    }
}

fn linear_finding(server: &dyn Server, case: Case, linear: &Linear, is_expert: bool) -> Option<Finding> {
    let Case { outline, parallel, .. } = case;
    let Linear { module, role, rows, columns, format, .. } = *linear;
    if format == Some(Format::Fp8Block) && !columns.is_multiple_of(FP8_BLOCK) {
        let reason = format!("{module} has {columns} columns, and FP8 block kernels need a multiple of {FP8_BLOCK}");
        return Some(Finding::new(Refused, reason));
    }
    let split = role.split()?;
    if is_expert {
        // An expert is judged by its down projection, whose columns are the width that is sliced.
        return expert_finding(server, case, linear).filter(|_| split == Split::Columns);
    }

    let ways = outline.ways_dividing(linear, server.ranks_dividing(role, parallel, outline.experts > 0));
    let (side, unit) = if split == Split::Columns { (columns, "columns") } else { (rows, "rows") };
    let segments = outline.row_segments(linear.site, role, Parameter::Weight).unwrap_or(vec![RowSegment::new(side)]);
    if let Some(odd) = segments.iter().find(|segment| !segment.rows.is_multiple_of(segment.ways(ways))) {
        let reason = format!("the {} {unit} of {module} do not divide among {ways} ranks", odd.rows);
        return Some(Finding::new(Refused, reason));
    }

    let [row_step, column_step] = format?.slice_steps();
    let step = if split == Split::Columns { column_step } else { row_step };
    let mut slices = segments.iter().map(|segment| segment.rows / segment.ways(ways)).enumerate();
    let (index, slice) = slices.find(|(_, slice)| !slice.is_multiple_of(step))?;
    let reason = format!("{module} puts {slice} {unit} on a rank, which is not whole blocks of {step}");
    if index + 1 < segments.len() || precedes_a_fused_part(outline, linear) {
        Some(Finding::new(server.misaligned_fusion(outline.convention), reason))
    } else {
        // A matrix that is not cut may end in a partial block.
        (ways > 1).then(|| Finding::new(Refused, reason))
    }
}

fn precedes_a_fused_part(outline: &Outline, linear: &Linear) -> bool {
    let next = outline.model.fusion_group(linear.role).and_then(|group| group.role_after(linear.role));
    next.is_some_and(|next| outline.find(linear.site.layer, next).is_some())
}

fn expert_finding(server: &dyn Server, case: Case, down: &Linear) -> Option<Finding> {
    let outline = case.outline;
    let ways = case.parallel.expert_slices();
    let width = down.columns;
    if !width.is_multiple_of(ways) {
        return Some(Finding::new(Refused, format!("an expert's width of {width} does not divide among {ways} ranks")));
    }
    let slice = width / ways;
    let kernel = server.kernel(case, LayerKind { format: down.format?, is_routed: true });
    let [_, padded_hidden] = kernel.map_or([slice, down.rows], |kernel| kernel.padded(slice, down.rows));
    if outline.convention.is_native_mix() && padded_hidden != down.rows {
        let reason = format!(
            "it pads these experts' hidden size of {} to {padded_hidden}, and cannot load them into that",
            down.rows
        );
        return Some(Finding::new(Refused, reason));
    }
    let [_, group_step] = down.format?.slice_steps();
    let step = match outline.convention {
        // These are dealt out in whole groups, with the last rank short.
        Convention::NativeMxfp4 => 1,
        // SGLang holds these to the config's FP8 block size.
        Convention::NativeFp8WithMxfp4Experts | Convention::DeepseekV4 { .. } if down.format == Some(Format::Mxfp4) => {
            FP8_BLOCK
        }
        _ => group_step,
    };
    if slice.is_multiple_of(step) {
        return None;
    }
    let cut = format!("an expert's width of {width} puts {slice} on a rank, which is not whole blocks of {step}");
    if !outline.convention.is_native_fp8() || !slice.is_multiple_of(FINEST_BLOCK) {
        return Some(Finding::new(Refused, cut));
    }
    // A kernel that pads the slice keeps whole blocks, and has a finding of its own.
    let is_padded = kernel.is_ok_and(|kernel| matches!(kernel.slices, SliceRule::PaddedTo(_)));
    let reason = format!("{cut}: it falls back to finer blocks and slower kernels, which expert parallelism avoids");
    (!is_padded).then(|| Finding::new(Caveat, reason))
}
