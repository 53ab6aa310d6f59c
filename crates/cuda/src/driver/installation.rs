//! The installed driver, libraries and GPUs. cudarc panics on a missing library, so the driver is loaded here first.

use std::path::Path;

use cudarc::driver::result::device;
use cudarc::driver::sys::{CUdevice_attribute as Attribute, CUresult};
use narrowcast_compute::Error;

use super::Result;
use super::loading::{self, Cublas, Cusolver};
use super::status::{DriverResult, driver_error};

/// NVIDIA's kernel module makes this file, and a container may have it without the driver's library.
const CONTROL_DEVICE: &str = "/dev/nvidiactl";
/// The statuses by which the driver says that there is no GPU, or that it is itself only a stub.
const NO_GPU_CODES: [CUresult; 2] = [CUresult::CUDA_ERROR_NO_DEVICE, CUresult::CUDA_ERROR_STUB_LIBRARY];
/// The embedded PTX needs this driver. CUDA writes a version as `1000 * major + 10 * minor`.
const OLDEST_DRIVER: i32 = 12_010;
/// The embedded PTX targets `sm_80`.
pub const OLDEST_CAPABILITY: u32 = 8;

/// A GPU.
#[derive(Clone, Debug)]
pub struct InstalledGpu {
    /// Its product name.
    pub name: String,
    /// All of its memory.
    pub memory_bytes: u64,
    /// Its compute capability, major and minor.
    pub capability: [u32; 2],
}

/// The versions of the libraries that load, and the GPUs.
#[derive(Clone, Debug, Default)]
pub struct Installation {
    /// The newest CUDA that the driver runs.
    pub driver: Option<String>,
    /// cuBLAS's version.
    pub cublas: Option<String>,
    /// cuSOLVER's version.
    pub cusolver: Option<String>,
    /// The visible GPUs, by their index.
    pub cards: Vec<InstalledGpu>,
    /// Why none of them can be used, and the remedy.
    pub problem: Option<Error>,
    /// Whether the machine shows signs of a GPU, usable or not.
    pub has_gpu: bool,
    driver_major: i32,
}

impl Installation {
    /// Loads the libraries, and makes no context.
    pub fn survey() -> Self {
        let mut found = Self::default();
        found.problem = found.find_gpus().and_then(|()| found.find_libraries()).err();
        found
    }

    /// Fills in the driver's version and the GPUs.
    fn find_gpus(&mut self) -> Result<()> {
        let Some(driver) = loading::driver() else {
            self.has_gpu = Path::new(CONTROL_DEVICE).exists();
            return Err(Error::new(
                "there is no NVIDIA driver (libcuda.so.1)",
                "Install one; in a container, pass --gpus all",
            ));
        };
        let mut version = 0;
        // SAFETY: the pointer is to a live integer, which stays 0 if the call fails.
        let status = unsafe {
            (driver.cuDriverGetVersion)(&mut version);
            (driver.cuInit)(0)
        };
        self.driver_major = version / 1000;
        let version_name = format!("{}.{}", self.driver_major, version % 1000 / 10);
        self.driver = (version > 0).then(|| version_name.clone());
        self.has_gpu = !NO_GPU_CODES.map(|code| code as i32).contains(&status);
        if !self.has_gpu {
            return Err(Error::new("the driver shows no GPU", "Check nvidia-smi and CUDA_VISIBLE_DEVICES"));
        }
        if status != 0 {
            return Err(driver_error(status, "starting the driver"));
        }
        if version < OLDEST_DRIVER {
            return Err(Error::new(
                format!("the driver is for CUDA {version_name}"),
                "Install one for CUDA 12.1 or later",
            ));
        }
        let count = device::get_count().during("counting the GPUs")?;
        self.cards = (0..count).map(describe_gpu).collect::<std::result::Result<_, _>>().during("listing the GPUs")?;
        Ok(())
    }

    /// Fills in the versions of cuBLAS and cuSOLVER.
    fn find_libraries(&mut self) -> Result<()> {
        let found = loading::algebra_libraries(self.driver_major);
        let name = |[major, minor]: [i32; 2]| format!("{major}.{minor}");
        self.cublas = found.cublas.as_ref().map(|cublas| name(loading::version(cublas.cublasGetProperty)));
        self.cusolver = found.cusolver.as_ref().map(|cusolver| name(loading::version(cusolver.cusolverGetProperty)));
        self.libraries().map(drop)
    }

    pub(super) fn libraries(&self) -> Result<(&'static Cublas, &'static Cusolver)> {
        let found = loading::algebra_libraries(self.driver_major);
        let missing = |library: &str| {
            let versions = if self.driver_major < 13 { "CUDA 12 (13 needs driver 580)" } else { "CUDA 12 or 13" };
            Error::new(
                format!("no {library} of {versions} loads"),
                "Put its folder on LD_LIBRARY_PATH; PyTorch's libraries are in site-packages/nvidia/*/lib",
            )
        };
        let cublas = found.cublas.as_ref().ok_or_else(|| missing("cuBLAS"))?;
        Ok((cublas, found.cusolver.as_ref().ok_or_else(|| missing("cuSOLVER"))?))
    }

    /// A GPU that the backend can run on, or why not.
    pub fn card(&self, index: usize) -> Result<&InstalledGpu> {
        if let Some(problem) = &self.problem {
            return Err(problem.clone());
        }
        let Some(card) = self.cards.get(index) else {
            let last = self.cards.len().saturating_sub(1);
            return Err(Error::new(format!("there is no GPU {index}"), format!("Choose from cuda:0 to cuda:{last}")));
        };
        let [major, minor] = card.capability;
        if major < OLDEST_CAPABILITY {
            let cause = format!("{} has compute capability {major}.{minor}", card.name);
            return Err(Error::new(cause, "Use a GPU with 8.0 or later"));
        }
        Ok(card)
    }
}

fn describe_gpu(ordinal: i32) -> std::result::Result<InstalledGpu, cudarc::driver::DriverError> {
    let gpu = device::get(ordinal)?;
    // SAFETY: the device is one that the driver gave.
    unsafe {
        let major = device::get_attribute(gpu, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = device::get_attribute(gpu, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let memory_bytes = device::total_mem(gpu)? as u64;
        Ok(InstalledGpu { name: device::get_name(gpu)?, memory_bytes, capability: [major as u32, minor as u32] })
    }
}
