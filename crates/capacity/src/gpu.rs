//! The GPUs that are built in, and the user's own.

use std::path::Path;
use std::sync::LazyLock;

use narrowcast_plan::toml_file::{self, byte_size};
use serde::Deserialize;

use crate::{CapacityOptions, Error};

const LEAST_MEMORY: u64 = 1 << 20;
const MOST_MEMORY: u64 = 1 << 50;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct Gpu {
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
    capability: Option<f64>,
    pub amd: bool,
    #[serde(alias = "per-node")]
    per_node: Option<usize>,
}

pub(crate) static KNOWN: LazyLock<Vec<Gpu>> = LazyLock::new(|| {
    #[derive(Deserialize)]
    struct List {
        gpus: Vec<Gpu>,
    }
    toml_file::parse::<List>(include_str!("../gpus.toml"), "").expect("our own list is sound").gpus
});

impl Gpu {
    pub fn chosen(options: &CapacityOptions) -> Result<Self, Error> {
        let name = options.gpu.as_deref().unwrap_or(if options.gpu_memory.is_some() { "your GPU" } else { "H100" });
        let found =
            KNOWN.iter().find(|gpu| gpu.aliases.iter().chain([&gpu.name]).any(|known| essence(known) == essence(name)));
        let mut gpu = match found {
            Some(gpu) => gpu.clone(),
            None if name.ends_with(".toml") || Path::new(name).is_file() => {
                toml_file::read(Path::new(name), "GPU (docs/capacity.md has the keys)")?
            }
            None if options.gpu_memory.is_some() => Self::default(),
            None => {
                let names = Vec::from_iter(KNOWN.iter().map(|gpu| gpu.name.as_str())).join(", ");
                return Err(Error::options(format!(
                    "--gpu {name:?} is not one of {names}. For another, add --gpu-memory, or name a TOML file"
                )));
            }
        };
        gpu.memory = options.gpu_memory.or(gpu.memory);
        if gpu.name.is_empty() {
            gpu.name = name.to_owned();
        }
        if !(LEAST_MEMORY..=MOST_MEMORY).contains(&gpu.memory())
            || [gpu.bandwidth, gpu.link].iter().flatten().any(|&rate| rate < LEAST_MEMORY)
        {
            return Err(Error::options(format!(
                "{name}: needs its memory, and any bandwidth, with a unit, such as \"80GiB\" or \"3350GB\""
            )));
        }
        if !(1.0..20.0).contains(&gpu.capability()) || gpu.per_node == Some(0) {
            return Err(Error::options(format!(
                "{name}: capability is a number such as 9.0, and per_node is at least 1. Correct them"
            )));
        }
        Ok(gpu)
    }

    pub fn memory(&self) -> u64 {
        self.memory.unwrap_or(0)
    }

    /// Hopper's, unless it is known.
    pub fn capability(&self) -> f64 {
        self.capability.unwrap_or(9.0)
    }

    pub fn is_hopper(&self) -> bool {
        !self.amd && self.capability().floor() == 9.0
    }

    pub fn per_node(&self) -> usize {
        self.per_node.unwrap_or(8).max(1)
    }
}

/// `NVIDIA GeForce RTX 4090` and `4090` are one name.
fn essence(name: &str) -> String {
    let letters: String = name.to_lowercase().chars().filter(char::is_ascii_alphanumeric).collect();
    ["nvidia", "geforce", "rtx", "amd", "instinct"].iter().fold(letters, |rest, brand| rest.replace(brand, ""))
}
