//! Pairs quantized tensors with their scales, across shards and in every known convention.

use narrowcast_checkpoint::{Checkpoint, Dtype, Span, Tensor, element_of, scale_type_of};
use narrowcast_codec::{Codec, Component, Format};

use crate::Error;
use crate::conventions::{Convention, QuantizationConfig, declared_blocks, readable_formats};
use crate::weight::SideTensor;

/// Tensors that belong to other tools' formats, unless a format of the table has them too.
const FOREIGN: [&str; 6] =
    [".qweight", ".weight_global_scale", ".weight_scale_2", ".weight_zero_point", ".weight_shape", ".weight.absmax"];
/// What follows a weight's name in that of its packed codes.
const PACKED_MARKS: [&str; 2] = ["_packed", "_blocks"];

/// A stored tensor together with its scales.
#[derive(Clone, Debug)]
pub(crate) struct Paired {
    /// Its name without any mark of quantization.
    pub name: String,
    /// Its shape in values.
    pub shape: Vec<usize>,
    pub source: usize,
    pub data: Span,
    pub transposed: bool,
    pub format: Option<Format>,
    pub side_tensors: Vec<SideTensor>,
}

pub(crate) fn refuse_foreign(checkpoint: &Checkpoint) -> Result<(), Error> {
    let own: Vec<_> = Format::ALL.iter().flat_map(|&format| further_components(format)).collect();
    let is_own = |ending: &&str| own.iter().any(|(_, suffix)| ending.strip_prefix(".weight") == Some(suffix));
    let endings: Vec<_> = FOREIGN.into_iter().filter(|ending| !is_own(ending)).collect();
    let foreign = checkpoint.tensors.iter().find(|tensor| endings.iter().any(|ending| tensor.name.ends_with(ending)));
    let problem =
        format!("belongs to a quantized format other than {}. Start from the original model", readable_formats());
    foreign.map_or(Ok(()), |tensor| Err(Error::tensor(checkpoint, tensor, problem)))
}

/// A format's tensors after its codes and its first scales, each with its suffix in compressed-tensors.
fn further_components(format: Format) -> impl Iterator<Item = (Component, &'static str)> {
    let named =
        move |component| Some((component, Convention::CompressedTensors.tensor_name(format, component)?.suffix));
    format.components().skip(2).filter_map(named)
}

pub(crate) fn pair(checkpoint: &Checkpoint, declared: Option<&QuantizationConfig>) -> Result<Vec<Paired>, Error> {
    refuse_foreign(checkpoint)?;
    let blocks = declared_blocks(declared);
    let tensors = &checkpoint.tensors;
    let find = |name: &String| tensors.binary_search_by(|tensor| tensor.name.cmp(name)).ok();
    let mut is_side_tensor = vec![false; tensors.len()];
    let mut all = Vec::with_capacity(tensors.len());
    for (source, tensor) in tensors.iter().enumerate() {
        // Those that sort before their codes are taken for weights at first, and removed below.
        if is_side_tensor[source] {
            continue;
        }
        let fault = |problem: String| Error::tensor(checkpoint, tensor, problem);
        let may_be_codes = element_of(tensor.dtype).is_none();
        let unmarked = PACKED_MARKS.iter().find_map(|mark| tensor.name.strip_suffix(mark)).filter(|_| may_be_codes);
        let name = unmarked.unwrap_or(&tensor.name);
        let mut paired = Paired {
            name: tensor.name.clone(),
            shape: tensor.shape.clone(),
            source,
            data: tensor.span,
            transposed: false,
            format: None,
            side_tensors: Vec::new(),
        };
        let candidates = scale_names(name, tensor);
        match candidates.iter().filter_map(find).collect::<Vec<_>>()[..] {
            [] if needs_scale(tensor, unmarked.is_some()) => {
                return Err(fault(format!(
                    "is {} but has no scale, such as {}; without one its codes are not the weights. Download every shard",
                    tensor.dtype, candidates[0]
                )));
            }
            [] => {}
            [scales] => {
                is_side_tensor[scales] = true;
                paired.name.truncate(name.len());
                attach(&mut paired, tensor, &tensors[scales], &blocks).map_err(fault)?;
            }
            [first, second, ..] => {
                let [first, second] = [first, second].map(|index| &tensors[index].name);
                return Err(fault(format!("has two scales, {first} and {second}. Remove the stale one")));
            }
        }
        for (component, suffix) in paired.format.into_iter().flat_map(further_components) {
            let wanted = format!("{name}{suffix}");
            let index = find(&wanted).ok_or_else(|| fault(format!("lacks {wanted}. Download every shard")))?;
            is_side_tensor[index] = true;
            paired.side_tensors.push(SideTensor { component, dtype: tensors[index].dtype, span: tensors[index].span });
        }
        all.push(paired);
    }
    all.retain(|paired| !is_side_tensor[paired.source]);
    let is_orphan =
        |paired: &&Paired| [".weight_scale_inv", ".weight_scale"].iter().any(|end| paired.name.ends_with(end));
    match all.iter().find(is_orphan) {
        Some(orphan) => {
            Err(Error::tensor(checkpoint, &tensors[orphan.source], "is a scale of no weight. Download every shard"))
        }
        None => Ok(all),
    }
}

