//! Choosing a device, and saying why a GPU is not used.

use super::{emulated, has_real_gpu, set};
use crate::support::{Model, Work};

const LOGITS: &str = "logits source --text ids.jsonl --out l.safetensors --json";

fn with_setting(setting: &'static str, value: u64) -> Work {
    let mut work = emulated(Work::with(&Model::lively("llama")));
    set(&mut work, setting, value);
    work.write_ids("ids.jsonl", &[3]);
    work
}

#[test]
fn an_unfit_gpu_is_passed_over_or_refused_with_the_remedy() {
    for (setting, value, flags, words) in [
        ("EMULATED_TF32", 1, "", "self-test"),
        ("EMULATED_CAPABILITY", 7, "", "8.0 or later"),
        ("EMULATED_MEMORY", 900, "", "900 MiB free"),
        ("EMULATED_MEMORY", 9000, "--device-memory 1GiB", "--device-memory"),
        ("EMULATED_DRIVER", 11_080, "", "the driver is for CUDA 11.8"),
        // The library is newer than the kernel module.
        ("EMULATED_INIT_STATUS", 803, "", "restart the machine"),
        // No driver has these codes yet.
        ("EMULATED_INIT_STATUS", 1000, "", "status 1000"),
        ("EMULATED_LAUNCH_STATUS", 777, "", "status 777"),
        ("EMULATED_LAUNCH_STATUS", 1000, "", "status 1000"),
    ] {
        let work = with_setting(setting, value);
        let report = work.run(&format!("{LOGITS} {flags}")).json();
        assert!(
            report["device"]["name"] == "cpu"
                && report["warnings"][0].as_str().is_some_and(|text| text.contains(words)),
            "{report}"
        );
        work.run(&format!("{LOGITS} {flags} --device cuda")).fails_with(&[words]);
        let verdict = if words == "self-test" { 1 } else { 2 };
        assert_eq!(work.run(&format!("doctor {flags} --device cuda")).code, Some(verdict));
    }
    emulated(Work::new()).run("doctor --device cuda:3").fails_with(&["no GPU 3"]);
}

#[test]
fn a_driver_without_a_gpu_gets_no_warning() {
    const NO_DEVICE: u64 = 100;
    let report = with_setting("EMULATED_INIT_STATUS", NO_DEVICE).run(LOGITS).json();
    assert!(report["device"]["name"] == "cpu" && report["warnings"].as_array().unwrap().is_empty(), "{report}");
}

#[test]
fn without_a_gpu_the_cpu_serves_and_cuda_is_refused() {
    if has_real_gpu() {
        return eprintln!("skipped: this machine has a GPU");
    }
    let work = Work::with(&Model::lively("llama"));
    assert_eq!(work.run("doctor --json").json()["device"]["name"], "cpu");
    work.run("doctor --device cuda").fails_with(&["--device cuda", "driver"]);
    work.run("doctor --bench gpt-5").fails_with(&["qwen3-30b-a3b"]);
    work.refuses("--scheme mxfp4 --device cuda", &["driver"]);
}
