//! SGLang.

mod classes;
mod drafts;
mod kernels;
mod marlin;
mod server;
mod shared_expert;
mod wide_ep;

use narrowcast_arch::Role;
use narrowcast_codec::{Codec, Format};
use narrowcast_weights::Convention;
use narrowcast_weights::conventions::SECTION;
use narrowcast_weights::conventions::native_fp8::{IgnoreKey, Mxfp4ExpertsFlag};
use serde_json::{Value, json};

use self::server::SglangServer;
use crate::judge::common::{CONVERT_FOR_SGLANG, has_blocks, head_in_blocks, skipped_kv_scales};
use crate::rules::{Case, ConfigReading, Loader, Matching, ModelClass, Server, StopKey};
use crate::verdict::Finding;
use crate::{Engine, Status};

pub(crate) struct Sglang;

const CONFIG_READING: ConfigReading = ConfigReading {
    ignore_keys: [IgnoreKey::IgnoredLayers, IgnoreKey::ModulesToNotConvert],
    skips_empty_ignore_list: false,
    native_matching: Matching::Run,
    native_entries_are_patterns: false,
    default_input_scaling: None,
    tensor_scale_suffix: "_scale",
    mxfp4_experts_flag: Mxfp4ExpertsFlag::RoutedExpertsQuantMethod,
    mxfp4_experts_scale_suffix: "_scale_inv",
    takes_v4_experts_as_mxfp4: |_, stored| stored,
    has_general_native_mxfp4: false,
    compressed_matching: Matching::Suffix,
    reads_block_size_from_linear_group: true,
    keeps_bits: false,
    decodes_indexer_key: false,
    has_own_stack_names: true,
    lost_prefix: classes::lost_prefix,
    needs_quantized_inputs: |role, format| format.codec() == Codec::Fp8 && (role.is_routed() || has_blocks(format)),
    // Its `post_load_weights` reads `kv_b_proj.weight`, which a packed layer does not have.
    fails_after_loading: |role, format| role == Role::KvExpand && format.codec() != Codec::Fp8,
};

const STOP_KEYS: &[StopKey] = &[
    // It takes this for an FP8 config within a compressed-tensors one.
    StopKey {
        section: Some(SECTION),
        key: "linear_fp8_config",
        convention: Some(Convention::CompressedTensors),
        value: |sentence| json!({"quant_method": "fp8", "activation_scheme": sentence}),
    },
    // It takes this for a number. Its error does not quote the sentence, so this is the second choice.
    StopKey { section: Some("text_config"), key: "hc_mult", convention: None, value: Value::String },
    // DeepSeek-V4 needs that key itself. SGLang reads its config with the class for DeepSeek-V3, which wants a number here.
    StopKey { section: None, key: "kv_lora_rank", convention: None, value: Value::String },
];

fn dropped_scores(Case { outline, .. }: Case) -> Option<Finding> {
    let reason = "it has no class for this head, and would run the body without it";
    let applies = outline.model.outside_layers(Role::Score).is_some() && !Engine::Sglang.knows(outline.model);
    applies.then(|| Finding::new(Status::Misreads, reason))
}

impl Loader for Sglang {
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

    fn convention_finding(&self, _: Case) -> Option<Finding> {
        None
    }

    fn own_findings(&self, case: Case) -> Vec<Finding> {
        shared_expert::finding(case)
            .into_iter()
            .chain((case.class.draft_finding)(case.outline))
            .chain(wide_ep::finding(case))
            .chain(marlin::finding(case))
            .chain(dropped_scores(case))
            .collect()
    }

    fn unread_kv_scales(&self, case: Case) -> Option<Finding> {
        let advice = if case.class.reads_kv_scales.is_empty() { "vLLM reads them" } else { CONVERT_FOR_SGLANG };
        Some(skipped_kv_scales(case, advice))
    }

    fn vocabulary_problem(&self, role: Role, format: Format) -> Option<Finding> {
        if role == Role::Head {
            return head_in_blocks(format);
        }
        Some(Finding::new(Status::Misreads, "it always builds the embedding unquantized"))
    }

    fn config_reading(&self) -> &'static ConfigReading {
        &CONFIG_READING
    }

    fn stop_keys(&self) -> &'static [StopKey] {
        STOP_KEYS
    }

    fn server(&self) -> Option<&'static dyn Server> {
        Some(&SglangServer)
    }
}
