//! What a plan asks of the engines, so as to write what they read.

use narrowcast_arch::{ExpertStorage, Family, Role};
use narrowcast_codec::Format;
use narrowcast_weights::{KvScaleName, Model};
use serde_json::Value;

use crate::Engine;
use crate::outline::{Outline, Stacks};
use crate::rules::{HeadRule, ModelClass};
use crate::settings::needed_keys;

/// Whether some engine ignores the tie in this family, and so needs a head on disk.
pub fn needs_head_on_disk(family: Option<&Family>) -> bool {
    any_class(family, |class| class.head == HeadRule::AlwaysUntied)
}

/// Whether some engine stops at a head on disk in this family, even at a copy of the embedding.
pub fn refuses_head_on_disk(family: Option<&Family>) -> bool {
    any_class(family, |class| matches!(class.head, HeadRule::RefusesHead(_)))
}

/// Whether some engine has names for the modules of this family's towers that no list could cover one by one.
pub fn renames_tower(family: Option<&Family>) -> bool {
    any_class(family, |class| class.renames_tower)
}

fn any_class(family: Option<&Family>, is_such: fn(&ModelClass) -> bool) -> bool {
    Engine::ALL.iter().any(|engine| is_such(engine.class(family)))
}

/// The name under which to write KV-cache scales for an engine. Without one, the name suits both servers.
pub fn kv_scale_name(engine: Option<Engine>, family: Option<&Family>) -> KvScaleName {
    // vLLM takes every name that SGLang does.
    let class = engine.unwrap_or(Engine::Sglang).class(family);
    class.reads_kv_scales.first().copied().unwrap_or(KvScaleName::Attention)
}

/// Whether SGLang's loader and its router both follow `--init-expert-location` in this family.
pub fn obeys_placement(family: Option<&Family>) -> bool {
    Engine::Sglang.class(family).obeys_placement
}

/// The keys that `config.json` lacks, each with the first engine that needs it.
pub fn keys_to_add(model: &Model) -> Vec<(&'static str, Value, Engine)> {
    let mut keys: Vec<(&str, Value, Engine)> = Vec::new();
    for engine in Engine::ALL {
        for needed in needed_keys(model, engine) {
            if keys.iter().all(|(key, ..)| *key != needed.key) {
                keys.push((needed.key, needed.value, engine));
            }
        }
    }
    keys
}

/// Whether vLLM builds this model's head as the config says, and with an empty name, which no plain entry of a list matches.
pub fn has_nameless_head(model: &Model) -> bool {
    model.config().class().is_some_and(|class| crate::vllm::NAMELESS_HEADS.contains(&class))
}

/// Why a layer of this role must not have this format, if it must not. `needs_compressed_tensors` says that the output
/// has a format that no other convention declares.
pub fn reason_to_leave_unquantized(
    family: Option<&Family>,
    role: Role,
    format: Format,
    needs_compressed_tensors: bool,
) -> Option<&'static str> {
    let is_undecodable = |engine: &Engine| (engine.loader().config_reading().fails_after_loading)(role, format);
    if family.is_some_and(|family| family.native_mxfp4_ignore_list.is_some()) && !role.is_routed() {
        Some("left unquantized: engines take only gpt-oss's experts quantized")
    } else if role == Role::IndexerKey && format != Format::Fp8Block {
        Some("left unquantized: engines take the indexer's key projection only in FP8 blocks")
    } else if matches!(role, Role::Query | Role::Key | Role::Value)
        && any_class(family, |class| class.reorders_rotary_rows)
    {
        Some(
            "left unquantized: engines reorder this family's queries and keys at load, and not always with their scales",
        )
    } else if role == Role::GroupedOutput && format != Format::Fp8Block {
        Some("left unquantized: engines multiply by wo_a group by group, which they can only in FP8 blocks")
    } else if role == Role::GroupedOutput && needs_compressed_tensors {
        Some("left unquantized: engines find the scales of wo_a only under quant_method fp8")
    } else if Engine::ALL.iter().any(is_undecodable) {
        Some(match format {
            Format::Mxfp4 => "left unquantized: engines decode kv_b_proj at load, and SGLang cannot from MXFP4",
            _ => "left unquantized: engines decode kv_b_proj at load, and SGLang cannot from NVFP4 or INT4",
        })
    } else {
        None
    }
}

impl Stacks {
    /// As an engine wants them. `None` for a family whose experts are always stacked.
    pub fn for_engine(engine: Engine, outline: &Outline) -> Option<Self> {
        let family = outline.model.family?;
        let is_published_transposed =
            family.expert_storage == ExpertStorage::StackedUnlessAnyIsQuantized { are_transposed: true };
        let stacks = Self {
            are_transposed: is_published_transposed && outline.has_unquantized_experts(),
            as_w13: engine.class(Some(family)).wants_w13,
            bare_scales: engine.server().is_some_and(|server| server.wants_bare_stack_scales()),
        };
        (family.expert_storage != ExpertStorage::StackedAndTransposed).then_some(stacks)
    }
}
