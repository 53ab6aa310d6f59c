//! Which files of the source reach the output, which people upload as it is.

use std::fs;

use serde_json::json;

use crate::support::{Model, Work, edit_json, files_of, read_json};

const FLAGS: &str = "--scheme fp8-block";
const SECRET: &str = "hunter2";

fn prepared() -> Work {
    Work::with(&Model::llama(128, [1, 1, 128], 128))
}

#[track_caller]
fn assert_absent(work: &Work, folder: &str, text: &str) {
    for (name, bytes) in files_of(work.path(folder)) {
        assert!(!String::from_utf8_lossy(&bytes).contains(text), "{name} holds {text}");
    }
}

#[test]
fn only_what_a_loader_reads_and_the_licence_are_copied() {
    let work = prepared();
    let copied = "1_Pooling/config.json LICENSE NOTICE.txt additional_chat_templates/tools.jinja chat_template.jinja \
                  generation_config.json merges.txt preprocessor_config.json tiktoken.model tokenizer.json";
    let left = "secrets.env .env wandb/run/config.json train.jsonl model.sig SHA256SUMS eval_results.json license.key \
                tokenizer_train.py tokenizer.json.bak vocab.notes modeling_unused.py checkpoint-5/tokenizer.json \
                trainer_state.json pytorch_model.bin x.safetensors recipe.yaml original/params.json";
    let content = |name: &str| [b"\xEF\xBB\xBF\r\n\xFF", name.as_bytes()].concat();
    copied.split(' ').for_each(|name| work.write(&format!("source/{name}"), content(name)));
    left.split(' ').for_each(|name| work.write(&format!("source/{name}"), SECRET));
    work.write("source/.git/config", SECRET);
    work.write("source/calibration.jsonl", json!({"input_ids": [1, 2, 3], "user": SECRET}).to_string());

    let report = work.convert(&format!("source out {FLAGS} --calibration source/calibration.jsonl"));
    assert_absent(&work, "out", SECRET);
    copied.split(' ').for_each(|name| assert_eq!(fs::read(work.path("out").join(name)).unwrap(), content(name)));
    assert_eq!(report["copied_files"], json!(Vec::from_iter(copied.split(' '))));
    assert!(left.split(' ').chain([".git/"]).all(|name| report["skipped_files"].to_string().contains(name)));
    let summary = work.run(&format!("convert source other {FLAGS} --dry-run")).succeeds().stdout;
    assert!(
        ["Copied", "tiktoken.model", "Not copied", "secrets.env", "wandb/"].iter().all(|word| summary.contains(word))
    );
}

