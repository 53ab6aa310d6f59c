// What all kernels share. They are plain C with no headers, so that NVRTC compiles them with no toolkit and the tests
// compile them for the host. Their only way to cooperate is a shuffle within a warp.

typedef long long i64;
typedef unsigned int u32;
typedef unsigned short u16;
typedef unsigned char u8;

// Some rows and columns of a row-major matrix.
typedef struct { float *at; i64 stride, rows, columns; } View;
#define AT(view, row, column) (view).at[(row) * (view).stride + (column)]

// A kernel takes one struct `p` of 8-byte fields, and runs once for each `index` below `count`. A WARP_KERNEL's count
// is whole warps. `words` is the struct's size as the caller believes it, for the tests to check.
#ifdef __CUDACC__
#define DEVICE static __device__ __forceinline__
#define KERNEL(name, ...)                                          \
    typedef struct { i64 words, count; __VA_ARGS__ } name##_args;  \
    DEVICE void name##_body(const name##_args *p, i64 index);      \
    extern "C" __global__ void name(const name##_args args) {      \
        i64 index = (i64)blockIdx.x * blockDim.x + threadIdx.x;    \
        if (index < args.count) name##_body(&args, index);         \
    }                                                              \
    DEVICE void name##_body(const name##_args *p, i64 index)
#define WARP_KERNEL KERNEL
#endif

#define LANES 32
#define EXPONENT 0x7F800000u
#define INFINITE __uint_as_float(EXPONENT)
#define NOT_A_NUMBER __uint_as_float(0x7FC00000u)
// The `row` and `column` of `index`.
#define ELEMENT_OF(view) const i64 row = index / (view).columns, column = index % (view).columns
// This lane's share of `0..count`.
#define FOR_LANE(name, count) for (i64 name = index % LANES; name < (count); name += LANES)

// Every lane gets the result.
DEVICE float warp_sum(float value) {
    for (int gap = LANES / 2; gap; gap /= 2) value += __uint_as_float(__shfl_xor_sync(~0u, __float_as_uint(value), gap));
    return value;
}

DEVICE u32 larger(u32 left, u32 right) { return left > right ? left : right; }

DEVICE u32 warp_largest(u32 value) {
    for (int gap = LANES / 2; gap; gap /= 2) value = larger(value, __shfl_xor_sync(~0u, value, gap));
    return value;
}

// An integer that sorts as the float does, and back.
DEVICE u32 ordered(float value) {
    u32 bits = __float_as_uint(value);
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}

DEVICE float unordered(u32 key) { return __uint_as_float(key >> 31 ? key & 0x7FFFFFFFu : ~key); }

// NaN and infinity rank above every finite magnitude.
DEVICE u32 magnitude_bits(float value) { return __float_as_uint(value) & 0x7FFFFFFFu; }

DEVICE float sigmoid(float value) { return 1.0f / (1.0f + expf(-value)); }

DEVICE float softplus(float value) { return fmaxf(value, 0.0f) + log1pf(expf(-fabsf(value))); }

// The comparisons pass a NaN on.
DEVICE float clamp(float value, float low, float high) { return value > high ? high : value < low ? low : value; }

// A cap of 0 is none.
DEVICE float soft_cap(float value, float cap) { return cap == 0.0f ? value : cap * tanhf(value / cap); }
