//! cuBLAS and cuSOLVER on a lane's stream. Their default math is true f32. Our upper triangle is their lower one.

use std::ptr::null_mut;

use cudarc::cublas::sys::cublasOperation_t::{CUBLAS_OP_N as PLAIN, CUBLAS_OP_T as TRANSPOSED};
use cudarc::cublas::sys::{self as blas, cublasFillMode_t::CUBLAS_FILL_MODE_LOWER as LOWER};
use cudarc::cusolver::sys as solver;
use cudarc::driver::sys::CUstream;

use super::{Lane, Result, ReturnCode, output};
use crate::blas::{DeviceView, Gemm};

pub(super) struct Libraries {
    blas: blas::cublasHandle_t,
    solver: solver::cusolverDnHandle_t,
}

impl Libraries {
    pub fn new(stream: CUstream) -> Result<Self> {
        // SAFETY: both libraries were found, and a driver's stream is also the runtime's.
        unsafe {
            let blas = output(null_mut(), "cublasCreate", |to| blas::cublasCreate_v2(to))?;
            let solver = output(null_mut(), "cusolverDnCreate", |to| solver::cusolverDnCreate(to))?;
            blas::cublasSetStream_v2(blas, stream.cast()).doing("cublasSetStream")?;
            solver::cusolverDnSetStream(solver, stream.cast()).doing("cusolverDnSetStream")?;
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

/// A size that does not fit becomes one that the library refuses.
fn int(size: usize) -> i32 {
    size.try_into().unwrap_or(-1)
}

fn pointer(span: DeviceView) -> *mut f32 {
    std::ptr::without_provenance_mut(span.address as usize)
}

impl Lane {
    pub fn multiply(&mut self, Gemm { mnk, abc, alpha, beta, batches }: Gemm) -> Result<()> {
        if mnk.contains(&0) {
            return Ok(());
        }
        let [m, n, k] = mnk.map(int);
        let [op_a, op_b, _] = abc.map(|of| if of.transposed { TRANSPOSED } else { PLAIN });
        let [(a, lda, step_a), (b, ldb, step_b), (c, ldc, step_c)] =
            abc.map(|of| (pointer(of.span), int(of.span.stride), of.step as i64));
        // SAFETY: the only host memory is the two factors, which it reads before it returns.
        unsafe {
            blas::cublasSgemmStridedBatched(
                self.libraries.blas,
                op_a,
                op_b,
                m,
                n,
                k,
                &alpha,
                a,
                lda,
                step_a,
                b,
                ldb,
                step_b,
                &beta,
                c,
                ldc,
                step_c,
                int(batches),
            )
        }
        .doing("a matrix product")
    }

    /// Adds `rows^T * rows` to the upper triangle.
    pub fn gram(&mut self, to: DeviceView, rows: DeviceView) -> Result<()> {
        let [n, k, lda, ldc] = [rows.columns, rows.rows, rows.stride, to.stride].map(int);
        // SAFETY: as in `multiply`.
        unsafe {
            blas::cublasSsyrk_v2(
                self.libraries.blas,
                LOWER,
                PLAIN,
                n,
                k,
                &1.0,
                pointer(rows),
                lda,
                &1.0,
                pointer(to),
                ldc,
            )
        }
        .doing("a Gram matrix")
    }

    /// cuBLAS sees `L = factor^T` and `B = columns^T`, and solves `Z L^T = B`, then `X L = Z`.
    pub fn solve(&mut self, factor: DeviceView, columns: DeviceView) -> Result<()> {
        let [m, n, lda, ldb] = [columns.columns, columns.rows, factor.stride, columns.stride].map(int);
        let right = blas::cublasSideMode_t::CUBLAS_SIDE_RIGHT;
        let stored = blas::cublasDiagType_t::CUBLAS_DIAG_NON_UNIT;
        [TRANSPOSED, PLAIN].into_iter().try_for_each(|op| {
            // SAFETY: as in `multiply`.
            unsafe {
                blas::cublasStrsm_v2(
                    self.libraries.blas,
                    right,
                    LOWER,
                    op,
                    stored,
                    m,
                    n,
                    &1.0,
                    pointer(factor),
                    lda,
                    pointer(columns),
                    ldb,
                )
            }
            .doing("a triangular solve")
        })
    }

    /// Factors the upper triangle in place. False if the matrix is not positive definite.
    pub fn factor(&mut self, square: DeviceView) -> Result<bool> {
        let handle = self.libraries.solver;
        let lower = solver::cublasFillMode_t::CUBLAS_FILL_MODE_LOWER;
        let n = int(square.rows);
        let a = pointer(square);
        let lda = int(square.stride);
        // SAFETY: the size goes to a live integer.
        let values = output(0, "a factorization", |to| unsafe {
            solver::cusolverDnSpotrf_bufferSize(handle, lower, n, a, lda, to)
        })?;
        let room = self.temporary_matrix(1, values.max(1) as usize)?;
        let failed_at = self.temporary_matrix(1, 1)?;
        // SAFETY: every pointer is to device memory.
        unsafe { solver::cusolverDnSpotrf(handle, lower, n, a, lda, pointer(room), values, pointer(failed_at).cast()) }
            .doing("a factorization")?;
        Ok(self.download::<i32>(failed_at.address, 1)? == [0])
    }
}
