//! Adapters, under the names that PEFT saves. `tests/conformance/test_adapters.py` holds every kind against PEFT itself.

use std::collections::BTreeMap;
use std::fs;

use safetensors::Dtype;
use serde_json::{Value, json};

use crate::support::hub::{Answer, Hub};
use crate::support::{Model, Tensor, Work, edit_json, files_of, read_json, relative_error};

const RANK: usize = 4;
const QUERY: &str = "model.layers.0.self_attn.q_proj";
const DOWN: &str = "model.layers.1.mlp.down_proj";
const VERIFY: &str = "--adapter lora --text ids.jsonl";

struct Adapter(Model);

impl Adapter {
    /// With an alpha of twice its rank.
    fn new() -> Self {
        let config = json!({"peft_type": "LORA", "peft_version": "0.22.0", "r": RANK, "lora_alpha": 2 * RANK, "use_dora": false});
        Self(Model { config, tensors: BTreeMap::new() })
    }

    /// Factors for every matrix of the layers, whose product has this spread.
    fn of_all(base: &Model, spread: f32) -> Self {
        let mut adapter = Self::new();
        for (name, tensor) in base.tensors.iter().filter(|(name, _)| name.ends_with("_proj.weight")) {
            adapter.add_factors(name.trim_end_matches(".weight"), [tensor.shape[0], RANK, tensor.shape[1]], spread);
        }
        adapter
    }

    fn add(&mut self, name: &str, shape: &[usize], centre: f32, spread: f32) -> Vec<f32> {
        let values = Tensor::noise(name, shape, centre, spread).values();
        self.0.tensors.insert(format!("base_model.model.{name}"), Tensor::new(Dtype::F32, shape, values.clone()));
        values
    }

    /// Gives `B A`.
    fn add_factors(&mut self, module: &str, [rows, rank, columns]: [usize; 3], spread: f32) -> Vec<f32> {
        let a = self.add(&format!("{module}.lora_A.weight"), &[rank, columns], 0.0, 0.3);
        let b = self.add(&format!("{module}.lora_B.weight"), &[rows, rank], 0.0, spread);
        let entry = |at: usize| (0..rank).map(|k| b[at / columns * rank + k] * a[k * columns + at % columns]).sum();
        (0..rows * columns).map(entry).collect()
    }

    fn save(&self, work: &Work, folder: &str) {
        work.write(&format!("{folder}/adapter_config.json"), self.0.config.to_string());
        self.0.save_file(&work.path(&format!("{folder}/adapter_model.safetensors")), |_| true);
    }
}

/// Its gate and up are put together as they are read, and the adapter's file is opened after that is settled.
#[test]
fn an_adapter_of_the_text_model_alone_merges_into_qwen3_vl() {
    let base = Model::of("qwen3_vl_moe");
    let mut adapter = Adapter::new();
    let query = "model.language_model.layers.0.self_attn.q_proj";
    let product = adapter.add_factors(QUERY, shape_of(&base, query, RANK), 0.02);
    let mut out = prepared(&base, &adapter).converted("--scheme bf16 --adapter lora");
    let name = format!("{query}.weight");
    let merged = out.tensors.insert(name.clone(), base.tensors[&name].clone()).unwrap();
    assert_rounded_once(&merged.values(), &plus(&base.tensors[&name].values(), 2.0, &product));
    assert!(out.tensors == base.tensors);
}

fn shape_of(model: &Model, module: &str, rank: usize) -> [usize; 3] {
    let shape = &model.tensors[&format!("{module}.weight")].shape;
    [shape[0], rank, shape[1]]
}

fn plus(base: &[f32], scale: f32, product: &[f32]) -> Vec<f32> {
    base.iter().zip(product).map(|(value, added)| value + scale * added).collect()
}

#[track_caller]
fn assert_rounded_once(found: &[f32], expected: &[f32]) {
    assert_eq!(found.len(), expected.len());
    let is_near = |(found, expected): (&f32, &f32)| (found - expected).abs() <= expected.abs() / 256.0 + 1e-6;
    assert!(found.iter().zip(expected).all(is_near));
}

fn prepared(base: &Model, adapter: &Adapter) -> Work {
    let work = Work::with(base);
    adapter.save(&work, "lora");
    work.write_ids("ids.jsonl", &[96, 96, 64]);
    work
}

