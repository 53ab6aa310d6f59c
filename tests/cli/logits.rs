//! The decoder, against logits that transformers computed.

use serde_json::json;

use crate::support::{
    Model, Work, edit_json, files_of, forward_cases, forward_fixture, largest_difference, read_tensors,
};

#[test]
fn every_family_gives_transformers_logits() {
    for case in forward_cases() {
        let work = Work::with(&Model::lively(&case));
        let expected = read_tensors(forward_fixture(&case));
        let record = |number| json!({"input_ids": expected[&format!("input_ids.{number}")].ids()});
        work.write("ids.jsonl", format!("{}\n{}", record(0), record(1)));
        let found = work.logits("source --text ids.jsonl");
        assert!(found.keys().eq(expected.keys()));
        for name in ["logits.0", "logits.1"] {
            assert_eq!(found[name].shape, expected[name].shape);
            let difference = largest_difference(&found[name], &expected[name]);
            assert!(difference < 2e-4, "{case}: {name} is off by {difference}");
        }
    }
}

#[test]
fn quantized_weights_give_the_logits_of_their_decoded_values() {
    for (case, scheme) in [("qwen3", "fp8-channel"), ("deepseek_v3", "mxfp4-fp8"), ("gpt_oss", "mxfp4")] {
        let work = Work::with(&Model::lively(case));
        work.write_ids("ids.jsonl", &[33]);
        let mut decoded = Model::lively(case);
        for (name, values) in work.converted(&format!("--scheme {scheme}")).decoded() {
            let tensor = decoded.tensor(&name);
            *tensor = crate::support::Tensor::new(safetensors::Dtype::F32, &tensor.shape, values);
        }
        decoded.save(&work.path("decoded"));
        let [found, expected] = ["out", "decoded"].map(|model| work.logits(&format!("{model} --text ids.jsonl")));
        assert!(largest_difference(&found["logits.0"], &expected["logits.0"]) < 1e-4, "{case}");
    }
}

#[test]
fn threads_change_no_bit_and_a_tight_bound_spills() {
    let work = Work::with(&Model::lively("qwen3_next"));
    work.write_ids("ids.jsonl", &[[150; 24].as_slice(), &[1, 600]].concat());
    let ample = work.logits("source --text ids.jsonl --threads 1");
    assert!(ample == work.logits("source --text ids.jsonl --threads 3"));

    let command = "logits source --text ids.jsonl --threads 1 --out tight.safetensors --json --scratch spill";
    let least = work.least_memory(command);
    let report = work.run(&format!("{command} --memory {least}MiB")).json();
    assert!(report["spilled"] == true && report["memory_bytes"].as_u64().unwrap() <= least << 20);
    let tight = read_tensors(work.path("tight.safetensors"));
    // The ids and the logits of each sequence.
    assert!(ample.len() == 2 * 26 && ample.keys().eq(tight.keys()));
    assert!(
        ample.iter().all(|(name, tensor)| name.starts_with("input") || largest_difference(tensor, &tight[name]) < 1e-3)
    );
    // The first spill makes the folder.
    assert!(work.path("spill").is_dir() && files_of(work.path("spill")).is_empty());
}

#[test]
fn a_setting_that_cannot_be_run_is_refused_and_still_converts() {
    for (key, value) in [
        ("rope_parameters", json!({"rope_type": "longrope", "rope_theta": 1e4})),
        ("hidden_act", json!("relu2")),
        ("attn_logit_softcapping", json!(30.0)),
        ("clip_qkv", json!(8)),
    ] {
        let work = Work::with(&Model::lively("qwen3"));
        work.write_ids("ids.jsonl", &[4]);
        edit_json(work.path("source/config.json"), |config| config[key] = value);
        let word = if key == "rope_parameters" { "longrope" } else { key };
        work.run("logits source --text ids.jsonl --out l.safetensors").fails_with(&["config.json", word]);
        assert!(!work.path("l.safetensors").exists());
        work.converted("--scheme fp8-block");
    }
}

#[test]
fn another_file_is_not_overwritten() {
    let work = Work::with(&Model::lively("qwen3"));
    work.write_ids("ids.jsonl", &[4]);
    work.run("logits source --text ids.jsonl --out ids.jsonl").fails_with(&["ids.jsonl", "--overwrite"]);
    work.run("logits source --text ids.jsonl --out source/model-00001-of-00003.safetensors").fails_with(&["exists"]);
}
