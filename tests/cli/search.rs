//! `search`: its predictions against real conversions, its budgets, and the files that it writes.

use std::fs;

use serde_json::Value;

use crate::support::{Model, Work, count, files_of, repository, statuses};

const SEARCH: &str = "search source --calibration ids.jsonl --out best.toml";

fn prepared(model: &Model) -> Work {
    let work = Work::with(model);
    work.write_ids("ids.jsonl", &[48; 8]);
    work
}

fn search(work: &Work, flags: &str) -> Value {
    work.run(&format!("{SEARCH} --json {flags}")).json()
}

fn size_in(work: &Work, scheme: &str) -> u64 {
    count(&work.run(&format!("capacity source --scheme {scheme} --json")).json()["weight_bytes"])
}

fn groups(report: &Value) -> &[Value] {
    report["groups"].as_array().unwrap()
}

fn kl_of_weights(work: &Work, flags: &str) -> f64 {
    work.convert(&format!("source out --overwrite {flags}"));
    work.verify("source out --text ids.jsonl --activations=false")["mean_kl"].as_f64().unwrap()
}

fn assert_near(found: &Value, expected: f64, share: f64) {
    let found = found.as_f64().unwrap();
    assert!((found - expected).abs() <= share * expected, "{found} is not near {expected}");
}

#[test]
fn a_recipe_has_its_predicted_size_and_divergence_and_is_served() {
    for family in ["llama", "qwen3_moe", "deepseek_v3", "qwen3_next", "gemma4_text"] {
        let work = prepared(&Model::lively_and_plain(family));
        let budget = size_in(&work, "mxfp4").midpoint(size_in(&work, "fp8-block"));
        let report = search(&work, &format!("--size {budget}"));
        assert!(statuses(&work.convert("source out --recipe best.toml")).starts_with("loads"), "{family}");
        let written: u64 = work.load("out").tensors.values().map(|tensor| tensor.data.len() as u64).sum();
        assert!(written == count(&report["weight_bytes"]) && written <= budget, "{family}: {written} of {budget}");
        let measured = kl_of_weights(&work, "--recipe best.toml");
        assert_near(&report["predicted_kl"], measured, 0.25);
        let shares = groups(&report).iter().map(|group| group["chosen"]["kl"].as_f64().unwrap());
        assert_near(&report["predicted_kl"], shares.sum(), 1e-9);
        assert!(measured < kl_of_weights(&work, "--scheme nvfp4"), "{family}");
    }
}

#[test]
fn a_groups_figure_is_what_a_conversion_of_it_alone_loses() {
    // With so few groups and such short text, each is measured on all of it.
    let work = Work::with(&Model::lively_and_plain("llama"));
    work.write_ids("ids.jsonl", &[64]);
    for group in groups(&search(&work, "--size 1GB --schemes mxfp4,bf16")) {
        work.write(
            "alone.toml",
            format!("[[rule]]\nroles = {}\nlayers = {}\nscheme = 'mxfp4'\n", group["roles"], group["layer"]),
        );
        assert_near(&group["schemes"][0]["kl_alone"], kl_of_weights(&work, "--recipe alone.toml"), 0.01);
    }
}

#[test]
fn the_bytes_go_to_the_matrix_that_matters() {
    let mut source = Model::lively_and_plain("llama");
    for (name, tensor) in &mut source.tensors {
        if (name.contains("o_proj") || name.contains("down_proj")) && !name.contains("layers.1.mlp") {
            tensor.map(|_, value| value / 64.0);
        }
    }
    let work = prepared(&source);
    let [rows, columns] = source.tensors["model.layers.1.mlp.down_proj.weight"].shape[..] else { panic!() };
    let room = (rows * columns * 6 / 10) as u64;
    let report = search(&work, &format!("--schemes mxfp4,fp8-channel --size {}", size_in(&work, "mxfp4") + room));
    let raised =
        groups(&report).iter().find(|group| group["chosen"]["scheme"] != "mxfp4" && group["roles"][0] == "mlp-down");
    assert_eq!(raised.unwrap()["layer"], 1);
}

#[test]
fn another_budget_takes_the_saved_measurements_and_other_text_does_not() {
    let work = prepared(&Model::lively_and_plain("llama"));
    let smallest = size_in(&work, "mxfp4");
    let first = search(&work, &format!("--size {}", smallest + smallest / 4));
    let second = search(&work, &format!("--size {}", smallest + smallest / 2));
    assert!(
        first["reused_measurements"] == false && second["reused_measurements"] == true && second["device"].is_null()
    );
    assert!(first["curve"] == second["curve"] && second["predicted_kl"].as_f64() < first["predicted_kl"].as_f64());
    assert_eq!(search(&work, "--size 1GB --sequences 4")["reused_measurements"], false);

    let saved = first["measurements"].as_str().unwrap();
    let before = files_of(work.path("."));
    work.run(&format!("{SEARCH} --size 1GB --sequences 2 --measurements {saved}")).fails_with(&["other tokens"]);
    work.run(&format!("{SEARCH} --size 1GB --measurements ids.jsonl")).fails_with(&["does not hold the measurements"]);
    assert!(files_of(work.path(".")) == before);
}

