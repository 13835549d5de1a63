/* Preloaded into providerfs, this counts the calls that reach the store, across all its threads and
 * processes, and makes one of them fail or be the last. /tmp/fault holds three integers: the count,
 * the step to strike at, and an error number, or 0 for SIGKILL. With -1 in its place, only writes of
 * staged bytes are counted, and that step waits until the second integer is 0 again. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

static int *shared;
static __thread int is_pwrite;

__attribute__((constructor)) static void attach(void) {
    int file = syscall(SYS_openat, AT_FDCWD, "/tmp/fault", O_RDWR);
    shared = mmap(NULL, 3 * sizeof(int), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
}

static int strikes(const char *path) {
    if (!shared[1] || strncmp(path, "/tmp/store", 10) || strstr(path, "/logs/"))
        return 0;
    if (shared[2] < 0 && !is_pwrite)
        return 0;
    if (__atomic_add_fetch(&shared[0], 1, __ATOMIC_SEQ_CST) != shared[1])
        return 0;
    if (shared[2] < 0) {
        while (__atomic_load_n(&shared[1], __ATOMIC_SEQ_CST))
            usleep(1000);
        return 0;
    }
    if (!shared[2])
        kill(getpid(), SIGKILL);
    errno = shared[2];
    return 1;
}

static int strikes_at(int descriptor) {
    char link[32], path[256] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    return readlink(link, path, sizeof path - 1) > 0 && strikes(path);
}

/* Every argument of these calls fits a register. */
#define WRAP(name, test, failure) \
    long wrap_##name(long a, long b, long c, long d, long e) __asm__(#name); \
    long wrap_##name(long a, long b, long c, long d, long e) { \
        long (*real)(long, long, long, long, long) = dlsym(RTLD_NEXT, #name); \
        is_pwrite = !strcmp(#name, "pwrite64"); \
        return (test) ? (failure) : real(a, b, c, d, e); \
    }

WRAP(open64, strikes((char *)a), -1)
WRAP(opendir, strikes((char *)a), 0)
WRAP(mkdir, strikes((char *)a), -1)
WRAP(chmod, strikes((char *)a), -1)
WRAP(rename, strikes((char *)a), -1)
WRAP(unlink, strikes((char *)a), -1)
WRAP(linkat, strikes((char *)b), -1)
WRAP(unlinkat, strikes_at(a) || strikes((char *)b), -1)
WRAP(write, strikes_at(a), -1)
WRAP(pwrite64, strikes_at(a), -1)
WRAP(fsync, strikes_at(a), -1)
WRAP(futimens, strikes_at(a), -1)
