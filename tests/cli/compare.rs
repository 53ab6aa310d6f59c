//! `compare`: several candidates beside one source.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Model, Work, count};

fn prepared(schemes: &[&str]) -> Work {
    let work = Work::with(&Model::lively_and_plain("qwen3_moe"));
    work.write_ids("ids.jsonl", &[48; 8]);
    for scheme in schemes {
        work.convert(&format!("source {scheme} --scheme {scheme}"));
    }
    work
}

fn compare(work: &Work, arguments: &str) -> Value {
    work.run(&format!("compare source --text ids.jsonl --json {arguments}")).json()
}

#[test]
fn each_candidate_has_the_figures_that_verify_gives_it() {
    let schemes = ["mxfp4", "fp8-block", "int4"];
    let work = prepared(&schemes);
    for flags in ["", "--activations=false"] {
        let report = compare(&work, &format!("{} {flags}", schemes.join(" ")));
        for (candidate, scheme) in report["candidates"].as_array().unwrap().iter().zip(schemes) {
            let verified = work.verify(&format!("source {scheme} --text ids.jsonl {flags}"));
            for key in ["mean_kl", "top1", "kl_standard_error", "perplexity"] {
                let [found, expected] = [candidate, &verified].map(|figures| figures[key].as_f64().unwrap());
                assert!((found - expected).abs() <= 1e-6 * expected, "{scheme} {flags} {key}: {found}, {expected}");
            }
            assert_eq!(candidate["p99_kl"], verified["kl_percentiles"]["p99"]);
            let bytes: usize = work.load(scheme).tensors.values().map(|tensor| tensor.data.len()).sum();
            assert_eq!(count(&candidate["weight_bytes"]), bytes as u64);
        }
        assert_eq!(report["best"], 1);
    }
}

#[test]
fn a_difference_is_real_only_beyond_its_paired_error() {
    let work = prepared(&["mxfp4", "fp8-block"]);
    let mut twin = work.load("mxfp4");
    twin.tensor("model.layers.0.input_layernorm.weight")
        .map(|index, value| if index == 0 { 1.02 * value } else { value });
    twin.save(&work.path("twin"));
    let report = compare(&work, "mxfp4 twin fp8-block");
    let differences = report["differences"].as_array().unwrap();
    assert_eq!(Vec::from_iter(differences.iter().map(|pair| &pair["is_real"])), [true, true, false]);
    let of_twins = differences[2]["standard_error"].as_f64().unwrap();
    assert!(of_twins > 0.0 && of_twins < report["candidates"][0]["kl_standard_error"].as_f64().unwrap() / 2.0);
    assert!(work.run("compare source mxfp4 twin --text ids.jsonl").succeeds().stdout.contains("cannot tell it from"));
}

#[test]
fn the_assistants_turns_are_scored_apart() {
    let work = prepared(&["mxfp4", "nvfp4"]);
    work.add_tokenizer("source", &["user", "assistant", "a", "b", "end"]);
    let template = "{% for m in messages %}{{ m.role }} {{ m.content }} end {% endfor %}{% if add_generation_prompt %}assistant {% endif %}";
    work.write("source/chat_template.jinja", template);
    let chat = json!({"messages": [{"role": "user", "content": "a b a b"}, {"role": "assistant", "content": "b b a"}]});
    work.write("chats.jsonl", format!("{chat}\n"));
    let report = work.run("compare source mxfp4 nvfp4 --text chats.jsonl --json").json();
    let expected = &work.verify("source nvfp4 --text chats.jsonl")["assistant"];
    let found = &report["candidates"][1]["assistant"];
    assert!(count(&found["tokens"]) == count(&expected["tokens"]) && found["mean_kl"] == expected["mean_kl"]);
}

#[test]
fn another_model_is_refused_and_a_name_stays_text() {
    let work = prepared(&["mxfp4"]);
    Model::of("llama").save(&work.path("other"));
    work.run("compare source mxfp4 other --text ids.jsonl").fails_with(&["other", "another family"]);
    work.run("compare source ids.jsonl").fails_with(&["ids.jsonl", "no folder"]);
    work.convert("source '<i>' --scheme fp8-block");
    compare(&work, "mxfp4 '<i>' --html page.html");
    let page = fs::read_to_string(work.path("page.html")).unwrap();
    assert!(page.contains("<svg") && page.contains("&lt;i&gt;") && !page.contains("<i>"));
}
