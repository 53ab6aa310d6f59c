//! Every call into the CUDA driver, cuBLAS and cuSOLVER.
#![allow(unsafe_code)]

mod context;
mod installation;
mod lane;
mod libraries;

use std::fmt::Debug;

pub(crate) use context::{Buffer, Context};
use cudarc::cublas::sys::cublasStatus_t;
use cudarc::cusolver::sys::cusolverStatus_t;
use cudarc::driver::sys::CUresult;
pub use installation::{Installation, InstalledGpu};
pub(crate) use lane::{Lane, PINNED_BYTES};
use narrowcast_compute::Error;

pub(crate) type Result<T> = std::result::Result<T, Error>;

trait ReturnCode: Debug + PartialEq + Sized {
    const SUCCESS: Self;

    fn doing(self, what: &str) -> Result<()> {
        if self == Self::SUCCESS {
            return Ok(());
        }
        let status = format!("{self:?}");
        let remedy = if status.contains("OUT_OF_MEMORY") || status.contains("ALLOC_FAILED") {
            "Stop other programs on the GPU, or lower --device-memory"
        } else if status.contains("PTX") || status.contains("DRIVER") {
            "Install an NVIDIA driver for CUDA 12.1 or later"
        } else {
            "Check it with `narrowcast doctor --device cuda`, or use --device cpu"
        };
        Err(Error::new(format!("the GPU gave {status} in {what}"), remedy))
    }
}

impl ReturnCode for CUresult {
    const SUCCESS: Self = Self::CUDA_SUCCESS;
}

impl ReturnCode for cublasStatus_t {
    const SUCCESS: Self = Self::CUBLAS_STATUS_SUCCESS;
}

impl ReturnCode for cusolverStatus_t {
    const SUCCESS: Self = Self::CUSOLVER_STATUS_SUCCESS;
}

/// For a call that gives its result through a pointer.
fn output<T, S: ReturnCode>(mut empty: T, what: &str, call: impl FnOnce(*mut T) -> S) -> Result<T> {
    call(&raw mut empty).doing(what).map(|()| empty)
}
