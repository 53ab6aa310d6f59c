//! HTTP requests, with retries for failures that may be temporary.

use std::ops::Range;
use std::thread::sleep;
use std::time::Duration;

use narrowcast_checkpoint::Stop;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC};
use ureq::http::{Response, StatusCode, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use crate::token::{Grant, Token};
use crate::{Error, HubSettings, proxy, response, settings};

/// The characters that are percent-encoded in one segment of a URL's path.
pub(crate) const ESCAPED_IN_SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

const ATTEMPTS: u32 = 6;
/// The pause doubles after each failure.
const FIRST_PAUSE: Duration = Duration::from_millis(200);
/// A rate limit that says when it ends costs no attempt, up to so many times. Many runs may share one limit.
const RATE_LIMIT_WAITS: usize = 20;
const MAX_REDIRECTS: usize = 10;
/// The OAuth client that `hf auth login` gets its tokens as.
const OAUTH_CLIENT: &str = "26be6b09-91c5-47da-9861-d2d2bb7a7e36";

pub(crate) struct Client {
    /// For `http` and `https`, whose proxies may differ. The error says why a proxy cannot be used.
    plain: Result<Agent, String>,
    secure: Result<Agent, String>,
    pub endpoint: String,
    token: Token,
    is_offline: bool,
    pub stop: Stop,
}

impl Client {
    pub fn new(settings: &HubSettings) -> Self {
        Self {
            plain: http_agent("http", settings.timeout),
            secure: http_agent("https", settings.timeout),
            endpoint: settings.endpoint.clone(),
            token: settings.token.clone(),
            is_offline: settings.offline,
            stop: settings.stop.clone(),
        }
    }

    pub fn token(&self) -> Option<String> {
        self.token.current(|refresh_token| self.exchange(refresh_token))
    }

    /// One attempt, which ends in status 200, or 206 if the server honours `range`.
    pub fn get(&self, what: &str, url: &str, range: Option<Range<u64>>) -> Result<Response<Body>, Error> {
        if self.is_offline {
            return Err(Error::refused(what, "is not in the cache. Unset HF_HUB_OFFLINE to download it"));
        }
        let mut waits = 0;
        loop {
            if self.stop.is_requested() {
                return Err(Error::Stopped);
            }
            let answer = self.follow_redirects(what, url, range.as_ref())?;
            let status = answer.status();
            let problem = || response::describe(status, answer.headers());
            match status.as_u16() {
                200 | 206 => return Ok(answer),
                // A timeout, a rate limit or a server's fault may be temporary.
                408 | 429 | 500.. => {
                    let pause = response::requested_pause(status, answer.headers());
                    self.stop.pause(pause.unwrap_or_default());
                    waits += 1;
                    if status != StatusCode::TOO_MANY_REQUESTS || pause.is_none() || waits == RATE_LIMIT_WAITS {
                        return Err(Error::transfer(what, problem()));
                    }
                }
                _ => {
                    let advice = response::advice(status, answer.headers());
                    return Err(Error::refused(what, format!("{}. {advice}", problem())));
                }
            }
        }
    }

    /// The token follows a renamed repository, but goes nowhere else than to the endpoint.
    fn follow_redirects(&self, what: &str, url: &str, range: Option<&Range<u64>>) -> Result<Response<Body>, Error> {
        let malformed = |_| Error::refused(what, "HF_ENDPOINT is not a URL. Correct or unset it");
        let endpoint: Uri = self.endpoint.parse().map_err(malformed)?;
        let mut url: Uri = url.parse().map_err(malformed)?;
        let token = self.token();
        for _ in 0..=MAX_REDIRECTS {
            let agent = self.agent_for(&url).map_err(|problem| Error::refused(what, problem))?;
            let mut request = agent.get(&url);
            if let Some(token) = token.as_ref().filter(|_| response::is_at(&endpoint, &url)) {
                request = request.header("Authorization", format!("Bearer {token}"));
            }
            if let Some(range) = range {
                request = request.header("Range", format!("bytes={}-{}", range.start, range.end - 1));
            }
            let answer = request.call().map_err(|error| Error::transfer(what, error))?;
            match response::redirect_target(&url, answer.headers()) {
                Some(target) if answer.status().is_redirection() => url = target,
                _ => return Ok(answer),
            }
        }
        Err(Error::refused(what, format!("is redirected over {MAX_REDIRECTS} times. Check HF_ENDPOINT")))
    }

    fn agent_for(&self, url: &Uri) -> Result<&Agent, &String> {
        if url.scheme_str() == Some("https") { self.secure.as_ref() } else { self.plain.as_ref() }
    }

    fn exchange(&self, refresh_token: &str) -> Option<Grant> {
        let url: Uri = format!("{}/oauth/token", self.endpoint).parse().ok()?;
        let client = settings::text("HF_DEVICE_CODE_OAUTH_CLIENT_ID").unwrap_or_else(|| OAUTH_CLIENT.to_owned());
        let form = [("grant_type", "refresh_token"), ("refresh_token", refresh_token), ("client_id", &client)];
        let answer = self.agent_for(&url).ok()?.post(&url).send_form(form).ok()?;
        serde_json::from_slice(&answer.into_body().read_to_vec().ok()?).ok()
    }
}

/// A client for `http` or `https`, with this machine's proxy and certificates. The error says why a proxy cannot be used.
///
/// It follows no redirect, since the library would let a token follow one to another port.
pub fn http_agent(scheme: &str, timeout: Duration) -> Result<Agent, String> {
    let config = Agent::config_builder()
        .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
        .proxy(proxy::for_scheme(scheme)?)
        .http_status_as_error(false)
        .max_redirects(0)
        .timeout_connect(Some(timeout))
        .timeout_per_read(Some(timeout))
        .user_agent(concat!("narrowcast/", env!("CARGO_PKG_VERSION")));
    Ok(config.build().into())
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
