//! Hub ids, against a local mock.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use crate::support::hub::{Answer, COMMIT, Hub, Seen};
use crate::support::{Model, Work, count, files_of, flip_a_bit, read_json};

pub const FLAGS: &str = "--scheme fp8-block --shard-size 100kB";
const SHARDS: usize = 11;

/// Serves a Llama, and converts it from a folder into `local` for comparison.
pub fn serve(work: &mut Work, answer: impl Fn(&Seen, usize) -> Answer + Send + Sync + 'static) -> Hub {
    Model::of("llama").save_with(&work.path("source"), |index| index / 2);
    for name in ["tokenizer.json", "figures/a b.png", "original/consolidated.pth"] {
        work.write(&format!("source/{name}"), name);
    }
    work.convert(&format!("source local {FLAGS}"));
    let hub = Hub::serve(files_of(work.path("source")), answer);
    work.environment = vec![("HF_ENDPOINT", hub.endpoint())];
    hub
}

pub fn assert_same_as_local(work: &Work) {
    let [mut local, mut out] = ["local", "out"].map(|name| files_of(work.path(name)));
    // These name the source.
    assert!(
        ["narrowcast.json", "README.md"]
            .iter()
            .all(|name| local.remove(*name).is_some() && out.remove(*name).is_some())
    );
    assert!(local == out);
}

pub fn is_shard_download(seen: &Seen) -> bool {
    seen.file.ends_with(".safetensors") && !seen.is_peek
}

#[test]
fn a_hub_id_converts_through_the_standard_cache() {
    let mut work = Work::new();
    let hub = serve(&mut work, |_, _| Answer::Normal);
    work.write("hf/token", "secret\n");
    work.convert(&format!("org/model out {FLAGS}"));
    assert_same_as_local(&work);
    assert_eq!(read_json(work.path("out/narrowcast.json"))["source"]["name"], format!("org/model@{COMMIT}"));
    let seen = hub.take_seen();
    assert_eq!(seen.iter().filter(|seen| is_shard_download(seen)).count(), SHARDS);
    assert!(
        seen.iter().all(|seen| seen.token.as_deref() == Some("Bearer secret") && !seen.file.starts_with("original"))
    );

    let mut source = files_of(work.path("source"));
    source.retain(|name, _| !name.contains('/'));
    assert!(files_of(work.path(&format!("hf/hub/models--org--model/snapshots/{COMMIT}"))) == source);
    assert_eq!(std::fs::read_to_string(work.path("hf/hub/models--org--model/refs/main")).unwrap(), COMMIT);

    work.convert("org/model@refs/pr/1 again --scheme mxfp4 --drop-downloads");
    work.environment.push(("HF_HUB_OFFLINE", "1".into()));
    assert_eq!(work.convert(&format!("org/model out {FLAGS}"))["outcome"], "up-to-date");
    work.convert(&format!("org/model@{COMMIT} offline --scheme mxfp4"));
    work.run("inspect org/other").fails_with(&["org/other", "HF_HUB_OFFLINE"]);
    assert!(hub.take_seen().is_empty());
}

#[test]
fn planning_and_refusing_download_no_weights() {
    let mut work = Work::new();
    let hub = serve(&mut work, |_, _| Answer::Normal);
    work.environment.extend([("HF_HUB_CACHE", "elsewhere".into()), ("HF_TOKEN", "given".into())]);
    assert_eq!(work.run("inspect org/model --json").json()["shards"], SHARDS);
    work.convert(&format!("org/model out {FLAGS} --dry-run"));
    work.run(&format!("convert org/model out {FLAGS} --tp 3")).fails_with(&["heads"]);
    let seen = hub.take_seen();
    assert!(seen.iter().filter(|seen| seen.is_peek).count() >= SHARDS);
    assert!(seen.iter().all(|seen| !is_shard_download(seen) && seen.token.as_deref() == Some("Bearer given")));
    assert!(work.path("elsewhere/models--org--model").exists() && !work.path("hf").exists());
    work.run("inspect org/model@v9").fails_with(&["org/model@v9", "404"]);
}

#[test]
fn passing_faults_are_retried_and_broken_transfers_continue() {
    let mut work = Work::new();
    let hub = serve(&mut work, |seen, earlier| match (&seen.file[..seen.file.len().min(11)], earlier) {
        _ if seen.is_peek => Answer::IgnoringRange,
        ("config.json" | "model-00001", 0) => Answer::Status(503),
        ("tokenizer.j" | "model-00002", 0) => Answer::Corrupt,
        ("model-00003", 0..=7) | ("model-00004", 0) => Answer::Half,
        ("model-00004", _) => Answer::IgnoringRange,
        _ => Answer::Normal,
    });
    work.convert(&format!("org/model out {FLAGS}"));
    assert_same_as_local(&work);
    assert_eq!(hub.take_seen().iter().filter(|seen| seen.file.starts_with("model-00003") && seen.from > 0).count(), 8);
}

