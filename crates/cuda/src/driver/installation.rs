//! The installed driver, libraries and GPUs. cudarc panics on a missing library, so each is looked for first.

use std::ffi::CStr;

use cudarc::cublas::sys as blas;
use cudarc::cusolver::sys as solver;
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use narrowcast_compute::Error;

use super::{Result, ReturnCode, output};

/// The embedded PTX needs this driver. CUDA writes a version as `1000 * major + 10 * minor`.
const OLDEST_DRIVER: i32 = 12_010;
/// The embedded PTX targets `sm_80`.
const OLDEST_CAPABILITY: u32 = 8;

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
        // SAFETY: loading NVIDIA's library runs only its own initializers.
        if !unsafe { sys::is_culib_present() } {
            return Err(Error::new(
                "there is no NVIDIA driver (libcuda.so.1)",
                "Install one; in a container, pass --gpus all",
            ));
        }
        // SAFETY: the library was found, and the pointer is to a live integer.
        let version = output(0, "cuDriverGetVersion", |to| unsafe { sys::cuDriverGetVersion(to) })?;
        let major = version / 1000;
        let minor = version % 1000 / 10;
        let driver = self.driver.insert(format!("{major}.{minor}"));
        if version < OLDEST_DRIVER {
            return Err(Error::new(format!("the driver is for CUDA {driver}"), "Install one for CUDA 12.1 or later"));
        }
        // SAFETY: the library was found.
        let status = unsafe { sys::cuInit(0) };
        if status != sys::CUresult::CUDA_ERROR_NO_DEVICE {
            status.check("cuInit")?;
            // SAFETY: the driver is initialized, and the pointer is to a live integer.
            let count = output(0, "cuDeviceGetCount", |to| unsafe { sys::cuDeviceGetCount(to) })?;
            self.cards = (0..count).map(describe_gpu).collect::<Result<_>>()?;
        }
        if self.cards.is_empty() {
            return Err(Error::new("the driver shows no GPU", "Check nvidia-smi and CUDA_VISIBLE_DEVICES"));
        }
        Ok(())
    }

    /// Fills in the versions of cuBLAS and cuSOLVER.
    fn find_libraries(&mut self) -> Result<()> {
        self.cublas = cublas_version();
        self.cusolver = cusolver_version();
        for (library, version) in [("cuBLAS", &self.cublas), ("cuSOLVER", &self.cusolver)] {
            if version.is_none() {
                return Err(Error::new(
                    format!("{library} does not load"),
                    "Put CUDA 12 or 13's libraries on LD_LIBRARY_PATH; PyTorch's are in site-packages/nvidia/*/lib",
                ));
            }
        }
        Ok(())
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

/// `None` if the library does not load.
fn cublas_version() -> Option<String> {
    use blas::libraryPropertyType::{MAJOR_VERSION, MINOR_VERSION};

    // SAFETY: loading NVIDIA's library runs only its own initializers.
    if !unsafe { blas::is_culib_present() } {
        return None;
    }
    // SAFETY: the library was found, and the pointer is to a live integer.
    let number = |part| output(0, "cublasGetProperty", |to| unsafe { blas::cublasGetProperty(part, to) }).unwrap_or(0);
    Some(format!("{}.{}", number(MAJOR_VERSION), number(MINOR_VERSION)))
}

/// `None` if the library does not load.
fn cusolver_version() -> Option<String> {
    use solver::libraryPropertyType::{MAJOR_VERSION, MINOR_VERSION};

    // SAFETY: loading NVIDIA's library runs only its own initializers.
    if !unsafe { solver::is_culib_present() } {
        return None;
    }
    let number = |part| {
        // SAFETY: the library was found, and the pointer is to a live integer.
        output(0, "cusolverGetProperty", |to| unsafe { solver::cusolverGetProperty(part, to) }).unwrap_or(0)
    };
    Some(format!("{}.{}", number(MAJOR_VERSION), number(MINOR_VERSION)))
}

fn describe_gpu(ordinal: i32) -> Result<InstalledGpu> {
    // The buffer has one more byte, so that the name always ends in a zero.
    const NAME_BYTES: usize = 255;
    // SAFETY: the driver is initialized, every pointer is to a live value, and the name's buffer is as long as stated.
    unsafe {
        let device = output(0, "cuDeviceGet", |to| sys::cuDeviceGet(to, ordinal))?;
        let name = output([0u8; NAME_BYTES + 1], "cuDeviceGetName", |to| {
            sys::cuDeviceGetName(to.cast(), NAME_BYTES as i32, device)
        })?;
        let attribute = |which| output(0, "cuDeviceGetAttribute", |to| sys::cuDeviceGetAttribute(to, which, device));
        let major = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        Ok(InstalledGpu {
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
            memory_bytes: output(0, "cuDeviceTotalMem", |to| sys::cuDeviceTotalMem_v2(to, device))? as u64,
            capability: [major as u32, minor as u32],
        })
    }
}
