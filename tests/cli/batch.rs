//! `batch`, and the model cards that it fills in.

use std::collections::BTreeMap;
use std::fs;
use std::time::SystemTime;

use serde_json::{Value, json};

use crate::support::hub::{Answer, COMMIT, Hub};
use crate::support::{Model, Work, edit_json, files_of, flip_a_bit, read_json};

const JOBS: &str = r#"
output = "release"
sources = ["source", { source = "./moe", name = "a<b", base_model = "org/moe" }]

[verify]
text = "ids.jsonl"

[recipes.fp4]
file = "fp4.toml"
sources = "source"

[recipes.fp8]
scheme = "fp8-block"
"#;

fn prepared() -> Work {
    let work = Work::with(&Model::lively("llama"));
    Model::lively("mixtral").save(&work.path("moe"));
    work.write_ids("ids.jsonl", &[40, 30]);
    work.write("fp4.toml", "scheme = 'mxfp4'");
    work.write("jobs.toml", JOBS);
    work
}

/// Each job's value for a key.
#[track_caller]
fn batch(work: &Work, code: i32, key: &str) -> Value {
    let run = work.script("cd / && narrowcast batch --json \"$OLDPWD/jobs.toml\"");
    assert_eq!(run.code, Some(code), "{run:?}");
    let report: Value = serde_json::from_str(&run.stdout).unwrap();
    assert!(report["passed"] == (code == 0) && report["jobs"] == read_json(work.path("release/results.json"))["jobs"]);
    report["jobs"].as_array().unwrap().iter().map(|job| job[key].clone()).collect()
}

fn times(work: &Work, folder: &str) -> BTreeMap<String, SystemTime> {
    let names = files_of(work.path(folder)).into_keys().filter(|name| !name.starts_with("results."));
    let modified = |name: &str| work.path(folder).join(name).metadata().unwrap().modified().unwrap();
    let times = BTreeMap::from_iter(names.map(|name| (name.clone(), modified(&name))));
    assert!(!times.is_empty(), "{folder} holds no files");
    times
}

fn references(work: &Work) -> usize {
    files_of(work.path("release/.references")).keys().filter(|name| name.ends_with(".safetensors")).count()
}

fn text(work: &Work, file: &str) -> String {
    fs::read_to_string(work.path(file)).unwrap()
}

#[test]
fn a_batch_gives_the_figures_of_verify_and_then_has_nothing_to_do() {
    let work = prepared();
    work.run("batch jobs.toml --dry-run").succeeds();
    assert!(!work.path("release").exists());
    let found = batch(&work, 0, "verification");
    let alone = work.verify("source release/source-fp8 --text ids.jsonl");
    let kl = found[1]["mean_kl"].as_f64().unwrap();
    let expected = alone["mean_kl"].as_f64().unwrap();
    assert!(expected > 0.0 && (kl / expected - 1.0).abs() < 1e-3);
    assert_eq!(alone["tensors"]["failed"], 0);
    assert_eq!(read_json(work.path("release/reports/source-fp8.json"))["tensors"], alone["tensors"]);
    assert_eq!(read_json(work.path("release/source-fp8/narrowcast.json"))["verification"], found[1]);
    assert!(text(&work, "release/source-fp8/README.md").contains(&format!("{kl:.5}")));
    assert!(text(&work, "release/a<b-fp8/README.md").contains("base_model: org/moe\n"));
    assert_eq!(references(&work), 2);
    work.run("check release/source-fp8").succeeds();

    let page = text(&work, "release/results.html");
    assert!(page.contains("Every job passed") && page.contains("a&lt;b-fp8") && !page.contains("a<b"), "{page}");
    assert_eq!(page.matches("<svg class=\"interval\"").count(), 3);

    let before = times(&work, "release");
    assert_eq!(batch(&work, 0, "up_to_date"), json!([true, true, true]));
    assert_eq!(times(&work, "release"), before);
}

