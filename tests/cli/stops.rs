//! Every loader reads an output rightly or stops. Each key below was tried on the loaders themselves.

use serde_json::Value;

use crate::support::{FAMILIES, Model, Work, edit_json, statuses};

const MARK: &str = "narrowcast stops this load";

#[test]
fn no_family_in_any_scheme_is_misread_or_shouted_about() {
    for family in FAMILIES {
        let work = Work::with(&Model::of(family));
        for scheme in ["fp8-block", "fp8-channel", "mxfp4", "mxfp4-fp8", "bf16"] {
            let run = work.run(&format!("convert source out --scheme {scheme} --dry-run --json"));
            if family == "gpt_oss" && scheme.starts_with("fp8") {
                run.fails_with(&["only with MXFP4"]);
            } else {
                assert!(
                    !run.stderr.contains("DO NOT") && !statuses(&run.json()).contains("misreads"),
                    "{family} {scheme}"
                );
            }
        }
    }
}

#[test]
fn a_loader_that_would_misread_gets_a_key_that_stops_it() {
    for (family, flags, key, expected) in [
        ("granitemoe", "--scheme fp8-block", "/transformers_weights", "loads loads refused"),
        ("deepseek_v3", "--scheme fp8-block", "/transformers_weights", "loads loads refused"),
        (
            "qwen3_moe",
            "--scheme mxfp4",
            "/quantization_config/linear_fp8_config/activation_scheme",
            "loads refused loads",
        ),
        ("qwen3_moe", "--scheme bf16 --layout stacked", "/hc_mult", "loads refused loads"),
        (
            "mixtral",
            "--scheme fp8-channel --keep model.layers.0",
            "/quantization_config/global_compression_ratio",
            "loads loads refused",
        ),
        ("mixtral", "--scheme bf16 --layout stacked --engine transformers", "/head_dtype", "refused refused loads"),
    ] {
        let work = Work::with(&Model::lively_and_plain(family));
        let report = work.convert(&format!("source out {flags}"));
        assert_eq!(statuses(&report), expected, "{family} {flags}");
        let mut engines = report["engines"].as_array().unwrap().iter();
        assert!(engines.all(|engine| engine["status"] == "loads" || engine["command"].is_null()));
        assert!(work.load("out").config.pointer(key).and_then(Value::as_str).unwrap().starts_with(MARK));
        assert_eq!(statuses(&work.run("check out --json").json()), expected);
        work.write_ids("ids.jsonl", &[20]);
        assert_eq!(work.verify("source out --text ids.jsonl")["passed"], true);

        work.convert("out decoded --scheme bf16");
        assert!(!work.load("decoded").config.to_string().contains(MARK));
        edit_json(work.path("out/config.json"), |config| *config.pointer_mut(key).unwrap() = Value::Null);
        assert!(statuses(&work.run("check out --json --headers-only").json()).contains("misreads"));
    }
}

#[test]
fn a_repack_gains_and_loses_its_keys_with_its_layout() {
    let work = Work::with(&Model::of("qwen3_moe"));
    let plain = work.converted("--scheme fp8-block");
    assert_eq!(statuses(&work.run("repack out stacked --layout stacked --json").json()), "loads refused refused");
    assert_eq!(statuses(&work.run("repack stacked back --layout per-expert --json").json()), "loads loads loads");
    assert!(work.load("back") == plain);
}

#[test]
fn transformers_keeps_partial_blocks_that_it_raises_at_by_itself() {
    // DeepSeek-V3's 576 rows over 5 scales leave a remainder, where the fixture's 192 over 2 do not.
    let mut source = Model::of("deepseek_v3");
    source.config["kv_lora_rank"] = 512.into();
    for layer in 0..2 {
        let attention = format!("model.layers.{layer}.self_attn");
        source.add(&format!("{attention}.kv_a_proj_with_mqa.weight"), &[576, 256]);
        source.add(&format!("{attention}.kv_a_layernorm.weight"), &[512]);
        source.add(&format!("{attention}.kv_b_proj.weight"), &[1024, 512]);
    }
    assert_eq!(statuses(&Work::with(&source).convert("source out --scheme fp8-block")), "loads loads caveat");
}

#[test]
fn a_placement_is_printed_only_where_sglangs_loader_and_router_both_obey_it() {
    for family in ["qwen3_moe", "qwen3_next", "deepseek_v3", "gpt_oss", "mixtral", "granitemoe"] {
        let work = Work::with(&Model::of(family));
        let scheme = if family == "gpt_oss" { "mxfp4" } else { "fp8-channel" };
        let report = work.convert(&format!("source out --scheme {scheme} --ep 2 --redundant 2"));
        assert!(report["engines"][1]["command"].is_string());
        let obeys = !["gpt_oss", "mixtral", "granitemoe"].contains(&family);
        assert_eq!(work.path("out/expert-placement.json").exists(), obeys, "{family}");
        assert_eq!(report["engines"][1]["command"].to_string().contains("--init-expert-location"), obeys, "{family}");
        assert_eq!(report["warnings"].to_string().contains("does not follow a placement"), !obeys);
    }
}

#[test]
fn a_loader_that_would_skip_a_tensor_is_stopped_even_where_another_rule_refuses_it() {
    // SGLang raises at Mixtral's MXFP4 experts one by one, but skips their stacks.
    let out = Work::with(&Model::of("mixtral")).converted("--scheme mxfp4 --layout stacked");
    assert!(out.config["quantization_config"]["linear_fp8_config"].is_object());
}
