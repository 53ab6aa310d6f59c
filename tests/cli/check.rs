//! `check`. The outcomes for broken checkpoints are those of vLLM's and SGLang's own loaders.

use std::fs;

use safetensors::Dtype;
use serde_json::{Value, json};

use crate::support::{Model, Tensor, Work, files_of, flip_a_bit, statuses};

const DOWN: &str = "model.layers.1.mlp.down_proj";

#[track_caller]
fn fails(work: &Work, arguments: &str, words: &[&str]) {
    let run = work.run(&format!("check --json {arguments}"));
    let report: Value = serde_json::from_str(&run.stdout).unwrap_or_else(|_| panic!("{run:?}"));
    let problems = report["problems"].to_string();
    assert!(
        run.code == Some(1) && report["passed"] == false && words.iter().all(|word| problems.contains(word)),
        "{run:?}"
    );
}

/// Saves a conversion as another tool's, after a change.
fn changed(family: &str, flags: &str, change: impl FnOnce(&mut Model)) -> Work {
    let work = Work::with(&Model::of(family));
    let mut model = work.converted(flags);
    change(&mut model);
    model.save(&work.path("theirs"));
    work
}

fn list<'a>(model: &'a mut Model, key: &str) -> &'a mut Vec<Value> {
    model.config["quantization_config"][key].as_array_mut().unwrap()
}

#[test]
fn one_flipped_bit_in_any_file_is_found() {
    let work = Work::with(&Model::of("llama"));
    work.write("source/tokenizer.json", "{}");
    work.converted("--scheme mxfp4 --shard-size 300kB");
    let files = files_of(work.path("out"));
    assert_eq!(work.run("check out --json").json()["hashed_files"], files.len() - 1);
    for (name, content) in files.iter().filter(|(name, _)| *name != "narrowcast.json") {
        flip_a_bit(work.path("out").join(name));
        fails(&work, "out", &[name, "SHA-256"]);
        fs::remove_file(work.path("out").join(name)).unwrap();
        fails(&work, "out", &[name, "missing"]);
        work.write(&format!("out/{name}"), content);
    }
    work.write("out/notes.txt", "");
    work.write("out/generation_config.json", "{}");
    fails(&work, "out", &["generation_config.json", "not in the manifest"]);
    work.run("check out --headers-only").succeeds();
    work.run("check out --edited generation_config.json").succeeds();
    work.write("out/narrowcast.json", "{\"version\": 1");
    fails(&work, "out", &["narrowcast.json", "damaged"]);
    work.write("out/narrowcast.json", "{\"version\": 2}");
    work.run("check out").fails_with(&["version 2"]);
}

#[test]
fn every_conversion_gets_the_verdicts_that_it_was_given() {
    let families = [
        "llama",
        "qwen2",
        "qwen3_moe",
        "qwen3_next",
        "mixtral",
        "deepseek_v32",
        "gemma2",
        "gemma3",
        "gpt_oss",
        "granitemoe",
    ];
    for family in families {
        let work = Work::with(&Model::of(family));
        for flags in [
            "fp8-block",
            "mxfp4",
            "fp8-channel --keep-role attention",
            "mxfp4-fp8",
            "mxfp4-fp8 --engine sglang",
            "bf16",
        ] {
            let converted = work.run(&format!("convert source out --overwrite --json --scheme {flags}"));
            if family == "gpt_oss" && flags.starts_with("fp8") {
                converted.fails_with(&["only with MXFP4"]);
                continue;
            }
            let checked = work.run("check out --json").json();
            assert_eq!(checked["engines"].as_array().unwrap().len(), 3);
            assert_eq!(statuses(&converted.json()), statuses(&checked), "{family} {flags}: {checked}");
        }
    }
}

