//! The shapes that SGLang's Marlin takes for a dense INT4 layer: `_check_marlin_supports_padded_shape`.

use narrowcast_arch::Split;
use narrowcast_codec::{Codec, Format};

use crate::Status::Refused;
use crate::outline::Linear;
use crate::rules::Case;
use crate::verdict::Finding;

/// Its tiles are this size on one side, and twice that on the other. It pads rows to it, and not columns.
const SHORT_SIDE: usize = 64;

pub(super) fn finding(case: Case) -> Option<Finding> {
    let is_int4 = |linear: &&Linear| linear.format.map(Format::codec) == Some(Codec::Int4);
    let mut dense =
        case.outline.linears.iter().filter(is_int4).filter(|linear| !linear.role.is_routed() && !linear.site.draft);
    dense.find_map(|linear| {
        let [rows, columns] = fused_shape_on_rank(case, linear);
        let has_long_side =
            [rows.next_multiple_of(SHORT_SIDE), columns].iter().any(|side| side.is_multiple_of(2 * SHORT_SIDE));
        if has_long_side && columns.is_multiple_of(SHORT_SIDE) {
            return None;
        }
        let reason = format!(
            "{} puts {rows} rows and {columns} columns on a rank, and its INT4 kernel needs whole tiles of 64 by 128",
            linear.module
        );
        Some(Finding::new(Refused, reason))
    })
}

fn fused_shape_on_rank(Case { outline, parallel, .. }: Case, linear: &Linear) -> [usize; 2] {
    let ranks = parallel.attention_ranks();
    let rows_on_rank = |part: &Linear| match part.role.split() {
        Some(Split::Rows) => part.rows / outline.ways_dividing(part, ranks),
        _ => part.rows,
    };
    let rows = match outline.model.fusion_group(linear.role) {
        Some(group) => {
            group.roles.iter().filter_map(|&role| outline.find(linear.site.layer, role)).map(rows_on_rank).sum()
        }
        None => rows_on_rank(linear),
    };
    [rows, if linear.role.split() == Some(Split::Columns) { linear.columns / ranks } else { linear.columns }]
}
