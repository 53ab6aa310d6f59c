// The CUDA driver.

enum { INVALID = 1, OUT_OF_MEMORY = 2, INVALID_DEVICE = 101, NO_CONTEXT = 201, NOT_FOUND = 500, NOT_SUPPORTED = 801 };
enum { CAPABILITY_MAJOR = 75, MEMORY_POOLS_SUPPORTED = 115, HOST_ALLOC_DEVICE_MAP = 2 };
// Poisoned bytes lie on both sides of an allocation. Its header is at the start of the first of those.
enum { GUARD = 256, POISON = 0xFF };

static _Thread_local void *context;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static size_t allocated;
static char *image;

static void unlock(int *unused) { pthread_mutex_unlock(&lock); }

// Starts each call that needs a context. The lock is held until the call returns.
#define ENTER                             \
    if (!context) return NO_CONTEXT;      \
    __attribute__((cleanup(unlock))) int held = pthread_mutex_lock(&lock)
#define SUCCEEDS(name) int name(void) { ENTER; return 0; }

static size_t memory(void) { return (size_t)setting("EMULATED_MEMORY", 16384) << 20; }
static int has_pools(void) { return setting("EMULATED_POOLS", 1); }

int cuInit(unsigned flags) { return flags ? INVALID : setting("EMULATED_INIT_STATUS", 0); }
int cuDriverGetVersion(int *version) { *version = setting("EMULATED_DRIVER", 12080); return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return ordinal ? INVALID_DEVICE : 0; }
int cuDeviceGetName(char *name, int room) { snprintf(name, room, "Emulated GPU"); return 0; }
int cuDeviceTotalMem_v2(size_t *bytes) { *bytes = memory(); return 0; }
int cuDevicePrimaryCtxRetain(void **handle) { *handle = kernels; return 0; }
int cuDevicePrimaryCtxRelease_v2(void) { return 0; }
int cuCtxGetCurrent(void **handle) { *handle = context; return 0; }
int cuCtxSetCurrent(void *handle) { context = handle; return 0; }
int cuDeviceGetDefaultMemPool(void **pool) { *pool = kernels; return has_pools() ? 0 : NOT_SUPPORTED; }
int cuMemPoolSetAttribute(void) { return 0; }
SUCCEEDS(cuModuleUnload)

int cuGetErrorName(int status, const char **name) {
    *name = status == OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : NULL;
    return *name ? 0 : INVALID;
}

int cuDeviceGetAttribute(int *value, int attribute) {
    *value = attribute == CAPABILITY_MAJOR ? setting("EMULATED_CAPABILITY", 9) : attribute == MEMORY_POOLS_SUPPORTED && has_pools();
    return 0;
}

int cuStreamCreate(Stream **stream) { ENTER; *stream = open_stream(); return 0; }
int cuStreamDestroy_v2(Stream *stream) { ENTER; run_until(end_of(stream)); stream->is_open = 0; return 0; }
int cuEventCreate(Event **event) { ENTER; *event = calloc(1, sizeof(Event)); return 0; }
int cuEventDestroy_v2(Event *event) { ENTER; free(event); return 0; }
int cuEventRecord(Event *event, Stream *stream) { ENTER; *event = end_of(stream); return 0; }

int cuStreamWaitEvent(Stream *stream, const Event *event) {
    ENTER;
    if (is_heeded(number_of(stream), event->stream)) enqueue(stream, *event, NULL, NULL, 0);
    return 0;
}

int cuEventSynchronize(const Event *event) {
    ENTER;
    if (!event->stream) return 0;
    counts.waits++;
    if (is_heeded(HOST_FOR_EVENT, event->stream)) run_until(*event);
    return 0;
}

int cuStreamSynchronize(Stream *stream) {
    ENTER;
    counts.waits++;
    if (is_heeded(HOST_FOR_STREAM, stream)) run_until(end_of(stream));
    return 0;
}

int cuCtxSynchronize(void) {
    ENTER;
    counts.waits++;
    if (!is_heeded(HOST_FOR_CONTEXT, NULL)) return 0;
    for (int index = 0; index < MOST_STREAMS; index++) run_until(end_of(&streams[index]));
    return 0;
}

int cuModuleLoadData(void **module, const char *ptx) {
    ENTER;
    *module = kernels;
    free(image);
    image = strdup(ptx);
    return 0;
}

int cuModuleGetFunction(const Kernel **found, void *module, const char *name) {
    char entry[80];
    snprintf(entry, sizeof entry, ".entry %s(", name);
    for (*found = kernels; *found < kernels + kernel_count; ++*found)
        if (!strcmp((*found)->name, name) && strstr(image, entry)) return 0;
    return NOT_FOUND;
}

typedef struct { const Kernel *kernel; i64 words[64]; } Launch;

static void launch(void *args) {
    const Launch *p = args;
    if (is_tracing) trace_kernel(p->kernel, p->words);
    else run_kernel(p->kernel, p->words, p->words[1]);
}

