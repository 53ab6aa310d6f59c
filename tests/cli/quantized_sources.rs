//! FP8 and MXFP4 as input.

use safetensors::Dtype;
use serde_json::json;

use crate::support::{Model, Tensor, Work, assert_close};

const WEIGHT: &str = "model.layers.0.self_attn.o_proj.weight";

fn quantized(model: &Model, flags: &str) -> Model {
    Work::with(model).converted(flags)
}

fn edit_scales(model: &mut Model, edit: impl Fn(&Tensor) -> Tensor) {
    model.tensors.iter_mut().filter(|(name, _)| name.contains("_scale")).for_each(|(_, scales)| *scales = edit(scales));
}

#[test]
fn deepseeks_fp8_release_goes_to_mxfp4() {
    let mut release = quantized(&Model::of("deepseek_v3").with_mtp(), "--scheme fp8-block --scales float");
    release.config["quantization_config"] =
        json!({"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]});
    let work = Work::with(&release);
    assert_close(&release, &work.converted("--scheme mxfp4"), 0.13);

    let mixed = work.converted("--scheme mxfp4-fp8");
    assert_close(&release, &mixed, 0.13);
    let ragged = "model.layers.0.self_attn.kv_a_proj_with_mqa.weight";
    assert!(mixed.tensors[ragged] == release.tensors[ragged]);
    assert_eq!(mixed.tensors[&format!("{ragged}_scale")], release.tensors[&format!("{ragged}_scale_inv")]);
}

#[test]
fn a_tensor_already_in_the_format_is_copied_unless_scales_are_given() {
    let source = quantized(&Model::of("qwen3"), "--scheme fp8-block --scales float");
    let work = Work::with(&source);
    assert!(work.converted("--scheme fp8-block") == source);
    assert_eq!(source.config["quantization_config"].get("scale_fmt"), None);

    let requantized = work.converted("--scheme fp8-block --scales pow2");
    assert_eq!(requantized.config["quantization_config"]["scale_fmt"], "ue8m0");
    assert!(requantized.tensors[&format!("{WEIGHT}_scale_inv")].values().iter().all(|scale| scale.to_bits() << 9 == 0));
    assert_close(&source, &requantized, 0.03);
}

#[test]
fn scales_are_read_in_every_spelling() {
    let source = quantized(&Model::of("qwen3"), "--scheme fp8-block");
    let expected = quantized(&source, "--scheme bf16");
    assert_close(&source, &expected, 0.0);
    assert_eq!(expected.config.get("quantization_config"), None);
    for (name, dtype) in [("weight_scale", Dtype::BF16), ("scale", Dtype::F8_E8M0), ("weight_scale_inv", Dtype::U8)] {
        let mut respelled = source.clone();
        edit_scales(&mut respelled, |scales| match dtype {
            Dtype::BF16 => Tensor::new(dtype, &scales.shape, scales.values()),
            _ => Tensor {
                dtype,
                shape: scales.shape.clone(),
                data: scales.values().iter().map(|scale| (scale.log2() + 127.0) as u8).collect(),
            },
        });
        respelled.rename("weight_scale_inv", name);
        assert!(quantized(&respelled, "--scheme bf16") == expected, "{name}");
        assert!(quantized(&respelled, "--scheme fp8-block") == source, "{name}");
    }
}

#[test]
fn the_block_size_comes_from_the_config_and_is_never_guessed() {
    let mut source = Model::llama(192, [1, 1, 192], 192);
    source
        .tensors
        .insert(WEIGHT.into(), Tensor { dtype: Dtype::F8_E4M3, shape: vec![192, 192], data: vec![0x38; 192 * 192] });
    let first_row = |source: &Model| quantized(source, "--scheme bf16").tensors[WEIGHT].values()[..192].to_vec();
    source.tensors.insert(format!("{WEIGHT}_scale_inv"), Tensor::new(Dtype::F32, &[2, 2], [1.0, 2.0, 3.0, 4.0]));
    assert_eq!(first_row(&source), [vec![1.0; 128], vec![2.0; 64]].concat());
    source.config["quantization_config"] = json!({"quant_method": "fp8", "weight_block_size": [96, 96]});
    assert_eq!(first_row(&source), [vec![1.0; 96], vec![2.0; 96]].concat());
    source.config["quantization_config"]["weight_block_size"] = json!([64, 64]);
    Work::with(&source).refuses("--scheme bf16", &[WEIGHT, "[2, 2]"]);

    source.tensors.insert(format!("{WEIGHT}_scale_inv"), Tensor::new(Dtype::F32, &[], [5.0]));
    assert_eq!(first_row(&source), [5.0; 192]);
}

#[test]
fn fp4_pairs_in_i8_are_not_integers() {
    let source = quantized(&Model::of("mixtral"), "--scheme mxfp4-fp8 --engine sglang");
    assert_eq!(source.tensors["model.layers.0.block_sparse_moe.experts.0.w1.weight"].dtype, Dtype::I8);
    assert_close(&source, &quantized(&source, "--scheme bf16"), 0.0);
    assert!(quantized(&source, "--scheme mxfp4-fp8") == quantized(&Model::of("mixtral"), "--scheme mxfp4-fp8"));
}

#[test]
fn stacked_fp8_experts_come_apart_with_their_scales() {
    let per_expert = quantized(&Model::of("qwen3_moe"), "--scheme fp8-block");
    let mut stacked = per_expert.clone();
    for (stack, parts) in [("gate_up_proj", &["gate_proj", "up_proj"][..]), ("down_proj", &["down_proj"])] {
        for suffix in ["", "_scale_inv"] {
            let names = (0..4).flat_map(|expert| {
                parts.iter().map(move |part| format!("model.layers.0.mlp.experts.{expert}.{part}.weight{suffix}"))
            });
            let all: Vec<_> = names.map(|name| stacked.tensors.remove(&name).unwrap()).collect();
            let shape = vec![4, parts.len() * all[0].shape[0], all[0].shape[1]];
            let data = all.iter().flat_map(|one| one.data.clone()).collect();
            stacked.tensors.insert(
                format!("model.layers.0.mlp.experts.{stack}{suffix}"),
                Tensor { dtype: all[0].dtype, shape, data },
            );
        }
    }
    assert!(quantized(&stacked, "--scheme fp8-block") == per_expert);
}

#[test]
fn a_kept_tensor_is_decoded_and_declared() {
    let source = quantized(&Model::of("qwen3"), "--scheme fp8-block");
    let out = quantized(&source, "--scheme fp8-block --keep '*.o_proj'");
    assert_eq!(out.tensors[WEIGHT].dtype, Dtype::BF16);
    assert!(out.ignored().contains(&"model.layers.0.self_attn.o_proj"));
    assert_close(&source, &out, 0.0);
}

#[test]
fn mxfp4_to_fp8_is_exact_where_it_can_be_and_counts_the_rest() {
    let mut source = quantized(&Model::of("qwen3"), "--scheme mxfp4");
    for scheme in ["fp8-block", "fp8-channel", "mxfp4"] {
        let work = Work::with(&source);
        assert_eq!(work.convert(&format!("source out --scheme {scheme}"))["changed_values"], 0);
        assert_close(&source, &work.load("out"), 0.0);
    }
    // One group is now too small for its block's scale.
    source.tensors.get_mut(&format!("{WEIGHT}_scale")).unwrap().data[0] -= 40;
    let lost = source.decoded()[WEIGHT][..32].iter().filter(|&&value| value != 0.0).count();
    let report = Work::with(&source).convert("source out --scheme fp8-block");
    assert_eq!((&report["changed_values"], &report["worst_tensors"][0]["name"]), (&json!(lost), &json!(WEIGHT)));
}

#[test]
fn codes_and_scales_that_do_not_belong_together_are_refused() {
    let source = quantized(&Model::of("qwen3"), "--scheme fp8-block");
    let scale = format!("{WEIGHT}_scale_inv");
    let refuses = |words: &[&str], edit: &dyn Fn(&mut Model)| {
        let mut damaged = source.clone();
        edit(&mut damaged);
        let work = Work::with(&damaged);
        ["fp8-block", "mxfp4", "bf16"].iter().for_each(|scheme| work.refuses(&format!("--scheme {scheme}"), words));
    };
    refuses(&[WEIGHT, "no scale"], &|model| _ = model.tensors.remove(&scale));
    refuses(&[WEIGHT, "has a scale"], &|model| model.add(WEIGHT, &[256, 512]));
    refuses(&[&scale, "no weight"], &|model| _ = model.tensors.remove(WEIGHT));
    refuses(&[WEIGHT, "NaN"], &|model| model.tensors.get_mut(WEIGHT).unwrap().data[999] = 0xFF);
    refuses(&[WEIGHT, "NaN"], &|model| model.tensors.get_mut(&scale).unwrap().data[..4].fill(0xFF));
    refuses(&[WEIGHT, "neither FP8"], &|model| model.tensors.get_mut(WEIGHT).unwrap().dtype = Dtype::I8);
    refuses(&[WEIGHT, "F8_E5M2"], &|model| model.tensors.get_mut(WEIGHT).unwrap().dtype = Dtype::F8_E5M2);
    refuses(&["weight_global_scale"], &|model| model.add(&format!("{WEIGHT}_global_scale"), &[1]));
    refuses(&["config.json", "awq"], &|model| model.config["quantization_config"]["quant_method"] = "awq".into());
}
