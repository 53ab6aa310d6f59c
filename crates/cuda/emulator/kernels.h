// Runs the kernels' own source on the host. The lanes of a warp are fibers, which take turns at each shuffle.

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

typedef void Body(const void *args, long long index);
typedef struct { const char *name; Body *body; size_t bytes; int is_warp; } Kernel;

static Kernel kernels[64];
static int kernel_count;

#define DEVICE static inline
#define DEFINE(name, is_warp, ...)                                                                       \
    typedef struct { i64 words, count; __VA_ARGS__ } name##_args;                                        \
    DEVICE void name##_body(const name##_args *p, i64 index);                                            \
    static void name##_entry(const void *args, i64 index) { name##_body(args, index); }                  \
    __attribute__((constructor)) static void name##_register(void) {                                     \
        kernels[kernel_count++] = (Kernel){#name, name##_entry, sizeof(name##_args), is_warp};           \
    }                                                                                                    \
    DEVICE void name##_body(const name##_args *p, i64 index)
#define KERNEL(name, ...) DEFINE(name, 0, __VA_ARGS__)
#define WARP_KERNEL(name, ...) DEFINE(name, 1, __VA_ARGS__)

enum { WARP = 32, STACK = 1 << 15 };

typedef struct {
    ucontext_t caller, lanes[WARP];
    // Two sets, since a lane reaches its next shuffle before the later ones have read this one.
    unsigned offered[2][WARP], shuffles[WARP];
    int lane;
    Body *body;
    const void *args;
    long long first;
    char stacks[WARP][STACK];
} Warp;

static _Thread_local Warp *warp;

static float __uint_as_float(unsigned bits) { return (union { unsigned bits; float value; }){.bits = bits}.value; }
static unsigned __float_as_uint(float value) { return (union { unsigned bits; float value; }){.value = value}.bits; }

static unsigned __shfl_xor_sync(unsigned mask, unsigned value, int gap) {
    int lane = warp->lane, set = warp->shuffles[lane]++ % 2;
    warp->offered[set][lane] = value;
    warp->lane = (lane + 1) % WARP;
    swapcontext(&warp->lanes[lane], &warp->lanes[warp->lane]);
    // On a GPU, lanes that disagree on their shuffles hang.
    if (mask != ~0u || warp->shuffles[lane ^ gap] < warp->shuffles[lane]) abort();
    return warp->offered[set][lane ^ gap];
}

static void run_lane(void) {
    warp->body(warp->args, warp->first + warp->lane);
    warp->lane++;
}

// The threads run backwards, so that a kernel that relies on their order fails.
static void run_kernel(const Kernel *kernel, const void *args, long long count) {
    if (!kernel->is_warp) {
        while (count--) kernel->body(args, count);
        return;
    }
    warp = calloc(1, sizeof(Warp));
    warp->body = kernel->body;
    warp->args = args;
    for (int lane = 0; lane < WARP; lane++) getcontext(&warp->lanes[lane]);
    for (warp->first = count - WARP; warp->first >= 0; warp->first -= WARP) {
        for (int lane = 0; lane < WARP; lane++) {
            warp->lanes[lane].uc_stack = (stack_t){.ss_sp = warp->stacks[lane], .ss_size = STACK};
            warp->lanes[lane].uc_link = lane + 1 < WARP ? &warp->lanes[lane + 1] : &warp->caller;
            makecontext(&warp->lanes[lane], run_lane, 0);
        }
        warp->lane = 0;
        swapcontext(&warp->caller, &warp->lanes[0]);
    }
    free(warp);
    warp = NULL;
}

#include "../kernels/all.cu"
