//! Writes a checkpoint of seeded noise, and tokens for it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use narrowcast_arch::{Config, Family, Role};
use narrowcast_checkpoint::{CONFIG, Dtype, encode_header};
use rayon::prelude::*;
use serde_json::{Value, json};

use narrowcast_arch::samples::VOCABULARY;

/// SplitMix64.
fn scrambled(seed: usize, index: usize) -> u64 {
    let state = ((seed as u64) << 40).wrapping_add(index as u64 + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    [(30, 0xBF58_476D_1CE4_E5B9), (27, 0x94D0_49BB_1331_11EB)]
        .into_iter()
        .fold(state, |state, (shift, factor)| (state ^ state >> shift).wrapping_mul(factor))
}

/// Each matrix keeps its input's size, as a trained one roughly does.
pub(crate) fn write_model(folder: &Path, config: &Value) -> io::Result<()> {
    let known = config
        .as_object()
        .and_then(|settings| Family::named(settings["model_type"].as_str()?)?.architecture(Config(settings)).ok());
    let tensors = known.expect("our own configs are sound").tensors();
    fs::create_dir_all(folder)?;
    fs::write(folder.join(CONFIG), config.to_string())?;
    let mut file = File::create(folder.join("model.safetensors"))?;
    file.write_all(&encode_header(
        tensors.iter().map(|spec| (spec.name.as_str(), Dtype::BF16, spec.shape.as_slice())),
    ))?;
    for (seed, spec) in tensors.iter().enumerate() {
        let (centre, spread) = match (spec.role, &spec.shape[..]) {
            (Role::Norm, _) => (1.0, 0.2),
            (Role::Embedding, _) | (_, [_]) => (0.0, 1.0),
            (_, shape) => (0.0, (shape[shape.len() - 1] as f32).sqrt().recip()),
        };
        let value = |index| {
            let bits = scrambled(seed, index);
            let noise = (f32::from((bits >> 48) as u16) - f32::from((bits >> 32) as u16)) / 26_755.0;
            (((centre + noise * spread).to_bits() >> 16) as u16).to_le_bytes()
        };
        let values: Vec<_> = (0..spec.shape.iter().product()).into_par_iter().map(value).collect();
        file.write_all(values.as_flattened())?;
    }
    Ok(())
}

pub(crate) fn write_tokens(file: &Path, seed: usize, [sequences, length]: [usize; 2]) -> io::Result<()> {
    let id = |token| (scrambled(seed, token) >> 32) as usize % VOCABULARY;
    let record =
        |number: usize| format!("{}\n", json!({"input_ids": Vec::from_iter((number * length..).take(length).map(id))}));
    fs::write(file, String::from_iter((0..sequences).map(record)))
}
