//! The figures, the gate, and the files that stand in for a model.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Model, Tensor, Work, count, distinct_cases, edit_json, engine_for, forward_fixture};

const ARGUMENTS: &str = "source out --text ids.jsonl";

fn prepared(model: &Model, scheme: &str) -> (Work, Model) {
    let work = Work::with(model);
    work.write_ids("ids.jsonl", &[48, 17]);
    let out = work.converted(&format!("--scheme {scheme} {}", engine_for(model)));
    (work, out)
}

/// The report on a candidate that `damage` has changed.
fn damaged(work: &Work, sound: &Model, damage: impl FnOnce(&mut Model)) -> Value {
    let mut candidate = sound.clone();
    damage(&mut candidate);
    fs::remove_dir_all(work.path("out")).unwrap();
    candidate.save(&work.path("out"));
    work.verify(ARGUMENTS)
}

#[track_caller]
fn assert_blames(report: &Value, tensor: &str, layer: u64) {
    let first = &report["failures"][0];
    assert!(first["tensor"] == tensor && first["layer"] == layer, "{:#}", report["failures"]);
}

fn log_softmax(logits: &[f32]) -> Vec<f64> {
    let total: f64 = logits.iter().map(|&logit| f64::from(logit).exp()).sum();
    logits.iter().map(|&logit| f64::from(logit) - total.ln()).collect()
}

#[test]
fn sound_conversions_of_every_family_pass() {
    for case in distinct_cases() {
        for scheme in ["fp8-block", "mxfp4"].into_iter().skip(usize::from(case == "gpt_oss")) {
            let report = prepared(&Model::lively(&case), scheme).0.verify(ARGUMENTS);
            assert!(
                report["passed"] == true && report["mean_kl"].as_f64().unwrap() > 0.0,
                "{case} {scheme}: {}",
                report["failures"]
            );
        }
    }
}

#[test]
fn the_figures_are_those_of_the_logits() {
    // More than one tile of the vocabulary, and a partial one.
    let mut model = Model::lively("granitemoe");
    let vocab = 4500;
    model.config["vocab_size"] = vocab.into();
    *model.tensor("model.embed_tokens.weight") = Tensor::noise("wide", &[vocab, 256], 0.0, 0.1);
    let (work, _) = prepared(&model, "mxfp4");
    let ids = Vec::from_iter((0..60).map(|token| token * 911 % vocab));
    work.write("ids.jsonl", json!({"input_ids": ids}).to_string());
    let [source, candidate] = ["source", "out"].map(|model| {
        let logits = work.logits(&format!("{model} --text ids.jsonl --activations"))["logits.0"].values();
        Vec::from_iter(logits.chunks(vocab).map(log_softmax))
    });
    let divergence = |(p, q): (&Vec<f64>, &Vec<f64>)| p.iter().zip(q).map(|(p, q)| p.exp() * (p - q)).sum::<f64>();
    let divergences = Vec::from_iter(source.iter().zip(&candidate).map(divergence));
    let best = |row: &[f64]| (0..vocab).max_by(|&left, &right| row[left].total_cmp(&row[right]));
    let agreeing = source.iter().zip(&candidate).filter(|(p, q)| best(p) == best(q)).count();
    let perplexity =
        |rows: &[Vec<f64>]| (-rows.iter().zip(&ids[1..]).map(|(row, &id)| row[id]).sum::<f64>() / 59.0).exp();

    let report = work.verify(ARGUMENTS);
    for (found, expected) in [
        (&report["mean_kl"], divergences.iter().sum::<f64>() / 60.0),
        (&report["worst_tokens"][0]["kl"], divergences.iter().copied().fold(0.0, f64::max)),
        (&report["top1"], agreeing as f64 / 60.0),
        (&report["perplexity"], perplexity(&candidate)),
        (&report["source_perplexity"], perplexity(&source)),
    ] {
        assert!((found.as_f64().unwrap() / expected - 1.0).abs() < 1e-3, "{found} is not {expected}");
    }
    assert!(report["routing_changed"].as_f64().unwrap() > 0.0 && report["layers"].as_array().unwrap().len() == 2);
    let same = work.verify("source source --text ids.jsonl");
    assert!(same["mean_kl"] == 0.0 && same["top1"] == 1.0 && same["routing_changed"] == 0.0);
}

