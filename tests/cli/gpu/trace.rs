//! Layers of real size on an 80 GB GPU, with the emulator counting what it is asked for and skipping the arithmetic.

use std::fs::{self, File};
use std::io::Write;

use narrowcast_arch::samples;
use serde_json::{Map, Value, json};

use super::{counts, emulated, set};
use crate::support::{Work, count};

const H100_MIB: u64 = 81_559;
/// The emulator's made-up codes stand for 1.5. This is near that, and off the grid.
const WEIGHT: half::bf16 = half::bf16::from_f32_const(1.4);

/// Calibrates one layer on 512 x 2,048 tokens, with 8 more sequences held out. Gives the emulator's counts.
fn trace(shape: &str, host_memory: &str) -> Value {
    let mut work = emulated(Work::new());
    set(&mut work, "EMULATED_TRACE", 1);
    set(&mut work, "EMULATED_MEMORY", H100_MIB);
    let (_, config) = samples::benchmarks().into_iter().find(|(name, _)| *name == shape).unwrap();
    write_constant_model(&work, &config);
    work.write_ids("data.jsonl", &[2048; 520]);
    let flags = "--scheme mxfp4 --calibration data.jsonl --sequences 512 --device cuda --scratch spill";
    let report = work.convert(&format!("source out {flags} --memory {host_memory}"));
    let counts = counts(&work);
    println!("{shape}: {counts}\n{}", report["calibration_memory"]);

    // No matrix skipped GPTQ or went through it twice.
    let fallbacks = report["fallbacks"].to_string();
    assert!(!fallbacks.contains("nearest") && !fallbacks.contains("damping"), "{fallbacks}");
    assert_eq!(report["calibration"]["tokens"], 512 * 2048);
    assert!(report["scratch_bytes"] == 0 && !work.path("spill").exists());
    assert!(count(&counts["device_bytes"]) <= count(&report["calibration_memory"]["device_bytes"]));
    assert!(count(&counts["pinned_bytes"]) <= count(&report["memory_bytes"]));
    counts
}

fn write_constant_model(work: &Work, config: &Value) {
    let mut header = Map::new();
    let mut bytes = 0;
    for spec in samples::architecture(config).tensors() {
        let end = bytes + spec.shape.iter().product::<usize>() * size_of_val(&WEIGHT);
        header.insert(spec.name, json!({"dtype": "BF16", "shape": spec.shape, "data_offsets": [bytes, end]}));
        bytes = end;
    }
    let header = Value::from(header).to_string();
    fs::create_dir(work.path("source")).unwrap();
    work.write("source/config.json", config.to_string());
    let mut file = File::create(work.path("source/model.safetensors")).unwrap();
    file.write_all(&[&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()).unwrap();
    let piece = WEIGHT.to_le_bytes().repeat(1 << 20);
    for done in (0..bytes).step_by(piece.len()) {
        file.write_all(&piece[..piece.len().min(bytes - done)]).unwrap();
    }
}

#[test]
fn a_qwen3_layer_takes_few_launches_and_waits() {
    let counts = trace("qwen3-30b-a3b", "128GB");
    assert!(count(&counts["launches"]) <= 15_000 && count(&counts["waits"]) <= 300, "{counts}");
}

#[test]
#[ignore = "it takes 45 GB of disk and some minutes"]
fn a_deepseek_layer_moves_little_between_the_host_and_the_device() {
    let counts = trace("deepseek-v3", "512GB");
    assert!(count(&counts["bytes_to_device"]) + count(&counts["bytes_to_host"]) <= 600_000_000_000, "{counts}");
}
