//! Every family, under both sets of names, with no ignore list.

use safetensors::Dtype;
use serde_json::json;

use crate::support::{FAMILIES, Model, Tensor, Work, assert_close, files_of};

/// The linear layers that engines take quantized, by the last part of their names.
const ELIGIBLE: [&str; 29] = [
    "q_proj",
    "k_proj",
    "v_proj",
    "qkv_proj",
    "o_proj",
    "gate_up_proj",
    "gate_proj",
    "up_proj",
    "down_proj",
    "w1",
    "w2",
    "w3",
    "q_a_proj",
    "q_b_proj",
    "kv_a_proj_with_mqa",
    "kv_b_proj",
    "wq_b",
    "wk",
    "in_proj_qkvz",
    "in_proj_qkv",
    "in_proj_z",
    "out_proj",
    "in_proj",
    "wq_a",
    "wkv",
    "wo_a",
    "wo_b",
    "e_proj",
    "h_proj",
];

fn published(family: &str) -> Model {
    let mut model = Model::of(family);
    if family == "gemma3" {
        model.rename("vision_tower.", "vision_tower.vision_model.");
    }
    let has_draft_layer = ["deepseek_v3", "glm", "qwen3_next", "qwen3_5"].iter().any(|start| family.starts_with(start));
    if has_draft_layer { model.with_mtp() } else { model }
}

fn check_scheme(scheme: &str, bound: f64, exceptions: &[&str]) {
    for family in FAMILIES.into_iter().filter(|&family| family != "gpt_oss") {
        let source = published(family);
        let out = Work::with(&source).converted(&format!("--scheme {scheme}"));
        assert_close(&source, &out, bound);
        let ignored = out.ignored();
        assert!(ignored.contains(&"lm_head"));
        for (name, tensor) in
            out.tensors.iter().filter(|(name, _)| !name.contains("_scale") && !name.ends_with(".scale"))
        {
            let module = name.trim_end_matches("_packed").trim_end_matches(".weight");
            let leaf = module.rsplit('.').next().unwrap();
            let is_reordered = family.starts_with("llama4") && ["q_proj", "k_proj", "v_proj"].contains(&leaf);
            let is_kept = is_reordered
                || exceptions.contains(&leaf)
                || ["vision_", ".compressor."].iter().any(|part| name.contains(part));
            let eligible = ELIGIBLE.contains(&leaf) && !is_kept;
            assert_eq!(tensor.dtype.bitsize() == 8, eligible, "{family}: {name}");
            if tensor.shape.len() == 2
                && name.contains(".weight")
                && !["embed_tokens", "embed", "embeddings"].contains(&leaf)
            {
                assert_eq!(ignored.contains(&module), !eligible, "{family}: {name}");
            }
            assert!(eligible || *tensor == source.tensors[name], "{family}: {name} was not copied");
        }
    }
}

#[test]
fn fp8_block_quantizes_every_eligible_layer_and_lists_the_rest() {
    check_scheme("fp8-block", 0.03, &[]);
}

#[test]
fn fp8_channel_quantizes_every_eligible_layer_and_lists_the_rest() {
    check_scheme("fp8-channel", 0.03, &["wk", "wo_a"]);
}

#[test]
fn mxfp4_quantizes_every_eligible_layer_and_lists_the_rest() {
    check_scheme("mxfp4", 0.13, &["wk", "kv_b_proj", "wo_a"]);
}

#[test]
fn mxfp4_fp8_puts_only_routed_experts_in_mxfp4() {
    check_scheme("mxfp4-fp8", 0.13, &[]);
    let out = Work::with(&published("deepseek_v3")).converted("--scheme mxfp4-fp8");
    assert!(out.tensors.keys().filter(|name| name.ends_with("_packed")).all(|name| name.contains(".mlp.experts.")));
    assert_eq!(out.tensors["model.layers.2.mlp.experts.3.up_proj.weight_packed"].shape, [128, 128]);
    assert_eq!(out.tensors["model.layers.1.mlp.shared_experts.up_proj.weight"].dtype, Dtype::F8_E4M3);
}

#[test]
fn bf16_copies_an_unquantized_source() {
    for family in FAMILIES {
        let source = published(family);
        assert!(Work::with(&source).converted("--scheme bf16").tensors == source.tensors, "{family}");
    }
}

#[test]
fn in_memory_names_come_out_as_the_published_ones() {
    Work::with(&Model::fixture("kimi_k25", "in_memory")).refuses("--scheme mxfp4", &["tower", "save_original_format"]);
    for family in FAMILIES.into_iter().filter(|&family| family != "kimi_k25") {
        let expected = Work::with(&Model::of(family)).converted("--scheme mxfp4");
        let found = Work::with(&Model::fixture(family, "in_memory")).converted("--scheme mxfp4");
        let shapes = |model: &Model| {
            model.tensors.iter().map(|(name, tensor)| (name.clone(), tensor.shape.clone())).collect::<Vec<_>>()
        };
        assert_eq!((shapes(&found), found.config), (shapes(&expected), expected.config), "{family}");
    }
}

