//! Quantizing the embedding and the head.

use serde_json::json;

use crate::support::{Model, Work, assert_close, count, statuses};

const EMBEDDING: &str = "model.embed_tokens";
const HEAD: &str = "lm_head";

fn recipe(work: &Work, rules: &[(&str, &str)]) {
    let rules = rules.iter().map(|(selection, scheme)| format!("[[rule]]\n{selection}\nscheme = '{scheme}'\n"));
    work.write("recipe.toml", format!("scheme = 'int4'\n{}", String::from_iter(rules)));
}

fn tied() -> Model {
    let mut model = Model::lively_and_plain("qwen3");
    model.config["tie_word_embeddings"] = true.into();
    model.tensors.remove("lm_head.weight");
    model
}

#[test]
fn both_are_quantized_only_where_a_rule_singles_them_out() {
    let mut source = tied();
    source.config["tie_word_embeddings"] = false.into();
    source.add("lm_head.weight", &source.tensors["model.embed_tokens.weight"].shape.clone());
    let work = Work::with(&source);
    for (selection, expected) in [
        ("", [false, false]),
        ("names = '*'", [false, false]),
        ("names = 'model'", [false, false]),
        ("names = '*embed_tokens'", [true, false]),
        ("roles = 'lm-head'", [false, true]),
        ("roles = ['embedding', 'lm-head']", [true, true]),
    ] {
        recipe(&work, &[(selection, "int4")]);
        let out = work.converted("--recipe recipe.toml");
        assert_eq!([EMBEDDING, HEAD].map(|module| out.is_quantized(module)), expected, "{selection}");
        assert_eq!(out.ignored().contains(&HEAD), !expected[1], "{selection}");
        assert_close(&source, &out, 0.13);
        work.run("check out").succeeds();
    }
}

#[test]
fn a_tied_model_is_untied_and_passes_through_every_command() {
    let work = Work::with(&tied());
    work.write_ids("ids.jsonl", &[48; 4]);
    recipe(&work, &[("roles = 'embedding'", "int4"), ("roles = 'lm-head'", "fp8-channel")]);
    for flags in ["", "--calibration ids.jsonl"] {
        let report = work.convert(&format!("source out --recipe recipe.toml --overwrite {flags}"));
        assert!(report["fallbacks"].to_string().contains("untied") && statuses(&report).starts_with("loads refused"));
        let out = work.load("out");
        assert!(
            out.config["tie_word_embeddings"] == json!(false) && out.is_quantized(EMBEDDING) && out.is_quantized(HEAD)
        );
        let sized = work.run("capacity source --recipe recipe.toml --json").json();
        assert_eq!(
            count(&sized["weight_bytes"]),
            out.tensors.values().map(|tensor| tensor.data.len() as u64).sum::<u64>()
        );
        let verified = work.verify("source out --text ids.jsonl");
        assert_eq!(verified["passed"], true, "{verified}");
    }
    // The forward pass reads the codes as a decoded copy has them.
    work.convert("out decoded --scheme bf16");
    assert!(work.verify("decoded out --text ids.jsonl --activations=false")["mean_kl"].as_f64().unwrap() < 1e-4);
}

#[test]
fn the_gate_fails_a_damaged_head() {
    let work = Work::with(&tied());
    work.write_ids("ids.jsonl", &[48; 4]);
    recipe(&work, &[("roles = 'lm-head'", "fp8-channel")]);
    let mut out = work.converted("--recipe recipe.toml");
    out.tensor("lm_head.weight_scale").map(|_, scale| 1.25 * scale);
    out.save(&work.path("damaged"));
    assert_eq!(work.verify("source damaged --text ids.jsonl")["passed"], false);
}

#[test]
fn a_format_that_the_engine_does_not_take_there_is_refused() {
    let work = Work::with(&tied());
    recipe(&work, &[("roles = 'embedding'", "fp8-channel")]);
    work.refuses("--recipe recipe.toml", &["embedding only in int4"]);
    recipe(&work, &[("roles = 'embedding'", "int4")]);
    work.refuses("--recipe recipe.toml --engine sglang", &["embedding only unquantized"]);
    recipe(&work, &[("roles = 'lm-head'", "fp8-block")]);
    work.refuses("--recipe recipe.toml", &["no head in FP8 blocks"]);
}
