//! The output folder: the manifest, repeats, resume and overwriting.

use std::fs::{self, File};

use serde_json::json;
use sha2::{Digest, Sha256};

use crate::support::{Model, Work, count, files_of, flip_a_bit, read_json, relative_error};

const COMMAND: &str = "convert source out --scheme fp8-block --shard-size 100kB";
const FIRST_SHARD_TENSOR: &str = "model.embed_tokens.weight";

fn model() -> Model {
    Model::of("llama")
}

/// Runs under a limit on file size that the first shard fits and the second does not.
fn interrupted(signal_handling: &str) -> Work {
    let work = Work::with(&model());
    // POSIX counts this limit in blocks of 512 bytes.
    let run = work.script(&format!("{signal_handling}; ulimit -c 0; ulimit -f 200; narrowcast {COMMAND} --threads 1"));
    assert_ne!(run.code, Some(0));
    assert!(!work.path("out/config.json").exists() && !work.path("out/model.safetensors.index.json").exists());
    if signal_handling.starts_with("trap") {
        run.fails_with(&["model-00002", "same command"]);
    }
    work
}

fn uninterrupted() -> std::collections::BTreeMap<String, Vec<u8>> {
    let work = Work::with(&model());
    work.run(COMMAND).succeeds();
    files_of(work.path("out"))
}

/// Changes one value that the fingerprint's samples miss.
fn retrain_slightly(work: &Work) {
    let mut changed = model();
    changed.tensors.get_mut(FIRST_SHARD_TENSOR).unwrap().data[1000] ^= 1;
    changed.save(&work.path("source"));
}

#[test]
fn the_bytes_depend_on_no_thread_count_instruction_set_or_memory_limit() {
    let work = Work::with(&Model::llama(128, [1, 1, 128], 8320));
    for scheme in ["fp8-block --scales float", "mxfp4"] {
        let flags = ["--threads 1 --kernels scalar", "--threads 7", "--threads 2 --memory 32MiB", "--kernels portable"];
        let outputs = flags.map(|flags| {
            work.converted(&format!("--scheme {scheme} --shard-size 1MB {flags}"));
            files_of(work.path("out"))
        });
        assert!(outputs.iter().all(|files| *files == outputs[0]));
    }
}

#[test]
fn the_manifest_has_every_hash_and_every_error() {
    let work = Work::with(&model());
    work.write("source/tokenizer.json", "{}");
    let report = work.run(&format!("{COMMAND} --json")).json();
    let mut files = files_of(work.path("out"));
    let text = String::from_utf8(files.remove("narrowcast.json").unwrap()).unwrap();
    assert!(!text.contains(work.path("").to_str().unwrap()));
    let manifest = read_json(work.path("out/narrowcast.json"));
    for file in manifest["files"].as_array().unwrap() {
        let bytes = files.remove(file["name"].as_str().unwrap()).unwrap();
        assert_eq!(
            (&file["sha256"], &file["bytes"]),
            (&json!(hex::encode(Sha256::digest(&bytes))), &json!(bytes.len()))
        );
    }
    assert!(files.is_empty());
    assert_eq!(manifest["recipe"]["scheme"], "fp8-block");

    let source = model().decoded();
    let out = work.load("out");
    let decoded = out.decoded();
    let records = manifest["tensors"].as_array().unwrap();
    assert_eq!(records.len(), source.len());
    for record in records {
        let name = record["name"].as_str().unwrap();
        assert!(
            (record["relative_error"].as_f64().unwrap() - relative_error(&source[name], &decoded[name])).abs() < 1e-6
        );
    }
    assert_eq!(report["weight_bytes"], out.tensors.values().map(|tensor| tensor.data.len()).sum::<usize>());
}

