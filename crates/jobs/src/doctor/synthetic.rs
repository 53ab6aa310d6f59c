//! Writes a checkpoint of seeded noise, and tokens for it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use narrowcast_arch::samples::{self, VOCABULARY};
use narrowcast_arch::{Role, TensorSpec};
use narrowcast_checkpoint::{CONFIG, Dtype, encode_header};
use rayon::prelude::*;
use serde_json::{Value, json};

/// The standard deviation of the difference of two uniform `u16`s: 65,536 over the square root of 6.
const DIFFERENCE_DEVIATION: f32 = 26_755.0;
/// The standard deviation of a norm's weights around 1.
const NORM_DEVIATION: f32 = 0.2;

/// The size of a text of random tokens.
#[derive(Clone, Copy)]
pub(super) struct TextShape {
    pub sequences: usize,
    /// The tokens in each.
    pub length: usize,
}

/// What a checkpoint's tensors hold.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Weights {
    Noise,
    /// Nothing, so that the file takes no space. A dry run reads only its header.
    Holes,
}

pub(super) fn write_model(folder: &Path, config: &Value, weights: Weights) -> io::Result<()> {
    let tensors = samples::architecture(config).tensors();
    fs::create_dir_all(folder)?;
    fs::write(folder.join(CONFIG), config.to_string())?;
    let header = encode_header(tensors.iter().map(|spec| (spec.name.as_str(), Dtype::BF16, spec.shape.as_slice())));
    let mut file = File::create(folder.join("model.safetensors"))?;
    file.write_all(&header)?;
    if weights == Weights::Holes {
        let values: usize = tensors.iter().map(|spec| spec.shape.iter().product::<usize>()).sum();
        return file.set_len((header.len() + values * size_of::<u16>()) as u64);
    }
    for (seed, spec) in tensors.iter().enumerate() {
        file.write_all(random_tensor(spec, seed).as_flattened())?;
    }
    Ok(())
}

pub(super) fn write_tokens(file: &Path, seed: usize, shape: TextShape) -> io::Result<()> {
    let token_id = |position| (random_bits(seed, position) >> 32) as usize % VOCABULARY;
    let mut records = String::new();
    for sequence in 0..shape.sequences {
        let start = sequence * shape.length;
        let ids: Vec<_> = (start..start + shape.length).map(token_id).collect();
        records += &format!("{}\n", json!({"input_ids": ids}));
    }
    fs::write(file, records)
}

/// Its values, in little-endian BF16.
fn random_tensor(spec: &TensorSpec, seed: usize) -> Vec<[u8; 2]> {
    let mean = if spec.role == Role::Norm { 1.0 } else { 0.0 };
    let deviation = if spec.role == Role::Norm {
        NORM_DEVIATION
    } else if spec.role == Role::Embedding || spec.shape.len() == 1 {
        1.0
    } else {
        // Each matrix keeps its input's size, as a trained one roughly does.
        let inputs = spec.shape[spec.shape.len() - 1];
        (inputs as f32).sqrt().recip()
    };
    let element = |index| {
        let value = mean + unit_noise(seed, index) * deviation;
        let truncated_to_bf16 = (value.to_bits() >> 16) as u16;
        truncated_to_bf16.to_le_bytes()
    };
    (0..spec.shape.iter().product()).into_par_iter().map(element).collect()
}

/// A value from a triangular distribution with mean 0 and variance 1.
fn unit_noise(seed: usize, index: usize) -> f32 {
    let bits = random_bits(seed, index);
    let first = f32::from((bits >> 48) as u16);
    let second = f32::from((bits >> 32) as u16);
    (first - second) / DIFFERENCE_DEVIATION
}

/// SplitMix64, without the last shift, since only the high bits are used.
fn random_bits(seed: usize, index: usize) -> u64 {
    let counter = ((seed as u64) << 40).wrapping_add(index as u64 + 1);
    let mut state = counter.wrapping_mul(0x9E37_79B9_7F4A_7C15);
    state = (state ^ (state >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    (state ^ (state >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB)
}
