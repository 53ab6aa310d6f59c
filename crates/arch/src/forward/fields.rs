//! Reads config values and remembers which, so that none that matters goes unread.

use std::cell::RefCell;
use std::collections::BTreeSet;

use serde_json::Value;

use crate::{Config, Error, STOP_MARK};

/// Keys that give shapes, which the tensors have been held against.
const SHAPE_KEYS: &str = "model_type architectures vocab_size hidden_size intermediate_size num_hidden_layers \
    num_attention_heads num_key_value_heads head_dim attention_bias mlp_bias tie_word_embeddings num_experts \
    num_local_experts n_routed_experts n_shared_experts moe_intermediate_size shared_expert_intermediate_size \
    decoder_sparse_step mlp_only_layers first_k_dense_replace moe_layer_freq mlp_layer_types q_lora_rank kv_lora_rank \
    qk_nope_head_dim qk_rope_head_dim qk_head_dim v_head_dim index_n_heads index_head_dim full_attention_interval \
    linear_num_key_heads linear_num_value_heads linear_key_head_dim linear_value_head_dim linear_conv_kernel_dim \
    num_nextn_predict_layers num_mtp_layers mtp_num_hidden_layers quantization_config compression_config";
/// Keys for training, generation or bookkeeping, and those that published configs carry to no effect.
const INERT_KEYS: &str = "auto_map dtype torch_dtype transformers_version use_cache cache_implementation \
    initializer_range pretraining_tp ep_size attention_dropout embd_pdrop resid_pdrop router_jitter_noise router_aux_loss_coef \
    aux_loss_alpha seq_aux output_router_logits output_attentions output_hidden_states return_dict \
    max_position_embeddings original_max_position_embeddings initial_context_length max_window_layers sliding_window_size attn_implementation \
    experts_implementation use_flash_attention use_flash_attention_2 use_flash_attn chunk_size_feed_forward \
    is_llama_config transformers.js_config transformers_weights num_labels classifier_dropout id2label label2id pruned_heads temperature top_k top_p \
    typical_p max_length min_length num_beams num_beam_groups num_return_sequences diversity_penalty length_penalty \
    repetition_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size";
/// A key with one of these among its words sets the forward pass in some model.
const FORWARD_PASS_WORDS: &str = "act activation alibi attention attn bias cap causal clamp clip eps epsilon expert experts gate \
    gating head layer layernorm layers logit logits moe mrope mscale multiplier norm parallel position qk qkv \
    residual rope rotary routed router routing scalar scale scaling scoring sink sinks sliding softcap softcapping \
    swiglu theta topk window";

pub(crate) struct Fields<'a> {
    config: Config<'a>,
    read: RefCell<BTreeSet<&'static str>>,
}

impl<'a> Fields<'a> {
    pub fn new(config: Config<'a>) -> Self {
        Self { config, read: RefCell::default() }
    }

    /// The config, with `key` counted as read.
    pub fn reading(&self, key: &'static str) -> Config<'a> {
        self.read.borrow_mut().insert(key);
        self.config
    }

    /// Counts keys as read, though they have no effect.
    pub fn ignore(&self, keys: &[&'static str]) {
        self.read.borrow_mut().extend(keys);
    }

    /// Whether the key is there, even as null.
    pub fn has(&self, key: &str) -> bool {
        self.config.0.contains_key(key)
    }

    pub fn get(&self, key: &'static str) -> Option<&'a Value> {
        self.reading(key).get(key)
    }

    pub fn size_or(&self, key: &'static str, default: usize) -> Result<usize, Error> {
        self.reading(key).size_or(key, default)
    }

    pub fn flag_or(&self, key: &'static str, default: bool) -> Result<bool, Error> {
        self.reading(key).flag_or(key, default)
    }

    /// Refuses false for a setting that transformers takes to be true whatever the config says, and that servers follow.
    pub fn require_true(&self, key: &'static str) -> Result<(), Error> {
        if self.flag_or(key, true)? {
            return Ok(());
        }
        Err(Error::unsupported(key, "is false, which transformers ignores in this family and the servers follow"))
    }

    pub fn positive(&self, key: &'static str) -> Result<Option<f64>, Error> {
        let read = |value: &Value| {
            let number = value.as_f64().filter(|&number| (number as f32).is_normal() && number > 0.0);
            number.ok_or_else(|| Error::new(key, format!("is {value}, not a positive number")))
        };
        self.get(key).map(read).transpose()
    }

    /// A number that zero switches off.
    pub fn nonzero(&self, key: &'static str) -> Result<Option<f64>, Error> {
        if self.get(key).and_then(Value::as_f64) == Some(0.0) { Ok(None) } else { self.positive(key) }
    }

    pub fn word(&self, key: &'static str, known: &[&str]) -> Result<Option<&'a str>, Error> {
        let read = |value: &'a Value| {
            let word = value.as_str().filter(|word| known.contains(word));
            word.ok_or_else(|| Error::unsupported(key, format!("is {value}, and only {} can be run", known.join(", "))))
        };
        self.get(key).map(read).transpose()
    }

    pub fn section(&self, key: &'static str) -> Result<Option<Self>, Error> {
        match self.get(key) {
            Some(Value::Object(section)) => Ok((!section.is_empty()).then(|| Self::new(Config(section)))),
            Some(value) => Err(Error::new(key, format!("is {value}, not an object"))),
            None => Ok(None),
        }
    }

    /// Refuses any key that is set and unread.
    pub fn finish(&self) -> Result<(), Error> {
        self.unread().first().map_or(Ok(()), |(key, value)| Err(unhandled(key, value)))
    }

    /// Refuses an unread key that looks as if it sets the forward pass, and gives the other unknown ones.
    pub fn leftovers(&self) -> Result<Vec<String>, Error> {
        let listed = |list: &str, word: &str| list.split(' ').any(|known| known == word);
        let mut unknown = Vec::new();
        for (key, value) in self.unread() {
            if listed(SHAPE_KEYS, key) || listed(INERT_KEYS, key) || key.starts_with('_') || key.ends_with("_token_id")
            {
                continue;
            }
            if value.as_str().is_some_and(|text| text.starts_with(STOP_MARK)) {
                continue;
            }
            if key.split('_').any(|word| listed(FORWARD_PASS_WORDS, word)) {
                return Err(unhandled(key, value));
            }
            unknown.push(key.clone());
        }
        Ok(unknown)
    }

    /// Null and false switch nothing on.
    fn unread(&self) -> Vec<(&'a String, &'a Value)> {
        let is_set = |key: &str, value: &Value| !value.is_null() && (*value != false || key == "is_causal");
        let is_unread = |key: &str| !self.read.borrow().contains(key);
        self.config.0.iter().filter(|(key, value)| is_set(key, value) && is_unread(key)).collect()
    }
}

fn unhandled(key: &str, value: &Value) -> Error {
    Error::unsupported(key, format!("is {value}, which would change the model in a way that cannot be run here"))
}
