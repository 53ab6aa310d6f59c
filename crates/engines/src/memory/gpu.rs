//! The GPUs that are built in, and the user's own.

use std::path::Path;
use std::sync::LazyLock;

use narrowcast_checkpoint::toml_file::{self, byte_size};
use serde::Deserialize;

use crate::Generation;

/// A size below this was typed without its unit.
const MIN_BYTES: u64 = 1 << 20;
/// Far above any GPU, and low enough that no sum of sizes overflows.
const MAX_BYTES: u64 = 1 << 50;
/// The compute capability of a GPU that states none: Hopper's.
const USUAL_CAPABILITY: f64 = 9.0;
const USUAL_PER_NODE: usize = 8;
/// 400 Gbit/s, in bytes.
const USUAL_NETWORK: u64 = 50_000_000_000;

/// A kind of GPU that may serve a model.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct GpuModel {
    /// Its name in reports.
    pub name: String,
    aliases: Vec<String>,
    #[serde(deserialize_with = "byte_size")]
    memory: Option<u64>,
    /// Bytes a second, from its memory.
    #[serde(deserialize_with = "byte_size")]
    pub bandwidth: Option<u64>,
    /// Bytes a second, to the others of its node.
    #[serde(deserialize_with = "byte_size")]
    pub link: Option<u64>,
    #[serde(deserialize_with = "byte_size")]
    network: Option<u64>,
    capability: Option<f64>,
    /// Whether AMD makes it.
    pub amd: bool,
    #[serde(alias = "per-node")]
    per_node: Option<usize>,
}

static KNOWN: LazyLock<Vec<GpuModel>> = LazyLock::new(|| {
    #[derive(Deserialize)]
    struct List {
        gpus: Vec<GpuModel>,
    }
    toml_file::parse::<List>(include_str!("gpus.toml"), "").expect("our own list is sound").gpus
});

impl GpuModel {
    /// Those that are built in.
    pub fn known() -> &'static [Self] {
        &KNOWN
    }

    /// The one that `--gpu` and `--gpu-memory` describe. The error says what is wrong with them.
    pub fn chosen(name: Option<&str>, memory: Option<u64>) -> Result<Self, String> {
        let name = name.unwrap_or(if memory.is_some() { "your GPU" } else { "H100" });
        let has_name =
            |gpu: &&Self| gpu.aliases.iter().chain([&gpu.name]).any(|known| normalized(known) == normalized(name));
        let mut gpu = match KNOWN.iter().find(has_name) {
            Some(gpu) => gpu.clone(),
            None if name.ends_with(".toml") || Path::new(name).is_file() => {
                toml_file::read(Path::new(name), "GPU (docs/capacity.md has the keys)")?
            }
            None if memory.is_some() => Self::default(),
            None => {
                let names = Vec::from_iter(KNOWN.iter().map(|gpu| gpu.name.as_str())).join(", ");
                return Err(format!(
                    "--gpu {name:?} is not one of {names}. For another, name a TOML file, or give `capacity` --gpu-memory"
                ));
            }
        };
        gpu.memory = memory.or(gpu.memory);
        if gpu.name.is_empty() {
            gpu.name = name.to_owned();
        }
        let lacks_a_unit = [gpu.bandwidth, gpu.link, gpu.network].iter().flatten().any(|&rate| rate < MIN_BYTES);
        if !(MIN_BYTES..=MAX_BYTES).contains(&gpu.memory()) || lacks_a_unit {
            return Err(format!(
                "{name}: needs its memory, and any bandwidth, with a unit, such as \"80GiB\" or \"3350GB\""
            ));
        }
        if !(1.0..20.0).contains(&gpu.capability()) || gpu.per_node == Some(0) {
            return Err(format!(
                "{name}: capability is a number such as 9.0, and per_node is at least 1. Correct them"
            ));
        }
        Ok(gpu)
    }

    /// Its memory, in bytes.
    pub fn memory(&self) -> u64 {
        self.memory.unwrap_or(0)
    }

    /// Whether NVIDIA makes it, with at least this compute capability.
    pub fn has_cuda_capability(&self, least: f64) -> bool {
        !self.amd && self.capability() >= least
    }

    /// How many a node has.
    pub fn per_node(&self) -> usize {
        self.per_node.unwrap_or(USUAL_PER_NODE).max(1)
    }

    /// Bytes a second, to GPUs on other nodes. That traffic is no faster than its own link.
    pub fn network(&self) -> u64 {
        self.network.unwrap_or(USUAL_NETWORK.min(self.link.unwrap_or(u64::MAX)))
    }

    /// The generation by which engines choose their kernels.
    pub fn generation(&self) -> Generation {
        Generation::of(self.capability(), self.amd)
    }

    fn capability(&self) -> f64 {
        self.capability.unwrap_or(USUAL_CAPABILITY)
    }
}

/// `NVIDIA GeForce RTX 4090` and `4090` are one name.
fn normalized(name: &str) -> String {
    let letters: String = name.to_lowercase().chars().filter(char::is_ascii_alphanumeric).collect();
    ["nvidia", "geforce", "rtx", "amd", "instinct"].iter().fold(letters, |rest, brand| rest.replace(brand, ""))
}