/// The names that a weight's scales have in the known conventions.
fn scale_names(weight: &str, tensor: &Tensor) -> Vec<String> {
    let mut names = vec![format!("{weight}_scale_inv"), format!("{weight}_scale")];
    // Beside a wider tensor, these may be parameters of the model's own.
    if tensor.dtype.bitsize() <= 8 {
        names.push(format!("{weight}_scales"));
        names.extend(weight.strip_suffix(".weight").map(|module| format!("{module}.scale")));
    }
    names
}

fn needs_scale(tensor: &Tensor, marked_as_packed: bool) -> bool {
    match tensor.dtype {
        Dtype::BOOL | Dtype::F8_E8M0 => false,
        // Byte tensors are also used for masks.
        Dtype::U8 | Dtype::I8 => marked_as_packed || tensor.name.ends_with(".weight"),
        dtype => dtype.bitsize() <= 8,
    }
}

/// Tells the format from the tensors themselves, since configs often list their layers wrongly.
fn attach(paired: &mut Paired, codes: &Tensor, scales: &Tensor, blocks: &[[usize; 2]]) -> Result<(), String> {
    let is_matrix = codes.shape.len() >= 2 && !codes.shape.contains(&0);
    let mismatch = || {
        format!(
            "is {} {:?} with a scale that is {} {:?}, which fits neither FP8 as the config declares it nor MXFP4. \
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
    let recognize = |format: &Format| match format.codec() {
        Codec::Fp8 => as_fp8(codes, &scales.shape, blocks),
        Codec::Mxfp4 => as_mxfp4(codes, &scales.shape),
    };
    let (format, shape) = Format::ALL.iter().find_map(recognize).ok_or_else(mismatch)?;
    let component = format.components().nth(1).expect("every format has scales after its codes");
    paired.shape = shape;
    paired.format = Some(format);
    paired.side_tensors = vec![SideTensor { component, dtype: scales.dtype, span: scales.span }];
    Ok(())
}

/// The block is never inferred by dividing shapes: 192 rows over 2 scales are not blocks of 96.
fn as_fp8(codes: &Tensor, scale_shape: &[usize], blocks: &[[usize; 2]]) -> Option<(Format, Vec<usize>)> {
    let (stack, &[rows, columns]) = codes.shape.split_last_chunk().filter(|_| codes.dtype == Dtype::F8_E4M3)?;
    let grid = scale_shape.strip_prefix(stack)?;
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

fn as_mxfp4(codes: &Tensor, scale_shape: &[usize]) -> Option<(Format, Vec<usize>)> {
    let format = Format::Mxfp4;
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
