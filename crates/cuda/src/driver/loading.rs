//! Loads NVIDIA's libraries by their versioned names. Their status codes are plain integers here, since a newer library
//! may give one that no enum has.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::fs::File;
use std::sync::{LazyLock, OnceLock};

use cudarc::driver::sys::{CUevent, CUfunction, CUstream};
use libloading::Library;

use super::alias;

/// A device address, which the libraries take as a pointer.
type Address = u64;
pub(super) type Handle = *mut c_void;

const DRIVER: &str = "libcuda.so.1";
/// For each major version of CUDA, the newest first, the names of its cuBLAS and its cuSOLVER.
const ALGEBRA_LIBRARIES: [(i32, [&str; 2]); 2] =
    [(13, ["libcublas.so.13", "libcusolver.so.12"]), (12, ["libcublas.so.12", "libcusolver.so.11"])];
const UNVERSIONED_LIBRARIES: [&str; 2] = ["libcublas.so", "libcusolver.so"];
const OLDEST_CUBLAS: i32 = 12;
/// The values of `libraryPropertyType` for the major and the minor version.
const VERSION_PROPERTIES: [c_int; 2] = [0, 1];

/// Declares a library as a struct with a field for each function. Each returns a status, which is 0 for success.
macro_rules! library {
    ($name:ident { $($function:ident($($argument:ty),*);)* }) => {
        #[allow(non_snake_case)]
        pub(super) struct $name {
            $(pub $function: unsafe extern "C" fn($($argument),*) -> c_int,)*
            _library: Library,
        }

        impl $name {
            /// `None` if it does not load, or lacks a function.
            fn load(file: &str) -> Option<Self> {
                // SAFETY: loading NVIDIA's library runs only its own initializers, and the types are those of its header.
                unsafe {
                    let library = Library::new(file).ok()?;
                    Some(Self { $($function: *library.get(stringify!($function)).ok()?,)* _library: library })
                }
            }
        }
    };
}

library!(Driver {
    cuDriverGetVersion(*mut c_int);
    cuInit(c_uint);
    cuGetErrorName(c_int, *mut *const c_char);
    cuLaunchKernel(
        CUfunction, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, CUstream, *mut *mut c_void, *mut *mut c_void
    );
    cuMemsetD8Async(Address, u8, usize, CUstream);
    cuMemcpyHtoDAsync_v2(Address, *const u8, usize, CUstream);
    cuMemcpyDtoHAsync_v2(*mut u8, Address, usize, CUstream);
    cuEventRecord(CUevent, CUstream);
    cuEventSynchronize(CUevent);
    cuStreamWaitEvent(CUstream, CUevent, c_uint);
    cuStreamSynchronize(CUstream);
});

library!(Cublas {
    cublasGetProperty(c_int, *mut c_int);
    cublasCreate_v2(*mut Handle);
    cublasDestroy_v2(Handle);
    cublasSetStream_v2(Handle, Handle);
    cublasGemmStridedBatchedEx(
        Handle, c_int, c_int, c_int, c_int, c_int, *const f32, Address, c_int, c_int, i64, Address, c_int, c_int, i64,
        *const f32, Address, c_int, c_int, i64, c_int, c_int, c_int
    );
    cublasGemmBatchedEx(
        Handle, c_int, c_int, c_int, c_int, c_int, *const f32, Address, c_int, c_int, Address, c_int, c_int,
        *const f32, Address, c_int, c_int, c_int, c_int, c_int
    );
    cublasStrsm_v2_64(Handle, c_int, c_int, c_int, c_int, i64, i64, *const f32, Address, i64, Address, i64);
    cublasStrsmBatched(Handle, c_int, c_int, c_int, c_int, c_int, c_int, *const f32, Address, c_int, Address, c_int, c_int);
});

library!(Cusolver {
    cusolverGetProperty(c_int, *mut c_int);
    cusolverDnCreate(*mut Handle);
    cusolverDnDestroy(Handle);
    cusolverDnSetStream(Handle, Handle);
    cusolverDnCreateParams(*mut Handle);
    cusolverDnDestroyParams(Handle);
    cusolverDnXpotrf_bufferSize(Handle, Handle, c_int, i64, c_int, Address, i64, c_int, *mut usize, *mut usize);
    cusolverDnXpotrf(Handle, Handle, c_int, i64, c_int, Address, i64, c_int, Address, usize, *mut u8, usize, Address);
    cusolverDnSpotrfBatched(Handle, c_int, c_int, Address, c_int, Address, c_int);
});

/// cuBLAS and cuSOLVER of one version of CUDA, where they load.
pub(super) struct AlgebraLibraries {
    pub cublas: Option<Cublas>,
    pub cusolver: Option<Cusolver>,
}

/// The driver, if there is one. cudarc then loads the same.
pub(super) fn driver() -> Option<&'static Driver> {
    static LOADED: LazyLock<Option<Driver>> = LazyLock::new(|| Driver::load(DRIVER));
    static ALIAS: OnceLock<Option<(File, Library)>> = OnceLock::new();
    let driver = LOADED.as_ref()?;
    // Where that is not allowed, cudarc searches by itself, which fails only beside a stub.
    ALIAS.get_or_init(|| alias::load("libcuda.so", DRIVER).ok());
    Some(driver)
}

/// The newest that a driver for this major version of CUDA runs.
pub(super) fn algebra_libraries(driver_major: i32) -> &'static AlgebraLibraries {
    static LOADED: OnceLock<AlgebraLibraries> = OnceLock::new();
    LOADED.get_or_init(|| {
        let supported = ALGEBRA_LIBRARIES.into_iter().filter(|(major, _)| *major <= driver_major);
        let is_supported =
            |cublas: &Cublas| (OLDEST_CUBLAS..=driver_major).contains(&version(cublas.cublasGetProperty)[0]);
        let mut incomplete = None;
        for [cublas, cusolver] in supported.map(|(_, names)| names).chain([UNVERSIONED_LIBRARIES]) {
            let Some(cublas) = Cublas::load(cublas).filter(is_supported) else { continue };
            match Cusolver::load(cusolver) {
                Some(cusolver) => return AlgebraLibraries { cublas: Some(cublas), cusolver: Some(cusolver) },
                None => incomplete = Some(cublas),
            }
        }
        AlgebraLibraries { cublas: incomplete, cusolver: None }
    })
}

/// A library's major and minor version. A stub gives zeros.
pub(super) fn version(get_property: unsafe extern "C" fn(c_int, *mut c_int) -> c_int) -> [i32; 2] {
    VERSION_PROPERTIES.map(|property| {
        let mut value = 0;
        // SAFETY: the pointer is to a live integer.
        unsafe { get_property(property, &mut value) };
        value
    })
}
