//! Hugging Face transformers, which loads a model on one rank and plans no cache.

mod classes;

use narrowcast_arch::Role;
use narrowcast_codec::{FP8_BLOCK, Format};
use narrowcast_weights::Convention;
use narrowcast_weights::conventions::native_fp8::{IgnoreKey, Mxfp4ExpertsFlag};
use narrowcast_weights::conventions::{InputScaling, SECTION};
use serde_json::Value;

use crate::Status::{Caveat, Misreads, Refused};
use crate::judge::common::only_sglang_reads;
use crate::outline::Outline;
use crate::rules::{Case, ConfigReading, Loader, Matching, ModelClass, Server, StopKey};
use crate::verdict::Finding;

/// It takes this key for the name of the weights' file.
pub(crate) const WEIGHTS_KEY: &str = "transformers_weights";

pub(crate) struct Transformers;

const CONFIG_READING: ConfigReading = ConfigReading {
    ignore_keys: [IgnoreKey::ModulesToNotConvert, IgnoreKey::IgnoredLayers],
    skips_empty_ignore_list: false,
    native_matching: Matching::Run,
    native_entries_are_patterns: true,
    default_input_scaling: Some(InputScaling::Dynamic),
    tensor_scale_suffix: "_scale_inv",
    mxfp4_experts_flag: Mxfp4ExpertsFlag::ExpertDtype,
    mxfp4_experts_scale_suffix: "_scale_inv",
    takes_v4_experts_as_mxfp4: |declared, _| declared.unwrap_or(false),
    has_general_native_mxfp4: false,
    compressed_matching: Matching::Whole,
    reads_block_size_from_linear_group: false,
    keeps_bits: false,
    decodes_indexer_key: false,
    has_own_stack_names: false,
    lost_prefix: |_| None,
    needs_quantized_inputs: |_, _| false,
    fails_after_loading: |_, _| false,
};

const STOP_KEYS: &[StopKey] = &[
    // It takes this for a number. A tool that decodes the weights itself drops the section, and this key with it.
    StopKey {
        section: Some(SECTION),
        key: "global_compression_ratio",
        convention: Some(Convention::CompressedTensors),
        value: Value::String,
    },
    StopKey { section: None, key: WEIGHTS_KEY, convention: None, value: Value::String },
];

impl Loader for Transformers {
    fn classes(&self) -> &'static [ModelClass] {
        classes::CLASSES
    }

    fn knows_format(&self, format: Format) -> bool {
        match format {
            Format::Fp8Block
            | Format::Fp8Channel
            | Format::Mxfp4
            | Format::Fp8Tensor
            | Format::Fp8OtherBlock { .. }
            | Format::Nvfp4
            | Format::Int4Group32
            | Format::Int4Group64
            | Format::Int4Group128 => true,
            Format::Int4Other { .. } => false,
        }
    }

    fn convention_finding(&self, case: Case) -> Option<Finding> {
        match case.outline.convention {
            Convention::NativeFp8WithMxfp4Experts => Some(only_sglang_reads()),
            Convention::CompressedTensors => compressed_experts_finding(case.outline),
            Convention::NativeFp8 | Convention::DeepseekV4 { .. } => partial_block_finding(case.outline),
            Convention::Unquantized | Convention::NativeMxfp4 => None,
        }
    }

    fn unread_kv_scales(&self, case: Case) -> Option<Finding> {
        let reason = "it looks for the KV-cache scales under another name, and leaves them unset";
        case.outline.convention.declares_kv_cache().then(|| Finding::new(Misreads, reason))
    }

    fn vocabulary_problem(&self, _: Role, _: Format) -> Option<Finding> {
        None
    }

    fn config_reading(&self) -> &'static ConfigReading {
        &CONFIG_READING
    }

    fn stop_keys(&self) -> &'static [StopKey] {
        STOP_KEYS
    }

    fn server(&self) -> Option<&'static dyn Server> {
        None
    }
}

fn compressed_experts_finding(outline: &Outline) -> Option<Finding> {
    let mut formats: Vec<_> =
        outline.routed().filter(|linear| !linear.site.draft).map(|linear| linear.format).collect();
    formats.dedup();
    match formats[..] {
        [_, _, ..] => Some(Finding::new(
            Misreads,
            "it applies one scheme to the experts of every layer, and leaves the others randomly initialised",
        )),
        [Some(Format::Nvfp4)] => Some(Finding::new(Misreads, "it drops the global scales of NVFP4 experts")),
        [Some(Format::Fp8Block)] => {
            Some(Finding::new(Refused, "it cannot expand the block scales of compressed-tensors experts"))
        }
        _ => None,
    }
}

/// Below SM89, it decodes native FP8 and takes a block's size to be the matrix's over its scales'.
fn partial_block_finding(outline: &Outline) -> Option<Finding> {
    let blocks = outline.linears.iter().filter(|linear| linear.format == Some(Format::Fp8Block) && !linear.site.draft);
    let with_side =
        |is_such: fn(usize) -> bool| blocks.clone().find(|linear| is_such(linear.rows) || is_such(linear.columns));
    // It raises where that division leaves a remainder.
    if let Some(linear) = with_side(|side| !side.is_multiple_of(side.div_ceil(FP8_BLOCK))) {
        let reason =
            format!("only on a GPU of SM89 or later: elsewhere it stops at the partial blocks of {}", linear.module);
        return Some(Finding::new(Caveat, reason));
    }
    let linear = with_side(|side| side > FP8_BLOCK && !side.is_multiple_of(FP8_BLOCK))?;
    let reason =
        format!("without a GPU of SM89 or later, it shifts the scales of the partial blocks of {}", linear.module);
    Some(Finding::new(Misreads, reason))
}