#[test]
fn version_1_measurements_still_serve() {
    let work = Work::with(&Model::lively_and_plain("llama"));
    work.write_ids("ids.jsonl", &[64]);
    work.write("saved.json", fs::read(repository("tests/fixtures/v1/sensitivity.json")).unwrap());
    let saved = search(&work, "--size 1GB --measurements saved.json");
    assert_eq!(saved["reused_measurements"], true);
    let fresh = search(&work, "--size 1GB");
    assert_near(&saved["curve"][0]["predicted_kl"], fresh["curve"][0]["predicted_kl"].as_f64().unwrap(), 0.01);
}

#[test]
fn a_budget_that_cannot_be_met_is_refused_before_anything_is_measured() {
    let work = prepared(&Model::lively_and_plain("llama"));
    let smallest = size_in(&work, "mxfp4");
    let before = work.names_in(".");
    work.run(&format!("{SEARCH} --schemes mxfp4,fp8-block --size {}", smallest - 1))
        .fails_with(&["cannot be met", &smallest.to_string()]);
    work.run(&format!("{SEARCH} --gpu h100 --requests 100000000")).fails_with(&["cannot be met", "--requests"]);
    work.run(&format!("{SEARCH} --size 1GB --context 100")).fails_with(&["Pass --gpu"]);
    work.run(&format!("{SEARCH} --size 1GB --measurements best.toml")).fails_with(&["one file"]);
    assert_eq!(work.names_in("."), before);
}

#[test]
fn what_fits_a_gpu_is_what_capacity_says_fits() {
    let work = prepared(&Model::lively_and_plain("llama"));
    let requests = |flags: &str| {
        let report = work.run(&format!("capacity source {flags} --gpu h100 --gpus 1 --context 1 --json")).json();
        report["setup"]["requests"].as_f64().unwrap()
    };
    let wanted = requests("--scheme mxfp4").midpoint(requests("--scheme bf16")) as u64;
    let report = search(&work, &format!("--gpu h100 --context 1 --requests {wanted}"));
    assert!((size_in(&work, "mxfp4") + 1..size_in(&work, "bf16")).contains(&count(&report["weight_bytes"])));
    assert!(requests("--recipe best.toml") >= wanted as f64);
}

#[test]
fn no_engine_is_proposed_a_mix_that_it_does_not_serve() {
    let work = prepared(&Model::lively_and_plain("qwen3_moe"));
    let [smallest, largest] = ["mxfp4", "bf16"].map(|scheme| size_in(&work, scheme));
    for (place, engine) in ["vllm", "sglang", "transformers"].into_iter().enumerate() {
        for quarters in 1..4 {
            let report =
                search(&work, &format!("--engine {engine} --size {}", smallest + (largest - smallest) * quarters / 4));

            let status = &work.convert("source out --recipe best.toml --dry-run")["engines"][place]["status"];
            assert!(status == "loads" || status == "caveat", "{engine} at {quarters} quarters: {status}");
            search(&work, &format!("--engine {engine} --size {}", report["curve"][0]["weight_bytes"]));
        }
    }
}

#[test]
fn what_is_kept_stays_unquantized_and_a_draft_layer_is_not_measured() {
    let work = prepared(&Model::lively_and_plain("deepseek_v3").with_mtp());
    let report = search(&work, &format!("--size {} --keep '*.0.mlp.down_proj'", size_in(&work, "fp8-block")));
    assert!(groups(&report).iter().all(|group| (group["layer"] == 2) == (group["tokens"] == 0) || group["layer"] == 0));
    let out = work.converted("--recipe best.toml");
    assert!(!out.is_quantized("model.layers.0.mlp.down_proj") && out.is_quantized("model.layers.2.self_attn.o_proj"));
}

#[test]
fn a_recipe_that_was_edited_is_not_replaced() {
    let work = prepared(&Model::lively_and_plain("llama"));
    search(&work, "--size 1GB");
    work.script("echo '# Mine.' >> best.toml").succeeds();
    work.run(&format!("{SEARCH} --size 1GB")).fails_with(&["best.toml", "--overwrite"]);
    search(&work, "--size 1GB --overwrite");
}

#[test]
fn the_figures_do_not_depend_on_memory_or_threads() {
    let work = prepared(&Model::lively_and_plain("qwen3_moe"));
    let least = work.least_memory(&format!("{SEARCH} --size 1GB --threads 1"));
    let roomy = search(&work, "--size 1GB --measurements roomy.json");
    let tight = search(&work, &format!("--size 1GB --measurements tight.json --threads 1 --memory {least}MiB"));
    for (found, expected) in groups(&tight).iter().zip(groups(&roomy)) {
        // Other batches sum in another order.
        assert_near(&found["schemes"][0]["kl"], expected["schemes"][0]["kl"].as_f64().unwrap(), 1e-4);
    }
}

#[test]
fn the_page_has_every_group_and_a_name_stays_text() {
    let work = prepared(&Model::lively_and_plain("llama"));
    let name = "<b>\nscheme = 1";
    fs::rename(work.path("source"), work.path(name)).unwrap();
    work.run(&format!("search '{name}' --calibration ids.jsonl --size 1GB --out best.toml --html page.html"))
        .succeeds();
    let page = fs::read_to_string(work.path("page.html")).unwrap();
    assert!(
        page.contains("<svg") && page.contains("mlp-down") && page.contains("&lt;b&gt;") && !page.contains("<b>\n")
    );
    narrowcast::read_recipe(work.path("best.toml")).unwrap();
}
