//! What a release says of itself: hashes, lineage, its verdict and its statement. `sha256sum` is the judge of hashes.

use std::fs;

use serde_json::{Value, json};

use crate::hub::{FLAGS, serve};
use crate::support::hub::Answer;
use crate::support::{Model, Work, edit_json, files_of, flip_a_bit, read_json};

const JOBS: &str =
    "output = 'release'\nsources = 'source'\nverify.text = 'ids.jsonl'\n[recipes.a]\nscheme = 'fp8-block'";
const RELEASE: &str = "release/source-a";

fn prepared() -> Work {
    let work = Work::with(&Model::lively("mixtral"));
    work.write("source/LICENSE", "Terms");
    work.write("source/train.log", "Private");
    work.write_ids("ids.jsonl", &[40, 30]);
    work.write("jobs.toml", JOBS);
    work
}

fn manifest(work: &Work, folder: &str) -> Value {
    read_json(work.path(&format!("{folder}/narrowcast.json")))
}

/// Checks a list of files, or of in-toto's resources, and gives their names.
#[track_caller]
pub fn checked_names(work: &Work, folder: &str, files: &Value) -> Vec<String> {
    let mut names = Vec::new();
    let mut lines = String::new();
    for file in files.as_array().unwrap() {
        let name = file["name"].as_str().unwrap();
        lines += &format!("{}  {name}\n", file.get("digest").unwrap_or(file)["sha256"].as_str().unwrap());
        names.push(name.to_owned());
    }
    work.write("sums", lines);
    work.script(&format!("cd '{folder}' && sha256sum --check --strict \"$OLDPWD/sums\"")).succeeds();
    names.sort();
    names
}

fn names_apart_from(work: &Work, folder: &str, left_out: &[&str]) -> Vec<String> {
    files_of(work.path(folder)).into_keys().filter(|name| !left_out.contains(&name.as_str())).collect()
}

#[test]
fn a_local_source_is_hashed_on_request_even_afterwards() {
    let work = prepared();
    work.convert("source hashed --scheme mxfp4 --hash-source");
    let files = &manifest(&work, "hashed")["source"]["files"];
    assert_eq!(checked_names(&work, "source", files), names_apart_from(&work, "source", &["train.log"]));

    work.convert("source out --scheme mxfp4");
    assert!(manifest(&work, "out")["source"].get("files").is_none());
    assert_eq!(work.convert("source out --scheme mxfp4 --hash-source")["outcome"], "up-to-date");
    assert!(files_of(work.path("out")) == files_of(work.path("hashed")));

    work.script("for i in 1 0; do narrowcast convert source parts --scheme mxfp4 --hash-source --part $i/2; done")
        .succeeds();
    work.run("finish parts").succeeds();
    assert!(files_of(work.path("parts")) == files_of(work.path("hashed")));
}

#[test]
fn a_hub_source_has_the_sha256_of_its_small_files_too() {
    let mut work = Work::new();
    let _hub = serve(&mut work, |_, _| Answer::Normal);
    work.convert(&format!("org/model out {FLAGS} --drop-downloads"));
    let names = checked_names(&work, "source", &manifest(&work, "out")["source"]["files"]);
    assert_eq!(names, names_apart_from(&work, "source", &["figures/a b.png", "original/consolidated.pth"]));
}

#[test]
fn the_data_that_was_read_is_hashed() {
    let work = prepared();
    work.write_ids("data/one/a.jsonl", &[20; 3]);
    work.write_ids("data/two/b.jsonl", &[20; 9]);
    work.write_ids("data/two/never-reached.jsonl", &[20]);
    for data in ["data", "'data/*/*.jsonl'"] {
        work.converted(&format!("--scheme mxfp4 --calibration {data} --sequences 4"));
        let files = &manifest(&work, "out")["calibration"]["files"];
        assert_eq!(checked_names(&work, "data", files), ["one/a.jsonl", "two/b.jsonl"]);
    }
    work.converted(&format!("--scheme mxfp4 --calibration '{}'", work.path("ids.jsonl").display()));
    assert_eq!(checked_names(&work, ".", &manifest(&work, "out")["calibration"]["files"]), ["ids.jsonl"]);
}

#[test]
fn a_batch_writes_a_statement_that_may_be_signed_and_not_outdated() {
    let work = prepared();
    work.run("batch jobs.toml").succeeds();
    let statement = read_json(work.path(&format!("{RELEASE}/narrowcast.intoto.json")));
    let subjects = checked_names(&work, RELEASE, &statement["subject"]);
    assert_eq!(subjects, names_apart_from(&work, RELEASE, &["narrowcast.intoto.json"]));
    let inputs = checked_names(&work, "source", &statement["predicate"]["buildDefinition"]["resolvedDependencies"]);
    assert_eq!(inputs, names_apart_from(&work, "source", &["train.log"]));

    for signature in ["narrowcast.intoto.json.sig", "narrowcast.sigstore.json", "model.sig", "narrowcast.intoto.jsonl"]
    {
        work.write(&format!("{RELEASE}/{signature}"), "{}");
    }
    work.run(&format!("check {RELEASE}")).succeeds();
    assert_eq!(work.run("batch jobs.toml --json").json()["jobs"][0]["up_to_date"], true);

    edit_json(work.path(&format!("{RELEASE}/narrowcast.json")), |found| found["verification"]["mean_kl"] = json!(0));
    assert!(work.run(&format!("check {RELEASE}")).stderr.contains("narrowcast.intoto.json: is not of this"));

    work.convert(&format!("source {RELEASE} --scheme mxfp4 --overwrite"));
    assert!(!work.path(&format!("{RELEASE}/narrowcast.intoto.json")).exists());
}

