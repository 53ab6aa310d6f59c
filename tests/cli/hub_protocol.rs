//! The ways of `huggingface_hub`, against a local mock: rate limits, errors, outages, tokens, locks and proxies.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::hub::{FLAGS, assert_same_as_local, is_shard_download, serve};
use crate::support::hub::{Answer, COMMIT, Hub, proxy_to};
use crate::support::{Work, files_of};

#[test]
fn eight_runs_share_a_hub_that_limits_their_rate_and_breaks_transfers() {
    let mut work = Work::new();
    let window = Mutex::new((Instant::now(), 0));
    let _hub = serve(&mut work, move |seen, earlier| {
        let (start, requests) = &mut *window.lock().unwrap();
        if start.elapsed() > Duration::from_secs(1) {
            (*start, *requests) = (Instant::now(), 0);
        }
        *requests += 1;
        match earlier % 3 {
            _ if *requests > 40 => Answer::With(429, vec![("RateLimit", "\"resolvers\";r=0;t=0".into())]),
            0 if is_shard_download(seen) => Answer::Half,
            _ => Answer::Normal,
        }
    });
    let runs = (0..8).map(|run| format!("narrowcast convert org/model out{run} {FLAGS} --quiet &\n"));
    let run = work.script(&(String::from_iter(runs) + "wait")).succeeds();
    for number in 0..8 {
        fs::rename(work.path(&format!("out{number}")), work.path("out")).unwrap_or_else(|_| panic!("{run:?}"));
        assert_same_as_local(&work);
        fs::remove_dir_all(work.path("out")).unwrap();
    }
    let locks = fs::read_dir(work.path("hf/hub/.locks/models--org--model")).unwrap();
    let modes = Vec::from_iter(locks.map(|lock| lock.unwrap().metadata().unwrap().permissions().mode() & 0o777));
    assert!(!modes.is_empty() && modes.iter().all(|&mode| mode == 0o664), "{modes:?}");
}

#[test]
fn a_rate_limit_is_waited_out_for_longer_than_a_failure() {
    let mut work = Work::new();
    let _hub = serve(&mut work, |seen, earlier| match earlier {
        0..8 if seen.file == "config.json" => Answer::With(429, vec![("Retry-After", "0".into())]),
        _ => Answer::Normal,
    });
    work.convert(&format!("org/model out {FLAGS}"));
}

#[test]
fn the_hubs_own_message_is_passed_on() {
    let mut work = Work::new();
    let headers =
        || vec![("X-Error-Code", "GatedRepo".into()), ("X-Error-Message", "Your request awaits review.".into())];
    let _hub = serve(&mut work, move |_, _| Answer::With(403, headers()));
    work.run(&format!("convert org/model out {FLAGS}")).fails_with(&["GatedRepo", "awaits review", "Accept its terms"]);
}

#[test]
fn the_cache_serves_when_the_hub_is_down_but_only_if_it_is_whole() {
    let mut work = Work::new();
    let _hub = serve(&mut work, |_, _| Answer::Normal);
    work.convert(&format!("org/model first {FLAGS}"));
    let closed = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    work.environment = vec![("HF_ENDPOINT", format!("http://{closed}"))];
    assert!(work.convert(&format!("org/model out {FLAGS}"))["warnings"].to_string().contains("cannot be reached"));
    assert_same_as_local(&work);
    let tokenizer = work.path(&format!("hf/hub/models--org--model/snapshots/{COMMIT}/tokenizer.json"));
    fs::remove_file(tokenizer.canonicalize().unwrap()).unwrap();
    work.run(&format!("convert org/model other {FLAGS}")).fails_with(&["tokenizer.json", "network"]);
}

#[test]
fn the_token_does_not_follow_a_redirect_to_another_port() {
    let mut work = Work::new();
    let storage = serve(&mut work, |_, _| Answer::Normal);
    let target = format!("{}/org/model/resolve/{COMMIT}", storage.endpoint());
    let redirect = move |file: &str| Answer::With(302, vec![("Location", format!("{target}/{file}"))]);
    let hub = Hub::serve(files_of(work.path("source")), move |seen, _| redirect(&seen.file));
    work.environment = vec![("HF_ENDPOINT", hub.endpoint()), ("HF_TOKEN", "secret".into())];
    work.convert(&format!("org/model out {FLAGS}"));
    assert_same_as_local(&work);
    assert!(hub.take_seen().iter().all(|seen| seen.token.is_some()));
    assert!(storage.take_seen().iter().all(|seen| seen.token.is_none()));
}

#[test]
fn a_token_that_expires_is_refreshed_and_saved() {
    let mut work = Work::new();
    let hub = serve(&mut work, |_, _| Answer::Normal);
    work.write("hf/token", "stale");
    work.write(
        "hf/stored_tokens",
        "[other]\nhf_token = kept\n\n[me]\nhf_token = stale\nrefresh_token = first\nexpires_at = 1\n",
    );
    work.convert(&format!("org/model out {FLAGS}"));
    assert!(hub.take_seen().iter().all(|seen| seen.token.as_deref() == Some("Bearer fresh")));
    let stored = fs::read_to_string(work.path("hf/stored_tokens")).unwrap();
    assert!(["=kept", "=fresh", "=second"].iter().all(|value| stored.contains(value)), "{stored}");
    assert_eq!(work.path("hf/token").metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn a_schemes_own_proxy_comes_before_a_socks_proxy_for_all() {
    let mut work = Work::new();
    let hub = serve(&mut work, |_, _| Answer::Normal);
    let [(socks, through_socks), (http, through_http)] = [proxy_to(&hub), proxy_to(&hub)];
    let used = |variables: &str| {
        work.script(&format!("ALL_PROXY=socks5://{socks} {variables} narrowcast inspect org/model")).succeeds();
        [&through_socks, &through_http].map(|count| count.swap(0, std::sync::atomic::Ordering::SeqCst) > 0)
    };
    assert_eq!(used(""), [true, false]);
    assert_eq!(used(&format!("http_proxy=http://{http}")), [false, true]);
    assert_eq!(used("NO_PROXY=127.0.0.1"), [false, false]);
    work.script("ALL_PROXY=gopher://127.0.0.1 narrowcast inspect org/model").fails_with(&["ALL_PROXY"]);
}
