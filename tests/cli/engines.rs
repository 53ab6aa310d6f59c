//! Spellings, verdicts and the preflight. The expected verdicts are what the engines' own loaders did.

use safetensors::Dtype;
use serde_json::{Value, json};

use crate::support::{Model, Work, statuses};

fn plan(work: &Work, flags: &str) -> Value {
    work.convert(&format!("source out --dry-run {flags}"))
}

fn summary(report: &Value) -> String {
    format!("{} {}", report["spelling"].as_str().unwrap(), statuses(report))
}

#[test]
fn the_spelling_is_the_one_that_most_engines_load() {
    let cases = [
        ("llama", "--scheme fp8-block", "compressed-tensors loads loads loads"),
        ("qwen3", "--scheme fp8-block", "fp8 loads loads loads"),
        ("mixtral", "--scheme fp8-block", "fp8 loads loads loads"),
        ("deepseek_v3", "--scheme fp8-block", "fp8 loads loads refused"),
        ("granitemoe", "--scheme fp8-block", "fp8 loads loads refused"),
        ("qwen3_moe", "--scheme fp8-channel", "compressed-tensors loads loads loads"),
        ("qwen3_moe", "--scheme mxfp4", "compressed-tensors loads refused loads"),
        ("mixtral", "--scheme mxfp4-fp8", "compressed-tensors loads refused loads"),
        ("mixtral", "--scheme mxfp4-fp8 --engine sglang", "sglang-mxfp4-experts refused caveat refused"),
        ("deepseek_v3", "--scheme mxfp4-fp8 --engine sglang", "compressed-tensors loads caveat loads"),
        ("gpt_oss", "--scheme mxfp4", "mxfp4 loads loads loads"),
    ];
    for (family, flags, expected) in cases {
        assert_eq!(summary(&plan(&Work::with(&Model::of(family)), flags)), expected, "{family} {flags}");
    }
}

#[test]
fn each_spelling_declares_itself_as_the_loaders_expect() {
    let work = Work::with(&Model::of("qwen3_moe"));
    let kept = ["lm_head", "model.layers.0.mlp.gate", "model.layers.1.mlp.gate"];
    let native = json!({
        "quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128],
        "scale_fmt": "ue8m0", "modules_to_not_convert": kept,
    });
    assert_eq!(work.converted("--scheme fp8-block").config["quantization_config"], native);

    let sglang = work.converted("--scheme mxfp4-fp8 --engine sglang");
    assert_eq!(sglang.config["quantization_config"]["routed_experts_quant_method"], "mxfp4");
    assert_eq!(sglang.tensors["model.layers.0.mlp.experts.0.up_proj.weight_scale_inv"].dtype, Dtype::F8_E8M0);

    let mixed = json!({
        "quant_method": "compressed-tensors", "format": "mixed-precision", "quantization_status": "compressed",
        "ignore": kept, "kv_cache_scheme": null,
        "config_groups": {
            "group_0": {
                "targets": [r"re:.*\.mlp\.experts\..*"], "format": "mxfp4-pack-quantized",
                "input_activations": {"num_bits": 8, "type": "float", "symmetric": true, "dynamic": true, "strategy": "token"},
                "weights": {"num_bits": 4, "type": "float", "symmetric": true, "dynamic": false, "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"},
            },
            "group_1": {
                "targets": ["Linear"], "format": "float-quantized",
                "weights": {"num_bits": 8, "type": "float", "symmetric": true, "dynamic": false, "strategy": "block", "block_structure": [128, 128]},
                "input_activations": {"num_bits": 8, "type": "float", "symmetric": true, "dynamic": true, "strategy": "group", "group_size": 128},
            },
        },
    });
    let mut written = work.converted("--scheme mxfp4-fp8").config["quantization_config"].take();
    assert!(written.as_object_mut().unwrap().remove("linear_fp8_config").is_some());
    assert_eq!(written, mixed);
}

#[test]
fn what_the_engine_would_not_load_is_refused_with_a_scheme_that_works() {
    let smollm_shaped = Work::with(&Model::llama(576, [9, 3, 64], 256));
    smollm_shaped.refuses("--scheme fp8-block", &["576", "q_proj", "--scheme fp8-channel", "--scheme mxfp4"]);
    smollm_shaped.convert("source out --scheme fp8-channel");
    // The columns are whole blocks here, but the scales of q, k and v would overlap.
    Work::with(&Model::llama(128, [2, 1, 64], 128))
        .refuses("--scheme fp8-block", &["k_proj", "64 rows", "fp8-channel"]);
    Work::with(&Model::llama(48, [1, 1, 48], 64)).refuses("--scheme mxfp4", &["48 columns", "fp8-channel"]);
    Work::with(&Model::of("qwen3_moe"))
        .refuses("--scheme mxfp4 --engine sglang", &["answer wrongly", "--scheme mxfp4-fp8"]);
    Work::with(&Model::of("granitemoe")).refuses("--scheme fp8-block --engine transformers", &["randomly"]);
    let gpt_oss = Work::with(&Model::of("gpt_oss"));
    gpt_oss.refuses("--scheme fp8-channel", &["--scheme mxfp4"]);
    gpt_oss.refuses("--scheme mxfp4 --keep model.layers.0", &["every layer"]);
}

