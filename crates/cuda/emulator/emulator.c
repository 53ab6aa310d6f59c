// Stands in for the CUDA driver, cuBLAS and cuSOLVER, as NVIDIA documents them, so that the tests can run the real
// binary's GPU path. It refuses wrong arguments, poisons fresh memory, and aborts on a write past an allocation.
// It does not show timing, races between streams, or what NVIDIA's compiler makes of the kernels.
//
// EMULATED_MEMORY is the GPU's size in MiB, EMULATED_CAPABILITY its major version, and with EMULATED_TF32 matrix
// products lose precision.

#include <stdio.h>

#include "kernels.h"

enum { INVALID = 1, OUT_OF_MEMORY = 2, NO_CONTEXT = 201, NOT_FOUND = 500, BLAS_INVALID = 7, GUARD = 256 };
#define NEEDS_CONTEXT if (!context) return NO_CONTEXT
#define SUCCEEDS(name) int name(void) { NEEDS_CONTEXT; return 0; }
#define CREATES(name) int name(void **handle) { NEEDS_CONTEXT; *handle = kernels; return 0; }

static _Thread_local void *context;
static _Atomic size_t allocated;
static const char *image;

static long setting(const char *name, long otherwise) { return getenv(name) ? atol(getenv(name)) : otherwise; }
static size_t memory(void) { return (size_t)setting("EMULATED_MEMORY", 16384) << 20; }

int cuInit(unsigned flags) { return flags ? INVALID : 0; }
int cuDriverGetVersion(int *version) { *version = 12080; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return ordinal ? 101 : 0; }
int cuDeviceGetName(char *name, int room) { snprintf(name, room, "Emulated GPU"); return 0; }
int cuDeviceGetAttribute(int *value, int attribute) { *value = attribute == 75 ? setting("EMULATED_CAPABILITY", 9) : 0; return 0; }
int cuDeviceTotalMem_v2(size_t *bytes) { *bytes = memory(); return 0; }
int cuDevicePrimaryCtxRetain(void **handle) { *handle = kernels; return 0; }
int cuDevicePrimaryCtxRelease_v2(void) { return 0; }
int cuCtxSetCurrent(void *handle) { context = handle; return 0; }
int cuMemGetInfo_v2(size_t *spare, size_t *total) { NEEDS_CONTEXT; *total = memory(); *spare = *total - allocated; return 0; }
int cuModuleLoadData(void **module, const char *ptx) { NEEDS_CONTEXT; *module = kernels; image = strdup(ptx); return 0; }
CREATES(cuStreamCreate) CREATES(cuEventCreate) CREATES(cuDeviceGetDefaultMemPool) CREATES(cublasCreate_v2) CREATES(cusolverDnCreate)
SUCCEEDS(cuModuleUnload) SUCCEEDS(cuStreamSynchronize) SUCCEEDS(cuStreamDestroy_v2) SUCCEEDS(cuMemPoolSetAttribute)
SUCCEEDS(cuMemPoolTrimTo) SUCCEEDS(cuEventRecord) SUCCEEDS(cuEventSynchronize) SUCCEEDS(cuEventDestroy_v2)
SUCCEEDS(cublasDestroy_v2) SUCCEEDS(cublasSetStream_v2) SUCCEEDS(cusolverDnDestroy) SUCCEEDS(cusolverDnSetStream)

int cuModuleGetFunction(const Kernel **found, void *module, const char *name) {
    char entry[80];
    snprintf(entry, sizeof entry, ".entry %s(", name);
    for (*found = kernels; *found < kernels + kernel_count; ++*found)
        if (!strcmp((*found)->name, name) && strstr(image, entry)) return 0;
    return NOT_FOUND;
}

int cuLaunchKernel(const Kernel *kernel, unsigned grid, unsigned grid_y, unsigned grid_z, unsigned block, unsigned block_y,
                   unsigned block_z, unsigned shared, void *stream, void **parameters, void **extra) {
    NEEDS_CONTEXT;
    const i64 *args = parameters[0], words = args[0], count = args[1];
    int covers = grid > 0 && grid < 1u << 31 && (i64)grid * block >= count && grid_y * grid_z * block_y * block_z == 1;
    if (!covers || block % WARP || block > 1024 || extra || words * 8 != kernel->bytes || (kernel->is_warp && count % WARP)) return INVALID;
    run_kernel(kernel, args, count);
    return 0;
}

int cuMemAllocAsync(u8 **address, size_t bytes) {
    NEEDS_CONTEXT;
    if (!bytes) return INVALID;
    if (allocated + bytes > memory()) return OUT_OF_MEMORY;
    allocated += bytes;
    *address = (u8 *)memset(malloc(bytes + 2 * GUARD), 0xFF, bytes + 2 * GUARD) + GUARD;
    memcpy(*address - GUARD, &bytes, sizeof bytes);
    return 0;
}

int cuMemFreeAsync(u8 *address) {
    NEEDS_CONTEXT;
    size_t bytes = *(size_t *)(address - GUARD);
    for (int at = 0; at < GUARD / 2; at++) if (address[-1 - at] != 0xFF || address[bytes + at] != 0xFF) abort();
    allocated -= bytes;
    free(memset(address - GUARD, 0xFF, bytes + GUARD));
    return 0;
}

