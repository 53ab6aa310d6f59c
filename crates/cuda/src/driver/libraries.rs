//! cuBLAS and cuSOLVER on a lane's stream. Their default math is true f32. Our upper triangle is their lower one.

use cudarc::cublas::sys::cublasOperation_t::{CUBLAS_OP_N as PLAIN, CUBLAS_OP_T as TRANSPOSED};
use cudarc::cublas::sys::{self as blas, cublasFillMode_t::CUBLAS_FILL_MODE_LOWER as LOWER};
use cudarc::cusolver::sys as solver;

use super::{Lane, Result, ReturnCode, output};
use crate::blas::{DeviceView, Gemm, Operand};

/// A size that does not fit becomes one that the library refuses.
fn int(size: usize) -> i32 {
    size.try_into().unwrap_or(-1)
}

fn pointer(view: DeviceView) -> *mut f32 {
    std::ptr::without_provenance_mut(view.address as usize)
}

fn operation(operand: Operand) -> blas::cublasOperation_t {
    if operand.transposed { TRANSPOSED } else { PLAIN }
}

impl Lane {
    pub fn multiply(&mut self, gemm: Gemm) -> Result<()> {
        let Gemm { m, n, k, a, b, c, alpha, beta, batches } = gemm;
        if m == 0 || n == 0 || k == 0 {
            return Ok(());
        }
        // SAFETY: the only host memory is the two factors, which it reads before it returns.
        unsafe {
            blas::cublasSgemmStridedBatched(
                self.handles.blas,
                operation(a),
                operation(b),
                int(m),
                int(n),
                int(k),
                &alpha,
                pointer(a.view),
                int(a.view.stride),
                a.batch_stride as i64,
                pointer(b.view),
                int(b.view.stride),
                b.batch_stride as i64,
                &beta,
                pointer(c.view),
                int(c.view.stride),
                c.batch_stride as i64,
                int(batches),
            )
        }
        .check("a matrix product")
    }

    /// Adds `rows^T * rows` to the upper triangle.
    pub fn gram(&mut self, to: DeviceView, rows: DeviceView) -> Result<()> {
        let n = int(rows.columns);
        let k = int(rows.rows);
        let lda = int(rows.stride);
        let ldc = int(to.stride);
        // SAFETY: as in `multiply`.
        unsafe {
            blas::cublasSsyrk_v2(
                self.handles.blas,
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
        .check("a Gram matrix")
    }

    /// cuBLAS sees `L = factor^T` and `B = columns^T`, and solves `Z L^T = B`, then `X L = Z`.
    pub fn solve(&mut self, factor: DeviceView, columns: DeviceView) -> Result<()> {
        let m = int(columns.columns);
        let n = int(columns.rows);
        let lda = int(factor.stride);
        let ldb = int(columns.stride);
        let right = blas::cublasSideMode_t::CUBLAS_SIDE_RIGHT;
        let non_unit_diagonal = blas::cublasDiagType_t::CUBLAS_DIAG_NON_UNIT;
        for op in [TRANSPOSED, PLAIN] {
            // SAFETY: as in `multiply`.
            unsafe {
                blas::cublasStrsm_v2(
                    self.handles.blas,
                    right,
                    LOWER,
                    op,
                    non_unit_diagonal,
                    m,
                    n,
                    &1.0,
                    pointer(factor),
                    lda,
                    pointer(columns),
                    ldb,
                )
            }
            .check("a triangular solve")?;
        }
        Ok(())
    }

    /// Factors the upper triangle in place. False if the matrix is not positive definite.
    pub fn factor(&mut self, square: DeviceView) -> Result<bool> {
        let handle = self.handles.solver;
        let lower = solver::cublasFillMode_t::CUBLAS_FILL_MODE_LOWER;
        let n = int(square.rows);
        let a = pointer(square);
        let lda = int(square.stride);
        // SAFETY: the size goes to a live integer.
        let workspace_values = output(0, "a factorization", |to| unsafe {
            solver::cusolverDnSpotrf_bufferSize(handle, lower, n, a, lda, to)
        })?;
        let workspace = self.temporary_matrix(1, workspace_values.max(1) as usize)?;
        let failed_at = self.temporary_matrix(1, 1)?;
        // SAFETY: every pointer is to device memory.
        unsafe {
            solver::cusolverDnSpotrf(
                handle,
                lower,
                n,
                a,
                lda,
                pointer(workspace),
                workspace_values,
                pointer(failed_at).cast(),
            )
        }
        .check("a factorization")?;
        Ok(self.download::<i32>(failed_at.address, 1)? == [0])
    }
}