#[test]
fn wrong_bytes_are_never_cached_and_a_rerun_continues() {
    for (status, word) in [(Some(403), "HF_TOKEN"), (None, "hash")] {
        let mut work = Work::new();
        let broken = Arc::new(AtomicBool::new(true));
        let is_broken = broken.clone();
        let _hub = serve(&mut work, move |seen, _| {
            match is_shard_download(seen) && seen.file.starts_with("model-00011") && is_broken.load(SeqCst) {
                true => status.map_or(Answer::Corrupt, Answer::Status),
                false => Answer::Normal,
            }
        });
        work.run(&format!("convert org/model out {FLAGS}")).fails_with(&["model-00011", word]);
        assert!(!work.path("out/config.json").exists());
        let source = files_of(work.path("source"));
        let blobs = files_of(work.path("hf/hub/models--org--model/blobs"));
        assert!(
            source.iter().any(|(name, file)| name.ends_with(".safetensors") && blobs.values().any(|blob| blob == file))
        );
        assert!(blobs.values().all(|blob| blob.is_empty() || source.values().any(|file| file == blob)));

        broken.store(false, SeqCst);
        assert!(count(&work.convert(&format!("org/model out {FLAGS}"))["reused_shards"]) > 0);
        assert_same_as_local(&work);
    }
}

#[test]
fn conversion_starts_before_the_last_shard_has_arrived() {
    let mut work = Work::new();
    let out = work.path("out");
    let _hub = serve(&mut work, move |seen, _| {
        let started = || files_of(&out).keys().any(|name| name.starts_with("model-00001"));
        let in_time = || (0..3000).any(|_| started() || (std::thread::sleep(Duration::from_millis(10)), false).1);
        if is_shard_download(seen) && seen.file.starts_with("model-00011") && !in_time() {
            Answer::Status(404)
        } else {
            Answer::Normal
        }
    });
    work.convert(&format!("org/model out {FLAGS}"));
    assert_same_as_local(&work);
}

#[test]
fn dropped_downloads_never_pile_up() {
    let mut work = Work::new();
    let most = Arc::new(AtomicUsize::new(0));
    let scratch = work.path("scratch");
    let seen_most = most.clone();
    let _hub = serve(&mut work, move |_, _| {
        let files = walkdir::WalkDir::new(&scratch).into_iter().flatten();
        seen_most.fetch_max(files.filter(|file| file.file_name().len() == 64).count(), SeqCst);
        Answer::Normal
    });
    work.convert(&format!("org/model out {FLAGS} --drop-downloads --scratch scratch --threads 1"));
    assert_same_as_local(&work);
    assert!((1..SHARDS - 3).contains(&most.load(SeqCst)), "{most:?} shards at once");
    assert!(files_of(work.path("scratch")).is_empty());
    assert!(!files_of(work.path("hf")).keys().any(|name| name.ends_with(".safetensors")));
}

#[test]
fn a_listing_cannot_write_outside_the_cache() {
    let hub = Hub::serve(BTreeMap::from([("../../escape".to_owned(), Vec::new())]), |_, _| Answer::Normal);
    let mut work = Work::new();
    work.environment = vec![("HF_ENDPOINT", hub.endpoint())];
    work.run("inspect org/model").fails_with(&["../../escape"]);
}

#[test]
fn a_damaged_file_in_the_cache_is_downloaded_again_or_refused() {
    let mut work = Work::new();
    let _hub = serve(&mut work, |_, _| Answer::Normal);
    work.convert(&format!("org/model first {FLAGS}"));
    work.write_ids("ids.jsonl", &[8]);
    let snapshot = format!("hf/hub/models--org--model/snapshots/{COMMIT}");
    let shard = "model-00003-of-00011.safetensors";
    for file in [shard, "tokenizer.json"] {
        flip_a_bit(work.path(&snapshot).join(file));
        work.script(&format!("HF_HUB_OFFLINE=1 narrowcast convert org/model a{file} {FLAGS}"))
            .fails_with(&[file, "damaged"]);
        work.run(&format!("convert {snapshot} b{file} {FLAGS}")).fails_with(&[file, "damaged"]);
        assert!(work.convert(&format!("org/model out {FLAGS}"))["warnings"].to_string().contains(file));
        assert_same_as_local(&work);
        work.script("rm -r out").succeeds();
    }
    work.convert(&format!("{snapshot} from-snapshot {FLAGS}"));
    assert!(work.path("from-snapshot/tokenizer.json").exists());

    flip_a_bit(work.path(&snapshot).join(shard));
    work.script("HF_HUB_OFFLINE=1 narrowcast verify org/model first --text ids.jsonl").fails_with(&[shard, "damaged"]);
    assert!(work.verify("org/model first --text ids.jsonl")["warnings"].to_string().contains(shard));

    // A header is read before its file is hashed: one that no longer parses, and one that still does.
    let cached = work.path(&snapshot).join(shard);
    let sound = std::fs::read(&cached).unwrap();
    let damaged = |from: &[u8], to: &[u8]| {
        let start = sound.windows(from.len()).position(|window| window == from).unwrap();
        std::fs::write(&cached, [&sound[..start], to, &sound[start + to.len()..]].concat()).unwrap();
    };
    damaged(b"dtype", b"dtypo");
    work.convert(&format!("org/model out {FLAGS}"));
    assert_same_as_local(&work);
    damaged(b"\"BF16\"", b" \"F16\"");
    work.run(&format!("convert org/model out {FLAGS} --scales float --overwrite"))
        .fails_with(&[shard, "damaged header"]);
    work.convert(&format!("org/model out {FLAGS} --scales float --overwrite"));
}
