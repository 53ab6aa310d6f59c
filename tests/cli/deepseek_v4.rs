//! What is particular to DeepSeek-V4: the form that it is published in, and its cache.

use safetensors::Dtype;
use serde_json::{Value, json};

use crate::capacity::sized;
use crate::support::{Model, Work, assert_close, count, statuses};

/// With the keys that it is published with, rather than those that transformers saves.
fn published() -> Model {
    let mut model = Model::lively_and_plain("deepseek_v4");
    let config = model.config.as_object_mut().unwrap();
    config.retain(|key, _| {
        !["layer_types", "mlp_layer_types", "compress_rates", "rope_parameters"].contains(&key.as_str())
    });
    config.extend([("compress_ratios".into(), json!([4, 128, 0])), ("num_hash_layers".into(), json!(1))]);
    model
}

#[test]
fn the_mix_is_written_as_it_is_published_and_read_back_as_a_source() {
    let work = Work::with(&published());
    let report = work.convert("source out --scheme mxfp4-fp8");
    assert!(
        report["spelling"] == "deepseek-v4" && statuses(&report).starts_with("loads caveat"),
        "{}",
        statuses(&report)
    );
    let mut release = work.load("out");
    let dtype = |name: &str| release.tensors[&format!("layers.0.{name}")].dtype;
    let names = [
        "ffn.experts.0.w1.weight",
        "ffn.experts.0.w1.scale",
        "attn.wo_a.weight",
        "attn.wo_a.scale",
        "attn.compressor.wkv.weight",
    ];
    assert_eq!(names.map(dtype), [Dtype::I8, Dtype::F8_E8M0, Dtype::F8_E4M3, Dtype::F8_E8M0, Dtype::BF16]);
    assert_eq!(release.config["expert_dtype"], "fp4");

    // The publisher lists no module.
    release.config["quantization_config"].as_object_mut().unwrap().remove("modules_to_not_convert");
    let work = Work::with(&release);
    assert!(statuses(&work.run("check source --json").json()).starts_with("loads caveat"));
    assert!(work.converted("--scheme mxfp4-fp8").tensors == release.tensors);
    let decoded = work.converted("--scheme bf16");
    assert_close(&release, &decoded, 0.0);
    assert!(decoded.config.get("expert_dtype").is_none());
}

#[test]
fn fp8_experts_are_declared_since_vllm_assumes_mxfp4() {
    let mut out = Work::with(&published()).converted("--scheme fp8-block");
    assert_eq!(
        (&out.config["expert_dtype"], out.tensors["layers.1.ffn.experts.0.w2.scale"].dtype),
        (&json!("fp8"), Dtype::F32)
    );
    out.config.as_object_mut().unwrap().remove("expert_dtype");
    let work = Work::with(&out);
    assert_eq!(
        ["vllm", "sglang"].map(|engine| work.run(&format!("check source --engine {engine}")).code),
        [Some(1), Some(0)]
    );
}

#[test]
fn stopping_sglang_leaves_the_number_of_streams_alone() {
    let mut source = published();
    source.config["sliding_window"] = 64.into();
    let work = Work::with(&source);
    assert!(statuses(&work.convert("source out --scheme fp8-block")).starts_with("loads refused"));
    let config = work.load("out").config;
    assert!(config["hc_mult"] == 4 && config["kv_lora_rank"].as_str().unwrap().contains("sliding_window"));
    work.run("check out").succeeds();
}

#[test]
fn the_names_that_transformers_saves_come_out_as_the_published_ones() {
    let mut saved = published();
    saved.rename("layers.", "model.layers.");
    saved.rename("embed.", "model.embed_tokens.");
    saved.rename("hc_head_", "model.hc_head.hc_");
    saved.rename("attn.kv_norm", "attn.norm");
    assert!(Work::with(&saved).converted("--scheme bf16").tensors == published().tensors);
}

#[test]
fn a_table_that_names_a_missing_expert_is_refused() {
    let mut source = published();
    source.tensor("layers.0.ffn.gate.tid2eid").data.chunks_mut(8).for_each(|expert| expert[0] = 4);
    let work = Work::with(&source);
    work.write_ids("ids.jsonl", &[8]);
    work.run("logits source --text ids.jsonl --out logits.safetensors").fails_with(&["tid2eid"]);
}

/// The parameters are those of transformers' own modules, and the bytes of a token are those that vLLM plans with.
#[test]
fn flash_has_its_known_sizes() {
    let ratios: Vec<_> = [0, 0].into_iter().chain([4, 128].into_iter().cycle().take(41)).collect();
    let flash = json!({
        "model_type": "deepseek_v4", "hidden_size": 4096, "num_hidden_layers": 43, "num_attention_heads": 64,
        "n_routed_experts": 256, "moe_intermediate_size": 2048, "vocab_size": 129_280, "compress_ratios": ratios,
    });
    let report = sized(flash, "--context 128K");
    let figures = ["total_params", "active_params", "kv_bytes_per_request"].map(|key| count(&report[key]));
    assert_eq!(figures, [284_332_230_231, 13_799_622_231, 907_411_456]);
    let in_fp8 = |cache: &Value| json!([cache["kind"], cache["bytes_per_token"][1]]);
    let caches = Vec::from_iter(report["caches"].as_array().unwrap().iter().map(in_fp8));
    let expected = json!([
        ["sliding", 2 * 584],
        ["compressed", 21 * 584 / 4],
        ["compressed", 20 * 584 / 128],
        ["indexer", 21 * 132 / 4]
    ]);
    assert_eq!(json!(caches), expected);
}
