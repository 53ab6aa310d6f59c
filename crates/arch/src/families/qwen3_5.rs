//! Qwen3.5, 3.6 and 3.8: Qwen3-Next with separate projections into Gated DeltaNet, dense or with experts in every layer,
//! and with or without Qwen3-VL's tower.

use super::{common, qwen3_next, qwen3_vl};
use crate::architecture::Architecture;
use crate::config::{Config, Error};
use crate::family::{ExpertStorage, Family, TokenizerChoice, renamed};
use crate::forward::fields::Fields;
use crate::forward::rotary::RotaryRules;
use crate::forward::routing;
use crate::forward::rules::ForwardRules;
use crate::forward::settings::ForwardSettings;
use crate::fusion::FusionGroup;
use crate::layer::Block;
use crate::layer::recurrent::DeltaProjections;
use crate::towers::qwen;

const TOKENIZER: &str = "Qwen3_5Tokenizer";
const DRAFT_LAYERS: &str = "mtp_num_hidden_layers";

pub(super) const DENSE_TEXT_ONLY: Family = Family {
    forward: ForwardRules {
        rotary: RotaryRules { has_position_axes: true, ..qwen3_next::FAMILY.forward.rotary },
        experts_per_token: |fields| routing::experts_per_token(fields, 8),
        routing: qwen3_vl::renormalized,
        state_value_bytes: |fields| common::state_value_bytes(fields, "mamba_ssm_dtype"),
        adjust: check_gates,
        ..qwen3_next::FAMILY.forward
    },
    default_positions: 32_768,
    fusion_groups: &[
        FusionGroup::QKV,
        FusionGroup::DELTA_INPUTS,
        FusionGroup::DELTA_GATES,
        FusionGroup::GATE_UP,
        FusionGroup::SHARED_GATE_UP,
        FusionGroup::EXPERTS,
    ],
    // transformers saves the text model alone under the names that it has beside a tower.
    published_name: |name| renamed(name, &[("model.language_model.", "model.")]),
    declares_draft_layers: |config| config.text_config().get(DRAFT_LAYERS).is_some(),
    tokenizer: TokenizerChoice::Named(Some(TOKENIZER)),
    ..Family::new("qwen3_5_text", "Qwen3_5ForCausalLM", dense)
};

pub(super) const DENSE: Family = Family {
    model_type: "qwen3_5",
    class: "Qwen3_5ForConditionalGeneration",
    read_architecture: |config| qwen3_vl::with_tower(config, dense),
    published_name: qwen3_vl::published_name,
    tokenizer: TokenizerChoice::Always(TOKENIZER),
    tower_tensors: qwen::tensors,
    ..DENSE_TEXT_ONLY
};

pub(super) const MIXTURE_TEXT_ONLY: Family = Family {
    model_type: "qwen3_5_moe_text",
    class: "Qwen3_5MoeForCausalLM",
    read_architecture: mixture,
    expert_storage: ExpertStorage::StackedUnlessAnyIsQuantized { are_transposed: false },
    tokenizer: TokenizerChoice::Always(TOKENIZER),
    ..DENSE_TEXT_ONLY
};

pub(super) const MIXTURE: Family = Family {
    model_type: "qwen3_5_moe",
    class: "Qwen3_5MoeForConditionalGeneration",
    read_architecture: |config| qwen3_vl::with_tower(config, mixture),
    expert_storage: MIXTURE_TEXT_ONLY.expert_storage,
    ..DENSE
};

fn dense(config: Config) -> Result<Architecture, Error> {
    architecture(config, &[Block::Mlp(common::dense_mlp(config)?)])
}

fn mixture(config: Config) -> Result<Architecture, Error> {
    architecture(config, &qwen3_next::sparse_blocks(config)?)
}

fn architecture(config: Config, feed_forward: &[Block]) -> Result<Architecture, Error> {
    let mut model = qwen3_next::hybrid_decoder(config, DeltaProjections::Separate, |_| Ok(feed_forward.to_vec()))?;
    // Without the key, the servers look for one draft layer.
    let drafts = common::limited_layers(DRAFT_LAYERS, config.count(DRAFT_LAYERS)?.unwrap_or(1))?;
    model.draft_layers = qwen3_next::draft_layers(config, drafts, feed_forward)?;
    Ok(model)
}

/// The servers take other values of these, and transformers has only one kind of each gate.
fn check_gates(_: &mut ForwardSettings, _: &Architecture, fields: &Fields) -> Result<(), Error> {
    fields.word("output_gate_type", &["swish", "silu"])?;
    fields.require_true("attn_output_gate")
}
