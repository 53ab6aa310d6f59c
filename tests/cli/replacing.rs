//! `--overwrite`: what it removes, what it spares, and what it never replaces.

use std::fs;

use serde_json::json;
use sha2::{Digest, Sha256};

use crate::support::{Model, Work, edit_json, files_of, read_json};

const FP8: &str = "source out --scheme fp8-block";
const MXFP4: &str = "source out --scheme mxfp4 --overwrite";

fn model() -> Model {
    Model::llama(128, [1, 1, 128], 128)
}

#[test]
fn only_the_old_checkpoints_own_files_are_removed_and_they_are_named() {
    let work = Work::with(&model());
    work.write("source/chat_template.jinja", "old");
    work.convert(&format!("{FP8} --shard-size 40kB"));
    let old = Vec::from_iter(files_of(work.path("out")).into_keys());
    fs::remove_file(work.path("source/chat_template.jinja")).unwrap();
    let users =
        ["tokenizer_train.py", "adapter_config.json", "adapter_model.safetensors", "vocab.notes", ".git/HEAD", "a/b/c"];
    users.iter().for_each(|name| work.write(&format!("out/{name}"), name));
    work.script("chmod 750 out").succeeds();

    let before = files_of(work.path("out"));
    assert_eq!(work.convert(&format!("{MXFP4} --dry-run"))["removed_files"], json!(old));
    let summary = work.run(&format!("convert {MXFP4} --dry-run")).succeeds().stdout;
    assert!(old.iter().all(|name| summary.contains(name)) && files_of(work.path("out")) == before);
    let report = work.convert(MXFP4);
    assert!(report["removed_files"] == json!(old) && report["warnings"].to_string().contains("LoRA"));

    let mut files = files_of(work.path("out"));
    users.iter().for_each(|name| assert_eq!(files.remove(*name).unwrap(), name.as_bytes()));
    work.convert("source fresh --scheme mxfp4");
    assert!(files == files_of(work.path("fresh")));
    assert_eq!(work.names_in("."), ["fresh", "out", "source"]);
    assert!(work.script("ls -ld out").stdout.starts_with("drwxr-x---"));
    assert_eq!(work.convert("source out --scheme mxfp4")["outcome"], "up-to-date");
}

#[test]
fn a_file_that_is_in_the_way_is_renamed_and_not_lost() {
    let work = Work::with(&model());
    work.write("source/additional_chat_templates/a.jinja", "new");
    for name in ["out/README.md", "out/README.md.replaced", "out/chat_template.jinja", "elsewhere/a.jinja"] {
        work.write(name, name);
    }
    work.script("ln -s ../elsewhere out/additional_chat_templates").succeeds();
    work.run(&format!("convert {FP8}")).fails_with(&["not empty", "--overwrite"]);
    let renamed = json!({
        "README.md": "README.md.replaced-2",
        "additional_chat_templates": "additional_chat_templates.replaced",
        "chat_template.jinja": "chat_template.jinja.replaced",
    });
    for flags in ["--dry-run", ""] {
        let report = work.convert(&format!("{MXFP4} {flags}"));
        assert_eq!((&report["renamed_files"], &report["removed_files"]), (&renamed, &json!([])));
    }
    assert_eq!(fs::read(work.path("out/README.md.replaced-2")).unwrap(), b"out/README.md");
    assert_eq!(fs::read(work.path("elsewhere/a.jinja")).unwrap(), b"elsewhere/a.jinja");
    work.run("check out").succeeds();
}

#[test]
fn a_conversion_that_fails_leaves_the_old_checkpoint_whole() {
    let work = Work::with(&model());
    work.convert(FP8);
    let before = files_of(work.path("out"));
    let mut broken = model();
    broken.tensor("model.norm.weight").map(|_, _| f32::NAN);
    broken.save(&work.path("source"));
    work.run(&format!("convert {MXFP4}")).fails_with(&["NaN"]);
    assert!(files_of(work.path("out")) == before);
    assert_eq!(work.names_in("."), ["out", "source"]);
}

