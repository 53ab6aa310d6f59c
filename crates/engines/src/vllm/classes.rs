//! A row for each of vLLM's model classes that has been checked.

use narrowcast_arch::Role;
use narrowcast_arch::class_endings::{EMBEDDINGS, PROCESS_REWARD, REWARD, SEQUENCE_LABELS, TOKEN_LABELS};
use narrowcast_codec::Format;
use narrowcast_weights::KvScaleName::{Attention, Kernel, Projection};
use narrowcast_weights::{Convention, Model};
use serde_json::json;

use crate::Status::{Misreads, Refused};
use crate::judge::common::{
    ATTENTION_BIAS, DEEPSEEK_SETTINGS, DEEPSEEK_V4_SETTINGS, EPSILON, GEMMA_SETTINGS, GEMMA3_LAYERS,
    GEMMA3_MULTIMODAL_NAMES, GEMMA4_SETTINGS, GLM4_ATTENTION, GRANITE_MULTIPLIERS, HEAD, HEAD_AND_EMBEDDING, HEAD_SIZE,
    LLAMA4_SETTINGS, MISTRAL3_NAMES, NEMOTRON_MODULES, NEMOTRON_SETTINGS, QWEN_DENSE_LAYERS, QWEN_WINDOWS, QWEN3_5,
    QWEN3_NEXT, SHARED_INDEXERS, misnamed_kimi_tower, missing_indexer_key, missing_keys, missing_minimax_keys,
    missing_renormalization_key, missing_router_keys, query_growth, rotary_formats, wants_transposed_stacks,
};
use crate::outline::Outline;
use crate::rules::{DraftName, ExpertDivision, HeadRule, ModelClass, NeededKey, RankNames, Renaming};
use crate::verdict::Finding;

const USUAL: ModelClass = ModelClass { quantizes_vocabulary: HEAD_AND_EMBEDDING, ..ModelClass::PLAIN };

const USUAL_HEADS: &[&str] = &[SEQUENCE_LABELS, TOKEN_LABELS, EMBEDDINGS];

const ROUTER: (&str, &str) = (".mlp.gate.", ".mlp.experts.gate.");
const SHARED_EXPERT: &str = ".mlp.experts._shared_experts._layer.";

const SHARED_EXPERT_GATE: (&str, &str) = (".mlp.shared_expert_gate.", ".mlp.shared_expert.expert_gate.");
const QWEN_SHARED_EXPERT: (&str, &str) = (".mlp.shared_expert.", SHARED_EXPERT);
// Where it puts the parts of Qwen's multimodal models.
const QWEN_TEXT: (&str, &str) = ("model.language_model.", "language_model.model.");
const QWEN_TOWER: (&str, &str) = ("model.visual.", "visual.");
const QWEN_HEAD: (&str, &str) = ("lm_head", "language_model.lm_head");

const fn rank_names(renaming: Renaming) -> Option<RankNames> {
    Some(RankNames { renaming, attention: "self_attn.attn" })
}

const LATENT_RANK_NAMES: Renaming = &[
    ROUTER,
    (".mlp.shared_experts.", SHARED_EXPERT),
    (".self_attn.q_", ".self_attn.mla_attn.q_"),
    (".self_attn.o_proj", ".self_attn.mla_attn.o_proj"),
    KIMI_PROJECTOR[0],
    KIMI_PROJECTOR[1],
];
const KIMI_PROJECTOR: Renaming =
    &[("mm_projector.proj.0", "mm_projector.linear_1"), ("mm_projector.proj.2", "mm_projector.linear_2")];

const DEEPSEEK: ModelClass = ModelClass {
    rank_names: Some(RankNames { renaming: LATENT_RANK_NAMES, attention: "self_attn.mla_attn.mla_attn" }),
    head: HeadRule::AlwaysUntied,
    reads_settings: &[EPSILON, DEEPSEEK_SETTINGS],
    needed_keys: |model| missing_router_keys(model, Misreads),
    reads_kv_scales: &[],
    stack_problem: |_, _| Some((Refused, "its DeepSeek loader takes experts only one by one")),
    holds_expert_copies: true,
    ..USUAL
};

const SPARSE_DEEPSEEK: ModelClass = ModelClass {
    rank_names: Some(RankNames {
        renaming: &[ROUTER, (".mlp.shared_experts.", SHARED_EXPERT)],
        attention: "self_attn",
    }),
    ..DEEPSEEK
};

const GEMMA3: ModelClass = ModelClass {
    reads_settings: &[EPSILON, HEAD_SIZE, ATTENTION_BIAS, GEMMA_SETTINGS, GEMMA3_LAYERS, &["hidden_activation"]],
    needs_bf16: true,
    ..USUAL
};

