//! The environment variables that `huggingface_hub` reads.

use std::env;
use std::path::{Path, PathBuf};
use std::time::Duration;

use narrowcast_checkpoint::Stop;

use crate::client::Client;
use crate::token::Token;

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_TIMEOUT_SECONDS: u32 = 30;

/// How to reach the Hub, and where to keep its files.
#[derive(Clone)]
pub struct HubSettings {
    pub(crate) endpoint: String,
    pub(crate) token: Token,
    pub(crate) timeout: Duration,
    /// The standard cache.
    pub cache: PathBuf,
    /// Whether only the cache may be used.
    pub offline: bool,
    /// Ends transfers and waits.
    pub stop: Stop,
}

impl HubSettings {
    /// Reads the `HF_*` variables.
    pub fn from_env() -> Self {
        let home = path("HF_HOME").unwrap_or_else(default_home);
        let endpoint = text("HF_ENDPOINT").unwrap_or_else(|| DEFAULT_ENDPOINT.to_owned());
        Self {
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            token: token(&home),
            timeout: timeout(),
            cache: path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")).unwrap_or(home.join("hub")),
            offline: flag("HF_HUB_OFFLINE") || flag("TRANSFORMERS_OFFLINE"),
            stop: Stop::default(),
        }
    }

    /// The token that a request would carry now.
    pub fn current_token(&self) -> Option<String> {
        Client::new(self).token()
    }
}

fn default_home() -> PathBuf {
    let user_cache = path("XDG_CACHE_HOME").unwrap_or(user_home().join(".cache"));
    user_cache.join("huggingface")
}

fn token(home: &Path) -> Token {
    if flag("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return Token::None;
    }
    let given = text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN"));
    match given.filter(|token| !token.trim().is_empty()) {
        Some(token) => Token::Given(token.trim().to_owned()),
        None => Token::saved_in(path("HF_TOKEN_PATH").unwrap_or(home.join("token"))),
    }
}

fn timeout() -> Duration {
    let requested = text("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|value| value.parse::<u32>().ok());
    let seconds = requested.unwrap_or(DEFAULT_TIMEOUT_SECONDS).max(1);
    Duration::from_secs(seconds.into())
}

pub(crate) fn text(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn flag(name: &str) -> bool {
    text(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}

fn path(name: &str) -> Option<PathBuf> {
    let value = text(name)?;
    match value.strip_prefix("~/") {
        Some(rest) => Some(user_home().join(rest)),
        None => Some(PathBuf::from(value)),
    }
}

fn user_home() -> PathBuf {
    env::home_dir().unwrap_or_default()
}
