//! Activations on the device, in pinned memory and on disk, and the waits that keep their moves in order.

use std::fs;

use serde_json::Value;

use super::{counts, emulated, has_real_gpu, on_gpu, set};
use crate::support::{Model, Work, count, files_of};

const FLAGS: &str = "--scheme mxfp4-fp8 --calibration data.jsonl --sequences 12 --kv-scales --device cuda";
const MIB: u64 = 1 << 20;
/// All streams lazy, each of the three eager in turn, and three random interleavings.
const SEEDS: [u64; 7] = [0, 1, 3, 9, 26, 26 + 27, 5 + 54];
const RANDOM_SEEDS: &[u64] = SEEDS.split_at(4).1;

/// A calibration whose activations are all on the device is in `resident`.
fn prepared(choose_device: fn(Work) -> Work) -> Work {
    let work = choose_device(Work::with(&Model::lively("deepseek_v3")));
    work.write_ids("data.jsonl", &[100; 13]);
    let report = work.convert(&format!("source resident {FLAGS}"));
    assert_eq!(tiers(&report).map(|bytes| bytes > 0), [true, false, false]);
    work
}

/// The bytes of activations on the device, on the host and on disk.
fn tiers(report: &Value) -> [u64; 3] {
    let memory = &report["calibration_memory"];
    [&memory["activations_on_device"], &memory["activations_on_host"], &report["scratch_bytes"]].map(count)
}

/// Flags under which the device and the host have room for about so many KiB of activations.
fn limits(work: &Work, [on_device, on_host]: [u64; 2]) -> String {
    const KIB: u64 = 1024;
    let plan = |flags: &str| work.run(&format!("convert source planned {FLAGS} {flags} --dry-run --json"));
    let mut refused = 1024 * MIB;
    let mut least = 2048 * MIB;
    while least - refused > 32 * KIB {
        let middle = refused.midpoint(least);
        *(if plan(&format!("--device-memory {middle}")).code == Some(0) { &mut least } else { &mut refused }) = middle;
    }
    plan(&format!("--device-memory {refused}")).fails_with(&["--device-memory"]);
    let device_memory = format!("--device-memory {}", least + on_device * KIB);
    let ample = plan(&device_memory).json();
    let least_on_host = count(&ample["memory_bytes"]) - tiers(&ample)[1];
    format!("{device_memory} --memory {} --scratch spill", least_on_host + on_host * KIB)
}

#[test]
fn every_tier_and_every_order_of_the_streams_give_the_same_bytes() {
    let mut work = prepared(on_gpu);
    // A stream takes 1,200 KiB, so the first limits leave part of one in each place, and the second some of them in each.
    for (room, seeds) in [([300, 500], RANDOM_SEEDS), ([600, 3000], &SEEDS[..])] {
        let limits = limits(&work, room);
        for seed in if has_real_gpu() { &seeds[..1] } else { seeds } {
            set(&mut work, "EMULATED_SEED", seed);
            let report = work.convert(&format!("source out {FLAGS} {limits}"));
            assert!(tiers(&report).iter().all(|&bytes| bytes > 0), "{report}");
            assert!(work.path("spill").is_dir() && files_of(work.path("spill")).is_empty());
            assert!(files_of(work.path("out")) == files_of(work.path("resident")), "{room:?} with seed {seed}");
            fs::remove_dir_all(work.path("out")).unwrap();
        }
    }
}

#[test]
fn no_wait_can_be_lost_unnoticed() {
    let mut work = prepared(emulated);
    let command = format!("convert source out {FLAGS} {}", limits(&work, [600, 3000]));
    let is_sound = |work: &Work| {
        let is_sound =
            work.run(&command).code == Some(0) && files_of(work.path("out")) == files_of(work.path("resident"));
        fs::remove_dir_all(work.path("out")).ok();
        is_sound
    };
    assert!(is_sound(&work));
    // The emulator numbers a wait by who waits for which stream: 1 computes, 2 is inbound and 3 outbound.
    let kinds: Vec<u64> = counts(&work)["wait_kinds"].as_array().unwrap().iter().map(count).collect();
    assert_eq!(kinds, [12, 13, 21, 23, 31, 71, 81, 90]);
    for kind in kinds {
        set(&mut work, "EMULATED_LOST_WAIT", kind);
        let is_noticed = SEEDS.iter().any(|seed| {
            set(&mut work, "EMULATED_SEED", seed);
            !is_sound(&work)
        });
        assert!(is_noticed, "wait {kind}");
    }
}

#[test]
fn a_dry_run_plans_for_a_gpu_that_is_not_there() {
    const GB: u64 = 1_000_000_000;
    let work = Work::with(&Model::lively("llama"));
    let plan = |flags: &str| {
        let report = work.run(&format!("doctor --dry-run --json {flags}")).json();
        ["device_bytes", "host_bytes", "scratch_bytes"].map(|key| count(&report[key]))
    };
    // Two streams of 512 x 2,048 tokens, in f32.
    let stream_bytes = |hidden: u64| 2 * 512 * 2048 * hidden * 4;
    let [device, host, scratch] = plan("--bench qwen3-30b-a3b --gpu h100 --memory 128GB");
    assert!((stream_bytes(2048)..81_559 * MIB).contains(&device) && host < 8 * GB && scratch == 0);
    let [device, host, scratch] = plan("--bench deepseek-v3 --gpu h100 --memory 512GB");
    assert!((stream_bytes(7168)..81_559 * MIB).contains(&device) && host < 512 * GB && scratch == 0);
    let [device, host, scratch] = plan("--bench deepseek-v3 --gpu l40s --memory 16GB");
    assert!(host <= 16 * GB && scratch > 0 && device + host + scratch > stream_bytes(7168));
    work.run("doctor --bench --dry-run --gpu mi300x").fails_with(&["MI300X", "NVIDIA"]);
    work.run("doctor --bench --dry-run --gpu h100 --memory 1GB").fails_with(&["--memory"]);

    if !has_real_gpu() {
        work.write_ids("data.jsonl", &[40; 4]);
        let run =
            work.run("convert source out --scheme mxfp4 --calibration data.jsonl --dry-run --device cuda --gpu h100");
        assert!(run.code == Some(0) && run.stdout.contains("on the GPU") && run.stdout.contains("H100"), "{run:#?}");
    }
}
