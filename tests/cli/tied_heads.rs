//! A head that the config ties to the embedding, in each form that it has on disk.

use safetensors::Dtype;

use crate::support::hub::{Answer, Hub};
use crate::support::{Model, Tensor, Work, files_of, statuses};

const HEAD: &str = "lm_head.weight";
const EMBEDDING: &str = "model.embed_tokens.weight";
const FLAGS: &str = "--scheme fp8-channel";

/// With no head on disk.
fn tied(family: &str) -> Model {
    let mut model = Model::lively_and_plain(family);
    model.config["tie_word_embeddings"] = true.into();
    model.tensors.remove(HEAD);
    model
}

/// The head differs from the embedding in its last value alone.
fn with_trained_head(mut model: Model) -> Model {
    let mut head = model.tensors[EMBEDDING].clone();
    let last = head.values().len() - 1;
    head.map(|index, value| if index == last { value + 1.0 } else { value });
    model.tensors.insert(HEAD.into(), head);
    model
}

#[test]
fn a_trained_head_is_used_and_the_output_is_untied() {
    let source = with_trained_head(tied("llama"));
    let work = Work::with(&source);
    let mut untied = source.clone();
    untied.config["tie_word_embeddings"] = false.into();
    untied.save(&work.path("untied"));
    work.write_ids("ids.jsonl", &[20]);
    assert!(work.logits("source --text ids.jsonl") == work.logits("untied --text ids.jsonl"));

    assert!(work.convert(&format!("source out {FLAGS}"))["warnings"].to_string().contains("untied"));
    let out = work.load("out");
    assert!(out.config["tie_word_embeddings"] == false && out.tensors[HEAD] == source.tensors[HEAD]);
    assert_eq!(work.verify("source out --text ids.jsonl")["passed"], true);

    // Served as it is, the source may lose its head.
    assert_eq!(work.verify("untied source --text ids.jsonl")["failures"][0]["check"], "config");
    assert!(work.run("check source").stderr.contains("tie_word_embeddings"));

    let mut unknown = source;
    unknown.config["model_type"] = "novel".into();
    assert_eq!(Work::with(&unknown).converted(FLAGS).config["tie_word_embeddings"], false);
}

#[test]
fn a_copy_in_any_type_stays_tied_and_either_name_will_do_alone() {
    let mut source = tied("llama");
    let clean = Work::with(&source).converted(FLAGS);
    let embedding = source.tensors[EMBEDDING].clone();
    source.tensors.insert(HEAD.into(), Tensor::new(Dtype::F32, &embedding.shape, embedding.values()));
    assert_eq!(Work::with(&source).converted(FLAGS).config["tie_word_embeddings"], true);

    source.tensors.remove(EMBEDDING);
    source.tensors.insert(HEAD.into(), embedding);
    let work = Work::with(&source);
    assert!(work.converted(FLAGS) == clean);
    assert_eq!(work.run("check source").code, Some(1));

    let mut headless = tied("llama");
    headless.config["tie_word_embeddings"] = false.into();
    Work::with(&headless).refuses(FLAGS, &[HEAD, "tie_word_embeddings"]);
}

/// Each engine's own loader was run on each of these.
#[test]
fn the_output_has_a_head_where_a_server_ignores_the_tie_and_none_where_it_refuses_one() {
    for family in ["qwen3_moe", "qwen3_next", "mixtral", "deepseek_v3"] {
        let work = Work::with(&tied(family));
        assert!(statuses(&work.run("check source --json --engine transformers").json()).contains("misreads"));
        assert_eq!(statuses(&work.convert(&format!("source out {FLAGS}"))), "loads loads loads");
        let out = work.load("out");
        assert!(out.tensors[HEAD] == out.tensors[EMBEDDING], "{family}");
        work.write_ids("ids.jsonl", &[20]);
        assert_eq!(work.verify("source out --text ids.jsonl")["passed"], true);
    }
    let mut gemma = tied("gemma2");
    gemma.tensors.insert(HEAD.into(), gemma.tensors[EMBEDDING].clone());
    assert!(!Work::with(&gemma).converted(FLAGS).tensors.contains_key(HEAD));
    Work::with(&with_trained_head(gemma)).refuses(FLAGS, &["vllm", "lm_head"]);
    let report = Work::with(&with_trained_head(tied("gemma3_text"))).convert(&format!("source out {FLAGS}"));
    assert_eq!(statuses(&report), "loads refused loads");
}

#[test]
fn a_head_on_the_hub_is_compared_without_filling_the_cache() {
    let mut work = Work::with(&with_trained_head(tied("llama")));
    let hub = Hub::serve(files_of(work.path("source")), |_, _| Answer::Normal);
    work.environment = vec![("HF_ENDPOINT", hub.endpoint())];
    work.convert(&format!("org/model out {FLAGS} --dry-run"));
    let seen = hub.take_seen();
    assert!(seen.iter().any(|seen| seen.is_peek));
    assert!(seen.iter().all(|seen| seen.is_peek || !seen.file.ends_with(".safetensors")));
    work.convert(&format!("org/model out {FLAGS} --drop-downloads"));
    assert_eq!(work.load("out").config["tie_word_embeddings"], false);
    assert!(!files_of(work.path("hf")).keys().any(|name| name.ends_with(".safetensors")));
}
