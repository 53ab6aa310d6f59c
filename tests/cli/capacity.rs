//! Capacity reports, against what `convert` writes and against published figures.

use std::fs;

use serde_json::{Value, json};

use crate::support::{FAMILIES, Model, Work, count, read_json};

pub fn qwen3_235b() -> Value {
    json!({
        "model_type": "qwen3_moe", "hidden_size": 4096, "num_hidden_layers": 94, "num_attention_heads": 64,
        "num_key_value_heads": 4, "head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8,
        "moe_intermediate_size": 1536, "vocab_size": 151_936, "max_position_embeddings": 40_960,
    })
}

pub fn qwen25_7b() -> Value {
    json!({
        "model_type": "qwen2", "hidden_size": 3584, "num_hidden_layers": 28, "num_attention_heads": 28,
        "num_key_value_heads": 4, "intermediate_size": 18_944, "vocab_size": 152_064,
    })
}

pub fn deepseek_v32() -> Value {
    json!({
        "model_type": "deepseek_v32", "hidden_size": 7168, "num_hidden_layers": 61, "num_attention_heads": 128,
        "n_routed_experts": 256, "first_k_dense_replace": 3, "intermediate_size": 18_432,
        "moe_intermediate_size": 2048, "vocab_size": 129_280, "index_n_heads": 64, "index_head_dim": 128,
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    })
}

fn gemma3_27b() -> Value {
    json!({
        "model_type": "gemma3",
        "text_config": {
            "hidden_size": 5376, "num_hidden_layers": 62, "num_attention_heads": 32, "num_key_value_heads": 16,
            "head_dim": 128, "intermediate_size": 21_504, "sliding_window": 1024,
        },
        "vision_config": {
            "hidden_size": 1152, "image_size": 896, "intermediate_size": 4304, "num_attention_heads": 16,
            "num_hidden_layers": 27, "patch_size": 14,
        },
    })
}

/// Requires the exit code to agree with the report.
#[track_caller]
pub fn sized(config: Value, flags: &str) -> Value {
    let work = Work::new();
    work.write("model.json", config.to_string());
    let run = work.run(&format!("capacity model.json --json {flags}"));
    let report: Value = serde_json::from_str(&run.stdout).unwrap_or_else(|_| panic!("{run:?}"));
    assert_eq!(run.code, Some(i32::from(report["fits"] == false)));
    report
}

fn split(setup: &Value) -> [u64; 4] {
    ["tp", "ep", "dp", "pp"].map(|key| setup[key].as_u64().unwrap())
}

/// The parameters are those of transformers' own modules.
#[test]
fn published_models_have_their_known_sizes() {
    for (config, figures) in [
        (qwen3_235b(), [235_093_634_560_u64, 22_190_763_520, 25_232_932_864]),
        (qwen25_7b(), [7_615_616_512, 7_615_616_512, 7_516_192_768]),
        (deepseek_v32(), [671_877_929_216, 38_403_807_488, 11_257_511_936]),
        (gemma3_27b(), [27_009_346_304, 27_009_346_304, 11_173_625_856]),
    ] {
        let report = sized(config, "--context 128K");
        assert_eq!(
            ["total_params", "active_params", "kv_bytes_per_request"].map(|key| report[key].as_u64().unwrap()),
            figures
        );
    }
    assert_eq!(sized(gemma3_27b(), "")["weight_bytes"], 2 * (27_009_346_304_u64 + 423_060_336));
}

