// Counts what the host asks for, and writes that to EMULATED_REPORT at the end.
//
// With EMULATED_TRACE, no arithmetic is done after the self-test, so a layer of real size takes seconds. Memory is then
// never touched, and downloads give values on which a calibration goes its usual way if every weight is near 1.5.

#include <sys/mman.h>

// Tracing starts once so much is allocated. The self-test takes less, and the streams of a real calibration more.
#define UNTRACED_BYTES ((size_t)2 << 30)
// Lists of addresses are smaller, and the counting reads those.
#define LARGEST_TRACED_COPY ((size_t)4 << 20)
// While tracing, all pinned memory is in one span of addresses, so that a kernel's reads of it can be told.
#define PINNED_SPAN ((size_t)1 << 40)
// Two MXFP4 codes of 1.5.
enum { TRACED_CODES = 0x33 };

static struct { i64 launches, waits, bytes_to_device, bytes_to_host, device_bytes, pinned_bytes, f32_flops, tf32_flops; } counts;
static int is_tracing;
static u8 *pinned_span;
static const char *last_kernel = "";
// The shape of the routes that the next download takes.
static struct { i64 experts, chosen; } pending_routes;

static void *untouched(size_t bytes) {
    void *address = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (address == MAP_FAILED) abort();
    return address;
}

static void note_allocated(size_t bytes) {
    if (is_tracing || bytes < UNTRACED_BYTES || !setting("EMULATED_TRACE", 0)) return;
    for (int index = 0; index < MOST_STREAMS; index++) run_until(end_of(&streams[index]));
    is_tracing = 1;
    counts.launches = counts.waits = counts.bytes_to_device = counts.bytes_to_host = counts.f32_flops = counts.tf32_flops = 0;
    pending_routes.chosen = 0;
}

static i64 pinned_bytes_of(const float *const *rows, i64 values, i64 columns) {
    i64 bytes = 0;
    for (i64 row = 0; row < values / columns; row++)
        if ((size_t)((const u8 *)rows[row] - pinned_span) < PINNED_SPAN) bytes += columns * sizeof(float);
    return bytes;
}

// In a kernel's place.
static void trace_kernel(const Kernel *kernel, const void *args) {
    last_kernel = kernel->name;
    if (!strcmp(kernel->name, "route")) {
        const route_args *p = args;
        pending_routes.experts = p->logits.columns;
        pending_routes.chosen = p->to.columns / 2;
    } else if (!strcmp(kernel->name, "gather")) {
        const gather_args *p = args;
        counts.bytes_to_device += pinned_bytes_of(p->rows, p->count, p->to.columns);
    } else if (!strcmp(kernel->name, "scatter_add")) {
        const scatter_add_args *p = args;
        i64 bytes = pinned_bytes_of((const float *const *)p->targets, p->count, p->from.columns);
        counts.bytes_to_device += bytes;
        counts.bytes_to_host += bytes;
    }
}

// Experts are drawn by the square of a uniform number, which gives the first about nine times the mean load.
static void make_up_routes(float *row, i64 tokens) {
    const i64 chosen = pending_routes.chosen;
    unsigned state = 1;
    for (; tokens--; row += 2 * chosen) {
        for (i64 slot = 0; slot < chosen;) {
            double uniform = rand_r(&state) / (RAND_MAX + 1.0);
            row[slot] = (i64)(uniform * uniform * pending_routes.experts);
            row[chosen + slot] = 1.0f / chosen;
            i64 earlier = 0;
            while (row[earlier] != row[slot]) earlier++;
            if (earlier == slot) slot++;
        }
    }
    pending_routes.chosen = 0;
}

// In a download's place.
static void trace_download(void *to, size_t bytes) {
    if ((size_t)((u8 *)to - pinned_span) < PINNED_SPAN) return;
    if (pending_routes.chosen) make_up_routes(to, bytes / sizeof(float) / (2 * pending_routes.chosen));
    else if (!strcmp(last_kernel, "encode")) memset(to, TRACED_CODES, bytes);
    else for (size_t at = 0; at < bytes / sizeof(float); at++) ((float *)to)[at] = 1.0f;
    last_kernel = "";
}

__attribute__((destructor)) static void write_report(void) {
    FILE *file = getenv("EMULATED_REPORT") ? fopen(getenv("EMULATED_REPORT"), "w") : NULL;
    if (!file) return;
#define FIELD(name) fprintf(file, "\"%s\": %lld, ", #name, counts.name)
    fputs("{", file);
    FIELD(launches), FIELD(waits), FIELD(bytes_to_device), FIELD(bytes_to_host);
    FIELD(device_bytes), FIELD(pinned_bytes), FIELD(f32_flops), FIELD(tf32_flops);
    fputs("\"wait_kinds\": [", file);
    for (int kind = 0, listed = 0; kind < WAIT_KINDS; kind++)
        if (seen_waits[kind]) fprintf(file, listed++ ? ", %d" : "%d", kind);
    fputs("]}\n", file);
    fclose(file);
}
