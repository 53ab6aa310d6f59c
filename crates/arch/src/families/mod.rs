//! Config parsers. Defaults are those of transformers' config classes.

mod deepseek;
mod gemma;
mod qwen;

use serde_json::Value;

use crate::{Architecture, Attention, Config, Error, Experts, Family, contradictions};

const MAX_LAYERS: usize = 4096;
const MAX_EXPERTS_IN_MODEL: usize = 1 << 20;

/// Each family's `model_type`, and the class that engines load it with.
const FAMILIES: [(Family, &str, &str); 14] = [
    (Family::Llama, "llama", "LlamaForCausalLM"),
    (Family::Qwen2, "qwen2", "Qwen2ForCausalLM"),
    (Family::Qwen3, "qwen3", "Qwen3ForCausalLM"),
    (Family::Qwen3Moe, "qwen3_moe", "Qwen3MoeForCausalLM"),
    (Family::Qwen3Next, "qwen3_next", "Qwen3NextForCausalLM"),
    (Family::Mixtral, "mixtral", "MixtralForCausalLM"),
    (Family::GraniteMoe, "granitemoe", "GraniteMoeForCausalLM"),
    (Family::DeepSeekV3, "deepseek_v3", "DeepseekV3ForCausalLM"),
    (Family::DeepSeekV32, "deepseek_v32", "DeepseekV32ForCausalLM"),
    (Family::KimiK2, "kimi_k2", "DeepseekV3ForCausalLM"),
    (Family::Gemma2, "gemma2", "Gemma2ForCausalLM"),
    (Family::Gemma3, "gemma3_text", "Gemma3ForCausalLM"),
    (Family::Gemma3Multimodal, "gemma3", "Gemma3ForConditionalGeneration"),
    (Family::GptOss, "gpt_oss", "GptOssForCausalLM"),
];

impl Family {
    /// The config's `model_type`.
    pub fn name(self) -> &'static str {
        FAMILIES.iter().find(|(family, ..)| *family == self).expect("every family is listed").1
    }

    /// Another class on a known `model_type`, such as a classifier, has other tensors and another loader.
    fn of(config: Config) -> Option<Self> {
        let class = config.get("architectures").and_then(|list| list.get(0)).and_then(Value::as_str);
        let (family, _, own_class) = FAMILIES.iter().find(|(_, name, _)| config.text("model_type") == Some(name))?;
        class.is_none_or(|class| class == *own_class).then_some(*family)
    }
}

impl Architecture {
    /// `None` if the config is of no known family.
    pub fn from_config(config: Config) -> Result<Option<Self>, Error> {
        contradictions::check(config)?;
        let Some(family) = Family::of(config) else { return Ok(None) };
        let architecture = match family {
            Family::Llama => Self { mlp_bias: config.flag_or("mlp_bias", false)?, ..dense(family, config, None)? },
            Family::Mixtral | Family::GraniteMoe | Family::GptOss => all_experts(family, config)?,
            Family::Qwen2 | Family::Qwen3 | Family::Qwen3Moe | Family::Qwen3Next => qwen::parse(family, config)?,
            Family::DeepSeekV3 | Family::DeepSeekV32 | Family::KimiK2 => deepseek::parse(family, config)?,
            Family::Gemma2 | Family::Gemma3 | Family::Gemma3Multimodal => gemma::parse(family, config)?,
        };
        let experts = architecture.experts.as_ref().map_or(0, |experts| experts.count);
        if experts * (architecture.layers + architecture.draft_layers) > MAX_EXPERTS_IN_MODEL {
            let problem = format!("times {experts} experts is over the limit of {MAX_EXPERTS_IN_MODEL}");
            return Err(Error::new("num_hidden_layers", problem));
        }
        Ok(Some(architecture))
    }
}

fn layer_count(key: &str, count: usize) -> Result<usize, Error> {
    if count > MAX_LAYERS {
        return Err(Error::new(key, format!("is {count}, over the limit of {MAX_LAYERS}")));
    }
    Ok(count)
}

/// Llama's attention and embeddings, with no feed-forward yet.
fn skeleton(family: Family, config: Config, default_head_size: Option<usize>) -> Result<Architecture, Error> {
    let (hidden, heads) = (config.size("hidden_size")?, config.size("num_attention_heads")?);
    let bias = config.flag_or("attention_bias", family == Family::GptOss)?;
    Ok(Architecture {
        family,
        hidden,
        vocab: config.size("vocab_size")?,
        layers: layer_count("num_hidden_layers", config.size("num_hidden_layers")?)?,
        draft_layers: 0,
        tied: config.flag_or("tie_word_embeddings", family.is_gemma())?,
        attention: Attention {
            heads,
            kv_heads: config.size_or("num_key_value_heads", heads)?,
            head_size: config.size_or("head_dim", default_head_size.unwrap_or(hidden / heads).max(1))?,
            input_bias: bias,
            output_bias: bias,
            qk_norm: false,
            latent: None,
        },
        delta_net: None,
        mlp_width: None,
        mlp_bias: false,
        experts: None,
        vision_tower: None,
    })
}

fn dense(family: Family, config: Config, default_head_size: Option<usize>) -> Result<Architecture, Error> {
    Ok(Architecture {
        mlp_width: Some(config.size("intermediate_size")?),
        ..skeleton(family, config, default_head_size)?
    })
}

fn all_experts(family: Family, config: Config) -> Result<Architecture, Error> {
    let base = skeleton(family, config, (family == Family::GptOss).then_some(64))?;
    let experts = Experts {
        layers: vec![true; base.layers],
        count: config.size_among(&["num_local_experts", "num_experts"])?,
        width: config.size("intermediate_size")?,
        shared_width: None,
    };
    Ok(Architecture { experts: Some(experts), ..base })
}

/// Adds experts, and reads the dense width only if a layer is left to use it.
fn with_experts(base: Architecture, config: Config, experts: Experts) -> Result<Architecture, Error> {
    let mlp_width = experts.layers.contains(&false).then(|| config.size("intermediate_size")).transpose()?;
    Ok(Architecture { mlp_width, experts: Some(experts), ..base })
}