#[test]
fn weight_bytes_are_those_that_convert_writes() {
    for model in FAMILIES.map(Model::of).into_iter().chain([Model::of("deepseek_v3").with_mtp()]) {
        let work = Work::with(&model);
        for scheme in ["bf16", "fp8-block", "mxfp4"] {
            if work.run(&format!("convert source out --overwrite --scheme {scheme}")).code != Some(0) {
                assert_eq!((scheme, &model.config["model_type"]), ("fp8-block", &json!("gpt_oss")));
                continue;
            }
            let written: usize = work.load("out").tensors.values().map(|tensor| tensor.data.len()).sum();
            let [planned, stored] = [&format!("source --scheme {scheme}"), "out"]
                .map(|what| work.run(&format!("capacity --json {what}")).json());
            let beside = read_json(work.path("out/narrowcast-capacity.json"));
            assert!([&planned, &stored, &beside].iter().all(|report| report["weight_bytes"] == written), "{scheme}");
            assert_eq!(
                count(&beside["fewest"][0]["rank_weight_bytes"]),
                count(&stored["fewest"][0]["rank_weight_bytes"])
            );
        }
    }
}

#[test]
fn a_refused_split_gives_its_reason_and_the_nearest_that_fits() {
    let report = sized(qwen25_7b(), "--gpu 'NVIDIA h100' --tp 8");
    assert!(
        report["setup"]["status"] == "refused"
            && report["setup"]["reason"].as_str().unwrap().contains("28 attention heads")
    );
    assert_eq!(report["nearest"]["gpus"], 8);

    let status = |flags: &str| sized(qwen3_235b(), &format!("--gpu h100 {flags}"))["setup"]["status"].clone();
    assert_eq!([status("--scheme fp8-block --tp 8"), status("--scheme fp8-block --ep 8")], ["caveat", "loads"]);
    let report = sized(qwen3_235b(), "--gpu h100 --gpus 4");
    assert!(report["fits"] == false && report["nearest"]["gpus"] == 8);
}

#[test]
fn the_search_finds_the_fewest_gpus_and_an_aligned_split() {
    let report = sized(qwen3_235b(), "--scheme fp8-block --gpu H100 --context 32k --requests 64 --kv-dtype fp8");
    let command = report["setup"]["command"].as_str().unwrap();
    assert!(
        report["setup"]["gpus"] == 8 && command.contains("--enable-expert-parallel") && command.contains("fp8_e4m3")
    );
    let fewest = sized(qwen25_7b(), "")["fewest"].clone();
    assert!(fewest.as_array().unwrap().len() == 17 && fewest[0]["gpus"] == 1);
}

#[test]
fn a_rank_holds_whole_latents_and_at_least_one_kv_head() {
    let request =
        |config: Value, flags: &str| sized(config, &format!("--gpu b200 --context 1000 {flags}"))["setup"].clone();
    let [four, sixteen] =
        ["--tp 4", "--tp 16"].map(|flags| request(qwen3_235b(), flags)["rank_kv_bytes_per_request"].clone());
    assert!(four == 1000 * 94 * 2 * 128 * 2 && sixteen == four);

    let [whole, grouped] = ["--tp 8", "--ep 8 --dp 8"].map(|flags| request(deepseek_v32(), flags));
    assert!([&whole, &grouped].iter().all(|setup| setup["rank_kv_bytes_per_request"] == 1000 * 61 * (1152 + 132)));
    assert!(grouped["requests"].as_f64().unwrap() > 5.0 * whole["requests"].as_f64().unwrap());
    assert!(whole["requests"].as_f64().unwrap() > 0.0);
    // vLLM's own way to write the same split.
    assert_eq!(split(&request(deepseek_v32(), "--tp 1 --dp 8 --ep 8")), split(&grouped));
    assert_eq!(request(qwen3_235b(), "--tp 4 --pp 2")["rank_kv_bytes_per_request"], 1000 * 47 * 2 * 128 * 2);
}

