//! Writing NVFP4 and INT4.

use std::collections::BTreeSet;

use safetensors::Dtype;
use serde_json::json;

use crate::support::{Model, Tensor, Work, assert_close, count, files_of, read_json, read_tensors, statuses};

const QUERY: &str = "model.layers.0.self_attn.q_proj";

fn divisor(model: &Model, module: &str) -> f32 {
    model.tensors[&format!("{module}.weight_global_scale")].values()[0]
}

#[test]
fn each_scheme_is_near_its_source_and_passes_through_every_command() {
    let source = Model::lively_and_plain("qwen3_moe");
    let work = Work::with(&source);
    work.write_ids("ids.jsonl", &[40, 24]);
    for scheme in ["nvfp4", "nvfp4-fp8", "int4"] {
        let report = work.convert(&format!("source {scheme} --scheme {scheme} --shard-size 100KB"));
        assert!(statuses(&report).starts_with("loads loads"), "{scheme}: {}", statuses(&report));
        let out = work.load(scheme);
        assert_close(&source, &out, 0.13);
        work.run(&format!("check {scheme}")).succeeds();
        assert_eq!(work.verify(&format!("source {scheme} --text ids.jsonl"))["passed"], true);
        let sized = work.run(&format!("capacity source --scheme {scheme} --json")).json();
        assert_eq!(
            count(&sized["weight_bytes"]),
            out.tensors.values().map(|tensor| tensor.data.len() as u64).sum::<u64>()
        );

        work.convert(&format!("{scheme} copied-{scheme} --scheme {scheme}"));
        work.run(&format!("repack {scheme} repacked-{scheme} --layout per-expert")).succeeds();
        for (index, layout) in ["grouped --ep 2", "grouped-sm100", "vllm-sharded --ep 2"].into_iter().enumerate() {
            work.run(&format!("repack {scheme} ranks{index}-{scheme} --layout {layout}")).succeeds();
            work.run(&format!("repack ranks{index}-{scheme} back{index}-{scheme} --layout per-expert")).succeeds();
        }
        for copy in ["copied", "repacked", "back0", "back1", "back2"] {
            assert!(work.load(&format!("{copy}-{scheme}")).tensors == out.tensors, "{copy} {scheme}");
        }
        work.run(&format!("convert source stacked --scheme {scheme} --layout stacked")).fails_with(&["per-expert"]);
    }
}

#[test]
fn fused_matrices_share_a_global_scale_however_shards_and_parts_fall() {
    let mut source = Model::moe(4, 128);
    source.tensor("model.layers.0.self_attn.k_proj.weight").map(|_, value| value * 64.0);
    source.tensor("model.layers.0.mlp.experts.1.up_proj.weight").map(|_, value| value * 8.0);
    let work = Work::with(&source);
    work.convert("source out --scheme nvfp4 --shard-size 1KB");
    let out = work.load("out");
    assert_close(&source, &out, 0.13);
    let of_attention = ["q", "k", "v", "o"].map(|part| divisor(&out, &format!("model.layers.0.self_attn.{part}_proj")));
    assert_eq!(of_attention[..3], [of_attention[3] / 64.0; 3]);
    let of_experts = ["1.gate", "1.up", "1.down", "0.up"]
        .map(|part| divisor(&out, &format!("model.layers.0.mlp.experts.{part}_proj")));
    assert_eq!(of_experts, [of_experts[3] / 8.0, of_experts[3] / 8.0, of_experts[3], of_experts[3]]);

    for part in 0..3 {
        work.run(&format!("convert source parts --scheme nvfp4 --shard-size 1KB --part {part}/3")).succeeds();
    }
    work.run("finish parts").succeeds();
    assert!(files_of(work.path("parts")) == files_of(work.path("out")));
}

#[test]
fn a_rank_holds_its_slice_of_codes_and_scales_under_the_whole_matrixs_global_scale() {
    let work = Work::with(&Model::moe(4, 128));
    for (scheme, group) in [("nvfp4", 16), ("int4 --group-size 64", 64)] {
        work.convert(&format!("source whole{group} --scheme {scheme}"));
        work.convert(&format!("source ranks{group} --scheme {scheme} --layout grouped --tp 2"));
        let whole = work.load(&format!("whole{group}")).tensors;
        let rank = read_tensors(work.path(&format!("ranks{group}/ranks/rank-00001-of-00002.safetensors")));
        let of_whole = |ending: &str| &whole[&format!("model.layers.0.mlp.experts.0.down_proj.weight_{ending}")].data;
        let of_rank = |ending: &str| &rank[&format!("model.layers.0.mlp.experts.w2_weight{ending}")].data;
        let scale_bytes = if group == 16 { 4 } else { 2 };
        assert_eq!(of_rank("")[..32], of_whole("packed")[32..64]);
        assert_eq!(of_rank("_scale")[..scale_bytes], of_whole("scale")[scale_bytes..2 * scale_bytes]);
        if group == 16 {
            assert_eq!(of_rank("_global_scale")[..4], of_whole("global_scale")[..]);
        }
    }
}

