// cuBLAS and cuSOLVER. Matrices are column-major. An operation of 1 transposes, and a fill mode of 0 is the lower triangle.

enum { SOLVER_INVALID = 3, BLAS_INVALID = 7 };
enum { REAL_32F = 0, COMPUTE_32F = 68, COMPUTE_32F_FAST_TF32 = 77, GEMM_DEFAULT = -1, SIDE_RIGHT = 1 };
// TF32 keeps 10 of the 23 bits of a mantissa. Cutting off the rest is the worst that a tensor core does.
#define TF32_BITS (~0u << 13)
#define OP(matrix, transposed, lead, row, column) ((transposed) ? matrix[(column) + (i64)(row) * lead] : matrix[(row) + (i64)(column) * lead])

typedef struct { Stream *stream; } Handle;

int cublasGetProperty(int which, int *value) { *value = which ? 8 : 12; return 0; }
int cusolverGetProperty(int which, int *value) { *value = which ? 7 : 11; return 0; }
int cublasCreate_v2(Handle **handle) { ENTER; *handle = calloc(1, sizeof(Handle)); return 0; }
int cublasSetStream_v2(Handle *handle, Stream *stream) { ENTER; handle->stream = stream; return 0; }
int cublasDestroy_v2(Handle *handle) { ENTER; free(handle); return 0; }
int cusolverDnCreate(Handle **handle) { return cublasCreate_v2(handle); }
int cusolverDnSetStream(Handle *handle, Stream *stream) { return cublasSetStream_v2(handle, stream); }
int cusolverDnDestroy(Handle *handle) { return cublasDestroy_v2(handle); }
int cusolverDnCreateParams(Handle **options) { return cublasCreate_v2(options); }
int cusolverDnDestroyParams(Handle *options) { return cublasDestroy_v2(options); }

// The matrices of a batch are evenly spaced, or are listed in the device's memory.
typedef struct { float *first; i64 step; float *const *list; i64 lead; } Batch;

static float *member(Batch batch, int index) { return batch.list ? batch.list[index] : batch.first + index * batch.step; }

typedef struct { int ta, tb, m, n, k, batches, is_tf32; float alpha, beta; Batch a, b, c; } Gemm;

enum { TILE_ROWS = 32, TILE_COLUMNS = 4 };

// Each sum runs in the order of `k`. A tile of them stays in registers.
static void multiply_one(const Gemm *p, const float *a, const float *b, float *c) {
    const u32 kept = p->is_tf32 || setting("EMULATED_TF32", 0) ? TF32_BITS : ~0u;
    const i64 k = p->k;
    float(*left)[TILE_ROWS] = calloc(k, sizeof *left), *right = calloc(k * (p->n + TILE_COLUMNS), sizeof(float));
    for (i64 j = 0; j < p->n; j++)
        for (i64 l = 0; l < k; l++) right[j * k + l] = __uint_as_float(__float_as_uint(OP(b, p->tb, p->b.lead, l, j)) & kept);
    for (i64 top = 0; top < p->m; top += TILE_ROWS) {
        const i64 rows = p->m - top < TILE_ROWS ? p->m - top : TILE_ROWS;
        for (i64 l = 0; l < k; l++)
            for (i64 i = 0; i < rows; i++) left[l][i] = __uint_as_float(__float_as_uint(OP(a, p->ta, p->a.lead, top + i, l)) & kept);
        for (i64 first = 0; first < p->n; first += TILE_COLUMNS) {
            float sums[TILE_COLUMNS][TILE_ROWS] = {0};
            for (i64 l = 0; l < k; l++)
                for (int j = 0; j < TILE_COLUMNS; j++)
                    for (int i = 0; i < TILE_ROWS; i++) sums[j][i] += left[l][i] * right[(first + j) * k + l];
            for (i64 j = first; j < first + TILE_COLUMNS && j < p->n; j++) {
                float *column = c + top + j * p->c.lead;
                for (i64 i = 0; i < rows; i++) column[i] = p->alpha * sums[j - first][i] + (p->beta ? p->beta * column[i] : 0);
            }
        }
    }
    free(left);
    free(right);
}

