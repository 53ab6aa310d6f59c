//! Reading the NVFP4 and INT4 of other tools.

use safetensors::Dtype;
use serde_json::{Value, json};

use crate::support::{Model, Tensor, Work, assert_close, count};

const MODULE: &str = "model.layers.0.mlp.down_proj";
const GROUP: usize = 32;
const IN_ORDER: [usize; 8] = [0, 1, 2, 3, 4, 5, 6, 7];
/// The outputs that an AWQ word holds, from its lowest nibble on.
const AWQ_ORDER: [usize; 8] = [0, 2, 4, 6, 1, 3, 5, 7];

fn code(row: usize, column: usize) -> u32 {
    ((7 * row + 3 * column + row * column / 5) % 16) as u32
}

fn zero_point(row: usize, group: usize) -> u32 {
    ((row + 5 * group) % 16) as u32
}

fn scale(row: usize, group: usize) -> f32 {
    ((row + 3 * group) % 7 + 1) as f32 / 1024.0
}

fn places([rows, columns]: [usize; 2]) -> impl Iterator<Item = (usize, usize)> {
    (0..rows).flat_map(move |row| (0..columns).map(move |column| (row, column)))
}

fn integers(shape: &[usize], values: impl Iterator<Item = u32>) -> Tensor {
    Tensor { dtype: Dtype::I32, shape: shape.to_vec(), data: values.flat_map(u32::to_le_bytes).collect() }
}

/// `nibble` is given a word's place, and one of `order`.
fn words(shape: [usize; 2], order: [usize; 8], nibble: impl Fn(usize, usize, usize) -> u32) -> Tensor {
    let word = |(down, across)| (0..8).map(|place| nibble(down, across, order[place]) << (4 * place)).sum();
    integers(&shape, places(shape).map(word))
}

/// A model with one matrix in a method's INT4, and that matrix's values.
fn with_int4(declared: &Value) -> (Model, Vec<f32>) {
    let mut model = Model::of("llama");
    let [rows, columns] = model.tensors.remove(&format!("{MODULE}.weight")).unwrap().shape[..] else { panic!() };
    let groups = columns / GROUP;
    let is_reordered = declared["desc_act"] == true || declared.to_string().contains("actorder");
    let group_of = |column: usize| if is_reordered { column % groups } else { column / GROUP };
    let group_indices = integers(&[columns], (0..columns).map(|column| group_of(column) as u32));
    let turned_scales =
        Tensor::new(Dtype::F16, &[groups, rows], places([groups, rows]).map(|(group, row)| scale(row, group)));
    let turned_zeros = |order, less: u32| {
        words([groups, rows / 8], order, |group, word, at| (zero_point(8 * word + at, group) + 16 - less) % 16)
    };
    let tensors = match declared["quant_method"].as_str().unwrap() {
        "gptq" => vec![
            ("qweight", words([columns / 8, rows], IN_ORDER, |word, row, at| code(row, 8 * word + at))),
            ("qzeros", turned_zeros(IN_ORDER, (declared["checkpoint_format"] != "gptq_v2").into())),
            ("scales", turned_scales),
            ("g_idx", group_indices),
        ],
        "awq" => vec![
            ("qweight", words([columns, rows / 8], AWQ_ORDER, |column, word, at| code(8 * word + at, column))),
            ("qzeros", turned_zeros(AWQ_ORDER, 0)),
            ("scales", turned_scales),
        ],
        _ => vec![
            ("weight_packed", words([rows, columns / 8], IN_ORDER, |row, word, at| code(row, 8 * word + at))),
            (
                "weight_zero_point",
                words([rows / 8, groups], IN_ORDER, |word, group, at| zero_point(8 * word + at, group)),
            ),
            (
                "weight_scale",
                Tensor::new(Dtype::BF16, &[rows, groups], places([rows, groups]).map(|(row, group)| scale(row, group))),
            ),
            ("weight_shape", integers(&[2], [rows as u32, columns as u32].into_iter())),
            ("weight_g_idx", group_indices),
        ],
    };
    model.tensors.extend(tensors.into_iter().map(|(ending, tensor)| (format!("{MODULE}.{ending}"), tensor)));
    model.config["quantization_config"] = declared.clone();
    let value = |(row, column)| {
        (code(row, column) as f32 - zero_point(row, group_of(column)) as f32) * scale(row, group_of(column))
    };
    (model, places([rows, columns]).map(value).collect())
}