#[test]
fn missing_stray_and_misshapen_tensors_are_named() {
    let scale = format!("{DOWN}.weight_scale_inv");
    let fails_after = |change: &dyn Fn(&mut Model), words: &[&str]| {
        fails(&changed("qwen3", "--scheme fp8-block", change), "theirs", words)
    };
    fails_after(&|model| _ = model.tensors.remove(&scale), &[DOWN, "no scale"]);
    fails_after(&|model| model.add("model.layers.0.mlp.extra.weight_scale_inv", &[1, 1]), &["extra", "no weight"]);
    fails_after(&|model| model.add(&scale, &[3, 7]), &[DOWN, "[3, 7]"]);
    fails_after(&|model| model.add(&scale, &[256, 1]), &[DOWN, "another format"]);
    fails_after(&|model| model.add(&format!("{DOWN}.weight"), &[256, 256]), &[DOWN, "BF16"]);
    fails_after(&|model| model.rename(&scale, &format!("{DOWN}.weight_scale")), &[DOWN, "weight_scale_inv"]);
    fails_after(&|model| model.add(&format!("{DOWN}.input_scale"), &[1]), &[DOWN, "input_scale"]);
    let bytes = Tensor { dtype: Dtype::U8, shape: vec![2, 2], data: vec![120; 4] };
    fails_after(&|model| *model.tensor(&scale) = bytes.clone(), &[DOWN, "by value"]);
    fails_after(&|model| model.config["quantization_config"] = Value::Null, &["no quantization_config"]);
    fails_after(
        &|model| model.config["quantization_config"]["activation_scheme"] = Value::Null,
        &["activation_scheme"],
    );
    let half = |model: &mut Model| {
        model.tensors.remove("model.layers.0.mlp.up_proj.weight_scale_inv");
        model.add("model.layers.0.mlp.up_proj.weight", &[256, 256]);
        list(model, "modules_to_not_convert").push("model.layers.0.mlp.up_proj".into());
    };
    fails_after(&half, &["up_proj", "fused"]);
}

#[test]
fn each_engine_reads_an_ignore_list_in_its_own_way() {
    let native = ("qwen3", "modules_to_not_convert");
    for ((family, key), entry, outcomes) in [
        (native, DOWN, [true, true]),
        (native, "layers.1.mlp.down_proj", [false, true]),
        (native, "model.layers.1.mlp.*", [false, false]),
        (native, "down_proj", [false, false]),
        (("llama", "ignore"), r"re:.*1\.mlp\.(?!up|gate)", [true, true]),
        (("llama", "ignore"), "1.mlp.down_proj", [false, true]),
        (("llama", "ignore"), r"re:1\.mlp\.down_proj", [false, false]),
    ] {
        let work = changed(family, &format!("--scheme fp8-block --keep {DOWN}"), |model| {
            *list(model, key) = vec![json!(entry)]
        });
        let codes = ["vllm", "sglang"].map(|engine| work.run(&format!("check theirs --engine {engine}")).code);
        assert_eq!(codes, outcomes.map(|passes| Some(if passes { 0 } else { 1 })), "{entry}");
    }
    let router = changed("qwen3_moe", "--scheme fp8-block", |model| list(model, native.1).clear());
    fails(&router, "theirs", &["mlp.gate", native.1]);
    router.run("check theirs --engine sglang").succeeds();
    let expert = changed("qwen3_moe", "--scheme fp8-block", |model| {
        list(model, native.1).push("model.layers.1.mlp.experts.2.up_proj".into())
    });
    fails(&expert, "theirs --engine sglang", &["model.layers.1.mlp.experts", "unquantized"]);
}

#[test]
fn the_engines_differ_on_weight_only_fp8_and_on_byte_types() {
    let weight_only = |model: &mut Model| {
        model.config["quantization_config"]["config_groups"]["group_0"]["input_activations"] = Value::Null
    };
    fails(&changed("mixtral", "--scheme fp8-channel", weight_only), "theirs", &["experts", "input_activations"]);
    let exponents = |model: &mut Model| model.tensor(&format!("{DOWN}.weight_scale")).dtype = Dtype::F8_E8M0;
    for work in [changed("llama", "--scheme fp8-block", weight_only), changed("llama", "--scheme mxfp4", exponents)] {
        work.run("check theirs").succeeds();
        fails(&work, "theirs --engine sglang", &["sglang"]);
    }
}

#[test]
fn parallel_sizes_and_routes_are_judged() {
    let work = Work::with(&Model::of("qwen3_moe"));
    work.converted("--scheme mxfp4");
    work.run("check out --ep 2").succeeds();
    fails(&work, "out --tp 3", &["attention heads"]);
    fails(&work, "out --engine sglang", &["zeros"]);
    work.run("repack out grouped --layout grouped --ep 2").succeeds();
    work.run("check grouped").succeeds();
    fails(&work, "grouped --engine vllm", &["grouped layout"]);
}

#[test]
fn what_cannot_be_judged_is_an_error() {
    let work =
        changed("llama", "--scheme bf16", |model| model.config["quantization_config"] = json!({"quant_method": "awq"}));
    work.run("check theirs").fails_with(&["awq"]);
    work.run("check absent").fails_with(&["absent"]);
    work.run("check out --tp 0").fails_with(&["--tp 0"]);
}
