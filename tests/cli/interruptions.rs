//! A kill, a full disk, a second run or a new save of the source, at each step of a job.

use std::collections::BTreeMap;
use std::fs;

use crate::support::hub::{Answer, Hub};
use crate::support::{Model, Work, files_of, read_json};

const JOBS: &str = "output = 'release'\nsources = ['source']\nverify = { text = 'ids.jsonl', max_kl = 100, min_top1 = 0 }\n\
                    [recipes.a]\nscheme = 'fp8-block'\n";

fn model(sign: f32) -> Model {
    let mut model = Model::llama(128, [1, 1, 128], 128);
    model.tensors.values_mut().for_each(|tensor| tensor.map(|_, value| sign * value));
    model
}

/// `source`, and the same model with other values in `tuned`.
fn prepared() -> Work {
    let work = Work::with(&model(1.0));
    model(-1.0).save(&work.path("tuned"));
    work.write("ids.jsonl", r#"{"input_ids": [1, 2, 3, 4]}"#);
    work.write("jobs.toml", JOBS);
    work
}

/// Without the hidden working state.
fn visible_files(work: &Work, folder: &str) -> BTreeMap<String, Vec<u8>> {
    let mut files = files_of(work.path(folder));
    files.retain(|name, _| !name.starts_with('.'));
    files
}

#[test]
fn a_replacement_leaves_the_old_checkpoint_or_the_new_one_and_a_rerun_finishes() {
    let work = prepared();
    work.convert("source old --scheme fp8-block --shard-size 60kB");
    work.convert("source new --scheme mxfp4 --shard-size 40kB");
    let checkpoint = files_of(work.path("new"));
    ["old/notes/mine.txt", "new/notes/mine.txt"].iter().for_each(|name| work.write(name, "mine"));
    let [old, new] = ["old", "new"].map(|folder| files_of(work.path(folder)));
    // From within, the folder cannot change places with another, as on NFS or at a mount point.
    for (folder, paths) in [("work", "../source out"), ("work/out", "../../source .")] {
        let command = format!("convert {paths} --scheme mxfp4 --shard-size 40kB --overwrite --threads 1");
        for fault in ["kill", "full"] {
            let mut seen = [false; 2];
            for step in 1.. {
                work.script("rm -rf work && mkdir work && cp -R old work/out").succeeds();
                let Some(run) = work.run_with_fault(folder, &command, fault, step) else { break };
                let found = visible_files(&work, "work/out");
                let is_between = folder == "work/out"
                    && !found.contains_key("config.json")
                    && checkpoint.iter().all(|(name, bytes)| {
                        fs::read(work.path("work/.out.narrowcast").join(name)).ok().as_ref().or(found.get(name))
                            == Some(bytes)
                    });
                assert!(
                    found == new || (run.code != Some(0) && (found == old || is_between)),
                    "{fault} {step}: {run:?}"
                );
                seen[usize::from(found == new)] = true;

                work.script(&format!("cd {folder} && narrowcast {command}")).succeeds();
                assert!(files_of(work.path("work/out")) == new, "{fault} at step {step}");
                assert_eq!(work.names_in("work"), ["out"], "{fault} at step {step}");
            }
            assert_eq!(seen, [true; 2]);
        }
    }
}

#[test]
fn a_batch_always_leaves_a_release_that_passed() {
    let work = prepared();
    work.run("batch jobs.toml").succeeds();
    let old = files_of(work.path("release/source-a"));
    work.script("mv release first && rm -r source && mv tuned source && narrowcast batch jobs.toml").succeeds();
    let new = files_of(work.path("release/source-a"));
    assert!(old != new);
    for fault in ["kill", "full"] {
        let mut seen = [false; 2];
        for step in 1.. {
            work.script("rm -rf release && cp -R first release").succeeds();
            let Some(_) = work.run_with_fault(".", "batch jobs.toml --threads 1", fault, step) else { break };
            let found = visible_files(&work, "release/source-a");
            assert!(found == old || found == new, "{fault} at step {step}");
            seen[usize::from(found == new)] = true;
            work.run("batch jobs.toml").succeeds();
            assert!(files_of(work.path("release/source-a")) == new, "{fault} at step {step}");
            assert!(!work.path("release/.source-a.narrowcast").exists(), "{fault} at step {step}");
        }
        assert_eq!(seen, [true; 2], "{fault}");
    }
}

#[test]
fn a_source_that_is_saved_again_gives_one_version_or_an_error() {
    let work = prepared();
    let flags = "--scheme fp8-block --shard-size 20kB --threads 1";
    let first = work.converted(flags);
    work.script("cp -R source original").succeeds();
    // In place, by renaming, with the times put back, and cut short as a save begins.
    for save in [
        "cp tuned/* source",
        "cp -R tuned fresh && mv fresh/* source && rmdir fresh",
        "cp tuned/*.safetensors source && touch -r original/config.json source/*",
        "for f in source/*.safetensors; do : > $f; done",
    ] {
        let mut errors = 0;
        for step in 1.. {
            work.script("rm -rf out source && cp -R original source && touch -r original/config.json source/*")
                .succeeds();
            let Some(run) = work.run_with_fault(".", &format!("convert source out {flags}"), save, step) else { break };
            if run.code == Some(0) {
                assert!(work.load("out") == first, "{save} at step {step}");
            } else {
                run.fails_with(&["changed while it was being read"]);
                assert!(!work.path("out/config.json").exists() || work.load("out") == first);
                errors += 1;
            }
        }
        assert!(errors > 10, "{save}");
    }
}

#[test]
fn a_verdict_is_of_the_files_and_the_source_that_the_job_had() {
    let work = prepared();
    work.run("batch jobs.toml").succeeds();
    let sound = files_of(work.path("release/source-a"));
    work.script("cp -R source original && narrowcast convert tuned other --scheme fp8-block").succeeds();
    work.script("cp tuned/* source && narrowcast batch jobs.toml").succeeds();
    let of_tuned = files_of(work.path("release/source-a"));
    let candidate = "release/.source-a.narrowcast";
    for meddling in [format!("[ ! -f {candidate}/config.json ] || cp other/* {candidate}"), "cp tuned/* source".into()]
    {
        let mut errors = 0;
        for step in 1.. {
            work.script("rm -rf release && cp original/* source").succeeds();
            let Some(run) = work.run_with_fault(".", "batch jobs.toml --threads 1", &meddling, step) else { break };
            let found = visible_files(&work, "release/source-a");
            assert!(
                if run.code == Some(0) { found == sound || found == of_tuned } else { found.is_empty() },
                "{meddling} {step}: {run:?}"
            );
            errors += usize::from(run.code == Some(2));
        }
        assert!(errors > 3, "{meddling}");
    }
}

#[test]
fn of_two_batches_on_one_output_neither_passes_the_others_checkpoint() {
    for has_locks in [true, false] {
        let mut work = prepared();
        work.write(
            "other.toml",
            JOBS.replace("fp8-block", "mxfp4").replace("max_kl = 100", "max_tensor_error = 0.001"),
        );
        assert_eq!(work.run("batch other.toml").code, Some(1), "the other batch must miss its gate");
        if !has_locks {
            work.without_locks();
        }
        let mut refusals = 0;
        for step in (1..).step_by(3) {
            work.script("rm -rf release").succeeds();
            let other = "narrowcast batch other.toml > /dev/null 2> other.log; true";
            let Some(run) = work.run_with_fault(".", "batch jobs.toml --threads 1", other, step) else { break };
            refusals += usize::from(fs::read_to_string(work.path("other.log")).unwrap().contains("another batch"));
            assert!(run.code == Some(0) || !has_locks, "{run:?}");
            if run.code == Some(0) || work.path("release/source-a/config.json").exists() {
                work.run("check release/source-a").succeeds();
                assert_eq!(read_json(work.path("release/source-a/narrowcast.json"))["recipe"]["scheme"], "fp8-block");
            }
        }
        assert_eq!(refusals > 0, has_locks);
    }
}

#[test]
fn without_locks_two_downloads_of_a_file_do_not_mix() {
    let mut work = prepared();
    let expected = work.converted("--scheme mxfp4");
    let hub = Hub::serve(files_of(work.path("source")), |seen, earlier| {
        if seen.is_peek || earlier > 0 { Answer::Normal } else { Answer::Half }
    });
    work.environment = vec![("HF_ENDPOINT", hub.endpoint())];
    work.without_locks();
    for step in (1..40).step_by(2) {
        work.script("rm -rf hf out second").succeeds();
        hub.take_seen();
        let second = "narrowcast convert org/model second --scheme mxfp4 > /dev/null";
        work.run_with_fault(".", "convert org/model out --scheme mxfp4", second, step).unwrap().succeeds();
        assert!(work.load("out") == expected && work.load("second") == expected);
        let source = files_of(work.path("source"));
        let blobs = files_of(work.path("hf/hub/models--org--model/blobs"));
        assert!(source.values().all(|file| blobs.values().any(|blob| blob == file)), "step {step}");
        assert!(blobs.values().all(|blob| source.values().any(|file| file == blob)), "step {step}");
    }
}