#[test]
fn stacked_experts_are_cut_into_gate_rows_then_up_rows() {
    for (family, block, parts) in [
        ("qwen3_moe", "mlp", ["gate_proj", "up_proj", "down_proj"]),
        ("mixtral", "block_sparse_moe", ["w1", "w3", "w2"]),
    ] {
        let source = Model::fixture(family, "in_memory");
        let out = Work::with(&source).converted("--scheme bf16");
        let joined = |parts: &[&str]| -> Vec<u8> {
            let names = (0..4).flat_map(|expert| {
                parts.iter().map(move |part| format!("model.layers.1.{block}.experts.{expert}.{part}.weight"))
            });
            names.flat_map(|name| out.tensors[&name].data.clone()).collect()
        };
        assert!(joined(&parts[..2]) == source.tensors["model.layers.1.mlp.experts.gate_up_proj"].data);
        assert!(joined(&parts[2..]) == source.tensors["model.layers.1.mlp.experts.down_proj"].data);
    }
}

#[test]
fn a_gpt_oss_fine_tune_goes_back_to_the_published_form() {
    let source = Model::of("gpt_oss");
    let work = Work::with(&source);
    let out = work.converted("--scheme mxfp4");
    assert_close(&source, &out, 0.13);
    let shape = |leaf: &str| &out.tensors[&format!("model.layers.0.mlp.experts.{leaf}")].shape;
    assert_eq!(shape("gate_up_proj_blocks"), &[4, 320, 5, 16]);
    assert_eq!(shape("down_proj_scales"), &[4, 160, 5]);
    assert!(out.tensors.iter().all(|(name, tensor)| name.ends_with("_blocks")
        || name.ends_with("_scales")
        || *tensor == source.tensors[name]));
    let published = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"];
    assert_eq!(
        out.config["quantization_config"],
        json!({"modules_to_not_convert": published, "quant_method": "mxfp4"})
    );

    // Decoded and encoded again, values on the grid stay as they are.
    work.convert("out decoded --scheme bf16");
    assert_eq!(work.load("decoded").tensors["model.layers.0.mlp.experts.gate_up_proj"].shape, [4, 160, 320]);
    assert_close(&out, &work.load("decoded"), 0.0);
    assert_eq!(work.convert("decoded again --scheme mxfp4")["changed_values"], 0);
    assert_close(&out, &work.load("again"), 0.0);
}

#[test]
fn f16_and_f32_sources_convert_and_keep_their_other_tensors() {
    for (family, dtype) in
        [("gemma2", Dtype::F32), ("gpt_oss", Dtype::F32), ("granitemoe", Dtype::F16), ("gpt_oss", Dtype::F16)]
    {
        let mut source = Model::of(family);
        source.tensors.values_mut().for_each(|tensor| *tensor = Tensor::new(dtype, &tensor.shape, tensor.values()));
        let out = Work::with(&source).converted("--scheme mxfp4-fp8");
        assert_close(&source, &out, 0.13);
        assert_eq!(out.tensors["model.norm.weight"].dtype, dtype);
    }
}

#[test]
fn matrices_of_many_bands_and_partial_blocks_convert() {
    let source = Model::llama(160, [1, 1, 32], 6688);
    let work = Work::with(&source);
    let out = work.converted("--scheme fp8-block --engine transformers");
    assert_eq!(out.tensors["model.layers.0.mlp.up_proj.weight"].shape, [6688, 160]);
    assert_eq!(out.tensors["model.layers.0.mlp.up_proj.weight_scale"].shape, [53, 2]);
    assert_close(&source, &out, 0.03);
    work.convert("out decoded --scheme bf16");
    assert_close(&out, &work.load("decoded"), 0.0);
}

#[test]
fn kimi_converts_without_its_stray_frequencies() {
    let mut source = Model::of("deepseek_v3");
    source.config["model_type"] = "kimi_k2".into();
    source.add("model.layers.0.self_attn.rotary_emb.inv_freq", &[56]);
    let work = Work::with(&source);
    let report = work.convert("source out --scheme fp8-block");
    assert_eq!((&report["family"], &report["fallbacks"][0]["count"]), (&json!("kimi_k2"), &json!(1)));
    assert_eq!(report["engines"][0]["command"], "vllm serve out --trust-remote-code");
    assert!(!work.load("out").tensors.keys().any(|name| name.contains("inv_freq")));
}

#[test]
fn a_draft_layer_in_a_file_of_its_own_is_carried() {
    let whole = Model::of("qwen3_next").with_mtp();
    let work = Work::with(&Model::of("qwen3_next"));
    whole.save_file(&work.path("source/extra.safetensors"), |name| name.starts_with("mtp."));
    assert!(work.converted("--scheme fp8-block") == Work::with(&whole).converted("--scheme fp8-block"));
}

