//! What a GPU computes.

use serde_json::json;

use super::{counts, emulated, on_gpu, set};
use crate::support::{
    Model, Tensor, Work, count, distinct_cases, files_of, forward_fixture, largest_difference, read_tensors,
};

#[test]
fn doctor_holds_every_operation_and_whole_jobs_against_the_cpu() {
    let run = on_gpu(Work::new()).run("doctor --device cuda --json --bench smollm2-135m --sequences 1 --length 8");
    assert_eq!(run.code, Some(0), "{run:#?}");
    let report = run.json();
    assert!(report["checks"].as_array().unwrap().len() > 40 && report["gpus"][0]["name"].is_string());
    let phases = report["bench"]["phases"].as_array().unwrap();
    assert!(phases.len() == 7 && phases.iter().all(|phase| count(&phase["launches"]) > 0), "{phases:?}");
    let in_phases: f64 = phases.iter().map(|phase| phase["seconds"].as_f64().unwrap()).sum();
    assert!(in_phases > 0.0 && in_phases < report["bench"]["seconds"].as_f64().unwrap());
}

#[test]
fn every_family_gives_transformers_logits() {
    for case in distinct_cases() {
        let work = on_gpu(Work::with(&Model::lively(&case)));
        let expected = read_tensors(forward_fixture(&case));
        work.write("ids.jsonl", json!({"input_ids": expected["input_ids.0"].ids()}).to_string());
        let found = work.logits("source --text ids.jsonl --device cuda");
        assert!(largest_difference(&found["logits.0"], &expected["logits.0"]) < 2e-4, "{case}");
    }
}

/// The CPU takes experts one by one and pads nothing, so it is a reference for the GPU's stacks. One near tie changes a
/// quarter of the codes in all later blocks, so only the first experts are compared, and all before them is kept.
#[test]
fn stacks_of_experts_get_the_codes_that_the_cpu_gives_each() {
    for (case, layer) in [("qwen3_moe", 1), ("qwen3_next", 0), ("mixtral", 0), ("gpt_oss", 0)] {
        let work = on_gpu(Work::with(&Model::lively(case)));
        // One sequence leaves none to hold out, so neither result can give way to plain rounding.
        work.write_ids("data.jsonl", &[400]);
        let earlier = if layer > 0 { "--keep model.layers.0" } else { "" };
        let flags = format!("--scheme mxfp4 --calibration data.jsonl --keep '*_attn*' {earlier} --full-precision");
        let [mut on_gpu, on_cpu] = ["cuda", "cpu"].map(|device| {
            work.convert(&format!("source {device} {flags} --device {device}"));
            work.load(device).tensors
        });
        on_gpu.retain(|name, _| name.starts_with(&format!("model.layers.{layer}.")) && name.contains("experts"));
        assert!(!on_gpu.is_empty());
        for (name, tensor) in on_gpu {
            let differing = tensor.data.iter().zip(&on_cpu[&name].data).filter(|(left, right)| left != right).count();
            // A near tie in a gate or an up projection changes up to a tenth of its down projection.
            let limit = if name.contains("down_proj") || name.contains(".w2.") { 0.2 } else { 0.03 };
            assert!((differing as f64) < limit * tensor.data.len() as f64, "{case}: {differing} bytes of {name}");
        }
    }
}

#[test]
fn a_calibration_verifies_and_no_bound_changes_its_bytes() {
    let work = on_gpu(Work::with(&Model::lively("deepseek_v3")));
    work.write_ids("data.jsonl", &[40; 4]);
    let flags = "--scheme mxfp4-fp8 --calibration data.jsonl --kv-scales";
    assert!(work.convert(&format!("source out {flags}"))["device"]["name"].as_str().unwrap().starts_with("cuda:0"));
    work.convert(&format!("source tight {flags} --device cuda --device-memory 2GiB --threads 1"));
    assert!(files_of(work.path("out")) == files_of(work.path("tight")));
    assert_eq!(work.verify("source out --text data.jsonl --activations --device cuda")["passed"], true);
}

#[test]
fn only_a_calibration_uses_tensor_cores_and_one_flag_stops_it() {
    let work = emulated(Work::with(&Model::lively("qwen3_moe")));
    work.write_ids("data.jsonl", &[40; 4]);
    let on_tensor_cores = |command: &str| {
        assert_eq!(work.run(&format!("{command} --device cuda")).code, Some(0), "{command}");
        count(&counts(&work)["tf32_flops"])
    };
    let in_self_test = on_tensor_cores("convert source plain --scheme mxfp4");
    assert_eq!(on_tensor_cores("verify source plain --text data.jsonl"), in_self_test);
    assert_eq!(
        on_tensor_cores("convert source exact --scheme mxfp4 --calibration data.jsonl --full-precision"),
        in_self_test
    );
    assert!(on_tensor_cores("convert source mixed --scheme mxfp4 --calibration data.jsonl") > in_self_test);
}

#[test]
fn a_gpu_without_memory_pools_gives_the_same_bytes() {
    let mut work = emulated(Work::with(&Model::lively("mixtral")));
    work.write_ids("data.jsonl", &[40; 4]);
    work.convert("source pooled --scheme mxfp4 --calibration data.jsonl --device cuda");
    set(&mut work, "EMULATED_POOLS", 0);
    work.convert("source out --scheme mxfp4 --calibration data.jsonl --device cuda");
    assert!(files_of(work.path("out")) == files_of(work.path("pooled")));
}

#[test]
fn the_head_crosses_to_the_gpu_once_however_many_tokens_there_are() {
    const VOCABULARY: usize = 8192;
    let mut model = Model::lively("llama");
    let hidden = model.config["hidden_size"].as_u64().unwrap() as usize;
    model.config["vocab_size"] = VOCABULARY.into();
    model.config["tie_word_embeddings"] = false.into();
    for name in ["model.embed_tokens.weight", "lm_head.weight"] {
        *model.tensor(name) = Tensor::noise(name, &[VOCABULARY, hidden], 0.0, 0.05);
    }
    let work = emulated(Work::with(&model));
    let [few, many] = [4, 33].map(|sequences| {
        work.write_ids("ids.jsonl", &vec![64; sequences]);
        assert_eq!(work.run("verify source source --text ids.jsonl --device cuda").code, Some(0));
        count(&counts(&work)["bytes_to_device"])
    });
    let head_bytes = (VOCABULARY * hidden * size_of::<u16>()) as u64;
    assert!(many - few < head_bytes, "{few} bytes, and then {many}");
}

#[test]
fn a_search_measures_what_the_cpu_measures() {
    let work = on_gpu(Work::with(&Model::lively_and_plain("qwen3_moe")));
    work.write_ids("data.jsonl", &[32]);
    let [on_gpu, on_cpu] = ["cuda", "cpu"].map(|device| {
        let flags = format!("--schemes mxfp4,bf16 --size 1GB --device {device} --measurements {device}.json");
        let report = work.run(&format!("search source --calibration data.jsonl --out best.toml --json {flags}")).json();
        Vec::from_iter(
            report["groups"].as_array().unwrap().iter().map(|group| group["schemes"][0]["kl"].as_f64().unwrap()),
        )
    });
    assert!(
        on_gpu.iter().zip(&on_cpu).all(|(found, expected)| (found - expected).abs() < 0.01 * expected),
        "{on_gpu:?}"
    );
}
