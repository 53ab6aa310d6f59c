//! Verdicts on the rest of a config: the settings that each engine's class follows, and those that none can.

use serde_json::{Value, json};

use crate::support::{Model, Work, edit_json, read_json, statuses};

fn changed(mut model: Model, changes: Value) -> Work {
    model.config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    Work::with(&model)
}

fn checked(work: &Work, folder: &str) -> Value {
    serde_json::from_str(&work.run(&format!("check {folder} --json --headers-only")).stdout).unwrap()
}

/// `tests/conformance/engines` finds the same by building each engine's model with and without the setting.
#[test]
fn a_setting_that_a_class_does_not_follow_makes_it_misread() {
    let yarn = json!({"rope_type": "yarn", "rope_theta": 1e6, "factor": 4, "original_max_position_embeddings": 64});
    let mut biased = Model::of("llama");
    for (layer, matrix) in ["gate", "up", "down"].into_iter().flat_map(|matrix| [(0, matrix), (1, matrix)]) {
        biased.add(&format!("model.layers.{layer}.mlp.{matrix}_proj.bias"), &[256]);
    }
    let window = json!({"use_sliding_window": true, "sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]});
    for (model, changes, word, expected) in [
        (biased, json!({"mlp_bias": true}), "mlp_bias", "loads misreads loads"),
        (Model::of("mixtral"), json!({"rope_parameters": yarn}), "yarn", "loads misreads loads"),
        (Model::of("qwen3"), window, "sliding_window", "loads misreads loads"),
        (Model::of("qwen3_moe"), json!({"hidden_act": "gelu_pytorch_tanh"}), "hidden_act", "misreads misreads loads"),
        (Model::of("gpt_oss"), json!({"swiglu_limit": 3}), "swiglu_limit", "misreads loads loads"),
    ] {
        let work = changed(model, changes);
        let report = checked(&work, "source");
        assert!(statuses(&report) == expected && report["engines"].to_string().contains(word), "{word}: {report}");
        if expected.starts_with("misreads") {
            work.refuses("--scheme bf16", &["vllm", word]);
        } else {
            work.refuses("--scheme bf16 --engine sglang", &["sglang", word]);
            assert_eq!(statuses(&work.convert("source out --scheme bf16")), "loads refused loads");
        }
    }
}

#[test]
fn a_setting_without_effect_is_no_fault_and_an_unknown_one_is_unverified() {
    for changes in [json!({"sliding_window": 256}), json!({"hidden_act": "swish"}), json!({"trained_by": "someone"})] {
        let work = changed(Model::of("qwen3_moe"), changes.clone());
        assert_eq!(statuses(&checked(&work, "source")), "loads loads loads", "{changes}");
    }
    let work = changed(Model::of("qwen3"), json!({"attention_chunk_size": 64}));
    assert_eq!(statuses(&checked(&work, "source")), "unverified unverified loads");
}

#[test]
fn what_no_engine_can_build_is_refused() {
    for (family, changes, word) in [
        (
            "qwen3",
            json!({"layer_types": ["full_attention", "full_attention", "full_attention"]}),
            "3 entries for 2 layers",
        ),
        ("qwen3_moe", json!({"num_experts_per_tok": 8}), "of 4 experts"),
        ("qwen3_moe", json!({"model_type": "other_moe", "num_experts_per_tok": 8}), "of 4 experts"),
        ("deepseek_v3", json!({"n_group": 3}), "n_group"),
        ("qwen3", json!({"rms_norm_eps": "small"}), "rms_norm_eps"),
        ("llama", json!({"dtype": "float8_e4m3fn"}), "dtype"),
    ] {
        let work = changed(Model::of(family), changes);
        assert_eq!(statuses(&checked(&work, "source")), "refused refused refused", "{word}");
        work.refuses("--scheme fp8-channel", &[word]);
    }
}

#[test]
fn a_conversion_adds_the_keys_that_servers_need() {
    let rotary = json!({"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25});
    for (family, changes, before, added) in [
        (
            "llama",
            json!({"architectures": null}),
            "refused refused loads",
            json!({"architectures": ["LlamaForCausalLM"]}),
        ),
        (
            "deepseek_v3",
            json!({}),
            "misreads refused loads",
            json!({"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}),
        ),
        ("deepseek_v32", json!({"index_topk": null}), "misreads refused loads", json!({"index_topk": 2048})),
        (
            "qwen3_next",
            json!({"rope_parameters": rotary, "full_attention_interval": 2}),
            "loads misreads loads",
            json!({"rope_theta": 1e7}),
        ),
    ] {
        let work = changed(Model::of(family), changes);
        assert_eq!(statuses(&checked(&work, "source")), before, "{family}");
        work.convert("source out --scheme bf16");
        assert_eq!(statuses(&checked(&work, "out")), "loads loads loads", "{family}");
        let config = read_json(work.path("out/config.json"));
        assert!(added.as_object().unwrap().iter().all(|(key, value)| config[key] == *value), "{config}");
    }
    changed(Model::of("llama"), json!({"model_type": "other", "architectures": null}))
        .refuses("--scheme mxfp4", &["`architectures`"]);
}

#[test]
fn the_command_sets_bf16_where_the_configs_dtype_would_not_serve() {
    for (family, dtype, scheme, expected) in [
        ("llama", "float16", "fp8-channel", [false, false]),
        ("llama", "float16", "mxfp4", [true, true]),
        ("llama", "float32", "fp8-channel", [false, true]),
        ("gemma2", "float16", "fp8-channel", [true, true]),
    ] {
        let report =
            changed(Model::of(family), json!({"dtype": dtype})).convert(&format!("source out --scheme {scheme}"));
        let sets_it =
            |engine: usize| report["engines"][engine]["command"].as_str().unwrap().ends_with("--dtype bfloat16");
        assert_eq!([sets_it(0), sets_it(1)], expected, "{family} {dtype} {scheme}");
    }
}

#[test]
fn sglang_finds_a_kept_layer_of_qwen3_vl_only_without_its_root() {
    let work = Work::with(&Model::of("qwen3_vl"));
    work.convert("source out --scheme fp8-block --keep-role attention");
    assert_eq!(statuses(&checked(&work, "out")), "loads loads loads");
    edit_json(work.path("out/config.json"), |config| {
        for key in ["ignored_layers", "modules_to_not_convert"] {
            if let Some(ignored) = config["quantization_config"].get_mut(key).and_then(Value::as_array_mut) {
                ignored.retain(|name| !name.as_str().unwrap().starts_with("language_model."));
            }
        }
    });
    assert_eq!(statuses(&checked(&work, "out")), "loads misreads loads");
}

#[test]
fn an_extra_tensor_stops_the_servers_and_is_left_out_only_on_request() {
    let mut model = Model::lively("qwen3");
    model.add("v_head.summary.weight", &[1, 256]);
    let work = Work::with(&model);
    assert_eq!(statuses(&checked(&work, "source")), "refused refused caveat");
    work.refuses("--scheme fp8-channel", &["v_head.summary.weight", "--drop-extra-tensors", "--engine transformers"]);
    assert!(work.converted("--scheme fp8-channel --engine transformers").tensors.contains_key("v_head.summary.weight"));

    let report = work.convert("source served --scheme fp8-channel --drop-extra-tensors");
    assert!(report["fallbacks"].to_string().contains("v_head.summary.weight"));
    assert!(!work.load("served").tensors.contains_key("v_head.summary.weight"));
    work.write_ids("ids.jsonl", &[16]);
    let verified = work.verify("source served --text ids.jsonl");
    assert!(verified["passed"] == true && verified["warnings"].to_string().contains("v_head.summary.weight"));
}