static void multiply(void *args) {
    const Gemm *p = args;
    for (int index = 0; index < p->batches && !is_tracing; index++) {
        float *a = member(p->a, index), *b = member(p->b, index), *c = member(p->c, index);
        // On tensor cores, a listed address that is not a multiple of 16 faults.
        if (p->is_tf32 && p->a.list && ((size_t)a | (size_t)b | (size_t)c) % 16) abort();
        multiply_one(p, a, b, c);
    }
}

static int queue_gemm(Handle *handle, Gemm gemm, int types, int compute_type, int algorithm) {
    ENTER;
    const int fits = gemm.a.lead >= (gemm.ta ? gemm.k : gemm.m) && gemm.b.lead >= (gemm.tb ? gemm.n : gemm.k) && gemm.c.lead >= gemm.m;
    gemm.is_tf32 = compute_type == COMPUTE_32F_FAST_TF32;
    if (gemm.m < 1 || gemm.n < 1 || gemm.k < 1 || gemm.batches < 1 || !fits) return BLAS_INVALID;
    if (types != REAL_32F || algorithm != GEMM_DEFAULT || !(gemm.is_tf32 || compute_type == COMPUTE_32F)) return BLAS_INVALID;
    counts.launches++;
    *(gemm.is_tf32 ? &counts.tf32_flops : &counts.f32_flops) += (i64)2 * gemm.m * gemm.n * gemm.k * gemm.batches;
    ENQUEUE(handle->stream, multiply, gemm);
    return 0;
}

int cublasGemmStridedBatchedEx(Handle *handle, int ta, int tb, int m, int n, int k, const float *alpha,
                               float *a, int a_type, int lda, i64 a_step, float *b, int b_type, int ldb, i64 b_step, const float *beta,
                               float *c, int c_type, int ldc, i64 c_step, int batches, int compute_type, int algorithm) {
    Gemm gemm = {ta, tb, m, n, k, batches, 0, *alpha, *beta, {a, a_step, NULL, lda}, {b, b_step, NULL, ldb}, {c, c_step, NULL, ldc}};
    return queue_gemm(handle, gemm, a_type | b_type | c_type, compute_type, algorithm);
}

int cublasGemmBatchedEx(Handle *handle, int ta, int tb, int m, int n, int k, const float *alpha,
                        float **a, int a_type, int lda, float **b, int b_type, int ldb, const float *beta,
                        float **c, int c_type, int ldc, int batches, int compute_type, int algorithm) {
    Gemm gemm = {ta, tb, m, n, k, batches, 0, *alpha, *beta, {NULL, 0, a, lda}, {NULL, 0, b, ldb}, {NULL, 0, c, ldc}};
    return queue_gemm(handle, gemm, a_type | b_type | c_type, compute_type, algorithm);
}

typedef struct { int upper, ta, batches; i64 m, n; Batch a, b; } Solve;

static void solve(void *args) {
    const Solve *p = args;
    const int forwards = p->upper != p->ta;
    for (int index = 0; index < p->batches && !is_tracing; index++) {
        float *a = member(p->a, index), *b = member(p->b, index);
        for (i64 turn = 0; turn < p->n; turn++) {
            const i64 j = forwards ? turn : p->n - 1 - turn;
            for (i64 l = forwards ? 0 : j + 1; l < (forwards ? j : p->n); l++) {
                const float factor = OP(a, p->ta, p->a.lead, l, j);
                for (i64 i = 0; i < p->m; i++) b[i + j * p->b.lead] -= b[i + l * p->b.lead] * factor;
            }
            for (i64 i = 0; i < p->m; i++) b[i + j * p->b.lead] /= a[j + j * p->a.lead];
        }
    }
}

