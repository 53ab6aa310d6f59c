//! Products, triangular solves and factorizations through cuBLAS and cuSOLVER. Our upper triangle is their lower one.

use std::ffi::c_int;

use narrowcast_compute::Precision;

use super::status::{check_cublas, check_cusolver};
use super::{Queue, Result};
use crate::blas::{DeviceView, Gemm, Operand};

const CUBLAS_OP_N: c_int = 0;
const CUBLAS_OP_T: c_int = 1;
const CUBLAS_FILL_MODE_LOWER: c_int = 0;
const CUBLAS_SIDE_RIGHT: c_int = 1;
const CUBLAS_DIAG_NON_UNIT: c_int = 0;
const CUDA_R_32F: c_int = 0;
const CUBLAS_COMPUTE_32F: c_int = 68;
const CUBLAS_COMPUTE_32F_FAST_TF32: c_int = 77;
const CUBLAS_GEMM_DEFAULT: c_int = -1;
/// cuBLAS cannot see the addresses in a list, and on tensor cores it assumes that they have this alignment.
const TENSOR_CORE_ALIGNMENT: u64 = 16;

/// A size that does not fit becomes one that the library refuses.
fn int(size: usize) -> c_int {
    size.try_into().unwrap_or(-1)
}

fn operation(operand: Operand) -> c_int {
    if operand.transposed { CUBLAS_OP_T } else { CUBLAS_OP_N }
}

fn compute_type(precision: Precision) -> c_int {
    match precision {
        Precision::Mixed => CUBLAS_COMPUTE_32F_FAST_TF32,
        Precision::F32 => CUBLAS_COMPUTE_32F,
    }
}

impl Queue {
    /// A batch of products whose operands are evenly spaced.
    pub fn multiply(&mut self, gemm: Gemm, precision: Precision) -> Result<()> {
        let Gemm { m, n, k, a, b, c, alpha, beta, batches } = gemm;
        if m == 0 || n == 0 || k == 0 {
            return Ok(());
        }
        self.activity.launches += 1;
        // SAFETY: the only host memory is the two factors, which it reads before it returns.
        #[rustfmt::skip]
        let status = unsafe {
            (self.handles.cublas.cublasGemmStridedBatchedEx)(
                self.handles.blas, operation(a), operation(b), int(m), int(n), int(k), &alpha,
                a.view.address, CUDA_R_32F, int(a.view.stride), a.batch_stride as i64,
                b.view.address, CUDA_R_32F, int(b.view.stride), b.batch_stride as i64, &beta,
                c.view.address, CUDA_R_32F, int(c.view.stride), c.batch_stride as i64,
                int(batches), compute_type(precision), CUBLAS_GEMM_DEFAULT,
            )
        };
        check_cublas(status, "a matrix product")
    }

    /// Products that differ only in where their operands are, in one launch.
    pub fn multiply_all(&mut self, gemms: &[Gemm], precision: Precision) -> Result<()> {
        let Gemm { m, n, k, a, b, c, alpha, beta, .. } = gemms[0];
        if gemms.len() == 1 {
            return self.multiply(gemms[0], precision);
        }
        let addresses_of = |operand: fn(&Gemm) -> Operand| gemms.iter().map(move |gemm| operand(gemm).view.address);
        let addresses = Vec::from_iter(
            addresses_of(|gemm| gemm.a).chain(addresses_of(|gemm| gemm.b)).chain(addresses_of(|gemm| gemm.c)),
        );
        let is_aligned = addresses.iter().all(|address| address.is_multiple_of(TENSOR_CORE_ALIGNMENT));
        let precision = if is_aligned { precision } else { Precision::F32 };
        let lists = self.send(&addresses)?;
        let list = |index: usize| lists + (index * gemms.len() * size_of::<u64>()) as u64;
        self.activity.launches += 1;
        // SAFETY: as in `multiply`.
        #[rustfmt::skip]
        let status = unsafe {
            (self.handles.cublas.cublasGemmBatchedEx)(
                self.handles.blas, operation(a), operation(b), int(m), int(n), int(k), &alpha,
                list(0), CUDA_R_32F, int(a.view.stride),
                list(1), CUDA_R_32F, int(b.view.stride), &beta,
                list(2), CUDA_R_32F, int(c.view.stride),
                int(gemms.len()), compute_type(precision), CUBLAS_GEMM_DEFAULT,
            )
        };
        check_cublas(status, "a batch of matrix products")
    }

