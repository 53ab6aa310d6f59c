//! What the table of kernels adds to a verdict.

use narrowcast_arch::Role;

use super::entry::{HeldAs, Kernel, KernelEntry, LayerKind, NoKernel, SliceRule, Tiles};
use crate::Status::{Caveat, Loads, Refused, Unverified};
use crate::rules::{Case, Server};
use crate::verdict::{Evidence, Finding, KernelReport};

pub(crate) fn findings(server: &dyn Server, case: Case) -> Vec<Finding> {
    let mut findings = Vec::from_iter(sparse_attention_finding(server, case));
    for &kind in &case.outline.layer_kinds {
        let subject = format!("on {}, {}", case.generation.typical_gpu(), kind.describe());
        match server.kernel(case, kind) {
            Ok(kernel) => {
                findings.extend(flag_finding(case, kind, &kernel, &subject));
                findings.extend(loss_finding(case, &kernel, &subject));
                findings.extend(slice_finding(case, kind, &kernel, &subject));
            }
            Err(missing) => findings.push(no_kernel(missing, &subject)),
        }
    }
    findings
}

pub(crate) fn reports(server: &dyn Server, case: Case) -> Vec<KernelReport> {
    case.outline.layer_kinds.iter().map(|&kind| report(kind, server.kernel(case, kind))).collect()
}

fn report(kind: LayerKind, entry: KernelEntry) -> KernelReport {
    let kernel = entry.ok();
    KernelReport {
        format: kind.format.to_string(),
        experts: kind.is_routed,
        kernel: kernel.map(|kernel| kernel.name.to_owned()),
        inputs: kernel.and_then(|kernel| kernel.inputs).map(|rounding| rounding.to_string()),
        decoded: kernel.is_some_and(|kernel| kernel.held == HeldAs::Bf16),
        evidence: entry.map_or_else(|missing| missing.evidence, |kernel| kernel.evidence),
    }
}

fn no_kernel(missing: NoKernel, subject: &str) -> Finding {
    let status = if missing.evidence == Evidence::Unknown { Unverified } else { Refused };
    Finding::new(status, format!("{subject}: {}", missing.reason))
}

fn sparse_attention_finding(server: &dyn Server, case: Case) -> Option<Finding> {
    let missing = server.sparse_attention(case.generation).err().filter(|_| case.outline.has_sparse_attention())?;
    Some(no_kernel(missing, &format!("on {}, sparse attention", case.generation.typical_gpu())))
}

fn flag_finding(case: Case, kind: LayerKind, kernel: &Kernel, subject: &str) -> Option<Finding> {
    let flag = kernel.flag?;
    let reason = format!("{subject} need {}, or {}", flag.text, flag.otherwise);
    let mut experts = case.outline.routed().filter(|linear| !linear.site.draft);
    let finding = if kind.is_routed && experts.any(|linear| linear.format != Some(kind.format)) {
        Finding::new(Unverified, format!("{reason}. What that does to the layers with other experts is not known"))
    } else {
        Finding::new(Caveat, reason)
    };
    Some(finding.with_flag(flag.text))
}

/// What no flag avoids.
fn loss_finding(case: Case, kernel: &Kernel, subject: &str) -> Option<Finding> {
    if kernel.held == HeldAs::Bf16 {
        return Some(Finding::new(Caveat, format!("{subject} are decoded to BF16 at start, and save no memory")));
    }
    if kernel.inputs.is_some_and(|inputs| inputs.format.is_packed()) {
        let reason = format!("{subject} have their inputs rounded to 4 bits. `verify --gpu` measures what that loses");
        return Some(Finding::new(Caveat, reason));
    }
    (kernel.requantizes && case.outline.has_float_block_scales).then(|| {
        Finding::new(Loads, format!("{subject} are rounded again at start, since their scales are not powers of two"))
    })
}

fn slice_finding(case: Case, kind: LayerKind, kernel: &Kernel, subject: &str) -> Option<Finding> {
    let mut downs = case.outline.routed().filter(|linear| linear.role == Role::ExpertDown);
    let down = downs.find(|linear| kind.is_routed && linear.format == Some(kind.format))?;
    let width = down.columns.div_ceil(case.parallel.expert_slices());
    let misfit = |tiles: Tiles| {
        if !down.rows.is_multiple_of(tiles.hidden) {
            return Some(format!("a hidden size that is a multiple of {}, not {}", tiles.hidden, down.rows));
        }
        let advice = if down.columns.is_multiple_of(tiles.width) { ". Use expert parallelism" } else { "" };
        (!width.is_multiple_of(tiles.width))
            .then(|| format!("a width on each rank that is a multiple of {}, not {width}{advice}", tiles.width))
    };
    match kernel.slices {
        SliceRule::Any => None,
        SliceRule::Needs(tiles) => Some(Finding::new(Refused, format!("{subject} need {}", misfit(tiles)?))),
        SliceRule::Expects(tiles) => {
            Some(Finding::new(Unverified, format!("{subject} are known to run only with {}", misfit(tiles)?)))
        }
        SliceRule::PaddedTo(tiles) => {
            let padded = width.next_multiple_of(tiles.width);
            let is_due_to_slicing = padded > width && down.columns.is_multiple_of(tiles.width);
            let reason = format!("{subject} are padded from a width of {width} on each rank to {padded}");
            is_due_to_slicing.then(|| Finding::new(Loads, format!("{reason}, which expert parallelism avoids")))
        }
    }
}
