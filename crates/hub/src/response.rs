//! What the Hub's headers say about a failure, and where a redirect leads.

use std::time::Duration;

use ureq::http::{HeaderMap, StatusCode, Uri};

/// The Hub's limits last five minutes at a time.
const LONGEST_PAUSE: Duration = Duration::from_secs(301);
/// How much of the Hub's message an error quotes.
const QUOTED_CHARACTERS: usize = 400;

fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    str::from_utf8(headers.get(name)?.as_bytes()).ok()
}

/// The status, with the Hub's own code and message.
pub(crate) fn describe(status: StatusCode, headers: &HeaderMap) -> String {
    let details = ["x-error-code", "x-error-message"].into_iter().filter_map(|name| header(headers, name));
    let details: String = Vec::from_iter(details).join(": ").chars().take(QUOTED_CHARACTERS).collect();
    if details.is_empty() {
        format!("the Hub answered {status}")
    } else {
        format!("the Hub answered {status} ({details})")
    }
}

/// What to do about a refusal.
pub(crate) fn advice(status: StatusCode, headers: &HeaderMap) -> &'static str {
    match (header(headers, "x-error-code"), status) {
        (Some("GatedRepo"), _) => "Accept its terms on the Hub, and set HF_TOKEN",
        (Some("RevisionNotFound"), _) => "Check the revision",
        (_, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => {
            "Check the name; for a private or gated repository, accept its terms and set HF_TOKEN"
        }
        _ => "Check the name and the revision",
    }
}

/// How long the Hub asks to be left alone.
pub(crate) fn requested_pause(status: StatusCode, headers: &HeaderMap) -> Option<Duration> {
    // Every answer has this header, so it is a request to wait only beside this status.
    let rate_limit = header(headers, "ratelimit").filter(|_| status == StatusCode::TOO_MANY_REQUESTS);
    // The header rounds its seconds down.
    let until_reset = rate_limit.and_then(seconds_until_reset).map(|seconds| seconds.saturating_add(1));
    let seconds = until_reset.or_else(|| header(headers, "retry-after")?.trim().parse().ok())?;
    Some(Duration::from_secs(seconds).min(LONGEST_PAUSE))
}

/// Reads limits such as `"api";r=0;t=55`, and takes the one with the fewest requests left.
fn seconds_until_reset(limits: &str) -> Option<u64> {
    let number =
        |limit: &str, key| limit.split(';').find_map(|part| part.trim().strip_prefix(key)?.parse::<u64>().ok());
    number(limits.split(',').min_by_key(|limit| number(limit, "r=").unwrap_or(u64::MAX))?, "t=")
}

/// The URL that a redirect from `from` names.
pub(crate) fn redirect_target(from: &Uri, headers: &HeaderMap) -> Option<Uri> {
    let location = header(headers, "location")?;
    let scheme = from.scheme_str()?;
    let authority = from.authority()?;
    let absolute = if location.starts_with("http://") || location.starts_with("https://") {
        location.to_owned()
    } else if location.starts_with("//") {
        format!("{scheme}:{location}")
    } else if location.starts_with('/') {
        format!("{scheme}://{authority}{location}")
    } else {
        let (folder, _) = from.path().rsplit_once('/')?;
        format!("{scheme}://{authority}{folder}/{location}")
    };
    absolute.parse().ok()
}

/// Whether a URL has the endpoint's scheme, host and port, or only moves it from plain HTTP to HTTPS.
pub(crate) fn is_at(endpoint: &Uri, url: &Uri) -> bool {
    const HTTP: (bool, u16) = (false, 80);
    const HTTPS: (bool, u16) = (true, 443);
    let service = |uri: &Uri| {
        let (is_secure, usual_port) = if uri.scheme_str() == Some("https") { HTTPS } else { HTTP };
        (is_secure, uri.port_u16().unwrap_or(usual_port))
    };
    let is_same_host = endpoint.host().zip(url.host()).is_some_and(|(own, other)| own.eq_ignore_ascii_case(other));
    is_same_host && (service(endpoint) == service(url) || [service(endpoint), service(url)] == [HTTP, HTTPS])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_exhausted_limit_sets_the_pause() {
        let limits = r#""pages";r=9;t=200, "api";r=0;t=55"#;
        let headers = HeaderMap::from_iter([("ratelimit".parse().unwrap(), limits.parse().unwrap())]);
        assert_eq!(requested_pause(StatusCode::TOO_MANY_REQUESTS, &headers), Some(Duration::from_secs(56)));
        assert_eq!(requested_pause(StatusCode::BAD_GATEWAY, &headers), None);
    }

    #[test]
    fn only_the_endpoint_itself_counts_as_the_endpoint() {
        let at = |endpoint: &str, url: &str| is_at(&endpoint.parse().unwrap(), &url.parse().unwrap());
        assert!(at("https://hub.test", "https://HUB.test:443/a") && at("http://hub.test", "https://hub.test/a"));
        for other in ["http://hub.test/a", "https://hub.test:8443/a", "https://cdn.hub.test/a"] {
            assert!(!at("https://hub.test", other), "{other}");
        }
    }
}
