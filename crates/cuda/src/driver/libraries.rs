//! The handles of cuBLAS and cuSOLVER, bound to the compute stream.

use std::ptr::null_mut;

use super::loading::{Cublas, Cusolver, Handle};
use super::status::{check_cublas, check_cusolver};
use super::{Context, Installation, Result};

pub(super) struct LibraryHandles {
    pub cublas: &'static Cublas,
    pub cusolver: &'static Cusolver,
    pub blas: Handle,
    pub solver: Handle,
    /// The default options of cuSOLVER's 64-bit calls.
    pub solver_options: Handle,
    /// The part of a factorization's workspace that is on the host.
    pub host_workspace: Vec<u8>,
}

// SAFETY: a handle may be used from any thread, one at a time, and the queue's lock sees to that.
unsafe impl Send for LibraryHandles {}

impl LibraryHandles {
    pub fn new(installation: &Installation, context: &Context) -> Result<Self> {
        const WHAT: &str = "starting";
        let (cublas, cusolver) = installation.libraries()?;
        let stream = context.compute.cuda.cu_stream().cast();
        // It is built before the calls that may fail, so that dropping it destroys what they have made.
        let mut handles = Self {
            cublas,
            cusolver,
            blas: null_mut(),
            solver: null_mut(),
            solver_options: null_mut(),
            host_workspace: Vec::new(),
        };
        // SAFETY: each pointer is to a live handle, and a driver's stream is also the runtime's.
        unsafe {
            check_cublas((cublas.cublasCreate_v2)(&mut handles.blas), WHAT)?;
            check_cublas((cublas.cublasSetStream_v2)(handles.blas, stream), WHAT)?;
            check_cusolver((cusolver.cusolverDnCreate)(&mut handles.solver), WHAT)?;
            check_cusolver((cusolver.cusolverDnSetStream)(handles.solver, stream), WHAT)?;
            check_cusolver((cusolver.cusolverDnCreateParams)(&mut handles.solver_options), WHAT)?;
        }
        Ok(handles)
    }
}

impl Drop for LibraryHandles {
    fn drop(&mut self) {
        let destructors = [
            (self.cusolver.cusolverDnDestroyParams, self.solver_options),
            (self.cusolver.cusolverDnDestroy, self.solver),
            (self.cublas.cublasDestroy_v2, self.blas),
        ];
        for (destroy, handle) in destructors.into_iter().filter(|(_, handle)| !handle.is_null()) {
            // SAFETY: each handle came from its own library, and is not used again.
            unsafe { destroy(handle) };
        }
    }
}
