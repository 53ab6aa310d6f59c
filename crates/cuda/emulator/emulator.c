// Stands in for the CUDA driver, cuBLAS and cuSOLVER, as NVIDIA documents them, so that the tests can run the real
// binary's GPU path. It refuses wrong arguments, poisons fresh and freed memory, aborts on a write past an allocation,
// and holds each stream's work until something waits for it. It does not show timing, or what NVIDIA's compiler makes of
// the kernels. docs/gpu.md lists its settings.

// The checked `longjmp` refuses to go from one stack to another, as the lanes of a warp do.
#undef _FORTIFY_SOURCE
#define _GNU_SOURCE

#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static long setting(const char *name, long otherwise) { return getenv(name) ? atol(getenv(name)) : otherwise; }

#include "kernels.h"
#include "streams.h"
#include "trace.h"
#include "driver.h"
#include "libraries.h"
