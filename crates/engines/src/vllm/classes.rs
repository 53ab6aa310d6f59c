//! A row for each of vLLM's model classes that has been checked.

use narrowcast_arch::Role;
use narrowcast_weights::KvScaleName::{Attention, Kernel, Projection};

use crate::Status::{Misreads, Refused};
use crate::judge::common::{
    ATTENTION_BIAS, DEEPSEEK_SETTINGS, EPSILON, GEMMA_SETTINGS, GEMMA3_LAYERS, GEMMA3_MULTIMODAL_NAMES,
    GRANITE_MULTIPLIERS, HEAD_SIZE, QWEN_DENSE_LAYERS, QWEN_WINDOWS, QWEN3_NEXT, missing_router_keys,
};
use crate::rules::{ExpertDivision, HeadRule, ModelClass, RankNames, Renaming};

const USUAL: ModelClass = ModelClass::PLAIN;

const ROUTER: (&str, &str) = (".mlp.gate.", ".mlp.experts.gate.");
const SHARED_EXPERT: &str = ".mlp.experts._shared_experts._layer.";

const fn rank_names(renaming: Renaming) -> Option<RankNames> {
    Some(RankNames { renaming, attention: "self_attn.attn" })
}

const DEEPSEEK: ModelClass = ModelClass {
    rank_names: Some(RankNames {
        renaming: &[
            ROUTER,
            (".mlp.shared_experts.", SHARED_EXPERT),
            (".self_attn.q_", ".self_attn.mla_attn.q_"),
            (".self_attn.o_proj", ".self_attn.mla_attn.o_proj"),
        ],
        attention: "self_attn.mla_attn.mla_attn",
    }),
    head: HeadRule::AlwaysUntied,
    reads_settings: &[EPSILON, DEEPSEEK_SETTINGS],
    needed_keys: |model| missing_router_keys(model, Misreads),
    reads_kv_scales: &[],
    stack_problem: |_, _| Some((Refused, "its DeepSeek loader takes experts only one by one")),
    also_quantizes: &[Role::Embedding],
    holds_expert_copies: true,
    ..USUAL
};

const GEMMA3: ModelClass = ModelClass {
    reads_settings: &[EPSILON, HEAD_SIZE, ATTENTION_BIAS, GEMMA_SETTINGS, GEMMA3_LAYERS, &["hidden_activation"]],
    needs_bf16: true,
    ..USUAL
};

pub(super) const CLASSES: &[ModelClass] = &[
    // It runs this class and the next through transformers' own code.
    ModelClass {
        name: "LlamaForCausalLM",
        reads_settings: &[EPSILON, HEAD_SIZE, ATTENTION_BIAS, &["mlp_bias", "hidden_act"]],
        ..USUAL
    },
    ModelClass {
        name: "Qwen2ForCausalLM",
        reads_settings: &[EPSILON, HEAD_SIZE, QWEN_WINDOWS, &["hidden_act"]],
        ..USUAL
    },
    ModelClass {
        name: "Qwen3ForCausalLM",
        reads_settings: &[EPSILON, HEAD_SIZE, ATTENTION_BIAS, QWEN_WINDOWS],
        ..USUAL
    },
    ModelClass {
        name: "Qwen3MoeForCausalLM",
        rank_names: rank_names(&[ROUTER]),
        reads_settings: &[EPSILON, HEAD_SIZE, ATTENTION_BIAS, QWEN_WINDOWS, QWEN_DENSE_LAYERS, &["norm_topk_prob"]],
        also_quantizes: &[Role::Router],
        needs_an_expert_per_rank: true,
        holds_expert_copies: true,
        ..USUAL
    },
    ModelClass {
        name: "Qwen3NextForCausalLM",
        rank_names: rank_names(&[
            ROUTER,
            (".mlp.shared_expert_gate.", ".mlp.shared_expert.expert_gate."),
            (".mlp.shared_expert.", SHARED_EXPERT),
        ]),
        head: HeadRule::AlwaysUntied,
        reads_settings: &[EPSILON, HEAD_SIZE, QWEN_DENSE_LAYERS, QWEN3_NEXT],
        // The first is one that SGLang reads too.
        reads_kv_scales: &[Projection, Attention, Kernel],
        needs_an_expert_per_rank: true,
        holds_expert_copies: true,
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
        ..USUAL
    },
    ModelClass {
        name: "GraniteMoeForCausalLM",
        rank_names: rank_names(&[(".router.layer.", ".gate.")]),
        reads_settings: &[EPSILON, GRANITE_MULTIPLIERS],
        ..USUAL
    },
    ModelClass { name: "DeepseekV3ForCausalLM", ..DEEPSEEK },
    ModelClass {
        name: "DeepseekV32ForCausalLM",
        rank_names: Some(RankNames {
            renaming: &[ROUTER, (".mlp.shared_experts.", SHARED_EXPERT)],
            attention: "self_attn",
        }),
        ..DEEPSEEK
    },
    ModelClass {
        name: "Gemma2ForCausalLM",
        head: HeadRule::RefusesHead("its Gemma 2 class has no place for an lm_head"),
        reads_settings: &[
            EPSILON,
            HEAD_SIZE,
            ATTENTION_BIAS,
            GEMMA_SETTINGS,
            &["layer_types", "attn_logit_softcapping"],
        ],
        needs_bf16: true,
        ..USUAL
    },
    ModelClass { name: "Gemma3ForCausalLM", ..GEMMA3 },
    ModelClass { name: "Gemma3ForConditionalGeneration", names_read: GEMMA3_MULTIMODAL_NAMES, ..GEMMA3 },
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
        ..USUAL
    },
];