#[test]
fn factors_are_scaled_as_the_config_says() {
    let base = Model::lively("llama");
    let mut adapter = Adapter::new();
    let of_query = adapter.add_factors(QUERY, shape_of(&base, QUERY, RANK), 0.1);
    let of_down = adapter.add_factors(DOWN, shape_of(&base, DOWN, 9), 0.1);
    adapter.0.config["rank_pattern"] = json!({"down_proj": 9});
    // Only the first pattern that matches whole components counts.
    adapter.0.config["alpha_pattern"] = json!({"own_proj": 1, r"layers\.1\..*": 6, "down_proj": 50});
    let original = base.decoded();
    for (is_rank_stabilized, [query_scale, down_scale]) in [(false, [2.0, 6.0 / 9.0]), (true, [4.0, 2.0])] {
        adapter.0.config["use_rslora"] = is_rank_stabilized.into();
        let mut merged = prepared(&base, &adapter).converted("--adapter lora --scheme bf16").decoded();
        for (module, scale, product) in [(QUERY, query_scale, &of_query), (DOWN, down_scale, &of_down)] {
            let name = format!("{module}.weight");
            assert_rounded_once(&merged.remove(&name).unwrap(), &plus(&original[&name], scale, product));
        }
        assert!(merged.iter().all(|(name, values)| *values == original[name]));
    }
}

#[test]
fn dora_gives_each_row_its_magnitude() {
    let base = Model::lively("llama");
    let mut adapter = Adapter::new();
    adapter.0.config["use_dora"] = true.into();
    let [rows, _, columns] = shape_of(&base, DOWN, RANK);
    let product = adapter.add_factors(DOWN, [rows, RANK, columns], 0.1);
    let magnitudes = adapter.add(&format!("{DOWN}.lora_magnitude_vector"), &[rows], 1.0, 0.3);
    let name = format!("{DOWN}.weight");
    let mut expected = plus(&base.decoded()[&name], 2.0, &product);
    for (row, magnitude) in expected.chunks_mut(columns).zip(magnitudes) {
        let norm = row.iter().map(|value| value * value).sum::<f32>().sqrt();
        row.iter_mut().for_each(|value| *value *= magnitude / norm);
    }
    assert_rounded_once(
        &prepared(&base, &adapter).converted("--adapter lora --scheme bf16").decoded()[&name],
        &expected,
    );
}

#[test]
fn a_stacks_factors_go_to_each_experts_gate_and_up() {
    const EXPERTS: usize = 4;
    const WIDTH: usize = 64;
    let base = Model::moe(EXPERTS, WIDTH);
    let mut adapter = Adapter::new();
    let stack = "model.layers.0.mlp.experts.base_layer";
    let a = adapter.add(&format!("{stack}.lora_A.weight"), &[EXPERTS * RANK, 256], 0.0, 0.3);
    let b = adapter.add(&format!("{stack}.lora_B.weight"), &[2 * WIDTH, RANK * EXPERTS], 0.0, 0.1);
    let work = prepared(&base, &adapter);
    let merged = work.converted("--adapter lora --scheme bf16").decoded();
    for (expert, part, first_row) in [(1, "gate", 0), (2, "up", WIDTH)] {
        let term = |at: usize, k: usize| {
            b[((first_row + at / 256) * RANK + k) * EXPERTS + expert] * a[(expert * RANK + k) * 256 + at % 256]
        };
        let product = Vec::from_iter((0..WIDTH * 256).map(|at| (0..RANK).map(|k| term(at, k)).sum()));
        let name = format!("model.layers.0.mlp.experts.{expert}.{part}_proj.weight");
        assert_rounded_once(&merged[&name], &plus(&base.tensors[&name].values(), 2.0, &product));
    }
    edit_json(work.path("lora/adapter_config.json"), |config| config["peft_version"] = "0.18.1".into());
    work.refuses("--adapter lora --scheme bf16", &["adapter_model.safetensors", "before 0.20"]);
}

