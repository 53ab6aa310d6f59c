//! The user's token. A job can outlive one, so a saved token is read for each request, and refreshed as it expires.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use ini::Ini;
use narrowcast_checkpoint::folder_of;
use serde::Deserialize;
use tempfile::NamedTempFile;

use crate::{UNPOISONED, lock};

/// Beside the token's file, `hf auth login` keeps a section for each token in this one.
const STORED_TOKENS: &str = "stored_tokens";
/// How long before its end a token is refreshed, as in `huggingface_hub`.
const REFRESH_MARGIN: Duration = Duration::from_secs(24 * 3600);
/// The least time between two attempts to refresh.
const REFRESH_INTERVAL: Duration = Duration::from_secs(300);

#[derive(Clone)]
pub(crate) enum Token {
    None,
    Given(String),
    Saved { file: PathBuf, last_refresh: Arc<Mutex<Option<Instant>>> },
}

/// The Hub's answer to a refresh token.
#[derive(Deserialize)]
pub(crate) struct Grant {
    access_token: String,
    refresh_token: Option<String>,
    expires_in: Option<u64>,
}

impl Token {
    pub fn saved_in(file: PathBuf) -> Self {
        Self::Saved { file, last_refresh: Arc::default() }
    }

    /// `exchange` sends a refresh token to the Hub. If that fails, the old token serves for as long as it lasts.
    pub fn current(&self, exchange: impl FnOnce(&str) -> Option<Grant>) -> Option<String> {
        let (file, last_refresh) = match self {
            Self::None => return None,
            Self::Given(token) => return Some(token.clone()),
            Self::Saved { file, last_refresh } => (file, last_refresh),
        };
        let mut last_refresh = last_refresh.lock().expect(UNPOISONED);
        if last_refresh.is_none_or(|time| time.elapsed() > REFRESH_INTERVAL) && Expiring::find(file).is_some() {
            *last_refresh = Some(Instant::now());
            // The Hub takes a refresh token once, so runs take turns, and each looks again when its turn comes.
            let _lock = lock::take(&file.with_file_name(STORED_TOKENS).with_extension("lock"));
            if let Some(expiring) = Expiring::find(file) {
                expiring.refresh(file, exchange);
            }
        }
        read(file)
    }
}

fn read(file: &Path) -> Option<String> {
    Some(fs::read_to_string(file).ok()?.trim().to_owned()).filter(|token| !token.is_empty())
}

/// A saved token that is near its end, and can be refreshed.
struct Expiring {
    stored: Ini,
    section: String,
}

impl Expiring {
    fn find(file: &Path) -> Option<Self> {
        let token = read(file)?;
        let stored = Ini::load_from_file_noescape(file.with_file_name(STORED_TOKENS)).ok()?;
        let (section, fields) = stored.iter().find(|(_, fields)| fields.get("hf_token") == Some(&token))?;
        let expires_at = Duration::from_secs(fields.get("expires_at")?.parse().ok()?);
        let is_due = fields.contains_key("refresh_token") && expires_at <= now() + REFRESH_MARGIN;
        let section = section?.to_owned();
        is_due.then_some(Self { stored, section })
    }

    fn refresh(mut self, file: &Path, exchange: impl FnOnce(&str) -> Option<Grant>) -> Option<()> {
        // These come first: a refresh token must not be spent where its successor cannot be saved.
        let mut new_store = NamedTempFile::new_in(folder_of(file)).ok()?;
        let mut new_token = NamedTempFile::new_in(folder_of(file)).ok()?;
        let fields = self.stored.section_mut(Some(&self.section))?;
        let grant = exchange(fields.get("refresh_token")?)?;
        fields.insert("hf_token", &grant.access_token);
        if let Some(successor) = grant.refresh_token {
            fields.insert("refresh_token", successor);
        }
        fields.remove("expires_at");
        if let Some(seconds) = grant.expires_in {
            fields.insert("expires_at", now().as_secs().saturating_add(seconds).to_string());
        }
        self.stored.write_to_policy(&mut new_store, ini::EscapePolicy::Nothing).ok()?;
        new_token.write_all(grant.access_token.as_bytes()).ok()?;
        new_store.persist(file.with_file_name(STORED_TOKENS)).ok()?;
        new_token.persist(file).ok().map(drop)
    }
}

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
