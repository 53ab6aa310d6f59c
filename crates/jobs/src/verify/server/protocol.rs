//! How each engine is asked for the log-probabilities of a prompt, and how it answers.
//!
//! Both give null for the first token, which nothing predicts. A value that is not finite arrives as null too.

use std::collections::HashMap;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

/// The reply to `/v1/models`, in both engines.
#[derive(Deserialize)]
pub(super) struct ModelList {
    pub data: Vec<ServedModel>,
}

#[derive(Deserialize)]
pub(super) struct ServedModel {
    pub id: String,
    /// The engine's name.
    #[serde(default)]
    pub owned_by: String,
    /// The checkpoint or the adapter.
    pub root: Option<String>,
}

/// What a reply says of one position.
pub(super) struct Prediction {
    pub listed: Vec<(u32, f32)>,
    /// Of the prompt's own token there.
    pub next: Option<f32>,
}

/// vLLM's `CompletionResponse`.
#[derive(Deserialize)]
pub(super) struct VllmReply {
    choices: [VllmChoice; 1],
}

#[derive(Deserialize)]
struct VllmChoice {
    prompt_logprobs: Vec<Option<HashMap<u32, VllmLogprob>>>,
}

#[derive(Deserialize)]
struct VllmLogprob {
    logprob: Option<f32>,
}

impl VllmReply {
    pub const PATH: &str = "/v1/completions";

    pub fn request(model: &str, prompt: &[u32], count: usize) -> Value {
        json!({"model": model, "prompt": prompt, "max_tokens": 1, "prompt_logprobs": count})
    }

    pub fn predictions(self, prompt: &[u32]) -> Vec<Prediction> {
        let [choice] = self.choices;
        let value = |entry: &VllmLogprob| entry.logprob.unwrap_or(f32::NAN);
        let prediction = |(position, row): (usize, Option<HashMap<u32, VllmLogprob>>)| {
            let row = row.unwrap_or_default();
            let next = prompt.get(position).and_then(|id| row.get(id)).map(value);
            Prediction { listed: row.iter().map(|(&id, entry)| (id, value(entry))).collect(), next }
        };
        choice.prompt_logprobs.into_iter().enumerate().skip(1).map(prediction).collect()
    }
}

/// The reply to SGLang's `GenerateReqInput`.
#[derive(Deserialize)]
pub(super) struct SglangReply {
    meta_info: SglangLogprobs,
}

/// The log-probability, the token's id and its text.
type SglangLogprob = (Option<f32>, u32, IgnoredAny);

#[derive(Deserialize)]
struct SglangLogprobs {
    input_token_logprobs: Vec<SglangLogprob>,
    input_top_logprobs: Vec<Option<Vec<SglangLogprob>>>,
}

impl SglangReply {
    pub const PATH: &str = "/generate";

    pub fn request(prompt: &[u32], count: usize) -> Value {
        json!({
            "input_ids": prompt,
            "sampling_params": {"max_new_tokens": 1},
            "return_logprob": true,
            "logprob_start_len": 0,
            "top_logprobs_num": count,
        })
    }

    pub fn predictions(self) -> Vec<Prediction> {
        let SglangLogprobs { input_token_logprobs, input_top_logprobs } = self.meta_info;
        let entry = |(logprob, id, _): SglangLogprob| (id, logprob.unwrap_or(f32::NAN));
        let prediction = |(own, row): (SglangLogprob, Option<Vec<SglangLogprob>>)| Prediction {
            listed: row.into_iter().flatten().map(entry).collect(),
            next: Some(entry(own).1),
        };
        input_token_logprobs.into_iter().zip(input_top_logprobs).skip(1).map(prediction).collect()
    }
}