#[test]
fn an_unquantized_checkpoint_that_we_did_not_write_is_never_replaced() {
    let work = Work::with(&model());
    work.convert(FP8);
    work.convert("source decoded --scheme bf16");
    // Saved over one of our outputs, whose records are left behind; saved over an unfinished one; as a pickle; and
    // under a name of its own.
    let mut tuned = model();
    tuned.tensor("model.norm.weight").map(|_, value| -value);
    work.script("cp -R decoded tuned && rm tuned/model*").succeeds();
    tuned.save_with(&work.path("tuned"), |_| 0);
    work.convert("source begun --scheme bf16 --part 0/1");
    tuned.save_with(&work.path("begun"), |_| 0);
    work.write("pickled/pytorch_model.bin", "weights");
    work.write("renamed/config.json", "{}");
    tuned.save_file(&work.path("renamed/ours-v2.safetensors"), |_| true);
    for original in ["source", "tuned", "begun", "pickled", "renamed"] {
        let before = files_of(work.path(original));
        for flags in ["", "--overwrite", "--overwrite --dry-run"] {
            let run = work.run(&format!("convert out {original} --scheme mxfp4 {flags}"));
            assert!(!run.stderr.contains("--overwrite"), "{run:?}");
            run.fails_with(&[original, "unquantized", "swapped"]);
        }
        assert!(files_of(work.path(original)) == before);
    }
    work.convert("out decoded --scheme mxfp4 --overwrite");

    // Not even a resume writes over them.
    work.convert("source resumed --scheme fp8-block --part 0/1");
    tuned.save_file(&work.path("resumed/model-00001-of-00001.safetensors"), |_| true);
    work.run("convert source resumed --scheme fp8-block").fails_with(&["unquantized"]);
}

#[test]
fn another_tools_quantized_checkpoint_is_replaced_unless_it_is_the_sources_origin() {
    let work = Work::with(&model());
    work.convert("source published --scheme fp8-block");
    work.script("rm published/narrowcast*").succeeds();
    work.write("published/hf_quant_config.json", "{}");
    work.convert("published smaller --scheme mxfp4");
    work.script("cp -R published moved").succeeds();
    work.run("convert smaller moved --scheme mxfp4 --overwrite").fails_with(&["made from", "swapped"]);
    let removed = work.convert("source published --scheme mxfp4 --overwrite")["removed_files"].to_string();
    assert!(removed.contains("hf_quant_config.json") && removed.contains("model-00001"));
    work.run("check published").succeeds();
}

#[test]
fn the_working_directory_is_replaced_from_within() {
    let work = Work::with(&model());
    work.convert(FP8);
    work.script("cd out && narrowcast convert ../source . --scheme mxfp4 --overwrite && narrowcast check .").succeeds();
    assert_eq!(read_json(work.path("out/narrowcast.json"))["recipe"]["scheme"], "mxfp4");
    assert_eq!(work.names_in("."), ["out", "source"]);
}

#[test]
fn an_earlier_releases_output_is_not_up_to_date_if_today_would_write_it_otherwise() {
    let work = Work::with(&Model::of("granitemoe"));
    work.convert(FP8);
    work.script("grep -v transformers_weights out/config.json > c && mv c out/config.json").succeeds();
    let config = fs::read(work.path("out/config.json")).unwrap();
    edit_json(work.path("out/narrowcast.json"), |manifest| {
        manifest["program"] = "narrowcast 0.1.0".into();
        let record = manifest["files"].as_array_mut().unwrap().last_mut().unwrap();
        record["bytes"] = config.len().into();
        record["sha256"] = hex::encode(Sha256::digest(&config)).into();
    });
    work.run(&format!("convert {FP8}")).fails_with(&["0.1.0", "config.json", "--overwrite"]);
}

#[test]
fn a_url_is_no_place_to_write() {
    let work = Work::with(&Model::moe(2, 128));
    work.write("jobs.toml", "output = 'gs://bucket/x'\nsources = ['source']\n[recipes.a]\nscheme = 'mxfp4'");
    for command in [
        "convert source s3://bucket/x --scheme mxfp4",
        "convert source s3:/bucket/x --scheme mxfp4 --dry-run",
        "convert source out --scheme mxfp4 --scratch s3://bucket/x",
        "convert https://example.com/org/model out --scheme mxfp4",
        "repack source hf://org/name --layout stacked",
        "convert source user@host:models --scheme mxfp4",
        "finish s3://bucket/x",
        "batch jobs.toml",
        "logits source --out s3://bucket/x",
        "reference source --out s3://bucket/x",
        "capacity source --html s3://bucket/x.html",
    ] {
        work.run(command).fails_with(&["is a URL"]);
    }
    assert_eq!(work.names_in("."), ["jobs.toml", "source"]);
}
