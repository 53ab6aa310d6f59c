//! DeepSeek-V4's form of `quant_method: fp8`. A key outside the section gives the format of the routed experts.

use narrowcast_arch::Config;
use narrowcast_checkpoint::Dtype;
use narrowcast_codec::{Component, Format};
use serde_json::{Map, Value};

use super::terms::TensorName;

pub(super) const EXPERTS_KEY: &str = "expert_dtype";
/// In the name of a weight's scales, this takes the place of `.weight`.
pub const SCALE_ENDING: &str = ".scale";

/// Whether a config says that the routed experts are MXFP4. `None` if it does not say what they are.
pub fn declares_mxfp4_experts(config: Config) -> Option<bool> {
    config.text(EXPERTS_KEY).map(|dtype| dtype == "fp4")
}

/// Says whether they are. vLLM takes them to be, unless it is told.
pub fn declare_experts(config: &mut Map<String, Value>, are_mxfp4: bool) {
    config.insert(EXPERTS_KEY.into(), if are_mxfp4 { "fp4" } else { "fp8" }.into());
}

pub(super) fn tensor_name(format: Format, component: Component, has_mxfp4_experts: bool) -> Option<TensorName> {
    let codes = match format {
        Format::Fp8Block => Dtype::F8_E4M3,
        Format::Mxfp4 => Dtype::I8,
        _ => return None,
    };
    // vLLM takes the exponents of FP8 experts for plain bytes.
    let scales = if has_mxfp4_experts { Dtype::F8_E8M0 } else { Dtype::F32 };
    Some(match component {
        Component::Codes => TensorName { suffix: "", dtype: codes },
        _ => TensorName { suffix: SCALE_ENDING, dtype: scales },
    })
}
