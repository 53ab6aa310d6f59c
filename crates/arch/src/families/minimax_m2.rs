//! MiniMax-M2 to M2.7: Mixtral with a sigmoid router, and with norms over all queries and over all keys.

use super::{common, mixtral};
use crate::architecture::Architecture;
use crate::config::{Config, Error};
use crate::family::{Family, TokenizerChoice};
use crate::forward::fields::Fields;
use crate::forward::rotary::RotaryRules;
use crate::forward::routing::{Routing, Scoring};
use crate::forward::rules::ForwardRules;
use crate::forward::settings::ForwardSettings;
use crate::layer::Block;
use crate::layer::feed_forward::{Experts, MlpLayout};
use crate::layer::mixer::{Attention, NormSpan};

pub(super) const FAMILY: Family = Family {
    forward: ForwardRules {
        rotary: RotaryRules {
            theta: 5e6,
            partial_factor: Some(1.0),
            width_key: Some("rotary_dim"),
            ..RotaryRules::USUAL
        },
        routing,
        adjust: check_norms,
        ..ForwardRules::USUAL
    },
    default_positions: 196_608,
    published_name: mixtral::FAMILY.published_name,
    has_f32_routers: true,
    tokenizer: TokenizerChoice::FileAlone,
    ..Family::new("minimax_m2", "MiniMaxM2ForCausalLM", architecture)
};

/// Published configs have these from MiniMax-M1, or for draft layers that were never released. No loader builds from them.
const UNUSED_KEYS: &[&str] = &[
    "attn_type_list",
    "layernorm_full_attention_beta",
    "layernorm_linear_attention_beta",
    "layernorm_mlp_beta",
    "mlp_intermediate_size",
    "mtp_transformer_layers",
    "num_mtp_modules",
    "shared_intermediate_size",
    "shared_moe_mode",
    "use_mtp",
];

fn architecture(config: Config) -> Result<Architecture, Error> {
    let attention = Attention {
        qk_norm: Some(NormSpan::AllHeads),
        input_bias: false,
        output_bias: false,
        ..common::attention(config, Some(128))?
    };
    let layout = MlpLayout::routed(["w1", "w3", "w2"]);
    let experts = Experts {
        choice_bias: Some("block_sparse_moe.e_score_correction_bias"),
        ..mixtral::experts(config, "block_sparse_moe.gate", "block_sparse_moe.experts", layout)?
    };
    common::uniform_decoder(config, attention, Block::Experts(experts))
}

fn routing(fields: &Fields, chosen: usize) -> Result<Routing, Error> {
    fields.word("scoring_func", &["sigmoid"])?;
    fields.require_true("use_routing_bias")?;
    Ok(Routing { scoring: Scoring::Sigmoid, ..Routing::softmax(chosen, true) })
}

fn check_norms(_: &mut ForwardSettings, _: &Architecture, fields: &Fields) -> Result<(), Error> {
    fields.ignore(UNUSED_KEYS);
    fields.word("qk_norm_type", &["per_layer"])?;
    fields.require_true("use_qk_norm")
}