#[test]
fn no_nvfp4_scale_is_subnormal_beside_an_outlier() {
    let mut source = Model::of("llama");
    source.tensor(&format!("{QUERY}.weight")).map(|index, value| if index == 0 { 30_000.0 } else { value });
    let out = Work::with(&source).converted("--scheme nvfp4");
    let bytes = BTreeSet::from_iter(&out.tensors[&format!("{QUERY}.weight_scale")].data);
    assert_eq!(bytes.first(), Some(&&8));
    assert!(bytes.last().is_some_and(|byte| (0x70..=0x7E).contains(*byte)));
}

#[test]
fn the_latent_projections_have_global_scales_without_an_axis() {
    let out = Work::with(&Model::of("deepseek_v3")).converted("--scheme nvfp4");
    let shape = |part: &str| &out.tensors[&format!("model.layers.0.self_attn.{part}.weight_global_scale")].shape[..];
    assert_eq!(["q_a_proj", "kv_a_proj_with_mqa", "o_proj"].map(shape), [&[][..], &[], &[1]]);
}

#[test]
fn int4_takes_the_largest_groups_that_every_rank_has_whole() {
    let work = Work::with(&Model::moe(4, 128));
    for (index, (flags, size)) in
        [("", 128), ("--tp 2", 64), ("--tp 2 --ep 2", 128), ("--group-size 32", 32)].into_iter().enumerate()
    {
        work.convert(&format!("source out{index} --scheme int4 {flags}"));
        let config = &read_json(work.path(&format!("out{index}/config.json")))["quantization_config"];
        assert_eq!(config["config_groups"]["group_0"]["weights"]["group_size"], size, "{flags}");
    }
    let out = work.load("out0");
    let [rows, words] = out.tensors[&format!("{QUERY}.weight_packed")].shape[..] else { panic!("it is a matrix") };
    assert_eq!(out.tensors[&format!("{QUERY}.weight_shape")].ids(), [rows as i64, 8 * words as i64]);
    work.refuses("--scheme int4 --group-size 48", &["32, 64 or 128"]);
    work.refuses("--scheme int4 --group-size 128 --tp 2", &["whole blocks of 128"]);
}

#[test]
fn int4_experts_name_their_format_at_the_top_and_scales_have_the_models_type() {
    let mut source = Model::moe(4, 128);
    for tensor in source.tensors.values_mut() {
        *tensor = Tensor::new(Dtype::F16, &tensor.shape, tensor.values());
    }
    let work = Work::with(&source);
    work.write("mix.toml", "scheme = 'fp8-channel'\n[[rule]]\nroles = 'experts'\nscheme = 'int4'\n");
    let out = work.converted("--recipe mix.toml");
    assert_eq!(out.config["quantization_config"]["format"], "pack-quantized");
    assert_eq!(out.tensors["model.layers.0.mlp.experts.0.up_proj.weight_scale"].dtype, Dtype::F16);
    assert_close(&source, &out, 0.13);
}

#[test]
fn sglang_is_refused_a_shape_that_its_int4_kernel_lacks() {
    Work::with(&Model::llama(192, [3, 1, 64], 256)).refuses("--scheme int4 --engine sglang", &["64 by 128"]);
}

#[test]
fn calibration_beats_plain_rounding_on_both_grids() {
    let work = Work::with(&Model::lively_and_plain("qwen3_moe"));
    work.write_ids("ids.jsonl", &[96; 10]);
    for scheme in ["nvfp4", "int4"] {
        work.convert(&format!("source plain-{scheme} --scheme {scheme}"));
        work.convert(&format!("source {scheme} --scheme {scheme} --calibration ids.jsonl --shard-size 50KB"));
        let [plain, calibrated] =
            ["plain-", ""].map(|kind| work.verify(&format!("source {kind}{scheme} --text ids.jsonl")));
        assert_eq!(calibrated["passed"], true);
        let kl = |report: &serde_json::Value| report["mean_kl"].as_f64().unwrap();
        assert!(kl(&calibrated) < 0.8 * kl(&plain), "{scheme}: {} against {}", kl(&calibrated), kl(&plain));
    }
}

