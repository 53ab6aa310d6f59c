//! Recipes, `--keep` and `--keep-role`.

use safetensors::Dtype;
use serde_json::json;

use crate::support::{Model, Work, assert_close};

const RECIPE: &str = r#"version = 1
scheme = "mxfp4"
keep = ["*.o_proj"]

[[rule]]
roles = ["attention"]
scheme = "fp8-block"

[[rule]]
roles = ["experts"]
layers = "-1"
scheme = "fp8-channel"
"#;

#[test]
fn rules_choose_by_role_and_layer_and_flags_override() {
    let source = Model::of("qwen3_moe");
    let work = Work::with(&source);
    work.write("recipe.toml", RECIPE);
    let out = work.converted("--recipe recipe.toml");
    assert_close(&source, &out, 0.13);
    let scales = |module: &str| &out.tensors[&format!("model.layers.{module}.weight_scale")];
    assert_eq!(scales("0.self_attn.q_proj").shape, [4, 2]);
    assert_eq!(scales("0.mlp.experts.2.up_proj").dtype, Dtype::U8);
    assert_eq!(scales("1.mlp.experts.2.up_proj").shape, [128, 1]);
    assert!(!out.is_quantized("model.layers.1.self_attn.o_proj"));
    let groups = out.config["quantization_config"]["config_groups"].as_object().unwrap();
    let targets: Vec<_> = groups.values().map(|group| &group["targets"][0]).collect();
    assert_eq!(
        json!(targets),
        json!([r"re:.*(model\.layers\.0)\.mlp\.experts\..*", r"re:.*(model\.layers\.1)\.mlp\.experts\..*", "Linear"])
    );

    let out = work.converted("--recipe recipe.toml --scheme bf16 --keep-role key");
    assert!(
        ["0.mlp.experts.0.up_proj", "0.self_attn.k_proj", "0.self_attn.o_proj"]
            .iter()
            .all(|name| !out.is_quantized(&format!("model.layers.{name}")))
    );
    assert!(out.is_quantized("model.layers.1.mlp.experts.0.up_proj"));
}

#[test]
fn a_recipe_reads_the_same_however_it_was_typed_or_saved() {
    let work = Work::with(&Model::of("qwen3_moe"));
    let roles = |content: &[u8]| {
        work.write("recipe.toml", content);
        work.convert("source out --dry-run --recipe recipe.toml")["roles"].clone()
    };
    let expected = roles(RECIPE.as_bytes());
    let retyped = [
        format!("\u{feff}{}", RECIPE.replace('\n', "\r\n")),
        RECIPE.replace("\"-1\"", "1").replace("[[rule]]", "[[rules]]").replace("version = 1", ""),
        RECIPE.replace("\"-1\"", "[\"1-1\"]").replace("roles = [\"experts\"]", "role = \"Routed_Experts\""),
        RECIPE
            .replace("\"-1\"", "\" 1- \"")
            .replace("fp8-block", "FP8_BLOCK")
            .replace("[\"*.o_proj\"]", "\"*.o_proj.weight\""),
    ];
    retyped.iter().for_each(|text| assert_eq!(roles(text.as_bytes()), expected, "{text}"));
    assert_eq!(roles(&retyped[0].encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()), expected);
}

#[test]
fn a_wrong_recipe_is_refused_by_name() {
    let work = Work::with(&Model::of("qwen3_moe"));
    let cases: [(&str, &str, &[&str]); 10] = [
        ("keep =", "kep =", &["recipe.toml", "line 3", "kep"]),
        ("\"mxfp4\"", "\"int3\"", &["recipe.toml", "int3", "fp8-block"]),
        ("\"mxfp4\"", "mxfp4", &["recipe.toml", "line 2"]),
        ("version = 1", "version = 2", &["version 2", "Upgrade"]),
        ("\"-1\"", "\"0-2\"", &["rule 2", "0-1"]),
        ("\"-1\"", "\"0..1\"", &["rule 2", "inclusive"]),
        ("\"experts\"", "\"exprts\"", &["rule 2", "exprts", "shared-experts"]),
        ("\"experts\"", "\"shared-experts\"", &["rule 2", "selects nothing"]),
        ("\"experts\"", "\"router\"", &["rule 2", "selects nothing"]),
        ("\"attention\"", "\"key\"", &["q_proj", "k_proj", "fuse"]),
    ];
    for (from, to, words) in cases {
        work.write("recipe.toml", RECIPE.replace(from, to));
        work.refuses("--recipe recipe.toml", words);
    }
    work.write("recipe.toml", "");
    work.refuses("--recipe recipe.toml", &["no scheme"]);
    work.refuses("--recipe absent.toml", &["absent.toml"]);
}

#[test]
fn keeping_part_of_a_fused_group_keeps_all_of_it_and_says_so() {
    let work = Work::with(&Model::of("qwen3_moe"));
    let report =
        work.convert("source out --scheme fp8-block --keep '*.0.self_attn.k_proj' --keep model.layers.1.mlp.experts.2");
    assert_eq!(report["fallbacks"][0]["count"], 2 + 9);
    let out = work.load("out");
    for module in
        ["model.layers.0.self_attn.q_proj", "model.layers.0.self_attn.v_proj", "model.layers.1.mlp.experts.0.down_proj"]
    {
        assert!(!out.is_quantized(module) && out.ignored().contains(&module));
    }
    assert!(
        out.is_quantized("model.layers.0.self_attn.o_proj") && out.is_quantized("model.layers.0.mlp.experts.2.up_proj")
    );
}

#[test]
fn a_pattern_may_name_a_stack_as_the_source_does() {
    let source = Model::of("granitemoe");
    let out = Work::with(&source).converted("--scheme fp8-block --keep '*.0.*.input_linear'");
    let stack = "model.layers.0.block_sparse_moe.output_linear.weight";
    assert!(
        out.tensors[stack] == source.tensors[stack]
            && out.is_quantized("model.layers.1.block_sparse_moe.experts.0.up_proj")
    );
}

#[test]
fn a_pattern_that_matches_nothing_or_everything_is_an_error() {
    let work = Work::with(&Model::of("llama"));
    work.refuses("--scheme mxfp4 --keep '*.qproj'", &["*.qproj", "matches no tensor"]);
    work.refuses("--scheme mxfp4 --keep 're:.*q_proj'", &["glob"]);
    work.refuses("--scheme mxfp4 --keep '[a'", &["--keep"]);
    work.refuses("--scheme mxfp4 --keep-role experts", &["experts", "matches no tensor"]);
    work.refuses("--scheme mxfp4 --keep '*'", &["nothing would be quantized"]);
}

#[test]
fn a_rule_selects_by_name_within_its_roles_and_layers() {
    let work = Work::with(&Model::of("llama"));
    let with_rule =
        |selection: &str| work.write("names.toml", format!("[[rule]]\n{selection}\nscheme = 'fp8-channel'\n"));
    with_rule("names = ['*.o_proj', 'model.layers.*.mlp']\nlayers = 1");
    let out = work.converted("--recipe names.toml");
    let modules = ["0.self_attn.o", "0.mlp.up", "1.self_attn.q", "1.self_attn.o", "1.mlp.up"];
    assert_eq!(
        modules.map(|module| out.is_quantized(&format!("model.layers.{module}_proj"))),
        [false, false, false, true, true]
    );
    for (selection, words) in [
        ("names = '*.o_prj'", "matches no tensor"),
        ("names = 're:.*o_proj'", "Write a glob"),
        ("names = '*.input_layernorm'", "rule 1"),
    ] {
        with_rule(selection);
        work.refuses("--recipe names.toml", &[words]);
    }
}