#[test]
fn added_tokens_resize_a_tied_model_and_the_adapters_tokenizer_wins() {
    let base = Model::of("qwen3");
    let mut adapter = Adapter::new();
    adapter.add_factors(QUERY, shape_of(&base, QUERY, RANK), 0.1);
    let work = prepared(&base, &adapter);
    work.add_tokenizer("source", &["old"]);
    work.write("source/merges.txt", "stale");
    work.write("source/chat_template.jinja", "the base's");
    work.add_tokenizer("lora", &["new"]);
    edit_json(work.path("lora/tokenizer.json"), |tokenizer| tokenizer["added_tokens"] = json!([{"id": 129}]));
    work.write("lora/tokenizer_config.json", json!({"chat_template": "the adapter's"}).to_string());
    work.write("lora/trainer_state.json", "{}");
    work.refuses("--adapter lora --scheme bf16", &["lora", "added token 129", "save_embedding_layers"]);

    let embedding = adapter.add("model.embed_tokens.weight", &[130, 256], 0.0, 0.1);
    adapter.save(&work, "lora");
    let out = work.converted("--adapter lora --scheme fp8-block");
    assert!(out.config["vocab_size"] == 130 && out.config["tie_word_embeddings"] == true);
    assert_eq!(out.tensors["model.embed_tokens.weight"], Tensor::new(Dtype::BF16, &[130, 256], embedding));
    let files = files_of(work.path("out"));
    assert!(
        ["tokenizer.json", "tokenizer_config.json"]
            .iter()
            .all(|file| files[*file] == files_of(work.path("lora"))[*file])
    );
    assert!(
        files
            .keys()
            .all(|file| !["merges", "chat_template", "trainer", "adapter"].iter().any(|part| file.contains(part)))
    );
    assert_eq!(read_json(work.path("out/narrowcast.json"))["source"]["adapters"], json!(["lora"]));

    // The base runs on a token that it does not have.
    fs::remove_file(work.path("lora/tokenizer.json")).unwrap();
    work.write("ids.jsonl", json!({"input_ids": [5, 129, 7, 128]}).to_string());
    assert!(work.verify(&format!("source out {VERIFY}"))["base_kl"].as_f64().unwrap() > 0.0);
}

#[test]
fn factors_on_a_tied_head_leave_the_embedding_alone() {
    let base = Model::of("qwen3");
    let mut adapter = Adapter::new();
    let product = adapter.add_factors("lm_head", [128, RANK, 256], 0.1);
    let out = prepared(&base, &adapter).converted("--adapter lora --scheme bf16");
    let embedding = &base.tensors["model.embed_tokens.weight"];
    assert!(out.config["tie_word_embeddings"] == false && out.tensors["model.embed_tokens.weight"] == *embedding);
    assert_rounded_once(&out.tensors["lm_head.weight"].values(), &plus(&embedding.values(), 2.0, &product));
}

#[test]
fn an_adapter_names_its_base_and_a_rerun_notices_a_new_one() {
    let base = Model::lively("llama");
    let mut adapter = Adapter::of_all(&base, 0.05);
    adapter.0.config["base_model_name_or_path"] = "source".into();
    let work = prepared(&base, &adapter);
    let by_flag = work.converted("--adapter lora --scheme mxfp4");
    work.write("recipes/tuned.toml", "scheme = 'mxfp4'\nadapter = '../lora'");
    assert_eq!(work.convert("source out --recipe recipes/tuned.toml")["outcome"], "up-to-date");
    work.convert("lora named --scheme mxfp4");
    assert!(work.load("named") == by_flag);
    work.run("convert source out --scheme mxfp4").fails_with(&["source differs", "with lora"]);
    edit_json(work.path("lora/adapter_config.json"), |config| config["lora_alpha"] = 1.into());
    work.run("convert lora out --scheme mxfp4").fails_with(&["source differs"]);
    work.run("convert source lora/out --adapter lora --scheme mxfp4").fails_with(&["lora"]);
    edit_json(work.path("lora/adapter_config.json"), |config| config["base_model_name_or_path"] = "/gone/base".into());
    work.run("convert lora other --scheme mxfp4").fails_with(&["adapter_config.json", "/gone/base", "--adapter"]);
}

