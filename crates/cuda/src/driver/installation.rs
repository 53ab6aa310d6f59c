//! What this machine has of CUDA. cudarc panics on a missing library, so each is looked for first.

use std::ffi::CStr;

use cudarc::cublas::sys as blas;
use cudarc::cusolver::sys as solver;
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};

use narrowcast_compute::Error;

use super::{Result, ReturnCode, output};

/// The embedded PTX needs this driver.
const OLDEST_DRIVER: i32 = 12_010;
const OLDEST_CAPABILITY: u32 = 8;

/// A GPU.
#[derive(Clone, Debug)]
pub struct InstalledGpu {
    /// Its product name.
    pub name: String,
    /// All of its memory.
    pub memory_bytes: u64,
    /// Its compute capability.
    pub capability: [u32; 2],
}

/// The versions of the libraries that load, and the GPUs.
#[derive(Clone, Debug, Default)]
pub struct Installation {
    /// The newest CUDA that the driver runs.
    pub driver: Option<String>,
    /// cuBLAS's version.
    pub cublas: Option<String>,
    /// cuSOLVER's.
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
        found.problem = found.look().err();
        found
    }

    fn look(&mut self) -> Result<()> {
        // SAFETY: loading NVIDIA's libraries runs only their own initializers, and each call after it is to a
        // library that was found, with a pointer to a live integer.
        unsafe {
            if !sys::is_culib_present() {
                return Err(Error::new(
                    "there is no NVIDIA driver (libcuda.so.1)",
                    "Install one; in a container, pass --gpus all",
                ));
            }
            let version = output(0, "cuDriverGetVersion", |to| sys::cuDriverGetVersion(to))?;
            let driver = self.driver.insert(format!("{}.{}", version / 1000, version % 1000 / 10));
            if version < OLDEST_DRIVER {
                return Err(Error::new(
                    format!("the driver is for CUDA {driver}"),
                    "Install one for CUDA 12.1 or later",
                ));
            }
            self.cards = match sys::cuInit(0) {
                sys::CUresult::CUDA_ERROR_NO_DEVICE => Vec::new(),
                status => status.doing("cuInit").and_then(|()| cards())?,
            };
            if self.cards.is_empty() {
                return Err(Error::new("the driver shows no GPU", "Check nvidia-smi and CUDA_VISIBLE_DEVICES"));
            }
            let dotted = |parts: [Result<i32>; 2]| parts.map(|part| part.unwrap_or(0).to_string()).join(".");
            self.cublas = blas::is_culib_present().then(|| {
                let parts = [blas::libraryPropertyType::MAJOR_VERSION, blas::libraryPropertyType::MINOR_VERSION];
                dotted(parts.map(|part| output(0, "cublasGetProperty", |to| blas::cublasGetProperty(part, to))))
            });
            self.cusolver = solver::is_culib_present().then(|| {
                let parts = [solver::libraryPropertyType::MAJOR_VERSION, solver::libraryPropertyType::MINOR_VERSION];
                dotted(parts.map(|part| output(0, "cusolverGetProperty", |to| solver::cusolverGetProperty(part, to))))
            });
        }
        match [("cuBLAS", &self.cublas), ("cuSOLVER", &self.cusolver)]
            .into_iter()
            .find(|(_, version)| version.is_none())
        {
            Some((library, _)) => Err(Error::new(
                format!("{library} does not load"),
                "Put CUDA 12 or 13's libraries on LD_LIBRARY_PATH; PyTorch's are in site-packages/nvidia/*/lib",
            )),
            None => Ok(()),
        }
    }

    /// A GPU that the backend can run on, or why not.
    pub fn card(&self, index: usize) -> Result<&InstalledGpu> {
        self.problem.clone().map_or(Ok(()), Err)?;
        match self.cards.get(index) {
            None => Err(Error::new(
                format!("there is no GPU {index}"),
                format!("Choose from cuda:0 to cuda:{}", self.cards.len() - 1),
            )),
            Some(InstalledGpu { name, capability: [major @ ..OLDEST_CAPABILITY, minor], .. }) => {
                Err(Error::new(format!("{name} has compute capability {major}.{minor}"), "Use a GPU with 8.0 or later"))
            }
            Some(card) => Ok(card),
        }
    }
}

fn cards() -> Result<Vec<InstalledGpu>> {
    // SAFETY: the driver is initialized, every pointer is to a live value, and the name's room is as long as stated.
    let card = |ordinal| unsafe {
        let device = output(0, "cuDeviceGet", |to| sys::cuDeviceGet(to, ordinal))?;
        let name = output([0u8; 256], "cuDeviceGetName", |to| sys::cuDeviceGetName(to.cast(), 255, device))?;
        let attribute = |which| output(0, "cuDeviceGetAttribute", |to| sys::cuDeviceGetAttribute(to, which, device));
        let major = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        Ok(InstalledGpu {
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
            memory_bytes: output(0, "cuDeviceTotalMem", |to| sys::cuDeviceTotalMem_v2(to, device))? as u64,
            capability: [major as u32, minor as u32],
        })
    };
    // SAFETY: as above.
    (0..output(0, "cuDeviceGetCount", |to| unsafe { sys::cuDeviceGetCount(to) })?).map(card).collect()
}
