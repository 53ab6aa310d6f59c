//! The codec's types, as safetensors names them.

use narrowcast_codec::{Element, ScaleType};
use safetensors::Dtype;

/// The codec's name for an unquantized type.
pub fn element_of(dtype: Dtype) -> Option<Element> {
    match dtype {
        Dtype::BF16 => Some(Element::Bf16),
        Dtype::F16 => Some(Element::F16),
        Dtype::F32 => Some(Element::F32),
        _ => None,
    }
}

/// What a tensor of scales holds, if its type can hold scales. Plain bytes hold exponents.
pub fn scale_type_of(dtype: Dtype) -> Option<ScaleType> {
    match dtype {
        Dtype::U8 | Dtype::F8_E8M0 => Some(ScaleType::E8m0),
        Dtype::F8_E4M3 => Some(ScaleType::E4m3),
        _ => element_of(dtype).map(ScaleType::Float),
    }
}

/// The usual type of a tensor of such scales.
pub fn dtype_of_scales(scale_type: ScaleType) -> Dtype {
    match scale_type {
        ScaleType::Float(Element::Bf16) => Dtype::BF16,
        ScaleType::Float(Element::F16) => Dtype::F16,
        ScaleType::Float(Element::F32) => Dtype::F32,
        ScaleType::E8m0 => Dtype::U8,
        ScaleType::E4m3 => Dtype::F8_E4M3,
    }
}
