//! The GPU path of the real binary, on libraries that run the kernels' own source on the host.

use std::path::PathBuf;
use std::sync::LazyLock;

use serde_json::json;

use crate::support::faults::compile;
use crate::support::{
    Model, Tensor, Work, count, files_of, forward_cases, forward_fixture, largest_difference, read_tensors,
};

static EMULATOR: LazyLock<PathBuf> = LazyLock::new(|| {
    let flags = ["-O3", "-ffp-contract=off", "-fno-strict-aliasing", "-lm"];
    let folder = compile("crates/cuda/emulator/emulator.c", "emulator/libcuda.so", &flags).parent().unwrap().to_owned();
    for library in ["libcublas.so", "libcusolver.so"] {
        // An earlier run's link serves.
        std::os::unix::fs::symlink("libcuda.so", folder.join(library)).ok();
    }
    folder
});

fn emulated(mut work: Work) -> Work {
    work.environment.push(("LD_LIBRARY_PATH", EMULATOR.display().to_string()));
    work
}

#[test]
fn doctor_holds_every_operation_and_whole_jobs_against_the_cpu() {
    let run = emulated(Work::new()).run("doctor --device cuda --json --bench smollm2-135m --sequences 1 --length 8");
    assert_eq!(run.code, Some(0), "{run:#?}");
    let report = run.json();
    assert!(report["checks"].as_array().unwrap().len() > 35 && report["gpus"][0]["name"] == "Emulated GPU");
    assert!(report["bench"]["seconds"].as_f64().unwrap() > 0.0);
}

#[test]
fn every_family_gives_transformers_logits() {
    for case in forward_cases() {
        let work = emulated(Work::with(&Model::lively(&case)));
        let expected = read_tensors(forward_fixture(&case));
        work.write("ids.jsonl", json!({"input_ids": expected["input_ids.0"].ids()}).to_string());
        let found = work.logits("source --text ids.jsonl --device cuda");
        assert!(largest_difference(&found["logits.0"], &expected["logits.0"]) < 2e-4, "{case}");
    }
}

/// With one MLP so wide that its planned Hessians take more than the least that any run gets of a GPU. Only then can a
/// bound leave no room for a few tokens' activations.
fn wide_deepseek() -> Model {
    const WIDTH: usize = 3328;
    let mut model = Model::lively("deepseek_v3");
    model.config["intermediate_size"] = WIDTH.into();
    for (part, shape) in [("gate", [WIDTH, 256]), ("up", [WIDTH, 256]), ("down", [256, WIDTH])] {
        let name = format!("model.layers.0.mlp.{part}_proj.weight");
        *model.tensor(&name) = Tensor::noise(&name, &shape, 0.0, 0.03);
    }
    model
}

#[test]
fn activations_that_do_not_fit_the_gpu_wait_on_disk_and_change_no_byte() {
    let work = emulated(Work::with(&wide_deepseek()));
    work.write_ids("data.jsonl", &[40; 4]);
    // Keeping the wide MLP spares the emulator its Hessian.
    let flags = "--scheme mxfp4-fp8 --calibration data.jsonl --kv-scales --keep model.layers.0.mlp --device cuda";
    assert_eq!(work.convert(&format!("source out {flags}"))["scratch_bytes"], 0);

    let tight = |mebibytes: &u64| format!("source tight {flags} --scratch spill --device-memory {mebibytes}MiB");
    let is_refused = |mebibytes: &u64| work.run(&format!("convert {} --dry-run", tight(mebibytes))).code == Some(2);
    let bounds = Vec::from_iter(1900..2100);
    let least = bounds[bounds.partition_point(is_refused)];
    work.run(&format!("convert {}", tight(&(least - 1)))).fails_with(&["for activations", "--device-memory"]);
    assert!(!work.path("spill").exists());

    let report = work.convert(&tight(&least));
    // The scratch folder holds at least both models' residual streams, in f32. The first spill makes it.
    assert!(count(&report["scratch_bytes"]) >= 2 * count(&report["calibration"]["tokens"]) * 256 * 4);
    assert!(work.path("spill").is_dir() && files_of(work.path("spill")).is_empty());
    assert!(files_of(work.path("out")) == files_of(work.path("tight")));
}

#[test]
fn a_calibration_verifies_and_no_bound_changes_its_bytes() {
    let work = emulated(Work::with(&Model::lively("deepseek_v3")));
    work.write_ids("data.jsonl", &[40; 4]);
    let flags = "--scheme mxfp4-fp8 --calibration data.jsonl --kv-scales";
    assert!(work.convert(&format!("source out {flags}"))["device"]["name"].as_str().unwrap().starts_with("cuda:0"));
    work.convert(&format!("source tight {flags} --device cuda --device-memory 2GiB --threads 1"));
    assert!(files_of(work.path("out")) == files_of(work.path("tight")));
    assert_eq!(work.verify("source out --text data.jsonl --activations --device cuda")["passed"], true);
}

#[test]
fn an_unfit_gpu_is_passed_over_or_refused_with_the_remedy() {
    let command = "logits source --text ids.jsonl --out l.safetensors --json";
    for (setting, flags, words) in [
        (("EMULATED_TF32", "1"), "", "self-test"),
        (("EMULATED_CAPABILITY", "7"), "", "8.0 or later"),
        (("EMULATED_MEMORY", "900"), "", "900 MiB free"),
        (("EMULATED_MEMORY", "9000"), "--device-memory 1GiB", "--device-memory"),
    ] {
        let mut work = emulated(Work::with(&Model::lively("llama")));
        work.environment.push((setting.0, setting.1.into()));
        work.write_ids("ids.jsonl", &[3]);
        let report = work.run(&format!("{command} {flags}")).json();
        assert!(
            report["device"]["name"] == "cpu" && report["warnings"][0].as_str().unwrap().contains(words),
            "{report}"
        );
        work.run(&format!("{command} {flags} --device cuda")).fails_with(&[words]);
        let verdict = if words == "self-test" { 1 } else { 2 };
        assert_eq!(work.run(&format!("doctor {flags} --device cuda")).code, Some(verdict));
    }
    emulated(Work::new()).run("doctor --device cuda:3").fails_with(&["no GPU 3"]);
}

#[test]
fn without_a_gpu_the_cpu_serves_and_cuda_is_refused() {
    let work = Work::with(&Model::lively("llama"));
    assert_eq!(work.run("doctor --json").json()["device"]["name"], "cpu");
    work.run("doctor --device cuda").fails_with(&["--device cuda", "driver"]);
    work.run("doctor --bench gpt-5").fails_with(&["qwen3-30b-a3b"]);
    work.refuses("--scheme mxfp4 --device cuda", &["driver"]);
}
