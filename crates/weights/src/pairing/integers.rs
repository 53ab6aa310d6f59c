//! Finds the tensors of four-bit integers, as compressed-tensors, GPTQ and AWQ store them.

use narrowcast_checkpoint::{Dtype, Tensor, element_of};
use narrowcast_codec::{Component, Format, Group, Int4Layout, Int4Words};

use super::{Quantized, find};
use crate::unpack::{WORD_CODES, is_transposed};

/// What follows a module's name in each of its tensors' names.
struct Endings {
    codes: &'static str,
    scales: &'static str,
    zero_points: &'static str,
    group_indices: &'static str,
}

const OF_COMPRESSED_TENSORS: Endings = Endings {
    codes: ".weight_packed",
    scales: ".weight_scale",
    zero_points: ".weight_zero_point",
    group_indices: ".weight_g_idx",
};
const OF_GPTQ_AND_AWQ: Endings =
    Endings { codes: ".qweight", scales: ".scales", zero_points: ".qzeros", group_indices: ".g_idx" };

pub(super) fn holds_codes(tensor: &Tensor) -> bool {
    tensor.name.ends_with(OF_GPTQ_AND_AWQ.codes)
        || (tensor.dtype == Dtype::I32 && tensor.name.ends_with(OF_COMPRESSED_TENSORS.codes))
}

/// The tensors give the size of a group. Only the config tells how words are packed, and which tensors must be there.
pub(super) fn recognize(tensors: &[Tensor], codes: &Tensor, declared: &[Format]) -> Result<Quantized, String> {
    let declared = Vec::from_iter(declared.iter().filter_map(|format| format.int4_layout()));
    let words = declared[0].words;
    let endings = if is_transposed(declared[0]) { OF_GPTQ_AND_AWQ } else { OF_COMPRESSED_TENSORS };
    let Some(module) = codes.name.strip_suffix(endings.codes) else {
        return Err("is not named as config.json's quant_method has it. Use the config and shards of one model".into());
    };
    let beside = |ending: &str| find(tensors, &format!("{module}{ending}"));
    let lacks =
        |ending: &str| format!("lacks {module}{ending}, and its codes alone are not the weights. Download every shard");
    let scales = beside(endings.scales).ok_or_else(|| lacks(endings.scales))?;
    let zero_points = beside(endings.zero_points);
    let group_indices = beside(endings.group_indices);
    if zero_points.is_none() && declared.iter().all(|layout| layout.has_zero_points) {
        return Err(lacks(endings.zero_points));
    }
    let is_reordered = declared.iter().all(|layout| layout.is_reordered);
    if group_indices.is_none() && is_reordered {
        return Err(lacks(endings.group_indices));
    }

    let misfit = |index: usize| {
        let Tensor { name, dtype, shape, .. } = &tensors[index];
        format!(
            "is {} {:?} and {name} is {dtype} {shape:?}, which is not four-bit integers in equal groups. Start from the \
             original model",
            codes.dtype, codes.shape
        )
    };
    let [rows, columns, groups] = sizes(words, codes, &tensors[scales]).ok_or_else(|| misfit(scales))?;
    let zero_point_shape = if is_transposed(declared[0]) {
        vec![groups, rows / WORD_CODES]
    } else {
        vec![rows.div_ceil(WORD_CODES), groups]
    };
    let mut side_tensors = vec![(Component::GroupScales, scales)];
    for (component, index, shape) in [
        (Component::ZeroPoints, zero_points, zero_point_shape),
        (Component::GroupIndices, group_indices, vec![columns]),
    ] {
        let Some(index) = index else { continue };
        if tensors[index].dtype != Dtype::I32 || tensors[index].shape != shape {
            return Err(misfit(index));
        }
        side_tensors.push((component, index));
    }
    side_tensors.extend(beside(".weight_shape").map(|index| (Component::Shape, index)));

    let is_by_row = groups == 1 && declared.iter().any(|layout| layout.group == Group::Row);
    let layout = Int4Layout {
        words,
        group: if is_by_row { Group::Row } else { Group::Run(columns / groups) },
        // GPTQ stores zero points even where they are all alike, and the table even where it is in order.
        has_zero_points: if is_transposed(declared[0]) { declared[0].has_zero_points } else { zero_points.is_some() },
        is_reordered: if is_transposed(declared[0]) { is_reordered } else { group_indices.is_some() },
    };
    Ok(Quantized {
        name: format!("{module}.weight"),
        shape: vec![rows, columns],
        format: Format::int4(layout),
        side_tensors,
    })
}

/// The rows, the columns, and the groups in a row. `None` if the two tensors do not agree on them.
fn sizes(words: Int4Words, codes: &Tensor, scales: &Tensor) -> Option<[usize; 3]> {
    let (&[first, second], &[down, across]) = (&codes.shape[..], &scales.shape[..]) else { return None };
    let ([rows, columns], [scale_rows, groups]) = match words {
        Int4Words::CompressedTensors => ([first, second * WORD_CODES], [down, across]),
        Int4Words::Gptq | Int4Words::GptqV2 => ([second, first * WORD_CODES], [across, down]),
        Int4Words::Awq => ([second * WORD_CODES, first], [across, down]),
    };
    let has_types = codes.dtype == Dtype::I32 && element_of(scales.dtype).is_some();
    let fills_words = words == Int4Words::CompressedTensors || rows.is_multiple_of(WORD_CODES);
    let agree = rows == scale_rows && rows > 0 && columns > 0 && columns.is_multiple_of(groups);
    (has_types && fills_words && agree).then_some([rows, columns, groups])
}