    /// For each member of the stacks, cuBLAS sees `L = factor^T` and `B = columns^T`, and solves `Z L^T = B`, then `X L = Z`.
    pub fn solve(&mut self, factors: DeviceView, columns: DeviceView) -> Result<()> {
        let size = factors.columns;
        let count = factors.rows / size;
        let factor_list = self.send_addresses(factors.member_addresses(count))?;
        let column_list = self.send_addresses(columns.member_addresses(count))?;
        let cublas = self.handles.cublas;
        for transposition in [CUBLAS_OP_T, CUBLAS_OP_N] {
            self.activity.launches += 1;
            // SAFETY: as in `multiply`.
            #[rustfmt::skip]
            let status = unsafe {
                if count == 1 {
                    (cublas.cublasStrsm_v2_64)(
                        self.handles.blas, CUBLAS_SIDE_RIGHT, CUBLAS_FILL_MODE_LOWER, transposition, CUBLAS_DIAG_NON_UNIT,
                        columns.columns as i64, size as i64, &1.0,
                        factors.address, factors.stride as i64, columns.address, columns.stride as i64,
                    )
                } else {
                    (cublas.cublasStrsmBatched)(
                        self.handles.blas, CUBLAS_SIDE_RIGHT, CUBLAS_FILL_MODE_LOWER, transposition, CUBLAS_DIAG_NON_UNIT,
                        int(columns.columns), int(size), &1.0,
                        factor_list, int(factors.stride), column_list, int(columns.stride), int(count),
                    )
                }
            };
            check_cublas(status, "a triangular solve")?;
        }
        Ok(())
    }

    /// Factors the upper triangles of a stack in place. Gives the address of an `i32` for each, which is 0 if it is
    /// positive definite.
    pub fn factor(&mut self, squares: DeviceView) -> Result<u64> {
        let size = squares.columns;
        let count = squares.rows / size;
        let verdicts = self.temporary(size_of::<i32>() * count)?;
        self.activity.launches += 1;
        if count == 1 {
            self.factor_one(squares, verdicts)?;
            return Ok(verdicts);
        }
        let list = self.send_addresses(squares.member_addresses(count))?;
        let factor_all = self.handles.cusolver.cusolverDnSpotrfBatched;
        // SAFETY: every pointer is to device memory.
        let status = unsafe {
            factor_all(
                self.handles.solver,
                CUBLAS_FILL_MODE_LOWER,
                int(size),
                list,
                int(squares.stride),
                verdicts,
                int(count),
            )
        };
        check_cusolver(status, "a batch of factorizations")?;
        Ok(verdicts)
    }

    /// Through the 64-bit calls, since a Hessian that is wider than 46,340 has more values than an `i32` counts.
    fn factor_one(&mut self, square: DeviceView, verdict: u64) -> Result<()> {
        const WHAT: &str = "a factorization";
        let cusolver = self.handles.cusolver;
        let size = square.columns as i64;
        let stride = square.stride as i64;
        let mut device_bytes = 0;
        let mut host_bytes = 0;
        // SAFETY: the sizes go to live integers.
        #[rustfmt::skip]
        let status = unsafe {
            (cusolver.cusolverDnXpotrf_bufferSize)(
                self.handles.solver, self.handles.solver_options, CUBLAS_FILL_MODE_LOWER, size,
                CUDA_R_32F, square.address, stride, CUDA_R_32F, &mut device_bytes, &mut host_bytes,
            )
        };
        check_cusolver(status, WHAT)?;
        let workspace = self.temporary(device_bytes)?;
        self.handles.host_workspace.resize(host_bytes, 0);
        // SAFETY: both workspaces have their stated sizes, and the host's stays until the next factorization.
        #[rustfmt::skip]
        let status = unsafe {
            (cusolver.cusolverDnXpotrf)(
                self.handles.solver, self.handles.solver_options, CUBLAS_FILL_MODE_LOWER, size,
                CUDA_R_32F, square.address, stride, CUDA_R_32F,
                workspace, device_bytes, self.handles.host_workspace.as_mut_ptr(), host_bytes, verdict,
            )
        };
        check_cusolver(status, WHAT)
    }
}