#[test]
fn faults_fail_the_default_gate_and_are_located() {
    let name = |module: &str, ending: &str| format!("model.layers.1.{module}.weight{ending}");
    let (work, fp8) = prepared(&Model::lively("qwen3"), "fp8-block");
    let scales = name("mlp.down_proj", "_scale_inv");
    let report = damaged(&work, &fp8, |model| model.tensor(&scales).map(|_, scale| scale * 8.0));
    assert_blames(&report, &name("mlp.down_proj", ""), 1);
    let report = damaged(&work, &fp8, |model| model.tensor(&name("self_attn.v_proj", "")).data[300] = 0x7f);
    assert_blames(&report, &name("self_attn.v_proj", ""), 1);
    assert!(report["mean_kl"].is_null());
    let report = damaged(&work, &fp8, |model| {
        for (from, to) in [("1.mlp.gate", "1.mlp.held"), ("1.mlp.up", "1.mlp.gate"), ("1.mlp.held", "1.mlp.up")] {
            model.rename(from, to);
        }
    });
    assert_blames(&report, &name("mlp.gate_proj", ""), 1);
    // A writer of channels that is scaled alone is not smoothing.
    for module in ["self_attn.v_proj", "mlp.up_proj"] {
        let report =
            damaged(&work, &fp8, |model| model.tensor(&name(module, "_scale_inv")).map(|_, scale| scale * 8.0));
        assert_blames(&report, &name(module, ""), 1);
    }
    let report = damaged(&work, &fp8, |model| model.tensor(&name("input_layernorm", "")).map(|_, value| value * 1.25));
    assert_blames(&report, &name("input_layernorm", ""), 1);
    let report = damaged(&work, &fp8, |model| model.config["rope_parameters"]["rope_theta"] = 2e4.into());
    assert_eq!(report["failures"][0]["check"], "config");

    let mxfp4 = {
        fs::remove_dir_all(work.path("out")).unwrap();
        work.converted("--scheme mxfp4")
    };
    let report = damaged(&work, &mxfp4, |model| {
        model.tensor(&name("self_attn.o_proj", "_packed")).data.iter_mut().for_each(|pair| *pair = pair.rotate_left(4));
    });
    assert_blames(&report, &name("self_attn.o_proj", ""), 1);
    // One row that is lost, which the whole tensor's error hides.
    let report = damaged(&work, &mxfp4, |model| model.tensor(&name("mlp.up_proj", "_packed")).data[128..256].fill(0));
    assert!(report["failures"][0]["message"].as_str().unwrap().contains("in row 1"), "{:#}", report["failures"]);
}

#[test]
fn damage_that_no_token_reaches_still_fails() {
    let (work, sound) = prepared(&Model::lively("deepseek_v3").with_mtp(), "fp8-block");
    work.write_ids("ids.jsonl", &[1]);
    let report = work.verify(ARGUMENTS);
    let unused = report["unused_tensors"].as_array().unwrap();
    assert!(report["passed"] == true && unused.len() == 2, "{report:#}");
    for group in unused {
        let names = group["names"].as_array().unwrap().iter().map(|name| name.as_str().unwrap());
        let name = names.into_iter().find(|name| name.contains("experts.") && name.contains("down_proj")).unwrap();
        let after =
            damaged(&work, &sound, |model| model.tensor(&format!("{name}_scale_inv")).map(|_, scale| scale * 2.0));
        assert!(after["failures"][0]["tensor"] == name && after["mean_kl"] == report["mean_kl"]);
    }
}

#[test]
fn channels_that_were_rescaled_together_pass() {
    let mut folded = Model::lively("qwen3");
    let (work, _) = prepared(&folded, "bf16");
    let factor = |channel: usize| [0.25, 1.0, 4.0][channel % 3];
    let width = folded.tensor("model.layers.0.mlp.down_proj.weight").shape[1];
    folded.tensor("model.layers.0.post_attention_layernorm.weight").map(|at, value| value / factor(at));
    folded.tensor("model.layers.0.mlp.gate_proj.weight").map(|at, value| value * factor(at % 256));
    folded.tensor("model.layers.0.mlp.up_proj.weight").map(|at, value| value * factor(at % 256) / factor(at / 256));
    folded.tensor("model.layers.0.mlp.down_proj.weight").map(|at, value| value * factor(at % width));
    let report = damaged(&work, &folded, |_| {});
    assert!(report["passed"] == true && report["tensors"]["rescaled"] == 4, "{report:#}");
}

#[test]
fn the_limits_can_be_set() {
    let (work, _) = prepared(&Model::lively("llama"), "mxfp4");
    for (flag, check) in [("--max-kl 1e-6", "mean-kl"), ("--min-top1 1", "top1"), ("--max-tensor-error 0.05", "tensor")]
    {
        assert_eq!(work.verify(&format!("{ARGUMENTS} {flag}"))["failures"][0]["check"], check);
    }
    work.run(&format!("verify {ARGUMENTS} --min-top1 90")).fails_with(&["--min-top1", "0.9"]);
    Model::lively("qwen3").save(&work.path("other"));
    work.run("verify source other --text ids.jsonl").fails_with(&["other", "its own source"]);
}