#[test]
fn a_repack_keeps_the_verdict_and_a_conversion_only_the_lineage() {
    let work = prepared();
    work.run("batch jobs.toml").succeeds();
    let released = manifest(&work, RELEASE);
    work.run(&format!("repack {RELEASE} grouped --layout grouped --ep 2")).succeeds();
    work.run("repack grouped back --layout per-expert").succeeds();
    for folder in ["grouped", "back"] {
        work.run(&format!("check {folder}")).succeeds();
        let verdict = &manifest(&work, folder)["verification"];
        assert_eq!(verdict["mean_kl"], released["verification"]["mean_kl"]);
        assert_eq!(verdict["measured_sha256"], released["verification"]["checkpoint_sha256"]);
        let card = fs::read_to_string(work.path(&format!("{folder}/README.md"))).unwrap();
        assert!(card.contains("repacked from, which has the same values, passed") && !card.contains("Not measured"));
    }

    work.convert("back coarser --scheme mxfp4");
    let coarser = manifest(&work, "coarser");
    let lineage = coarser["lineage"].as_array().unwrap();
    let sources = Vec::from_iter(lineage.iter().map(|step| json!([step["source"]["name"], step["unchanged"]])));
    assert_eq!(json!(sources), json!([["source", true], ["source-a", true], ["grouped", null]]));
    assert!(lineage[0]["source"] == released["source"] && coarser.get("verification").is_none());
}

#[test]
fn a_repack_of_changed_files_has_no_verdict() {
    for file in ["model.safetensors", "generation_config.json"] {
        let work = prepared();
        work.run("batch jobs.toml").succeeds();
        match work.names_in(RELEASE).iter().find(|name| name.ends_with(".safetensors") && file.starts_with("model")) {
            Some(shard) => flip_a_bit(work.path(&format!("{RELEASE}/{shard}"))),
            None => work.write(&format!("{RELEASE}/{file}"), "{}"),
        }
        let run = work.run(&format!("repack {RELEASE} out --layout grouped --ep 2")).succeeds();
        assert!(run.stderr.contains("does not keep its verification"), "{run:?}");
        let repacked = manifest(&work, "out");
        assert!(repacked.get("verification").is_none() && repacked["lineage"][0]["unchanged"] == false);
    }
}

#[test]
fn verify_records_each_verdict_and_names_what_it_judged() {
    let work = prepared();
    work.convert("source out --scheme fp8-block");
    let verify =
        |flags: &str| work.verify(&format!("'{}' out --text ids.jsonl {flags}", work.path("source").display()));
    let untouched = files_of(work.path("out"));
    let report = verify("--html page.html");
    assert!(files_of(work.path("out")) == untouched);
    let page = fs::read_to_string(work.path("page.html")).unwrap();
    for (folder, side) in [("source", "judged_source"), ("out", "judged_candidate")] {
        let names = checked_names(&work, folder, &report[side]["files"]);
        assert!(names.contains(&"config.json".into()) && names.iter().any(|name| name.ends_with(".safetensors")));
        assert!(
            report[side]["files"]
                .as_array()
                .unwrap()
                .iter()
                .all(|file| page.contains(file["sha256"].as_str().unwrap()))
        );
    }
    assert!(page.contains(concat!("narrowcast ", env!("CARGO_PKG_VERSION"))));

    for (flags, passes) in [("--record --max-kl 1e-9", false), ("--record", true)] {
        verify(flags);
        let verdict = &manifest(&work, "out")["verification"];
        assert!(verdict["passed"] == passes && verdict["mean_kl"] == report["mean_kl"]);
        assert_eq!(work.run("check out").code, Some(i32::from(!passes)));
        assert_eq!(work.path("out/FAILED-VERIFICATION.txt").exists(), !passes);
        checked_names(&work, "out", &manifest(&work, "out")["files"]);
        assert!(!verdict.to_string().contains(work.path("").to_str().unwrap()));
    }
    assert!(files_of(work.path("out")).keys().eq(untouched.keys()));
    assert_eq!(work.convert("source out --scheme fp8-block")["outcome"], "up-to-date");
}

#[test]
fn a_verdict_is_not_recorded_where_it_would_be_false() {
    let work = prepared();
    work.convert("source out --scheme fp8-block");
    work.run("verify out out --text ids.jsonl --record").fails_with(&["like itself"]);
    work.run("verify out source --text ids.jsonl --record").fails_with(&["source: is not a folder that narrowcast"]);
    work.write("out/generation_config.json", "{}");
    work.run("verify source out --text ids.jsonl --record").fails_with(&["is not as its manifest has it"]);

    // A batch replaces only what a batch has made.
    work.convert(&format!("source {RELEASE} --scheme mxfp4"));
    work.verify(&format!("source {RELEASE} --text ids.jsonl --record"));
    assert!(work.run("batch jobs.toml").stderr.contains("--overwrite"));
}
