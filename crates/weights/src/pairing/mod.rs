//! Pairs quantized tensors with their scales, across shards and in every known convention.

mod floats;
mod integers;

use narrowcast_checkpoint::{Checkpoint, Dtype, Span, Tensor, element_of};
use narrowcast_codec::{Codec, Component, Format};

use crate::Error;
use crate::conventions::{QuantizationConfig, declared_blocks, readable_formats};
use crate::weight::SideTensor;

/// Tensors of formats that cannot be read, each with the format's name.
const FOREIGN: [(&str, &str); 4] = [
    (".weight.absmax", "bitsandbytes"),
    (".pre_quant_scale", "ModelOpt's AWQ or SmoothQuant"),
    (".svdquant_lora_a", "SVDQuant"),
    (".svdquant_lora_b", "SVDQuant"),
];
/// Tensors that mean nothing without the codes that they belong to.
const SIDE_ENDINGS: [&str; 8] = [
    ".weight_scale_inv",
    ".weight_scale",
    ".weight_global_scale",
    ".weight_scale_2",
    ".weight_zero_point",
    ".weight_shape",
    ".weight_g_idx",
    ".qzeros",
];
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

pub(crate) fn refuse_foreign(checkpoint: &Checkpoint, declared: Option<&QuantizationConfig>) -> Result<(), Error> {
    let declares_integers = !declared_integers(declared).is_empty();
    for tensor in &checkpoint.tensors {
        if let Some((_, format)) = FOREIGN.iter().find(|(ending, _)| tensor.name.ends_with(ending)) {
            let problem = format!(
                "belongs to {format}, and only {} can be read. Start from the original model",
                readable_formats()
            );
            return Err(Error::tensor(checkpoint, tensor, problem));
        }
        if integers::holds_codes(tensor) && !declares_integers {
            let problem = "holds packed integers, and config.json has no quantization_config that says how. Put the \
                           quantizer's settings there, or start from the original model";
            return Err(Error::tensor(checkpoint, tensor, problem));
        }
    }
    Ok(())
}

fn declared_integers(declared: Option<&QuantizationConfig>) -> Vec<Format> {
    let formats = declared.into_iter().flat_map(QuantizationConfig::formats);
    formats.filter(|format| format.codec() == Codec::Int4).collect()
}

/// What a tensor of codes turns out to be.
struct Quantized {
    /// The weight's name.
    name: String,
    /// Its shape in values.
    shape: Vec<usize>,
    format: Format,
    /// The indices of its other tensors, with the scales first.
    side_tensors: Vec<(Component, usize)>,
}

pub(crate) fn pair(checkpoint: &Checkpoint, declared: Option<&QuantizationConfig>) -> Result<Vec<Paired>, Error> {
    refuse_foreign(checkpoint, declared)?;
    let blocks = declared_blocks(declared);
    let integer_formats = declared_integers(declared);
    let tensors = &checkpoint.tensors;
    let mut is_side_tensor = vec![false; tensors.len()];
    let mut all = Vec::with_capacity(tensors.len());
    for (source, tensor) in tensors.iter().enumerate() {
        // Those that sort before their codes are taken for weights at first, and removed below.
        if is_side_tensor[source] {
            continue;
        }
        let quantized = if integers::holds_codes(tensor) {
            integers::recognize(tensors, tensor, &integer_formats).map(Some)
        } else {
            with_float_codes(tensors, tensor, &blocks)
        };
        let mut paired = Paired {
            name: tensor.name.clone(),
            shape: tensor.shape.clone(),
            source,
            data: tensor.span,
            transposed: false,
            format: None,
            side_tensors: Vec::new(),
        };
        if let Some(found) = quantized.map_err(|problem| Error::tensor(checkpoint, tensor, problem))? {
            paired = Paired { name: found.name, shape: found.shape, format: Some(found.format), ..paired };
            paired.side_tensors.reserve_exact(found.side_tensors.len());
            for (component, index) in found.side_tensors {
                is_side_tensor[index] = true;
                paired.side_tensors.push(SideTensor {
                    component,
                    dtype: tensors[index].dtype,
                    span: tensors[index].span,
                });
            }
        }
        all.push(paired);
    }
    all.retain(|paired| !is_side_tensor[paired.source]);
    match all.iter().find(|paired| SIDE_ENDINGS.iter().any(|ending| paired.name.ends_with(ending))) {
        Some(orphan) => {
            Err(Error::tensor(checkpoint, &tensors[orphan.source], "is a scale of no weight. Download every shard"))
        }
        None => Ok(all),
    }
}

/// The index of a tensor. They are sorted by name.
fn find(tensors: &[Tensor], name: &str) -> Option<usize> {
    tensors.binary_search_by(|tensor| tensor.name.as_str().cmp(name)).ok()
}

/// `None` if the tensor has no scales, and needs none.
fn with_float_codes(tensors: &[Tensor], tensor: &Tensor, blocks: &[[usize; 2]]) -> Result<Option<Quantized>, String> {
    let may_be_codes = element_of(tensor.dtype).is_none();
    let unmarked = PACKED_MARKS.iter().find_map(|mark| tensor.name.strip_suffix(mark)).filter(|_| may_be_codes);
    let name = unmarked.unwrap_or(&tensor.name);
    let candidates = scale_names(name, tensor);
    match candidates.iter().filter_map(|name| find(tensors, name)).collect::<Vec<_>>()[..] {
        [] if needs_scale(tensor, unmarked.is_some()) => Err(format!(
            "is {} but has no scale, such as {}; without one its codes are not the weights. Download every shard",
            tensor.dtype, candidates[0]
        )),
        [] => Ok(None),
        [scales] => floats::recognize(tensors, name, tensor, scales, blocks).map(Some),
        [first, second, ..] => {
            let [first, second] = [first, second].map(|index| &tensors[index].name);
            Err(format!("has two scales, {first} and {second}. Remove the stale one"))
        }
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