#[test]
fn a_gpu_of_ones_own_stays_text_and_bad_flags_are_named() {
    let work = Work::new();
    work.write("model/config.json", qwen25_7b().to_string());
    work.write("own.toml", "name = '<script>'\nmemory = '20 GiB'\nbandwidth = '700GB'");
    let setup = work.run("capacity model --gpu own.toml --json --html page.html").json()["setup"].clone();
    // Every weight but the embedding, and the cache, are read for each token.
    let bound = 700e9 / (2.0 * (7_615_616_512.0 - 152_064.0 * 3584.0) + 32_768.0 * 57_344.0);
    assert!(
        setup["gpu_bytes"] == 20u64 << 30
            && (setup["bounds"]["one_request"].as_f64().unwrap() / bound - 1.0).abs() < 1e-9
    );
    let page = fs::read_to_string(work.path("page.html")).unwrap();
    assert!(page.contains("&lt;script&gt;") && page.contains("<svg") && !page.contains("<script"));

    work.write("own.toml", "memory = 80");
    for (flags, word) in [
        ("--gpu own.toml", "unit"),
        ("--gpu h1000", "MI300X"),
        ("--gpus 6 --tp 4", "--gpus"),
        ("--ep 2", "has none"),
        ("--pp 29", "28 layers"),
        ("--context 0", "--context"),
        ("--memory-fraction 90", "0.9"),
    ] {
        work.run(&format!("capacity model {flags}")).fails_with(&[word]);
    }
}

/// The tokens are those of vLLM 0.35.0's own planner, given the same budget.
#[test]
fn caches_hold_what_vllm_plans() {
    let qwen3_next = json!({
        "model_type": "qwen3_next", "hidden_size": 2048, "num_hidden_layers": 48, "num_attention_heads": 16,
        "num_key_value_heads": 2, "head_dim": 256, "full_attention_interval": 4, "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_value_head_dim": 128,
        "num_experts": 512, "num_experts_per_tok": 10, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
        "vocab_size": 151_936,
    });
    for (config, flags, budget, tokens) in [
        (qwen3_235b(), "--tp 8 --ep 8 --context 32k --kv-dtype fp8", 20_992_876_913_u64, 872_320),
        (gemma3_27b(), "--tp 2 --context 128k", 52_506_952_449, 712_219),
        (deepseek_v32(), "--tp 16 --ep 16 --context 64k", 35_693_493_329, 455_680),
        (qwen3_next, "--tp 4 --context 128k", 40_026_755_761, 3_184_204),
    ] {
        let setup = &sized(config, &format!("--gpu h100 {flags}"))["setup"];
        assert_eq!([&setup["kv_budget_bytes"], &setup["kv_tokens"]], [budget, tokens], "{flags}");
    }
}

/// The expected limits are what each engine's own config class derived.
#[test]
fn a_context_past_the_engines_own_limit_does_not_fit() {
    let linear = json!({"rope_type": "linear", "factor": 4});
    for (changes, limits) in [
        (json!({}), [32_768, 32_768]),
        (json!({"rope_scaling": linear}), [131_072, 131_072]),
        (json!({"rope_parameters": {"rope_type": "dynamic", "factor": 2}}), [65_536, 65_536]),
        (
            json!({"rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 32_768}}),
            [32_768; 2],
        ),
        (
            json!({"rope_scaling": {"type": "linear", "factor": 4, "original_max_position_embeddings": 8}}),
            [131_072, 32_768],
        ),
        (json!({"seq_length": 65_536}), [32_768, 65_536]),
        (json!({"model_max_length": 4096}), [4096, 4096]),
    ] {
        let work = Work::new();
        let mut config = qwen25_7b();
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        work.write("config.json", config.to_string());
        for (engine, limit) in ["vllm", "sglang"].into_iter().zip(limits) {
            let command = format!("capacity config.json --json --engine {engine} --context");
            let report = work.run(&format!("{command} {limit} --gpu b200")).json();
            assert!(report["fits"] == true && report["warnings"] == json!([]), "{changes}");
            assert!(report["context_limit"] == limit && report["setup"]["longest_context"] == limit, "{changes}");
            for hardware in ["", "--gpu b200"] {
                let run = work.run(&format!("{command} {} {hardware}", limit + 1));
                let report: Value = serde_json::from_str(&run.stdout).unwrap();
                assert!(run.code == Some(1) && run.stderr.contains(&limit.to_string()), "{run:?}");
                assert!(
                    report["fits"] == false && report["fewest"] == json!([]) && report["setup"]["command"].is_null()
                );
            }
        }
    }
}