/// It renames the plain entries of a list as it does tensors, and leaves regular expressions as they are.
const QWEN_MULTIMODAL: ModelClass =
    ModelClass { names_written: &[&[QWEN_TEXT]], names_read: &[&[], &[QWEN_TEXT, QWEN_TOWER, QWEN_HEAD]], ..USUAL };
const QWEN3_5_SETTINGS: &[&[&str]] = &[EPSILON, HEAD_SIZE, QWEN3_NEXT, QWEN3_5];
const QWEN3_5_MIXTURE: ModelClass = ModelClass {
    reads_settings: QWEN3_5_SETTINGS,
    needs_an_expert_per_rank: true,
    holds_expert_copies: true,
    quantizes_vocabulary: HEAD,
    ..USUAL
};

const MISTRAL: ModelClass = ModelClass {
    reads_settings: &[EPSILON, HEAD_SIZE, &["sliding_window"]],
    needed_keys: query_growth_key,
    quantizes_vocabulary: HEAD,
    ..USUAL
};

const GEMMA4: ModelClass = ModelClass {
    reads_settings: &[EPSILON, HEAD_SIZE, ATTENTION_BIAS, GEMMA4_SETTINGS],
    also_quantizes: &[Role::PerLayerProjection, Role::PerLayerGate, Role::PerLayerOutput],
    needs_bf16: true,
    ..USUAL
};
const GEMMA4_MODULES: Renaming = &[
    QWEN_TEXT,
    QWEN_HEAD,
    ("model.vision_tower.", "vision_tower."),
    ("model.audio_tower.", "audio_tower."),
    ("model.embed_vision.", "embed_vision."),
    ("model.embed_audio.", "embed_audio."),
];

const LLAMA4: ModelClass = ModelClass {
    reads_settings: &[
        EPSILON,
        HEAD_SIZE,
        LLAMA4_SETTINGS,
        &["no_rope_layers", "no_rope_layer_interval", "layer_types"],
    ],
    reorders_rotary_rows: true,
    convention_finding: cannot_reorder_block_scales,
    quantizes_vocabulary: HEAD,
    stack_problem: wants_transposed_stacks,
    holds_expert_copies: true,
    ..USUAL
};

const DEEPSEEK_V4_MODULES: Renaming =
    &[("layers.", "model.layers."), (".shared_experts.w2", ".shared_experts.down_proj")];