#[test]
fn shards_keep_to_their_size() {
    let work = Work::with(&model());
    let report = work.convert("source out --scheme mxfp4 --shard-size 0.2MB");
    let shards: Vec<_> =
        files_of(work.path("out")).into_iter().filter(|(name, _)| name.ends_with(".safetensors")).collect();
    assert!(shards.len() > 3 && report["shards"] == shards.len());
    assert!(
        shards
            .iter()
            .all(|(_, bytes)| bytes.len() - 8 - u64::from_le_bytes(*bytes.first_chunk().unwrap()) as usize <= 200_000)
    );
}

#[test]
fn a_dry_run_writes_nothing_and_foretells_the_sizes() {
    let work = Work::with(&Model::of("granitemoe"));
    let planned = work.convert("source out --scheme mxfp4-fp8 --dry-run");
    assert!(!work.path("out").exists() && planned["outcome"] == "planned");
    let written = work.convert("source out --scheme mxfp4-fp8");
    assert!(
        ["weight_bytes", "roles", "engines", "quantized_share"]
            .iter()
            .all(|key| !planned[key].is_null() && planned[key] == written[key])
    );
    assert!(written["quantized_share"].as_f64().unwrap() > 0.9);
}

#[test]
fn the_summary_has_sizes_errors_verdicts_and_the_serve_command() {
    let text = Work::with(&model()).run(COMMAND).succeeds().stdout;
    assert!(
        ["2.5 MB -> 1.3 MB", "%  model.layers.", "sglang        loads; tp 1, 2", "vllm serve out"]
            .iter()
            .all(|part| text.contains(part)),
        "{text}"
    );
}

#[test]
fn a_closed_pipe_ends_quietly() {
    let work = Work::with(&model());
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = work.shell("narrowcast inspect source").stdout(writer).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty());
}

#[test]
fn a_rerun_after_a_kill_or_a_full_disk_continues_to_the_same_bytes() {
    for signal_handling in ["true", "trap '' XFSZ"] {
        let work = interrupted(signal_handling);
        assert_eq!(work.run(&format!("{COMMAND} --json")).json()["reused_shards"], 1);
        assert!(files_of(work.path("out")) == uninterrupted());
    }
}

#[test]
fn a_resume_does_not_trust_a_shard_or_a_receipt_that_was_damaged_meanwhile() {
    for folder in ["out", "out/.narrowcast"] {
        let work = interrupted("true");
        let mut names = work.names_in(folder).into_iter();
        flip_a_bit(work.path(folder).join(names.find(|name| name.starts_with("model-00001")).unwrap()));
        assert_eq!(work.run(&format!("{COMMAND} --json")).json()["reused_shards"], 0);
        assert!(files_of(work.path("out")) == uninterrupted());
    }
}

#[test]
fn a_resume_after_a_change_is_refused_and_says_what_differs() {
    let work = interrupted("true");
    work.run(&format!("{COMMAND} --scales float")).fails_with(&["recipe differs", "scales", "--overwrite"]);
    work.write("source/tokenizer.json", "{}");
    work.run(COMMAND).fails_with(&["source differs"]);
    fs::remove_file(work.path("source/tokenizer.json")).unwrap();
    retrain_slightly(&work);
    work.run(COMMAND).fails_with(&["source differs", "model-00001"]);
    // Saved again with the same values, it is the same source.
    model().save(&work.path("source"));
    assert_eq!(work.run(&format!("{COMMAND} --json")).json()["reused_shards"], 1);
}

#[test]
fn repeating_a_finished_command_succeeds_and_touches_nothing() {
    let work = Work::with(&model());
    let first = work.run(&format!("{COMMAND} --json")).json();
    let modified = || work.path("out/config.json").metadata().unwrap().modified().unwrap();
    let before = modified();
    assert!(!first["worst_tensors"].as_array().unwrap().is_empty());
    work.write("out/notes.txt", "mine");
    let again = work.run(&format!("{COMMAND} --json")).json();
    assert_eq!(
        (&again["outcome"], &again["worst_tensors"], modified()),
        (&json!("up-to-date"), &first["worst_tensors"], before)
    );

    retrain_slightly(&work);
    work.run(COMMAND).fails_with(&["source differs"]);
    work.run(&format!("{COMMAND} --overwrite")).succeeds();
    assert!(work.load("out").tensors[FIRST_SHARD_TENSOR] == work.load("source").tensors[FIRST_SHARD_TENSOR]);
}

