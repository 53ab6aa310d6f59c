//! How an engine rounds the input of a quantized matrix, by the checkpoint's own config.

use narrowcast_arch::Role;
use narrowcast_codec::ScaleRule;
use narrowcast_compute::Rounding;
use narrowcast_weights::{Codes, Model, Weight};
use serde_json::Value;

/// A checkpoint's rule.
#[derive(Clone, Debug)]
pub struct Activations {
    /// compressed-tensors' config groups, which give a rule for each kind of weight.
    groups: Option<Vec<Value>>,
    block_scales: ScaleRule,
}

impl Activations {
    /// Reads the `quantization_config`.
    pub fn of(model: &Model) -> Self {
        let section = [model.config(), model.config().text_config()]
            .into_iter()
            .find_map(|config| config.section("quantization_config"));
        let groups = section.and_then(|section| section.section("config_groups"));
        Self {
            groups: groups.map(|groups| groups.0.values().cloned().collect()),
            block_scales: if model.power_of_two_scales { ScaleRule::PowerOfTwo } else { ScaleRule::Float },
        }
    }

    /// `None` if the matrix reads its input unrounded. Static and per-tensor scales are taken for each token.
    pub fn before(&self, weight: &Weight) -> Option<Rounding> {
        // Engines decode the indexer's key projection at load.
        let quantized = weight.quantized.filter(|_| weight.spec.role != Role::IndexerKey)?;
        let [rows, columns] = weight.matrix();
        let by_token = Rounding::Fp8 { group: None, rule: ScaleRule::Float };
        let strategy = match quantized.block {
            block if block == [rows, columns] && block != [128, 128] => "tensor",
            [1, width] if width == columns && quantized.codes == Codes::E4m3 => "channel",
            [1, _] => "group",
            _ => "block",
        };
        let Some(groups) = &self.groups else {
            return match (quantized.codes, strategy) {
                (Codes::E2m1, _) => None,
                (_, "block") => Some(Rounding::Fp8 { group: Some(quantized.block[1]), rule: self.block_scales }),
                (_, "group") => Some(Rounding::Fp8 { group: Some(quantized.block[1]), rule: ScaleRule::PowerOfTwo }),
                _ => Some(by_token),
            };
        };
        let bits = if quantized.codes == Codes::E2m1 { 4 } else { 8 };
        let fits = |group: &&Value| group["weights"]["num_bits"] == bits && group["weights"]["strategy"] == strategy;
        let input = &groups.iter().find(fits)?["input_activations"];
        let rule = if input["scale_dtype"] == "torch.uint8" { ScaleRule::PowerOfTwo } else { ScaleRule::Float };
        match (input["num_bits"].as_u64()?, input["group_size"].as_u64().filter(|&size| size > 0)) {
            (4, _) => (quantized.codes == Codes::E2m1).then_some(Rounding::Mxfp4),
            (_, Some(size)) => Some(Rounding::Fp8 { group: Some(columns.min(size as usize)), rule }),
            _ => Some(by_token),
        }
    }
}
