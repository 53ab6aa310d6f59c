//! GLM-5, 5.1 and 5.2: DeepSeek-V3.2 with an indexer whose pairs are interleaved, and which 5.2 shares among layers.

use super::deepseek_v3::{self, LatentDefaults};
use super::{common, deepseek_v32};
use crate::architecture::Architecture;
use crate::config::{Config, Error};
use crate::family::{Family, TokenizerChoice};
use crate::forward::fields::Fields;
use crate::forward::rules::ForwardRules;
use crate::forward::settings::ForwardSettings;
use crate::layer::mixer::{LatentAttention, Mixer, Sharing};

pub(super) const FAMILY: Family = Family {
    model_type: "glm_moe_dsa",
    class: "GlmMoeDsaForCausalLM",
    read_architecture: architecture,
    forward: ForwardRules {
        norm_epsilon: ("rms_norm_eps", 1e-5),
        routing: |fields, chosen| deepseek_v3::routing(fields, chosen, [1, 1], 2.5),
        adjust,
        ..deepseek_v32::FAMILY.forward
    },
    default_positions: 202_752,
    tokenizer: TokenizerChoice::Named(None),
    ..deepseek_v3::FAMILY
};

const LATENT_DEFAULTS: LatentDefaults = LatentDefaults { query_rank: 2048, plain_size: 192, value_size: 256 };
const TYPES: &str = "indexer_types";
const PATTERN: &str = "index_topk_pattern";
const PERIOD: &str = "index_topk_freq";
const OFFSET: &str = "index_skip_topk_offset";

fn architecture(config: Config) -> Result<Architecture, Error> {
    let attention = deepseek_v3::latent_attention(config, LATENT_DEFAULTS)?;
    let with_indexer = LatentAttention { indexer: Some(deepseek_v32::indexer(config, 32)?), ..attention };
    let leaving = LatentAttention { sharing: Some(Sharing::Leaves(0)), ..with_indexer };
    let taking = LatentAttention { sharing: Some(Sharing::Takes(0)), ..attention };
    let shares = layers_that_share(config)?;
    if shares[0] {
        return Err(Error::new(TYPES, "makes the first layer share an indexer, and there is none before it"));
    }
    // A draft layer always has its own.
    let takes = |index: usize| shares.get(index) == Some(&true);
    let mixer = |index| match (takes(index), takes(index + 1)) {
        (true, _) => Mixer::Latent(taking),
        (false, true) => Mixer::Latent(leaving),
        (false, false) => Mixer::Latent(with_indexer),
    };
    deepseek_v3::decoder(config, deepseek_v3::DENSE_LAYERS, mixer)
}

/// For each layer, whether it lacks an indexer of its own. A config has three ways to say so, of which the first counts.
fn layers_that_share(config: Config) -> Result<Vec<bool>, Error> {
    let layers = common::layer_count(config)?;
    if let Some(listed) = config.per_layer(TYPES, layers, "shared", "full")? {
        return Ok(listed);
    }
    if let Some(pattern) = config.get(PATTERN) {
        let is_whole = |letters: &&str| letters.len() == layers && letters.chars().all(|letter| "FS".contains(letter));
        let letters = pattern.as_str().filter(is_whole);
        let letters = letters.ok_or_else(|| Error::new(PATTERN, "is not an F or an S for each layer"))?;
        return Ok(letters.chars().map(|letter| letter == 'S').collect());
    }
    let period = config.size_or(PERIOD, 1)?;
    let offset = config.count(OFFSET)?.unwrap_or(2);
    Ok((0..layers).map(|index| !(index + 1).saturating_sub(offset).is_multiple_of(period)).collect())
}

fn adjust(settings: &mut ForwardSettings, _: &Architecture, fields: &Fields) -> Result<(), Error> {
    fields.ignore(&[TYPES, PATTERN, PERIOD, OFFSET, "index_share_for_mtp_iteration"]);
    // The router runs in f32 here in any case.
    fields.word("moe_router_dtype", &["float32"])?;
    settings.is_indexer_interleaved = true;
    fields.require_true("indexer_rope_interleave")
}
