//! Configs that give one setting two values.

use serde_json::{Value, json};

use crate::support::{Model, Work};

fn with(family: &str, changes: &Value) -> Work {
    let mut model = Model::of(family);
    model.config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    let work = Work::with(&model);
    work.write_ids("ids.jsonl", &[4]);
    work
}

#[test]
fn every_command_refuses_one_and_names_both_keys() {
    let plain = json!({"rope_type": "default", "rope_theta": 5e5});
    let linear = json!({"rope_type": "linear", "factor": 4});
    let both = ["rope_scaling", "rope_parameters"];
    let cases = [
        ("llama", json!({"rope_parameters": plain, "rope_scaling": linear}), both),
        ("llama", json!({"rope_parameters": plain, "rope_scaling": {"rope_type": "default"}}), both),
        ("llama", json!({"rope_parameters": plain, "rope_scaling": linear, "model_type": "novel"}), both),
        ("gemma3_text", json!({"rope_scaling": linear}), both),
        ("llama", json!({"rope_parameters": plain, "rope_theta": 1e4}), ["`rope_theta`", "rope_parameters.rope_theta"]),
        ("gemma3_text", json!({"rope_local_base_freq": 7}), ["rope_local_base_freq", "sliding_attention.rope_theta"]),
        ("llama", json!({"rope_parameters": {"rope_type": "default", "type": "linear"}}), [".rope_type", ".type"]),
        ("qwen3_next", json!({"partial_rotary_factor": 0.5}), ["`partial_rotary_factor`", "rope_parameters.partial"]),
        ("mixtral", json!({"num_experts": 2}), ["num_experts", "num_local_experts"]),
    ];
    for (family, changes, keys) in cases {
        let work = with(family, &changes);
        work.refuses("--scheme mxfp4", &keys);
        work.run("logits source --text ids.jsonl --out logits").fails_with(&keys);
        work.run("capacity source/config.json").fails_with(&keys);
        assert_eq!(work.run("check source").code, Some(1));
    }
}

#[test]
fn a_setting_may_be_repeated() {
    let new = json!({"rope_type": "linear", "factor": 4, "rope_theta": 5e5});
    let expected = with("llama", &json!({"rope_parameters": new})).logits("source --text ids.jsonl");
    for changes in [
        json!({"rope_parameters": new, "rope_scaling": null, "rope_theta": 500_000}),
        json!({"rope_parameters": new, "rope_scaling": new}),
        json!({"rope_parameters": new, "rope_scaling": {"type": "linear", "factor": 4.0}, "rope_theta": 5e5}),
    ] {
        assert!(with("llama", &changes).logits("source --text ids.jsonl") == expected, "{changes}");
    }
}
