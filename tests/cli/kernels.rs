//! What each server does after loading, on each GPU: the verdict, the flags, the rounding of inputs and the bytes held.

use serde_json::{Value, json};

use crate::support::{Model, Work, count, edit_json};

const GPUS: [&str; 5] = ["a100", "l40s", "h100", "b200", "mi300x"];

fn setup(work: &Work, flags: &str) -> Value {
    let run = work.run(&format!("capacity out --json --context 64 {flags}"));
    let report: Value = serde_json::from_str(&run.stdout).unwrap_or_else(|_| panic!("{run:?}"));
    assert_eq!(run.code, Some(i32::from(report["fits"] == false)));
    report["setup"].clone()
}

/// `fails`, `unknown` or `decoded`, or else the kernel and the bits of its inputs. Any backend that the command names follows.
fn cell(setup: &Value, of_experts: bool) -> String {
    let entry = setup["kernels"].as_array().unwrap().iter().find(|kernel| kernel["experts"] == of_experts).unwrap();
    let Some(kernel) = entry["kernel"].as_str() else {
        let is_known = entry["evidence"] != "unknown";
        assert_eq!(setup["status"], if is_known { "refused" } else { "unverified" });
        return if is_known { "fails" } else { "unknown" }.to_owned();
    };
    let bits = match entry["inputs"].as_str() {
        None => 16,
        Some("MXFP4") => 4,
        Some(_) => 8,
    };
    let mut cell = if entry["decoded"] == true { "decoded".to_owned() } else { format!("{kernel} A{bits}") };
    let flag = if of_experts { "--moe" } else { "--linear" };
    let mut words = setup["command"].as_str().unwrap_or_default().split(' ').skip_while(|word| !word.starts_with(flag));
    if let Some(backend) = words.nth(1) {
        cell += &format!(" +{backend}");
    }
    if bits == 4 || cell.contains(['+']) || cell == "decoded" {
        assert_ne!(setup["status"], "loads", "{cell}");
    }
    cell
}

/// The shapes are multiples of every kernel's tiles, so nothing is padded.
fn mixture(family: &str) -> Model {
    if family == "qwen3_moe" { Model::moe(4, 256) } else { Model::of(family) }
}

#[track_caller]
fn assert_row(work: &Work, flags: &str, of_experts: bool, expected: &str) {
    let cells = GPUS.map(|gpu| cell(&setup(work, &format!("--gpu {gpu} {flags}")), of_experts));
    assert_eq!(cells.join(", "), expected);
}

fn converted(model: &Model, flags: &str) -> Work {
    let work = Work::with(model);
    work.convert(&format!("source out {flags}"));
    work
}

/// As other tools and earlier releases declare MXFP4.
fn remove_declared_inputs(work: &Work) {
    edit_json(work.path("out/config.json"), |config| {
        let groups = config["quantization_config"]["config_groups"].as_object_mut().unwrap();
        groups.values_mut().for_each(|group| group["input_activations"] = Value::Null);
    });
}

#[test]
fn vllms_kernels_for_linear_layers() {
    for (family, scheme, expected) in [
        ("qwen3", "fp8-block", "Marlin A16, Marlin A16, DeepGEMM A8, DeepGEMM A8, Triton A8"),
        ("llama", "fp8-block", "Humming A16, Marlin A16, DeepGEMM A8, DeepGEMM A8, Triton A8"),
        ("qwen3", "fp8-channel", "Humming A16, CUTLASS A8, CUTLASS A8, CUTLASS A8, PyTorch A8"),
        ("qwen3", "mxfp4", "Marlin A16, Marlin A16, Humming A8, Marlin A16 +marlin, emulation A4"),
    ] {
        assert_row(&converted(&Model::of(family), &format!("--scheme {scheme}")), "--tp 1", false, expected);
    }
}

#[test]
fn vllms_kernels_for_experts() {
    for (family, scheme, ranks, expected) in [
        ("qwen3_moe", "fp8-block", "--tp 1", "Marlin A16, Triton A8, Triton A8, TensorRT-LLM A8, Triton A8"),
        ("qwen3_moe", "fp8-block", "--ep 2", "Marlin A16, Triton A8, FlashInfer A8, TensorRT-LLM A8, Triton A8"),
        ("qwen3_moe", "fp8-block", "--tp 4", "Marlin A16 +marlin, Triton A8, Triton A8, Triton A8, Triton A8"),
        ("qwen3_moe", "fp8-channel", "--tp 1", "Marlin A16, Triton A8, CUTLASS A8, CUTLASS A8, Triton A8"),
        ("qwen3_moe", "mxfp4", "--tp 4", "Marlin A16, Marlin A16, Humming A8, TensorRT-LLM A8, emulation A4"),
        ("gpt_oss", "mxfp4", "--tp 1", "Marlin A16, Marlin A16, Triton A16, TensorRT-LLM A16, Triton A16"),
    ] {
        assert_row(&converted(&mixture(family), &format!("--scheme {scheme}")), ranks, true, expected);
    }
}

