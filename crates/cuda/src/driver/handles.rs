//! The handles of cuBLAS and cuSOLVER, bound to one stream.

use std::ptr::null_mut;

use cudarc::cublas::sys as blas;
use cudarc::cusolver::sys as solver;
use cudarc::driver::sys::CUstream;

use super::{Result, ReturnCode, output};

pub(super) struct LibraryHandles {
    pub blas: blas::cublasHandle_t,
    pub solver: solver::cusolverDnHandle_t,
}

impl LibraryHandles {
    pub fn new(stream: CUstream) -> Result<Self> {
        // SAFETY: both libraries were found, and a driver's stream is also the runtime's.
        unsafe {
            let blas = output(null_mut(), "cublasCreate", |to| blas::cublasCreate_v2(to))?;
            let solver = output(null_mut(), "cusolverDnCreate", |to| solver::cusolverDnCreate(to))?;
            blas::cublasSetStream_v2(blas, stream.cast()).check("cublasSetStream")?;
            solver::cusolverDnSetStream(solver, stream.cast()).check("cusolverDnSetStream")?;
            Ok(Self { blas, solver })
        }
    }

    /// # Safety
    /// They are not used again.
    pub unsafe fn destroy(&mut self) {
        // SAFETY: both came from `new`.
        unsafe {
            solver::cusolverDnDestroy(self.solver);
            blas::cublasDestroy_v2(self.blas);
        }
    }
}
