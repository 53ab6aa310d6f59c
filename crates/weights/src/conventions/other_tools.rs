//! The methods that are read and never written: GPTQ's, AWQ's and ModelOpt's.

use narrowcast_arch::Config;
use narrowcast_codec::{Format, Group, Int4Layout, Int4Words, MX_GROUP};
use serde_json::Value;

use super::terms::{positive, unreadable};

/// What such a `quantization_config` says of the tensors.
#[derive(Clone, Debug, PartialEq)]
pub struct OtherToolConfig {
    /// Its `quant_method`.
    pub method: String,
    /// The formats that it declares.
    pub formats: Vec<Format>,
}

impl OtherToolConfig {
    /// Refuses an unknown method by its name.
    pub(super) fn read(method: String, section: Config) -> Result<Self, String> {
        let formats = match method.as_str() {
            "gptq" => vec![integers(&method, gptq_words(section)?, section)?],
            "awq" => vec![integers(&method, awq_words(section)?, section)?],
            "modelopt" | "modelopt_fp4" | "modelopt_fp8" | "modelopt_mixed" => modelopt_formats(section)?,
            _ => return Err(unreadable(&method)),
        };
        Ok(Self { method, formats })
    }
}

fn gptq_words(section: Config) -> Result<Int4Words, String> {
    if section.get("is_marlin_format") == Some(&Value::Bool(true)) {
        return Err(unreadable("gptq in the format marlin"));
    }
    match section.text("checkpoint_format").or(section.text("format")).unwrap_or("gptq") {
        "gptq" => Ok(Int4Words::Gptq),
        "gptq_v2" => Ok(Int4Words::GptqV2),
        other => Err(unreadable(&format!("gptq in the format {other}"))),
    }
}

fn awq_words(section: Config) -> Result<Int4Words, String> {
    match section.text("version").or(section.text("format")).unwrap_or("gemm").to_lowercase().as_str() {
        "gemm" => Ok(Int4Words::Awq),
        other => Err(unreadable(&format!("awq in the version {other}"))),
    }
}

fn integers(method: &str, words: Int4Words, section: Config) -> Result<Format, String> {
    match section.get("bits").or(section.get("w_bit")).and_then(positive) {
        Some(4) => {}
        Some(bits) => return Err(unreadable(&format!("{method} in {bits} bits"))),
        None => return Err(unreadable(&format!("{method} in an unstated number of bits"))),
    }
    let length = section.get("group_size").or(section.get("q_group_size")).and_then(positive);
    Ok(Format::int4(Int4Layout {
        words,
        group: length.map_or(Group::Row, Group::Run),
        has_zero_points: words == Int4Words::Awq || section.get("sym") != Some(&Value::Bool(true)),
        is_reordered: section.get("desc_act") == Some(&Value::Bool(true)),
    }))
}

fn modelopt_formats(section: Config) -> Result<Vec<Format>, String> {
    let section = section.section("quantization").unwrap_or(section);
    let of_layers = section.section("quantized_layers").into_iter().flat_map(|layers| layers.0.values());
    let algorithms = of_layers.filter_map(|layer| layer["quant_algo"].as_str()).chain(section.text("quant_algo"));
    let mut formats = Vec::new();
    for algorithm in algorithms {
        formats.push(match algorithm.to_uppercase().as_str() {
            "MIXED_PRECISION" => continue,
            "FP8" => Format::Fp8Tensor,
            "FP8_PER_CHANNEL_PER_TOKEN" => Format::Fp8Channel,
            "FP8_PB_WO" => Format::Fp8Block,
            "MXFP8" => Format::fp8_in_blocks([1, MX_GROUP]),
            "NVFP4" | "W4A16_NVFP4" => Format::Nvfp4,
            _ => return Err(unreadable(&format!("ModelOpt's {algorithm}"))),
        });
    }
    formats.sort();
    formats.dedup();
    Ok(formats)
}
