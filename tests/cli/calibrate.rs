//! Calibration: its gain, its smoothing and fallbacks, and its long runs.

use std::fs;
use std::process::Child;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::support::{Model, Work, count, distinct_cases, engine_for, files_of, flip_a_bit, read_json};

const CALIBRATE: &str = "--scheme mxfp4 --calibration data.jsonl";

fn prepared(model: &Model) -> Work {
    let work = Work::with(model);
    work.write_ids("data.jsonl", &[64; 12]);
    work.write_ids("other.jsonl", &[64; 4]);
    work
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

/// The tensors that the manifest names under a fallback with these words.
fn named(work: &Work, words: &str) -> Vec<String> {
    let manifest = read_json(work.path("out/narrowcast.json"));
    let mut fallbacks = manifest["fallbacks"].as_array().unwrap().iter();
    let found = fallbacks.find(|fallback| fallback["reason"].as_str().unwrap().contains(words));
    found.map_or(Vec::new(), |fallback| serde_json::from_value(fallback["tensors"].clone()).unwrap())
}

/// Makes channels uneven, as a trained model's are, so that smoothing has something to do.
fn uneven(mut model: Model) -> Model {
    for (name, tensor) in model.tensors.iter_mut().filter(|(name, _)| name.contains(".layers.")) {
        let columns = *tensor.shape.last().unwrap();
        if tensor.shape.len() > 1 && !name.contains("conv1d") && !name.contains("bias") {
            tensor.map(|at, value| value * [0.25, 1.0, 2.0, 0.5, 0.5][at % columns % 5]);
        }
    }
    model
}

#[test]
fn every_family_comes_nearer_than_plain_rounding_and_verifies() {
    for case in distinct_cases() {
        let mut model = uneven(Model::lively(&case));
        // Such a model is calibrated only where its indexer keeps every key.
        if case == "glm_moe_dsa_shared" {
            model.config["index_topk"] = 64.into();
        }
        let work = prepared(&model);
        let engine = engine_for(&model);
        work.convert(&format!("source plain --scheme mxfp4 {engine}"));
        let report = work.convert(&format!("source out {CALIBRATE} {engine}"));
        let [plain, calibrated] = ["plain", "out"].map(|out| work.verify(&format!("source {out} --text other.jsonl")));
        assert!(number(&calibrated["mean_kl"]) < number(&plain["mean_kl"]), "{case}");
        assert!(calibrated["passed"] == true, "{case}: {:#}", calibrated["failures"]);
        assert!(count(&report["calibration"]["folds"]) > 0 && count(&calibrated["tensors"]["rescaled"]) > 0, "{case}");
    }
}

#[test]
fn every_scheme_gains() {
    for scheme in ["fp8-block", "fp8-block --scales float", "fp8-channel", "mxfp4-fp8"] {
        let work = prepared(&Model::lively(if scheme == "mxfp4-fp8" { "mixtral" } else { "qwen2" }));
        let report = work.convert(&format!("source out --scheme {scheme} --calibration data.jsonl"));
        let held_out = &report["calibration"]["held_out"];
        assert!(number(&held_out["mean_kl"]) < number(&held_out["rtn_mean_kl"]), "{scheme}");
        assert_eq!(work.verify("source out --text other.jsonl")["passed"], true, "{scheme}");
    }
}

#[test]
fn the_proof_is_what_verify_finds_in_the_files() {
    let work = prepared(&Model::lively("gemma2"));
    let record =
        work.convert(&format!("source out {CALIBRATE} --sequences 10 --full-precision"))["calibration"].clone();
    assert!(record["sequences"] == 10 && record["held_out"]["tokens"] == 128, "{record}");
    let data = fs::read_to_string(work.path("data.jsonl")).unwrap();
    work.write("held.jsonl", Vec::from_iter(data.lines().skip(10)).join("\n"));
    work.convert("source plain --scheme mxfp4");
    for (out, key) in [("out", "mean_kl"), ("plain", "rtn_mean_kl")] {
        let found = number(&work.verify(&format!("source {out} --text held.jsonl --activations=false"))["mean_kl"]);
        assert!((found / number(&record["held_out"][key]) - 1.0).abs() < 1e-3, "{key}");
    }
}

/// The held-out text runs at the calibration's precision, so by default its figures carry that rounding too.
#[test]
fn mixed_precision_hardly_moves_the_held_out_figures() {
    let work = prepared(&Model::lively("gemma2"));
    let [mixed, full] = [("mixed", ""), ("full", "--full-precision")].map(|(out, flag)| {
        let report = work.convert(&format!("source {out} {CALIBRATE} --sequences 10 {flag}"));
        assert_eq!(report["recipe"]["full_precision"] == true, out == "full");
        number(&report["calibration"]["held_out"]["rtn_mean_kl"])
    });
    assert!((mixed / full - 1.0).abs() < 0.03, "{mixed} against {full}");
}

#[test]
fn kept_tensors_and_no_fold_leave_norms_and_routers_alone() {
    let source = uneven(Model::lively("qwen3_moe"));
    let work = prepared(&source);
    let changed = |flags: &str| {
        let out = work.converted(&format!("{CALIBRATE} {flags}"));
        let differs = |name: &&String| out.tensors.get(*name).is_some_and(|tensor| *tensor != source.tensors[*name]);
        Vec::from_iter(source.tensors.keys().filter(differs).filter_map(|name| name.strip_prefix("model.layers.1.")))
    };
    assert_eq!(changed(""), ["input_layernorm.weight", "mlp.gate.weight", "post_attention_layernorm.weight"]);
    assert_eq!(changed("--keep-role router"), ["input_layernorm.weight"]);
    assert!(named(&work, "without smoothing").contains(&"model.layers.1.mlp.experts.0.gate_proj.weight".into()));
    assert_eq!(changed("--keep '*.k_proj' --keep '*.post_attention_layernorm'"), [""; 0]);
    assert_eq!(changed("--no-fold"), [""; 0]);
}

#[test]
fn experts_without_tokens_and_draft_layers_are_rounded_and_named() {
    let work = prepared(&Model::lively("deepseek_v3").with_mtp());
    work.write_ids("data.jsonl", &[1]);
    let plain = work.converted("--scheme mxfp4");
    let out = work.converted(&format!("{CALIBRATE} --no-fold"));
    let unvisited = named(&work, "no token chose");
    let drafts = named(&work, "multi-token");
    assert!(!unvisited.is_empty() && !drafts.is_empty() && !named(&work, "under 64 tokens").is_empty());
    let [plain, out] = [plain, out].map(|model| model.decoded());
    assert!(unvisited.iter().chain(&drafts).all(|name| out[name] == plain[name]));

    let statistics = read_json(work.path("out/narrowcast-statistics.json"));
    let loads: Vec<Vec<u64>> = serde_json::from_value(statistics["logical_count"].clone()).unwrap();
    assert_eq!(
        [loads[0].iter().sum::<u64>(), loads[1].iter().sum()],
        [0, statistics["experts_per_token"].as_u64().unwrap()]
    );
    assert_eq!(3 * loads[1].iter().filter(|&&load| load == 0).count(), unvisited.len());
    let run = work.run(&format!("convert source folded {CALIBRATE}")).succeeds();
    assert!(run.stderr.contains("too few tokens for each expert") && run.stderr.contains("none is held out"));
    assert!(work.verify("source folded --text other.jsonl")["tensors"]["failed"] == 0);
}

#[test]
fn the_loads_are_those_of_the_data_alone() {
    let work = prepared(&Model::lively("mixtral"));
    work.convert(&format!("source out {CALIBRATE} --sequences 8"));
    let statistics = read_json(work.path("out/narrowcast-statistics.json"));
    let visits: u64 = statistics["logical_count"][0].as_array().unwrap().iter().map(count).sum();
    assert_eq!(visits, 8 * 64 * count(&statistics["experts_per_token"]));
}

#[test]
fn singular_hessians_fall_back() {
    let mut model = Model::lively("llama");
    model.tensor("model.layers.0.input_layernorm.weight").map(|_, _| 0.0);
    model
        .tensor("model.layers.1.input_layernorm.weight")
        .map(|at, value| if at == 7 { 3e3 } else { value * (at % 3 / 2) as f32 });
    let work = prepared(&model);
    work.write("data.jsonl", format!("{}\n", json!({"input_ids": vec![5; 40]})).repeat(3));
    work.converted(CALIBRATE);
    assert!(named(&work, "of no use").contains(&"model.layers.0.self_attn.q_proj.weight".into()));
    assert_eq!(work.verify("source out --text other.jsonl")["tensors"]["failed"], 0);
}

#[test]
fn weights_on_the_grid_come_back_as_they_were() {
    let work = prepared(&Model::lively("gpt_oss"));
    let published = work.converted("--scheme mxfp4");
    work.convert("out decoded --scheme bf16");
    work.convert(&format!("decoded again {CALIBRATE}"));
    assert!(work.load("again").decoded() == published.decoded());
}

#[test]
fn weights_near_the_grid_are_not_smoothed() {
    let work = prepared(&uneven(Model::lively("llama")));
    work.converted("--scheme mxfp4");
    work.convert("out decoded --scheme bf16");
    let mut tuned = work.load("decoded");
    for tensor in tuned.tensors.values_mut() {
        tensor.map(|at, value| value * [1.02, 0.98, 1.0][at % 3]);
    }
    let work = prepared(&tuned);
    assert_eq!(work.convert(&format!("source out {CALIBRATE}"))["calibration"]["folds"], 0);
    assert_eq!(work.verify("source out --text other.jsonl")["tensors"]["failed"], 0);
}

#[test]
fn kv_scales_cover_what_is_cached() {
    let source = Model::lively("llama31");
    let work = prepared(&source);
    work.write("data.jsonl", json!({"input_ids": [9]}).to_string());
    let plain = work.converted("--scheme fp8-channel");
    let mut out =
        work.converted("--scheme fp8-channel --kv-scales --method rtn --calibration data.jsonl --full-precision");
    // The first token is not rotated, so the first layer caches plain projections of its embedding.
    let weights = plain.decoded();
    let embedding = &weights["model.embed_tokens.weight"][9 * 256..][..256];
    let epsilon = number(&source.config["rms_norm_eps"]) as f32;
    let size = (embedding.iter().map(|value| value * value).sum::<f32>() / 256.0 + epsilon).sqrt();
    let input =
        embedding.iter().zip(&weights["model.layers.0.input_layernorm.weight"]).map(|(x, gain)| x * gain / size);
    for part in ["k", "v"] {
        let rows = weights[&format!("model.layers.0.self_attn.{part}_proj.weight")].chunks(256);
        let peak = rows.map(|row| input.clone().zip(row).map(|(x, w)| x * w).sum::<f32>().abs()).fold(0.0, f32::max);
        let scale = out.tensors.remove(&format!("model.layers.0.self_attn.{part}_scale")).unwrap();
        assert!(scale.shape.is_empty() && (scale.values()[0] * 448.0 / peak - 1.0).abs() < 1e-4, "{part}");
        out.tensors.remove(&format!("model.layers.1.self_attn.{part}_scale")).unwrap();
    }
    assert!(out.tensors == plain.tensors);
    assert_eq!(out.config["quantization_config"]["kv_cache_scheme"]["num_bits"], 8);
}

/// The held-out sequences, which come last, share no token with those before them.
fn misleading_data(work: &Work) {
    let repeated = |id: u32| format!("{}\n", json!({"input_ids": vec![id; 64]}));
    work.write_ids("other.jsonl", &[128; 2]);
    let held_out = fs::read_to_string(work.path("other.jsonl")).unwrap();
    work.write("data.jsonl", String::from_iter((0..16).map(|_| repeated(5))) + &held_out);
}

#[test]
fn a_calibration_that_is_worse_than_plain_rounding_gives_way_to_it() {
    for flags in ["", "--kv-scales"] {
        let work = Work::with(&Model::lively("llama"));
        misleading_data(&work);
        let command = format!("source calibrated {CALIBRATE} --sequences 16 --shard-size 200KB {flags}");
        let report = work.convert(&command);
        let held_out = &report["calibration"]["held_out"];
        let gap = number(&held_out["mean_kl"]) - number(&held_out["rtn_mean_kl"]);
        assert!(gap > number(&held_out["gap_standard_error"]) && held_out["rejected"] == true, "{held_out}");
        assert!(report["fallbacks"][0]["count"] == 14 && report["calibration"]["folds"] == 0);
        let data = if flags.is_empty() { "" } else { "--method rtn --calibration data.jsonl --sequences 16" };
        assert!(work.load("calibrated") == work.converted(&format!("--scheme mxfp4 {flags} {data}")));
        assert!(fs::read_to_string(work.path("calibrated/README.md")).unwrap().contains("rounded to nearest"));
        assert_eq!(work.convert(&command)["outcome"], "up-to-date");
    }
}

#[test]
fn threads_memory_and_kernels_change_no_byte() {
    let work = prepared(&Model::lively("qwen3_next"));
    work.write_ids("data.jsonl", &[[200; 11].as_slice(), &[1, 90]].concat());
    let ample = work.convert(&format!("source out {CALIBRATE} --kv-scales --threads 3"));
    assert_eq!(ample["scratch_bytes"], 0);
    let tight = format!("source tight {CALIBRATE} --kv-scales --threads 1 --kernels scalar --scratch spill");
    let least = work.least_memory(&format!("convert {tight}"));
    let planned = work.convert(&format!("{tight} --memory {least}MiB --dry-run"));
    // The scratch folder holds at least both models' residual streams, in f32.
    assert!(count(&planned["scratch_bytes"]) >= 2 * count(&planned["calibration"]["tokens"]) * 256 * 4);
    assert_eq!(count(&planned["memory_bytes"]).div_ceil(1 << 20), least);
    work.run(&format!("convert {tight} --memory {}MiB", least - 1))
        .fails_with(&["--memory", &format!("need {least} MiB")]);
    assert!(!work.path("spill").exists());
    let written = work.convert(&format!("{tight} --memory {least}MiB"));
    assert!(written["kernels"] == "scalar" && written["scratch_bytes"] == planned["scratch_bytes"]);
    assert!(files_of(work.path("out")) == files_of(work.path("tight")));
    // The first spill makes the folder.
    assert!(work.path("spill").is_dir() && files_of(work.path("spill")).is_empty());
}

/// Fails if the run ends, or stalls, before it has written the file.
#[track_caller]
fn wait_for(work: &Work, run: &mut Child, file: &str) {
    let deadline = Instant::now() + Duration::from_secs(300);
    while !work.path(file).exists() {
        if let Some(status) = run.try_wait().unwrap() {
            return assert!(work.path(file).exists(), "the run ended without {file}: {status}");
        }
        if Instant::now() > deadline {
            run.kill().unwrap();
            panic!("the run stalled without {file}");
        }
        std::thread::yield_now();
    }
}

/// Runs until the first shard of the second layer cannot be written.
fn interrupt(work: &Work, command: &str) {
    let index = read_json(work.path("whole/model.safetensors.index.json"));
    let shard = index["weight_map"]["model.layers.1.post_attention_layernorm.weight"].as_str().unwrap();
    let mut run = work.shell(&format!("exec narrowcast convert {command}")).spawn().unwrap();
    wait_for(work, &mut run, "out/.narrowcast/run.json");
    let obstacle = work.path("out").join(shard);
    fs::create_dir(&obstacle).unwrap();
    wait_for(work, &mut run, "out/.narrowcast/savepoint");
    run.kill().unwrap();
    assert!(!run.wait().unwrap().success());
    fs::remove_dir(obstacle).unwrap();
    assert!(!work.path("out/config.json").exists());
}

#[test]
fn a_killed_run_resumes_to_the_same_bytes() {
    let work = prepared(&Model::lively("mixtral"));
    let flags = format!("{CALIBRATE} --kv-scales --shard-size 200KB");
    let command = format!("source out {flags}");
    work.convert(&format!("source whole {flags}"));
    let is_whole = || files_of(work.path("out")) == files_of(work.path("whole"));
    interrupt(&work, &command);
    // The kill may come after the second layer's savepoint.
    assert!((1..=2).contains(&count(&work.convert(&command)["reused_layers"])) && is_whole());
    assert_eq!(work.convert(&command)["outcome"], "up-to-date");

    // Without the state to make a shard again, it starts over.
    fs::remove_file(work.path("out").join(files_of(work.path("out")).keys().nth(2).unwrap())).unwrap();
    assert!(work.convert(&command)["reused_shards"] == 0 && is_whole());
    fs::remove_dir_all(work.path("out")).unwrap();
    interrupt(&work, &command);
    work.write("out/.narrowcast/savepoint", "");
    assert!(work.convert(&command)["reused_layers"] == 0 && is_whole());

    // Nor does it trust state that has lost a bit.
    for state in ["savepoint", "calibrated/"] {
        fs::remove_dir_all(work.path("out")).unwrap();
        interrupt(&work, &command);
        let folder = work.path("out/.narrowcast");
        let damaged = Vec::from_iter(
            files_of(&folder).into_iter().filter(|(name, bytes)| name.starts_with(state) && !bytes.is_empty()),
        );
        assert!(!damaged.is_empty());
        damaged.iter().for_each(|(name, _)| flip_a_bit(folder.join(name)));
        assert!(work.convert(&command)["reused_layers"] == 0 && is_whole(), "{state}");
    }

    work.write_ids("data.jsonl", &[63; 12]);
    work.run(&format!("convert {command}")).fails_with(&["calibration data differs", "--overwrite"]);
}

#[test]
fn the_built_in_text_and_a_recipes_own_data_are_used() {
    let work = prepared(&Model::lively("llama"));
    work.refuses("--scheme mxfp4 --method gptq", &["tokenizer"]);
    work.add_tokenizer("source", &["the", "of", "and"]);
    let record = work.convert("source out --scheme mxfp4 --method gptq --dry-run")["calibration"].clone();
    assert!(record["data"] == "the built-in text" && number(&record["tokens"]) > 10_000.0, "{record}");

    work.write_ids("recipes/data.jsonl", &[20; 9]);
    work.write("recipes/own.toml", "scheme = 'mxfp4'\ncalibration = 'data.jsonl'\nsequences = 4\nlength = 8");
    assert_eq!(work.convert("source out --recipe recipes/own.toml")["calibration"]["tokens"], 32);
    assert_eq!(read_json(work.path("out/narrowcast.json"))["recipe"]["calibration"], "data.jsonl");
}

#[test]
fn what_cannot_be_calibrated_is_refused() {
    let mut model = Model::lively("llama");
    let work = prepared(&model);
    work.refuses(&format!("{CALIBRATE} --part 0/2"), &["--part", "activations"]);
    work.refuses(&format!("{CALIBRATE} --method rtn"), &["reads no data"]);
    work.refuses("--scheme bf16 --calibration data.jsonl", &["nothing to calibrate"]);
    work.refuses(&format!("{CALIBRATE} --sequences 0"), &["--sequences"]);
    work.refuses("--scheme mxfp4 --calibration absent.txt", &["absent.txt"]);
    work.write("wide.jsonl", json!({"input_ids": [3, 4000]}).to_string());
    work.refuses("--scheme mxfp4 --calibration wide.jsonl", &["wide.jsonl", "4000"]);

    model.tensor("model.layers.1.mlp.up_proj.weight").map(|at, value| if at == 9999 { f32::NAN } else { value });
    model.save(&work.path("source"));
    work.refuses(&format!("{CALIBRATE} --shard-size 100KB"), &["layers.1.mlp.up_proj", "NaN"]);
}
