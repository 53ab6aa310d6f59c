//! The outline of a checkpoint as it is on disk.

use narrowcast_arch::ExpertStorage;
use narrowcast_codec::Format;
use narrowcast_weights::{Convention, Model, QuantizationConfig};

use crate::outline::{Outline, Stacks};
use crate::stop;

impl<'a> Outline<'a> {
    /// The checkpoint as it is.
    pub fn stored(model: &'a Model<'a>) -> Self {
        let formats: Vec<_> = model.weights.iter().map(|weight| weight.format.map(judged_as)).collect();
        let convention = match model.quantization {
            None => Convention::Unquantized,
            Some(QuantizationConfig::NativeMxfp4(_)) => Convention::NativeMxfp4,
            Some(QuantizationConfig::CompressedTensors(_)) => Convention::CompressedTensors,
            Some(QuantizationConfig::NativeFp8(_)) if formats.contains(&Some(Format::Mxfp4)) => {
                Convention::NativeFp8WithMxfp4Experts
            }
            Some(QuantizationConfig::NativeFp8(_)) => Convention::NativeFp8,
        };
        Self { stacks: stacks_of(model), stops: stop::read(model.config()), ..Self::new(model, formats, convention) }
    }
}

/// The format whose rules on ranks and on memory apply to one.
fn judged_as(format: Format) -> Format {
    match format {
        Format::Fp8Block | Format::Fp8Channel | Format::Mxfp4 => format,
        Format::Fp8Tensor | Format::Fp8OtherBlock { .. } => Format::Fp8Channel,
    }
}

fn stacks_of(model: &Model) -> Option<Stacks> {
    let is_always_stacked =
        model.family.is_some_and(|family| family.expert_storage == ExpertStorage::StackedAndTransposed);
    let has = |text: &str| model.checkpoint.tensors.iter().any(|tensor| tensor.name.contains(text));
    (model.stacked_experts && !is_always_stacked)
        .then(|| Stacks { as_w13: has(".experts.w13"), bare_scales: !has(".experts.down_proj_scale_inv") })
}
