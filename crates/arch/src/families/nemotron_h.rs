//! Nemotron-H and Nemotron 3. A layer has one block: Mamba-2, attention without rotation, a feed-forward without a
//! gate, or such experts behind DeepSeek's router.

use serde_json::Value;

use super::{common, deepseek_v3};
use crate::architecture::{Architecture, DraftLayer, OuterModules};
use crate::config::{Config, Error};
use crate::family::{Family, TokenizerChoice, renamed};
use crate::forward::fields::Fields;
use crate::forward::rotary::RotaryRules;
use crate::forward::routing;
use crate::forward::rules::ForwardRules;
use crate::forward::settings::{Activation, ForwardSettings};
use crate::fusion::FusionGroup;
use crate::layer::feed_forward::{ExpertLatent, Experts, Mlp, MlpLayout};
use crate::layer::mixer::{Attention, Mixer};
use crate::layer::recurrent::Mamba;
use crate::layer::{Block, Branch, Layer};
use crate::role::Role;
use crate::tensor::TensorSpec;

pub(super) const FAMILY: Family = Family {
    forward: ForwardRules {
        norm_epsilon: ("layer_norm_epsilon", 1e-5),
        rotary: RotaryRules { partial_factor: Some(1.0), ..RotaryRules::USUAL },
        windows: |_, layers| Ok(vec![None; layers]),
        activation: |fields| fields.word("mlp_hidden_act", &["relu2"]).map(|_| Activation::SquaredRelu),
        experts_per_token: |fields| routing::experts_per_token(fields, 2),
        routing: |fields, chosen| deepseek_v3::routing(fields, chosen, [1, 1], 1.0),
        state_value_bytes: |fields| common::state_value_bytes(fields, "mamba_ssm_cache_dtype"),
        adjust,
        ..ForwardRules::USUAL
    },
    default_positions: 4096,
    fusion_groups: &[FusionGroup::QKV, FusionGroup::EXPERTS],
    published_name,
    has_f32_routers: true,
    tokenizer: TokenizerChoice::FileAlone,
    ..Family::new("nemotron_h", "NemotronHForCausalLM", architecture)
};

const MODULES: OuterModules =
    OuterModules { embedding: "backbone.embeddings", final_norm: "backbone.norm_f", head: "lm_head" };
/// The keys of a list of words and of a string of letters, which say the same. The first counts.
const LAYER_KEYS: [&str; 2] = ["layers_block_type", "hybrid_override_pattern"];
const DRAFT_KEYS: [&str; 2] = ["mtp_layers_block_type", "mtp_hybrid_override_pattern"];
/// The keys of its own that give shapes.
const SHAPE_KEYS: &[&str] = &[
    "mamba_num_heads",
    "mamba_head_dim",
    "n_groups",
    "ssm_state_size",
    "conv_kernel",
    "use_conv_bias",
    "use_bias",
    "moe_latent_size",
    "moe_shared_expert_intermediate_size",
];
/// These are for training or for choosing kernels, or no loader reads them.
const INERT_KEYS: &[&str] = &[
    "chunk_size",
    "expand",
    "hidden_dropout",
    "moe_shared_expert_overlap",
    "norm_eps",
    "num_logits_to_keep",
    "rescale_prenorm_residual",
    "residual_in_fp32",
    "time_step_floor",
    "time_step_limit",
    "time_step_max",
    "time_step_rank",
    "use_mamba_kernels",
];

#[derive(Clone, Copy)]
enum Kind {
    Mamba,
    Attention,
    Experts,
    Mlp,
}

const WORDS: [(&str, Kind); 6] = [
    ("mamba", Kind::Mamba),
    ("linear_attention", Kind::Mamba),
    ("attention", Kind::Attention),
    ("full_attention", Kind::Attention),
    ("moe", Kind::Experts),
    ("mlp", Kind::Mlp),
];

fn published_name(name: &str) -> String {
    let name = name.strip_prefix("model.").map_or(name.to_owned(), |within| format!("backbone.{within}"));
    renamed(&name, &[(".experts.up_proj", ".experts.gate_up_proj")])
}

fn architecture(config: Config) -> Result<Architecture, Error> {
    let listed = kinds(config, LAYER_KEYS)?.ok_or_else(|| Error::new(LAYER_KEYS[1], "is missing"))?;
    let layer = |root: &str, index: usize, kind| {
        Ok(Layer::new(format!("{root}layers.{index}."), [Branch::new("norm", blocks(config, kind)?)]))
    };
    let layers = listed.iter().enumerate().map(|(index, &kind)| layer(MODULES.root(), index, kind));
    let mut model = Architecture { modules: MODULES, ..common::decoder_of(config, layers.collect::<Result<_, _>>()?)? };

    // A step of multi-token prediction is several layers. The first joins its inputs, and the last has its norm.
    let step = kinds(config, DRAFT_KEYS)?.unwrap_or(vec![Kind::Attention, Kind::Experts]);
    let steps = config.count("num_nextn_predict_layers")?.unwrap_or(0);
    let hidden = model.hidden;
    for index in 0..common::limited_layers("num_nextn_predict_layers", steps * step.len())? {
        let layer = layer("mtp.", index, step[index % step.len()])?;
        let tensor =
            |module, role, shape: &[usize]| TensorSpec::new(format!("{}{module}.weight", layer.prefix), role, shape);
        let mut after = Vec::new();
        if index.is_multiple_of(step.len()) {
            after.extend(["enorm", "hnorm"].map(|module| tensor(module, Role::Norm, &[hidden])));
            after.push(tensor("eh_proj", Role::MtpProjection, &[hidden, 2 * hidden]));
        }
        if (index + 1).is_multiple_of(step.len()) {
            after.push(tensor("final_layernorm", Role::Norm, &[hidden]));
        }
        model.draft_layers.push(DraftLayer { before: Vec::new(), layer, after });
    }
    Ok(model)
}