#[test]
fn an_adapter_on_the_hub_merges_and_cannot_name_a_local_base() {
    let base = Model::lively("llama");
    let mut adapter = Adapter::of_all(&base, 0.05);
    adapter.0.config["base_model_name_or_path"] = "source".into();
    let mut work = prepared(&base, &adapter);
    let from_folder = work.converted("--adapter lora --scheme fp8-block");
    let hub = Hub::serve(files_of(work.path("lora")), |_, _| Answer::Normal);
    work.environment = vec![("HF_ENDPOINT", hub.endpoint())];
    assert!(work.converted("--adapter org/model --scheme fp8-block --drop-downloads") == from_folder);
    work.run("convert org/model leaked --scheme fp8-block").fails_with(&["adapter_config.json", "--adapter"]);
}

#[test]
fn what_cannot_be_merged_is_refused() {
    let base = Model::lively("llama");
    let settings = [
        ("peft_type", json!("IA3"), "only LORA"),
        ("init_lora_weights", json!("pissa_niter_4"), "rewritten base"),
        ("layer_replication", json!([[0, 2], [1, 2]]), "layer_replication"),
        ("use_next_years_method", json!(true), "use_next_years_method"),
        ("fan_in_fan_out", json!(true), "fan_in_fan_out"),
        ("rank_pattern", json!({"(": 4}), "rank_pattern"),
        ("r", json!(8), "has shape"),
        ("r", json!(0), "has shape"),
        ("use_dora", json!(true), "magnitude"),
    ];
    let refuses = |change: &dyn Fn(&mut Adapter), cause: &str| {
        let mut adapter = Adapter::new();
        adapter.add_factors(QUERY, shape_of(&base, QUERY, RANK), 0.1);
        change(&mut adapter);
        let work = prepared(&base, &adapter);
        work.run("convert source out --adapter lora --scheme fp8-block").fails_with(&["lora/adapter_", cause]);
        assert!(!work.path("out/config.json").exists());
    };
    for (key, value, cause) in settings {
        refuses(&|adapter| adapter.0.config[key] = value.clone(), cause);
    }
    refuses(&|adapter| _ = adapter.add_factors("model.layers.7.mlp.up_proj", [8, RANK, 8], 0.1), "finds no target");
    refuses(&|adapter| _ = adapter.add("score.weight", &[2, 256], 0.0, 0.1), "finds no target");
    refuses(&|adapter| _ = adapter.add(&format!("{QUERY}.lora_E"), &[RANK, 1], 0.0, 0.1), "finds no target");
    refuses(&|adapter| _ = adapter.add(&format!("{DOWN}.lora_A.weight"), &[RANK, 8], 0.0, 0.1), "lacks");
    refuses(&|adapter| _ = adapter.add("model.norm.weight", &[256], f32::NAN, 0.0), "NaN");
    refuses(&|adapter| _ = adapter.add("lm_head.weight", &[130, 256], 0.0, 0.1), "save_embedding_layers");
    refuses(&|adapter| adapter.0.tensors.clear(), "holds no tensor");

    let work = prepared(&base, &Adapter::of_all(&base, 0.05));
    work.convert("source smoothed --scheme mxfp4 --calibration ids.jsonl");
    work.run("convert smoothed out --adapter lora --scheme mxfp4").fails_with(&["smoothed", "smoothing"]);
    fs::rename(work.path("lora/adapter_model.safetensors"), work.path("lora/adapter_model.bin")).unwrap();
    work.refuses("--adapter lora --scheme mxfp4", &["pickle"]);
}

fn share(report: &Value, pointer: &str) -> f64 {
    report.pointer(pointer).and_then(Value::as_f64).unwrap_or_else(|| panic!("{report:#}"))
}