#[test]
fn code_comes_with_what_it_imports_and_modules_with_their_weights() {
    let work = prepared();
    edit_json(work.path("source/config.json"), |config| {
        config["auto_map"] = json!({"AutoModel": "modeling_x.Model", "AutoConfig": "org/other--private.Config"})
    });
    let modules = json!([{"path": "", "type": "sentence_transformers.models.Transformer"}, {"path": "2_Dense"}]);
    let copied = [
        ("2_Dense/config.json", "{}"),
        ("2_Dense/model.safetensors", ""),
        ("kernels/__init__.py", ""),
        ("kernels/fused.py", "from ..layers import Norm"),
        ("layers.py", "from .modeling_x import Model\nfrom .kernels import fused"),
        ("modeling_x.py", "import secrets\nfrom .layers import Block"),
        ("modules.json", &modules.to_string()),
        ("own.vocab", ""),
        ("tokenization_x.py", "VOCAB_FILES_NAMES = {\"vocab_file\": \"own.vocab\"}"),
        ("tokenizer_config.json", r#"{"auto_map": {"AutoTokenizer": ["tokenization_x.Tokenizer", null]}}"#),
    ];
    copied.iter().for_each(|(name, text)| work.write(&format!("source/{name}"), text));
    for name in ["secrets.py", "private.py", "train.py", "kernels/bench.py", "2_Dense/notes.txt"] {
        work.write(&format!("source/{name}"), SECRET);
    }
    assert_eq!(work.convert(&format!("source out {FLAGS}"))["copied_files"], json!(copied.map(|(name, _)| name)));
    assert_absent(&work, "out", SECRET);
}

#[test]
fn include_adds_files_but_nothing_that_would_mislead_a_loader() {
    let work = Work::with(&Model::moe(2, 128));
    for name in ["a.png", "figures/b.png", "docs/deep/c.md", ".gitattributes", ".env", "hf_quant_config.json"] {
        work.write(&format!("source/{name}"), name);
    }
    let copied = |flags: &str| work.convert(&format!("source out {FLAGS} --dry-run {flags}"))["copied_files"].clone();
    assert_eq!(copied("--include '*.png'"), json!(["a.png"]));
    assert_eq!(copied("--include '**/*.png' --include ./docs/"), json!(["a.png", "docs/deep/c.md", "figures/b.png"]));
    assert_eq!(copied("--include '*' --include .gitattributes"), json!([".gitattributes", "a.png"]));
    for (pattern, word) in [
        ("*.txt", "matches no file"),
        ("hf_quant_config.json", "matches no file"),
        ("../x", "leaves"),
        ("[", "not a valid"),
    ] {
        work.refuses(&format!("{FLAGS} --include '{pattern}'"), &["--include", word]);
    }
    work.write("recipe.toml", "scheme = 'fp8-block'\ninclude = 'figures'");
    work.convert("source out --recipe recipe.toml");
    work.run("repack out stacked --layout stacked --include 'figures/*'").succeeds();
    assert_eq!(fs::read(work.path("stacked/figures/b.png")).unwrap(), b"figures/b.png");
}

#[test]
fn links_are_followed_within_the_source_and_into_a_hub_cache_only() {
    let work = prepared();
    for name in ["private/key", "private/tokenizer.json", "private/templates/a.jinja"] {
        work.write(name, SECRET);
    }
    work.write("private/card", format!("---\nlicense: {SECRET}\n---\n"));
    work.write("cache/models--org--model/blobs/etag", "{}");
    work.write("source/legal/terms", "Terms");
    work.script(
        "cd source && ln -s ../private/key LICENSE && ln -s ../private/tokenizer.json . && ln -s ../private/card README.md \
         && ln -s ../private/templates additional_chat_templates && ln -s legal/terms NOTICE \
         && ln -s ../cache/models--org--model/blobs/etag vocab.json",
    )
    .succeeds();
    let report = work.convert(&format!("source out {FLAGS} --include '*.json'"));
    assert_eq!(report["copied_files"], json!(["NOTICE", "vocab.json"]));
    assert!(report["warnings"].to_string().contains("--include tokenizer.json"));
    assert_absent(&work, "out", SECRET);
    work.convert(&format!("source asked {FLAGS} --include tokenizer.json"));
    assert_eq!(fs::read_to_string(work.path("asked/tokenizer.json")).unwrap(), SECRET);
}

#[test]
fn no_local_path_reaches_the_output() {
    let work = Work::with(&Model::of("gemma3"));
    let path = format!("/home/{SECRET}/runs/base");
    edit_json(work.path("source/config.json"), |config| {
        config["_name_or_path"] = path.clone().into();
        config["text_config"]["_name_or_path"] = format!("{SECRET}/relative").into();
    });
    let huge = "1000000000000000019884624838656";
    let settings = format!(r#"{{"name_or_path": "{path}", "vocab_file": "{path}/v", "model_max_length": {huge}}}"#);
    work.write("source/tokenizer_config.json", settings);
    work.write("source/preprocessor_config.json", json!({"tower": {"from": path}}).to_string());
    work.write("source/README.md", format!("---\nlicense_link: {path}/LICENSE\n---\nA fine-tune of [{path}](x)."));
    let source = work.path("source").display().to_string();
    let report = work.convert(&format!("'{source}' out {FLAGS}"));
    assert_absent(&work, "out", SECRET);
    assert_absent(&work, "out", &source);
    assert_eq!(report["files_without_local_paths"].as_array().unwrap().len(), 4);
    assert!(fs::read_to_string(work.path("out/tokenizer_config.json")).unwrap().contains(&format!(": {huge}\n")));
    assert_eq!(read_json(work.path("out/preprocessor_config.json")), json!({"tower": {"from": "base"}}));
    work.refuses(&format!("{FLAGS} --base-model {path}"), &["Hub id"]);

    let mut experts = Model::moe(2, 128);
    experts.config["_name_or_path"] = path.into();
    experts.save(&work.path("experts"));
    work.run("repack experts grouped --layout grouped --ep 2").succeeds();
    assert_absent(&work, "grouped", SECRET);
}

#[test]
fn a_file_that_is_not_copied_stops_neither_a_run_nor_a_rerun() {
    let work = prepared();
    work.script(
        "cd source && mkdir wandb && ln -s nowhere wandb/latest-run && ln -s nowhere debug.log && ln -s .. wandb/up \
         && ln -s self self && mkfifo pipe && echo 1 > train.log && echo 1 > optimizer.safetensors",
    )
    .succeeds();
    if cfg!(target_os = "linux") {
        work.script(r#"touch "source/$(printf 'caf\351')""#).succeeds();
    }
    work.convert(&format!("source out {FLAGS}"));
    work.script("cd source && echo 2 >> train.log && echo 2 >> optimizer.safetensors && touch new.txt").succeeds();
    assert_eq!(work.convert(&format!("source out {FLAGS}"))["outcome"], "up-to-date");
}