int cuLaunchKernel(const Kernel *kernel, unsigned grid, unsigned grid_y, unsigned grid_z, unsigned block, unsigned block_y,
                   unsigned block_z, unsigned shared, Stream *stream, void **parameters, void **extra) {
    ENTER;
    const i64 *args = parameters[0], words = args[0], count = args[1];
    int covers = grid > 0 && grid < 1u << 31 && (i64)grid * block >= count && grid_y * grid_z * block_y * block_z == 1;
    if (!covers || block % WARP || block > 1024 || extra || words * 8 != kernel->bytes || (kernel->is_warp && count % WARP)) return INVALID;
    Launch work = {kernel};
    memcpy(work.words, args, kernel->bytes);
    counts.launches++;
    ENQUEUE(stream, launch, work);
    return setting("EMULATED_LAUNCH_STATUS", 0);
}

typedef struct { size_t bytes; int is_untouched; } Header;
typedef struct { u8 *to; const u8 *from; size_t bytes; u8 value; } Span;

static Header *header_of(u8 *address) { return (Header *)(address - GUARD); }

static void fill(void *args) {
    const Span *p = args;
    if (!is_tracing) memset(p->to, p->value, p->bytes);
}

static int allocate(u8 **address, size_t bytes, Stream *stream) {
    if (!bytes) return INVALID;
    if (allocated + bytes > memory()) return OUT_OF_MEMORY;
    allocated += bytes;
    if (allocated > counts.device_bytes) counts.device_bytes = allocated;
    note_allocated(allocated);
    u8 *start = is_tracing ? untouched(bytes + 2 * GUARD) : aligned_alloc(GUARD, (bytes / GUARD + 3) * GUARD);
    *address = start + GUARD;
    memset(start, POISON, GUARD);
    memset(*address + bytes, POISON, GUARD);
    *header_of(*address) = (Header){bytes, is_tracing};
    // In a stream's order, the memory is another buffer's until the stream gets here.
    Span poison = {.to = *address, .bytes = bytes, .value = POISON};
    if (stream) ENQUEUE(stream, fill, poison);
    else fill(&poison);
    return 0;
}

static void release(void *args) {
    u8 *address = *(u8 **)args;
    const Header header = *header_of(address);
    for (int at = 0; at < GUARD / 2; at++)
        if (address[-1 - at] != POISON || address[header.bytes + at] != POISON) abort();
    if (header.is_untouched) munmap(address - GUARD, header.bytes + 2 * GUARD);
    else free(memset(address - GUARD, POISON, header.bytes + GUARD));
}

int cuMemGetInfo_v2(size_t *spare, size_t *total) { ENTER; *total = memory(); *spare = *total - allocated; return 0; }
int cuMemAlloc_v2(u8 **address, size_t bytes) { ENTER; return allocate(address, bytes, NULL); }
int cuMemAllocAsync(u8 **address, size_t bytes, Stream *stream) { ENTER; return has_pools() ? allocate(address, bytes, stream) : NOT_SUPPORTED; }
int cuMemFree_v2(u8 *address) { ENTER; allocated -= header_of(address)->bytes; release(&address); return 0; }
int cuMemFreeAsync(u8 *address, Stream *stream) { ENTER; allocated -= header_of(address)->bytes; ENQUEUE(stream, release, address); return 0; }

int cuMemsetD8Async(u8 *to, u8 value, size_t bytes, Stream *stream) {
    ENTER;
    Span work = {.to = to, .bytes = bytes, .value = value};
    counts.launches++;
    ENQUEUE(stream, fill, work);
    return 0;
}

static void copy_to_device(void *args) {
    const Span *p = args;
    if (!is_tracing || p->bytes <= LARGEST_TRACED_COPY) memcpy(p->to, p->from, p->bytes);
}

static void copy_to_host(void *args) {
    const Span *p = args;
    if (is_tracing) trace_download(p->to, p->bytes);
    else memcpy(p->to, p->from, p->bytes);
}

int cuMemcpyHtoDAsync_v2(u8 *to, const u8 *from, size_t bytes, Stream *stream) {
    ENTER;
    Span work = {to, from, bytes};
    counts.bytes_to_device += bytes;
    ENQUEUE(stream, copy_to_device, work);
    return 0;
}

int cuMemcpyDtoHAsync_v2(u8 *to, const u8 *from, size_t bytes, Stream *stream) {
    ENTER;
    Span work = {to, from, bytes};
    counts.bytes_to_host += bytes;
    ENQUEUE(stream, copy_to_host, work);
    return 0;
}

int cuMemHostAlloc(u8 **address, size_t bytes, unsigned flags) {
    ENTER;
    if (flags != HOST_ALLOC_DEVICE_MAP) return INVALID;
    if (!pinned_span && setting("EMULATED_TRACE", 0)) pinned_span = untouched(PINNED_SPAN);
    *address = pinned_span ? pinned_span + counts.pinned_bytes : memset(malloc(bytes), POISON, bytes);
    counts.pinned_bytes += bytes;
    return 0;
}

int cuMemHostGetDevicePointer_v2(void **on_device, void *on_host) { ENTER; *on_device = on_host; return 0; }

// Any work that is still queued might use the memory.
int cuMemFreeHost(void *address) {
    ENTER;
    for (int index = 0; index < MOST_STREAMS; index++)
        if (streams[index].first) abort();
    if (!pinned_span) free(address);
    return 0;
}