#[test]
fn activations_add_to_the_error_only_where_the_config_rounds_them() {
    for (scheme, rounds) in [("fp8-block", true), ("fp8-channel", true), ("bf16", false)] {
        let (work, _) = prepared(&Model::lively("qwen3"), scheme);
        let mean_kl = |flag: &str| work.verify(&format!("{flag} {ARGUMENTS}"))["mean_kl"].as_f64().unwrap();
        let weights = mean_kl("--activations=false");
        let both = mean_kl("--activations");
        assert_eq!(mean_kl(""), both, "{scheme}");
        if rounds {
            assert!(0.0 < weights && weights < both, "{scheme}: {weights} and {both}");
        } else {
            // The candidate is a copy of the source.
            assert_eq!([weights, both], [0.0; 2], "{scheme}");
        }
    }
}

#[test]
fn a_reference_and_a_logits_file_give_the_same_figures() {
    let (work, sound) = prepared(&Model::lively("gemma2"), "mxfp4");
    let direct = work.verify(ARGUMENTS);
    work.run("reference source --text ids.jsonl --out small.safetensors").succeeds();
    work.run("reference source --text ids.jsonl --out whole.safetensors --with-head").succeeds();
    work.logits("out --text ids.jsonl --activations");
    for sides in ["small.safetensors out", "source logits.safetensors", "whole.safetensors logits.safetensors"] {
        let report = work.verify(sides);
        for key in ["mean_kl", "top1", "perplexity", "source_perplexity"] {
            assert!(
                (report[key].as_f64().unwrap() / direct[key].as_f64().unwrap() - 1.0).abs() < 1e-5,
                "{sides}: {key}"
            );
        }
        assert!(report["tensors"].is_null() && report["unavailable"][0].is_string());
    }
    work.run("verify small.safetensors logits.safetensors").fails_with(&["small.safetensors", "--with-head"]);
    work.write_ids("other.jsonl", &[48]);
    work.run("verify small.safetensors out --text other.jsonl").fails_with(&["small.safetensors", "sequence 0"]);
    // The borrowed head must not hide its own damage.
    damaged(&work, &sound, |model| model.tensor("model.embed_tokens.weight").map(|_, value| value * 2.0));
    work.run("verify small.safetensors out").fails_with(&["head"]);
}

#[test]
fn another_programs_logits_are_judged() {
    let work = Work::with(&Model::lively("llama"));
    assert!(work.verify(&format!("source '{}'", forward_fixture("llama")))["mean_kl"].as_f64().unwrap() < 1e-6);
    edit_json(work.path("source/config.json"), |config| config["rms_norm_eps"] = 30.into());
    assert_eq!(work.verify(&format!("source '{}'", forward_fixture("llama")))["passed"], false);
}

#[test]
fn text_stays_text_in_the_page() {
    let (work, _) = prepared(&Model::lively("llama"), "mxfp4");
    work.add_tokenizer("source", &["<script>alert(1)</script>", "\"onload=\"x"]);
    work.write("<img>.txt", "<script>alert(1)</script> \"onload=\"x ".repeat(20));
    work.verify("source out --text '<img>.txt' --html report.html");
    let page = fs::read_to_string(work.path("report.html")).unwrap();
    assert!(page.contains("&lt;script&gt;alert(1)") && page.contains("<svg"));
    assert!(["<script", "<img", "\"onload", "src=", "href="].iter().all(|markup| !page.contains(markup)));
}

#[test]
fn a_slight_fold_of_a_norm_is_seen_beside_a_large_one_of_its_readers_rows() {
    let mut model = Model::lively("llama");
    let layer = "model.layers.1";
    let work = Work::with(&model);
    work.write_ids("ids.jsonl", &[20]);
    let factors = [
        ("post_attention_layernorm", 1.0 / 1.05),
        ("mlp.gate_proj", 1.05),
        ("mlp.up_proj", 1.05 * 0.5),
        ("mlp.down_proj", 2.0),
    ];
    factors
        .iter()
        .for_each(|(name, factor)| model.tensor(&format!("{layer}.{name}.weight")).map(|_, value| value * factor));
    model.tensor(&format!("{layer}.mlp.up_proj.bias")).map(|_, value| value * 0.5);
    model.save(&work.path("folded"));
    let report = work.verify("source folded --text ids.jsonl");
    assert_eq!(report["failures"], json!([]));
    assert!(count(&report["tensors"]["rescaled"]) >= factors.len() as u64, "{:#}", report["tensors"]);
}
