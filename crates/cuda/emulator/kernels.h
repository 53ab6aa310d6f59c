// Runs the kernels' own source on the host. The lanes of a warp are fibers, which take turns at each shuffle.

#include <setjmp.h>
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

// Work runs under the emulator's one lock, so one warp serves every thread of the host.
static struct {
    // Switching by `longjmp` needs no system call. The entry after the lanes' is their caller's.
    jmp_buf resumes[WARP + 1];
    // Two sets, since a lane reaches its next shuffle before the later ones have read this one.
    unsigned offered[2][WARP], shuffles[WARP];
    int lane, has_lanes;
    Body *body;
    const void *args;
    long long first;
    char stacks[WARP][STACK];
} warp;

static float __uint_as_float(unsigned bits) { return (union { unsigned bits; float value; }){.bits = bits}.value; }
static unsigned __float_as_uint(float value) { return (union { unsigned bits; float value; }){.value = value}.bits; }

__attribute__((noinline)) static void switch_to(int next) {
    if (_setjmp(warp.resumes[warp.lane])) return;
    warp.lane = next;
    _longjmp(warp.resumes[next], 1);
}

static unsigned __shfl_xor_sync(unsigned mask, unsigned value, int gap) {
    int lane = warp.lane, set = warp.shuffles[lane]++ % 2;
    warp.offered[set][lane] = value;
    switch_to((lane + 1) % WARP);
    // On a GPU, lanes that disagree on their shuffles hang.
    if (mask != ~0u || warp.shuffles[lane ^ gap] < warp.shuffles[lane]) abort();
    return warp.offered[set][lane ^ gap];
}

static void run_lane(void) {
    switch_to(WARP);
    for (;;) {
        warp.body(warp.args, warp.first + warp.lane);
        switch_to(warp.lane + 1);
    }
}

// Starts a lane on its own stack. It comes back at once.
static void start_lane(int lane) {
    ucontext_t start;
    getcontext(&start);
    start.uc_stack = (stack_t){.ss_sp = warp.stacks[lane], .ss_size = STACK};
    makecontext(&start, run_lane, 0);
    warp.lane = lane;
    if (!_setjmp(warp.resumes[WARP])) setcontext(&start);
}

// The threads run backwards, so that a kernel that relies on their order fails.
static void run_kernel(const Kernel *kernel, const void *args, long long count) {
    if (!kernel->is_warp) {
        while (count--) kernel->body(args, count);
        return;
    }
    for (; warp.has_lanes < WARP; warp.has_lanes++) start_lane(warp.has_lanes);
    warp.body = kernel->body;
    warp.args = args;
    for (warp.first = count - WARP; warp.first >= 0; warp.first -= WARP) {
        memset(warp.shuffles, 0, sizeof warp.shuffles);
        switch_to(0);
    }
}

#include "../kernels/all.cu"