#[test]
fn quantized_inputs_get_a_scale_for_every_matrix_and_are_rounded_by_it_only_on_blackwell() {
    let work = Work::with(&Model::moe(32, 128));
    work.write_ids("ids.jsonl", &[4, 4]);
    work.refuses("--scheme int4 --quantize-inputs", &["is for NVFP4"]);
    let report = work.convert("source out --scheme nvfp4 --quantize-inputs --method rtn --calibration ids.jsonl");
    assert!(report["fallbacks"].to_string().contains("no token chose the expert"));
    let mut out = work.load("out");
    let inputs = &out.config["quantization_config"]["config_groups"]["group_0"]["input_activations"];
    assert_eq!(
        [&inputs["dynamic"], &inputs["strategy"], &inputs["group_size"]],
        [&json!("local"), &json!("tensor_group"), &json!(16)]
    );
    let of = |module: &str| out.tensors[&format!("model.layers.0.{module}_proj.input_global_scale")].values()[0];
    assert_eq!([of("self_attn.k"), of("self_attn.v")], [of("self_attn.q"); 2]);
    assert!((0..32).all(|expert| of(&format!("mlp.experts.{expert}.up")) == of("mlp.experts.0.gate")));
    work.run("check out").succeeds();

    let kl = |model: &str, flags: &str| {
        let verified = work.run(&format!("verify source {model} --text ids.jsonl --json {flags}"));
        serde_json::from_str::<serde_json::Value>(&verified.stdout).unwrap()["mean_kl"].as_f64().unwrap()
    };
    let unrounded = kl("out", "--activations=false");
    let served = kl("out", "--gpu b200");
    assert!(kl("out", "--gpu a100") == unrounded && served > unrounded);
    // A scale that clips every input shows in the logits.
    out.tensor("model.layers.0.self_attn.o_proj.input_global_scale").map(|_, scale| scale * 4096.0);
    out.save(&work.path("clipped"));
    assert!(kl("clipped", "--gpu b200") > 2.0 * served);
    // Hopper rounds them to FP8, by scales of its own.
    let on_hopper = kl("out", "--gpu h100");
    assert!(kl("clipped", "--gpu h100") == on_hopper && on_hopper < served);
    out.tensors.remove(&format!("{QUERY}.input_global_scale"));
    out.save(&work.path("lacking"));
    assert!(work.run("check lacking").stdout.contains("has no input_scale"));
}

#[test]
fn check_and_verify_fail_fused_matrices_whose_global_scales_differ() {
    let work = Work::with(&Model::lively_and_plain("llama"));
    work.write_ids("ids.jsonl", &[24]);
    let mut out = work.converted("--scheme nvfp4");
    // The values stay as they were: only an engine, which keeps one scale for all three, reads them wrongly.
    out.tensor(&format!("{QUERY}.weight_global_scale")).map(|_, scale| scale / 2.0);
    out.tensor(&format!("{QUERY}.weight_scale")).data.iter_mut().for_each(|scale| *scale -= 8);
    assert_close(&work.load("out"), &out, 0.0);
    out.save(&work.path("unequal"));
    let checked = work.run("check unequal");
    assert!(checked.code == Some(1) && checked.stdout.contains("global scale"), "{checked:?}");
    assert_ne!(work.run("verify source unequal --text ids.jsonl").code, Some(0));
}

#[test]
fn a_batch_writes_what_convert_writes() {
    let work = Work::with(&Model::lively_and_plain("qwen3_moe"));
    let schemes = ["nvfp4", "nvfp4-fp8", "int4"];
    let recipes = String::from_iter(schemes.map(|scheme| format!("[recipes.{scheme}]\nscheme = '{scheme}'\n")));
    work.write_ids("ids.jsonl", &[40]);
    work.write("jobs.toml", format!("output = 'release'\nsources = 'source'\n[verify]\ntext = 'ids.jsonl'\n{recipes}"));
    work.run("batch jobs.toml").succeeds();
    for scheme in schemes {
        assert!(
            work.load(&format!("release/source-{scheme}")) == work.converted(&format!("--scheme {scheme}")),
            "{scheme}"
        );
    }
}

#[test]
fn deepseek_v4_takes_every_scheme_without_a_flag() {
    let work = Work::with(&Model::of("deepseek_v4"));
    for scheme in ["nvfp4", "nvfp4-fp8", "int4"] {
        assert!(!work.converted(&format!("--scheme {scheme}")).is_quantized("layers.0.attn.wo_a"), "{scheme}");
    }
}

#[test]
fn the_gate_fails_scales_that_are_a_little_off_either_way() {
    let work = Work::with(&Model::lively_and_plain("llama"));
    work.write_ids("ids.jsonl", &[24]);
    for (scheme, scales) in [("int4", "weight_scale"), ("nvfp4", "weight_global_scale")] {
        let sound = work.converted(&format!("--scheme {scheme}"));
        for factor in [0.96, 1.04] {
            let mut damaged = sound.clone();
            damaged.tensor(&format!("model.layers.0.mlp.down_proj.{scales}")).map(|_, scale| factor * scale);
            damaged.save(&work.path("damaged"));
            let failures = work.verify("source damaged --text ids.jsonl")["failures"].to_string();
            assert!(failures.contains("its scales are wrong"), "{scheme} times {factor}: {failures}");
        }
    }
}