int cuMemsetD8Async(void *to, u8 value, size_t bytes) { NEEDS_CONTEXT; memset(to, value, bytes); return 0; }
int cuMemcpyHtoDAsync_v2(void *to, const void *from, size_t bytes) { NEEDS_CONTEXT; memcpy(to, from, bytes); return 0; }
int cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t bytes) { NEEDS_CONTEXT; memcpy(to, from, bytes); return 0; }
int cuMemHostAlloc(void **address, size_t bytes) { NEEDS_CONTEXT; *address = malloc(bytes); return 0; }
int cuMemFreeHost(void *address) { NEEDS_CONTEXT; free(address); return 0; }
int cublasGetProperty(int which, int *value) { *value = which ? 8 : 12; return 0; }
int cusolverGetProperty(int which, int *value) { *value = which ? 7 : 11; return 0; }

// From here on, matrices are column-major. An operation of 1 transposes, and a fill mode of 0 is the lower triangle.
#define OP(matrix, transposed, lead, row, column) ((transposed) ? matrix[(column) + (i64)(row) * lead] : matrix[(row) + (i64)(column) * lead])

int cublasSgemmStridedBatched(void *handle, int ta, int tb, int m, int n, int k, const float *alpha, const float *a, int lda,
                              i64 step_a, const float *b, int ldb, i64 step_b, const float *beta, float *c, int ldc, i64 step_c, int batches) {
    NEEDS_CONTEXT;
    if (m < 1 || n < 1 || k < 1 || lda < (ta ? k : m) || ldb < (tb ? n : k) || ldc < m) return BLAS_INVALID;
    u32 precision = setting("EMULATED_TF32", 0) ? ~0u << 13 : ~0u;
    float *left = malloc(sizeof(float) * m * (k + 1)), *sums = left + (i64)m * k;
    for (; batches--; a += step_a, b += step_b, c += step_c) {
        for (int l = 0; l < k; l++)
            for (int i = 0; i < m; i++) left[i + (i64)l * m] = __uint_as_float(__float_as_uint(OP(a, ta, lda, i, l)) & precision);
        for (int j = 0; j < n; j++) {
            memset(sums, 0, sizeof(float) * m);
            for (int l = 0; l < k; l++) {
                float factor = OP(b, tb, ldb, l, j);
                for (int i = 0; i < m; i++) sums[i] += left[i + (i64)l * m] * factor;
            }
            for (int i = 0; i < m; i++) c[i + (i64)j * ldc] = *alpha * sums[i] + (*beta ? *beta * c[i + (i64)j * ldc] : 0);
        }
    }
    free(left);
    return 0;
}

int cublasSsyrk_v2(void *handle, int upper, int ta, int n, int k, const float *alpha, const float *a, int lda, const float *beta, float *c, int ldc) {
    float zero = 0, *whole = malloc(sizeof(float) * n * n);
    int status = ldc < n ? BLAS_INVALID : cublasSgemmStridedBatched(handle, ta, !ta, n, n, k, alpha, a, lda, 0, a, lda, 0, &zero, whole, n, 0, 1);
    for (i64 j = 0; j < n && !status; j++)
        for (i64 i = upper ? 0 : j; i < (upper ? j + 1 : n); i++) c[i + j * ldc] = whole[i + j * n] + *beta * c[i + j * ldc];
    free(whole);
    return status;
}

// Only `X op(A) = alpha B` with a diagonal that is stored: side 1, diagonal 0.
int cublasStrsm_v2(void *handle, int side, int upper, int ta, int unit, int m, int n, const float *alpha, const float *a, int lda, float *b, int ldb) {
    NEEDS_CONTEXT;
    if (side != 1 || unit || *alpha != 1 || lda < n || ldb < m) return BLAS_INVALID;
    int forwards = upper != ta;
    for (i64 turn = 0; turn < n; turn++) {
        i64 j = forwards ? turn : n - 1 - turn;
        for (i64 l = forwards ? 0 : j + 1; l < (forwards ? j : n); l++) {
            float factor = OP(a, ta, lda, l, j);
            for (int i = 0; i < m; i++) b[i + j * ldb] -= b[i + l * ldb] * factor;
        }
        for (int i = 0; i < m; i++) b[i + j * ldb] /= a[j + j * lda];
    }
    return 0;
}

int cusolverDnSpotrf_bufferSize(void *handle, int upper, int n, float *a, int lda, int *values) { *values = 3 * n; return 0; }

int cusolverDnSpotrf(void *handle, int upper, int n, float *a, int lda, float *room, int values, int *failed_at) {
    NEEDS_CONTEXT;
    if (upper || lda < n || values < 3 * n) return 3;
    memset(room, 0, sizeof(float) * values);
    *failed_at = 0;
    for (i64 j = 0; j < n && !*failed_at; j++) {
        for (i64 l = 0; l < j; l++)
            for (i64 i = j; i < n; i++) a[i + j * lda] -= a[i + l * lda] * a[j + l * lda];
        float pivot = sqrtf(a[j + j * lda]);
        if (!(pivot > 0)) *failed_at = j + 1;
        for (i64 i = j; i < n; i++) a[i + j * lda] /= pivot;
    }
    return 0;
}
