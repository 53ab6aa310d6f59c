//! Which scales of an FP8 KV cache an output gets. Each engine's own loader was run on each name.

use safetensors::Dtype;
use serde_json::Value;

use crate::support::{Model, Tensor, Work, statuses};

fn with_scales(family: &str, shape: &[usize]) -> Model {
    let mut model = Model::lively_and_plain(family);
    let outputs = model.tensors.keys().filter_map(|name| name.strip_suffix("o_proj.weight"));
    let names = Vec::from_iter(outputs.flat_map(|attention| ["k", "v"].map(|part| format!("{attention}{part}_scale"))));
    model.tensors.extend(names.into_iter().map(|name| (name, Tensor::new(Dtype::F32, shape, std::iter::repeat(0.02)))));
    model
}

/// The name of layer 1's key scale. The config must declare a cache exactly when there is one.
#[track_caller]
fn written_name(work: &Work, report: &Value) -> Option<String> {
    let out = work.load("out");
    let mut names = out.tensors.keys().filter_map(|name| name.strip_prefix("model.layers.1.self_attn."));
    let name = names.find(|name| name.ends_with("k_scale")).map(str::to_owned);
    let is_declared = out.config["quantization_config"]["kv_cache_scheme"].is_object();
    assert_eq!(is_declared, name.is_some() && report["spelling"] == "compressed-tensors");
    assert_eq!(report["fallbacks"].to_string().contains("KV"), name.is_none(), "{}", report["fallbacks"]);
    name
}

#[test]
fn measured_scales_get_a_name_that_the_engine_reads_and_any_that_would_skip_them_stops() {
    for (family, flags, name, expected) in [
        ("llama", "fp8-channel", Some("k_scale"), "loads loads loads"),
        ("mixtral", "fp8-channel", Some("attn.k_scale"), "loads loads refused"),
        ("mixtral", "fp8-channel --engine vllm", Some("k_scale"), "loads refused loads"),
        ("mixtral", "fp8-block", Some("attn.k_scale"), "loads loads loads"),
        ("qwen3", "fp8-block", Some("k_scale"), "loads caveat loads"),
        ("qwen3_next", "fp8-channel", Some("k_proj.k_scale"), "loads loads refused"),
        ("qwen3", "fp8-channel", Some("k_scale"), "loads refused loads"),
        ("qwen3", "fp8-channel --engine sglang", None, "loads loads loads"),
        ("deepseek_v3", "fp8-channel", None, "loads loads loads"),
        ("deepseek_v3", "fp8-channel --engine sglang", Some("k_proj.k_scale"), "refused loads refused"),
    ] {
        let work = Work::with(&Model::lively_and_plain(family));
        work.write_ids("data.jsonl", &[16]);
        let report =
            work.convert(&format!("source out --kv-scales --calibration data.jsonl --method rtn --scheme {flags}"));
        assert_eq!(
            (written_name(&work, &report).as_deref(), statuses(&report).as_str()),
            (name, expected),
            "{family} {flags}"
        );
        for engine in &report["engines"].as_array().unwrap()[..2] {
            assert_eq!(
                engine["command"].to_string().contains("fp8_e4m3"),
                engine["status"] == "loads" && name.is_some()
            );
        }
    }
}

#[test]
fn a_sources_scales_are_carried_only_where_they_are_true_and_read() {
    let mut incomplete = with_scales("llama", &[]);
    incomplete.tensors.remove("model.layers.0.self_attn.v_scale");
    let mut with_queries = with_scales("llama", &[1]);
    with_queries.add("model.layers.0.self_attn.q_scale", &[1]);
    for (source, flags, name) in [
        (with_queries, "fp8-channel", Some("k_scale")),
        (with_scales("llama", &[2, 1, 1]), "fp8-channel", None),
        (incomplete, "fp8-channel", None),
        (with_scales("llama", &[]), "bf16", None),
        (with_scales("llama", &[]), "mxfp4 --calibration ids.jsonl", None),
        (with_scales("qwen3", &[]), "fp8-channel", None),
        (with_scales("qwen3", &[]), "fp8-channel --engine vllm", Some("k_scale")),
        (with_scales("qwen3", &[]), "fp8-block", Some("k_scale")),
        (with_scales("qwen3", &[]), "fp8-block --engine sglang", None),
        (with_scales("qwen2", &[]), "fp8-channel --engine sglang", Some("attn.k_scale")),
    ] {
        let work = Work::with(&source);
        work.write_ids("ids.jsonl", &[32; 4]);
        let report = work.convert(&format!("source out --scheme {flags}"));
        assert_eq!(written_name(&work, &report).as_deref(), name, "{flags}");
        assert!(!work.load("out").tensors.keys().any(|name| name.ends_with("q_scale")));
        assert_eq!(work.verify("source out --text ids.jsonl")["passed"], true);
    }
}
