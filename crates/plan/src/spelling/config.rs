//! The output's `config.json`.

use std::collections::HashSet;

use narrowcast_arch::{Family, Role};
use narrowcast_codec::{FP8_BLOCK, Format, ScaleRule};
use narrowcast_weights::Model;
use serde_json::{Map, Value, json};

use super::{Spelling, aliases, compressed_tensors};
use crate::profile::Profile;
use crate::{Action, Notes};

const KEY: &str = "quantization_config";

impl Spelling {
    /// The source's config, with its own account of quantization replaced by ours.
    pub(crate) fn config(
        self,
        model: &Model,
        profile: &Profile,
        actions: &[Action],
        notes: &mut Notes,
    ) -> Map<String, Value> {
        let mut config = model.checkpoint.config.clone();
        for stale in [KEY, "compression_config"] {
            config.shift_remove(stale);
            config.get_mut("text_config").and_then(Value::as_object_mut).and_then(|text| text.shift_remove(stale));
        }
        if let Some((key, value)) = key_that_sglang_needs(model).filter(|(key, value)| config.get(*key) != Some(value))
        {
            notes
                .warnings
                .push(format!("config.json gains `{key}: {value}`, which transformers does not save and SGLang needs"));
            config.insert(key.into(), value);
        }

        let kept = || kept_modules(model, profile, actions);
        let section = match self {
            Self::Plain => return config,
            Self::Fp8 | Self::SglangMxfp4Experts => self.native(kept(), has_power_of_two_scales(model, actions)),
            Self::CompressedTensors => {
                let kv_scales = model.weights.iter().any(|weight| weight.spec.role == Role::KvScale);
                compressed_tensors::section(profile, kept(), kv_scales)
            }
            Self::GptOss => gpt_oss(profile),
        };
        config.insert(KEY.into(), section);
        config
    }

    fn native(self, kept: Vec<String>, power_of_two: bool) -> Value {
        let mut section = json!({
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "fmt": "e4m3",
            "weight_block_size": [FP8_BLOCK, FP8_BLOCK],
        });
        if power_of_two {
            section["scale_fmt"] = "ue8m0".into();
        }
        if self == Self::SglangMxfp4Experts {
            section["routed_experts_quant_method"] = "mxfp4".into();
        }
        section["modules_to_not_convert"] = kept.into();
        section
    }
}

pub(crate) fn key_that_sglang_needs(model: &Model) -> Option<(&'static str, Value)> {
    let (known, config) = (model.architecture.as_ref()?, model.config());
    match known.family {
        Family::Gemma2 if config.get("hidden_act").is_none() => {
            Some(("hidden_act", config.text("hidden_activation").unwrap_or("gelu_pytorch_tanh").into()))
        }
        Family::Qwen3Next => Some(("full_attention_interval", known.delta_net.as_ref()?.interval()?.into())),
        _ => None,
    }
}

fn gpt_oss(profile: &Profile) -> Value {
    let published = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"];
    let kept_experts = profile.routed().filter(|linear| linear.format.is_none() && linear.role == Role::ExpertDown);
    let kept: Vec<_> =
        published.into_iter().chain(kept_experts.filter_map(|linear| experts_module(linear.module))).collect();
    json!({"modules_to_not_convert": kept, "quant_method": "mxfp4"})
}

fn has_power_of_two_scales(model: &Model, actions: &[Action]) -> bool {
    actions.iter().all(|action| match action {
        Action::Encode(Format::Fp8Block, rule) => *rule == ScaleRule::PowerOfTwo,
        Action::CopyCodes(Format::Fp8Block) => model.power_of_two_scales,
        _ => true,
    })
}

/// `model.layers.3.mlp.experts`, for any module of those experts.
pub(crate) fn experts_module(module: &str) -> Option<&str> {
    module.find(".experts.").map(|start| &module[..start + ".experts".len()])
}

/// Every unquantized linear layer by its full name: vLLM's native path matches nothing less.
fn kept_modules(model: &Model, profile: &Profile, actions: &[Action]) -> Vec<String> {
    // Listed even when tied: any list turns off transformers' own exemption of the head.
    let mut kept = vec!["lm_head".to_owned()];
    for (weight, action) in model.weights.iter().zip(actions) {
        let spec = &weight.spec;
        let is_linear = spec.shape.len() == 2 && spec.name.ends_with(".weight") && spec.role != Role::Embedding;
        if is_linear && action.format().is_none() {
            for name in aliases::names(profile, spec.module(), spec.role, spec.site) {
                // transformers holds a layer's experts in one module.
                kept.extend(experts_module(&name).filter(|_| spec.site.expert == Some(0)).map(str::to_owned));
                // A class normally finds a fused layer by its parts. vLLM's DeepSeek draft class does not, and
                // SGLang's classes are not all told of latent attention's.
                if spec.site.draft || spec.role == Role::QueryLatent || model.architecture.is_none() {
                    kept.extend(aliases::fused_names(&name, spec.role));
                }
                kept.push(name);
            }
        }
    }
    let mut seen = HashSet::new();
    kept.retain(|name| seen.insert(name.clone()));
    kept
}
