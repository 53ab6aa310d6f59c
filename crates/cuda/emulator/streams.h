// Streams and events. Work runs as late as the waits allow, or as early, so that a missing wait gives a wrong result.

typedef struct Stream Stream;
typedef void Task(void *args);

// A point in a stream, which is reached when so much of its work is done. Without a stream, it is reached already.
typedef struct { Stream *stream; i64 count; } Event;

typedef struct Work {
    struct Work *next;
    Event awaited;
    Task *task;
    _Alignas(16) char args[];
} Work;

// A stream's pace is a digit of EMULATED_SEED in base 3, and the first stream has the lowest.
enum { LAZY, EAGER, RANDOM, PACES };
// As on a GPU, the host can be only so far ahead.
enum { MOST_STREAMS = 8, QUEUE_DEPTH = 1024 };

struct Stream { Work *first, *last; i64 queued, done; int is_open, pace; };

static Stream streams[MOST_STREAMS];
static unsigned random_state;

// Each kind of wait has a number: ten times the waiter's, plus that of the stream that it waits for. Streams count from
// 1. The host has a number for each of the three ways in which it waits.
enum { HOST_FOR_EVENT = 7, HOST_FOR_STREAM, HOST_FOR_CONTEXT, WAIT_KINDS = 100 };
static char seen_waits[WAIT_KINDS];

static int number_of(const Stream *stream) { return stream ? stream - streams + 1 : 0; }

// Notes a wait, and says whether EMULATED_LOST_WAIT leaves it its effect.
static int is_heeded(int waiter, const Stream *awaited) {
    int kind = 10 * waiter + number_of(awaited);
    seen_waits[kind] = 1;
    return kind != setting("EMULATED_LOST_WAIT", 0);
}

static int is_reached(Event event) { return !event.stream || event.stream->done >= event.count; }
static int is_ready(const Stream *stream) { return stream->first && is_reached(stream->first->awaited); }
static Event end_of(Stream *stream) { return (Event){stream, stream->queued}; }

static void step(Stream *stream) {
    Work *work = stream->first;
    if (work->task) work->task(work->args);
    stream->first = work->next;
    stream->done++;
    free(work);
}

// Runs what nothing has waited for, on the streams that are not lazy.
static void run_ahead(void) {
    for (int has_moved = 1; has_moved;) {
        has_moved = 0;
        for (Stream *stream = streams; stream < streams + MOST_STREAMS; stream++) {
            if (!is_ready(stream) || stream->pace == LAZY || (stream->pace == RANDOM && rand_r(&random_state) % 2)) continue;
            step(stream);
            has_moved = 1;
        }
    }
}

static void run_until(Event event) {
    while (!is_reached(event)) {
        if (is_ready(event.stream)) step(event.stream);
        else run_until(event.stream->first->awaited);
        run_ahead();
    }
}

static void enqueue(Stream *stream, Event awaited, Task *task, const void *args, size_t bytes) {
    Work *work = malloc(sizeof(Work) + bytes);
    *work = (Work){.awaited = awaited, .task = task};
    if (bytes) memcpy(work->args, args, bytes);
    *(stream->first ? &stream->last->next : &stream->first) = work;
    stream->last = work;
    stream->queued++;
    run_ahead();
    run_until((Event){stream, stream->queued - QUEUE_DEPTH});
}

#define ENQUEUE(stream, task, args) enqueue(stream, (Event){0}, task, &(args), sizeof(args))

static Stream *open_stream(void) {
    long seed = setting("EMULATED_SEED", 0);
    random_state = seed;
    for (Stream *stream = streams; stream < streams + MOST_STREAMS; stream++, seed /= PACES) {
        if (stream->is_open) continue;
        stream->is_open = 1;
        stream->pace = seed % PACES;
        return stream;
    }
    abort();
}