pub(super) const CLASSES: &[ModelClass] = &[
    // It runs this class and the next through transformers' own code.
    ModelClass {
        name: "LlamaForCausalLM",
        other_heads: USUAL_HEADS,
        reads_settings: &[EPSILON, HEAD_SIZE, ATTENTION_BIAS, &["mlp_bias", "hidden_act"]],
        ..USUAL
    },
    ModelClass {
        name: "Qwen2ForCausalLM",
        other_heads: &[SEQUENCE_LABELS, TOKEN_LABELS, EMBEDDINGS, REWARD, PROCESS_REWARD],
        reads_settings: &[EPSILON, HEAD_SIZE, QWEN_WINDOWS, &["hidden_act"]],
        ..USUAL
    },
    ModelClass {
        name: "Qwen3ForCausalLM",
        other_heads: USUAL_HEADS,
        reads_settings: &[EPSILON, HEAD_SIZE, ATTENTION_BIAS, QWEN_WINDOWS],
        ..USUAL
    },
    ModelClass {
        name: "Qwen3MoeForCausalLM",
        other_heads: USUAL_HEADS,
        rank_names: rank_names(&[ROUTER]),
        reads_settings: &[EPSILON, HEAD_SIZE, ATTENTION_BIAS, QWEN_WINDOWS, QWEN_DENSE_LAYERS, &["norm_topk_prob"]],
        also_quantizes: &[Role::Router],
        needs_an_expert_per_rank: true,
        holds_expert_copies: true,
        ..USUAL
    },
    ModelClass {
        name: "Qwen3NextForCausalLM",
        rank_names: rank_names(&[ROUTER, SHARED_EXPERT_GATE, QWEN_SHARED_EXPERT]),
        head: HeadRule::AlwaysUntied,
        reads_settings: &[EPSILON, HEAD_SIZE, QWEN_DENSE_LAYERS, QWEN3_NEXT],
        // The first is one that SGLang reads too.
        reads_kv_scales: &[Projection, Attention, Kernel],
        needs_an_expert_per_rank: true,
        holds_expert_copies: true,
        quantizes_vocabulary: &[],
        ..USUAL
    },
    ModelClass {
        name: "Qwen3VLForConditionalGeneration",
        reads_settings: &[EPSILON, HEAD_SIZE, ATTENTION_BIAS],
        ..QWEN_MULTIMODAL
    },
    ModelClass {
        name: "Qwen3VLMoeForConditionalGeneration",
        rank_names: rank_names(&[QWEN_TEXT, QWEN_TOWER, QWEN_HEAD, ROUTER]),
        reads_settings: &[EPSILON, HEAD_SIZE, ATTENTION_BIAS, QWEN_DENSE_LAYERS],
        needed_keys: missing_renormalization_key,
        stack_problem: wants_transposed_stacks,
        also_quantizes: &[Role::Router],
        needs_an_expert_per_rank: true,
        holds_expert_copies: true,
        ..QWEN_MULTIMODAL
    },
    ModelClass { name: "Qwen3_5ForCausalLM", reads_settings: QWEN3_5_SETTINGS, quantizes_vocabulary: HEAD, ..USUAL },
    ModelClass {
        name: "Qwen3_5ForConditionalGeneration",
        reads_settings: QWEN3_5_SETTINGS,
        quantizes_vocabulary: HEAD,
        ..QWEN_MULTIMODAL
    },
    ModelClass {
        name: "Qwen3_5MoeForCausalLM",
        rank_names: rank_names(&[ROUTER, SHARED_EXPERT_GATE, QWEN_SHARED_EXPERT]),
        ..QWEN3_5_MIXTURE
    },
    ModelClass {
        name: "Qwen3_5MoeForConditionalGeneration",
        rank_names: rank_names(&[QWEN_TEXT, QWEN_TOWER, QWEN_HEAD, ROUTER, SHARED_EXPERT_GATE, QWEN_SHARED_EXPERT]),
        names_written: QWEN_MULTIMODAL.names_written,
        names_read: QWEN_MULTIMODAL.names_read,
        ..QWEN3_5_MIXTURE
    },
    ModelClass { name: "MistralForCausalLM", other_heads: USUAL_HEADS, ..MISTRAL },
    ModelClass { name: "Ministral3ForCausalLM", ..MISTRAL },
    ModelClass {
        name: "Mistral3ForConditionalGeneration",
        names_read: MISTRAL3_NAMES,
        convention_finding: renames_native_scales,
        ..MISTRAL
    },
    // This one also runs through transformers' own code.
    ModelClass {
        name: "Phi3ForCausalLM",
        reads_settings: &[EPSILON, HEAD_SIZE, &["sliding_window", "partial_rotary_factor", "hidden_act"]],
        ..USUAL
    },
    ModelClass {
        name: "MixtralForCausalLM",
        rank_names: rank_names(&[]),
        reads_settings: &[EPSILON, HEAD_SIZE, &["sliding_window"]],
        stack_problem: |_, stacks| {
            (!stacks.as_w13).then_some((Misreads, "its Mixtral loader skips stacks that are not named w13 and w2"))
        },
        wants_w13: true,
        holds_expert_copies: true,
        quantizes_vocabulary: HEAD,
        ..USUAL
    },
    ModelClass {
        name: "GraniteMoeForCausalLM",
        rank_names: rank_names(&[(".router.layer.", ".gate.")]),
        reads_settings: &[EPSILON, GRANITE_MULTIPLIERS],
        quantizes_vocabulary: HEAD,
        ..USUAL
    },
    ModelClass { name: "DeepseekV3ForCausalLM", ..DEEPSEEK },
    ModelClass { name: "KimiK25ForConditionalGeneration", config_finding: misnamed_kimi_tower, ..DEEPSEEK },
    ModelClass {
        name: "DeepseekV4ForCausalLM",
        head: HeadRule::AlwaysUntied,
        reads_settings: &[EPSILON, HEAD_SIZE, DEEPSEEK_V4_SETTINGS, &["sliding_window"]],
        reads_kv_scales: &[],
        needed_keys: |model| {
            missing_keys(model, [NeededKey { key: "topk_method", value: "noaux_tc".into(), without_it: Refused }])
        },
        convention_finding: cannot_find_grouped_scales,
        stack_problem: DEEPSEEK.stack_problem,
        names_written: &[DEEPSEEK_V4_MODULES],
        names_read: &[&[], DEEPSEEK_V4_MODULES],
        draft_name: DraftName::AfterLastLayer,
        holds_expert_copies: true,
        quantizes_vocabulary: &[],
        ..USUAL
    },
    ModelClass { name: "DeepseekV32ForCausalLM", ..SPARSE_DEEPSEEK },
    ModelClass {
        name: "GlmMoeDsaForCausalLM",
        reads_settings: &[EPSILON, DEEPSEEK_SETTINGS, SHARED_INDEXERS],
        needed_keys: |model| {
            missing_router_keys(model, Misreads).into_iter().chain(missing_indexer_key(model)).collect()
        },
        ..SPARSE_DEEPSEEK
    },
    ModelClass {
        name: "Glm4MoeForCausalLM",
        rank_names: rank_names(&[
            (".mlp.gate.e_score_correction_bias", ".mlp.experts.routed_experts.e_score_correction_bias"),
            (".mlp.shared_experts.", SHARED_EXPERT),
        ]),
        head: HeadRule::AlwaysUntied,
        reads_settings: &[EPSILON, HEAD_SIZE, GLM4_ATTENTION, DEEPSEEK_SETTINGS],
        holds_expert_copies: true,
        quantizes_vocabulary: HEAD,
        ..USUAL
    },
    ModelClass {
        name: "MiniMaxM2ForCausalLM",
        rank_names: rank_names(&[]),
        head: HeadRule::AlwaysUntied,
        reads_settings: &[EPSILON, HEAD_SIZE, &["rotary_dim", "partial_rotary_factor"]],
        needed_keys: missing_minimax_keys,
        needs_an_expert_per_rank: true,
        stack_problem: |_, stacks| {
            (!stacks.as_w13).then_some((Misreads, "its MiniMax loader skips stacks that are not named w13 and w2"))
        },
        wants_w13: true,
        ..USUAL
    },
    ModelClass {
        name: "Gemma2ForCausalLM",
        other_heads: &[SEQUENCE_LABELS, TOKEN_LABELS],
        head: HeadRule::RefusesHead("its Gemma 2 class has no place for an lm_head"),
        reads_settings: &[
            EPSILON,
            HEAD_SIZE,
            ATTENTION_BIAS,
            GEMMA_SETTINGS,
            &["layer_types", "attn_logit_softcapping"],
        ],
        needs_bf16: true,
        quantizes_vocabulary: &[],
        ..USUAL
    },
    ModelClass { name: "Gemma3ForCausalLM", ..GEMMA3 },
    ModelClass { name: "Gemma3ForConditionalGeneration", names_read: GEMMA3_MULTIMODAL_NAMES, ..GEMMA3 },
    ModelClass { name: "Gemma4ForCausalLM", rank_names: rank_names(&[]), ..GEMMA4 },
    ModelClass {
        name: "Gemma4ForConditionalGeneration",
        rank_names: rank_names(GEMMA4_MODULES),
        names_written: &[GEMMA4_MODULES],
        names_read: &[&[], GEMMA4_MODULES],
        ..GEMMA4
    },
    ModelClass { name: "Llama4ForCausalLM", ..LLAMA4 },
    ModelClass { name: "Llama4ForConditionalGeneration", ..LLAMA4 },
    ModelClass {
        name: "NemotronHForCausalLM",
        head: HeadRule::AlwaysUntied,
        reads_settings: &[HEAD_SIZE, NEMOTRON_SETTINGS],
        stack_problem: |_, _| Some((Refused, "its Nemotron loader takes experts only one by one")),
        names_written: NEMOTRON_MODULES,
        names_read: &[&[], &[("backbone.", "model.")]],
        also_quantizes: &[Role::LatentInput, Role::LatentOutput],
        holds_expert_copies: true,
        ..USUAL
    },
    ModelClass {
        name: "GptOssForCausalLM",
        rank_names: Some(RankNames {
            renaming: &[(".self_attn.", ".attn."), (".embed_tokens.", ".embedding.")],
            attention: "attn.attn",
        }),
        head: HeadRule::AlwaysUntied,
        reads_settings: &[HEAD_SIZE, &["sliding_window"]],
        copies_kv_heads: false,
        expert_division: Some(ExpertDivision::Even),
        quantizes_vocabulary: &[],
        ..USUAL
    },
];