fn asymmetric_and_reordered() -> Value {
    let weights = json!({"num_bits": 4, "type": "int", "strategy": "group", "group_size": GROUP, "symmetric": false, "actorder": "group"});
    json!({"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}})
}

#[test]
fn every_layout_of_int4_decodes_to_its_values_and_runs_as_they_do() {
    for declared in [
        asymmetric_and_reordered(),
        json!({"quant_method": "gptq", "bits": 4, "group_size": GROUP}),
        json!({"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": true, "checkpoint_format": "gptq_v2"}),
        json!({"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM"}),
    ] {
        let (source, values) = with_int4(&declared);
        let work = Work::with(&source);
        work.write_ids("ids.jsonl", &[16]);
        work.convert("source out --scheme bf16");
        assert!(work.load("out").tensors[&format!("{MODULE}.weight")].values() == values, "{declared}");
        let report = work.verify("out source --text ids.jsonl");
        assert!(report["mean_kl"].as_f64().unwrap() < 1e-9, "{declared}");
    }
}

#[test]
fn int4_that_cannot_be_read_is_refused_by_name() {
    let gptq = json!({"quant_method": "gptq", "bits": 4, "group_size": GROUP});
    for (key, value, words) in [
        ("bits", json!(8), "gptq in 8 bits"),
        ("checkpoint_format", json!("marlin"), "format marlin"),
        ("quant_method", json!("awq"), "not four-bit integers"),
        ("quant_method", json!("hqq"), "hqq"),
    ] {
        let (mut source, _) = with_int4(&gptq);
        source.config["quantization_config"][key] = value;
        Work::with(&source).refuses("--scheme bf16", &[words]);
    }
    for ending in ["weight_zero_point", "weight_g_idx", "weight_scale"] {
        let (mut source, _) = with_int4(&asymmetric_and_reordered());
        source.tensors.remove(&format!("{MODULE}.{ending}"));
        Work::with(&source).refuses("--scheme bf16", &["lacks", ending]);
    }
    let (mut source, _) = with_int4(&gptq);
    source.tensor(&format!("{MODULE}.g_idx")).data[..4].fill(0xFF);
    Work::with(&source).run("convert source out --scheme bf16").fails_with(&["g_idx"]);
}

#[test]
fn modelopts_nvfp4_keeps_its_codes_unless_fused_parts_disagree() {
    let ours = Work::with(&Model::of("llama")).converted("--scheme nvfp4");
    let mut theirs = ours.clone();
    theirs.rename(".weight_packed", ".weight");
    theirs.rename(".weight_global_scale", ".weight_scale_2");
    for (_, scale) in theirs.tensors.iter_mut().filter(|(name, _)| name.ends_with("_scale_2")) {
        *scale = Tensor::new(Dtype::F32, &[], [scale.values()[0].recip()]);
    }
    theirs.config["quantization_config"] = json!({"quant_method": "modelopt", "quant_algo": "NVFP4"});
    assert!(Work::with(&theirs).converted("--scheme nvfp4").tensors == ours.tensors);
    assert_close(&ours, &Work::with(&theirs).converted("--scheme bf16"), 0.0);

    theirs.tensor("model.layers.0.self_attn.k_proj.weight_scale_2").map(|_, scale| 2.0 * scale);
    Work::with(&theirs).run("convert source out --scheme nvfp4").fails_with(&["another global scale", "--scheme bf16"]);
    theirs.config["quantization_config"]["quant_algo"] = "NVFP4_AWQ".into();
    Work::with(&theirs).refuses("--scheme bf16", &["NVFP4_AWQ"]);
}

/// As Kimi K2.5 is published.
#[test]
fn int4_experts_keep_their_codes_and_their_group_size() {
    let work = Work::with(&Model::of("deepseek_v3"));
    work.write("experts.toml", "group_size = 32\n[[rule]]\nroles = 'experts'\nscheme = 'int4'\n");
    let mut published = work.converted("--recipe experts.toml");
    published.config["quantization_config"]["ignore"] = json!([]);
    let out = Work::with(&published).converted("--scheme int4");
    let mut of_experts = published.tensors.iter().filter(|(name, _)| name.contains(".experts."));
    assert!(of_experts.all(|(name, tensor)| out.tensors[name] == *tensor));
}

#[test]
fn symmetric_gptq_keeps_its_codes_and_scales() {
    let (mut source, _) = with_int4(&json!({"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": true}));
    // GPTQ stores a zero point of 8 as 7.
    source.tensor(&format!("{MODULE}.qzeros")).data.fill(0x77);
    let out = Work::with(&source).converted("--scheme int4");
    let packed = &out.tensors[&format!("{MODULE}.weight_packed")];
    let [rows, row_words] = packed.shape[..] else { panic!("it is a matrix") };
    assert!(*packed == words([rows, row_words], IN_ORDER, |row, word, at| code(row, 8 * word + at)));
    let scales = places([rows, 8 * row_words / GROUP]).map(|(row, group)| scale(row, group));
    assert!(out.tensors[&format!("{MODULE}.weight_scale")].values() == Vec::from_iter(scales));
}

#[test]
fn a_bare_config_is_sized_with_its_ignore_list() {
    let work = Work::with(&Model::of("deepseek_v3"));
    work.write("experts.toml", "[[rule]]\nroles = 'experts'\nscheme = 'int4'\n");
    let mut published = work.converted("--recipe experts.toml");
    published.config["quantization_config"]["ignore"] =
        json!(["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"]);
    published.config["num_nextn_predict_layers"] = 0.into();
    work.write("bare/config.json", published.config.to_string());
    let bytes: usize = published.tensors.values().map(|tensor| tensor.data.len()).sum();
    let sized = count(&work.run("capacity bare/config.json --json").json()["weight_bytes"]);
    assert!(sized.abs_diff(bytes as u64) < bytes as u64 / 200, "{sized} against {bytes}");
}