#[test]
fn a_repeat_restores_a_missing_file_but_asks_before_replacing_a_changed_one() {
    let work = Work::with(&model());
    work.script(&format!("narrowcast {COMMAND} && rm out/model-00003* && narrowcast {COMMAND}")).succeeds();
    assert!(files_of(work.path("out")) == uninterrupted());
    for (damage, name) in
        [("echo >> out/config.json", "config.json"), ("touch out/model.safetensors", "model.safetensors")]
    {
        work.script(&format!("{damage}; narrowcast {COMMAND}")).fails_with(&[name, "--overwrite"]);
        let report = work.run(&format!("{COMMAND} --overwrite --json")).json();
        let mut files = files_of(work.path("out"));
        assert_eq!(files.remove("model.safetensors.replaced").is_some(), name == "model.safetensors");
        assert!(files == uninterrupted() && report["reused_shards"] == count(&report["shards"]));
    }
}

#[test]
fn other_content_needs_overwrite_which_spares_what_no_loader_reads() {
    let work = Work::with(&model());
    for name in ["notes.txt", "old.safetensors", "chat_template.jinja", "config.json"] {
        work.write(&format!("out/{name}"), "old");
    }
    let before = files_of(work.path("out"));
    work.run(COMMAND).fails_with(&["not empty", "--overwrite"]);
    work.run("convert source out --scheme fp8-block --tp 3 --overwrite").fails_with(&["heads"]);
    assert_eq!(files_of(work.path("out")), before);

    work.convert("source out --scheme mxfp4 --overwrite");
    work.run(COMMAND).fails_with(&["recipe differs"]);
    work.run(&format!("{COMMAND} --overwrite")).succeeds();
    let mut files = files_of(work.path("out"));
    assert!(
        ["notes.txt", "old.safetensors", "chat_template.jinja.replaced", "config.json.replaced"]
            .iter()
            .all(|name| files.remove(*name).is_some())
            && files == uninterrupted()
    );
}

#[test]
fn the_source_is_never_touched() {
    let work = Work::with(&model());
    work.script("ln -s source alias; mkdir links out; cd links; ln -s ../source/* .; cd ../out; ln -s ../source/* .")
        .succeeds();
    let before = files_of(work.path("source"));
    for paths in
        ["source source", "source alias/", "source source/fp8", "source .", "source new/../source", "links source"]
    {
        work.run(&format!("convert {paths} --scheme mxfp4 --overwrite")).fails_with(&["overlaps the source"]);
    }
    work.run("convert source out --scheme mxfp4 --overwrite").fails_with(&["unquantized"]);
    work.script("rm out/*.safetensors && narrowcast convert source out --scheme mxfp4 --overwrite").succeeds();
    assert!(files_of(work.path("source")) == before);
}

#[test]
fn two_conversions_cannot_share_a_folder() {
    let work = Work::with(&model());
    fs::create_dir(work.path("out")).unwrap();
    let other = File::open(work.path("out")).unwrap();
    other.lock().unwrap();
    work.run(COMMAND).fails_with(&["another conversion is writing"]);
}

#[test]
fn free_space_is_checked_before_anything_is_written() {
    const SIZE: u64 = 8 << 40;
    let work = Work::new();
    work.write("source/config.json", r#"{"architectures": ["Huge"]}"#);
    let header = json!({"huge": {"dtype": "BF16", "shape": [SIZE / 2], "data_offsets": [0, SIZE]}}).to_string();
    work.write("source/model.safetensors", [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat());
    // A sparse file, which takes no room.
    File::options()
        .write(true)
        .open(work.path("source/model.safetensors"))
        .unwrap()
        .set_len(8 + header.len() as u64 + SIZE)
        .unwrap();
    work.refuses("--scheme bf16", &["free space", "8.8 TB"]);
}