/// It reads this as Mistral's own `params.json` has it, and not from the rotary settings.
fn query_growth_key(model: &Model) -> Vec<NeededKey> {
    let value = query_growth(model)
        .map(|growth| json!({"beta": growth.strength, "original_max_position_embeddings": growth.period}));
    missing_keys(model, value.map(|value| NeededKey { key: "llama_4_scaling", value, without_it: Misreads }))
}

fn renames_native_scales(outline: &Outline) -> Option<Finding> {
    let reason = "its Mistral 3 loader takes every weight_scale_inv for a whole tensor's scale";
    let applies = outline.convention == Convention::NativeFp8 && outline.uses(Format::Fp8Block);
    applies.then(|| Finding::new(Refused, reason))
}

fn cannot_reorder_block_scales(outline: &Outline) -> Option<Finding> {
    let reason =
        "its Llama 4 loader reorders compressed-tensors' scales of queries and keys by row, which blocks do not have";
    let applies = outline.convention == Convention::CompressedTensors
        && rotary_formats(outline).any(|format| format == Format::Fp8Block);
    applies.then(|| Finding::new(Refused, reason))
}

fn cannot_find_grouped_scales(outline: &Outline) -> Option<Finding> {
    let reason = "it takes a quantized wo_a only under quant_method fp8. Keep the role grouped-output";
    let applies = outline.convention == Convention::CompressedTensors && outline.quantizes(Role::GroupedOutput);
    applies.then(|| Finding::new(Refused, reason))
}
