//! What a source's `quantization_config` says about reading its tensors.

use narrowcast_arch::Config;
use narrowcast_codec::{FP8_BLOCK, MX_GROUP};
use serde_json::Value;

/// The source's own account of its quantization.
#[derive(Debug, Default)]
pub(crate) struct Declared {
    pub method: Option<String>,
    /// The block shapes that its FP8 tensors may have.
    pub blocks: Vec<[usize; 2]>,
    pub power_of_two_scales: bool,
}

impl Declared {
    pub fn read(config: Config) -> Result<Self, String> {
        let Some(section) =
            config.section("quantization_config").or(config.text_config().section("quantization_config"))
        else {
            return Ok(Self { blocks: vec![[FP8_BLOCK; 2]], ..Self::default() });
        };
        let unsupported = |what: &str| {
            format!(
                "the weights are quantized with {what}, and only FP8 and MXFP4 can be read. Start from the original model"
            )
        };
        let method = section.text("quant_method").unwrap_or("an unnamed method").to_lowercase();
        if !["fp8", "mxfp8", "mxfp4", "compressed-tensors", "fbgemm_fp8"].contains(&method.as_str()) {
            return Err(unsupported(&method));
        }
        if section.section("transform_config").is_some_and(|transforms| !transforms.0.is_empty()) {
            return Err(unsupported("rotations that are applied at run time"));
        }

        let mut blocks = Vec::from_iter(pair(section.get("weight_block_size")));
        let groups = section.section("config_groups").into_iter().flat_map(|groups| groups.0.values());
        for weights in groups.map(|group| &group["weights"]) {
            if weights["type"] == "int" {
                return Err(unsupported("integer weights"));
            }
            blocks.extend(pair(weights.get("block_structure")));
            blocks.extend(size(&weights["group_size"]).map(|columns| [1, columns]));
        }
        if blocks.is_empty() {
            blocks.push(if method == "mxfp8" { [1, MX_GROUP] } else { [FP8_BLOCK; 2] });
        }
        Ok(Self { method: Some(method), blocks, power_of_two_scales: section.text("scale_fmt") == Some("ue8m0") })
    }
}

fn size(value: &Value) -> Option<usize> {
    value.as_u64().filter(|&size| size > 0).map(|size| size as usize)
}

fn pair(value: Option<&Value>) -> Option<[usize; 2]> {
    Some([size(value?.get(0)?)?, size(value?.get(1)?)?])
}
