//! The same body with a head that gives scores, or with none.

use serde_json::json;

use crate::support::{Model, Tensor, Work, largest_difference, statuses};

const HIDDEN: usize = 256;
const ENDINGS: [&str; 4] = ["ForSequenceClassification", "ForTokenClassification", "ForRewardModel", "Model"];

fn with_head(ending: &str) -> Model {
    let mut model = Model::lively_and_plain("qwen2");
    model.tensors.remove("lm_head.weight");
    model.config["architectures"] = json!([format!("Qwen2{ending}")]);
    model.config["id2label"] = json!({"0": "bad", "1": "fair", "2": "good"});
    let shapes: &[(&str, &[usize])] = match ending {
        "ForSequenceClassification" => &[("weight", &[3, HIDDEN])],
        "ForTokenClassification" => &[("weight", &[3, HIDDEN]), ("bias", &[3])],
        "ForRewardModel" => {
            &[("0.weight", &[HIDDEN, HIDDEN]), ("0.bias", &[HIDDEN]), ("2.weight", &[1, HIDDEN]), ("2.bias", &[1])]
        }
        _ => &[],
    };
    for (leaf, shape) in shapes {
        model.tensors.insert(format!("score.{leaf}"), Tensor::noise(leaf, shape, 0.0, 0.2));
    }
    model
}

fn prepared(model: &Model) -> Work {
    let work = Work::with(model);
    work.write_ids("ids.jsonl", &[64; 16]);
    work
}

fn outputs(work: &Work, folder: &str) -> Tensor {
    work.logits(&format!("{folder} --text ids.jsonl")).remove("logits.0").unwrap()
}

fn linear(model: &Model, module: &str, input: &[f32]) -> Vec<f32> {
    let weight = model.tensors[&format!("{module}.weight")].values();
    let bias = model.tensors.get(&format!("{module}.bias")).map(Tensor::values);
    let product = |row: &[f32]| row.iter().zip(input).map(|(weight, value)| weight * value).sum::<f32>();
    weight
        .chunks(HIDDEN)
        .enumerate()
        .map(|(at, row)| product(row) + bias.as_ref().map_or(0.0, |bias| bias[at]))
        .collect()
}

#[test]
fn scores_are_the_heads_layers_over_the_embeddings() {
    let states = outputs(&prepared(&with_head("Model")), "source").values();
    for ending in &ENDINGS[..3] {
        let model = with_head(ending);
        let scores = |state: &[f32]| match *ending {
            "ForRewardModel" => {
                let inner: Vec<_> = linear(&model, "score.0", state).into_iter().map(|value| value.max(0.0)).collect();
                linear(&model, "score.2", &inner)
            }
            _ => linear(&model, "score", state),
        };
        let found = outputs(&prepared(&model), "source");
        let expected = Tensor::new(found.dtype, &found.shape, states.chunks(HIDDEN).flat_map(scores));
        assert!(largest_difference(&expected, &found) < 1e-4, "{ending}");
    }
}

#[test]
fn every_head_stays_exact_while_its_body_is_calibrated_and_verified() {
    for ending in ENDINGS {
        let source = with_head(ending);
        let work = prepared(&source);
        let report = work.convert("source out --scheme mxfp4 --calibration ids.jsonl");
        assert!(statuses(&report).starts_with("loads"), "{ending}");
        let out = work.load("out");
        for (name, tensor) in source.tensors.iter().filter(|(name, _)| name.starts_with("score.")) {
            assert!(out.tensors[name] == *tensor && out.ignored().contains(&name.rsplit_once('.').unwrap().0));
        }
        // vLLM builds this one with an empty name.
        assert_eq!(out.ignored().contains(&"re:^$"), ending == "ForRewardModel");

        work.convert("source plain --scheme mxfp4");
        work.run("reference source --text ids.jsonl --out saved.safetensors").succeeds();
        let kl = |sides: &str| work.verify(&format!("{sides} --text ids.jsonl"))["mean_kl"].as_f64().unwrap();
        let calibrated = kl("source out");
        assert!(0.0 < calibrated && calibrated < kl("source plain"), "{ending}");
        assert!((kl("saved.safetensors out") / calibrated - 1.0).abs() < 1e-3, "{ending}");
    }
}

#[test]
fn the_divergence_is_half_a_scores_squared_error_and_about_an_embeddings_cosine_distance() {
    let squared_error = |left: &[f32], right: &[f32]| 0.5 * (left[0] - right[0]).powi(2);
    let dot = |left: &[f32], right: &[f32]| left.iter().zip(right).map(|(left, right)| left * right).sum::<f32>();
    let cosine = |left: &[f32], right: &[f32]| 1.0 - dot(left, right) / (dot(left, left) * dot(right, right)).sqrt();
    type Divergence<'a> = &'a dyn Fn(&[f32], &[f32]) -> f32;
    let cases: [(_, Divergence, _); 2] = [("ForRewardModel", &squared_error, 0.01), ("Model", &cosine, 0.1)];
    for (ending, distance, tolerance) in cases {
        let work = prepared(&with_head(ending));
        work.write_ids("ids.jsonl", &[100]);
        work.convert("source out --scheme mxfp4");
        let [source, out] = ["source", "out"].map(|folder| outputs(&work, folder));
        let width = source.shape[1];
        let total: f32 = source
            .values()
            .chunks(width)
            .zip(out.values().chunks(width))
            .map(|(left, right)| distance(left, right))
            .sum();
        let found = work.verify("source out --text ids.jsonl --activations=false")["mean_kl"].as_f64().unwrap() as f32;
        assert!((found / (total / 100.0) - 1.0).abs() < tolerance, "{ending}: {found} against {total}");
    }
}

#[test]
fn the_prefix_of_the_body_makes_no_difference() {
    for ending in ENDINGS {
        let mut bare = with_head(ending);
        bare.rename("model.", "");
        let [prefixed, bare] =
            [with_head(ending), bare].map(|model| Work::with(&model).converted("--scheme fp8-block"));
        assert!(prefixed == bare, "{ending}");
        assert_eq!(bare.tensors.contains_key("norm.weight"), ending == "Model");
    }
}

#[test]
fn a_damaged_head_fails_verification() {
    let mut model = with_head("ForRewardModel");
    let work = prepared(&model);
    model.tensor("score.2.bias").map(|_, value| value + 1.0);
    model.save(&work.path("shifted"));
    let run = work.run("verify source shifted --text ids.jsonl");
    assert!(run.code == Some(1) && run.stdout.contains("score.2.bias"), "{run:?}");
}
