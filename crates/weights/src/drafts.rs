//! Draft models for speculative decoding, such as EAGLE's. Engines build them with classes of their own, which give
//! some layers no scales: vLLM casts a quantized `fc` to FP8 as it is.

use narrowcast_arch::Config;
use narrowcast_checkpoint::{Checkpoint, Tensor};

use crate::Error;

const CONFIG_KEYS: [&str; 3] = ["draft_vocab_size", "speculators_config", "eagle_config"];
const CLASS_WORDS: [&str; 3] = ["Eagle3", "Speculator", "DraftModel"];

pub(crate) fn refuse(checkpoint: &Checkpoint) -> Result<(), Error> {
    let config = &checkpoint.config;
    let class = Config(config).class().unwrap_or_default();
    // This matrix joins several hidden states of the target model into one.
    let joins_states = |tensor: &Tensor| {
        let is_wide =
            matches!(tensor.shape[..], [rows, columns] if columns > rows && columns.checked_rem(rows) == Some(0));
        is_wide && config.get("hidden_size").is_some_and(|size| *size == tensor.shape[0])
    };
    let is_draft = CONFIG_KEYS.iter().any(|key| config.get(*key).is_some_and(|value| !value.is_null()))
        || CLASS_WORDS.iter().any(|word| class.contains(word))
        || ["fc.weight", "model.fc.weight"].iter().any(|name| checkpoint.find(name).is_some_and(joins_states));
    if is_draft {
        let problem = "describes a draft model for speculative decoding, which engines misread once it is quantized. \
                       Convert its target model, and serve this draft beside that as it is";
        return Err(Error::config(checkpoint, problem));
    }
    Ok(())
}
