//! HTTP requests, with retries for failures that may be temporary.

use std::ops::Range;
use std::thread::sleep;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC};
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use crate::{Error, HubSettings};

/// The characters that are percent-encoded in one segment of a URL's path.
pub(crate) const ESCAPED_IN_SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

const ATTEMPTS: u32 = 6;
/// The pause doubles after each failure.
const FIRST_PAUSE: Duration = Duration::from_millis(200);
/// A `Retry-After` header is honoured up to this long.
const LONGEST_REQUESTED_PAUSE: Duration = Duration::from_secs(300);

pub(crate) struct Client {
    agent: Agent,
    pub endpoint: String,
    token: Option<String>,
}

impl Client {
    pub fn new(settings: &HubSettings) -> Self {
        let config = Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .http_status_as_error(false)
            // The token follows a renamed repository, but not a redirect to a storage host.
            .redirect_auth_headers(ureq::config::RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(settings.timeout))
            .timeout_per_read(Some(settings.timeout))
            .user_agent(concat!("narrowcast/", env!("CARGO_PKG_VERSION")));
        Self { agent: config.build().into(), endpoint: settings.endpoint.clone(), token: settings.token.clone() }
    }

    /// One attempt, which ends in status 200, or 206 if the server honours `range`.
    pub fn get(&self, what: &str, url: &str, range: Option<Range<u64>>) -> Result<Response<Body>, Error> {
        let mut request = self.agent.get(url);
        if let Some(token) = &self.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        if let Some(range) = range {
            request = request.header("Range", format!("bytes={}-{}", range.start, range.end - 1));
        }
        let response = request.call().map_err(|error| Error::transfer(what, error))?;
        let status = response.status();
        let advice = match status.as_u16() {
            200 | 206 => return Ok(response),
            // A timeout, a rate limit or a server's fault may be temporary.
            408 | 429 | 500.. => {
                sleep(requested_pause(&response));
                return Err(Error::transfer(what, format!("the Hub answered {status}")));
            }
            401 | 403 => "Check the name; for a private or gated model, accept its terms and set HF_TOKEN",
            _ => "Check the name and the revision",
        };
        Err(Error::refused(what, format!("the Hub answered {status}. {advice}")))
    }
}

fn requested_pause(response: &Response<Body>) -> Duration {
    let header = response.headers().get("retry-after");
    let seconds = header.and_then(|value| value.to_str().ok()?.parse().ok());
    Duration::from_secs(seconds.unwrap_or(0)).min(LONGEST_REQUESTED_PAUSE)
}

/// Repeats an attempt while it fails with [`Error::Transfer`], pausing longer each time.
pub(crate) fn with_retries<T>(mut attempt: impl FnMut() -> Result<T, Error>) -> Result<T, Error> {
    for failures in 0..ATTEMPTS - 1 {
        match attempt() {
            Err(Error::Transfer { .. }) => sleep(FIRST_PAUSE * 2u32.pow(failures)),
            result => return result,
        }
    }
    attempt()
}
