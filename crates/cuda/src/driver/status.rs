//! From a status code to an error with a remedy. Codes are only ever compared as numbers.

use std::ffi::CStr;

use cudarc::driver::DriverError;
use cudarc::driver::sys::CUresult;
use narrowcast_compute::Error;

use super::{Result, loading};

const FREE_MEMORY: &str = "Stop other programs on the GPU, or lower --device-memory";
const UPDATE_DRIVER: &str = "Install an NVIDIA driver for CUDA 12.1 or later, and restart the machine";
const RUN_DOCTOR: &str = "Check it with `narrowcast doctor --device cuda`, or use --device cpu";

const OLD_DRIVER_CODES: [CUresult; 4] = [
    CUresult::CUDA_ERROR_INVALID_PTX,
    CUresult::CUDA_ERROR_UNSUPPORTED_PTX_VERSION,
    CUresult::CUDA_ERROR_CALL_REQUIRES_NEWER_DRIVER,
    CUresult::CUDA_ERROR_SYSTEM_DRIVER_MISMATCH,
];
const CUBLAS_STATUS_ALLOC_FAILED: i32 = 3;
const CUSOLVER_STATUS_ALLOC_FAILED: i32 = 2;

/// The result of a call through cudarc.
pub(super) trait DriverResult<T> {
    /// Turns a failure into an error that names `what` was being done.
    fn during(self, what: &str) -> Result<T>;
}

impl<T> DriverResult<T> for std::result::Result<T, DriverError> {
    fn during(self, what: &str) -> Result<T> {
        self.map_err(|error| driver_error(error.0 as i32, what))
    }
}

pub(super) fn driver_error(code: i32, what: &str) -> Error {
    let remedy = if code == CUresult::CUDA_ERROR_OUT_OF_MEMORY as i32 {
        FREE_MEMORY
    } else if OLD_DRIVER_CODES.map(|known| known as i32).contains(&code) {
        UPDATE_DRIVER
    } else {
        RUN_DOCTOR
    };
    let name = name_of(code).unwrap_or_else(|| format!("status {code}"));
    Error::new(format!("the GPU gave {name} in {what}"), remedy)
}

fn name_of(code: i32) -> Option<String> {
    let mut name = std::ptr::null();
    // SAFETY: the pointer is to a live pointer, which stays null or is set to a static string.
    unsafe {
        (loading::driver()?.cuGetErrorName)(code, &mut name);
        (!name.is_null()).then(|| CStr::from_ptr(name).to_string_lossy().into_owned())
    }
}

pub(super) fn check_cublas(code: i32, what: &str) -> Result<()> {
    check_library("cuBLAS", code, CUBLAS_STATUS_ALLOC_FAILED, what)
}

pub(super) fn check_cusolver(code: i32, what: &str) -> Result<()> {
    check_library("cuSOLVER", code, CUSOLVER_STATUS_ALLOC_FAILED, what)
}

fn check_library(library: &str, code: i32, out_of_memory: i32, what: &str) -> Result<()> {
    if code == 0 {
        return Ok(());
    }
    let remedy = if code == out_of_memory { FREE_MEMORY } else { RUN_DOCTOR };
    Err(Error::new(format!("{library} gave status {code} in {what}"), remedy))
}
