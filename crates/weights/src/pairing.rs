//! Pairs quantized tensors with their scales, across shards and in every known spelling.

use narrowcast_checkpoint::{Checkpoint, Dtype, Span, Tensor};
use narrowcast_codec::MX_GROUP;

use crate::declared::Declared;
use crate::{Codes, Error, Quantized, element_of};

/// Tensors that only formats we cannot read have.
const FOREIGN: [&str; 6] =
    [".qweight", ".weight_global_scale", ".weight_scale_2", ".weight_zero_point", ".weight_shape", ".weight.absmax"];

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
    pub quantized: Option<Quantized>,
}

pub(crate) fn refuse_foreign(checkpoint: &Checkpoint) -> Result<(), Error> {
    let foreign = checkpoint.tensors.iter().find(|tensor| FOREIGN.iter().any(|ending| tensor.name.ends_with(ending)));
    let problem = "belongs to a quantized format other than FP8 and MXFP4. Start from the original model";
    foreign.map_or(Ok(()), |tensor| Err(Error::tensor(checkpoint, tensor, problem)))
}

pub(crate) fn pair(checkpoint: &Checkpoint, declared: &Declared) -> Result<Vec<Paired>, Error> {
    refuse_foreign(checkpoint)?;
    let tensors = &checkpoint.tensors;
    let find = |name: &String| tensors.binary_search_by(|tensor| tensor.name.cmp(name)).ok();
    let mut is_scale = vec![false; tensors.len()];
    let mut all = Vec::with_capacity(tensors.len());
    for (source, tensor) in tensors.iter().enumerate() {
        let fault = |problem: String| Error::tensor(checkpoint, tensor, problem);

        // A weight's name sorts before its scale's, apart from `.scale`, which no rule below takes for codes.
        if is_scale[source] {
            continue;
        }
        let is_narrow = tensor.dtype.bitsize() <= 8;
        let marked =
            ["_packed", "_blocks"].iter().find_map(|mark| tensor.name.strip_suffix(mark)).filter(|_| is_narrow);
        let name = marked.unwrap_or(&tensor.name);
        let mut candidates = vec![format!("{name}_scale_inv"), format!("{name}_scale")];
        if is_narrow {
            candidates.push(format!("{name}_scales"));
            candidates.extend(name.strip_suffix(".weight").map(|module| format!("{module}.scale")));
        }
        let mut paired = Paired {
            name: name.to_owned(),
            shape: tensor.shape.clone(),
            source,
            data: tensor.span,
            transposed: false,
            quantized: None,
        };
        match candidates.iter().filter_map(find).collect::<Vec<_>>()[..] {
            [] if needs_scale(tensor, marked.is_some()) => {
                return Err(fault(format!(
                    "is {} but has no scale, such as {}; without one its codes are not the weights. Download every shard",
                    tensor.dtype, candidates[0]
                )));
            }
            [] => {}
            [scale] => {
                is_scale[scale] = true;
                attach(&mut paired, tensor, &tensors[scale], declared).map_err(fault)?;
            }
            [first, second, ..] => {
                let (first, second) = (&tensors[first].name, &tensors[second].name);
                return Err(fault(format!("has two scales, {first} and {second}. Remove the stale one")));
            }
        }
        all.push(paired);
    }
    all.retain(|paired| !is_scale[paired.source]);
    let is_orphan =
        |paired: &&Paired| [".weight_scale_inv", ".weight_scale"].iter().any(|end| paired.name.ends_with(end));
    match all.iter().find(is_orphan) {
        Some(orphan) => {
            Err(Error::tensor(checkpoint, &tensors[orphan.source], "is a scale of no weight. Download every shard"))
        }
        None => Ok(all),
    }
}

fn needs_scale(tensor: &Tensor, marked_as_packed: bool) -> bool {
    match tensor.dtype {
        Dtype::BOOL | Dtype::F8_E8M0 => false,
        // Byte tensors are also used for masks.
        Dtype::U8 | Dtype::I8 => marked_as_packed || tensor.name.ends_with(".weight"),
        dtype => dtype.bitsize() <= 8,
    }
}

fn attach(paired: &mut Paired, tensor: &Tensor, scale: &Tensor, declared: &Declared) -> Result<(), String> {
    let mismatch = || {
        format!(
            "is {} {:?} with a scale that is {} {:?}, which fits neither FP8 as the config declares it nor MXFP4. \
             Start from the original model",
            tensor.dtype, tensor.shape, scale.dtype, scale.shape
        )
    };
    let scale_is_readable = element_of(scale.dtype).is_some() || matches!(scale.dtype, Dtype::U8 | Dtype::F8_E8M0);
    if !scale_is_readable || tensor.shape.len() < 2 || tensor.shape.contains(&0) {
        return Err(mismatch());
    }
    let (codes, block) = match tensor.dtype {
        Dtype::F8_E4M3 => (Codes::E4m3, fp8_block(&tensor.shape, &scale.shape, declared).ok_or_else(mismatch)?),
        Dtype::U8 | Dtype::I8 | Dtype::F4 => {
            paired.shape = mxfp4_shape(tensor, &scale.shape).ok_or_else(mismatch)?;
            (Codes::E2m1, [1, MX_GROUP])
        }
        dtype if element_of(dtype).is_some() => {
            return Err(format!(
                "is {dtype} but has a scale, {}, which may or may not have been applied. Remove the scales if they \
                 have, or start from the quantized original",
                scale.name
            ));
        }
        _ => return Err(mismatch()),
    };
    paired.quantized = Some(Quantized { codes, block, scales: scale.span, scale_dtype: scale.dtype });
    Ok(())
}

/// The block is never inferred by dividing shapes: 192 rows over 2 scales are not blocks of 96.
fn fp8_block(shape: &[usize], scale: &[usize], declared: &Declared) -> Option<[usize; 2]> {
    let (stack, &[rows, columns]) = shape.split_last_chunk()?;
    let grid = scale.strip_prefix(stack)?;
    let declared_block =
        declared.blocks.iter().find(|[height, width]| grid == [rows.div_ceil(*height), columns.div_ceil(*width)]);
    match grid {
        _ if declared_block.is_some() => declared_block.copied(),
        [count] | [count, 1] if *count == rows => Some([1, columns]),
        [] | [1] | [1, 1] => Some([rows, columns]),
        _ => None,
    }
}

fn mxfp4_shape(tensor: &Tensor, scale: &[usize]) -> Option<Vec<usize>> {
    let (groups, rows) = scale.split_last().filter(|(_, rows)| !rows.is_empty())?;
    let columns = groups.checked_mul(MX_GROUP)?;
    let fits = match *tensor.shape.strip_prefix(rows)? {
        [values] if tensor.dtype == Dtype::F4 => values == columns,
        [bytes] => bytes == columns / 2,
        [count, bytes] => tensor.dtype != Dtype::F4 && count == *groups && bytes == MX_GROUP / 2,
        _ => false,
    };
    fits.then(|| [rows, &[columns]].concat())
}
