// Preloaded into the binary under test. It counts the calls that change a file system, and at the FAULT_STEP-th does
// what FAULT says: "kill", "full" (the disk is full from then on), or any other shell command, which it waits for.
// It creates FAULT_MARK when it does. With NO_LOCKS set, flock does nothing.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/types.h>
#include <unistd.h>

static long steps;

// Whether the disk is full.
static int step(void) {
    const char *fault = getenv("FAULT"), *at = getenv("FAULT_STEP");
    if (!fault || !at) return 0;
    long now = __atomic_add_fetch(&steps, 1, __ATOMIC_SEQ_CST), due = atol(at);
    int is_full = !strcmp(fault, "full");
    if (now == due) {
        close(open(getenv("FAULT_MARK"), O_CREAT | O_WRONLY, 0600));
        if (!strcmp(fault, "kill")) raise(SIGKILL);
        if (!is_full) {
            unsetenv("FAULT_STEP");
            if (system(fault)) abort();
        }
    }
    return is_full && now >= due;
}

#define NEXT(name) ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))
#define NEEDS_ROOM(call) (step() ? (errno = ENOSPC, -1) : (call))

ssize_t write(int file, const void *bytes, size_t count) {
    return file > 2 ? NEEDS_ROOM(NEXT(write)(file, bytes, count)) : NEXT(write)(file, bytes, count);
}
int mkdir(const char *path, mode_t mode) {
    return access(path, F_OK) ? NEEDS_ROOM(NEXT(mkdir)(path, mode)) : NEXT(mkdir)(path, mode);
}
int linkat(int from_folder, const char *from, int to_folder, const char *to, int flags) {
    return NEEDS_ROOM(NEXT(linkat)(from_folder, from, to_folder, to, flags));
}
int rename(const char *from, const char *to) { return NEEDS_ROOM(NEXT(rename)(from, to)); }
// Tests need no durability, and the calls on either side of a sync are the steps that matter.
int fsync(int file) { return step(), 0; }
int unlink(const char *path) { return access(path, F_OK) || step(), NEXT(unlink)(path); }
int unlinkat(int folder, const char *path, int flags) { return step(), NEXT(unlinkat)(folder, path, flags); }
int rmdir(const char *path) { return step(), NEXT(rmdir)(path); }
int flock(int file, int operation) { return getenv("NO_LOCKS") ? 0 : NEXT(flock)(file, operation); }
