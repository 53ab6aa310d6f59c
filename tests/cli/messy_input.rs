//! Ordinary mess gives the clean result.

use std::fs;

use crate::support::{Model, Work, edit_json};

const FLAGS: &str = "--scheme fp8-block";

fn converts_as_if_clean(script: &str) -> Work {
    let model = Model::of("llama");
    let work = Work::with(&model);
    let clean = work.converted(FLAGS);
    model.save_file(&work.path("whole.safetensors"), |_| true);
    work.script(script).succeeds();
    assert!(work.converted(FLAGS) == clean, "{script}");
    work
}

#[test]
fn a_config_may_have_a_bom_and_crlf() {
    converts_as_if_clean(
        r#"(printf '\357\273\277'; awk '{printf "%s\r\n", $0}' source/config.json) > c && mv c source/config.json"#,
    );
}

#[test]
fn infinity_in_a_config_is_written_back() {
    let work = Work::with(&Model::of("llama"));
    let config = fs::read_to_string(work.path("source/config.json")).unwrap();
    work.write("source/config.json", config.replacen('{', "{\"time_step_limit\": [0.0, Infinity],", 1));
    work.convert(&format!("source out {FLAGS}"));
    let written: String = fs::read_to_string(work.path("out/config.json")).unwrap().split_whitespace().collect();
    assert!(written.starts_with("{\"time_step_limit\":[0.0,Infinity],"));
}

#[test]
fn links_are_followed_and_written_as_files() {
    let work = converts_as_if_clean(
        "echo text > source/LICENSE && mv source blobs && mkdir real && cd real && ln -s ../blobs/* . && ln -s . loop && ln -s real ../source",
    );
    assert!(work.path("out/LICENSE").symlink_metadata().unwrap().is_file());
}

#[test]
fn weights_may_be_one_file_or_shards_without_an_index() {
    converts_as_if_clean("rm source/*.index.json");
    converts_as_if_clean("rm source/model* && cp whole.safetensors source/model.safetensors");
    converts_as_if_clean("rm source/*.safetensors && cp whole.safetensors source/model.safetensors");
}

#[test]
fn a_tensor_that_the_index_omits_is_not_lost() {
    let work = Work::with(&Model::of("llama"));
    edit_json(work.path("source/model.safetensors.index.json"), |index| {
        _ = index["weight_map"].as_object_mut().unwrap().remove("lm_head.weight")
    });
    assert!(work.converted(FLAGS).tensors.contains_key("lm_head.weight"));
}

#[test]
fn a_second_copy_of_the_weights_is_left_behind() {
    let work = converts_as_if_clean("cp whole.safetensors source/consolidated.safetensors");
    assert!(!work.path("out/consolidated.safetensors").exists());
}

#[test]
fn an_extra_tensor_is_carried_and_counted_for_an_engine_that_skips_it() {
    let mut source = Model::of("llama");
    source.add("v_head.summary.weight", &[1, 255]);
    source.add("empty", &[0, 4]);
    let work = Work::with(&source);
    assert_eq!(work.convert(&format!("source out {FLAGS} --engine transformers"))["fallbacks"][0]["count"], 2);
    assert!(
        ["v_head.summary.weight", "empty"].iter().all(|name| work.load("out").tensors[*name] == source.tensors[*name])
    );
}

#[test]
fn a_multimodal_gemma_config_may_lean_on_its_defaults() {
    let mut source = Model::of("gemma3");
    source.config["text_config"].as_object_mut().unwrap().remove("num_key_value_heads");
    Work::with(&source).refuses(FLAGS, &["k_proj", "[512, 256]"]);
    for (layer, part) in [(0, "k"), (0, "v"), (1, "k"), (1, "v")] {
        source.add(&format!("language_model.model.layers.{layer}.self_attn.{part}_proj.weight"), &[512, 256]);
    }
    Work::with(&source).converted(FLAGS);
}
