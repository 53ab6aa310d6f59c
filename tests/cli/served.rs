//! A candidate whose weights are sound, and whose other files would change what a server answers.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Model, Work, edit_json, flip_a_bit};

const VERIFY: &str = "source out --text ids.jsonl";
const TEMPLATE: &str = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}{% if add_generation_prompt %}assistant{% endif %}";

fn prepared() -> Work {
    let work = Work::with(&Model::lively_and_plain("llama"));
    work.write_ids("ids.jsonl", &[64]);
    work.add_tokenizer("source", &["user", "assistant", "rare", "rarer"]);
    work.write("source/tokenizer_config.json", json!({"eos_token": "rare", "chat_template": TEMPLATE}).to_string());
    work.write(
        "source/generation_config.json",
        json!({"eos_token_id": [2, 3], "temperature": 0.6, "top_k": 50}).to_string(),
    );
    work.write("source/preprocessor_config.json", json!({"image_mean": [0.5]}).to_string());
    work
}

/// The failures of a fresh conversion, after a change to it.
fn failures_after(work: &Work, change: impl FnOnce()) -> String {
    work.converted("--scheme fp8-block --kv-scales --calibration ids.jsonl");
    fs::remove_file(work.path("out/narrowcast.json")).unwrap();
    change();
    work.verify(VERIFY)["failures"].to_string()
}

#[test]
fn a_changed_setting_fails_and_is_named() {
    let work = prepared();
    let wrong_role = TEMPLATE.replace("%}assistant{%", "%}user{%");
    let cases = [
        ("config.json", "/eos_token_id", json!(5), "end token"),
        ("config.json", "/max_position_embeddings", json!(128), "context length"),
        (
            "config.json",
            "/quantization_config/ignore",
            json!(["model.layers.0.mlp.down_proj"]),
            "layers.0.mlp.down_proj",
        ),
        ("generation_config.json", "/eos_token_id", json!(2), "end token"),
        ("generation_config.json", "/temperature", json!(1.0), "temperature"),
        ("preprocessor_config.json", "/image_mean", json!([0.4]), "image_mean"),
        ("tokenizer_config.json", "/eos_token", json!("rarer"), "eos_token"),
        ("tokenizer_config.json", "/chat_template", json!(wrong_role), "generation prompt"),
        ("tokenizer_config.json", "/chat_template", json!("{{ messages }}"), "renders a chat"),
        ("tokenizer_config.json", "/chat_template", json!("{% if"), "cannot be read"),
        ("tokenizer_config.json", "/chat_template", Value::Null, "no chat template"),
        (
            "tokenizer.json",
            "/model/vocab",
            json!({"?": 0, "user": 1, "assistant": 2, "rare": 4, "rarer": 3}),
            "gives the id 3",
        ),
        ("tokenizer.json", "/pre_tokenizer/type", json!("Whitespace"), "splits"),
    ];
    for (file, pointer, value, cause) in cases {
        let set = |document: &mut Value| *document.pointer_mut(pointer).unwrap() = value;
        let failures = failures_after(&work, || edit_json(work.path(&format!("out/{file}")), set));
        assert!(failures.contains(cause), "{file} {pointer}: {failures}");
    }
    for (file, cause) in [
        ("tokenizer.json", "no tokenizer"),
        ("generation_config.json", "end token"),
        ("preprocessor_config.json", "has no"),
    ] {
        let failures = failures_after(&work, || fs::remove_file(work.path(&format!("out/{file}"))).unwrap());
        assert!(failures.contains(cause), "{file}: {failures}");
    }
}

#[test]
fn files_that_were_only_saved_again_pass() {
    let work = prepared();
    let failures = failures_after(&work, || {
        work.write("out/chat_template.jinja", TEMPLATE);
        work.write(
            "out/tokenizer_config.json",
            json!({"eos_token": {"content": "rare"}, "pad_token": "rare"}).to_string(),
        );
        work.write(
            "out/generation_config.json",
            json!({"eos_token_id": [3, 2], "temperature": 0.6, "top_p": 1}).to_string(),
        );
        edit_json(work.path("out/tokenizer.json"), |tokenizer| tokenizer["version"] = "1.0".into());
    });
    assert_eq!(failures, "[]");
}

#[test]
fn kv_scales_must_suit_what_is_cached() {
    let work = prepared();
    for (factor, cause) in
        [(f32::NAN, "is NaN"), (0.0, "is 0"), (-1.0, "positive"), (0.1, "clips"), (1000.0, "caches none over")]
    {
        let failures = failures_after(&work, || {
            let mut out = work.load("out");
            out.tensor("model.layers.1.self_attn.v_scale").map(|_, scale| scale * factor);
            out.save(&work.path("out"));
        });
        assert!(failures.contains("layers.1.self_attn.v_scale") && failures.contains(cause), "{factor}: {failures}");
    }
}

#[test]
fn a_file_that_is_not_as_it_was_written_fails_only_if_it_is_served() {
    let work = prepared();
    work.converted("--scheme mxfp4");
    work.write("out/README.md", "edited");
    assert!(work.verify(VERIFY)["warnings"].to_string().contains("README.md"));
    assert_eq!(work.verify(VERIFY)["passed"], true);
    let shard = work.names_in("out").into_iter().find(|name| name.ends_with(".safetensors")).unwrap();
    flip_a_bit(work.path(&format!("out/{shard}")));
    assert!(work.verify(VERIFY)["failures"].to_string().contains("SHA-256"));
}