#[test]
fn a_missed_gate_marks_its_folder_and_spares_the_others() {
    let work = prepared();
    work.write("jobs.toml", JOBS.replace("sources = \"source\"", "sources = \"source\"\nverify.max_kl = 1e-9"));
    for _ in 0..2 {
        assert_eq!(batch(&work, 1, "status"), json!(["failed", "passed", "passed"]));
    }
    assert!(
        ["FAILED-VERIFICATION.txt", "README.md"].iter().all(|file| text(
            &work,
            &format!("release/source-fp4.failed/{file}")
        )
        .contains("FAILED"))
    );
    assert_eq!(batch(&work, 1, "up_to_date"), json!([true, true, true]));
    assert!(work.run("check release/source-fp4.failed").code == Some(1) && !work.path("release/source-fp4").exists());
    let junit = text(&work, "release/results.xml");
    let markdown = text(&work, "release/results.md");
    assert!(
        junit.contains(r#"tests="3" failures="1" errors="0""#) && junit.contains(r#"name="a&lt;b-fp8""#),
        "{junit}"
    );
    assert!(markdown.contains("| source-fp4 | FAILED |") && markdown.contains("| a&lt;b-fp8 | passed |"), "{markdown}");

    let references = times(&work, "release/.references");
    work.write("jobs.toml", JOBS);
    assert_eq!(batch(&work, 0, "up_to_date"), json!([false, true, true]));
    assert!(
        !work.path("release/source-fp4/FAILED-VERIFICATION.txt").exists()
            && !work.path("release/source-fp4.failed").exists()
            && times(&work, "release/.references") == references
    );
    assert!(!text(&work, "release/source-fp4/README.md").contains("FAILED"));
    work.run("check release/source-fp4").succeeds();
}

#[test]
fn another_limit_is_judged_as_verify_would_without_running_the_model() {
    let work = prepared();
    batch(&work, 0, "status");
    let saved = || read_json(work.path("release/reports/source-fp8.json"));
    assert_eq!(saved()["reused_measurements"], false);
    for (limit, code) in [("max_kl = 1e-9", 1), ("max_tensor_error = 1e-3", 1), ("max_p99_kl = 9", 0)] {
        work.write("jobs.toml", JOBS.replace("[verify]", &format!("[verify]\n{limit}")));
        batch(&work, code, "status");
        let flag = limit.replace('_', "-").replace(" = ", " ");
        let alone = work.verify(&format!("source release/source-fp8 --text ids.jsonl --{flag}"));
        let checks = |report: &Value| {
            Vec::from_iter(report["failures"].as_array().unwrap().iter().map(|found| found["check"].clone()))
        };
        assert_eq!((checks(&saved()), &saved()["tensors"]), (checks(&alone), &alone["tensors"]), "{limit}");
        assert_eq!(saved()["reused_measurements"], true, "{limit}");
    }
    for setting in ["activations = false", "length = 20"] {
        let earlier_kl = saved()["mean_kl"].clone();
        work.write("jobs.toml", JOBS.replace("[verify]", &format!("[verify]\n{setting}")));
        batch(&work, 0, "status");
        assert!(saved()["reused_measurements"] == false && saved()["mean_kl"] != earlier_kl, "{setting}");
    }
}

#[test]
fn changed_inputs_are_redone_and_edited_outputs_are_kept() {
    let work = prepared();
    batch(&work, 0, "status");
    work.write("fp4.toml", "scheme = 'fp8-channel'");
    assert_eq!(batch(&work, 0, "up_to_date"), json!([false, true, true]));
    let mut tuned = Model::lively("mixtral");
    tuned.tensor("model.norm.weight").map(|_, value| value * 0.5);
    tuned.save(&work.path("moe"));
    assert_eq!(batch(&work, 0, "up_to_date"), json!([true, true, false]));
    work.write_ids("ids.jsonl", &[50]);
    assert_eq!(batch(&work, 0, "verification")[0]["tokens"], 50);

    work.write("release/source-fp4/README.md", "Ours");
    assert_eq!(batch(&work, 2, "status"), json!(["error", "passed", "passed"]));
    assert_eq!(read_json(work.path("release/results.json"))["error"]["kind"], "output");
    assert_eq!(text(&work, "release/source-fp4/README.md"), "Ours");
    work.run("batch jobs.toml --overwrite").succeeds();
}

#[test]
fn no_job_starts_unless_all_are_valid() {
    let work = prepared();
    for (from, to, words) in [
        ("\"fp8-block\"", "\"fp8-block\"\ntp = 3", ["2 of 3 jobs", "attention heads"]),
        ("./moe", "./absent", ["1 of 3 jobs", "absent"]),
        ("ids.jsonl", "absent.txt", ["3 of 3 jobs", "absent.txt"]),
        ("[verify]", "[verify]\nmin_top1 = 90", ["jobs.toml", "0.9"]),
        ("scheme =", "shceme =", ["recipes.fp8", "shceme"]),
        ("scheme =", "max_kl = 1\nscheme =", ["recipes.fp8", "verify.max_kl"]),
        ("sources = \"source\"", "sources = []", ["recipes.fp4", "empty list"]),
        ("\"release\"", "\"ids.jsonl\"", ["ids.jsonl", "is a file"]),
        ("a<b", "SOURCE", ["two jobs", "SOURCE-fp8"]),
        ("a<b", "../up", ["../up", "name"]),
        ("sources = \"source\"", "sources = \"other\"", ["other", "source, a<b"]),
        ("\"release\"", "\"moe/release\"", ["3 of 3 jobs", "overlaps"]),
    ] {
        work.write("jobs.toml", JOBS.replace(from, to));
        work.run("batch jobs.toml").fails_with(&words);
        assert!(!work.path("release").exists());
    }
    work.write("jobs.toml", format!("\u{feff}{}", JOBS.replace('\n', "\r\n")));
    work.write("release/source-fp8/notes.txt", "");
    work.run("batch jobs.toml").fails_with(&["1 of 3 jobs", "notes.txt"]);
    work.write("release/results.md", "Ours");
    work.run("batch jobs.toml").fails_with(&["results.md", "--overwrite"]);
}

#[test]
fn a_hub_source_is_downloaded_once() {
    let mut work = prepared();
    let hub = Hub::serve(files_of(work.path("source")), |_, _| Answer::Normal);
    work.environment.splice(..1, [("HF_ENDPOINT", hub.endpoint())]);
    work.write("jobs.toml", JOBS.replacen("\"source\"", "{ source = 'org/model', name = 'source' }", 1));
    assert_eq!(batch(&work, 0, "source")[0], format!("org/model@{COMMIT}"));
    let mut downloads = Vec::from_iter(hub.take_seen().into_iter().filter(|seen| !seen.is_peek).map(|seen| seen.file));
    downloads.sort();
    assert!(downloads.iter().eq(files_of(work.path("source")).keys()), "{downloads:?}");
    assert!(text(&work, "release/source-fp4/README.md").contains("base_model: org/model\n"));
}

#[test]
fn a_folder_without_a_pass_never_checks_out() {
    let work = prepared();
    // A file in the place of the references stops every job between converting and verifying.
    work.write("release/.references", "");
    assert_eq!(batch(&work, 2, "status"), json!(["error", "error", "error"]));
    let run = work.run("check release/.source-fp4.narrowcast");
    assert!(run.code == Some(1) && run.stderr.contains("NOT-YET-VERIFIED"), "{run:?}");
    assert!(!work.path("release/source-fp4").exists());
    fs::remove_file(work.path("release/.references")).unwrap();
    work.write("fp4.toml", "scheme = 'fp8-channel'");
    work.write("jobs.toml", JOBS.replace("[verify]", "[verify]\nmax_kl = 0"));
    assert_eq!(batch(&work, 1, "status"), json!(["failed", "failed", "failed"]));

    work.run("repack 'release/a<b-fp8.failed' stacked --layout stacked").succeeds();
    assert_eq!(work.run("check stacked").code, Some(1));
    fs::remove_file(work.path("release/source-fp8.failed/FAILED-VERIFICATION.txt")).unwrap();
    work.run("convert source release/source-fp8.failed --scheme fp8-block").fails_with(&["FAILED"]);
}

#[test]
fn a_source_that_changes_unseen_by_its_samples_is_converted_again() {
    let work = prepared();
    batch(&work, 0, "status");
    edit_json(work.path("release/source-fp8/narrowcast.json"), |manifest| {
        manifest["program"] = "narrowcast 0.0.1".into()
    });
    batch(&work, 0, "status");
    let mut tuned = Model::lively("llama");
    tuned
        .tensor("model.layers.0.mlp.down_proj.weight")
        .map(|index, value| if (1000..9000).contains(&index) { -value } else { value });
    tuned.save(&work.path("source"));
    assert_eq!(batch(&work, 0, "up_to_date"), json!([false, false, true]));
    assert_eq!(work.verify("source release/source-fp8 --text ids.jsonl")["passed"], true);
}

#[test]
fn a_release_outlives_a_broken_source_and_a_missed_gate() {
    let work = prepared();
    batch(&work, 0, "status");
    let release = files_of(work.path("release/source-fp8"));
    assert!(release.contains_key("config.json"));
    let strict = JOBS.replace("[verify]", "[verify]\nmax_kl = 0");
    for (gain, jobs, code) in [(f32::NAN, JOBS, 2), (1.0, &strict, 1), (0.5, &strict, 1)] {
        let mut tuned = Model::lively("llama");
        tuned.tensor("model.norm.weight").map(|_, value| value * gain);
        tuned.save(&work.path("source"));
        work.write("jobs.toml", jobs);
        let folder = batch(&work, code, "output")[1].as_str().unwrap().to_owned();
        assert!(files_of(work.path("release/source-fp8")) == release);
        assert_eq!(
            folder.ends_with("source-fp8.failed") && work.run(&format!("check {folder}")).code == Some(1),
            code == 1
        );
    }
    // A failed candidate that someone has changed is theirs.
    work.write("release/source-fp8.failed/README.md", "Ours");
    assert!(batch(&work, 1, "output")[1].as_str().unwrap().ends_with("source-fp8.failed-2"));
    work.write("jobs.toml", JOBS);
    batch(&work, 0, "status");
    assert!(
        text(&work, "release/source-fp8.failed/README.md") == "Ours"
            && !work.path("release/source-fp8.failed-2").exists()
    );
}

#[test]
fn a_stale_marker_gives_a_batch_no_right_to_a_folder() {
    let work = prepared();
    work.convert("source release/source-fp8 --scheme mxfp4");
    work.write("release/source-fp8/NOT-YET-VERIFIED.txt", "");
    let theirs = files_of(work.path("release/source-fp8"));
    assert!(batch(&work, 2, "message")[1].as_str().unwrap().contains("--overwrite"));
    assert!(files_of(work.path("release/source-fp8")) == theirs);
    let planned = work.run("batch jobs.toml --overwrite --dry-run --json").json();
    assert_eq!(planned["jobs"][1]["removed_files"], json!(Vec::from_iter(theirs.keys())));
}

#[test]
fn a_verdict_does_not_carry_over_to_other_files() {
    let work = prepared();
    let verdict = batch(&work, 0, "verification")[1].clone();
    edit_json(work.path("release/source-fp4/narrowcast.json"), |manifest| manifest["verification"] = verdict);
    let run = work.run("check release/source-fp4");
    assert!(run.code == Some(1) && run.stdout.contains("other files"), "{run:?}");
    assert_eq!(batch(&work, 0, "up_to_date"), json!([false, true, true]));
    work.run("check release/source-fp4").succeeds();
}

#[test]
fn a_damaged_reference_is_made_again_and_a_log_does_not_outdate_it() {
    let work = prepared();
    let figures = batch(&work, 0, "verification")[1]["mean_kl"].clone();
    let sound = files_of(work.path("release/.references"));
    // One reference for each source.
    assert!(references(&work) == 2 && figures.as_f64().unwrap() > 0.0);
    sound.keys().for_each(|name| flip_a_bit(work.path("release/.references").join(name)));
    work.write("source/train.log", "step 1");
    work.write("jobs.toml", JOBS.replace("[verify]", "[verify]\nmin_top1 = 0"));
    assert_eq!(batch(&work, 0, "verification")[1]["mean_kl"], figures);
    assert!(files_of(work.path("release/.references")) == sound);
}
