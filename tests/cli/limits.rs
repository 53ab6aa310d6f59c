//! Odd names, left-over files, and models whose tables alone pass the limit on memory.

use serde_json::json;

use crate::support::{Model, Work};

#[test]
fn too_many_tensors_are_refused_before_their_headers_are_read() {
    let work = Work::with(&Model::of("llama"));
    let names =
        serde_json::Map::from_iter((0..100_000).map(|number| (format!("t{number}"), json!("absent.safetensors"))));
    work.write("source/model.safetensors.index.json", json!({"weight_map": names}).to_string());
    work.refuses("--scheme mxfp4 --memory 100MiB", &["--memory"]);
}

#[test]
fn a_finished_file_takes_the_place_of_what_a_killed_run_left() {
    let work = Work::with(&Model::lively("llama"));
    work.write_ids("ids.jsonl", &[4]);
    for name in [".narrowcast-l.safetensors.abc123", ".narrowcast-other.abc123"] {
        work.write(&format!("saved/{name}"), "half");
    }
    work.run("logits source --text ids.jsonl --out saved/l.safetensors").succeeds();
    assert_eq!(work.names_in("saved"), [".narrowcast-other.abc123", "l.safetensors"]);
}

#[test]
fn a_printed_command_names_the_real_path() {
    let work = Work::with(&Model::of("llama"));
    for name in ["a\tb", "a\nb", "two  spaces %s\\\u{1b}"] {
        let mut shell = work.shell("narrowcast convert source \"$OUT\" --scheme fp8-block");
        let summary = String::from_utf8(shell.env("OUT", name).output().unwrap().stdout).unwrap();
        let command = summary.lines().find(|line| line.contains("vllm serve")).unwrap();
        assert_eq!(work.script(&format!("vllm() {{ printf %s \"$2\"; }}; {command}")).succeeds().stdout, name);
    }
}

#[test]
fn a_job_files_errors_name_its_keys() {
    let work = Work::with(&Model::lively("llama"));
    work.write_ids("ids.jsonl", &[4]);
    let head = "output = 'out'\nsources = 'source'\n[recipes.a]\nscheme = 'fp8-block'\nverify.text = 'ids.jsonl'\n";
    for (setting, key) in
        [("verify.min_top1 = 90", "verify.min_top1 90"), ("verify.length = 0", "verify.length 0"), ("tp = 0", ": tp 0")]
    {
        work.write("jobs.toml", format!("{head}{setting}"));
        work.run("batch jobs.toml").fails_with(&[key]);
    }
}

#[test]
fn junit_holds_only_what_xml_allows() {
    let work = Work::with(&Model::lively("llama"));
    work.write_ids("ids.jsonl", &[4]);
    let jobs =
        "output = 'out'\nsources = 'source'\n[recipes.\"<&\\uffff\"]\nscheme = 'bf16'\nverify.text = 'ids.jsonl'";
    work.write("jobs.toml", jobs);
    work.run("batch jobs.toml").succeeds();
    assert!(std::fs::read_to_string(work.path("out/results.xml")).unwrap().contains("name=\"source-&lt;&amp; \""));
}
