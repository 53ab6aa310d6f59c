//! Errors as JSON, by their kinds.

use serde_json::{Value, json};

use crate::hub::{FLAGS, serve};
use crate::support::hub::Answer;
use crate::support::{Model, Work, count, files_of};

/// The kind of a command's error, and whether it is transient.
#[track_caller]
fn class_of(work: &Work, arguments: &str) -> Value {
    let run = work.run(&format!("{arguments} --json"));
    let error = serde_json::from_str::<Value>(&run.stdout).unwrap_or_else(|_| panic!("{run:?}"))["error"].clone();
    run.fails_with(&[]);
    json!([error["kind"], error["transient"]])
}

#[test]
fn each_kind_is_reached() {
    let work = Work::with(&Model::llama(96, [3, 1, 32], 128));
    work.write("taken/notes.txt", "");
    work.write("jobs.toml", "output = 'r'\nsources = 'source'\n[recipes.a]\nscheme = 'fp8-block'");
    for (arguments, kind) in [
        ("convert source out --scheme fp9", "options"),
        ("convert source out --no-such-flag", "options"),
        ("convert source out --scheme mxfp4 --calibration a --weights 1,2", "options"),
        ("verify source source --max-kl -1", "options"),
        ("inspect absent", "source"),
        ("inspect org/absent", "download"),
        ("convert source out --scheme fp8-block", "refused"),
        ("batch jobs.toml", "refused"),
        ("convert source taken --scheme mxfp4", "output"),
        ("capacity source --html taken", "output"),
        ("convert source out --scheme mxfp4 --device cuda", "device"),
    ] {
        assert_eq!(class_of(&work, arguments), json!([kind, false]), "{arguments}");
    }
}

#[test]
fn an_outage_and_a_lock_are_transient_and_a_missing_token_is_not() {
    for (status, is_transient) in [(503, true), (401, false)] {
        let mut work = Work::new();
        let _hub = serve(&mut work, move |_, _| Answer::Status(status));
        assert_eq!(class_of(&work, &format!("convert org/model out {FLAGS}")), json!(["download", is_transient]));

        let lock = std::fs::File::open(work.path("local")).unwrap();
        lock.lock().unwrap();
        assert_eq!(class_of(&work, &format!("convert source local {FLAGS}")), json!(["output", true]));
    }
}

#[test]
fn a_job_that_is_stopped_continues_to_the_same_bytes() {
    let work = Work::with(&Model::lively("llama"));
    let mut recipe = narrowcast::Recipe::default();
    recipe.scheme = Some(narrowcast::Scheme::Mxfp4);
    recipe.shard_size = Some(20_000);
    let options = narrowcast::ConvertOptions::new(work.path("source"), work.path("out"), recipe);
    let stop_halfway = |progress: narrowcast::Progress| {
        if progress.done_bytes > progress.total_bytes / 2 {
            options.resources.stop.request();
        }
    };
    let error = narrowcast::convert_with_progress(&options, stop_halfway).unwrap_err();
    assert!(error.kind() == narrowcast::ErrorKind::Stopped && !work.path("out/config.json").exists());

    let flags = "--scheme mxfp4 --shard-size 20kB";
    assert!(count(&work.convert(&format!("source out {flags}"))["reused_shards"]) > 0);
    work.convert(&format!("source whole {flags}"));
    assert!(files_of(work.path("out")) == files_of(work.path("whole")));
}
