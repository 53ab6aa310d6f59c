//! Asks a running vLLM or SGLang server what it predicts after each token of a text.
//!
//! `protocol` has each engine's JSON, and `endpoint` carries it over HTTP.

mod endpoint;
mod protocol;

use std::path::Path;

use narrowcast_checkpoint::Stop;
use narrowcast_engines::Engine;
use narrowcast_fidelity::{Stage, TopLogprobs};

use self::endpoint::Endpoint;
use self::protocol::{ModelList, Prediction, SglangReply, VllmReply};
use super::VerifyOptions;
use crate::Error;

/// The most that vLLM gives unless it is started with a higher `--max-logprobs`.
const DEFAULT_TOP_LOGPROBS: usize = 20;
/// With fewer, the error of the other tokens cannot be estimated.
const FEWEST_TOP_LOGPROBS: usize = 5;
/// The most log-probabilities of a run. They take about 200 MB.
const MAX_LOGPROBS: usize = 1 << 24;
/// A generous size for one in JSON.
const REPLY_BYTES_PER_LOGPROB: usize = 512;
/// Probabilities that add up to more than this are not probabilities, even in BF16.
const LARGEST_MASS: f32 = 1.05;

pub(crate) struct Server {
    endpoint: Endpoint,
    engine: Engine,
    /// The name under which it serves the model.
    pub model: String,
    top_logprobs: usize,
}

/// Python's `pathlib` drops the second slash.
pub(super) fn server_url(candidate: &Path) -> Option<String> {
    let (scheme, rest) = candidate.to_str()?.split_once(":/")?;
    let is_server = ["http", "https"].contains(&scheme) && !candidate.exists();
    is_server.then(|| format!("{scheme}://{}", rest.trim_matches('/').trim_end_matches("/v1")))
}

impl Server {
    /// Learns which engine it is, and which model it serves.
    pub fn connect(url: String, options: &VerifyOptions) -> Result<Self, Error> {
        let top_logprobs = options.top_logprobs.unwrap_or(DEFAULT_TOP_LOGPROBS);
        if top_logprobs < FEWEST_TOP_LOGPROBS {
            return Err(Error::options(format!(
                "--top-logprobs {top_logprobs} is under {FEWEST_TOP_LOGPROBS}. Raise it"
            )));
        }
        let endpoint = Endpoint::new(url)?;
        let ModelList { data: mut models } = endpoint.get("/v1/models")?;
        let names = Vec::from_iter(models.iter().map(|model| model.id.as_str())).join(", ");
        models.retain(|model| options.served_model.as_ref().is_none_or(|name| *name == model.id));
        // One model may be served under several names.
        models.dedup_by(|next, first| next.root.is_some() && next.root == first.root);
        let [model] = &models[..] else {
            return Err(Error::options(format!("{} serves {names:?}. Name one with --served-model", endpoint.url)));
        };
        let engine = options.engine.or_else(|| model.owned_by.parse().ok()).filter(|engine| engine.is_server());
        let Some(engine) = engine else {
            return Err(Error::options(format!(
                "{} does not say what it is. Pass --engine vllm or sglang",
                endpoint.url
            )));
        };
        Ok(Self { endpoint, engine, model: model.id.clone(), top_logprobs })
    }

    /// What the predictions for so many tokens take of the memory, with the source's logits of the same tokens.
    pub fn resident_bytes(&self, tokens: usize, vocab: usize) -> usize {
        tokens * self.top_logprobs.min(vocab) * (size_of::<(u32, f32)>() + size_of::<f32>())
    }

    /// One request for each sequence, in turn, so that no other of them shares its batch.
    pub fn predict(
        &self,
        sequences: &[&Vec<u32>],
        vocab: usize,
        stop: &Stop,
        progress: &dyn Fn(Stage),
    ) -> Result<Vec<TopLogprobs>, Error> {
        let count = self.top_logprobs.min(vocab);
        if sequences.iter().map(|ids| ids.len()).sum::<usize>().saturating_mul(count) > MAX_LOGPROBS {
            let problem = format!("that is over {MAX_LOGPROBS} log-probabilities. Lower --top-logprobs or --sequences");
            return Err(Error::options(problem));
        }
        let mut predictions = Vec::new();
        for (number, ids) in sequences.iter().enumerate() {
            stop.check()?;
            progress(Stage::new("server", number as u64, sequences.len() as u64));
            let fault = |problem: &str| self.endpoint.refusal(&format!("for sequence {number}, {problem}"));
            let rows = self.ask(ids, count)?;
            if rows.len() != ids.len() {
                return Err(fault(&format!("predicts after {} of {} tokens. Check --engine", rows.len(), ids.len())));
            }
            for row in rows {
                predictions.push(checked(row, count, vocab).map_err(fault)?);
            }
        }
        Ok(predictions)
    }

    fn ask(&self, ids: &[u32], count: usize) -> Result<Vec<Prediction>, Error> {
        // An engine gives the distribution before each token of a prompt, so one more token yields the last.
        let prompt = [ids, &ids[ids.len() - 1..]].concat();
        let limit = REPLY_BYTES_PER_LOGPROB * prompt.len() * (count + 1);
        if self.engine == Engine::Sglang {
            let request = SglangReply::request(&prompt, count);
            Ok(self.endpoint.post::<SglangReply>(SglangReply::PATH, &request, limit)?.predictions())
        } else {
            let request = VllmReply::request(&self.model, &prompt, count);
            Ok(self.endpoint.post::<VllmReply>(VllmReply::PATH, &request, limit)?.predictions(&prompt))
        }
    }
}

/// Keeps the `count` likeliest tokens. vLLM lists the text's own next token too, however unlikely it is.
fn checked(
    Prediction { mut listed, next }: Prediction,
    count: usize,
    vocab: usize,
) -> Result<TopLogprobs, &'static str> {
    let Some(next) = next.filter(|_| listed.len() >= count) else {
        return Err("gives fewer log-probabilities than were asked for. Lower --top-logprobs");
    };
    if listed.iter().any(|&(id, _)| id as usize >= vocab) {
        return Err("predicts a token that the source does not have. Compare a model with its own source");
    }
    // A NaN comes first, and so fails the verification.
    listed.sort_by(|left, right| right.1.total_cmp(&left.1).then(left.0.cmp(&right.0)));
    listed.truncate(count);
    listed.shrink_to_fit();
    if listed.iter().map(|(_, logprob)| logprob.exp()).sum::<f32>() > LARGEST_MASS {
        return Err("gives values that are no log-probabilities. Start it without --logprobs-mode");
    }
    Ok(TopLogprobs { top: listed, next })
}
