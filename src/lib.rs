//! Streams a Hugging Face checkpoint into FP8, NVFP4, MXFP4 or INT4, ready for vLLM and SGLang.
//!
//! Each command of the binary is one function here, with the same options and the same report.
//!
//! ```no_run
//! use narrowcast::{ConvertOptions, Recipe, Scheme};
//!
//! let mut recipe = Recipe::default();
//! recipe.scheme = Some(Scheme::Mxfp4Fp8);
//! let report = narrowcast::convert(&ConvertOptions::new("Qwen/Qwen3-30B-A3B", "qwen3-mxfp4", recipe))?;
//! println!("{} bytes of weights", report.weight_bytes);
//! # Ok::<(), narrowcast::Error>(())
//! ```

pub use narrowcast_jobs::*;
