//! JSON over HTTP, to one address and nowhere else.

use std::io::{BufReader, Read};
use std::time::Duration;

use narrowcast_hub::http_agent;
use serde::de::DeserializeOwned;
use serde_json::Value;
use ureq::http::{Response, Uri};
use ureq::{Agent, Body, RequestBuilder};

use crate::{Error, ErrorKind};

/// A generous size for a list of models, and for what surrounds the content of any other reply.
const REPLY_BYTES: usize = 1 << 20;
/// How much of a refusal a message quotes.
const QUOTED_BYTES: u64 = 500;
/// A busy server may queue a long prompt for minutes.
const TIMEOUT: Duration = Duration::from_secs(600);
/// A key of its own, so that none that is meant for another service goes to this one.
const KEY_VARIABLE: &str = "NARROWCAST_API_KEY";

pub(super) struct Endpoint {
    /// Without `/v1` at its end.
    pub url: String,
    agent: Agent,
    key: Option<String>,
}

impl Endpoint {
    pub fn new(url: String) -> Result<Self, Error> {
        // The message leaves the address out, since it may hold a password.
        let is_plain =
            |uri: &Uri| uri.query().is_none() && uri.authority().is_some_and(|host| !host.as_str().contains('@'));
        let Some(uri) = url.parse::<Uri>().ok().filter(is_plain) else {
            let problem = format!("give the server as http://HOST:PORT, and any key in the variable {KEY_VARIABLE}");
            return Err(Error::options(problem));
        };
        let agent = http_agent(uri.scheme_str().unwrap_or_default(), TIMEOUT).map_err(Error::options)?;
        Ok(Self { url, agent, key: std::env::var(KEY_VARIABLE).ok().filter(|key| !key.is_empty()) })
    }

    pub fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, Error> {
        self.read(path, self.with_key(self.agent.get(format!("{}{path}", self.url))).call(), REPLY_BYTES)
    }

    /// `limit` is the most bytes that the content of the reply takes.
    pub fn post<T: DeserializeOwned>(&self, path: &str, body: &Value, limit: usize) -> Result<T, Error> {
        let request = self.with_key(self.agent.post(format!("{}{path}", self.url)));
        self.read(path, request.content_type("application/json").send(body.to_string()), REPLY_BYTES + limit)
    }

    fn with_key<B>(&self, request: RequestBuilder<B>) -> RequestBuilder<B> {
        match &self.key {
            Some(key) => request.header("Authorization", format!("Bearer {key}")),
            None => request,
        }
    }

    fn read<T: DeserializeOwned>(
        &self,
        path: &str,
        answer: Result<Response<Body>, ureq::Error>,
        limit: usize,
    ) -> Result<T, Error> {
        let outage =
            |problem: String| Error::outage(format!("{}{path}: {problem}. Check that the server is running", self.url));
        let answer = answer.map_err(|error| outage(error.to_string()))?;
        let status = answer.status();
        let body = answer.into_body().into_reader();
        if status.is_success() {
            return serde_json::from_reader(BufReader::new(body.take(limit as u64))).map_err(|error| {
                if error.is_io() {
                    outage(error.to_string())
                } else {
                    self.refusal(&format!("answers {path} with other JSON than the engine's: {error}. Check --engine"))
                }
            });
        }
        let mut quoted = Vec::new();
        body.take(QUOTED_BYTES).read_to_end(&mut quoted).ok();
        let problem = format!("{status} {:?}", String::from_utf8_lossy(&quoted));
        let advice = match status.as_u16() {
            408 | 429 | 500.. => return Err(outage(problem)),
            401 | 403 => format!("Set {KEY_VARIABLE} to its key"),
            400 | 422 => "Lower --top-logprobs or --length, if it asks for that".to_owned(),
            _ => "Check the address and --engine".to_owned(),
        };
        Err(self.refusal(&format!("answers {path} with {problem}. {advice}")))
    }

    pub fn refusal(&self, problem: &str) -> Error {
        Error::new(ErrorKind::Download, format!("{}: {problem}", self.url))
    }
}