#[test]
fn experts_without_declared_inputs_get_four_bits_and_a_rule_on_slices_in_vllm() {
    let work = converted(&mixture("qwen3_moe"), "--scheme mxfp4");
    remove_declared_inputs(&work);
    assert_row(&work, "--tp 2", true, "Marlin A16, Marlin A16, Marlin A16, CUTLASS A4, fails");
    let sliced = setup(&work, "--gpu b200 --tp 4");
    assert!(sliced["status"] == "refused" && sliced["reason"].as_str().unwrap().contains("multiple of 128, not 64"));
    assert_eq!(setup(&work, "--gpu b200 --ep 4")["fits"], true);
    assert_eq!(work.run("check out --edited config.json --gpu b200 --tp 4").code, Some(1));
    work.run("check out --edited config.json --gpu h100 --tp 4").succeeds();
}

#[test]
fn sglangs_kernels_for_linear_layers() {
    for (family, scheme, expected) in [
        ("qwen3", "fp8-block", "Marlin A16, Triton A8, DeepGEMM A8, DeepGEMM A8, Triton A8"),
        ("llama", "fp8-block", "fails, Triton A8, DeepGEMM A8, DeepGEMM A8, Triton A8"),
        ("qwen3", "fp8-channel", "Marlin A16, CUTLASS A8, CUTLASS A8, CUTLASS A8, PyTorch A8"),
        ("qwen3", "mxfp4", "Marlin A16, Marlin A16, Marlin A16, Marlin A16, fails"),
    ] {
        assert_row(
            &converted(&Model::of(family), &format!("--scheme {scheme}")),
            "--engine sglang --tp 1",
            false,
            expected,
        );
    }
}

#[test]
fn sglangs_kernels_for_experts() {
    let flagged = "Marlin A16 +marlin, TensorRT-LLM A8 +flashinfer_mxfp4";
    for (family, flags, expected) in [
        ("qwen3_moe", "fp8-block", "fails, Triton A8, Triton A8, TensorRT-LLM A8, Triton A8"),
        ("qwen3_moe", "fp8-channel", "fails, Triton A8, Triton A8, Triton A8, Triton A8"),
        (
            "deepseek_v3",
            "mxfp4 --keep-role attention --keep-role mlp --keep-role shared-experts",
            &format!("decoded, decoded, {flagged}, decoded"),
        ),
        ("qwen3_moe", "mxfp4-fp8 --engine sglang", &format!("fails, fails, {flagged}, unknown")),
        ("granitemoe", "mxfp4", "Marlin A16, Marlin A16, Marlin A16, Marlin A16, fails"),
        ("gpt_oss", "mxfp4", "decoded, decoded, Marlin A16, TensorRT-LLM A8, fails"),
    ] {
        assert_row(
            &converted(&mixture(family), &format!("--scheme {flags}")),
            "--engine sglang --tp 1",
            true,
            expected,
        );
    }
}

/// Decoded experts are two bytes a value. Marlin keeps two bytes for each row of an FP8 block, in place of four a block.
#[test]
fn a_rank_holds_what_is_on_disk_apart_from_decoding_row_scales_and_padding() {
    let held = |work: &Work, flags: &str| {
        let setup = setup(work, flags);
        [count(&setup["rank_weight_bytes"]), count(&setup["rank_widened_bytes"])]
    };
    let on_disk = |work: &Work| work.load("out").tensors.values().map(|tensor| tensor.data.len() as u64).sum::<u64>();
    let values_in = |work: &Work, part: &str| {
        let tensors = work.load("source").tensors.into_iter();
        tensors.filter(|(name, _)| name.contains(part)).map(|(_, tensor)| tensor.values().len() as u64).sum::<u64>()
    };

    for scheme in ["fp8-block", "fp8-channel", "mxfp4"] {
        let work = converted(&mixture("qwen3_moe"), &format!("--scheme {scheme}"));
        let blocks = values_in(&work, "_proj") / (128 * 128);
        let of_experts = values_in(&work, ".experts.") / (128 * 128);
        for gpu in GPUS {
            let with_row_scales = match (scheme, gpu) {
                ("fp8-block", "a100") => blocks,
                ("fp8-block", "l40s") => blocks - of_experts,
                _ => 0,
            };
            assert_eq!(
                held(&work, &format!("--gpu {gpu} --tp 1")),
                [on_disk(&work), with_row_scales * (2 * 128 - 4)],
                "{scheme} {gpu}"
            );
        }
        if scheme == "mxfp4" {
            // A slice of 64 is padded to 128, except by Humming.
            let [padded, plain] = ["b200", "h100"].map(|gpu| held(&work, &format!("--gpu {gpu} --tp 4"))[0]);
            assert_eq!(padded - plain, values_in(&work, ".experts.") / 4 * 17 / 32);
        }
    }

    let work = converted(&Model::of("deepseek_v3"), "--scheme mxfp4");
    let [decoded, packed] =
        ["a100", "h200"].map(|gpu| held(&work, &format!("--engine sglang --gpu {gpu} --tp 1")).iter().sum::<u64>());
    let values = values_in(&work, ".experts.");
    assert_eq!(decoded - packed, 2 * values - values * 17 / 32);
}