#[test]
fn the_update_is_none_in_the_base_and_whole_in_the_fine_tune() {
    let base = Model::lively("qwen3");
    let work = prepared(&base, &Adapter::of_all(&base, 0.05));
    work.convert("source merged --adapter lora --scheme bf16");
    let of_base = work.verify(&format!("source source {VERIFY}"));
    assert!(share(&of_base, "/update_kept").abs() < 1e-6 && of_base["base_kl"] == of_base["mean_kl"]);
    assert!((share(&work.verify(&format!("source merged {VERIFY}")), "/update_kept") - 1.0).abs() < 0.01);

    for scheme in ["fp8-block", "mxfp4", "mxfp4 --calibration ids.jsonl"] {
        for (adapter, is_tuned) in [("--adapter lora", true), ("", false)] {
            work.converted(&format!("{adapter} --scheme {scheme}"));
            for arguments in [&format!("source out {VERIFY}"), "merged out --base source --text ids.jsonl"] {
                let report = work.verify(arguments);
                assert!(
                    (share(&report, "/base/weights_kept") - f64::from(is_tuned)).abs() < 0.2,
                    "{scheme}: {}",
                    report["base"]
                );
                assert_eq!(report["passed"], is_tuned, "{scheme}: {}", report["failures"]);
                assert!(
                    is_tuned || report["failures"][0]["message"].as_str().unwrap().contains("base's own conversion")
                );
            }
        }
    }
    Model::lively("llama").save(&work.path("other"));
    work.run("verify merged out --base other --text ids.jsonl").fails_with(&["other", "tuned from"]);
}

#[test]
fn an_update_that_rounds_away_is_warned_of_and_calibrated() {
    let source = Model::lively("llama");
    let work = prepared(&source, &Adapter::of_all(&source, 0.003));
    let warns = |arguments: &str| work.convert(arguments)["warnings"].to_string().contains("update is lost");
    assert!(!warns("source base --scheme mxfp4") && !warns("source unharmed --adapter lora --scheme mxfp4"));
    assert!(warns("base out --adapter lora --scheme mxfp4"));
    work.convert("base merged --adapter lora --scheme bf16");
    assert!(warns("merged again --scheme mxfp4"));
    // Decoding to BF16 moves a weight off a grid that has float scales, and is no update.
    work.convert("source floats --scheme fp8-block --scales float");
    work.convert("floats decoded --scheme bf16");
    assert!(!warns("decoded back --scheme fp8-block --scales float"));
    Adapter::of_all(&source, 0.0002).save(&work, "slight");
    assert!(warns("floats slightly --adapter slight --scheme fp8-block --scales float"));
    let name = format!("{DOWN}.weight");
    let [base, merged] = ["base", "merged"].map(|folder| work.load(folder).decoded());
    let update = relative_error(&base[&name], &merged[&name]);
    assert!((0.005..0.04).contains(&update), "{update}");
    assert_eq!(work.verify(&format!("base out {VERIFY}"))["failures"][0]["check"], "update");

    let calibrated = work.convert("base calibrated --adapter lora --scheme mxfp4 --calibration ids.jsonl");
    assert!(!calibrated["fallbacks"].to_string().contains("grid"));
    let was_rejected = calibrated["calibration"]["held_out"]["rejected"] == true;
    assert_eq!(calibrated["warnings"].to_string().contains("update is lost"), was_rejected);
}

#[test]
fn a_batch_merges_and_gates_a_fine_tune() {
    let base = Model::lively("llama");
    let work = prepared(&base, &Adapter::of_all(&base, 0.05));
    let jobs = "output = 'release'\nsources = [{source = 'source', adapter = 'lora', name = 'tuned'}]\n\
                verify.text = 'ids.jsonl'\n[recipes.fp8]\nscheme = 'fp8-block'";
    work.write("jobs.toml", jobs);
    let job = || work.run("batch jobs.toml --json").json()["jobs"][0].clone();
    let first = job();
    assert!(share(&first, "/verification/update_kept") > 0.9 && job()["up_to_date"] == true);
    assert!(fs::read_to_string(work.path("release/tuned-fp8/README.md")).unwrap().contains("with lora merged"));
    Adapter::of_all(&base, 0.1).save(&work, "lora");
    let second = job();
    assert!(second["up_to_date"] == false && share(&second, "/verification/update_kept") > 0.9);
}

#[test]
fn an_adapters_files_are_always_hashed() {
    let base = Model::lively("llama");
    let work = Work::with(&base);
    Adapter::of_all(&base, 0.01).save(&work, "lora");
    work.convert("source out --adapter lora --scheme mxfp4");
    let source = &read_json(work.path("out/narrowcast.json"))["source"];
    let names = crate::evidence::checked_names(&work, "lora", &source["adapter_files"][0]);
    assert!(names == work.names_in("lora") && source.get("files").is_none());
}
