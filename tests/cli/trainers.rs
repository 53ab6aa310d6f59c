//! Checkpoints straight out of a trainer, and models that are not a whole language model.

use serde_json::json;

use crate::support::{Model, Work, files_of, statuses};

const FLAGS: &str = "--scheme fp8-block --keep-role attention";

/// Converts a model, requires the files that its clean form gives, and returns the report as text.
#[track_caller]
fn converts_like(clean: &Model, changed: &Model) -> String {
    let work = Work::with(clean);
    work.convert(&format!("source clean {FLAGS}"));
    changed.save(&work.path("changed"));
    let report = work.convert(&format!("changed out {FLAGS}"));
    let [mut expected, mut found] = ["clean", "out"].map(|name| files_of(work.path(name)));
    for name in ["narrowcast.json", "README.md"] {
        assert!(expected.remove(name).is_some() && found.remove(name).is_some());
    }
    assert!(expected == found);
    report.to_string()
}

fn prefixed(mut model: Model, prefix: &str) -> Model {
    model.tensors = model.tensors.into_iter().map(|(name, tensor)| (format!("{prefix}{name}"), tensor)).collect();
    model
}

#[test]
fn wrappers_are_stripped_from_names_and_counted() {
    let mut unknown = Model::of("llama");
    unknown.config["model_type"] = "other".into();
    for clean in [Model::of("qwen3_moe"), unknown] {
        for prefix in ["_orig_mod.", "base_model.model.", "module._orig_mod.base_model.model.", ""] {
            let mut wrapped = prefixed(clean.clone(), prefix);
            wrapped.rename(".mlp.", "._checkpoint_wrapped_module.mlp.");
            assert!(converts_like(&clean, &wrapped).contains("without the wrapper"), "{prefix}");
        }
    }
}

#[test]
fn no_engine_is_said_to_load_what_only_narrowcast_reads() {
    let mut stale = Model::of("llama");
    stale.config["quantization_config"] = json!({"quant_method": "bitsandbytes"});
    for model in [prefixed(Model::of("llama"), "_orig_mod."), stale] {
        let run = Work::with(&model).run("check source --json");
        assert!(run.code == Some(1) && run.stdout.contains("`narrowcast convert` removes it"), "{run:?}");
    }
}

#[test]
fn a_left_over_quantization_config_is_ignored_only_over_plain_tensors() {
    let clean = Model::of("llama");
    let mut stale = clean.clone();
    for section in
        [json!({}), json!({"load_in_8bit": true}), json!({"quant_method": "bitsandbytes", "load_in_4bit": true})]
    {
        stale.config["quantization_config"] = section;
        assert!(converts_like(&clean, &stale).contains("left-over quantization_config"));
    }
    stale.add("model.layers.0.mlp.up_proj.weight.absmax", &[4]);
    Work::with(&stale).refuses(FLAGS, &["bitsandbytes"]);
}

#[test]
fn a_backbone_without_a_head_converts() {
    let mut clean = Model::of("qwen3");
    clean.tensors.remove("lm_head.weight");
    clean.config["tie_word_embeddings"] = true.into();
    let mut bare = clean.clone();
    bare.rename("model.", "");
    assert!(converts_like(&clean, &bare).contains("--runner pooling"));

    bare.config["tie_word_embeddings"] = false.into();
    let work = Work::with(&bare);
    let output = work.converted(FLAGS);
    assert!(output.tensors.contains_key("model.norm.weight") && !output.tensors.contains_key("lm_head.weight"));
    assert!(statuses(&work.run("check out --json").json()).starts_with("loads"));
    work.write_ids("ids.jsonl", &[20]);
    assert!(work.verify("source out --text ids.jsonl")["warnings"].to_string().contains("gives embeddings"));
}

#[test]
fn a_draft_model_is_refused_as_one() {
    let mut by_tensor = Model::of("llama");
    let hidden = by_tensor.config["hidden_size"].as_u64().unwrap() as usize;
    let mut by_class = by_tensor.clone();
    by_tensor.add("fc.weight", &[hidden, 3 * hidden]);
    by_class.config["architectures"] = json!(["LlamaForCausalLMEagle3"]);
    for model in [by_tensor, by_class] {
        Work::with(&model).refuses(FLAGS, &["draft model"]);
    }
}

#[test]
fn a_missing_tensor_comes_with_the_nearest_name() {
    let mut model = Model::of("llama");
    model.rename("layers.1.mlp.up_proj", "layers.1.ffn.up_proj");
    Work::with(&model)
        .refuses(FLAGS, &["model.layers.1.mlp.up_proj.weight", "nearest name is model.layers.1.ffn.up_proj"]);
}