#[test]
fn sparse_attention_needs_hopper_and_its_fp8_entry_follows_the_gpu() {
    let work = converted(&Model::of("deepseek_v32"), "--scheme bf16");
    for engine in ["vllm", "sglang"] {
        let fits = GPUS.map(|gpu| setup(&work, &format!("--engine {engine} --gpu {gpu} --tp 1"))["fits"] == true);
        assert_eq!(fits, [false, false, true, true, true]);
    }
    let command = setup(&work, "--engine sglang --gpu b200 --tp 1")["command"].to_string();
    assert!(command.contains("--kv-cache-dtype bfloat16"));

    let published = json!({
        "model_type": "deepseek_v32", "hidden_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2,
        "n_routed_experts": 8, "intermediate_size": 256, "moe_intermediate_size": 128, "vocab_size": 128,
        "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1,
    });
    work.write("config.json", published.to_string());
    let entry = |gpu| {
        work.run(&format!("capacity config.json --json --gpu {gpu}")).json()["caches"][0]["bytes_per_token"][1].clone()
    };
    assert_eq!(["h100", "rtx5090", "b200", "mi300x"].map(entry), [656, 656, 576, 576]);
}

#[test]
fn convert_and_check_hold_to_the_gpu_and_otherwise_list_every_generation() {
    let work = Work::with(&mixture("qwen3_moe"));
    work.refuses("--scheme fp8-block --engine sglang --gpu a10g", &["on A100", "before SM89"]);
    work.refuses("--scheme fp8-block --gpu h1000", &["MI355X"]);

    let run = work.run("convert source out --scheme mxfp4-fp8 --engine sglang").succeeds();
    assert!(run.stdout.contains("--model-path out --moe-runner-backend marlin\n"), "{}", run.stdout);
    assert!(run.stdout.contains("on A100, L40S: does not load") && run.stdout.contains("on H100, RTX 5090: the same"));
    let codes = ["h200", "b200", "l4"].map(|gpu| work.run(&format!("check out --gpu {gpu}")).code);
    assert_eq!(codes, [Some(0), Some(0), Some(1)]);

    work.write("recipe.toml", "scheme = 'mxfp4'\ngpu = 'B200'");
    let report = work.convert("source blackwell --recipe recipe.toml");
    assert_eq!(report["engines"][0]["command"], "vllm serve blackwell --linear-backend marlin");
    assert_eq!(work.run("check blackwell --json").json()["engines"][0]["generation"], "blackwell");

    work.write("old.toml", "memory = '16GiB'\ncapability = 7.5");
    assert_eq!(work.convert("source turing --scheme mxfp4 --gpu old.toml")["engines"][0]["status"], "unverified");
}

#[test]
fn verify_rounds_inputs_as_the_engine_does_on_the_gpu() {
    let work = converted(&Model::lively("qwen3"), "--scheme mxfp4");
    work.write_ids("ids.jsonl", &[48, 48]);
    let kl = |flags: &str| work.verify(&format!("source out --text ids.jsonl {flags}"))["mean_kl"].as_f64().unwrap();
    let weights_alone = kl("--activations=false");
    assert_eq!([kl("--gpu a100"), kl("--gpu b200"), kl("--engine sglang")], [weights_alone; 3]);
    assert!(kl("") == kl("--gpu h100") && kl("") != weights_alone && kl("--gpu mi300x") > 1.3 * kl(""));
    assert_eq!(
        work.verify("source out --text ids.jsonl --gpu b200")["served_as"],
        "vllm on B200, with --linear-backend marlin"
    );
    work.run("verify source out --text ids.jsonl --engine sglang --gpu mi300x").fails_with(&["needs CUDA"]);
}