// Only `X op(A) = B` with a diagonal that is stored.
static int queue_solve(Handle *handle, Solve work, int side, int unit, float alpha) {
    ENTER;
    if (side != SIDE_RIGHT || unit || alpha != 1 || work.a.lead < work.n || work.b.lead < work.m) return BLAS_INVALID;
    counts.launches++;
    counts.f32_flops += work.m * work.n * work.n * work.batches;
    ENQUEUE(handle->stream, solve, work);
    return 0;
}

int cublasStrsm_v2_64(Handle *handle, int side, int upper, int ta, int unit, i64 m, i64 n, const float *alpha, float *a, i64 lda, float *b, i64 ldb) {
    return queue_solve(handle, (Solve){upper, ta, 1, m, n, {a, 0, NULL, lda}, {b, 0, NULL, ldb}}, side, unit, *alpha);
}

int cublasStrsmBatched(Handle *handle, int side, int upper, int ta, int unit, int m, int n, const float *alpha, float **a, int lda, float **b, int ldb, int batches) {
    return queue_solve(handle, (Solve){upper, ta, batches, m, n, {NULL, 0, a, lda}, {NULL, 0, b, ldb}}, side, unit, *alpha);
}

typedef struct { int batches; i64 n; Batch a; int *failed_at; Span workspace; } Factorization;

static void factor(void *args) {
    Factorization *p = args;
    if (p->workspace.to) fill(&p->workspace);
    for (int index = 0; index < p->batches && !is_tracing; index++) {
        float *a = member(p->a, index);
        const i64 lead = p->a.lead;
        p->failed_at[index] = 0;
        for (i64 j = 0; j < p->n; j++) {
            for (i64 l = 0; l < j; l++)
                for (i64 i = j; i < p->n; i++) a[i + j * lead] -= a[i + l * lead] * a[j + l * lead];
            // As the library does, it leaves a finite matrix behind, so that only the verdict tells.
            if (!(a[j + j * lead] > 0)) {
                p->failed_at[index] = j + 1;
                break;
            }
            const float pivot = sqrtf(a[j + j * lead]);
            for (i64 i = j; i < p->n; i++) a[i + j * lead] /= pivot;
        }
    }
}

static int queue_factorization(Handle *handle, Factorization work, int upper) {
    ENTER;
    if (upper || work.a.lead < work.n) return SOLVER_INVALID;
    counts.launches++;
    counts.f32_flops += work.n * work.n * work.n / 3 * work.batches;
    ENQUEUE(handle->stream, factor, work);
    return 0;
}

int cusolverDnXpotrf_bufferSize(Handle *handle, Handle *options, int upper, i64 n, int type, float *a, i64 lda, int compute_type, size_t *on_device, size_t *on_host) {
    *on_device = 12 * n;
    *on_host = n;
    return 0;
}

int cusolverDnXpotrf(Handle *handle, Handle *options, int upper, i64 n, int type, float *a, i64 lda, int compute_type,
                     u8 *device_room, size_t device_bytes, u8 *host_room, size_t host_bytes, int *failed_at) {
    if (!options || (type | compute_type) != REAL_32F || device_bytes < 12 * n || host_bytes < n) return SOLVER_INVALID;
    memset(host_room, 0, host_bytes);
    return queue_factorization(handle, (Factorization){1, n, {a, 0, NULL, lda}, failed_at, {.to = device_room, .bytes = device_bytes}}, upper);
}

// The values of one matrix are counted in an `int` here.
int cusolverDnSpotrfBatched(Handle *handle, int upper, int n, float **a, int lda, int *failed_at, int batches) {
    if ((i64)n * lda >= 1ll << 31) return SOLVER_INVALID;
    return queue_factorization(handle, (Factorization){batches, n, {NULL, 0, a, lda}, failed_at}, upper);
}
