//! vLLM's rank files. `tests/conformance/engines` holds every tensor of them against vLLM's ordinary loader.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Model, Work, edit_json, read_tensors, statuses};

fn shard(work: &Work, flags: &str) -> Value {
    work.run(&format!("repack out ranks --json --overwrite --layout vllm-sharded {flags}")).json()
}

#[test]
fn every_mixture_converts_back_bit_for_bit() {
    let families = ["qwen3_moe", "qwen3_next", "mixtral", "granitemoe", "deepseek_v32", "gpt_oss"].map(Model::of);
    let with_drafts = ["deepseek_v3", "qwen3_5_moe"].map(|family| Model::of(family).with_mtp());
    for model in families.into_iter().chain(with_drafts).chain(["qwen3_vl_moe", "minimax_m2", "gemma4"].map(Model::of))
    {
        let work = Work::with(&model);
        let is_always_stacked = model.config["model_type"] == "gpt_oss";
        let mut round_trips = 0;
        for scheme in ["bf16", "fp8-block", "fp8-channel", "mxfp4"] {
            if is_always_stacked && scheme.starts_with("fp8") {
                continue;
            }
            let out = work.converted(&format!("--scheme {scheme}"));
            for ranks in ["--tp 1", "--tp 2", "--ep 2"] {
                if work.run(&format!("check out {ranks}")).code != Some(0) {
                    continue;
                }
                shard(&work, &format!("{ranks} --shard-size 400kB"));
                let is_stacked =
                    is_always_stacked || out.tensors.keys().any(|name| name.ends_with("experts.down_proj"));
                let layout = if is_stacked { "stacked" } else { "per-expert" };
                work.run(&format!("repack ranks back --overwrite --layout {layout}")).succeeds();
                let back = work.load("back");
                assert!(
                    back.tensors == out.tensors && back.config == out.config,
                    "{} {scheme} {ranks}",
                    model.config["model_type"]
                );
                round_trips += 1;
            }
        }
        assert!(round_trips >= 6, "{}", model.config["model_type"]);
    }
}

#[test]
fn a_rank_has_its_slices_fused_under_vllms_names() {
    let work = Work::with(&Model::moe(4, 128));
    let out = work.converted("--scheme fp8-block").tensors;
    let report = shard(&work, "--tp 2");
    assert_eq!(
        report["engines"][0]["command"],
        "vllm serve ranks --tensor-parallel-size 2 --load-format sharded_state"
    );
    assert_eq!(statuses(&report), "caveat refused refused");
    let rank = read_tensors(work.path("ranks/model-rank-1-part-0.safetensors"));

    let second_half = |name: &str| {
        let data = &out[&format!("model.layers.0.{name}.weight")].data;
        data[data.len() / 2..].to_vec()
    };
    let fused = ["q", "k", "v"].map(|part| second_half(&format!("self_attn.{part}_proj"))).concat();
    assert!(rank["model.layers.0.self_attn.qkv_proj.weight"].data == fused);
    let stack =
        (0..4).flat_map(|expert| ["gate", "up"].map(|part| second_half(&format!("mlp.experts.{expert}.{part}_proj"))));
    assert!(rank["model.layers.0.mlp.experts.routed_experts.w13_weight"].data == Vec::from_iter(stack).concat());

    // A slice of 64 cuts the blocks, so each scale stands for two by two of 64.
    let scales = out["model.layers.0.mlp.experts.0.down_proj.weight_scale_inv"].values();
    let finer = rank["model.layers.0.mlp.experts.routed_experts.w2_weight_scale_inv"].values();
    assert_eq!(finer[..4], [scales[0], scales[0], scales[1], scales[1]]);
    assert_eq!(rank["model.layers.0.self_attn.attn.k_scale"].values(), [-1.0]);
}

#[test]
fn the_files_hold_only_for_their_own_ranks() {
    let work = Work::with(&Model::moe(4, 256));
    work.converted("--scheme mxfp4");
    shard(&work, "--ep 2");
    let codes = ["", "--ep 2", "--tp 1", "--tp 2", "--ep 4", "--engine sglang"]
        .map(|flags| work.run(&format!("check ranks {flags}")).code);
    assert_eq!(codes.map(Option::unwrap), [0, 0, 1, 1, 1, 1]);
    let setup = work.run("capacity ranks --json --gpu h100").json()["setup"].clone();
    assert!(setup["gpus"] == 2 && setup["ep"] == 2 && setup["command"].as_str().unwrap().contains("sharded_state"));

    for (command, word) in [
        ("repack out other --layout vllm-sharded --ep 2 --redundant 2", "no placement"),
        ("repack out other --layout vllm-sharded --ep 2 --tp 4", "over none"),
        ("repack out other --layout vllm-sharded --engine sglang", "only vLLM"),
        ("repack out other --layout vllm-sharded --tp 4 --gpu mi300x", "pad"),
        ("convert source other --scheme mxfp4 --layout vllm-sharded", "repack"),
    ] {
        work.run(command).fails_with(&[word]);
    }
    Model::of("llama").save(&work.path("dense"));
    work.run("repack dense other --layout vllm-sharded").fails_with(&["with experts"]);
}

#[test]
fn swapped_missing_and_misdescribed_files_are_named() {
    let work = Work::with(&Model::moe(4, 256));
    work.converted("--scheme mxfp4");
    let refused = |damage: &dyn Fn(), word: &str| {
        fs::remove_dir_all(work.path("ranks")).ok();
        shard(&work, "--tp 2");
        damage();
        work.run("repack ranks back --layout per-expert").fails_with(&[word]);
    };
    let [first, second] = [0, 1].map(|rank| work.path(&format!("ranks/model-rank-{rank}-part-0.safetensors")));
    let describe = |pointer: &str, value: Value| {
        edit_json(work.path("ranks/narrowcast-sharded.json"), |descriptor| {
            *descriptor.pointer_mut(pointer).unwrap() = value
        });
    };
    refused(&|| drop(fs::copy(&first, &second)), "another rank");
    refused(&|| fs::remove_file(&second).unwrap(), "is missing");
    refused(&|| describe("/version", json!(2)), "Upgrade");
    refused(&|| describe("/split/ranks", json!(0)), "out of range");
    refused(&|| describe("/tensors/0/parts/0/slicing/each", json!(1)), "does not place all");
    refused(&|| describe("/tensors/0/parts/0/shape/1", json!(8)), "otherwise");
}
