//! Tells FP8, MXFP4 and NVFP4 apart.

use narrowcast_checkpoint::{Dtype, Tensor, element_of, scale_type_of};
use narrowcast_codec::{Component, Format};

use super::{Quantized, find};

/// What follows a weight's name in that of NVFP4's scale for the whole tensor: in compressed-tensors, and in ModelOpt.
const TENSOR_SCALES: [(&str, Component); 2] =
    [("_global_scale", Component::TensorDivisor), ("_scale_2", Component::TensorScale)];

/// Tells the format from the tensors themselves, since configs often list their layers wrongly.
pub(super) fn recognize(
    tensors: &[Tensor],
    name: &str,
    codes: &Tensor,
    scale_index: usize,
    blocks: &[[usize; 2]],
) -> Result<Quantized, String> {
    let scales = &tensors[scale_index];
    let is_matrix = codes.shape.len() >= 2 && !codes.shape.contains(&0);
    let mismatch = || {
        format!(
            "is {} {:?} with a scale that is {} {:?}, which fits neither FP8 as the config declares it nor MXFP4 nor NVFP4. \
             Start from the original model",
            codes.dtype, codes.shape, scales.dtype, scales.shape
        )
    };
    if !is_matrix || scale_type_of(scales.dtype).is_none() {
        return Err(mismatch());
    }
    if element_of(codes.dtype).is_some() {
        return Err(format!(
            "is {} but has a scale, {}, which may or may not have been applied. Remove the scales if they have, or \
             start from the quantized original",
            codes.dtype, scales.name
        ));
    }
    let recognized = if scales.dtype == Dtype::F8_E4M3 {
        as_fp4(Format::Nvfp4, codes, &scales.shape)
    } else {
        as_fp8(codes, &scales.shape, blocks).or_else(|| as_fp4(Format::Mxfp4, codes, &scales.shape))
    };
    let (format, shape) = recognized.ok_or_else(mismatch)?;
    let component = format.components().nth(1).expect("every format has scales after its codes");
    let mut side_tensors = vec![(component, scale_index)];
    if format == Format::Nvfp4 {
        side_tensors.push(tensor_scale_of(tensors, name, &shape)?);
    }
    Ok(Quantized { name: name.to_owned(), shape, format, side_tensors })
}

fn tensor_scale_of(tensors: &[Tensor], name: &str, shape: &[usize]) -> Result<(Component, usize), String> {
    if shape.len() > 2 {
        return Err("is a stack of NVFP4 matrices, which cannot be read. Start from the unquantized model".into());
    }
    let found = TENSOR_SCALES.map(|(suffix, component)| Some((component, find(tensors, &format!("{name}{suffix}"))?)));
    let ([Some((component, index)), None] | [None, Some((component, index))]) = found else {
        return Err(format!("is NVFP4, and needs either {name}_global_scale or {name}_scale_2. Download every shard"));
    };
    let Tensor { name, dtype, shape, .. } = &tensors[index];
    if element_of(*dtype).is_none() || shape.iter().any(|&side| side != 1) {
        return Err(format!("has {name} as {dtype} {shape:?}, which is not one float. Start from the original model"));
    }
    Ok((component, index))
}

/// The block is never inferred by dividing shapes: 192 rows over 2 scales are not blocks of 96.
fn as_fp8(codes: &Tensor, scale_shape: &[usize], blocks: &[[usize; 2]]) -> Option<(Format, Vec<usize>)> {
    let (stack, &[rows, columns]) = codes.shape.split_last_chunk().filter(|_| codes.dtype == Dtype::F8_E4M3)?;
    let grid = match *scale_shape.strip_prefix(stack)? {
        // ModelOpt keeps an axis for each side of a block.
        [down, 1, across, 1] => &[down, across][..],
        ref grid => grid,
    };
    let declared = blocks.iter().find(|[height, width]| grid == [rows.div_ceil(*height), columns.div_ceil(*width)]);
    let format = match (declared, grid) {
        (Some(&block), _) if block == [1, columns] => Format::Fp8Channel,
        (Some(&block), _) => Format::fp8_in_blocks(block),
        (None, [count] | [count, 1]) if *count == rows => Format::Fp8Channel,
        (None, [] | [1] | [1, 1]) => Format::Fp8Tensor,
        (None, _) => return None,
    };
    Some((format, codes.shape.clone()))
}

fn as_fp4(format: Format, codes: &Tensor, scale_shape: &[usize]) -> Option<(Format, Vec<usize>)> {
    let (&groups, rows) = scale_shape.split_last().filter(|(_, rows)| !rows.is_empty())?;
    let group_bytes = format.code_bytes(1, format.column_multiple());
    let columns = groups.checked_mul(format.column_multiple())?;
    let fits = match (codes.dtype, codes.shape.strip_prefix(rows)?) {
        // An F4 tensor's shape counts values.
        (Dtype::F4, row) => row == [columns],
        (Dtype::U8 | Dtype::I8, row) => row == [groups * group_bytes] || row == [groups, group_bytes],
        _ => false,
    };
    fits.then(|| (format, [rows, &[columns]].concat()))
}