fn kinds(config: Config, [list_key, pattern_key]: [&str; 2]) -> Result<Option<Vec<Kind>>, Error> {
    if let Some(words) = config.list(list_key)?.filter(|words| !words.is_empty()) {
        return config.meanings(list_key, common::limited_layers(list_key, words.len())?, &WORDS);
    }
    let kind_of = |letter| match letter {
        'M' => Some(Kind::Mamba),
        '*' => Some(Kind::Attention),
        'E' => Some(Kind::Experts),
        '-' => Some(Kind::Mlp),
        _ => None,
    };
    let read = |pattern: &Value| {
        let letters = pattern.as_str().filter(|letters| !letters.is_empty());
        let kinds: Option<Vec<_>> = letters.and_then(|letters| letters.chars().map(kind_of).collect());
        let kinds = kinds.ok_or_else(|| Error::new(pattern_key, "is not an M, a *, an E or a - for each layer"))?;
        common::limited_layers(pattern_key, kinds.len()).map(|_| kinds)
    };
    config.get(pattern_key).map(read).transpose()
}

fn blocks(config: Config, kind: Kind) -> Result<Vec<Block>, Error> {
    let bias = config.flag_or("mlp_bias", false)?;
    let mlp = |module, [up, down]: [Role; 2], width_key| {
        Ok(Mlp { bias, ..Mlp::new(module, MlpLayout::ungated(up, down), config.size(width_key)?) })
    };
    Ok(match kind {
        Kind::Mamba => vec![Block::Mixer(Mixer::Mamba(mamba(config)?))],
        Kind::Attention => {
            let usual = common::attention(config, Some(128))?;
            let attention = Attention { module: "mixer", input_bias: false, output_bias: false, ..usual };
            vec![Block::Mixer(Mixer::Attention(attention))]
        }
        Kind::Mlp => vec![Block::Mlp(mlp("mixer", [Role::MlpUp, Role::MlpDown], "intermediate_size")?)],
        Kind::Experts => {
            let each = mlp("mixer.experts", [Role::ExpertUp, Role::ExpertDown], "moe_intermediate_size")?;
            let count = config.size_among(&["n_routed_experts", "num_local_experts"])?;
            let modules = ["mixer.fc1_latent_proj", "mixer.fc2_latent_proj"];
            let experts = Experts {
                choice_bias: Some("mixer.gate.e_score_correction_bias"),
                are_grouped: true,
                latent: config.optional_size("moe_latent_size")?.map(|width| ExpertLatent { width, modules, bias }),
                ..Experts::new("mixer.gate", count, Mlp { bias: false, ..each })
            };
            let shared_roles = [Role::SharedUp, Role::SharedDown];
            let shared = mlp("mixer.shared_experts", shared_roles, "moe_shared_expert_intermediate_size")?;
            vec![Block::Experts(experts), Block::Mlp(shared)]
        }
    })
}

fn mamba(config: Config) -> Result<Mamba, Error> {
    Ok(Mamba {
        heads: config.size_or("mamba_num_heads", 128)?,
        head_size: config.size_or("mamba_head_dim", 64)?,
        groups: config.size_or("n_groups", 8)?,
        state_size: config.size_or("ssm_state_size", 128)?,
        taps: config.size_or("conv_kernel", 4)?,
        convolution_bias: config.flag_or("use_conv_bias", true)?,
        bias: config.flag_or("use_bias", false)?,
    })
}

fn adjust(settings: &mut ForwardSettings, _: &Architecture, fields: &Fields) -> Result<(), Error> {
    for keys in [&LAYER_KEYS, &DRAFT_KEYS, SHAPE_KEYS, INERT_KEYS] {
        fields.ignore(keys);
    }
    // transformers takes these older names before the others, and they would change shapes.
    let older_names = [
        ("mamba_n_groups", "n_groups"),
        ("mamba_d_conv", "conv_kernel"),
        ("mamba_dt_min", "time_step_min"),
        ("mamba_conv_bias", "use_conv_bias"),
    ];
    for (older, newer) in older_names {
        if fields.get(older).is_some_and(|value| Some(value) != fields.get(newer)) {
            return Err(Error::unsupported(
                older,
                format!("is an older name, which not every loader reads. Set `{newer}` to the same"),
            ));
        }
    }
    fields.word("mamba_hidden_act", &["silu", "swish"])?;
    // Only transformers has this floor.
    let has_floor = fields.has("time_step_min");
    settings.least_time_step = if has_floor { fields.nonzero("time_step_min")?.unwrap_or(0.0) as f32 } else { 0.001 };
    settings.each_attention().for_each(|attention| attention.rotary.frequencies.clear());
    Ok(())
}
