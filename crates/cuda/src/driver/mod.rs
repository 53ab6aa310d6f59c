//! Every call into the CUDA driver, cuBLAS and cuSOLVER.
#![allow(unsafe_code)]

mod context;
mod handles;
mod installation;
mod lane;
mod libraries;

use std::fmt::Debug;

use cudarc::cublas::sys::cublasStatus_t;
use cudarc::cusolver::sys::cusolverStatus_t;
use cudarc::driver::sys::CUresult;
use narrowcast_compute::Error;

pub(crate) use self::context::{Buffer, Context};
pub use self::installation::{Installation, InstalledGpu};
pub(crate) use self::lane::{INDEX_BYTES, Lane, PINNED_BUFFERS, PINNED_BYTES};

pub(crate) type Result<T> = std::result::Result<T, Error>;

const FREE_MEMORY: &str = "Stop other programs on the GPU, or lower --device-memory";
const UPDATE_DRIVER: &str = "Install an NVIDIA driver for CUDA 12.1 or later";
const RUN_DOCTOR: &str = "Check it with `narrowcast doctor --device cuda`, or use --device cpu";

/// The status that a call into one of the three libraries returns.
trait ReturnCode: Debug + PartialEq + Sized {
    const SUCCESS: Self;

    /// What the user can do about this failure.
    fn remedy(&self) -> &'static str;

    /// Turns a failure into an error that names `what` was being done.
    fn check(self, what: &str) -> Result<()> {
        if self == Self::SUCCESS {
            return Ok(());
        }
        Err(Error::new(format!("the GPU gave {self:?} in {what}"), self.remedy()))
    }
}

impl ReturnCode for CUresult {
    const SUCCESS: Self = Self::CUDA_SUCCESS;

    fn remedy(&self) -> &'static str {
        match self {
            Self::CUDA_ERROR_OUT_OF_MEMORY => FREE_MEMORY,
            Self::CUDA_ERROR_INVALID_PTX
            | Self::CUDA_ERROR_UNSUPPORTED_PTX_VERSION
            | Self::CUDA_ERROR_CALL_REQUIRES_NEWER_DRIVER
            | Self::CUDA_ERROR_SYSTEM_DRIVER_MISMATCH => UPDATE_DRIVER,
            _ => RUN_DOCTOR,
        }
    }
}

impl ReturnCode for cublasStatus_t {
    const SUCCESS: Self = Self::CUBLAS_STATUS_SUCCESS;

    fn remedy(&self) -> &'static str {
        match self {
            Self::CUBLAS_STATUS_ALLOC_FAILED => FREE_MEMORY,
            _ => RUN_DOCTOR,
        }
    }
}

impl ReturnCode for cusolverStatus_t {
    const SUCCESS: Self = Self::CUSOLVER_STATUS_SUCCESS;

    fn remedy(&self) -> &'static str {
        match self {
            Self::CUSOLVER_STATUS_ALLOC_FAILED => FREE_MEMORY,
            _ => RUN_DOCTOR,
        }
    }
}

/// Makes a call that writes its result through a pointer. `value` is what the result starts as.
fn output<T, S: ReturnCode>(mut value: T, what: &str, call: impl FnOnce(*mut T) -> S) -> Result<T> {
    call(&raw mut value).check(what)?;
    Ok(value)
}
