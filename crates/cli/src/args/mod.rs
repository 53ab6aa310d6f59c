//! The flags, and their translation into options.

mod capacity;
mod choice;
mod convert;
mod doctor;
mod release;
mod repack;
mod resources;
mod search;
mod verify;

use std::path::PathBuf;

use clap::{Parser, Subcommand};

pub use self::capacity::CapacityArgs;
use self::convert::ConvertArgs;
use self::doctor::DoctorArgs;
use self::release::{BatchArgs, CheckArgs};
use self::repack::{PlaceArgs, RepackArgs};
pub use self::search::SearchArgs;
pub use self::verify::{CompareArgs, VerifyArgs};
use self::verify::{LogitsArgs, ReferenceArgs};

/// Quantizes Hugging Face checkpoints to FP8, MXFP4, NVFP4 or INT4, ready for vLLM and SGLang.
#[derive(Parser)]
#[command(name = "narrowcast", version, after_help = "Exit codes: 0 done, 1 a check ran and failed, 2 an error.")]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Print one JSON document on stdout instead of tables, even for an error
    #[arg(long, global = true, help_heading = "Reporting")]
    pub json: bool,
    /// Show no progress
    #[arg(long, short, global = true, help_heading = "Reporting")]
    pub quiet: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Quantize a checkpoint, or continue an interrupted conversion
    #[command(
        after_help = "Example:\n  narrowcast convert ibm-granite/granite-3.1-1b-a400m-instruct granite-fp8 --scheme fp8-block"
    )]
    Convert(Box<ConvertArgs>),
    /// Judge a checkpoint or a server against its source, by its logits and by every tensor. Exits 1 if it fails
    #[command(
        after_help = "Example:\n  narrowcast verify ibm-granite/granite-3.1-1b-a400m-instruct granite-fp8 --html report.html"
    )]
    Verify(Box<VerifyArgs>),
    /// Score several candidates in one pass over their source, and say which differences are real
    #[command(after_help = "Example:\n  narrowcast compare ./model ./model-fp8 ./model-nvfp4 --html compared.html")]
    Compare(Box<CompareArgs>),
    /// Write the recipe that loses least within a size, or on your GPUs
    #[command(
        after_help = "Example:\n  narrowcast search ./model --gpu l40s --context 32k --out best.toml --html search.html\n  narrowcast convert ./model ./model-best --recipe best.toml --method gptq"
    )]
    Search(Box<SearchArgs>),
    /// Save a source's side of `verify` once, to judge many candidates against it
    #[command(
        after_help = "Example:\n  narrowcast reference ./model --out reference.safetensors\n  narrowcast verify reference.safetensors ./model-fp8"
    )]
    Reference(Box<ReferenceArgs>),
    /// Write a model's logits on a text, computed in f32
    #[command(
        after_help = "Example:\n  narrowcast logits HuggingFaceTB/SmolLM2-135M-Instruct --sequences 2 --out logits.safetensors"
    )]
    Logits(Box<LogitsArgs>),
    /// Say what a model takes, and how to split it over which GPUs. Exits 1 if the setup does not fit
    #[command(
        after_help = "Example:\n  narrowcast capacity Qwen/Qwen3-235B-A22B --scheme fp8-block --gpu h100 --context 32k"
    )]
    Capacity(Box<CapacityArgs>),
    /// Store a checkpoint's experts in another layout, losslessly, and place them on ranks
    #[command(
        after_help = "Example:\n  narrowcast repack ./model-fp8 ./model-ep8 --layout grouped --ep 8 --loads loads.json --redundant 8"
    )]
    Repack(Box<RepackArgs>),
    /// Write SGLang's map of experts to ranks, for a checkpoint that stays as it is
    #[command(
        after_help = "Example:\n  narrowcast place ./model-fp8 placement.json --ep 8 --loads loads.json --redundant 8"
    )]
    Place(Box<PlaceArgs>),
    /// Convert, verify and report every source with every recipe. Exits 1 if a job misses its gate
    #[command(after_help = r#"Example:
  narrowcast batch release.toml

  # release.toml
  output = "release"
  sources = ["HuggingFaceTB/SmolLM2-135M-Instruct"]
  [recipes.fp8]
  scheme = "fp8-channel"
  verify.max_kl = 0.02"#)]
    Batch(Box<BatchArgs>),
    /// Hold a folder against its manifest, and any checkpoint against an engine's rules. Exits 1 if it fails
    #[command(after_help = "Example:\n  narrowcast check ./model-fp8 --engine sglang --tp 8")]
    Check(Box<CheckArgs>),
    /// Complete a folder that was converted in parts
    #[command(
        after_help = "Example:\n  narrowcast convert ./model out --scheme fp8-block --part 0/2\n  narrowcast convert ./model out --scheme fp8-block --part 1/2\n  narrowcast finish out"
    )]
    Finish {
        /// The folder that every part wrote to
        out: PathBuf,
    },
    /// Show a checkpoint's family, roles, dtypes, convention and sizes
    #[command(after_help = "Example:\n  narrowcast inspect HuggingFaceTB/SmolLM2-135M-Instruct")]
    Inspect {
        /// A folder, or a Hub id: org/name[@revision]. No weights are downloaded
        model: PathBuf,
    },
    /// Show this machine's CPU and GPUs. With --device cuda, check every operation against the CPU; exits 1 if one fails
    #[command(after_help = "Example:\n  narrowcast doctor --device cuda --bench qwen3-30b-a3b")]
    Doctor(Box<DoctorArgs>),
    /// Print a completion script for a shell
    #[command(after_help = "Example:\n  source <(narrowcast completions bash)")]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}