#[test]
fn parallel_sizes_are_checked_beforehand() {
    let moe = Work::with(&Model::of("qwen3_moe"));
    let verdict = &plan(&moe, "--scheme fp8-block")["engines"][0];
    assert_eq!(json!([verdict["tp"], verdict["tp_by_fallback"], verdict["ep"]]), json!([[1, 2, 4], [2, 4], [2, 4]]));
    assert!(
        moe.run("convert source out --scheme fp8-block --tp 2 --dry-run").succeeds().stderr.contains("finer blocks")
    );
    let report = plan(&moe, "--scheme fp8-block --ep 2");
    assert_eq!(summary(&report), "fp8 loads loads loads");
    assert_eq!(
        report["engines"][0]["command"],
        "vllm serve out --tensor-parallel-size 2 --enable-expert-parallel --enable-ep-weight-filter"
    );

    moe.refuses("--scheme fp8-block --tp 3", &["4 attention heads", "--tp 1, 2, 4"]);
    moe.refuses("--scheme fp8-block --tp 4 --ep 2", &["vllm", "all 4 ranks"]);
    plan(&moe, "--scheme fp8-block --tp 4 --ep 2 --engine sglang");
    moe.refuses("--scheme mxfp4-fp8 --tp 2 --engine sglang", &["width of 128", "--ep 2, 4"]);
    moe.refuses("--scheme fp8-block --tp 3 --ep 2", &["multiple of --ep"]);
    moe.refuses("--scheme fp8-block --tp 0", &["positive"]);

    // Shared experts and dense layers have no fallback, whatever the routed experts do.
    Work::with(&Model::of("deepseek_v3")).refuses("--scheme fp8-block --ep 2", &["shared_experts", "64 rows"]);
    let dense = Work::with(&Model::of("llama"));
    dense.refuses("--scheme fp8-block --tp 4", &["mlp.up_proj", "--tp 1, 2", "--scheme fp8-channel"]);
    dense.refuses("--scheme fp8-block --ep 2", &["has none"]);

    Work::with(&Model::of("gemma3")).refuses("--scheme mxfp4 --tp 4", &["vision tower"]);
    Work::with(&Model::of("qwen3_next")).refuses("--scheme mxfp4 --ep 4", &["key heads"]);
    let gpt_oss = Work::with(&Model::of("gpt_oss"));
    let engines = &plan(&gpt_oss, "--scheme mxfp4")["engines"];
    assert_eq!(json!([engines[0]["tp"], engines[1]["tp"]]), json!([[1, 2], [1, 2, 4]]));
    gpt_oss.refuses("--scheme bf16 --ep 2 --engine sglang", &["unquantized experts"]);
}

#[test]
fn sglang_is_told_not_to_fuse_a_shared_expert_of_another_format() {
    let work = Work::with(&Model::of("qwen3_next").with_mtp());
    let sglang = &plan(&work, "--scheme mxfp4-fp8 --engine sglang")["engines"][1];
    assert!(sglang["command"].as_str().unwrap().ends_with(" --disable-shared-experts-fusion"));
    // The native convention would have SGLang cast the kept weights to FP8 codes.
    assert_eq!(
        summary(&plan(&work, "--scheme fp8-block --keep-role shared-experts")),
        "compressed-tensors loads loads refused"
    );
    assert!(
        plan(&work, "--scheme fp8-block --keep-role mtp")["engines"][1]["reasons"].to_string().contains("speculative")
    );
}

#[test]
fn the_serve_command_quotes_the_folder() {
    let report = Work::with(&Model::of("qwen3")).convert("source 'a b; $(c)' --scheme fp8-block");
    assert_eq!(report["engines"][0]["command"], "vllm serve 'a b; $(c)'");
}

#[test]
fn a_deepseek_with_the_published_256_experts_gets_a_spelling_that_sglang_loads_unaided() {
    let mut source = Model::fixture("deepseek_v3", "in_memory");
    source.config["n_routed_experts"] = 256.into();
    for (name, tensor) in
        source.tensors.iter_mut().filter(|(name, _)| name.contains(".experts.") || name.contains("mlp.gate."))
    {
        tensor.shape[0] = 256;
        tensor.data = tensor.data.repeat(64);
        assert!(name.starts_with("model.layers.1."));
    }
    let work = Work::with(&source);
    assert_eq!(summary(&plan(&work, "--scheme mxfp4-fp8")), "compressed-tensors loads caveat loads");
    assert!(
        work.run("convert source out --scheme mxfp4-fp8 --dry-run").stderr.contains("--disable-shared-experts-fusion")
    );
    assert_eq!(
        summary(&plan(&work, "--scheme mxfp4-fp8 --engine sglang")),
        "sglang-mxfp4-experts refused caveat refused"
    );
}

#[test]
fn sglang_finds_what_it_needs_in_a_config_that_transformers_saved() {
    assert_eq!(Work::with(&Model::of("gemma2")).converted("--scheme mxfp4").config["hidden_act"], "gelu_pytorch_tanh");
    assert_eq!(
        Work::with(&Model::of("qwen3_next")).converted("--scheme fp8-block").config["full_attention_interval"],
        2
    );
    let mixtral = Work::with(&Model::of("mixtral")).converted("--scheme fp8-channel --keep model.layers.1");
    let names = ["layers.1.self_attn.o_proj", "layers.1.block_sparse_moe.experts.0.up_proj"];
    assert!(names.iter().all(|name| mixtral.ignored().contains(name)));
}
