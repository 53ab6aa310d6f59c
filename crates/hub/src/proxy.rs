//! The proxy variables, as `huggingface_hub` reads them: a scheme's own comes before `ALL_PROXY`.

use percent_encoding::percent_decode_str;
use ureq::{Proxy, ProxyProtocol};

use crate::settings::text;

/// The proxy for `http` or `https`. An address that cannot be used is an error, since going around it could leak.
pub(crate) fn for_scheme(scheme: &str) -> Result<Option<Proxy>, String> {
    let Some((name, address)) = variable(&format!("{scheme}_proxy")).or_else(|| variable("all_proxy")) else {
        return Ok(None);
    };
    // The message leaves the address out, since it may hold a password.
    let unusable = |_| format!("{name} is not the address of an HTTP or SOCKS proxy. Correct or unset it");
    let parsed = Proxy::new(&address).map_err(unusable)?;
    let mut proxy = Proxy::builder(parsed.protocol()).host(parsed.host()).port(parsed.port());
    if parsed.protocol() == ProxyProtocol::Socks5 {
        // Behind a proxy, this machine may be unable to look names up.
        proxy = proxy.resolve_target(false);
    }
    if let Some(username) = parsed.username() {
        proxy = proxy.username(&percent_decode_str(username).decode_utf8_lossy());
    }
    if let Some(password) = parsed.password() {
        proxy = proxy.password(&percent_decode_str(password).decode_utf8_lossy());
    }
    let (_, exempt_hosts) = variable("no_proxy").unwrap_or_default();
    for host in exempt_hosts.split(',').map(str::trim).filter(|host| !host.is_empty()) {
        proxy = proxy.no_proxy(host);
        if !host.starts_with(['.', '*']) {
            proxy = proxy.no_proxy(&format!(".{host}"));
        }
    }
    proxy.build().map(Some).map_err(unusable)
}

/// A variable's name and value. Its name in lower case comes first.
fn variable(name: &str) -> Option<(String, String)> {
    [name.to_owned(), name.to_uppercase()].into_iter().find_map(|name| text(&name).map(|value| (name, value)))
}
