//! The environment variables that `huggingface_hub` reads.

use std::env;
use std::path::PathBuf;
use std::time::Duration;

/// How to reach the Hub, and where to keep its files.
#[derive(Clone)]
pub struct HubSettings {
    pub(crate) endpoint: String,
    pub(crate) token: Option<String>,
    pub(crate) timeout: Duration,
    /// The standard cache.
    pub cache: PathBuf,
    /// Whether only the cache may be used.
    pub offline: bool,
}

impl HubSettings {
    /// Reads the `HF_*` variables.
    pub fn from_env() -> Self {
        let home = path("HF_HOME")
            .unwrap_or_else(|| path("XDG_CACHE_HOME").unwrap_or(user_home().join(".cache")).join("huggingface"));
        let saved_token = || std::fs::read_to_string(path("HF_TOKEN_PATH").unwrap_or(home.join("token"))).ok();
        let token = text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN")).or_else(saved_token);
        let seconds = text("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse::<u32>().ok());
        Self {
            endpoint: text("HF_ENDPOINT")
                .as_deref()
                .unwrap_or("https://huggingface.co")
                .trim_end_matches('/')
                .to_owned(),
            token: token
                .map(|token| token.trim().to_owned())
                .filter(|token| !token.is_empty() && !flag("HF_HUB_DISABLE_IMPLICIT_TOKEN")),
            timeout: Duration::from_secs(seconds.unwrap_or(30).max(1).into()),
            cache: path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")).unwrap_or(home.join("hub")),
            offline: flag("HF_HUB_OFFLINE") || flag("TRANSFORMERS_OFFLINE"),
        }
    }
}

fn text(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn flag(name: &str) -> bool {
    text(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}

fn path(name: &str) -> Option<PathBuf> {
    text(name)
        .map(|value| value.strip_prefix("~/").map_or_else(|| PathBuf::from(&value), |rest| user_home().join(rest)))
}

fn user_home() -> PathBuf {
    env::home_dir().unwrap_or_default()
}
