//! What is particular to Qwen3.5 and Qwen3-VL: their stacks of experts, their wrappers and their settings.

use serde_json::{Value, json};

use crate::capacity::sized;
use crate::support::{Model, Tensor, Work, assert_close, count, largest_difference, statuses};

const LAYER: &str = "model.language_model.layers.1";

fn has_stacks(model: &Model) -> bool {
    model.tensors.keys().any(|name| name.ends_with("experts.down_proj"))
}

/// Qwen3-VL-MoE with experts of this width, as it is published and as transformers saves it again.
fn in_both_orders(width: usize) -> [Model; 2] {
    let mut published = Model::of("qwen3_vl_moe");
    published.config["text_config"]["moe_intermediate_size"] = width.into();
    let mut saved = published.clone();
    for name in Vec::from_iter(published.tensors.keys().filter(|name| name.contains(".experts.")).cloned()) {
        let [inputs, outputs] = if name.ends_with("down_proj") { [width, 384] } else { [384, 2 * width] };
        published.add(&name, &[4, inputs, outputs]);
        let values = published.tensors[&name].values();
        let size = inputs * outputs;
        let turned = (0..).map(|at: usize| values[at / size * size + at % inputs * outputs + at % size / inputs]);
        saved.tensors.insert(name.clone(), Tensor::new(published.tensors[&name].dtype, &[4, outputs, inputs], turned));
    }
    [published, saved]
}

#[test]
fn stacks_in_either_order_come_out_in_the_published_one_even_if_one_is_square() {
    for (width, verdicts) in [(128, "loads loads loads"), (192, "loads loads refused"), (384, "loads loads refused")] {
        let [published, saved] = in_both_orders(width);
        for source in [&published, &saved] {
            let work = Work::with(source);
            assert_eq!(statuses(&work.convert("source out --scheme bf16")), verdicts, "{width}");
            assert!(work.load("out").tensors == published.tensors, "{width}");
            assert_close(&published, &work.converted("--scheme fp8-channel"), 0.03);
        }
        let check = Work::with(&saved).run("check source");
        assert!(check.code == Some(1) && check.stdout.contains("[in, out]"), "{check:?}");
    }
}

#[test]
fn decoded_experts_go_back_into_stacks() {
    for family in ["qwen3_vl_moe", "qwen3_5_moe"] {
        let work = Work::with(&Model::of(family));
        let out = work.converted("--scheme mxfp4");
        work.convert("out decoded --scheme bf16");
        assert!(!has_stacks(&out) && has_stacks(&work.load("decoded")), "{family}");
        assert_close(&out, &work.load("decoded"), 0.0);
    }
}

/// After one stack, SGLang's loader skips every expert that is stored by itself.
#[test]
fn one_checkpoint_never_has_experts_in_both_forms() {
    for family in ["qwen3_vl_moe", "qwen3_5_moe"] {
        let source = Model::of(family);
        let work = Work::with(&source);
        let out = work.converted(&format!("--scheme fp8-block --keep {LAYER}"));
        assert!(!has_stacks(&out) && !out.is_quantized(&format!("{LAYER}.mlp.experts.0.up_proj")), "{family}");
        assert_close(&source, &out, 0.03);
        assert!(has_stacks(&work.converted("--scheme fp8-block --keep-role experts")), "{family}");
        assert!(work.converted("--scheme bf16 --layout per-expert").tensors == source.unstacked().tensors, "{family}");
    }
}

#[test]
fn kept_stacks_stay_right_under_calibration() {
    for family in ["qwen3_vl_moe", "qwen3_5_moe"] {
        let work = Work::with(&Model::lively(family));
        work.write_ids("ids.jsonl", &[64; 8]);
        work.convert("source out --scheme mxfp4 --keep-role experts --calibration ids.jsonl");
        assert!(has_stacks(&work.load("out")));
        assert_eq!(work.verify("source out --text ids.jsonl")["passed"], true, "{family}");
    }
}

#[test]
fn a_quantized_stack_of_transposed_matrices_is_refused() {
    let work = Work::with(&Model::of("qwen3_vl_moe"));
    let mut model = work.converted("--scheme fp8-block");
    model.tensors.retain(|name, _| !name.contains(".experts."));
    let name = format!("{LAYER}.mlp.experts.down_proj");
    let codes = Tensor { dtype: safetensors::Dtype::F8_E4M3, shape: vec![4, 128, 384], data: vec![0; 4 * 128 * 384] };
    model.tensors.insert(name.clone(), codes);
    model.add(&format!("{name}_scale_inv"), &[4, 1, 3]);
    Work::with(&model).refuses("--scheme mxfp4", &["down_proj", "[in, out]", "unquantized model"]);
}

