//! vLLM.

mod classes;
mod kernels;
pub(crate) mod rank_state;
mod server;

use narrowcast_arch::Role;
use narrowcast_codec::{Codec, Format};
use narrowcast_weights::Convention;
use narrowcast_weights::conventions::native_fp8::{IgnoreKey, Mxfp4ExpertsFlag};
use serde_json::Value;

use self::server::VllmServer;
use crate::Status;
use crate::judge::common::{head_in_blocks, only_sglang_reads, skipped_kv_scales};
use crate::rules::{Case, ConfigReading, Loader, Matching, ModelClass, Server, StopKey};
use crate::verdict::Finding;

pub(crate) struct Vllm;

/// Classes that build the layers of their head without names.
pub(crate) const NAMELESS_HEADS: [&str; 2] = ["Qwen2ForRewardModel", "Qwen2ForProcessRewardModel"];

const CONFIG_READING: ConfigReading = ConfigReading {
    ignore_keys: [IgnoreKey::IgnoredLayers, IgnoreKey::ModulesToNotConvert],
    skips_empty_ignore_list: true,
    native_matching: Matching::Whole,
    native_entries_are_patterns: false,
    default_input_scaling: None,
    tensor_scale_suffix: "_scale",
    mxfp4_experts_flag: Mxfp4ExpertsFlag::StoreDtype,
    mxfp4_experts_scale_suffix: "_scale",
    takes_v4_experts_as_mxfp4: |declared, _| declared.unwrap_or(true),
    has_general_native_mxfp4: true,
    compressed_matching: Matching::Whole,
    reads_block_size_from_linear_group: false,
    keeps_bits: true,
    decodes_indexer_key: true,
    has_own_stack_names: false,
    lost_prefix: |_| None,
    needs_quantized_inputs: |role, format| format.codec() == Codec::Fp8 && role.is_routed(),
    fails_after_loading: |_, _| false,
};

impl Loader for Vllm {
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
        (case.outline.convention == Convention::NativeFp8WithMxfp4Experts).then(only_sglang_reads)
    }

    fn own_findings(&self, case: Case) -> Vec<Finding> {
        let reason = "whether its balancer can move MXFP4 experts has not been checked";
        let applies = case.balances_itself && case.outline.experts_use(Format::Mxfp4);
        applies.then(|| Finding::new(Status::Unverified, reason)).into_iter().chain(rank_state::finding(case)).collect()
    }

    fn unread_kv_scales(&self, case: Case) -> Option<Finding> {
        Some(skipped_kv_scales(case, "SGLang reads them"))
    }

    fn vocabulary_problem(&self, role: Role, format: Format) -> Option<Finding> {
        if role == Role::Head {
            return head_in_blocks(format);
        }
        (format.codec() != Codec::Int4).then(|| Finding::new(Status::Refused, "it takes an embedding only in int4"))
    }

    fn config_reading(&self) -> &'static ConfigReading {
        &CONFIG_READING
    }

    fn stop_keys(&self) -> &'static [StopKey] {
        // It takes the sentence for the name of a dtype.
        &[StopKey { section: None, key: "head_dtype", convention: None, value: Value::String }]
    }

    fn server(&self) -> Option<&'static dyn Server> {
        Some(&VllmServer)
    }
}