#[test]
fn a_kept_draft_layer_is_declared_under_each_engines_name_for_it() {
    let out = Work::with(&published("deepseek_v3")).converted("--scheme fp8-block --keep-role mtp");
    for module in [
        "self_attn.q_a_proj",
        "self_attn.fused_qkv_a_proj_with_mqa",
        "mlp.experts",
        "mlp.shared_experts.up_proj",
        "mlp.shared_experts.gate_up_proj",
        "self_attn.fused_qkv_a_proj",
    ] {
        assert!(
            ["model.layers.2", "model.decoder"]
                .iter()
                .all(|layer| out.ignored().contains(&&*format!("{layer}.{module}")))
        );
    }
    assert!(
        !out.is_quantized("model.layers.2.self_attn.o_proj") && out.is_quantized("model.layers.1.self_attn.o_proj")
    );
}

#[test]
fn a_vision_tower_is_listed_under_sglangs_name_too() {
    let out = Work::with(&published("gemma3")).converted("--scheme fp8-block");
    assert!(out.ignored().contains(&"vision_tower.vision_model.encoder.layers.0.self_attn.proj"));
}

#[test]
fn an_unknown_architecture_converts_and_says_what_it_assumed() {
    let mut source = Model::of("qwen3_moe");
    source.config["model_type"] = "novel".into();
    for name in ["model.layers.0.mixer.weight", "audio_tower.layers.0.self_attn.q_proj.weight"] {
        source.add(name, &[128, 128]);
    }
    let work = Work::with(&source);
    let report = work.convert("source out --scheme fp8-block");
    assert!(
        report["assumptions"].to_string().contains("novel") && report["assumptions"].to_string().contains("down_proj")
    );
    assert_eq!(report["engines"][0]["status"], "unverified");
    assert_eq!(report["fallbacks"][0]["examples"], json!(["model.layers.0.mixer.weight"]));
    let out = work.load("out");
    assert_close(&source, &out, 0.03);
    assert!(out.is_quantized("model.layers.1.mlp.experts.3.up_proj"));
    for module in ["model.layers.0.mixer", "audio_tower.layers.0.self_attn.q_proj", "model.layers.0.mlp.gate"] {
        assert!(!out.is_quantized(module) && out.ignored().contains(&module));
    }
}

#[test]
fn an_unknown_architecture_says_when_much_of_it_stays_unquantized() {
    for (rows, is_said) in [(128, false), (1024, true)] {
        let mut source = Model::of("llama");
        source.config["model_type"] = "novel".into();
        source.add("model.layers.0.mixer.weight", &[rows, 256]);
        let run = Work::with(&source).run("convert source out --scheme fp8-block").succeeds();
        assert_eq!(run.stderr.contains("17% of the weights STAY UNQUANTIZED"), is_said, "{}", run.stderr);
    }
}

#[test]
fn weights_that_training_did_not_gather_are_refused_in_any_architecture() {
    let query = "model.layers.0.self_attn.q_proj.weight";
    let cases = [(query, 0), (query, 512 * 256), ("model.norm.weight", 0), ("model.layers.0._flat_param", 64)];
    for (family, (name, length)) in ["llama", "novel"].into_iter().flat_map(|family| cases.map(|case| (family, case))) {
        let mut source = Model::of("llama");
        source.config["model_type"] = family.into();
        source.add(name, &[length]);
        Work::with(&source).refuses("--scheme fp8-channel", &[name, "without gathering", "ZeRO-3"]);
    }
}

#[test]
fn an_unknown_architectures_stacked_experts_are_not_guessed_at() {
    let mut source = Model::fixture("qwen3_moe", "in_memory");
    source.config["model_type"] = "novel".into();
    Work::with(&source).refuses("--scheme fp8-block", &["experts.down_proj", "layout"]);
}

#[test]
fn inspect_describes_a_checkpoint_and_changes_nothing() {
    let source = published("deepseek_v32");
    let work = Work::with(&source);
    work.convert("source out --scheme mxfp4-fp8");
    let before = files_of(work.path("out"));
    let report = work.run("inspect out --json").json();
    let parameters: usize = source.tensors.values().map(|tensor| tensor.data.len() / 2).sum();
    let bytes: usize = work.load("out").tensors.values().map(|tensor| tensor.data.len()).sum();
    let found =
        ["family", "spelling", "layers", "mtp_layers", "experts", "parameters", "weight_bytes"].map(|key| &report[key]);
    assert_eq!(json!(found), json!(["deepseek_v32", "compressed-tensors", 2, 1, 4, parameters, bytes]));
    let text = work.run("inspect out").succeeds().stdout;
    assert!(
        text.lines().any(|line| line.contains("expert-down") && line.contains("mxfp4")) && text.contains("F8_E4M3")
    );
    assert!(files_of(work.path("out")) == before);
}