#[test]
fn the_tie_is_read_at_the_top_of_a_config() {
    let source = Model::lively("qwen3_vl_moe");
    let mut nested = source.clone();
    nested.config["text_config"]["tie_word_embeddings"] = true.into();
    nested.config.as_object_mut().unwrap().remove("tie_word_embeddings");
    let [expected, found] = [source, nested].map(|model| {
        let work = Work::with(&model);
        work.write_ids("ids.jsonl", &[8]);
        work.logits("source --text ids.jsonl")
    });
    assert_eq!(largest_difference(&expected["logits.0"], &found["logits.0"]), 0.0);
}

#[test]
fn a_setting_on_which_transformers_and_the_servers_disagree_is_not_run() {
    for (key, value) in
        [("output_gate_type", json!("sigmoid")), ("attn_output_gate", json!(false)), ("norm_topk_prob", json!(false))]
    {
        let mut model = Model::of("qwen3_5_moe");
        model.config["text_config"][key] = value;
        let work = Work::with(&model);
        work.write_ids("ids.jsonl", &[8]);
        work.run("logits source --text ids.jsonl --out logits.safetensors").fails_with(&[key]);
        assert_eq!(statuses(&work.convert("source out --scheme fp8-block")), "unverified unverified loads", "{key}");
    }
}

#[test]
fn a_key_that_sglang_needs_goes_into_the_text_config() {
    let out = Work::with(&Model::of("qwen3_5")).converted("--scheme fp8-block");
    assert_eq!(
        (&out.config["text_config"]["full_attention_interval"], &out.config["full_attention_interval"]),
        (&json!(2), &Value::Null)
    );
}

#[test]
fn sglang_warns_of_a_draft_layer_that_it_would_misread() {
    for (family, flags, is_misread) in [
        ("qwen3_5_moe", "--scheme mxfp4", true),
        ("qwen3_5_moe", "--scheme mxfp4 --keep-role mtp", false),
        ("qwen3_5_text", "--scheme fp8-block --keep model.layers.0", true),
        ("qwen3_5", "--scheme fp8-block --keep model.language_model.layers.0", false),
    ] {
        let report = Work::with(&Model::of(family).with_mtp()).convert(&format!("source out {flags}"));
        assert_eq!(report["engines"][1]["reasons"].to_string().contains("speculative"), is_misread, "{family} {flags}");
    }
}

/// Marlin pads the hidden size to a multiple of 256.
#[test]
fn sglang_takes_no_native_mxfp4_experts_that_it_would_pad() {
    Work::with(&Model::of("qwen3_vl_moe")).refuses("--scheme mxfp4-fp8 --engine sglang", &["sglang", "MXFP4 experts"]);
}

#[test]
fn each_of_queries_keys_and_values_must_be_whole_blocks_on_a_rank() {
    let mut config = Model::of("qwen3_5_text").config;
    // All of `in_proj_qkv` is 768 rows, which would divide.
    config["linear_key_head_dim"] = 64.into();
    let setup = &sized(config, "--scheme fp8-block --gpu h100 --tp 2")["setup"];
    assert!(setup["reason"].as_str().unwrap().contains("in_proj_qkv puts 64 rows"), "{setup}");
}

/// The parameters are those of transformers' own modules, and the elements those of the published files.
#[test]
fn published_models_have_their_known_sizes() {
    let tower = |outputs: usize, deepstack: &[usize]| json!({"out_hidden_size": outputs, "deepstack_visual_indexes": deepstack});
    let qwen3_5_35b = json!({"model_type": "qwen3_5_moe", "vision_config": tower(2048, &[]), "text_config": {
        "hidden_size": 2048, "num_hidden_layers": 40, "num_attention_heads": 16, "num_key_value_heads": 2, "num_experts": 256,
        "moe_intermediate_size": 512, "vocab_size": 248_320, "mtp_num_hidden_layers": 1, "mamba_ssm_dtype": "float32",
    }});
    let qwen3_vl_235b = json!({"model_type": "qwen3_vl_moe", "vision_config": tower(4096, &[8, 16, 24]), "text_config": {
        "hidden_size": 4096, "num_hidden_layers": 94, "num_attention_heads": 64, "num_key_value_heads": 4, "head_dim": 128,
        "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1536, "vocab_size": 151_936,
    }});
    for (config, elements, figures) in [
        (qwen3_5_35b, 35_951_822_704_u64, [34_660_610_688, 3_454_988_928, 2_684_354_560, 64_389_120]),
        (qwen3_vl_235b, 235_670_022_896, [235_093_634_560, 22_190_763_520, 25_232_932_864, 0]),
    ] {
        let report = sized(config, "--context 128K");
        let [total, active, cached] =
            ["total_params", "active_params", "kv_bytes_per_request"].map(|key| count(&report[key]));
        let of_request: u64 =
            report["caches"].as_array().unwrap().iter().map(|kind| count(&kind["bytes_per_request"][0])).sum();
        assert_eq!([total, active, cached, of_request - cached], figures);
        assert_eq!(report["weight_bytes"], 2 * elements);
    }
}
